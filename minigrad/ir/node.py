"""The one node type, and the functions that build nodes of the right shape and dtype.

Builders assume that their arguments make sense: the Tensor layer checks what users pass.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minigrad.dtype import ConstType, DType, dtypes, index_dtype, sum_acc_dtype
from minigrad.ir.ops import COMPARISONS, MARKERS, ROUNDED, VIEWS, Op, Scalar
from minigrad.ir.shape import (
    Run,
    Shape,
    as_run,
    as_size,
    broadcast_shape,
    capacity,
    identical,
    is_one,
    is_whole,
    same_shape,
    stretches,
)
from minigrad.ir.symbol import Symbol

serials = itertools.count()


class Node:
    """A value. What it equals never changes; the remaining fields say who holds it, and where."""

    __slots__ = (
        *("op", "dtype", "shape", "sources", "arg", "device", "serial", "label"),
        *("buffer", "tracked", "owner", "cell", "users", "region", "__weakref__"),
    )
    # Names the part of the user's program that is making nodes; set while profiling or debugging.
    labeller: Callable[[], Any] | None = None

    def __init__(
        self,
        op: Op,
        dtype: DType,
        shape: Shape,
        sources: tuple[Node, ...] = (),
        arg: Any = None,
        device: str | None = None,
    ) -> None:
        self.op, self.dtype, self.shape, self.sources, self.arg = op, dtype, shape, sources, arg
        self.device: str = device or sources[0].device
        self.serial = next(serials)  # above that of every source
        self.label = Node.labeller() if Node.labeller else None
        self.buffer: Any = None  # storage, once the value is computed
        self.owner: Any = None  # weak: the Tensor that wants this node's gradient
        self.cell: Any = None  # weak: the cell that took this node as its value
        self.region: Any = None  # the checkpoint whose backward pass computes it again
        self.users: set[weakref.ref[Node]] | None = None
        tracked = False
        for source in sources:
            tracked = tracked or source.tracked
            if source.users is None:
                source.users = set()
            source.users.add(weakref.ref(self, source.users.discard))
        # Tracked nodes may be differentiated, so they keep their sources once computed.
        self.tracked: bool = tracked and dtype.kind == "f" and op is not Op.DETACH

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype.name}{list(self.shape)}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def replace(self, *sources: Node) -> Node:
        """The same operation on other sources of the same shapes."""
        return Node(self.op, self.dtype, self.shape, sources, self.arg, self.device)

    def like(self, value: ConstType) -> Node:
        return constant(value, self.dtype, self.device, self.shape)

    def apply(self, op: Op, *others: Node | ConstType) -> Node:
        """An elementwise operation. Shapes broadcast; numbers take this node's dtype."""
        operands = broadcast(self, *(o if isinstance(o, Node) else self.like(o) for o in others))
        dtype = dtypes.bool if op in COMPARISONS else self.dtype
        return Node(op, dtype, operands[0].shape, operands)

    def where(self, chosen: Node | ConstType, otherwise: Node | ConstType) -> Node:
        model = chosen if isinstance(chosen, Node) else otherwise
        assert isinstance(model, Node), "where: one branch must give the dtype"
        branches = (x if isinstance(x, Node) else model.like(x) for x in (chosen, otherwise))
        operands = broadcast(self, *branches)
        return Node(Op.WHERE, model.dtype, operands[0].shape, operands)

    def __neg__(self) -> Node:
        return self.apply(Op.NEG)

    def __invert__(self) -> Node:
        return self.apply(Op.NOT)

    def __add__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.SUB, other)

    def __rsub__(self, other: ConstType) -> Node:
        return self.like(other) - self

    def __mul__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.DIV, other)

    def __rtruediv__(self, other: ConstType) -> Node:
        return self.like(other) / self

    def __and__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.AND, other)

    def __or__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: Node | int) -> Node:
        return self.apply(Op.SHL, other)

    def __rshift__(self, other: Node | int) -> Node:
        return self.apply(Op.SHR, other)

    def __lt__(self, other: Node | ConstType) -> Node:
        return self.apply(Op.LT, other)

    def __gt__(self, other: Node | ConstType) -> Node:
        return (other if isinstance(other, Node) else self.like(other)) < self

    def equals(self, other: Node | ConstType) -> Node:
        return self.apply(Op.EQ, other)

    def cast(self, dtype: DType) -> Node:
        dtype = dtype.unpacked
        return self if dtype is self.dtype else Node(Op.CAST, dtype, self.shape, (self,))

    def bitcast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else Node(Op.BITCAST, dtype, self.shape, (self,))

    def widen(self) -> Node:
        """Narrow floats as float32, for work of several steps that should round once."""
        return self.cast(dtypes.float32) if self.dtype.is_narrow else self

    def mark(self, op: Op, arg: Any = None) -> Node:
        return Node(op, self.dtype, self.shape, (self,), arg)

    def reshape(self, shape: Sequence[int]) -> Node:
        shape = tuple(shape)
        return (
            self if same_shape(shape, self.shape) else Node(Op.RESHAPE, self.dtype, shape, (self,))
        )

    def permute(self, order: Sequence[int]) -> Node:
        order = tuple(order)
        if order == tuple(range(len(order))):
            return self
        return Node(Op.PERMUTE, self.dtype, tuple(self.shape[i] for i in order), (self,), order)

    def swap(self, first: int = -2, second: int = -1) -> Node:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def expand(self, shape: Sequence[int]) -> Node:
        shape = tuple(shape)
        padded = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        return (
            padded
            if same_shape(shape, padded.shape)
            else Node(Op.EXPAND, self.dtype, shape, (padded,))
        )

    def slice(self, ranges: Sequence[range | Run]) -> Node:
        runs = [as_run(kept) for kept in ranges]
        pairs = list(zip(runs, self.shape, strict=True))
        if any(isinstance(run.start, Symbol) for run in runs):
            return self._moving_slice(runs)
        if all(is_whole(run, size) for run, size in pairs):
            return self
        arg = tuple((run.start, run.step) for run in runs)
        return Node(Op.SLICE, self.dtype, tuple(as_size(run.length) for run in runs), (self,), arg)

    def _moving_slice(self, runs: Sequence[Run]) -> Node:
        """One kernel serves every start."""
        pairs = list(zip(runs, self.shape, strict=True))
        rest = self.slice([Run(0, n) if isinstance(run.start, Symbol) else run for run, n in pairs])
        shape = tuple(as_size(run.length) for run in runs)
        index = all_positions(shape, self.device)
        for axis, ((start, length, step), size) in enumerate(pairs):
            if isinstance(start, Symbol):
                first = from_symbol(start, self.device)
                if step == 1 and not isinstance(room := size - length, Symbol):
                    # The clamp changes no value; it proves that no bounds check is needed.
                    first = first.apply(Op.MAX, 0).apply(Op.MIN, room)
                index[axis] = index[axis] * step + first.cast(index[axis].dtype)
        return rest.gather(index)

    def slice_axis(self, axis: int, kept: range | Run) -> Node:
        return self.slice([kept if i == axis else Run(0, n) for i, n in enumerate(self.shape)])

    def pad(self, widths: Sequence[tuple[int, int]]) -> Node:
        shape = tuple(as_size(n + sum(width)) for n, width in zip(self.shape, widths, strict=True))
        starts = tuple(as_size(before) for before, _ in widths)
        if same_shape(shape, self.shape):
            return self
        if any(isinstance(start, Symbol) for start in starts):
            index = [positions(shape, axis, self.device) - at for axis, at in enumerate(starts)]
            return self.gather(index)
        return Node(Op.PAD, self.dtype, shape, (self,), starts)

    def pad_axis(self, axis: int, before: int, after: int) -> Node:
        return self.pad([(before, after) if i == axis else (0, 0) for i in range(len(self.shape))])

    def spaced(self, axis: int, stride: int) -> Node:
        """With `stride - 1` zeros between neighbours."""
        shape, length = self.shape, self.shape[axis]
        wide = self.reshape((*shape[: axis + 1], 1, *shape[axis + 1 :]))
        wide = wide.pad_axis(axis + 1, 0, stride - 1).reshape(resized(shape, axis, length * stride))
        return wide.slice_axis(axis, Run(0, (length - 1) * stride + 1))

    def window(self, axis: int, size: int, stride: int, dilation: int) -> Node:
        count = (self.shape[axis] - dilation * (size - 1) - 1) // stride + 1
        shape = (*resized(self.shape, axis, count), size)
        return Node(Op.WINDOW, self.dtype, shape, (self,), (axis, stride, dilation))

    def reduce(self, op: Op, axes: Iterable[int]) -> Node:
        """Narrow floats accumulate in float32. Reduced axes stay, with size 1."""
        axes = tuple(sorted(a % len(self.shape) for a in axes if not is_one(self.shape[a])))
        if not axes:
            return self
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        wide = self.widen()
        return Node(Op.REDUCE, wide.dtype, shape, (wide,), (op, axes)).cast(self.dtype)

    def sum(self, *axes: int) -> Node:
        return self.reduce(Op.ADD, axes)

    def sum_to(self, shape: Shape) -> Node:
        """Undoes a broadcast from `shape`, which has this node's rank."""
        return self.sum(*(axis for axis, n in enumerate(shape) if stretches(n, self.shape[axis])))

    def scan(self, op: Op, axis: int) -> Node:
        wide = self.widen()
        return Node(Op.SCAN, wide.dtype, self.shape, (wide,), (op, axis)).cast(self.dtype)

    def gather(self, indices: Sequence[Node]) -> Node:
        """`self[indices]`, with one integer node for each axis; they broadcast together."""
        spread = broadcast(*indices)
        return Node(Op.GATHER, self.dtype, spread[0].shape, (self, *spread))

    def scatter(self, indices: Sequence[Node], values: Node, op: Op | None = None) -> Node:
        """This node with `values` written, added or maxed in at `indices`.

        Those out of range are dropped. To overwrite, the others must differ from one another.
        """
        base = self.widen() if op else self
        if op and base.dtype.itemsize < 4:  # a GPU's atomics take whole words
            base = base.cast(dtypes.int32)
        spread = broadcast(values.cast(base.dtype), *indices)
        return Node(Op.SCATTER, base.dtype, self.shape, (base, *spread), op).cast(self.dtype)

    def dot(self, other: Node, axes: Iterable[int], dtype: DType | None = None) -> Node:
        """The sum over `axes`, which both have in full, of the broadcast product."""
        dtype = dtype or self.dtype
        if self.dtype.is_fp8:  # bfloat16 holds every value of both types
            left, right = (
                x.cast(dtypes.bfloat16).mark(Op.UNPACKED, ROUNDED) for x in (self, other)
            )
            wide = dtype if dtype is dtypes.bfloat16 else dtypes.float32
            return left.dot(right, axes, wide).cast(dtype)
        axes = tuple(sorted(axis % len(self.shape) for axis in axes))
        product = broadcast_shape(self.shape, other.shape)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(product))
        return Node(Op.DOT, dtype, shape, (self, other), axes)

    def matmul(self, other: Node, dtype: DType | None = None) -> Node:
        """[..., M, K] times [..., K, N], of equal rank."""
        left = self.reshape((*self.shape, 1))
        right = other.reshape((*other.shape[:-2], 1, *other.shape[-2:]))
        product = left.dot(right, [-2], dtype)
        return product.reshape((*product.shape[:-2], product.shape[-1]))

    def to(self, device: str) -> Node:
        if device == self.device:
            return self
        return Node(Op.COPY, self.dtype, self.shape, (self,), None, device)


