"""What tinygrad's API gained after 0.10.3."""

import gzip
import hashlib
import io
import math
import tarfile
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.against_torch import check

from minigrad import Context, Tensor, TinyJit, UOp, Variable, dtypes, fetch, function, helpers, nn
from minigrad.engine.realize import run_linear
from minigrad.formats.lazy_array import CheckpointError
from minigrad.helpers import TRAINING
from minigrad.nn import datasets

inf, nan = math.inf, math.nan


@pytest.fixture(autouse=True)
def interpreted():
    with Context(DEV="NUMPY"):
        yield


def test_elementwise_functions():
    check([[1e-30, 0.5, 1, 7, 1e30]], lambda x: x.log10())
    assert Tensor([10.0**k for k in range(11)]).log10().tolist() == list(range(11))
    check([[-200.0, -3, 0, 1e-3, 90]], Tensor.logsigmoid, F.logsigmoid)
    check([[-200.0, 0, 3, 200], [-201.0, 0, -inf, 1e4]], lambda x, y: x.logaddexp(y))
    check([[-inf, inf, nan]], lambda x: x.logaddexp(x), gradients=False)
    check([(3, 4), (4,)], lambda x, y: (x.fmod(y), x.fmod(-0.3)))
    check([[-7, 7, 0]], lambda x: (x.fmod(3), x.fmod(-3), x.fmod(2.5)))


@pytest.mark.parametrize("p", [0, 1, 2, 3.5, -1, inf, -inf])
def test_normalize(p):
    check([(3, 4, 2)], lambda x: x.normalize(p), lambda x: F.normalize(x, p), gradients=p != 0)


def test_normalize_keeps_zero_rows_and_large_halves_finite():
    check([[[0.0, 0], [3, 4]]], Tensor.normalize, F.normalize)
    assert Tensor([[0, 6e4]], dtype="half").normalize().tolist() == [[0, 1]]


def test_reductions():
    check([(3, 5)], lambda x: x.softmin(0), lambda x: F.softmin(x, 0))
    check([(3, 9, 2)], lambda x: x.cummin(1))
    values, places = Tensor([3, 3, 1, 1, nan, 0, nan]).cummin()
    np.testing.assert_array_equal(values.numpy(), [3, 3, 1, 1, nan, nan, nan])
    assert places.tolist() == [0, 0, 2, 2, 4, 4, 4]
    x = Tensor([1.0, 2.0])
    assert x.allclose(x + 1e-6).item() and not x.allclose(x + 1e-3).item()


def test_nonzero_and_fixed_sizes():
    for x in (np.array([[[0, 2], [nan, 0]], [[0, 0], [0, -1]]]), np.array(3), np.zeros((2, 0))):
        check([x], lambda x: x.nonzero(), gradients=False)
    first = TinyJit(lambda x: (x.nonzero(2, -1), x.masked_select(x != 0, 2, 9)))
    for _ in range(3):
        assert [x.tolist() for x in first(Tensor([0, 5, 6, 7]))] == [[[1], [2]], [5, 6]]
    assert [x.tolist() for x in first(Tensor([0, 0, 0, 4]))] == [[[3], [-1]], [4, 9]]


def test_circular_padding_crops_first():
    widths = (1, -2, -1, 2)
    check([(1, 5, 4)], lambda x: x.pad(widths, "circular"), lambda x: F.pad(x, widths, "circular"))
    with pytest.raises(NotImplementedError, match="wraps more"):
        Tensor.ones(5).pad((3, -5), "circular")


def test_shapes_and_keywords():
    x = Tensor([[1, 2], [3, 4]])
    assert x.pad_to(None, 3, value=7).shrink_to((1, None)).tolist() == [[1, 2, 7]]
    with pytest.raises(ValueError, match="pad_to"):
        x.pad_to(1, 2)
    check([(3, 5, 2)], lambda x: x.unfold(1, 0, 2))
    assert Tensor.stack([x, x], dim=2).shape == (2, 2, 2)
    assert x.empty_like("half").dtype is Tensor.arange(0, 2, 1, "half").dtype is dtypes.half
    assert Tensor.ones(2, buffer=False).clone("CPU").device == "CPU"
    check(
        [(4, 3), (4, 3), (3,)],
        lambda x, y, w: x.binary_crossentropy_logits(y, pos_weight=w.detach()),
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w.detach()),
        gradients=False,
    )
    check([(2, 5)], nn.RMSNorm(5, 1e-3, False), torch.nn.RMSNorm(5, 1e-3, False))


def test_numbers_in_and_out():
    assert (float(Tensor([1.5])), int(Tensor(-2.7)), int(Tensor(2**40))) == (1.5, -2, 2**40)
    with pytest.raises(ValueError, match="2 elements"):
        float(Tensor.ones(2))
    with pytest.raises(TypeError, match="Tensor.stack"):
        Tensor([Tensor(1.0), Tensor(2.0)])
    theirs = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    ours, wanted = Tensor(theirs), theirs.tolist()
    theirs += 1
    assert ours.dtype is dtypes.bfloat16 and ours.tolist() == wanted
    assert Tensor(torch.ones(2).to(torch.float8_e4m3fn)).dtype is dtypes.fp8e4m3


def test_training_is_a_setting():
    with Context(TRAINING=1, DEBUG=0):
        assert Tensor.training and TRAINING and TRAINING.value == 1
        with Tensor.train(False):
            assert not TRAINING
        assert not Context(TRAINING=False)(lambda: Tensor.training)()
    assert not Tensor.training


