"""Chooses the stages: nodes computed once, in a loop of their own. The rest is inlined.

A stage is stored only if something outside its kernel reads it, so making one is cheap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from minigrad.helpers import FUSE
from minigrad.ir.attention import STATISTICS, is_gathered
from minigrad.ir.node import Node
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.simplify import is_widening, without_reshapes
from minigrad.schedule.packed import DEQUANTIZE, unpacking_of

LEAVES = frozenset({Op.BUFFER, Op.VARIABLE})
_INLINE = ELEMENTWISE | VIEWS | {Op.GATHER, Op.CONSTANT, Op.IOTA, Op.UNPACKED}
_SLOW = frozenset(
    {Op.SQRT, Op.EXP, Op.EXP2, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.POW, Op.DIV, Op.MOD}
)
_SLOW_COST = 8
_LARGEST_INLINE = 96  # operations and loads
_FEW_BYTES = 2048  # reading them twice costs less than the launch that storing a result may take
FEW_QUERIES = 32  # they read each key once, so keys that are gathered are read where they lie

# What computing one element takes: for each operation or load, its cost and the bytes behind it.
Work = dict[int, tuple[int, int]]


def cost_of(node: Node) -> int:
    """Roughly, instructions for each element. Index arithmetic mostly folds away."""
    if node.op in _SLOW and (node.dtype.is_float or node.sources[1].op is not Op.CONSTANT):
        return _SLOW_COST
    if node.op is Op.MUL and node.dtype.itemsize == 8:
        return 4
    return int(node.op in ELEMENTWISE and node.dtype.is_float and node.op is not Op.CAST)


def _transparent(node: Node) -> bool:
    """Never worth storing in place of its source."""
    return node.op in VIEWS or is_widening(node)


def _tile_operands(node: Node) -> Sequence[Node]:
    """Sources that are loaded again for each tile, and so should be plain memory."""
    if node.op is Op.ATTENTION:
        few = node.arg.part in ("output", *STATISTICS) and node.sources[0].shape[-2] <= FEW_QUERIES
        keys = [each for each in node.sources[1:3] if not (few and is_gathered(each))]
        return (node.sources[0], *keys, *node.sources[6:])
    return node.sources if node.op is Op.MATMUL else ()


def choose_stages(order: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    uses: Counter[Node] = Counter()
    repeated: set[Node] = set()  # each element is read many times
    tiled: set[Node] = set()
    required = set(outputs)
    for node in reversed(order):
        passes = _transparent(node) and node not in required
        # Attention's statistics come from the loads of its output.
        own_loads = not (node.op is Op.ATTENTION and node.arg.part in STATISTICS)
        for source in set(node.sources):
            uses[source] += uses[node] if passes else own_loads
            spreads = node.op in (Op.EXPAND, Op.WINDOW, Op.GATHER) and node.size > source.size
            if spreads or (passes and node in repeated):
                repeated.add(source)
        tiled.update(node.sources[:1] if passes and node in tiled else _tile_operands(node))
        if node.op in (Op.CALL, Op.COPY):
            required.update(map(without_reshapes, node.sources))

    stages: set[Node] = set()
    work: dict[Node, Work] = {}
    for node in order:
        own: Work = {}
        if node.op in _INLINE:
            for source in node.sources:
                own.update(work[source])
            if node.op is Op.GATHER or (
                node.op in VIEWS and node.op not in (Op.RESHAPE, Op.EXTENT)
            ):
                # Through another view, the same operation is other work.
                most = node.size * 8 if node.op is Op.GATHER else node.nbytes
                own = {hash((key, node)): (c, min(b, most)) for key, (c, b) in own.items()}
            if node.sources and not _transparent(node):
                own[id(node)] = (cost_of(node), 0)
        stored = node.op not in _INLINE or node in required
        if node.op is Op.UNPACKED and node.arg:  # a product has chosen where to unpack it
            stored = unpacking_of(node) == DEQUANTIZE
        elif not stored and node.sources and not _transparent(node):
            cost, nbytes = map(sum, zip(*own.values(), strict=True))
            wasteful = nbytes > 1.25 * node.nbytes  # computing it again reads more than loading it
            stored = (
                not FUSE
                or node in tiled
                or len(own) > _LARGEST_INLINE
                or (node in repeated and (cost >= _SLOW_COST or (wasteful and cost > 0)))
                or (uses[node] > 1 and wasteful and node.size > 1 and nbytes > _FEW_BYTES)
            )
        if stored and node.op not in LEAVES:
            stages.add(node)
        work[node] = {id(node): (0, node.nbytes)} if stored else own
    return stages
