"""Wide loads for kernels that are written out element by element, with no loop over lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.unpacking import table_code
from minigrad.dtype import dtypes
from minigrad.ir.index import TRUE, Expr, alignment, terms_of
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import convert

_Held = tuple[list[Expr], str, str]  # a pack, with its type and its name as a stream holds it


def packs_under(values: Sequence[Expr]) -> list[list[Expr]]:
    """The loads under `values`, in runs that one aligned access can fetch."""
    runs: dict[object, dict[int, Expr]] = defaultdict(dict)
    for load in (expr for expr in toposort(values) if expr.op is Op.LOAD and not table_code(expr)):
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


def _type(pack: list[Expr]) -> str:
    return f"Pack<{c_type(pack[0].dtype)}, {len(pack)}>"


def _address(out: CUDAPrinter, load: Expr) -> str:
    return f"{out.parameters[load.arg]} + {out(load.sources[0])}"


def fetch(out: CUDAPrinter, values: Sequence[Expr]) -> None:
    """Issues every load whose address is known."""
    for pack in packs_under(values):
        first, mask = pack[0], pack[0].sources[1]
        if not first.names <= out.scopes[-1].names or out.known(first):
            continue
        if len(pack) == 1 or mask is not TRUE:
            out(first)
            continue
        kind, name = _type(pack), out.fresh("pack")
        address, scope = _address(out, first), out.scope_for(first.names)
        scope.lines.append(f"{kind} {name} = *(const {kind} *)({address});")
        scope.values.update({load: f"{name}.at[{i}]" for i, load in enumerate(pack)})


def is_direct(load: Expr) -> bool:
    """Whether it is made whatever memory holds, so that it can be made at any time."""
    index, mask = load.sources
    return mask is TRUE and not any(expr.op is Op.LOAD for expr in toposort([index]))


def prefetch(out: CUDAPrinter, values: Sequence[Expr]) -> None:
    """Asks the L2 cache for every load whose address is known."""
    for first, *_ in packs_under(values):
        if first.names <= out.scopes[-1].names and is_direct(first):
            out.line(f"prefetch({_address(out, first)});")


class Stream:
    """The loads under `values` that move with a loop's variable `name`, made a turn early.

    They are held as words, since a half would take a register to itself. Those beyond `room` words
    are left to `fetch`. `reader` may name the function of base.h that makes the widest.
    """

    def __init__(
        self,
        out: CUDAPrinter,
        values: Sequence[Expr],
        name: str,
        room: int = 256,
        reader: str = "",
    ) -> None:
        self.out, self.name, self.words, self.reader = out, name, 0, reader
        self.packs: list[_Held] = []
        for pack in packs_under(values):
            if name in pack[0].names and pack[0].sources[1] is TRUE and self.words < room:
                words, rest = divmod(len(pack) * pack[0].dtype.itemsize, 4)
                kind = _type(pack) if rest else f"Pack<u32, {words}>"
                self.packs.append((pack, kind, out.fresh("next")))
                self.words += words + bool(rest)

    def start(self, first: str, early: bool = True) -> None:
        """Makes the first turn's loads. If `early`, before the wait for the previous kernel, which
        leaves to `resume` those whose addresses are loaded."""
        self.out.line(*(f"{kind} {own};" for _, kind, own in self.packs))
        now = [each for each in self.packs if not early or is_direct(each[0][0])]
        self.out.early_reads.update(pack[0].arg for pack, _, _ in now if early)
        self._request("", first, now)

    def resume(self, first: str) -> None:
        if indirect := [each for each in self.packs if not is_direct(each[0][0])]:
            self._request("", first, indirect)

    def request(self, later: str, limit: int) -> None:
        """Makes a `later` turn's loads, if that is below `limit`."""
        if limit:
            self._request(f"if ({later} < {limit})", later, self.packs)

    def _request(self, header: str, value: str, packs: list[_Held]) -> None:
        out = self.out
        with out.block(header):
            out.define(self.name, f"int {self.name} = {value};")
            for (load, *_), kind, own in packs:
                wide = kind == "Pack<u32, 4>"
                how = self.reader if self.reader and wide else f"*(const {kind} *)"
                out.line(f"{own} = {how}({_address(out, load)});")

    def advance(self, following: str, limit: int, fence: str = "") -> None:
        """Gives a turn its loads, and makes the `following` one's if that is below `limit`. The
        line `fence` comes between those and any arithmetic."""
        out, names = self.out, [self.out.fresh("pack") for _ in self.packs]
        for (pack, _, own), name in zip(self.packs, names, strict=True):
            out.line(f"{_type(pack)} {name} = reinterpret<{_type(pack)}>({own});")
        self.request(following, limit)
        out.line(*filter(None, [fence]))
        values = out.scopes[-1].values
        for (pack, _, _), name in zip(self.packs, names, strict=True):
            values |= {load: f"{name}.at[{i}]" for i, load in enumerate(pack)}
            if pack[0].dtype is dtypes.fp8e4m3 and len(pack) >= 4:
                out.line(f"Pack<f32, {len(pack)}> {name}_wide = widened_e4m3({name});")
                wide = (convert(load, dtypes.float32) for load in pack)
                values |= {each: f"{name}_wide.at[{i}]" for i, each in enumerate(wide)}