def test_a_jitted_method_trains_only_its_parameters():
    class Model:
        def __init__(self):
            self.weight, self.fixed = Tensor([1.0]), Tensor([2.0]).is_param_(False)
            self.other = Tensor([1.0])
            self.other.is_param = False

        @function(precompile=True)
        def __call__(self):
            return (self.weight * self.fixed * self.other).sum()

        @TinyJit(prune=True)
        @Context(TRAINING=1)
        def step(self):
            optimizer.zero_grad()
            return self().backward().realize(*optimizer.schedule_step())

    model = Model()
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), 0.25, fused=False)
    assert [model.step().item() for _ in range(4)] == [2, 1, 0, -1]
    assert model.weight.is_param and not model.fixed.is_param and model.other.item() == 1


def test_backward_with_nothing_marked_reaches_every_float():
    x, w, fixed = Tensor.arange(4.0).reshape(2, 2), Tensor([1.0, 2.0]), Tensor(3.0).is_param_(False)
    y = x @ w
    (y * fixed).sum().backward()
    assert (x.grad.tolist(), w.grad.tolist()) == ([[3, 6], [3, 6]], [6, 12])
    assert y.grad.tolist() == [3, 3] and fixed.grad is None and x.requires_grad is None


@pytest.mark.parametrize("wrap", [TinyJit, function])
def test_descent_by_hand_with_nothing_marked(wrap):
    w = Tensor([8.0]).realize()

    @wrap
    def step(x):
        w.grad = None
        (w * w * x).sum().backward()
        w.assign(w - w.grad / 4).realize()

    for _ in range(5):
        step(Tensor([1.0]))
    assert w.item() == 0.25


def test_backward_still_refuses_a_result_made_without_gradients():
    w, x = Tensor([1.0], requires_grad=True), Tensor([2.0])
    with Tensor.test():
        loss = (w * x + x).sum()
    with pytest.raises(RuntimeError, match="requires_grad"):
        loss.backward()


def test_schedules_under_their_later_names():
    count = Tensor([0]).realize()
    linear, values = count.assign(count + 1).linear_with_vars()
    for _ in range(3):
        run_linear(linear, values)
    assert count.item() == 3


def test_import_paths_and_helpers(capsys):
    from minigrad.llm.gguf import gguf_load
    from minigrad.uop import ops

    assert gguf_load is nn.state.gguf_load and ops.UOp is UOp
    assert isinstance(Variable("n", 0, 3).bind(1) + 1, UOp) and not helpers.WINO
    model = {"layers": [layer := nn.Linear(1, 1)], "7": 3}
    assert helpers.get_child(model, "layers.0.bias") is layer.bias
    assert helpers.get_child(model, "7") == 3
    assert helpers.partition(iter(range(4)), lambda n: n % 2) == ([1, 3], [0, 2])
    with helpers.Profiling(frac=1):
        helpers.dedup([1])
    assert "dedup" in capsys.readouterr().out
    with pytest.raises(NotImplementedError, match="grad_fxn"):
        function(grad_fxn=print)


def write_tar(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_fetch_checks_and_extracts(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path / "cache"))
    path = write_tar(tmp_path / "a.tar.gz", {"inner/file": b"text"})
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    for _ in range(2):
        assert (fetch(str(path), sha256=digest, extract=True) / "inner/file").read_text() == "text"
    with pytest.raises(OSError, match=digest):
        fetch(str(path), sha256="0" * 64)
    with pytest.raises(OSError, match="cannot extract"):
        fetch(str(write_tar(tmp_path / "b.tar.gz", {"../out": b""})), extract=True)


def test_zip_extract(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("file", bytes([1, 2] * 9))
    assert nn.state.zip_extract(tmp_path / "a.zip")["file"].tolist() == [1, 2] * 9
    with pytest.raises(CheckpointError, match="zip archive"):
        nn.state.zip_extract(Tensor(b"not a zip"))


def test_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path / "cache"))
    records = np.random.default_rng(0).integers(0, 256, (6, 2, 3073), np.uint8)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    files = {f"cifar-10-batches-bin/{n}.bin": records[i].tobytes() for i, n in enumerate(names)}
    monkeypatch.setattr(datasets, "CIFAR", write_tar(tmp_path / "cifar.tar.gz", files).as_uri())
    images, labels, tests, answers = datasets.cifar()
    assert (images.shape, labels.shape) == ((10, 3, 32, 32), (10,))
    assert answers.tolist() == records[5, :, 0].tolist()
    assert tests[1, 2, 0, 3].item() == records[5, 1, 1 + 2048 + 3]

    monkeypatch.setattr(datasets, "MNIST", f"{tmp_path.as_uri()}/")
    for part, count in (("train", 3), ("t10k", 2)):
        for kind, shape in (("images-idx3", [count, 28, 28]), ("labels-idx1", [count])):
            header = np.array([0x800 + len(shape), *shape], ">i4").tobytes()
            data = header + records.tobytes()[: math.prod(shape)]
            (last := tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))
    images, _, _, answers = datasets.mnist()
    assert images.shape == (3, 1, 28, 28) and answers.tolist() == records[0, 0, :2].tolist()
    last.write_bytes(gzip.compress(data[:-1]))
    with pytest.raises(ValueError, match="not a whole IDX file"):
        datasets.mnist()
