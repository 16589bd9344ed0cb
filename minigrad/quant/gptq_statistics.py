"""What GPTQ needs to know of a layer's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from minigrad.dtype import dtypes
from minigrad.tensor import Tensor

_NEAR = 0.25  # unrelated rows hardly ever come this close
_LONGEST = 20  # times the usual difference between the two models' rows
Weighted = Callable[[Tensor], Tensor]  # scales each row of an input by how much it should count


def _zeros(rows: int, columns: int, device: str) -> Tensor:
    """Stored, so that a sum's first step needs no kernel of its own."""
    return Tensor.zeros(rows, columns, dtype=dtypes.float32, device=device).contiguous().realize()


def _rows(x: Tensor) -> Tensor:
    """In one layout, so that all inputs of a size share their kernels."""
    return x.reshape(-1, x.shape[-1]).contiguous()


def statistics(
    pairs: list[tuple[Tensor, Tensor]], weight: Tensor, weighted: Weighted
) -> tuple[Tensor, Tensor | None]:
    """Σ input inputᵀ and, if the two of a pair ever differ, Σ (float input - input) inputᵀ."""
    size = weight.shape[1]
    hessian = _zeros(size, size, weight.device)
    for x, _ in pairs:
        if x.shape[-1] != size:
            raise ValueError(f"it takes {size} inputs, and was given {x!r}")
        rows = _rows(weighted(x))
        hessian = (hessian + rows.T.matmul(rows, dtype=dtypes.float32)).realize()
    differ = any(x is not exact for x, exact in pairs)
    return hessian, _drift(pairs, hessian, weighted) if differ else None


def _drift(pairs: list[tuple[Tensor, Tensor]], hessian: Tensor, weighted: Weighted) -> Tensor:
    """Leaves out rows that are not the same thing in both, as where a router has chosen another
    token. Aiming at those would pull the weights to zero.

    A huge difference is shortened, as where a token sets off a massive activation in only one
    model. That one row would outweigh all the others.
    """
    size, device = hessian.shape[0], hessian.device
    drift, totals = _zeros(size, size, device), _zeros(2, size, device)
    differing, count = [], 0
    for x, exact in pairs:
        both = [weighted(each).reshape(-1, size) for each in (x, exact)]
        totals = (totals + Tensor.stack(*(each.float().sum(0) for each in both))).realize()
        count += both[0].shape[0]
        if x is not exact:
            differing.append(both)
    share = Tensor([1 / max(count, 1)], device, dtypes.float32)  # a number would be compiled in
    means, diagonal = totals * share, Tensor.arange(size, device=device)
    variance = (hessian[diagonal, diagonal] * share - means[0].square()).maximum(0)
    # Every feature counts alike, or a few huge ones would make all rows look the same.
    weights = (1 / (variance + variance.mean() / 100 + 1e-30)).realize(means)
    distances = [_distance(rows, exact, means, weights).realize() for rows, exact in differing]
    unlike, lengths = np.concatenate([each.numpy() for each in distances]).T
    limits = Tensor([_limit(unlike), _longest(lengths)], device, dtypes.float32)
    for (rows, exact), distance in zip(differing, distances, strict=True):
        share = (distance[:, :1] < limits[0]) * limits[1] / distance[:, 1:].maximum(limits[1])
        apart = ((exact - rows) * share).cast(rows.dtype).contiguous()  # a product keeps a NaN
        drift = (drift + apart.T.matmul(_rows(rows), dtype=dtypes.float32)).realize()
    if not math.isfinite(drift.abs().max().item()):
        raise ValueError("its calibration inputs hold NaN or infinity, or are too large to square")
    return drift


def residual_pull(errors: list[tuple[Tensor, Tensor]], weighted: Weighted) -> Tensor:
    """Σ error inputᵀ, for pairs of an input and the error of what its output will be added to.

    Huge errors are shortened, as in the drift.
    """
    pairs = [(_rows(weighted(x)), _rows(weighted(error))) for x, error in errors]
    lengths = [error.square().sum(1, keepdim=True).sqrt().realize() for _, error in pairs]
    device = pairs[0][0].device
    limit = Tensor([_longest(np.concatenate([e.numpy() for e in lengths]))], device, dtypes.float32)
    pull = _zeros(pairs[0][1].shape[1], pairs[0][0].shape[1], device)
    for (rows, error), length in zip(pairs, lengths, strict=True):
        error = (error * (limit / length.maximum(limit))).cast(rows.dtype).contiguous()
        pull = (pull + error.T.matmul(rows, dtype=dtypes.float32)).realize()
    return pull


def _longest(lengths: np.ndarray) -> float:
    return _LONGEST * float(np.median(lengths[lengths > 0]) if (lengths > 0).any() else 1)


def _distance(rows: Tensor, exact: Tensor, means: Tensor, weights: Tensor) -> Tensor:
    """For each row: 0 if the two are equal but for their means, and about 1 if unrelated.
    Beside that, the length of their difference."""
    one, other = exact.float() - means[1], rows.float() - means[0]
    apart = ((one - other).square() * weights).sum(1, keepdim=True)
    unlike = apart / (((one.square() + other.square()) * weights).sum(1, keepdim=True) + 1e-30)
    return unlike.cat((exact.float() - rows.float()).square().sum(1, keepdim=True).sqrt(), dim=1)


def _limit(distances: np.ndarray) -> float:
    """The distance up to which rows are the same thing. Few bits put even those far apart.

    Half of all unrelated rows lie beyond 1, and noisy copies do not.
    """
    mixed_up = (distances > 1).mean() > 0.05
    return _NEAR if mixed_up else max(_NEAR, 4 * float(distances.mean()))
