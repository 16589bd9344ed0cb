"""Reverse-mode differentiation: one rule for each op, and a walk that applies them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from minigrad.dtype import dtypes, least_upper_dtype
from minigrad.helpers import ceil_div
from minigrad.ir import attention, composite, indexed
from minigrad.ir.label import labelled
from minigrad.ir.node import Node, all_positions, inverse, resized, toposort
from minigrad.ir.ops import VIEWS, Op
from minigrad.ir.recompute import Recomputation
from minigrad.ir.shape import Run, identical, stretches

Gradients = Sequence[Node | None]


def settled(x: Node) -> Node:
    """`x` read from memory. A compiler may round a recomputed value differently each time, which
    would break a test for equality with its own maximum."""
    views, result = [], x
    while result.op in VIEWS and result.buffer is None:
        views.append(result)
        result = result.sources[0]
    result = result.mark(Op.CONTIGUOUS)
    for view in reversed(views):
        result = view.replace(result)
    return composite.composite("settled", result, [x])  # one of the views may want its gradient


@composite.gradient_of("settled")
def _settled(gradient: Node, output: Node, x: Node) -> Gradients:
    return [gradient]


def _extreme(gradient: Node, loses: Node, tied: Node) -> Node:
    return loses.where(0, tied.where(gradient * 0.5, gradient))


def _power(gradient: Node, node: Node, base: Node, exponent: Node) -> Gradients:
    slope = exponent.equals(0).where(0, exponent * base.apply(Op.POW, exponent - 1))
    flat = base.equals(0) & ~(exponent < 0)
    return gradient * slope, gradient * flat.where(0, node * base.apply(Op.LOG))


def _slice(gradient: Node, node: Node, x: Node) -> Gradients:
    if identical(node.size, 0) or any(step != 1 for _, step in node.arg) and not node.size:
        return [x.like(0)]
    for axis, (start, step) in enumerate(node.arg):
        count = gradient.shape[axis]
        if step < 0:
            gradient = gradient.slice_axis(axis, Run(count - 1, count, -1))
            start, step = start + step * (count - 1), -step
        span = (count - 1) * step + 1
        if step > 1 and not identical(count, 1):
            gradient = gradient.spaced(axis, step)
        gradient = gradient.pad_axis(axis, start, x.shape[axis] - start - span)
    return [gradient]


def overlap_sum(windows: Node, *sweeps: tuple[int, int, int, int]) -> Node:
    """The transpose of `Node.window`s, each given as the length of its axis and then its arg.

    Each element collects from the windows that hold it, so no two threads add to one place.
    """
    rank, shape = len(windows.shape) - len(sweeps), windows.shape
    for last, (length, axis, stride, dilation) in enumerate(sweeps, rank):
        turns = ceil_div(shape[last], stride) if dilation == 1 else shape[last]
        shape = resized(resized(shape, axis, length), last, turns)
    index = all_positions(shape, windows.device)
    aligned = []
    for last, (_, axis, stride, dilation) in enumerate(sweeps, rank):
        place, turn = index[axis], index[last]
        if dilation == 1:  # only the windows that hold it are visited
            index[axis] = place / stride - turn
            index[last] = place.apply(Op.MOD, stride) + turn * stride
        else:
            shift = dilation * shape[last]  # keeps the dividend positive, so division rounds down
            start = place - turn * dilation + shift * stride
            index[axis] = start / stride - shift
            aligned.append(start.apply(Op.MOD, stride).equals(0))
    spread = windows.gather(index)
    for condition in aligned:
        spread = condition.where(spread, 0)
    total = spread.sum(*range(rank, len(shape))).reshape(shape[:rank])
    return composite.composite("overlap_sum", total, [windows], *sweeps)


@composite.gradient_of("overlap_sum")
def _overlap_sum(gradient: Node, output: Node, windows: Node, *sweeps: Sequence[int]) -> Gradients:
    for size, (_, axis, *steps) in zip(windows.shape[len(output.shape) :], sweeps, strict=True):
        gradient = gradient.window(axis, size, *steps)
    return [gradient]


def _reduce(gradient: Node, node: Node, x: Node) -> Gradients:
    op, axes = node.arg
    if op is Op.ADD:
        return [gradient.expand(x.shape)]
    if op is Op.MAX:
        x = settled(x)
        chosen = (x.equals(x.reduce(Op.MAX, axes)) | ~x.equals(x)).cast(x.dtype)
        return [chosen * (gradient / chosen.sum(*axes))]
    zero = x.equals(0)
    zeros, nonzero = zero.cast(dtypes.int32), zero.where(1, x)
    others = nonzero.reduce(Op.MUL, axes) / nonzero
    return [zeros.sum(*axes).equals(zeros).where(gradient * others, 0)]


def _scan(gradient: Node, node: Node, x: Node) -> Gradients:
    op, axis = node.arg
    backwards = Run(x.shape[axis] - 1, x.shape[axis], -1)

    def later_sum(terms: Node) -> Node:
        return terms.slice_axis(axis, backwards).scan(Op.ADD, axis).slice_axis(axis, backwards)

    if op is Op.ADD:
        return [later_sum(gradient)]
    if op is Op.MAX:
        x = settled(x)
        index = all_positions(x.shape, x.device)
        leads = x.equals(x.scan(Op.MAX, axis)) | ~x.equals(x)
        index[axis] = leads.where(index[axis], 0).scan(Op.MAX, axis)
        return [x.like(0).scatter(index, gradient, Op.ADD)]
    # Past a zero every product is zero, and only the first zero has a gradient.
    zeros = x.equals(0).cast(dtypes.int32).scan(Op.ADD, axis)
    first = x.equals(0) & zeros.equals(1)
    at_first = later_sum(gradient * first.where(1, x).scan(Op.MUL, axis))
    return [zeros.equals(0).where(later_sum(gradient * node) / x, first.where(at_first, 0))]


def _scatter(gradient: Node, node: Node, base: Node, values: Node, *index: Node) -> Gradients:
    if node.arg is Op.ADD:
        return gradient, gradient.gather(index)
    if node.arg is None:
        return gradient.scatter(index, values.like(0)), gradient.gather(index)
    base, values = settled(base), settled(values)
    largest = base.scatter(index, values, Op.MAX)
    kept = base.equals(largest).cast(node.dtype)
    won = values.equals(largest.gather(index)).cast(node.dtype)
    share = gradient / kept.scatter(index, won, Op.ADD)
    return kept * share, won * share.gather(index)


def _dot(gradient: Node, node: Node, left: Node, right: Node) -> Gradients:
    dtype = least_upper_dtype(node.dtype, left.dtype)

    def towards(x: Node, other: Node) -> Node:
        axes = [axis for axis, size in enumerate(x.shape) if stretches(size, other.shape[axis])]
        return gradient.cast(dtype).dot(other.cast(dtype), axes, x.dtype)

    return towards(left, right), towards(right, left)


def _composite(gradient: Node, node: Node, _: Node, *inputs: Node) -> Gradients:
    name, *settings = node.arg
    return None, *composite.GRADIENTS[name](gradient, node, *inputs, *settings)


# Each rule takes the gradient, the node and its sources. Ops left out have a gradient of zero.
RULES: dict[Op, Callable[..., Gradients]] = {
    Op.CAST: lambda g, node, x: [g.cast(x.dtype)],
    Op.NEG: lambda g, node, x: [-g],
    Op.ABS: lambda g, node, x: [(x > 0).where(g, (x < 0).where(-g, 0))],
    Op.TRUNC: lambda g, node, x: [g.like(0)],
    Op.FLOOR: lambda g, node, x: [g.like(0)],
    Op.ROUND: lambda g, node, x: [g.like(0)],
    Op.SQRT: lambda g, node, x: [g / (node * 2)],
    Op.EXP: lambda g, node, x: [g * node],
    Op.EXP2: lambda g, node, x: [g * node * math.log(2)],
    Op.LOG: lambda g, node, x: [g / x],
    Op.SIN: lambda g, node, x: [g * x.apply(Op.COS)],
    Op.COS: lambda g, node, x: [-g * x.apply(Op.SIN)],
    Op.TANH: lambda g, node, x: [g * (1 - node * node)],
    Op.ERF: lambda g, node, x: [g * (-(x * x)).apply(Op.EXP) * (2 / math.sqrt(math.pi))],
    Op.ADD: lambda g, node, x, y: [g, g],
    Op.SUB: lambda g, node, x, y: [g, -g],
    Op.MUL: lambda g, node, x, y: [g * y, g * x],
    Op.DIV: lambda g, node, x, y: [g / y, -g * (node / y)],
    Op.MOD: lambda g, node, x, y: [g, -g * (x / y).apply(Op.TRUNC)],
    Op.POW: _power,
    Op.MAX: lambda g, node, x, y: [_extreme(g, a < b, x.equals(y)) for a, b in ((x, y), (y, x))],
    Op.MIN: lambda g, node, x, y: [_extreme(g, b < a, x.equals(y)) for a, b in ((x, y), (y, x))],
    Op.WHERE: lambda g, node, condition, x, y: [None, condition.where(g, 0), condition.where(0, g)],
    Op.AFTER: lambda g, node, x, flag: [g],
    Op.RESHAPE: lambda g, node, x: [g.reshape(x.shape)],
    Op.PERMUTE: lambda g, node, x: [g.permute(inverse(node.arg))],
    Op.EXPAND: lambda g, node, x: [g.sum_to(x.shape)],
    Op.SLICE: _slice,
    Op.PAD: lambda g, node, x: [
        g.slice([Run(start, n) for start, n in zip(node.arg, x.shape, strict=True)])
    ],
    Op.WINDOW: lambda g, node, x: [overlap_sum(g, (x.shape[node.arg[0]], *node.arg))],
    Op.IDENTITY: lambda g, node, x: [g],
    Op.CONTIGUOUS: lambda g, node, x: [g],
    Op.CHANNELS_LAST: lambda g, node, x: [g],
    Op.CONTIGUOUS_BACKWARD: lambda g, node, x: [g.mark(Op.CONTIGUOUS)],
    Op.SHORTCUT: lambda g, node, fused, written: [g, g],
    Op.COMPOSITE: _composite,
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.GATHER: lambda g, node, table, *index: [table.like(0).scatter(index, g, Op.ADD)],
    Op.SCATTER: _scatter,
    Op.DOT: _dot,
    Op.GATHER_DOT: indexed.gradients,
    Op.SCATTER_DOT: indexed.gradients,
    Op.ATTENTION: lambda g, node, *sources: attention.gradients(node, g),
    Op.COPY: lambda g, node, x: [g.to(x.device)],
    Op.CALL: lambda g, node, *sources: node.arg.gradient(node, g),
}


def differentiate(root: Node, seed: Node, targets: Collection[Node]) -> dict[Node, Node]:
    """The gradient of each of `targets` that `root` depends on, given `root`'s own."""
    wanted = {target.serial for target in targets}
    oldest = min(wanted, default=root.serial)
    routes: dict[Node, dict[int, Node]] = {}

    def parents(node: Node) -> list[Node]:
        sources = dict(enumerate(node.sources)) if node.op in RULES else {}
        if node.op is Op.COMPOSITE:
            del sources[0]
        elif node.op is Op.SHORTCUT:
            del sources[1 if wanted.isdisjoint(node.arg) else 0]
        elif node.op is Op.ATTENTION and node.arg.part != "output":
            sources = {0: attention.plain(node)}  # a second derivative
        routes[node] = {
            place: source
            for place, source in sources.items()
            if source.dtype.is_float and source.serial >= oldest
        }
        return list(routes[node].values())

    order = toposort([root], parents)
    reaching: set[Node] = set()
    for node in order:
        if node.serial in wanted or not reaching.isdisjoint(routes[node].values()):
            reaching.add(node)

    found = {root: seed}
    recomputation = Recomputation()
    for node in reversed(order):
        route = {place: source for place, source in routes[node].items() if source in reaching}
        if not route or node not in found:
            continue
        label = Node.labeller and (node.label or Node.labeller())._replace(phase="backward")
        with labelled(label):
            if node.op is Op.ATTENTION and node.arg.part != "output":
                results: Gradients = [found[node]]
            else:
                own = recomputation.for_rule(node, found[node])
                results = RULES[node.op](found[node], own, *own.sources)
            for place, source in route.items():
                if place < len(results) and (result := results[place]) is not None:
                    found[source] = found[source] + result if source in found else result
    return {target: found[target] for target in targets if target in found}
