"""Kernels skip what lies past a run-time length, in each of their forms."""

import dataclasses

import numpy as np
import pytest
from support.emulator import targeting
from support.extents import FROM_ZERO, attend, compare, like, normal

from extra.models.packing import together
from minigrad import Device, Tensor, Variable
from minigrad.engine.realize import Schedule
from minigrad.ir.symbol import Assumptions


def layer(x, n):
    """Its results need each of a dot's lengths, and sums down columns."""
    hidden = x.layernorm() @ like(x, x.shape[2], 72)
    return (hidden.transpose(1, 2) @ x).sum(0) + Tensor.einsum("bli,blj->ij", hidden, x)


def sums(x, n):
    centred = x - x.mean(2, keepdim=True)
    return centred.sin() + (centred * x).sum((0, 1)) / 64


def scores(x, n):
    """The length is not the outermost axis."""
    return ((x @ x.transpose(1, 2)) / 8).softmax().square() @ x


def choosing(device, **wanted):
    """Few processors, so that a block takes several tiles, and options with these fields."""

    def chooser(decision, options, preferred):
        if decision == "split K":
            return wanted.get("splits") if wanted.get("splits") in options else 1
        fields = {k: v for k, v in wanted.items() if hasattr(preferred, k)}
        fitting = (o for o in options if all(getattr(o, k, None) == v for k, v in fields.items()))
        return next(fitting, preferred) if fields else preferred

    target = dataclasses.replace(Device[device].target, processors=2, chooser=chooser)
    return targeting(device, target)


@pytest.mark.parametrize("wanted", [{"persistent": True}, {"persistent": False, "splits": 3}])
def test_dots_on_a_gpu(gpu, wanted):
    with choosing(gpu, **wanted):
        assert compare(layer, [96, 96, 0, 1, 45], 3, 32, gpu, "float16", 4e-3) == 2


def test_column_sums_on_a_gpu(gpu):
    assert compare(sums, [130, 130, 0, 1, 45], 3, 24, gpu) == 2


def test_attention_leaves_out_whole_tiles_on_a_gpu(gpu):
    def packed(x, n):
        positions = (Tensor.arange(n, device=x.device) % 50)[None]
        return attend(x, together(positions)) @ like(x, 32, 8)

    assert compare(packed, [260, 100, 0, 129], 1, 32, gpu, "float16", 4e-3) == 2


def test_an_inner_length_on_a_gpu(gpu):
    assert compare(scores, [64, 64, 0, 1, 45], 2, 16, gpu) == 2


def test_attention_on_a_gpu(gpu):
    function = FROM_ZERO["causal attention with dropout"]
    assert compare(function, [70, 70, 0, 1, 65], 1, 32, gpu, "float16", 4e-3) == 2


@pytest.mark.parametrize("function", [layer, sums, scores])
def test_on_the_cpu(function):
    assert compare(function, [150, 150, 0, 1, 45, 131], 3, 40, "CPU") == 2


def test_a_dot_over_two_lengths_on_a_gpu(gpu):
    batch, length = Variable("batch", 0, 5).bind(3), Variable("length", 0, 40).bind(17)
    data = normal(5, 40, 72)
    data[3:], data[:, 17:] = np.nan, np.nan
    with Assumptions([batch, length]):
        x = Tensor(data, gpu, "float16")[:batch, :length]
        found = Tensor.einsum("bli,blj->ij", x, x).numpy()
    used = data[:3, :17].reshape(-1, 72)
    np.testing.assert_allclose(found, used.T @ used, atol=0.1)


def test_every_large_kernel_of_a_training_step_stops_at_the_length(gpu):
    if Device[gpu].target.capability < 90:
        pytest.skip("needs the copy engine")
    n = Variable("n", 0, 128).bind(50)
    shapes = (8, 128, 64), (64, 256), (256, 64), (256,)
    whole, *weights = (Tensor(normal(*shape), gpu, "float16").realize() for shape in shapes)
    with Assumptions([n]):
        x = whole[:, :n]
        loss = ((x.layernorm() @ weights[0] + weights[2]).gelu() @ weights[1] + x).square().sum(2)
        wanted = [each._cell for each in loss.gradient(*weights, gradient=loss.ones_like())]
        del x, loss
        steps = [
            step
            for step in Schedule(wanted)
            if step.kernels[0].size >= 8 * 128 * 64 or "dot" in step.name
        ]
    by_rows = [step for step in steps if step.kernels[0].live]
    by_depth = [step for step in steps if "!k || k <" in step.program.source]
    assert len(by_rows) >= 4 and len(by_depth) == 2
    assert [step for step in steps if step not in by_rows + by_depth] == []
    assert all(len(step.program.maps) == 2 for step in by_depth)
