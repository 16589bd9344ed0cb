"""What each op means, in NumPy: the oracle that generated kernels are checked against."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes
from minigrad.ir import attention, indexed
from minigrad.ir.node import Node, accumulator, identity_of, inverse, needed_sources, toposort
from minigrad.ir.ops import COMPARISONS, ELEMENTWISE, MARKERS, Op


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.NEG: np.negative,
    Op.NOT: np.invert,
    Op.ABS: np.abs,
    Op.TRUNC: np.trunc,
    Op.FLOOR: np.floor,
    Op.ROUND: np.rint,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.LOG: np.log,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.ERF: _erf,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.MOD: np.fmod,
    Op.POW: lambda x, y: np.power(x, y.copy()),  # NumPy takes shortcuts for a broadcast exponent
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.WHERE: np.where,
    Op.AFTER: lambda x, flag: x,
    Op.EITHER: np.logical_and,
}


def _widen(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.itemsize < 4 and x.dtype.kind not in "iub" else x


def saturation_type(dtype: DType) -> DType:
    """A float becomes an integer by saturating to this type, NaN as 0, and then wrapping."""
    return {dtypes.uint64: dtypes.uint64, dtypes.uint32: dtypes.int64}.get(
        dtype, dtypes.int64 if dtype.itemsize == 8 else dtypes.int32
    )


def cast(x: np.ndarray, dtype: DType) -> np.ndarray:
    x = _widen(x)
    if dtype.is_int and x.dtype.kind == "f":
        limit = saturation_type(dtype)
        over, under = x >= float(limit.max + 1), x <= float(limit.min)
        x = np.where(over | under | np.isnan(x), 0, x).astype(limit.numpy)
        x = np.where(over, limit.numpy.type(limit.max), x)
        x = np.where(under, limit.numpy.type(limit.min), x)
    return dtype.round(x.astype(np.float32) if dtype.is_narrow else x)


def elementwise(op: Op, dtype: DType, *operands: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        if op is Op.CAST:
            return cast(operands[0], dtype)
        if op is Op.BITCAST:
            return operands[0].view(dtype.numpy)
        result = np.asarray(_FUNCTIONS[op](*map(_widen, operands)))
        return result if op in COMPARISONS else dtype.round(result)


def _inside(shape: tuple[int, ...], index: Sequence[np.ndarray]) -> np.ndarray:
    tests = [(each >= 0) & (each < size) for each, size in zip(index, shape, strict=True)]
    return np.asarray(np.logical_and.reduce(tests))


def _gather(node: Node, table: np.ndarray, *index: np.ndarray) -> np.ndarray:
    result, inside = np.zeros(node.shape, table.dtype), _inside(table.shape, index)
    result[inside] = table[tuple(each[inside] for each in index)]
    return result


def _scatter(node: Node, base: np.ndarray, values: np.ndarray, *index: np.ndarray) -> np.ndarray:
    result, inside = base.copy(), _inside(base.shape, index)
    places = tuple(each[inside] for each in index)
    if node.arg is None:
        result[places] = values[inside]
    else:
        _FUNCTIONS[node.arg].at(result, places, values[inside])  # type: ignore[attr-defined]
    return result


def _dot(node: Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    axes = range(left.ndim)
    summed = list(node.arg)
    rows = [a for a in axes if a not in summed and left.shape[a] != 1 == right.shape[a]]
    columns = [a for a in axes if a not in summed and left.shape[a] == 1 != right.shape[a]]
    batch = [a for a in axes if a not in summed + rows + columns]

    def matrices(x: np.ndarray, *groups: list[int]) -> np.ndarray:
        x = x.astype(accumulator(node.sources[0].dtype).numpy, copy=False)
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups[:3]]
        return x.transpose(sum(groups, [])).reshape(sizes)

    left = matrices(left, batch, rows, summed, columns)
    product = left @ matrices(right, batch, summed, columns, rows)
    order = batch + rows + columns + summed
    product = product.reshape([node.shape[axis] for axis in order]).transpose(inverse(order))
    return cast(product, node.dtype)


def _matmul(node: Node, *operands: np.ndarray) -> np.ndarray:
    left, right = (np.concatenate(operands[side::2], 2) for side in (0, 1))
    return cast(_widen(left) @ _widen(right).swapaxes(1, 2), node.dtype)


def _reduce(op: Op, dtype: DType, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    wide = np.float64 if dtype.is_float and op is Op.ADD else x.dtype
    function: Any = _FUNCTIONS[op]
    initial = identity_of(op, dtype)
    return function.reduce(x, axes, wide, keepdims=True, initial=initial).astype(x.dtype)


def _chunk(node: Node, x: np.ndarray) -> np.ndarray:
    op, rows = node.arg
    padded = np.full((node.shape[0] * rows, x.shape[1]), identity_of(op, node.dtype), x.dtype)
    padded[: len(x)] = x
    return _reduce(op, node.dtype, padded.reshape(-1, rows, x.shape[1]), (1,))[:, 0]


def _scan(node: Node, x: np.ndarray, *carries: np.ndarray) -> np.ndarray:
    function: Any = _FUNCTIONS[node.arg[0]]
    wide = np.float64 if node.dtype.is_float and node.arg[0] is Op.ADD else x.dtype
    return cast(function.accumulate(x, node.arg[1], wide).astype(x.dtype), node.dtype)


def _sort(node: Node, x: np.ndarray) -> np.ndarray:
    cuts = range(node.arg, x.shape[1], node.arg) if node.arg else []
    return np.concatenate([np.sort(run) for run in np.split(x, cuts, 1)], 1)


def _slice(node: Node, x: np.ndarray) -> np.ndarray:
    x = x[tuple(slice(start, None, step) for start, step in node.arg)]
    return x[tuple(map(slice, node.shape))]


def _pad(node: Node, x: np.ndarray) -> np.ndarray:
    result = np.zeros(node.shape, x.dtype)
    result[tuple(slice(a, a + n) for a, n in zip(node.arg, x.shape, strict=True))] = x
    return result


def _window(node: Node, x: np.ndarray) -> np.ndarray:
    axis, stride, dilation = node.arg
    strides = [*x.strides, x.strides[axis] * dilation]
    strides[axis] *= stride
    return np.lib.stride_tricks.as_strided(x, node.shape, strides, writeable=False)


def _extent(node: Node, x: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """What may be anything is made as harmful as it can be."""
    harmful = math.nan if node.dtype.is_float else node.dtype.max
    places = np.indices(node.shape, sparse=True)[node.arg.axis]
    used = places < extent.reshape(extent.shape + (1,) * (x.ndim - extent.ndim))
    return np.where(used, x, np.array(0 if node.arg.zeros else harmful, x.dtype))


def _in_plain_ops(plain: Callable[[Node], Node], node: Node, *sources: np.ndarray) -> np.ndarray:
    stand_ins = [Node(Op.BUFFER, s.dtype, s.shape, device=s.device) for s in node.sources]
    known = dict(zip(stand_ins, sources, strict=True))
    return evaluate([plain(node.replace(*stand_ins))], known)[0]


_RULES: dict[Op, Callable[..., np.ndarray]] = {
    Op.CONSTANT: lambda node: np.broadcast_to(np.array(node.arg, node.dtype.numpy), node.shape),
    Op.VARIABLE: lambda node: np.array(node.arg.value, node.dtype.numpy),
    Op.IOTA: lambda node: np.arange(node.size, dtype=node.dtype.numpy),
    Op.RESHAPE: lambda node, x: x.reshape(node.shape),
    Op.PERMUTE: lambda node, x: x.transpose(node.arg),
    Op.EXPAND: lambda node, x: np.broadcast_to(x, node.shape),
    Op.SLICE: _slice,
    Op.PAD: _pad,
    Op.WINDOW: _window,
    Op.TAKE: lambda node, x, ids: x[ids.clip(0, len(x) - 1)],
    Op.EXTENT: _extent,
    Op.REDUCE: lambda node, x: _reduce(node.arg[0], node.dtype, x, node.arg[1]),
    Op.CHUNK: _chunk,
    Op.SCAN: _scan,
    Op.SORT: _sort,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.DOT: _dot,
    Op.MATMUL: _matmul,
    Op.GATHER_DOT: functools.partial(_in_plain_ops, indexed.plain),
    Op.SCATTER_DOT: functools.partial(_in_plain_ops, indexed.plain),
    Op.ATTENTION: functools.partial(_in_plain_ops, attention.plain),
    Op.COPY: lambda node, x: x,
    Op.CALL: lambda node, *inputs: node.arg.evaluate(*inputs),
}


def evaluate(
    roots: Sequence[Node], known: Mapping[Node, np.ndarray] | None = None
) -> list[np.ndarray]:
    """The values of `roots`. Nodes in `known`, and those in memory, are not computed again."""
    values = dict(known or {})

    def parents(node: Node) -> Sequence[Node]:
        return () if known and node in known else needed_sources(node)

    order = toposort(roots, parents)
    uses = Counter([*roots, *(source for node in order for source in parents(node))])
    for node in order:
        if node in values:
            continue
        operands = [values[source] for source in parents(node)]
        if node.buffer is not None:
            value = node.buffer.read(node.dtype.numpy, node.shape)
        elif node.op in ELEMENTWISE:
            value = elementwise(node.op, node.dtype, *operands)
        elif node.op in MARKERS:
            value = operands[0]
        else:
            with np.errstate(all="ignore"):
                value = _RULES[node.op](node, *operands)
        values[node] = np.asarray(value)
        for source in parents(node):
            uses[source] -= 1
            if not uses[source]:
                del values[source]
    return [values[root] for root in roots]
