"""Holds Tensor operations equal to PyTorch's, in values, dtypes and gradients."""

import numpy as np
import torch

from minigrad import Tensor


def arrays(*inputs):
    """A seeded random array for each shape. Lists and arrays are taken as they are."""
    generator = np.random.default_rng(0)
    made = [generator.uniform(-2, 2, x).astype("f") if isinstance(x, tuple) else x for x in inputs]
    return [Tensor(x).numpy() if isinstance(x, list) else x for x in made]


def to_torch(array):
    return torch.tensor(array).long() if array.dtype == np.int32 else torch.tensor(array)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def check(inputs, ours, theirs=None, gradients=True, tolerance=2e-5):
    """The functions may return several results. Each gets its own gradient for each float input.

    Everything is realized at once, which makes for the fewest kernels.
    """
    data = arrays(*inputs)
    mine, others = [Tensor(x) for x in data], [to_torch(x) for x in data]
    floats = [i for i, x in enumerate(others) if x.is_floating_point() and gradients]
    for i in floats:
        others[i].requires_grad_()
    found, wanted = as_list(ours(*mine)), as_list((theirs or ours)(*others))
    pairs = {f"result {n}": pair for n, pair in enumerate(zip(found, wanted, strict=True))}
    for label, (result, expected) in list(pairs.items()):
        if expected.requires_grad:
            seed = np.random.default_rng(1).uniform(0.5, 1.5, expected.shape).astype("f")
            slopes = result.gradient(
                *(mine[i] for i in floats), gradient=Tensor(seed), materialize_grads=True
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
