"""Cheaper ways to compute with small integers that are cut out of words, as quantized weights are.

Shifting each one down and converting it would take a GPU longer than fetching it. Left where it is,
a field is already most of a float.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minigrad.dtype import DType, dtypes
from minigrad.ir.index import TRUE, Expr, literal, make, terms_of
from minigrad.ir.ops import Op
from minigrad.ir.packed import LEVELS
from minigrad.ir.scalar import apply, bitcast, convert, load, where

_MANTISSA = 23
_SHORTEST_RUN = 4
_BOTH_HALVES = 0x10001


class Field(NamedTuple):
    """`(word >> shift & mask) << place`"""

    word: Expr
    shift: int
    mask: int
    place: int = 0

    def masked(self, room: int) -> tuple[Expr, int]:
        """Its bits alone, among the lowest `room`, and where they begin. Fields share the shift."""
        moved = 0 if self.shift + self.mask.bit_length() <= room else 32 - room
        word = apply(Op.SHR, self.word, _bits(moved)) if moved else self.word
        return apply(Op.AND, word, _bits(self.mask << self.shift - moved)), self.shift - moved


class Weight(NamedTuple):
    """`(sum of the fields - zero) * scale + offset`"""

    fields: tuple[Field, ...]
    zero: Expr | None = None
    scale: Expr | None = None
    offset: Expr | None = None


def _bits(value: int) -> Expr:
    return literal(value, dtypes.uint32)


def _real(value: float) -> Expr:
    return literal(float(value), dtypes.float32)


def _fold(op: Op, values: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, op), values)


def _by_constant(expr: Expr, op: Op) -> tuple[Expr, int]:
    fits = expr.op is op and expr.sources[1].op is Op.CONSTANT
    return (expr.sources[0], expr.sources[1].arg) if fits else (expr, 0)


def _field(expr: Expr) -> Field | None:
    expr, place = _by_constant(expr, Op.SHL)
    expr, mask = _by_constant(expr, Op.AND)
    word, shift = _by_constant(expr, Op.SHR)
    fits = 0 < mask < 256 and shift < 32 and place < 8
    stored = word.op is Op.LOAD and word.dtype is dtypes.uint32
    return Field(word, shift, mask, place) if fits and stored else None


def _weight(expr: Expr) -> Weight | None:
    found = {}
    for name, op in (("offset", Op.ADD), ("scale", Op.MUL), ("zero", Op.SUB)):
        if expr.op is op:
            expr, found[name] = expr.sources
    if expr.op is not Op.CAST or expr.dtype is not dtypes.float32:
        return None
    code = expr.sources[0]
    fields = [_field(each) for each in (code.sources if code.op is Op.OR else [code])]
    whole = tuple(filter(None, fields))
    spans = [field.mask << field.place for field in whole]
    overlap = len(spans) == 2 and spans[0] & spans[1]
    return Weight(whole, **found) if len(whole) == len(fields) and not overlap else None


def _unrounded(expr: Expr) -> Expr:
    return expr.sources[0] if expr.op is Op.CAST and expr.dtype.is_half else expr


def _rounded_weight(expr: Expr) -> Weight | None:
    return _weight(_unrounded(expr))


def table_code(expr: Expr) -> Expr | None:
    """The four bits by which `expr` picks from a table of levels, if it does."""
    if expr.op is not Op.LOAD or expr.dtype is not dtypes.float32 or expr.sources[1] is not TRUE:
        return None
    terms, offset = terms_of(expr.sources[0])
    if offset or list(terms.values()) != [1]:
        return None
    (code,) = terms
    return code if _by_constant(code, Op.AND)[1] == LEVELS - 1 else None


def _table_field(expr: Expr) -> Field | None:
    code = table_code(expr)
    return _field(code) if code else None


def _scaled_level(expr: Expr) -> tuple[Expr, Expr] | None:
    """The value and the scale of a weight whose code is an FP8 number, or a place in a table."""
    if expr.op is not Op.MUL:
        return None
    value, scale = expr.sources
    fp8 = value.op is Op.CAST and value.sources[0].dtype.is_fp8 and value.sources[0].op is Op.LOAD
    return (value, scale) if fp8 or _table_field(value) else None


def _shuffled(value: Expr) -> Expr:
    """A level, from the thread that holds it. The whole warp must compute this together.

    Each half of a warp holds the table, and a shuffle ignores the high bits of its lane. So the
    code needs no mask, and the level no load.
    """
    if not (field := _table_field(value)):
        return value
    own = load(
        value.arg, value.dtype, make(Op.IOTA, dtypes.int32, (), LEVELS, (0, LEVELS - 1)), TRUE
    )
    lane = apply(Op.SHR, field.word, _bits(field.shift)) if field.shift else field.word
    return make(Op.GATHER, value.dtype, (own, lane))


def warp_weight(expr: Expr) -> Expr:
    """`cheaper_weight`, for a value that all of a warp's threads compute together."""
    if not (found := _scaled_level(_unrounded(expr))):
        return cheaper_weight(expr)
    return convert(apply(Op.MUL, _shuffled(found[0]), found[1]), expr.dtype)


