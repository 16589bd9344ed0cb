"""Writes scalar expressions as lines of source, each once and as far out of the loops as it can."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from minigrad.ir.index import Expr
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op


@dataclass
class Scope:
    names: set[str]  # the variables defined here or further out
    lines: list[str] = field(default_factory=list)
    values: dict[object, str] = field(default_factory=dict)
    last_block: int = 0  # where in `lines` the latest block begins


class Printer(ABC):
    opening: str  # what ends a block's header
    closing: str | None  # and the block

    def __init__(self, parameters: list[str]) -> None:
        self.parameters = parameters
        self.scopes = [Scope(set())]
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def literal(self, expr: Expr) -> str: ...

    @abstractmethod
    def statement(self, name: str, expr: Expr) -> str:
        """A line that puts `expr` under `name`."""

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def line(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    def define(self, name: str, line: str) -> None:
        """Adds a line after which expressions may use the variable `name`."""
        self.line(line)
        self.scopes[-1].names.add(name)

    @contextlib.contextmanager
    def block(self, header: str, *names: str) -> Iterator[None]:
        """A loop or a branch. Its text is added at its end, after whatever was hoisted from it."""
        outer = self.scopes[-1]
        self.scopes.append(Scope(outer.names.union(names)))
        branch = outer.lines[outer.last_block :] if header == "else" else []
        del outer.lines[len(outer.lines) - len(branch) :]  # nothing may come between the two
        yield
        body = [f"    {line}" for line in self.scopes.pop().lines]
        self.line(*branch)
        outer.last_block = len(outer.lines)
        self.line(*(header + self.opening).strip().split("\n"), *body)
        if self.closing:
            self.line(self.closing)

    def scope_for(self, names: Iterable[str]) -> Scope:
        return next(scope for scope in self.scopes if scope.names.issuperset(names))

    def known(self, expr: Expr) -> str | None:
        if expr.op is Op.CONSTANT:
            return self.literal(expr)
        if expr.op is Op.VARIABLE:
            return expr.arg
        return next((scope.values[expr] for scope in self.scopes if expr in scope.values), None)

    def operands(self, expr: Expr) -> tuple[Expr, ...]:
        """What `statement` will ask for."""
        return expr.sources

    def __call__(self, expr: Expr) -> str:
        """A name or a literal for the value."""
        for each in toposort([expr], lambda e: () if self.known(e) else self.operands(e)):
            if not self.known(each):
                scope, name = self.scope_for(each.names), self.fresh("v")
                statement = self.statement(name, each)
                scope.lines.append(statement)
                scope.values[each] = name
        return self.known(expr) or ""

    def text(self) -> str:
        return "".join(f"    {line}\n" for line in self.scopes[0].lines)


def sum_text(atoms: list[str], expr: Expr) -> str:
    """A LINEAR expression, given the text of its atoms."""
    coefficients, offset = expr.arg
    terms = [a if k == 1 else f"{k} * {a}" for a, k in zip(atoms, coefficients, strict=True)]
    return (
        " + ".join(terms + [str(offset)] * bool(offset))
        .replace("+ -1 * ", "- ")
        .replace("+ -", "- ")
    )
