"""A Tensor as a Python object, and the errors that its operations raise."""

import copy
import gzip
import pickle
import re

import numpy as np
import pytest
import torch

from minigrad import Device, GlobalCounters, Tensor, dtypes
from minigrad.helpers import fetch
from minigrad.tensor import OperandError


def test_other_libraries_can_name_a_dtype():
    assert Tensor([1], dtype=np.float16).dtype is dtypes.float16
    assert Tensor.ones(1).cast(np.dtype("int8")).dtype is dtypes.int8
    assert Tensor.ones(1, dtype=torch.bfloat16).dtype is dtypes.bfloat16


def test_another_librarys_array_is_copied():
    theirs = torch.tensor([1, 2])
    ours = Tensor(theirs)
    theirs += 1
    assert ours.dtype is dtypes.int64 and ours.tolist() == [1, 2]


def test_modes_nest_and_survive_errors():
    @Tensor.train()
    def fail():
        with Tensor.train(False), Tensor.test():
            assert (Tensor.training, Tensor.no_grad) == (False, True)
        assert (Tensor.training, Tensor.no_grad) == (True, False)
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not Tensor.training


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_separate_values(duplicate):
    x = Tensor([1, 2], dtype="bfloat16", requires_grad=True)
    x.grad = Tensor([3, 4], dtype="bfloat16")
    first, second = duplicate([x, x])
    x += 1
    assert first is second
    assert (first.tolist(), first.grad.tolist()) == ([1, 2], [3, 4])
    assert (first.dtype, first.requires_grad) == (dtypes.bfloat16, True)


def test_creating_and_copying_allocate_nothing():
    before = GlobalCounters.mem_used
    huge = copy.deepcopy([Tensor.kaiming_uniform(2**20, 2**20), Tensor.zeros(2**40)])
    assert huge[0].numel() == huge[1].numel() and GlobalCounters.mem_used <= before


def test_python_and_numpy_protocols():
    x = Tensor([[1.0, 2], [3, 4]])
    assert [row.tolist() for row in x] == x.data().tolist() == np.asarray(x).tolist()
    assert (len(x), x.size(-1), x.nbytes(), {x: 1}[x]) == (2, 2, 16, 1)
    assert (np.float32(2) * x - np.ones(2, "f")).tolist() == [[1, 3], [5, 7]]
    assert (x == None) is False  # noqa: E711


def test_moving_between_devices():
    x = Tensor([1.0, 2], device="NUMPY:1", requires_grad=True)
    (x.to(None) * 3).sum().backward()
    assert x.to("numpy:1") is x and x.grad.device == "NUMPY:1"
    with pytest.raises(RuntimeError, match="add.*different devices"):
        x + Tensor([1.0, 2])
    x.to_(None)
    assert (x.device, x.grad.device, x.grad.tolist()) == (Device.DEFAULT, Device.DEFAULT, [3, 3])
    with pytest.warns(UserWarning, match="using only NUMPY:1"):
        assert x.shard(["NUMPY:1", "NUMPY:2"], 0).tolist() == [1, 2]


def test_data_from_outside(tmp_path, monkeypatch):
    array = np.arange(6, dtype="f")
    copied = Tensor.from_blob(array.ctypes.data, (2, 3), device="CPU")
    assert copied.tolist() == [[0, 1, 2], [3, 4, 5]]
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    path = tmp_path / "some bytes.gz"
    path.write_bytes(gzip.compress(b"\1\2\3"))
    assert Tensor.from_url(path.as_uri(), gunzip=True).tolist() == [1, 2, 3]
    assert fetch(path.as_uri(), "packed", "mine") == tmp_path / "downloads" / "mine" / "packed"
    assert fetch(path.as_uri(), tmp_path / "plain", gunzip=True).read_bytes() == b"\1\2\3"
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(OSError, match="fetch: cannot get"):
        Tensor.from_url(path.as_uri(), gunzip=True)