def is_weight(expr: Expr) -> bool:
    """Whether it is made of fields at fixed places in their words."""
    found = _scaled_level(_unrounded(expr))
    return bool(_table_field(found[0]) if found else _rounded_weight(expr))


def cheaper_weight(expr: Expr) -> Expr:
    """The same value, with its code OR-ed into the mantissa of a power of two."""
    weight = _rounded_weight(expr)
    if weight is None or len(weight.fields) > 1 or weight.fields[0].place:
        return expr
    bits, at = weight.fields[0].masked(_MANTISSA)
    raised = bitcast(apply(Op.OR, bits, _bits(127 + _MANTISSA - at << _MANTISSA)), dtypes.float32)
    base, zero = _real(1 << _MANTISSA - at), weight.zero
    if zero and _is_byte(zero):
        base, zero = apply(Op.ADD, base, zero), None  # exact, as both are whole numbers
    value = apply(Op.SUB, raised, base)
    for op, operand in ((Op.SUB, zero), (Op.MUL, weight.scale), (Op.ADD, weight.offset)):
        value = apply(op, value, operand) if operand else value
    return convert(value, expr.dtype)


def _widened(value: Expr, dtype: DType) -> Expr | None:
    """What `value` is a cast of, if that has `dtype`."""
    return value.sources[0] if value.op is Op.CAST and value.sources[0].dtype is dtype else None


def _is_byte(value: Expr) -> bool:
    constant = value.op is Op.CONSTANT and value.arg in range(256)
    return constant or bool(_widened(value, dtypes.uint8))


def paired_weights(low: Expr, high: Expr) -> tuple[Expr, list[tuple[Expr, Expr]]] | None:
    """Two half-precision weights at once: a word of two halves, and the factors and addends to
    apply to it in turn. Only the last of those steps rounds, as the weights themselves do."""
    first, second, dtype = _rounded_weight(low), _rounded_weight(high), low.dtype
    if first is None or not dtype.is_half:
        return None
    beside = tuple(field._replace(shift=field.shift + 16) for field in first.fields)
    bits = max(field.place + field.mask.bit_length() for field in first.fields)
    bias, mantissa = (127, 7) if dtype is dtypes.bfloat16 else (15, 10)
    if second != first._replace(fields=beside) or bits > mantissa:
        return None
    word = _bits((bias + mantissa << mantissa) * _BOTH_HALVES)  # whose last bit is worth 1
    for source, shift, mask, place in first.fields:
        moved = apply(Op.SHL if place > shift else Op.SHR, source, _bits(abs(place - shift)))
        word = apply(Op.OR, apply(Op.AND, moved, _bits((mask << place) * _BOTH_HALVES)), word)
    one, nothing = literal(1.0, dtype), literal(-0.0, dtype)
    steps = [(one, literal(-float(1 << mantissa), dtype))]
    if first.zero:
        if not _is_byte(first.zero):
            return None
        steps.append((one, convert(apply(Op.NEG, first.zero), dtype)))
    scale = _widened(first.scale, dtype) if first.scale else one
    offset = _widened(first.offset, dtype) if first.offset else nothing
    return (word, [*steps, (scale, offset)]) if scale and offset else None


