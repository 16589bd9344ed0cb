"""Holds Tensor operations equal to PyTorch's, in values, dtypes and gradients.

With RUN_TIME_LENGTHS=1 every size above 1 is a run-time length, with NaN past it.
"""

import numpy as np
import torch

from minigrad import Tensor, getenv
from minigrad.ir.shape import capacity
from minigrad.ir.symbol import Assumptions, Length, Symbol


def arrays(*inputs):
    """A seeded random array for each shape. Lists and arrays are taken as they are."""
    generator = np.random.default_rng(0)
    made = [generator.uniform(-2, 2, x).astype("f") if isinstance(x, tuple) else x for x in inputs]
    return [Tensor(x).numpy() if isinstance(x, list) else x for x in made]


def to_torch(array):
    return torch.tensor(array).long() if array.dtype == np.int32 else torch.tensor(array)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _with_room(array, shape):
    """A tensor of `shape`, which may hold Symbols."""
    if not any(isinstance(size, Symbol) for size in shape):
        return Tensor(array)
    widths = [(0, capacity(size) - own) for size, own in zip(shape, array.shape, strict=True)]
    filler = np.nan if array.dtype.kind == "f" else 1
    return Tensor(np.pad(array, widths, constant_values=filler))[tuple(map(slice, shape))]


def check(inputs, ours, theirs=None, gradients=True, tolerance=2e-5):
    """The functions may return several results. Each gets its own gradient for each float input.

    Everything is realized at once, which makes for the fewest kernels.
    """
    data = arrays(*inputs)
    sizes = {n for x in data for n in x.shape if n > 1 and getenv("RUN_TIME_LENGTHS")}
    lengths = {n: Length("length", 2, n + 3).bind(n) for n in sizes}
    with Assumptions(lengths.values()):
        mine = [_with_room(x, [lengths.get(n, n) for n in x.shape]) for x in data]
        _check(mine, [to_torch(x) for x in data], ours, theirs, gradients, tolerance)


def _check(mine, others, ours, theirs, gradients, tolerance):
    floats = [i for i, x in enumerate(others) if x.is_floating_point() and gradients]
    for i in floats:
        others[i].requires_grad_()
    found, wanted = as_list(ours(*mine)), as_list((theirs or ours)(*others))
    pairs = {f"result {n}": pair for n, pair in enumerate(zip(found, wanted, strict=True))}
    for label, (result, expected) in list(pairs.items()):
        if expected.requires_grad:
            seed = np.random.default_rng(1).uniform(0.5, 1.5, expected.shape).astype("f")
            slopes = result.gradient(
                *(mine[i] for i in floats),
                gradient=_with_room(seed, result.shape),
                materialize_grads=True,
            )
            references = torch.autograd.grad(
                expected,
                [others[i] for i in floats],
                torch.tensor(seed).to(expected.dtype),
                retain_graph=True,
                materialize_grads=True,
            )
            for i, pair in zip(floats, zip(slopes, references, strict=True), strict=True):
                pairs[f"gradient of {label} for input {i}"] = pair
    Tensor.realize(*(result for result, _ in pairs.values()))
    for label, (result, reference) in pairs.items():
        actual, expected = result.numpy(), reference.detach().numpy()
        assert actual.shape == expected.shape, label
        if expected.dtype.kind == "f":
            assert actual.dtype == expected.dtype, label
            np.testing.assert_allclose(actual, expected, tolerance, tolerance / 4, err_msg=label)
        else:
            assert (actual.dtype == bool) == (expected.dtype == bool), label
            assert actual.dtype.kind != "f", label
            np.testing.assert_array_equal(actual, expected, err_msg=label)
