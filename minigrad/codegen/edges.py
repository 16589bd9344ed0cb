"""The one rule for edges: a test is left out only where the index's range proves it needless.

A skeleton builds each position from variables that have the ranges of its grid and its loops, and
asks here. The position that it prints is the one that was judged, so no skeleton reasons about
which sizes divide which.
"""

from __future__ import annotations

from minigrad.codegen.printer import sum_text
from minigrad.ir.index import Expr, make, number, terms_of
from minigrad.ir.ops import Op


def steps(name: str, end: int, step: int = 1) -> Expr:
    """A name that the kernel gives values of `range(0, end, step)`."""
    return make(Op.VARIABLE, number(end).dtype, (), name, (0, (end - 1) // step * step))


def text(position: Expr) -> str:
    """A sum of variables, as C and Python both write it."""
    if position.op is Op.LINEAR:
        return sum_text([atom.arg for atom in position.sources], position)
    terms, offset = terms_of(position)
    return position.arg if terms else str(offset)


def may_pass(position: Expr, limit: int | str) -> bool:
    """A limit that is given as text is known only at run time."""
    return isinstance(limit, str) or position.high >= limit


def inside(*bounded: tuple[Expr, int]) -> str:
    """C's test that each position is below its limit."""
    tests = [f"{text(at)} < {limit}" for at, limit in bounded if may_pass(at, limit)]
    return " && ".join(tests) or "true"


def clamped(position: Expr, limit: int) -> str:
    """C for the position, or past the edge for the last one."""
    own = text(position)
    return f"{own} < {limit} ? {own} : {limit - 1}" if may_pass(position, limit) else own


def stop(name: str, start: str, size: int, limit: int) -> str:
    """A line of C that names the end of a tile, where `start` goes from one to the next."""
    return f"i64 {name} = {clamped(steps(start, limit, size) + size, limit + 1)};"


def has_rest(limit: int, size: int) -> bool:
    """Whether the last of the tiles that cover `limit` goes past it."""
    return may_pass(steps("start", limit, size) + size - 1, limit)
