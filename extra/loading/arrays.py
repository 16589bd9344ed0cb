"""Lazy arrays joined and rearranged without being read. Packed ones stay packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import Tensor
from minigrad.formats.lazy_array import LazyArray
from minigrad.formats.packed_array import PackedArray, covering
from minigrad.ir.packed import SHARED_PARTS


def _pieces(parts: Sequence[LazyArray], axis: int, kept: range) -> list[LazyArray]:
    """What each of `parts`, laid end to end along `axis`, has of the run `kept`."""
    start, pieces = 0, []
    for part in parts:
        size = part.shape[axis]
        if own := range(max(kept.start - start, 0), min(kept.stop - start, size)):
            pieces.append(part.run(axis, own))
        start += size
    return pieces


def concatenate(parts: Sequence[LazyArray], axis: int = 0) -> LazyArray:
    """Vectors or matrices, end to end. Packed matrices join only by rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    across = {(len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}
    if len(across) > 1 or axis >= len(first.shape):
        raise ValueError(f"the shapes {sorted({part.shape for part in parts})} do not join")
    total = sum(part.shape[axis] for part in parts)
    shape = (*first.shape[:axis], total, *first.shape[axis + 1 :])
    if any(isinstance(part, PackedArray) for part in parts):
        return _packed_rows(parts, shape)

    def cut(along: int, kept: range) -> LazyArray:
        if along == axis:
            return concatenate(_pieces(parts, axis, kept), axis)
        return concatenate([part.run(along, kept) for part in parts], axis)

    if len(dtypes := {part.dtype.name for part in parts}) > 1:
        raise ValueError(f"the types {', '.join(sorted(dtypes))} do not join")
    return LazyArray(
        first.dtype, shape, lambda: np.concatenate([p.read() for p in parts], axis), cut
    )


def _packed_rows(parts: Sequence[Any], shape: tuple[int, ...]) -> PackedArray:
    kinds = {getattr(part, "kind", part.dtype) for part in parts}
    if len(kinds) > 1 or (kind := parts[0].kind).grouping != "row":
        names = ", ".join(sorted(map(str, kinds)))
        raise ValueError(f"only one packed type, with groups along rows, can be joined: {names}")

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        pieces: list[Any] = [piece.run(1, columns) for piece in _pieces(parts, 0, rows)]
        tables: dict[str, list[np.ndarray]] = {}
        places = {}
        for piece in pieces:  # through the host, so that one kernel repacks any number of them
            for name, table in piece.parts(device).items():
                tables.setdefault(name, []).append(table._read())
                places[name] = table.device
        for name in tables.keys() & SHARED_PARTS:
            if not all(np.array_equal(each, tables[name][0]) for each in tables[name]):
                own = "act-orders" if name == "order" else name
                raise ValueError(f"matrices with {own} of their own cannot be joined")
            del tables[name][1:]
        for name in [name for name in tables if name.endswith(("_step", "_base"))]:
            # Each serves a run of a table's entries, and all runs must be of one length.
            sizes = [len(each) for each in tables[name[:-5]]]
            runs = [math.ceil(n / len(each)) for n, each in zip(sizes, tables[name], strict=True)]
            run = math.gcd(*sizes, *runs)
            tables[name] = [
                each.repeat(own // run)[: size // run]
                for each, own, size in zip(tables[name], runs, sizes, strict=True)
            ]
        return {name: Tensor(np.concatenate(each), places[name]) for name, each in tables.items()}

    return PackedArray.of(kind, shape, window, parts[0].compute)


def as_matrix(array: LazyArray) -> LazyArray:
    """A stack of matrices, one below another."""
    if len(array.shape) < 3:
        return array
    shape = (math.prod(array.shape[:-1]), array.shape[-1])
    return LazyArray(array.dtype, shape, lambda: array.read().reshape(shape))


def separate_pairs(array: LazyArray, head_dim: int) -> LazyArray:
    """Query or key rows in Meta's RoPE order, (2i, 2i+1), moved to Hugging Face's, (i, i+D/2)."""

    def read() -> np.ndarray:
        pairs = array.read().reshape(-1, head_dim // 2, 2, *array.shape[1:])
        return pairs.swapaxes(1, 2).reshape(array.shape)

    def cut(axis: int, kept: range) -> LazyArray:
        if axis:
            return separate_pairs(array.run(axis, kept), head_dim)
        heads, first = covering(kept, head_dim), kept.start % head_dim
        rows = range(heads.start * head_dim, heads.stop * head_dim)
        part = separate_pairs(array.run(0, rows), head_dim)
        return part if rows == kept else part[first : first + len(kept)]

    return LazyArray(array.dtype, array.shape, read, cut)
