"""Expressions as whole vector registers, for loops that a C compiler would not vectorize well.

An expression of the variable `lane` becomes `Floats`, which also hold the values of narrow floats,
or `Words`, which hold integers of up to 32 bits. What has no direct form is computed lane by lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cpu.printer import SIMD, CPUPrinter
from minigrad.codegen.unpacking import table_code
from minigrad.dtype import dtypes
from minigrad.helpers import next_power_of_two
from minigrad.ir.index import TRUE, Expr, keeps_value, linear, stride_of, terms_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.packed import LEVELS
from minigrad.ir.scalar import convert

_ON_FLOATS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_ON_WORDS = {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_FRACTION_BITS = 23
_AHEAD = 512  # bytes
ROWS = 4  # summed at once by `sum_each`: one row's chain of additions would leave the core waiting


def turns(first: str, end: str) -> str:
    return f"({end} - {first} + {ROWS - 1}) / {ROWS}"


def spread_row(first: str, end: str, rows: int) -> str:
    """Row `r` of a `turn`. They lie far apart, as a processor fetches ahead best when each stream
    has pages to itself. Past the end of all `rows`, the last is repeated."""
    row = f"{first} + r * ({turns(first, end)}) + turn"
    return f"{row} < {end} ? {row} : {end} - 1" if edges.has_rest(rows, ROWS) else row


def _kind(expr: Expr) -> str:
    return "Floats" if expr.dtype.is_float else "Words"


def _listed(values: Sequence[int]) -> str:
    return ", ".join(map(str, values))


class _Code(NamedTuple):
    """`float(word >> shift & mask) - zero`"""

    word: Expr
    shift: Expr
    mask: int
    zero: int


def _code(expr: Expr) -> _Code | None:
    zero = 0
    if (
        expr.op is Op.SUB
        and expr.sources[1].op is Op.CONSTANT
        and expr.sources[1].arg in range(256)
    ):
        expr, zero = expr.sources[0], int(expr.sources[1].arg)
    if expr.op is not Op.CAST or expr.dtype is not dtypes.float32:
        return None
    if expr.sources[0].op is not Op.AND or expr.sources[0].dtype is not dtypes.uint32:
        return None
    shifted, mask = expr.sources[0].sources
    if shifted.op is not Op.SHR or mask.op is not Op.CONSTANT or mask.arg > 255:
        return None
    word, shift = shifted.sources
    return _Code(word, shift, mask.arg, zero) if shift.high < 32 else None


class Lanes:
    def __init__(self, out: CPUPrinter) -> None:
        self.out, self.count = out, out.lanes
        self.lane = variable("lane", self.count)

    def table(self, index: Expr) -> list[int] | None:
        """Each lane's value, if `index` depends on nothing else."""
        terms, offset = terms_of(index)
        values = [offset] * self.count
        for atom, factor in terms.items():
            if atom is self.lane:
                own: Sequence[int] = range(self.count)
            elif atom.op is Op.DIGIT and (inner := self.table(atom.sources[0])):
                divisor, modulus = atom.arg
                own = [each // divisor % modulus if modulus else each // divisor for each in inner]
            else:
                return None
            values = [value + factor * each for value, each in zip(values, own, strict=True)]
        return values

    def nearby(self, load: Expr) -> tuple[Expr, list[int], int] | None:
        """The start, each lane's offset and the length, if one access gets every lane's element."""
        index, mask = load.sources
        varying = linear({a: k for a, k in terms_of(index)[0].items() if "lane" in a.names}, 0)
        if "lane" in mask.names or not (offsets := self.table(varying)):
            return None
        first, span = min(offsets), max(offsets) - min(offsets) + 1
        if span > self.count or span != next_power_of_two(span):
            return None
        return index - varying + first, [each - first for each in offsets], span

    def _table_place(self, expr: Expr) -> Expr | None:
        """For a load from a table of levels, a word whose low bits are the place in it."""
        nodes, code = self.out.kernel.parameters, table_code(expr)
        whole = code and expr.arg < len(nodes) and nodes[expr.arg].size >= LEVELS
        return code.sources[0] if code and whole and code.dtype is dtypes.uint32 else None

    def _operands(self, expr: Expr) -> Sequence[Expr] | None:
        """The vectors that `expr` is made from, or None if it has no direct form."""
        op, sources = expr.op, expr.sources
        if op is Op.LOAD and expr.dtype is not dtypes.bool and self.nearby(expr):
            return ()
        if "lane" in expr.names and (place := self._table_place(expr)):
            return (place,)
        if op is Op.CAST and sources[0].dtype.is_narrow:  # even for one value: it is the fast way
            return sources
        if "lane" not in expr.names or expr.dtype.is_int and self.table(expr):
            return ()
        if code := _code(expr):
            return code.word, code.shift
        if any(each.dtype.itemsize > 4 or each.dtype is dtypes.bool for each in sources):
            return None
        if op is Op.CAST and expr.dtype is dtypes.float32:
            direct = keeps_value(sources[0], dtypes.int32)
        elif op is Op.CAST:
            direct = expr.dtype.is_half or keeps_value(sources[0], expr.dtype)
        elif op is Op.BITCAST:
            direct = expr.dtype.itemsize == 4
        elif op in (Op.SHL, Op.SHR):
            direct = expr.dtype is dtypes.uint32 and sources[1].high < 32
        else:
            direct = op in (_ON_FLOATS if expr.dtype.is_float else _ON_WORDS)
        return sources if direct else None

    def loads_directly(self, expr: Expr) -> bool:
        """Whether none of the loads under `expr` needs an access for each lane."""
        loads = (each for each in toposort([expr]) if each.op is Op.LOAD and "lane" in each.names)
        return all(self.nearby(load) or self._table_place(load) for load in loads)

    def streams(self, values: Sequence[Expr]) -> list[tuple[str, Expr, int]]:
        """The name, start and item size of each parameter that `values` load in one access."""
        found: dict[int, tuple[str, Expr, int]] = {}
        for load in toposort(values):
            if load.op is Op.LOAD and "lane" in load.names and (near := self.nearby(load)):
                name = self.out.parameters[load.arg]
                found.setdefault(load.arg, (name, near[0], load.dtype.itemsize))
        return list(found.values())

    def prefetch(self, values: Sequence[Expr], row: Expr) -> None:
        """Asks for what follows `values`, which are one `step` along a row of a streamed matrix."""
        for name, start, itemsize in self.streams(values):
            step = next((atom for atom in terms_of(start)[0] if atom.arg == "step"), None)
            size = (stride_of(start, step) or 0) * itemsize if step else 0
            if size >= self.count and stride_of(start, row):  # scales are too slow a stream
                for offset in range(_AHEAD, _AHEAD + size, 64):
                    self.out.line(
                        f"__builtin_prefetch((char *)({name} + {self.out(start)}) + {offset});"
                    )

    def known(self, expr: Expr) -> str | None:
        key = (self, expr)
        return next((scope.values[key] for scope in self.out.scopes if key in scope.values), None)

    def assume(self, expr: Expr, text: str) -> None:
        self.out.scopes[-1].values[self, expr] = text

    def __call__(self, expr: Expr) -> str:
        """A name for the vector. Unlike scalars, vectors are left for the compiler to hoist."""
        for each in toposort([expr], lambda e: () if self.known(e) else self._operands(e) or ()):
            if not self.known(each):
                direct, name = self._operands(each) is not None, self.out.fresh("lanes")
                text = self._formula(each) if direct else self._lane_by_lane(each, f"{name}_of")
                self.out.line(f"{_kind(each)} {name} = {text};")
                self.assume(each, name)
        return self.known(expr) or ""

    def _scalar(self, expr: Expr) -> str:
        if expr.dtype.is_float:
            return self.out(convert(expr, dtypes.float32))
        return f"(u32){self.out(expr)}"

    def _lane_by_lane(self, expr: Expr, array: str) -> str:
        self.out.line(f"{'f32' if expr.dtype.is_float else 'u32'} {array}[{self.count}];")
        with self.out.block(f"{SIMD}for (i64 lane = 0; lane < {self.count}; lane++)", "lane"):
            self.out.line(f"{array}[lane] = {self._scalar(expr)};")
        return f"*({_kind(expr)} *){array}"

    def _load(self, load: Expr, start: Expr, offsets: list[int], span: int) -> str:
        address, size = f"{self.out.parameters[load.arg]} + {self.out(start)}", load.dtype.itemsize
        widen = f"({_kind(load)})" if size == 4 else f"widen_{c_type(load.dtype)}"
        text = f"{widen}(first_bytes({address}, {span * size}))"
        if (mask := load.sources[1]) is not TRUE:
            text = f"{self.out(mask)} ? {text} : ({_kind(load)}){{0}}"
        if span * size <= 8 and span <= 4:  # they repeat, so no lane needs to look far
            offsets = [lane - lane % span + offset for lane, offset in enumerate(offsets)]
        if offsets == list(range(self.count)):
            return text
        self.out.line(f"{_kind(load)} {(name := self.out.fresh('lanes'))} = {text};")
        return f"SHUFFLE({name}, {name}, {_listed(offsets)})"

    def _decoded(self, word: Expr, shift: Expr, mask: int, zero: int) -> str:
        if mask < self.count >= 8:
            table = _listed([(lane & mask) - zero for lane in range(self.count)])
            return f"look_up((Floats){{{table}}}, {self(word)} >> {self(shift)})"
        # A code under the right exponent is a float already, with no conversion and few shifts.
        place = shift.arg % 16 if shift.op is Op.CONSTANT else 0
        place = place if mask << place < 1 << _FRACTION_BITS else 0
        moved, power = f"{self(word)} >> ({self(shift)} - {place})", _FRACTION_BITS - place
        bits = f"({moved} & {hex(mask << place)}) | {hex(127 + power << _FRACTION_BITS)}"
        return f"(Floats)({bits}) - {2**power + zero}.0f"

    def _formula(self, expr: Expr) -> str:
        op, sources = expr.op, expr.sources
        if not self._operands(expr):
            if op is Op.LOAD and (found := self.nearby(expr)):
                return self._load(expr, *found)
            if "lane" in expr.names:
                return f"(Words)(Ints){{{_listed(self.table(expr) or ())}}}"
            return f"{self._scalar(expr)} - ({_kind(expr)}){{0}}"  # adding would lose a zero's sign
        if code := _code(expr):
            return self._decoded(*code)
        if place := self._table_place(expr):
            return f"pick_level({self.out.parameters[expr.arg]}, {self(place)})"
        values = [self(source) for source in sources]
        if op is Op.CAST and expr.dtype.is_half:
            return f"round_to_{c_type(expr.dtype)}({values[0]})"
        if op is Op.CAST and _kind(expr) != _kind(sources[0]):
            return f"__builtin_convertvector((Ints){values[0]}, Floats)"
        if op is Op.CAST or op is Op.BITCAST:
            return f"({_kind(expr)}){values[0]}"
        return f" {(_ON_FLOATS | _ON_WORDS)[op]} ".join(values)
