"""Views, indexing, writes and rearranging copies."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.against_torch import check

from minigrad import Tensor, TinyJit, Variable


def test_basic_indexing_matches_numpy():
    array = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    x, s = Tensor(array), np.s_
    for index in (s[1], s[-1, ::-2], s[..., None, 4:0:-3], s[2:1], s[:, -9:9, np.int64(2)], s[()]):
        np.testing.assert_array_equal(x[index].numpy(), array[index], strict=True)
    assert x[:, -9:-8:-1].shape == (3, 0, 5)


def test_advanced_indexing():
    def picks(x, i, j):
        return x[i], x[:, i, j], x[i, :, j], x[0, :, j], x[..., [4, 0, -1]], x[None, i, 1:3]

    check([(3, 4, 5), [[2], [-1], [0]], [1, 1, -2]], picks)
    check([(3, 4), [[3, 3, 0], [1, 2, 1]]], lambda x, i: x.gather(1, i))


def test_no_index_reaches_outside():
    x, wrong = Tensor([1.0, 2, 3]), Tensor([3, -4, 2**31 - 1, -(2**31), 1])
    assert x[wrong].tolist() == [0, 0, 0, 0, 2]
    x[wrong] = 9
    assert x.tolist() == [1, 9, 3]


def test_setitem():
    def write(x, value, index):
        x = x.clone()
        x[1:, ::2] = value[:2]
        x[0][1] += 1
        x[index, 3] = value[1:] * 2
        x[[0], [0]] = 5
        return x

    check([(3, 4), (3,), [2, 0]], write)


def test_the_last_duplicate_wins():
    x = Tensor.zeros(3, 2)
    x[Tensor([1, -2, 0, 1])] = Tensor.arange(8.0).reshape(4, 2)
    assert x.tolist() == [[4, 5], [6, 7], [0, 0]]
    assert Tensor.zeros(2).scatter(0, Tensor([1, 1, 1]), Tensor([1.0, 2, 3])).tolist() == [0, 3]


@pytest.mark.parametrize(
    "reduce, include_self",
    [("sum", True), ("mean", False), ("prod", False), ("amax", False), ("amin", True)],
)
def test_scatter_reduce(reduce, include_self):
    check(
        [(3, 4), [[0, 0, 2], [3, 1, 3]], (2, 3)],
        lambda x, i, src: x.scatter_reduce(1, i, src, reduce, include_self=include_self),
    )


def test_views_alias_and_results_do_not():
    x = Tensor.zeros(2, 1, 2)
    views = [x[0], x.reshape(4), x.T, x.squeeze(), x.chunk(2)[0], x.rearrange("a b c -> c (a b)")]
    copies = [x.sum(1), x.cat(), x.pad((0, 0)), x.flip(1), x.repeat(1, 1, 1), x.clone(), +x, x[[0]]]
    x += 1
    assert all(view.numpy().all() for view in views)
    assert not any(copy.numpy().any() for copy in copies)
    views[1][3] = 7
    assert x.tolist() == [[[1, 1]], [[1, 7]]]


def test_a_variable_start_stays_symbolic():
    cache, table, calls = Tensor.zeros(6, 2).realize(), Tensor.arange(6.0).realize(), []

    @TinyJit
    def step(position):
        calls.append(position)
        cache[position : position + 2, 1] = table.shrink(((position, position + 2),)) + position
        return (table[position] + Tensor.arange(position, position + 2)).realize(cache)

    for value in range(5):
        assert step(Variable("position", 0, 4).bind(value)).tolist() == [2 * value, 2 * value + 1]
    assert cache[:, 1].tolist() == [0, 2, 4, 6, 8, 9]
    assert len(calls) == 2


def test_a_variable_elsewhere_is_its_number():
    n, x = Variable("n", 0, 9).bind(4), Tensor.arange(5)
    assert (x[:n].tolist(), x[n : n + 3].tolist(), x[-n].item()) == ([0, 1, 2, 3], [4], 1)
    assert Tensor.ones(n, 2).reshape(2, n).shape == (2, 4)


def test_joining():
    check(
        [(2, 3), (2, 0), (2, 1)],
        lambda x, y, z: (x.cat(y, z, dim=-1), x.stack(x * 2, dim=2), x.split([1, 2], 1)[1]),
        lambda x, y, z: (
            torch.cat([x, y, z], -1),
            torch.stack([x, x * 2], 2),
            x.split([1, 2], 1)[1],
        ),
    )
    check(
        [(2, 3)], lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.roll((1, -4), (0, 1)))
    )
    check([(4, 5)], lambda x: (x.tril(-1), x.triu(2), x.flip((0, 1)), x.unfold(1, 3, 2)))
    check([(3, 4)], lambda x: x.masked_select(x > 0))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(mode):
    widths, value = (2, 1, 0 if mode == "circular" else -1, 2), 1.5 * (mode == "constant")
    check(
        [(1, 3, 4)], lambda x: x.pad(widths, mode, value), lambda x: F.pad(x, widths, mode, value)
    )


def test_rearrange():
    array = np.arange(24, dtype=np.int32).reshape(2, 6, 2)
    x = Tensor(array)
    expected = array.reshape(2, 3, 2, 2).transpose(1, 0, 2, 3).reshape(3, 1, 4, 2)
    assert x.rearrange("b (h d) ... -> h 1 (b d) ...", h=3).tolist() == expected.tolist()
    assert x.rearrange("b ... -> (...) b").tolist() == array.reshape(2, 12).T.tolist()


def test_creation():
    def made(module):
        ranges = module.arange(9, -3, -4), module.arange(0.5, 2, 0.4), module.arange(3, 3)
        return *ranges, module.linspace(-1, 2, 7), module.linspace(4, 9, 1), module.eye(2, 3)

    check([], lambda: made(Tensor), lambda: made(torch))
    assert Tensor.arange(2**31 - 1, 2**31 + 1).tolist() == [2**31 - 1, 2**31]
    check(
        [(2,), (3,)],
        lambda x, y: x.meshgrid(y, indexing="xy"),
        lambda x, y: torch.meshgrid(x, y, indexing="xy"),
    )


@pytest.mark.parametrize("index", [slice(None), (None, slice(None))])
def test_overwriting_all_of_a_result_gives_zero_gradients(index):
    source = Tensor([1.0, 2.0], requires_grad=True)
    result = source * source
    result[index] = 5.0
    result.sum().backward()
    assert result.tolist() == [5.0, 5.0] and source.grad.tolist() == [0.0, 0.0]
