"""Cases whose batch or length is given at run time, with NaN in the part that is not used."""

import math

import torch
import torch.nn.functional as F

from extra.models.packing import together
from minigrad import Tensor, Variable
from minigrad.ir.symbol import Assumptions

from .published import MODELS
from .trial import Input, normal


def _extent(trial, capacity):
    return trial.pick(0, 1, capacity, *(trial.random.randint(0, capacity) for _ in range(5)))


def _compare(trial, ours, theirs, sizes, *specs, gradients):
    """The first input is [batch, length, width], of which `sizes` are used. So is the result."""
    capacities = specs[0].shape[:2]
    variables = [
        size if size is capacity and trial.chance(0.8) else Variable(name, 0, capacity).bind(size)
        for name, size, capacity in zip(("batch", "length"), sizes, capacities, strict=True)
    ]

    def widths(batch, length):
        return 0, 0, 0, capacities[1] - length, 0, capacities[0] - batch

    def traced(x, *others):
        rows, places = (Tensor.arange(n) < v for n, v in zip(capacities, variables, strict=True))
        poisoned = (rows[:, None] & places)[..., None].where(x, math.nan).contiguous()
        return ours(poisoned[: variables[0], : variables[1]], *others).pad(widths(*variables))

    def plain(x, *others):
        return F.pad(theirs(x[: sizes[0], : sizes[1]], *others), widths(*sizes))

    with Assumptions(each for each in variables if isinstance(each, Variable)) as assumed:
        trial.compare(traced, plain, *specs, gradients=gradients)
    assert all(low < high for _, low, high in assumed.ranges.values()), "a length became a number"


def _shape(trial, tokens):
    """The capacities, and the sizes in use."""
    length = max(trial.count(min(2048, tokens)), 2)
    batch = max(trial.count(min(3 if trial.small else 64, tokens // length)), 1)
    used = _extent(trial, batch) if batch > 1 and trial.chance(0.3) else batch
    return (batch, length), (used, _extent(trial, length))


def varying_layer(trial):
    model, gradients = trial.pick(*MODELS.values()), trial.chance(0.6)
    width, inner = trial.size(min(model.width, 2048)), trial.size(min(model.inner, 4096))
    capacities, sizes = _shape(trial, 8192)
    trial.describe(f"{sizes} of {capacities}, {width} to {inner}, {gradients=}")

    def ours(x, up, down, bias, scale):
        return x + ((x.layernorm() * scale) @ up.T + bias).gelu("none") @ down.T

    def theirs(x, up, down, bias, scale):
        return x + F.gelu((F.layer_norm(x, (width,)) * scale) @ up.T + bias) @ down.T

    matrices = Input((inner, width), width**-0.5), Input((width, inner), inner**-0.5)
    specs = normal(*capacities, width), *matrices, normal(inner), normal(width)
    _compare(trial, ours, theirs, sizes, *specs, gradients=gradients)


def varying_attention(trial):
    model, gradients = trial.pick(*MODELS.values()), trial.chance(0.6)
    heads, head = min(model.heads, 2 if trial.small else 8), trial.size(model.head)
    capacities, sizes = _shape(trial, 4096)
    mask, typical = trial.pick("none", "causal", "packed", "packed causal"), trial.count(256) + 1
    trial.describe(f"{sizes} of {capacities}, {heads}x{head}, {mask=} of {typical}, {gradients=}")

    def split(x):
        x = x.reshape(*x.shape[:2], 3, heads, head)
        return (x[:, :, part].transpose(1, 2) for part in range(3))

    def ours(x, positions):
        (batch, length, _), places = x.shape, Tensor.arange(x.shape[1])
        allowed = places <= places[:, None] if "causal" in mask else None
        if "packed" in mask:
            same = together(positions[:batch, :length], "causal" in mask)
            allowed = same if allowed is None else allowed & same
        mixed = Tensor.scaled_dot_product_attention(*split(x), allowed)
        return mixed.transpose(1, 2).reshape(batch, length, heads * head)

    def theirs(x, positions):
        (batch, length, _), (query, key, value) = x.shape, split(x)
        scores = query @ key.transpose(2, 3) / math.sqrt(head)
        if "causal" in mask:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf)
        if "packed" in mask:
            owners = (positions[:batch, :length] == 0).cumsum(1)[:, None, None]
            scores = scores.masked_fill(owners != owners.transpose(2, 3), -math.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)

    specs = normal(*capacities, 3 * heads * head), Input(capacities, below=typical)
    _compare(trial, ours, theirs, sizes, *specs, gradients=gradients)
