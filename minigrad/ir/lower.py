"""From nodes to scalar expressions: the one place where a view becomes an index."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

from minigrad.ir import scalar
from minigrad.ir.index import FALSE, TRUE, ZERO, Expr, flatten, literal, unflatten, variable
from minigrad.ir.node import Node, inverse
from minigrad.ir.ops import MARKERS, Op

Coordinates = tuple[Expr, ...]
# An element of a node. Loads are masked by the last part, which is false in padding.
Request = tuple[Node, Coordinates, Expr]


class Lowering:
    """Lowers nodes down to those in `parameters`, which are loaded, and those in `computed`.

    A kernel puts a stage in `computed` once it has that stage's value at the element it is working
    on. The scheduler fuses stages only where that is the element which later stages read.
    """

    def __init__(self, parameters: Mapping[Node, int]) -> None:
        self.parameters = parameters
        self.computed: dict[Node, Expr] = {}
        # For a kernel that works on several elements at once, the values by index instead.
        self.computed_at: dict[tuple[Node, Expr], Expr] = {}
        self.loads: dict[tuple[Node, Expr], None] = {}  # each node read, and at what index
        self.by_key = False  # whether the kernel holds keys, and loops over queries
        self.granted: set[Expr] = set()  # conditions that the kernel's loops make true
        self._known: dict[Request, Expr] = {}

    def at(self, node: Node, index: Expr, valid: Expr = TRUE) -> Expr:
        """The element of `node` that has `index` elements before it."""
        return self.value(node, unflatten(index, node.shape), valid)

    def value(self, node: Node, coordinates: Sequence[Expr], valid: Expr = TRUE) -> Expr:
        first = (node, tuple(coordinates), valid)
        stack, result = [(first, self._lower(*first))], None
        while stack:
            try:
                request = stack[-1][1].send(result)  # type: ignore[arg-type]
            except StopIteration as finished:
                result = self._known[stack.pop()[0]] = finished.value
                continue
            result = self._known.get(request)
            if result is None:
                stack.append((request, self._lower(*request)))
        assert result is not None
        return result

    def scattered(self, node: Node, index: Expr) -> tuple[Expr, Expr, Expr]:
        """One of a SCATTER's values, where it goes, and whether that is in range."""
        value, *indices = (self.at(source, index) for source in node.sources[1:])
        places, inside = _checked(indices, node.shape, TRUE)
        return value, flatten(places, node.shape), inside

    def _lower(self, node: Node, at: Coordinates, valid: Expr) -> Generator[Request, Expr, Expr]:
        op, dtype = node.op, node.dtype
        if node in self.computed:
            return self.computed[node]
        if self.computed_at and (node, flatten(at, node.shape)) in self.computed_at:
            return self.computed_at[node, flatten(at, node.shape)]
        if node in self.parameters:
            index = flatten(at, node.shape)
            self.loads[node, index] = None
            if op is Op.VARIABLE:
                bounds = (node.arg[1].low, node.arg[1].high)
                return scalar.load(self.parameters[node], dtype, ZERO, TRUE, bounds)
            return scalar.load(self.parameters[node], dtype, index, valid)
        if op is Op.VARIABLE:  # for an analysis, which has no use for its value
            return variable("extent", node.arg[1].high + 1)
        if op is Op.CONSTANT:
            return literal(node.arg, dtype)
        if op is Op.IOTA:
            return scalar.convert(at[0], dtype)

        source = node.sources[0]
        if op is Op.PAD or op is Op.GATHER:
            if op is Op.PAD:
                indices = [each - before for each, before in zip(at, node.arg, strict=True)]
            else:
                indices = []
                for each in node.sources[1:]:
                    indices.append((yield each, at, valid))
            # An axis that is not padded is in range wherever the element is used at all.
            free = [op is Op.PAD and a == b for a, b in zip(node.shape, source.shape, strict=False)]
            places, inside = _checked(indices, source.shape, TRUE, free if op is Op.PAD else ())
            zero, mask = literal(dtype.hold(0), dtype), scalar.both(valid, inside)
            if mask is FALSE:
                return zero
            value = yield source, places, mask
            tests = scalar.conjuncts(value.sources[1]) if value.op is Op.LOAD else None
            masked = tests is not None and set(tests).issuperset(scalar.conjuncts(mask))
            return value if masked else scalar.where(inside, value, zero)
        if op is Op.TAKE:  # with no mask of its own, its loads can be as wide as the table's
            place = scalar.nearest((yield node.sources[1], at[:1], valid), source.shape[0] - 1)
            return (yield source, (place if source.shape[0] > 1 else ZERO, *at[1:]), valid)
        if op is Op.EXTENT:
            value = yield source, at, valid
            if not node.arg.zeros:
                return value
            extent = yield node.sources[1], at[: len(node.sources[1].shape)], TRUE
            inside = scalar.negative(at[node.arg.axis] - extent)
            if inside in self.granted:
                return value
            if value.op is Op.LOAD and value.sources[0] is not ZERO:
                index, mask = value.sources
                return scalar.load(value.arg, dtype, index, scalar.both(mask, inside))
            return scalar.where(inside, value, literal(dtype.hold(0), dtype))
        if op is Op.EITHER:
            return (yield node.sources[self.by_key], at, valid)
        if op in MARKERS or op is Op.AFTER:
            return (yield source, at, valid)
        if op in _VIEWS:
            return (yield source, _VIEWS[op](node, at), valid)

        operands = []
        for each in node.sources:
            operands.append((yield each, at, valid))
        if op is Op.CAST:
            return scalar.convert(operands[0], dtype)
        if op is Op.BITCAST:
            return scalar.bitcast(operands[0], dtype)
        return scalar.where(*operands) if op is Op.WHERE else scalar.apply(op, *operands)


def _checked(
    indices: Sequence[Expr], shape: Sequence[int], inside: Expr, free: Sequence[bool] = ()
) -> tuple[Coordinates, Expr]:
    places = []
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if not (free and free[axis]):
            inside = scalar.both(inside, scalar.in_range(index, size))
            index = scalar.clamp(index, size)
        places.append(index if size > 1 else ZERO)
    return tuple(places), inside


def _reshape(node: Node, at: Coordinates) -> Coordinates:
    """Axes are regrouped in the smallest runs possible, so unrelated coordinates never mix."""
    old = node.sources[0].shape
    result: list[Expr] = []
    start, outer, inner = 0, 1, 1
    for axis, size in enumerate(node.shape):
        outer *= size
        end = len(result)
        reached = inner
        while reached < outer:
            reached, end = reached * old[end], end + 1
        if reached == outer:
            index = flatten(at[start : axis + 1], node.shape[start : axis + 1])
            result += unflatten(index, old[len(result) : end])
            start, inner = axis + 1, reached
    return (*result, *[ZERO] * (len(old) - len(result)))


def _window(node: Node, at: Coordinates) -> Coordinates:
    axis, stride, dilation = node.arg
    return (*at[:axis], at[axis] * stride + at[-1] * dilation, *at[axis + 1 : -1])


_VIEWS = {
    Op.RESHAPE: _reshape,
    Op.PERMUTE: lambda node, at: tuple(at[axis] for axis in inverse(node.arg)),
    Op.EXPAND: lambda node, at: tuple(
        each if size > 1 else ZERO for each, size in zip(at, node.sources[0].shape, strict=True)
    ),
    Op.SLICE: lambda node, at: tuple(
        each * step + start for each, (start, step) in zip(at, node.arg, strict=True)
    ),
    Op.WINDOW: _window,
}