def constant(value: ConstType, dtype: DType, device: str, shape: Shape = ()) -> Node:
    if isinstance(value, Symbol):
        return from_symbol(value, device).cast(dtype).expand(shape)
    return Node(Op.CONSTANT, dtype.unpacked, shape, (), dtype.hold(value), device)


def variable(symbol: Symbol, low: int, high: int, dtype: DType, device: str) -> Node:
    """The host works out its value for each run."""
    return Node(Op.VARIABLE, dtype, (), (), Scalar(low, high, symbol.evaluate({}), symbol), device)


def from_symbol(symbol: Symbol, device: str) -> Node:
    dtype = index_dtype(max(-symbol.vmin, symbol.vmax) + abs(symbol.offset))
    total = constant(symbol.offset, dtype, device)
    for product, factor in symbol.terms:
        term = Symbol(((product, 1),), 0)
        total = total + variable(term, term.vmin, term.vmax, dtype, device) * factor
    return total


def stored(buffer: Any, dtype: DType, shape: Shape, device: str) -> Node:
    node = Node(Op.BUFFER, dtype, shape, (), None, device)
    node.buffer = buffer
    return node


def iota(size: int, device: str) -> Node:
    return Node(Op.IOTA, index_dtype(capacity(size)), (size,), (), None, device)


