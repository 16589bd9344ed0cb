"""Cross-entropy's options, and its form that never holds all the logits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.against_torch import check
from support.emulator import H100, targeting, unfilled
from support.llama import assert_close

from minigrad import Context, Tensor, TinyJit, nn
from minigrad.engine.realize import Schedule
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.quant import quantize_
from minigrad.tensor import chunked_loss

CLASSES = 700  # two whole chunks and a short one
LABELS = np.array([0, 255, 256, -100, 699, 512, 3], np.int32)
HEADS = {
    "plain": lambda x, w, b: x @ w.T,
    "biased and capped": lambda x, w, b: ((x @ w.T + b) / 3).tanh() * 3,
    "with an adapter": lambda x, w, b: x @ w.T + x[:, :2] @ (w[:, 2:4] * 0.5).T,
    "tied": lambda x, w, b: (x + w[:7]) @ w.T,
    "cut": lambda x, w, b: (x @ w.T)[1:, :-1] * x[1:, :1],
}


@pytest.fixture
def chunks(monkeypatch):
    for kind in ("NUMPY", "CPU", "CUDA"):
        monkeypatch.setitem(chunked_loss.MOST_LOGITS, kind, 1000)


def is_chunked(loss):
    return any(x.op is Op.COMPOSITE and x.arg[0] == "chunked" for x in toposort([loss.node]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_weights_and_ignored_classes(reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    weight, labels = np.linspace(0.5, 2, 4, dtype="f"), np.array([[0, 2], [3, 1], [2, 3]], "i")
    ours, theirs = Tensor(weight, "NUMPY"), torch.tensor(weight)
    with Context(DEV="NUMPY"):
        check(
            [(3, 4, 2), labels, (3, 4, 2)],
            lambda x, y, z: [
                x.cross_entropy(y, weight=ours, ignore_index=2, **options),
                x.cross_entropy(z.softmax(1), weight=ours, **options),
            ],
            lambda x, y, z: [
                F.cross_entropy(x, y, theirs, ignore_index=2, **options),
                F.cross_entropy(x, z.softmax(1), theirs, **options),
            ],
        )


def test_options_that_do_not_fit_are_refused():
    x = Tensor.zeros(3, 4)
    with pytest.raises(ValueError, match="weights .* do not fit"):
        x.cross_entropy(Tensor([0, 1, 2]), weight=Tensor.ones(3))
    with pytest.raises(ValueError, match="ignore_index=1 needs indices"):
        x.cross_entropy(x, ignore_index=1)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("smoothing, weighted", [(0.0, False), (0.1, False), (0.1, True)])
def test_chunks_give_the_whole_loss_and_gradients(chunks, head, smoothing, weighted):
    def loss(x, w, b, labels):
        logits = HEADS[head](x, w, b)
        labels = labels[: logits.shape[0]].clamp(-100, logits.shape[1] - 1)
        weight = b[: logits.shape[1]].detach().exp() if weighted else None
        if isinstance(x, torch.Tensor):
            return F.cross_entropy(logits, labels, weight, label_smoothing=smoothing)
        result = logits.cross_entropy(labels, label_smoothing=smoothing, weight=weight)
        assert is_chunked(result)
        return result

    with Context(DEV="NUMPY"):
        check([(7, 8), (CLASSES, 8), (CLASSES,), LABELS], loss, tolerance=1e-4)


def test_hidden_classes_second_derivatives_and_the_gradient_of_named_logits(chunks):
    hidden = np.where(np.arange(CLASSES) // 256 == 0, -np.inf, 0).astype("f")
    labels, data = np.array([256, 699, 300]), np.random.default_rng(0).standard_normal
    x, w = (data(shape, np.float32) for shape in ((3, 8), (CLASSES, 8)))
    theirs = torch.tensor(x, requires_grad=True)
    logits = theirs @ torch.tensor(w).T + torch.tensor(hidden)
    wanted = F.cross_entropy(logits, torch.tensor(labels))
    slope, at_logits = torch.autograd.grad(wanted, [theirs, logits], create_graph=True)
    with Context(DEV="NUMPY"):
        ours = Tensor(x, requires_grad=True)
        named = ours @ Tensor(w).T + Tensor(hidden)
        loss = named.cross_entropy(Tensor(labels)).backward()
        assert is_chunked(loss)
        assert_close(ours.grad, slope.detach().numpy())
        assert_close(named.grad, at_logits.detach().numpy())
        (curve,) = loss.gradient(ours)[0].square().sum().gradient(ours)
        assert_close(curve, torch.autograd.grad(slope.square().sum(), theirs)[0].numpy())


@pytest.mark.parametrize("quant", [None, "int4"])
def test_kernels_in_half_precision(chunks, gpu, quant, monkeypatch):
    with Context(DEV="NUMPY", DEFAULT_FLOAT="HALF"):
        head, x = nn.Linear(128, CLASSES), Tensor.randn(1, 7, 128).realize()
        quantize_([head], quant) if quant else head.weight.realize()

    def results(device):
        inputs = [each.to(device).realize() for each in (x, head.bias, head.weight)]
        logits = (inputs[0] @ inputs[2].T + inputs[1]).float()
        loss = logits.sparse_categorical_crossentropy(Tensor(LABELS[None], device))
        assert is_chunked(loss) == (device == gpu)
        found = [loss, *loss.gradient(*inputs[: 2 if quant else 3])]
        Tensor.realize(*found)
        return [each.float().numpy() for each in found]

    monkeypatch.delitem(chunked_loss.MOST_LOGITS, "NUMPY")
    with targeting(gpu, H100):
        for found, wanted in zip(results(gpu), results("NUMPY"), strict=True):
            assert_close(found, wanted, 4e-3)


def test_changing_lengths(chunks):
    with Context(DEV="NUMPY"):
        w, rows = Tensor.randn(CLASSES, 8).realize(), np.ones((7, 8), "f").cumsum(0) / 7

        def slope(x, labels):
            return (x @ w.T).cross_entropy(labels).gradient(w)[0]

        jitted = TinyJit(slope)
        for count in (7, 5, 6, 3, 2):
            inputs = Tensor(rows[:count]), Tensor(LABELS[:count])
            assert_close(jitted(*inputs), slope(*inputs).numpy())


def test_a_step_holds_a_small_part_of_the_logits():
    with Context(DEV="CPU"):
        x, w = unfilled(2048, 64, dtype="float32"), unfilled(32000, 64, dtype="float32")
        loss = (x @ w.T).cross_entropy(unfilled(2048, dtype="int32"))
        schedule = Schedule([each._cell for each in (loss, *loss.gradient(x, w))])
    assert schedule.plan.arenas["CPU"] < 0.4 * 2048 * 32000 * 4
