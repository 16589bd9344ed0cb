"""Turns a graph whose shapes hold Symbols into one whose shapes are numbers.

Each axis gets its *capacity*, the most that its size can be. The size itself, its *extent*, becomes
a VARIABLE. What lies between the two may be anything, even NaN, so every operation that looks along
an axis masks it. No value depends on a kernel skipping that part, which only saves time.

A value that outlives the schedule is stored dense, at the start of a buffer that has room for its
capacity. So the rest of the engine, and the caller, see an ordinary tensor of the true shape.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from minigrad.dtype import dtypes, index_dtype
from minigrad.helpers import CHECK_KERNELS, CHECK_NAN, next_power_of_two
from minigrad.ir.label import labelled
from minigrad.ir.node import (
    Node,
    Shape,
    broadcast_shape,
    constant,
    identity_of,
    inverse,
    iota,
    needed_sources,
    positions,
    stored,
    toposort,
    variable,
)
from minigrad.ir.ops import ELEMENTWISE, MARKERS, SCHEDULED_MARKERS, Extent, Op
from minigrad.ir.shape import as_size, capacity, identical, is_one, same_shape
from minigrad.ir.symbol import Symbol

Outputs = Sequence[tuple[Node, Node | None]]  # each with the stored node that it overwrites
_LARGE, _MOST_WASTE = 1 << 29, 16  # elements, and the factor by which capacity may exceed them


def _varying(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Symbol)]


def _front(shape: Shape) -> list[int]:
    """A length is stored outermost, so that [batch, length, width] is a run of rows with no gaps.

    The last axis stays the last, as kernels want.
    """
    return [axis for axis in _varying(shape)[-1:] if axis < len(shape) - 1]


def _stored_order(shape: Shape) -> list[int]:
    front = _front(shape)
    return front + [axis for axis in range(len(shape)) if axis not in front]


def _permuted(x: Node, order: Sequence[int]) -> Node:
    if x.op is Op.PERMUTE:
        return x.sources[0].permute([x.arg[axis] for axis in order])
    return x.permute(order)


def _runs(shape: Shape) -> list[Shape]:
    """Cut before each axis that varies. The used part of each run is then a prefix of it."""
    cuts = [0, *_varying(shape), len(shape)]
    return [shape[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]


def _dense(shape: Shape) -> Shape:
    end = _varying(shape)[-1] + 1
    return math.prod(shape[:end]), *shape[end:]


class _Lowering:
    """Methods take and give nodes in the axis order of the original, and shapes with Symbols."""

    def __init__(self) -> None:
        self.done: dict[Node, Node] = {}
        self.buffers: dict[Node, Node] = {}
        self.extents: dict[Any, Node] = {}
        self.sizes: dict[Any, tuple[Any, int]] = {}  # since guards may narrow them on the way

    def _size(self, size: Any) -> tuple[Any, int]:
        if not isinstance(size, Symbol):
            return size, size
        if size.key not in self.sizes:
            self.sizes[size.key] = as_size(size), capacity(size)
        return self.sizes[size.key]

    def settled(self, shape: Shape) -> Shape:
        return tuple([n if type(n) is int else self._size(n)[0] for n in shape])

    def room(self, shape: Shape) -> Shape:
        return tuple([n if type(n) is int else self._size(n)[1] for n in shape])

    def number(self, size: Any, device: str) -> Node:
        size, most = self._size(size)
        dtype = index_dtype(most)
        if not isinstance(size, Symbol):
            return constant(size, dtype, device)
        if (key := (size.key, device)) not in self.extents:
            self.extents[key] = variable(size, 0, most, dtype, device)
        return self.extents[key]

    def inside(self, shape: Shape, axes: Sequence[int], device: str) -> Node:
        """Whether an element is within the extents of `axes`."""
        result = constant(True, dtypes.bool, device, (1,) * len(shape))
        for axis in set(axes).intersection(_varying(shape)):
            place = positions(self.room(shape), axis, device)
            result = result & (place < self.number(shape[axis], device))
        return result

    def marked(self, x: Node, shape: Shape, zeroed: Sequence[int] = ()) -> Node:
        """Says how much of `x` is needed, with zeros in the rest of the `zeroed` axes."""
        order = x.arg if x.op is Op.PERMUTE else range(len(shape))
        inner = x.sources[0] if x.op is Op.PERMUTE else x
        for axis in sorted(_varying(shape), key=lambda axis: axis in zeroed):
            sources = inner, self.number(shape[axis], x.device)
            arg = Extent(order[axis], axis in zeroed)
            inner = Node(Op.EXTENT, x.dtype, inner.shape, sources, arg)
        return inner.permute(order)

    def resized(self, x: Node, room: Shape) -> Node:
        """Equal sizes can have unequal capacities."""
        if x.shape == room:
            return x
        x = x.slice([range(min(pair)) for pair in zip(x.shape, room, strict=True)])
        return x.pad([(0, wanted - own) for own, wanted in zip(x.shape, room, strict=True)])

    def operand(self, source: Node, shape: Shape) -> Node:
        assert source.shape == shape, f"{source!r} does not have the shape {shape}"
        return self.resized(self.done[source], self.room(shape))

    def broadcast_operand(self, source: Node, shape: Shape) -> tuple[Node, Shape]:
        pairs = zip(self.settled(source.shape), shape, strict=True)
        own = tuple(1 if is_one(size) else whole for size, whole in pairs)
        return self.operand(source, own), own

    def in_order(self, node: Node, shape: Shape, operands: Sequence[Node], *first: Node) -> Node:
        """`node` on `first` and `operands`, which have its rank and are put in stored order."""
        order, room = _stored_order(shape), self.room(shape)
        sources = (*first, *[_permuted(each, order) for each in operands])
        room = tuple(room[axis] for axis in order)
        result = Node(node.op, node.dtype, room, sources, node.arg, node.device)
        return result.permute(inverse(order))

    def reshaped(self, x: Node, old: Shape, new: Shape) -> Node:
        def measures(shape: Shape) -> Shape:
            return tuple(math.prod(each) for run in _runs(shape) for each in (run, self.room(run)))

        if not same_shape(measures(old), measures(new)):
            return self.regrouped(x, old, new)
        room, before, after = self.room(new), _stored_order(old), _stored_order(new)
        if not (_front(old) and _front(new) and identical(old[before[0]], new[after[0]])):
            return x.reshape(room)
        return _permuted(x, before).reshape([room[axis] for axis in after]).permute(inverse(after))

    def regrouped(self, x: Node, old: Shape, new: Shape) -> Node:
        """A reshape that moves the gaps: a gather, whose strides are known only at run time."""
        room, device = self.room(new), x.device
        if 0 in room or 0 in x.shape:
            return constant(0, x.dtype, device, room)
        ends = [max(_varying(shape), default=-1) + 1 for shape in (old, new)]
        tails = [math.prod(shape[end:]) for shape, end in zip((old, new), ends, strict=True)]
        row = math.gcd(*tails)  # so many neighbours stay neighbours, and can be loaded together
        table, grid = (
            (*shape[:end], tail // row, row)
            for shape, end, tail in zip((old, new), ends, tails, strict=True)
        )
        dtype = index_dtype(max(x.size, math.prod(room)))
        place = constant(0, dtype, device)
        for axis, size in enumerate(grid[:-1]):
            own = positions(self.room(grid), axis, device).cast(dtype)
            place = place * self.number(size, device).cast(dtype) + own
        if x.op is Op.IOTA:  # as when random bits are drawn
            flat = place * row + positions(self.room(grid), -1, device).cast(dtype)
            return self.reshaped(flat.cast(x.dtype), grid, new)
        index = [positions(self.room(grid), -1, device)]
        for axis in reversed(range(len(table) - 1)):
            if is_one(table[axis]):
                index.insert(0, place.like(0))
                continue
            count = self.number(table[axis], device).cast(dtype)
            index.insert(0, place.apply(Op.MOD, count) if axis else place)
            place = place / count
        x = self.marked(self.reshaped(x, old, table), table)
        order = _stored_order(grid)
        spread = [_permuted(each.expand(self.room(grid)), order) for each in index]
        return self.reshaped(x.gather(spread).permute(inverse(order)), grid, new)

    def load(self, node: Node, shape: Shape) -> Node:
        dense = self.settled(_dense(shape)) if _varying(shape) else shape
        x = self.buffers[node] = stored(node.buffer, node.dtype, self.room(dense), node.device)
        x = self.reshaped(x, dense, shape)
        # Such as a padding mask: one that inner loops read is better gathered once than in each.
        scattered = len(dense) == 1 and sum(not is_one(size) for size in shape) > 1
        return x.mark(Op.CONTIGUOUS) if scattered else x

    def store(self, node: Node) -> Node:
        shape = self.settled(node.shape)
        if not _varying(shape):
            return self.done[node]
        dense = self.settled(_dense(shape))
        return self.marked(self.reshaped(self.done[node], shape, dense), dense)

    def reduce(self, node: Node, x: Node, shape: Shape) -> Node:
        (op, axes), order = node.arg, _stored_order(shape)
        if axes != (len(shape) - 1,) or axes[0] in _varying(shape):
            x = self.marked(x, shape, axes if op is Op.ADD else ())
        x = _permuted(x, order)
        if op is not Op.ADD:
            x = self.inside(shape, axes, x.device).permute(order).where(x, identity_of(op, x.dtype))
        return x.reduce(op, map(order.index, axes)).permute(inverse(order))

    def dot(self, node: Node, shape: Shape) -> Node:
        product = broadcast_shape(*[self.settled(source.shape) for source in node.sources])
        order = _stored_order(shape if _varying(shape) else product)
        left, right = (
            _permuted(self.marked(*self.broadcast_operand(source, product), node.arg), order)
            for source in node.sources
        )
        return left.dot(right, map(order.index, node.arg), node.dtype).permute(inverse(order))

    def scatter(self, node: Node, shape: Shape) -> Node:
        """A place past the base's extent may be written, as nothing reads it."""
        spread = self.settled(node.sources[1].shape)
        values, first, *rest = (self.operand(source, spread) for source in node.sources[1:])
        order = _stored_order(spread)
        inside = self.inside(spread, range(len(spread)), node.device).permute(order)
        first = inside.where(_permuted(first, order), -1)
        values, *rest = (_permuted(x, order) for x in (self.marked(values, spread), *rest))
        sources = (self.operand(node.sources[0], shape), values, first, *rest)
        return Node(Op.SCATTER, node.dtype, self.room(shape), sources, node.arg)

    def indexed(self, node: Node, shape: Shape) -> Node:
        """Choices past the extent get no id, and so no work."""
        left, right, ids = (self.settled(source.shape) for source in node.sources)
        if node.op is Op.GATHER_DOT:
            shapes = [left if is_one(left[0]) else (*ids, *left[1:]), (*right[:2], left[2])]
            zeroed = [(2,), (0, 2)]
        else:
            shapes, zeroed = [(*ids, left[1], own[2]) for own in (left, right)], [(1,), (1,)]
        parts = zip(node.sources, shapes, zeroed, strict=False)
        sources = [self.marked(self.operand(x, own), own, axes) for x, own, axes in parts]
        sources.append(self.inside(ids, [0], node.device).where(self.done[node.sources[2]], -1))
        return Node(node.op, node.dtype, self.room(shape), tuple(sources))

    def attention(self, node: Node, shape: Shape) -> Node:
        scores = self.settled(node.sources[3].shape)
        *batch, queries, keys = scores
        if node.arg.empty == "nan":
            bool(keys)  # with no keys at all the written form gives zeros, so guard against that
        depth, width = (self.settled(node.sources[place].shape)[-1] for place in (0, 2))
        matrices = [(queries, depth), (keys, depth), (keys, width), *[(queries, keys)] * 3]
        matrices += [(queries, width), *[(queries, 1)] * 3]
        sources = []
        for place, (source, matrix) in enumerate(zip(node.sources, matrices, strict=False)):
            own = (*batch, *matrix)
            x = self.operand(source, own)
            if place == 3:
                x = x & self.inside(scores, range(len(scores)), node.device)
            elif place < 2 and len(node.sources) == 6:  # the mask replaces their scores
                x = self.marked(x, own, (len(batch) + 1,))
            elif place not in (4, 5):  # a weight of zero would not cancel a NaN
                x = self.marked(x, own, (len(batch), len(batch) + 1))
            sources.append(x)
        part = {"query": 0, "key": 1, "value": 2, "output": 6}.get(node.arg.part, 7)
        room = self.room((*batch, *matrices[part]))
        result = Node(Op.ATTENTION, node.dtype, room, tuple(sources), node.arg)
        return self.resized(result, self.room(shape))

    def view(self, node: Node, x: Node, old: Shape, shape: Shape) -> Node:
        """Of a view or a scan, which keep each axis apart."""
        room = self.room(shape)
        if node.op is Op.PERMUTE:
            x = _permuted(x, node.arg)
        elif node.op is Op.SLICE:
            runs = zip(x.shape, node.arg, room, strict=True)
            kept = [
                range(size)[start::step][:most] or range(0) for size, (start, step), most in runs
            ]
            x = self.marked(x, old).slice(kept)
        elif node.op is Op.PAD:
            grown = [axis for axis, size in enumerate(old) if not identical(size, shape[axis])]
            x = self.marked(x, old, grown).pad([(before, 0) for before in node.arg])
        elif node.op is Op.WINDOW:
            x = self.marked(x, old).window(node.arg[0], room[-1], *node.arg[1:])
        elif node.op is Op.SORT:
            x = self.inside(old, [1], x.device).where(self.marked(x, old), x.dtype.max)
            x = x.mark(Op.SORT)
        else:
            x = self.marked(x, old).scan(*node.arg)
        return self.resized(x, room)

    def lower(self, node: Node) -> Node:
        op, shape = node.op, self.settled(node.shape)
        sources = needed_sources(node)
        if node.buffer is not None:
            return self.load(node, shape) if _varying(node.shape) else node
        if op is Op.BUFFER:  # overwritten, which is reported later
            return stored(None, node.dtype, self.room(shape), node.device)
        if op in MARKERS and op not in SCHEDULED_MARKERS:
            return self.operand(sources[0], shape)
        if not any(_varying(each.shape) for each in (node, *sources)):
            return node.replace(*[self.done[source] for source in sources])
        if op is Op.IOTA:
            return iota(self.room(shape)[0], node.device).cast(node.dtype)
        if op in ELEMENTWISE or op in MARKERS or op in (Op.CONSTANT, Op.COPY):
            return self.in_order(node, shape, [self.operand(source, shape) for source in sources])
        if op is Op.CALL:
            operands = tuple(self.done[source] for source in sources)
            return Node(op, node.dtype, shape, operands, node.arg, node.device)
        if op is Op.EXPAND:
            order, room = _stored_order(shape), self.room(shape)
            x = _permuted(self.broadcast_operand(sources[0], shape)[0], order)
            return x.expand([room[axis] for axis in order]).permute(inverse(order))
        if op in (Op.DOT, Op.SCATTER, Op.ATTENTION):
            return getattr(self, op.name.lower())(node, shape)
        if op in (Op.GATHER_DOT, Op.SCATTER_DOT):
            return self.indexed(node, shape)
        x, old = self.done[sources[0]], self.settled(sources[0].shape)
        if op is Op.RESHAPE:
            return self.reshaped(x, old, shape)
        if op is Op.REDUCE:
            return self.resized(self.reduce(node, x, old), self.room(shape))
        if op is Op.GATHER:
            index = [self.operand(source, shape) for source in sources[1:]]
            return self.in_order(node, shape, index, self.marked(x, old, range(len(old))))
        return self.view(node, x, old, shape)