def positions(shape: Shape, axis: int, device: str) -> Node:
    """The index along `axis`, shaped to broadcast against `shape`."""
    return iota(shape[axis], device).reshape(resized((1,) * len(shape), axis, shape[axis]))


def all_positions(shape: Shape, device: str) -> list[Node]:
    return [positions(shape, axis, device) for axis in range(len(shape))]


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    """A balanced tree of choices, so that neither it nor its gradient is quadratic."""
    fan_in = 16  # each element tests this many pieces before a level is put in memory
    level = [piece for piece in pieces if not identical(piece.shape[axis], 0)] or [pieces[0]]
    while len(level) > fan_in:
        groups = (level[start : start + fan_in] for start in range(0, len(level), fan_in))
        level = [concatenate(group, axis).mark(Op.CONTIGUOUS) for group in groups]
    total = sum(piece.shape[axis] for piece in level)
    position = positions(resized(level[0].shape, axis, total), axis, level[0].device)
    start = level[0].shape[axis]
    joined = level[0].pad_axis(axis, 0, total - start)
    for piece in level[1:]:
        placed = piece.pad_axis(axis, start, total - start - piece.shape[axis])
        joined = (position < start).where(joined, placed)
        start += piece.shape[axis]
    return joined


def identity_of(op: Op, dtype: DType) -> ConstType:
    """The result of reducing nothing."""
    return dtype.min if op is Op.MAX else dtype.hold(op is Op.MUL)


