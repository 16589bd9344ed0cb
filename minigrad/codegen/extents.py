"""How far a skeleton's loops need go when lengths are given at run time.

Results are right without any of this, because masks are part of what a kernel computes.
"""

from __future__ import annotations

import math

from minigrad.codegen.printer import Printer
from minigrad.ir.index import TRUE, Expr, stride_of, terms_of
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import conjuncts, is_index, nearest
from minigrad.schedule.kernel import Kernel


def is_loaded(expr: Expr) -> bool:
    """Whether its value is known only at run time."""
    return any(each.op is Op.LOAD for each in toposort([expr]))


def live_count(kernel: Kernel, unit: int = 1) -> Expr | None:
    """How many runs of `unit` elements are needed in each period."""
    if (live := kernel.live) is None:
        return None
    extent = nearest(kernel.lowering().value(live.extent, ()), live.period // live.stride)
    return (extent * live.stride + (unit - 1)) // unit


def _counts_batches(kernel: Kernel) -> bool:
    return bool(kernel.live and kernel.live.period > _matrix_size(kernel))


def _matrix_size(kernel: Kernel) -> int:
    return math.prod(kernel.stages_of(Op.MATMUL)[0].shape[1:])


def live_rows(kernel: Kernel, rows: int = 1) -> Expr | None:
    """How many strips of `rows` are needed in each of a dot's matrices."""
    return None if _counts_batches(kernel) else live_count(kernel, rows * (kernel.columns or 1))


def live_batches(kernel: Kernel) -> Expr | None:
    """How many of a dot's matrices are needed."""
    return live_count(kernel, _matrix_size(kernel)) if _counts_batches(kernel) else None


def read_variables(out: Printer, kernel: Kernel) -> None:
    """Loads the lengths now. Only the host writes them, so they need not wait for a kernel."""
    if kernel.live or any(node.op is Op.EXTENT for node in kernel.body):
        lowering = kernel.lowering()
        for node in kernel.inputs:
            if node.op is Op.VARIABLE:
                out(lowering.value(node, ()))


def unneeded(out: Printer, kernel: Kernel, first: str, span: int) -> str | None:
    """C's test that nothing is needed from element `first` to the next multiple of `span`.

    Such elements need not be stored, but a sum down columns must still store its zeros.
    """
    live, needed = kernel.live, live_count(kernel)
    if not (live and needed) or live.period < kernel.size and live.period % span:
        return None
    place = first if live.period == kernel.size else f"({first}) % {live.period}"
    return f"{place} >= {out(needed)}"


def limit_on(test: Expr, axis: Expr) -> Expr | None:
    """The `limit` for which `test` says `axis < limit`."""
    if test.op is not Op.LT or not all(map(is_index, test.sources)):
        return None
    excess = test.sources[0] - test.sources[1]
    for atom, factor in terms_of(excess)[0].items():
        if atom.op is Op.DIGIT and axis.arg in atom.names and factor == 1 and not atom.arg[1]:
            excess = atom.sources[0] + (excess - atom) * atom.arg[0]  # as `axis // 32 < length`
            break
    return axis - excess if stride_of(excess, axis) == 1 else None


def _zeros_from(value: Expr, axis: Expr) -> set[Expr]:
    while value.op is Op.CAST:
        value = value.sources[0]
    mask = value.sources[1] if value.op is Op.LOAD else TRUE
    if value.op is Op.WHERE and value.sources[2].op is Op.CONSTANT and value.sources[2].arg == 0:
        mask = value.sources[0]
    return {limit for test in conjuncts(mask) if (limit := limit_on(test, axis))}


def live_depth(*operands: tuple[Expr, Expr]) -> Expr | None:
    """Where along K both operands of a dot turn to zeros, given each and its variable for K.

    It may depend on the batch, and may lie outside K at either end.
    """
    shared = set.intersection(*(_zeros_from(value, k) for value, k in operands))
    usable = (each for each in shared if each.op is not Op.CONSTANT and each.names <= {"batch"})
    return min(usable, key=lambda each: (not is_loaded(each), each.rank), default=None)