ones = Tensor.ones
MISTAKES = [
    (OperandError, "add: cannot broadcast float32[2, 3] and float32[2]", lambda x: x + ones(2)),
    (OperandError, "matmul: cannot multiply float32[2, 3] and float32[2, 3]", lambda x: x @ x),
    (OperandError, "reshape: cannot give <Tensor float32[2, 3]", lambda x: x.reshape(4, -1)),
    (OperandError, "expand: cannot broadcast", lambda x: x.expand(3)),
    (OperandError, "permute: (0, 0)", lambda x: x.permute(0, 0)),
    (OperandError, "shrink:", lambda x: x.shrink((None, (1, 4)))),
    (OperandError, "split:", lambda x: x.split([1, 2])),
    (OperandError, "cat: the shapes", lambda x: x.cat(x.T)),
    (OperandError, "pad:", lambda x: x.pad((3, 0), "reflect")),
    (OperandError, "where: cannot broadcast", lambda x: x.where(x.T, 0)),
    (OperandError, "bitwise_and: takes integers", lambda x: x & 1),
    (OperandError, "add in place", lambda x: x.int().__iadd__(0.5)),
    (OperandError, "mul in place", lambda x: x[0].__imul__(x)),
    (OperandError, "setitem: cannot broadcast", lambda x: x.__setitem__(0, ones(2))),
    (OperandError, "sum: an axis appears twice", lambda x: x.sum((1, -1))),
    (OperandError, "argmax:", lambda x: x[:0].argmax()),
    (OperandError, "topk: k=4", lambda x: x.topk(4)),
    (OperandError, "einsum: 'ij,jk' does not fit", lambda x: Tensor.einsum("ij,jk", x, x)),
    (OperandError, "rearrange:", lambda x: x.rearrange("a (b c) -> a b c", b=2)),
    (OperandError, "conv2d:", lambda x: x[None].conv2d(ones(1, 3, 2))),
    (OperandError, "max_pool2d: a window spanning [3, 3]", lambda x: x.max_pool2d(3)),
    (OperandError, "dropout: the probability 2", lambda x: x.dropout(2)),
    (OperandError, "query, key and value", lambda x: x.scaled_dot_product_attention(x, x.T)),
    (OperandError, "cross_entropy: the targets", lambda x: x.cross_entropy(Tensor([0, 1, 2]))),
    (OperandError, "zeros: the shape (2, -1)", lambda x: Tensor.zeros(2, -1)),
    (OperandError, "arange:", lambda x: Tensor.arange(0, 3, 0)),
    (OperandError, "randint:", lambda x: Tensor.randint(2, high=300, dtype="uint8")),
    (IndexError, "softmax: axis 2 is out of range", lambda x: x.softmax(2)),
    (IndexError, "2 is out of bounds for axis 0", lambda x: x[2]),
    (IndexError, "-4 is out of bounds for axis 1", lambda x: x[:, [0, -4]]),
    (IndexError, "use where or masked_select", lambda x: x[x > 0]),
    (TypeError, "no truth value", bool),
    (TypeError, "realize: expected a Tensor, not a list", lambda x: Tensor.realize([x])),
    (TypeError, "cross_entropy: expected a Tensor, not a list", lambda x: x.cross_entropy([0, 1])),
    (TypeError, "masked_fill: expected a Tensor", lambda x: x.masked_fill(np.ones(3) > 0, 1)),
    (TypeError, "max: an axis is a whole number", lambda x: x.max(x)),
    (TypeError, "join them with Tensor.stack", lambda x: Tensor([x[0, 0], x[0, 1]])),
    (TypeError, "unknown dtype 'real'", lambda x: x.cast("real")),
    (TypeError, "maximum: expected a Tensor or a number", lambda x: x.maximum("1")),
]


@pytest.mark.parametrize("error, message, mistake", MISTAKES, ids=[each[1] for each in MISTAKES])
def test_mistakes_are_named_at_once(error, message, mistake):
    with pytest.raises(error, match=re.escape(message)):
        mistake(ones(2, 3, dtype="float32"))