def _limit(order: Sequence[Node]) -> None:
    """Guards on the sizes that cannot be left free, or not over all of their range."""
    checked = CHECK_KERNELS or CHECK_NAN  # they would take the unused part for a fault
    for node in order:
        sizes: list[Any] = [size for size in node.shape if isinstance(size, Symbol)]
        if node.op is Op.CALL:  # it works on whole buffers
            sizes += [n for each in node.sources for n in each.shape if isinstance(n, Symbol)]
        if checked or node.op is Op.CALL:
            for size in sizes:
                int(size)
        elif sizes and (most := math.prod(map(capacity, node.shape))) > _LARGE:
            whole: Any = node.size
            if most > _MOST_WASTE * (whole.evaluate({}) if isinstance(whole, Symbol) else whole):
                for each in (each for size in sizes for each in size.variables):
                    each.within(each.low, next_power_of_two(max(each.bound_value(), 1)))


def has_extents(order: Sequence[Node]) -> bool:
    return any(isinstance(size, Symbol) for node in order for size in node.shape)


def fix_sizes(nodes: Iterable[Node]) -> None:
    """Puts numbers in place of Symbols, which ties a capture to them. No value changes."""
    for node in nodes:
        node.shape = tuple(map(int, node.shape))


def at_capacity(order: Sequence[Node], outputs: Outputs) -> tuple[list[Node], Outputs]:
    """`order` has all that `outputs` need. The results are of the same kinds."""
    _limit(order)
    lowering = _Lowering()
    for node in sorted(order, key=lambda node: -1 if node.buffer is not None else node.serial):
        with labelled(node.label):
            lowering.done[node] = lowering.lower(node)
    lowered = [
        (lowering.store(node), home and lowering.buffers.get(home, home)) for node, home in outputs
    ]
    roots = [node for pair in lowered for node in pair if node is not None]
    return toposort(roots, needed_sources), lowered
