"""Wide loads for kernels that are written out element by element, with no loop over lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cuda_printer import CUDAPrinter
from minigrad.ir.index import TRUE, Expr, alignment, terms_of
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op


def _packs(values: Sequence[Expr]) -> list[list[Expr]]:
    """The loads under `values`, in runs that one aligned access can fetch."""
    runs: dict[object, dict[int, Expr]] = defaultdict(dict)
    for load in (expr for expr in toposort(values) if expr.op is Op.LOAD):
        offset = terms_of(load.sources[0])[1]
        runs[load.arg, load.sources[0] - offset, load.sources[1]][offset] = load
    packs = []
    for run in runs.values():
        while run:
            first = min(run)
            size, aligned = 16 // run[first].dtype.itemsize, alignment(run[first].sources[0])
            while aligned % size or any(first + i not in run for i in range(size)):
                size //= 2
            packs.append([run.pop(first + i) for i in range(size)])
    return packs


def fetch(out: CUDAPrinter, values: Sequence[Expr]) -> None:
    """Issues every load whose address is known."""
    for pack in _packs(values):
        first, (index, mask) = pack[0], pack[0].sources
        if not first.names <= out.scopes[-1].names or out.known(first):
            continue
        if len(pack) == 1 or mask is not TRUE:
            out(first)
            continue
        kind, name = f"Pack<{c_type(first.dtype)}, {len(pack)}>", out.fresh("pack")
        address, scope = f"{out.parameters[first.arg]} + {out(index)}", out.scope_for(first.names)
        scope.lines.append(f"{kind} {name} = *(const {kind} *)({address});")
        scope.values.update({load: f"{name}.at[{i}]" for i, load in enumerate(pack)})


def prefetch(out: CUDAPrinter, values: Sequence[Expr], name: str) -> None:
    """Asks the L2 cache for the loads that move with the variable `name`."""
    for first, *_ in _packs(values):
        index, mask = first.sources
        loads = any(expr.op is Op.LOAD for expr in toposort([index]))
        if name in index.names and mask is TRUE and not loads:
            out.line(f"prefetch({out.parameters[first.arg]} + {out(index)});")