def accumulator(dtype: DType) -> DType:
    """The type in which a dot of `dtype` accumulates."""
    return sum_acc_dtype(dtype) if dtype.is_float else dtype


def resized(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast(*nodes: Node) -> tuple[Node, ...]:
    shape = nodes[0].shape
    if all(same_shape(node.shape, shape) for node in nodes):
        return nodes
    shape = broadcast_shape(*(node.shape for node in nodes))
    return tuple(node.expand(shape) for node in nodes)


def under_views(node: Node) -> tuple[list[Node], Node]:
    """The views that lead to `node`, outermost first, and what they are views of."""
    views = []
    while node.op in VIEWS or node.op is Op.DETACH:
        views.append(node)
        node = node.sources[0]
    return views, node


def through_views(views: list[Node], node: Node) -> Node:
    """The views that `under_views` gave, of another node."""
    for view in reversed(views):
        node = Node(view.op, node.dtype, view.shape, (node, *view.sources[1:]), view.arg)
    return node


def toposort(roots: Iterable[Any], parents: Callable[[Any], Sequence[Any]] | None = None) -> list:
    """Everything that `roots` depend on, sources first, in an order set by structure alone."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, finished = stack.pop()
        if finished:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            for source in reversed(parents(item) if parents else item.sources):
                if source not in seen:
                    stack.append((source, False))
    return order


def needed_sources(node: Node) -> Sequence[Node]:
    """What must be computed before `node` can be."""
    if node.buffer is not None:
        return ()
    return node.sources[:1] if node.op in MARKERS else node.sources
