"""Quantized weights times a vector, in a mask, a conversion and a multiply-add for each weight.

A code stays where it is in its word, and the vector is scaled down to suit, once for all rows. The
zero, the scale and the offset are applied once a word.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from minigrad.codegen.cpu.lanes import ROWS, Lanes
from minigrad.codegen.unpacking import Field, Weight, weight_and_other
from minigrad.dtype import dtypes
from minigrad.ir.index import Expr


def _alone(field: Field) -> tuple[str, int]:
    """The operation that leaves only this field, in a positive integer, and where it then is."""
    if field.mask << field.shift >> 31:
        return f">> {field.shift}", 0
    return f"& {hex(field.mask << field.shift)}", field.shift


def products_in(terms: Sequence[Expr]) -> list[tuple[Weight, Expr]] | None:
    """Each term's weight and element of the vector, if the weights are of one group."""
    products = [
        each for each in map(weight_and_other, terms) if each and "row" not in each[1].names
    ]
    groups = {weight._replace(fields=()) for weight, _ in products}
    return products if len(products) == len(terms) and len(groups) == 1 else None


class Fields:
    """The products of one `step`, of which a row has so many."""

    def __init__(self, lanes: Lanes, products: list[tuple[Weight, Expr]], steps: int) -> None:
        self.lanes, self.out, self.group = lanes, lanes.out, products[0][0]
        self.vector = [x for _, x in products]
        self.fields = [(field, x) for weight, x in products for field in weight.fields]
        name, count = self.out.fresh("scaled"), len(self.fields) + 1
        self.out.scratch(name, dtypes.float32, steps * count * lanes.count)
        self.total, *self.scaled = (
            f"((Floats *){name})[step * {count} + {i}]" for i in range(count)
        )

    def prepare(self) -> None:
        """Stores what all rows need of the vector."""
        self.out.line(f"{self.total} = {' + '.join(map(self.lanes, self.vector))};")
        for scaled, (field, x) in zip(self.scaled, self.fields, strict=True):
            self.out.line(f"{scaled} = {self.lanes(x)} * 0x1p{field.place - _alone(field)[1]}f;")

    def add(self, each_row: Callable[[], AbstractContextManager[None]], row: Expr) -> None:
        """Adds to `sums`. The rows take turns, so that none waits for its last addition."""
        out, lanes, (_, zero, scale, offset) = self.out, self.lanes, self.group
        words = list(dict.fromkeys(field.word for field, _ in self.fields))
        out.line(f"Words words[{len(words)}][{ROWS}];", f"Floats parts[{ROWS}] = {{{{0}}}};")
        with each_row():
            lanes.prefetch(words, row)
            out.line(*(f"words[{i}][r] = {lanes(word)};" for i, word in enumerate(words)))
            if zero:
                out.line(f"parts[r] = -{lanes(zero)} * {self.total};", "IN_REGISTER(parts[r]);")
        for scaled, (field, _) in zip(self.scaled, self.fields, strict=True):
            code = f"(Ints)(words[{words.index(field.word)}][r] {_alone(field)[0]})"
            with out.unrolled("r", ROWS):
                out.line(f"parts[r] += __builtin_convertvector({code}, Floats) * {scaled};")
                out.line("IN_REGISTER(parts[r]);")
        with each_row():
            out.line(f"sums[r] += parts[r] * {lanes(scale) if scale else 1};")
            if offset:
                out.line(f"sums[r] += {lanes(offset)} * {self.total};")
