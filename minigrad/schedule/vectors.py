"""Matrix-vector products. On a GPU, a launch costs as much as megabytes of weights.

So two more things fuse here than into other row kernels. Each block can compute the vector for
itself (a norm), and it can take rows in pairs, for an epilogue that mixes the two (RoPE).
"""

from __future__ import annotations

import math
from collections.abc import Callable

from minigrad.ir.index import Expr, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.schedule.groups import FINAL, UNFUSED, Access, Group, Grouping, element_roots
from minigrad.schedule.kernel import Kernel, body_of, loop_size
from minigrad.schedule.target import Target

_LONGEST_VECTOR = 16384  # it is kept in one block's registers
_MOST_PROLOGUE_BYTES = 10  # for each element of the vector, read again by every block
_MOST_PROLOGUE_COST = 64


def is_matrix_vector(grouping: Grouping, group: Group) -> bool:
    """Whether the only work at each element is to add up something that involves a vector."""
    columns = group.columns or 0
    longest = _LONGEST_VECTOR if columns % 8 == 0 else _LONGEST_VECTOR // 4
    if Op.REDUCE not in group.ops or not 64 <= columns <= longest or group.size < 16 * columns:
        return False
    for stage in (stage for stage in group.stages if loop_size(stage) == group.size):
        reads = grouping.reads[stage]
        if stage.op is not Op.REDUCE or stage.arg[0] is not Op.ADD or not stage.dtype.is_float:
            return False
        if any(grouping.group.get(source) is group for source in reads):
            return False
        if not any(how is Access.COLUMN and node.size == columns for node, how in reads.items()):
            return False
    return True


def _suits(group: Group, target: Target) -> bool:
    """A CPU has the skeleton only for sums in float32."""
    single = all(stage.dtype.name == "float32" for stage in group.stages if stage.op is Op.REDUCE)
    return target.kind == "cuda" or (target.kind == "cpu" and single)


def paired_rows(rows: int, distance: int) -> tuple[Expr, Expr]:
    """Two rows `distance` apart, in terms of the variables `band` and `offset`."""
    first = variable("band", rows // (2 * distance)) * (2 * distance) + variable("offset", distance)
    return first, first + distance


def row_period(kernel: Kernel) -> int:
    """After how many rows a matrix has the same scales again, as with groups on axis 0. Or 1."""
    columns, lowering = kernel.columns or 1, kernel.lowering()
    row = variable("row", rows := kernel.size // columns)
    for stage in kernel.stages_of(Op.REDUCE):
        lowering.at(stage.sources[0], row * columns)
    for _, index in lowering.loads:
        digits = (each for each in toposort([index]) if each.op is Op.DIGIT)
        for divisor, modulus in (each.arg for each in digits if each.sources[0] is row):
            if divisor == 1 and modulus and rows % (4 * modulus) == 0:
                if index is row % modulus * columns:
                    return modulus
    return 1


def _reads_in_pairs(grouping: Grouping, stage: Node, group: Group, distance: int) -> bool:
    rows = paired_rows(loop_size(stage), distance)
    lowering = Lowering({node: place for place, node in enumerate(grouping.reads[stage])})
    for root in element_roots(stage):
        for row in rows:
            lowering.at(root, row)
    return all(index in rows for node, index in lowering.loads if grouping.group.get(node) is group)


def _pair_distance(grouping: Grouping, group: Group, child: Group, fixed: int | None) -> int | None:
    """How far apart the rows are that `child` mixes, if it can be an epilogue of `group`."""
    rows = group.size // (group.columns or 1)
    if child.columns or child.size != rows or child.ops & UNFUSED:
        return None
    sources = {node for stage in child.stages for node in grouping.reads[stage]}
    if any(node.op in FINAL or node.size != rows for node in sources.intersection(group.stages)):
        return None
    shapes = {n.shape for n in body_of(child.stages, grouping.is_stage)[0] if n.size == rows}
    strides = {math.prod(shape[axis + 1 :]) for shape in shapes for axis in range(len(shape))}
    options = [fixed] if fixed else sorted(strides | {stride // 2 for stride in strides | {rows}})
    for distance in (each for each in options if each and rows % (2 * each) == 0):
        if all(_reads_in_pairs(grouping, stage, group, distance) for stage in child.stages):
            return distance
    return None


def _is_prologue(grouping: Grouping, group: Group, products: dict[Group, int | None]) -> bool:
    """Whether `group` only makes the vector of some products, which could each make it."""
    members = set(group.stages)
    if group.ops & (UNFUSED | FINAL | {Op.MATMUL}) or group.columns not in (None, group.size):
        return False
    if not members.isdisjoint(grouping.outputs) or group.cost > _MOST_PROLOGUE_COST:
        return False
    for stage in members:
        for reader in set(grouping.readers[stage]) - members:
            product = grouping.group[reader]
            if product not in products or product.columns != group.size:
                return False
            wanted = Access.ROW if stage.size == 1 else Access.COLUMN
            if reader.op is not Op.REDUCE or grouping.reads[reader][stage] is not wanted:
                return False
    inputs = {source for stage in members for source in grouping.reads[stage]} - members
    loaded = sum(node.dtype.itemsize for node in inputs if node.size > 1)
    plain = all(n.size <= group.size for n in inputs)
    return plain and loaded <= _MOST_PROLOGUE_BYTES


def vector_kernels(
    grouping: Grouping, target_of: Callable[[str], Target]
) -> dict[Group, Kernel | None]:
    """The kernel of each matrix-vector product, and None for each group that they took over."""
    products: dict[Group, int | None] = {
        group: None
        for group in grouping.groups()
        if is_matrix_vector(grouping, group) and _suits(group, target_of(group.stages[0].device))
    }
    for group in products:
        for child in sorted(group.children, key=lambda child: child.stages[0].serial):
            distance = _pair_distance(grouping, group, child, products[group])
            if distance and not grouping.separated(group, child):
                grouping.absorb(group, child)
                products[group] = distance

    prologues: dict[Group, Group] = {}
    for group in products:
        for parent in sorted(group.parents, key=lambda parent: parent.stages[0].serial):
            free = parent.children.isdisjoint(prologues)
            if free and parent not in products and _is_prologue(grouping, parent, products):
                prologues.update(dict.fromkeys(parent.children, parent))

    kernels: dict[Group, Kernel | None] = dict.fromkeys(prologues.values())
    for group, distance in products.items():
        kernel = kernels[group] = grouping.kernel(group, prologues.get(group))
        kernel.pair_distance = distance or row_period(kernel)
    return kernels