def weight_and_other(term: Expr) -> tuple[Weight, Expr] | None:
    """The weight in a product, and what it multiplies."""
    sources = term.sources if term.op is Op.MUL else ()
    pairs = zip(sources, sources[::-1], strict=True)
    return next(((weight, x) for one, x in pairs if (weight := _weight(one))), None)


def _level_terms(terms: Sequence[Expr]) -> list[Expr] | None:
    runs: dict[Expr, list[Expr]] = defaultdict(list)
    for term in terms:
        sources = term.sources if term.op is Op.MUL else ()
        pairs = zip(map(_scaled_level, sources), sources[::-1], strict=True)
        if not (found := next(((*weight, x) for weight, x in pairs if weight), None)):
            return None
        value, scale, x = found
        runs[scale].append(apply(Op.MUL, _shuffled(value), x))
    return [apply(Op.MUL, _fold(Op.ADD, run), scale) for scale, run in runs.items()]


def _scaled_vector(products: list[tuple[Weight, Expr]]) -> Expr:
    """Their sum, with each weight's scale and zero moved to the vector."""
    run, rest = [], []
    for weight, x in products:
        run.append((scaled := apply(Op.MUL, x, weight.scale) if weight.scale else x, weight.fields))
        rest += [apply(Op.NEG, apply(Op.MUL, weight.zero, scaled))] if weight.zero else []
        rest += [apply(Op.MUL, weight.offset, x)] if weight.offset else []
    total = _run_total(Weight(()), run)
    return apply(Op.ADD, total, _fold(Op.ADD, rest)) if rest else total


def cheaper_terms(terms: Sequence[Expr], loop: str) -> list[Expr]:
    """Terms with the same sum, which a warp computes together. Products with weights of one group
    become a single term, as do those whose scales stay the same while the variable `loop` runs."""
    if levels := _level_terms(terms):
        return levels
    runs: dict[Weight, list[tuple[Expr, Expr, tuple[Field, ...]]]] = defaultdict(list)
    for term in terms:
        if not (found := weight_and_other(term)):
            return list(terms)
        weight, x = found
        runs[weight._replace(fields=())].append((term, x, weight.fields))
    if len(runs) > 1 and not any(part and loop in part.names for key in runs for part in key[1:]):
        each = [(key._replace(fields=own), x) for key, run in runs.items() for _, x, own in run]
        return [_scaled_vector(each)]
    result = []
    for group, run in runs.items():
        if len(run) >= _SHORTEST_RUN:
            result.append(_run_total(group, [each[1:] for each in run]))
        else:
            result += [apply(Op.MUL, *map(cheaper_weight, term.sources)) for term, _, _ in run]
    return result


def _run_total(group: Weight, run: list[tuple[Expr, tuple[Field, ...]]]) -> Expr:
    """A mask and a multiply-add for each weight; all else is once a run, or on the vector alone.

    A masked field, read as a float, is subnormal: exactly the code times 2 ** (position - 149). A
    GPU multiplies those at full speed. The vector is scaled up to keep the products normal.
    """
    vector = [x for x, _ in run]
    huge = apply(Op.LT, _real(2**27), _fold(Op.MAX, (apply(Op.ABS, x) for x in vector)))
    products = []
    for x, fields in run:
        for field in fields:
            bits, at = field.masked(_MANTISSA + 1)  # the first normal exponent continues the line
            gain = where(huge, _real(2.0**-at), _real(2.0 ** (100 - at)))
            code = bitcast(bits, dtypes.float32)
            products.append((field.place, apply(Op.MUL, code, apply(Op.MUL, x, gain))))
    planes = [
        apply(
            Op.MUL,
            _fold(Op.ADD, (p for own, p in products if own == place)),
            _real(2 ** (49 + place)),
        )
        for place in sorted({place for place, _ in products})
    ]
    total = apply(Op.MUL, _fold(Op.ADD, planes), where(huge, _real(2**100), _real(1)))
    plain = _fold(Op.ADD, vector)
    if group.zero:
        total = apply(Op.SUB, total, apply(Op.MUL, group.zero, plain))
    if group.scale:
        total = apply(Op.MUL, total, group.scale)
    return apply(Op.ADD, total, apply(Op.MUL, group.offset, plain)) if group.offset else total
