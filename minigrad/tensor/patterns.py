"""Operations described by a formula of named axes: einsum and rearrange."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any, Self

from minigrad.dtype import DTypeLike, least_upper_dtype
from minigrad.ir.node import Node, positions
from minigrad.ir.shape import is_one, stretches
from minigrad.tensor.checks import OperandError, describe, dtype_or, integers, to_shape, unpack
from minigrad.tensor.operands import Topic
from minigrad.tensor.products import factors
from minigrad.tensor.reductions import total_dtype
from minigrad.tensor.stacks import recognise

Name = str | int  # the axes that an ellipsis stands for are numbered backwards from -1


def _subscripts(term: str, hidden: int) -> list[Name]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def _read_einsum(formula: str, nodes: list[Node]) -> tuple[list[list[Name]], list[Name]]:
    """The names of each operand's axes, and of the result's."""
    left, arrow, right = formula.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, right)):
        raise OperandError(f"einsum: cannot read the formula {formula!r}")
    inputs = [
        _subscripts(term, len(node.shape) - len(term) + len("..."))
        for term, node in zip(terms, nodes, strict=False)
    ]
    if len(terms) != len(nodes) or [len(n) for n in inputs] != [len(x.shape) for x in nodes]:
        raise OperandError(f"einsum: {formula!r} does not describe {describe(*nodes)}")
    uses = Counter(name for names in inputs for name in names)
    if not arrow:
        right = "..." + "".join(sorted(n for n in uses if isinstance(n, str) and uses[n] == 1))
    output = _subscripts(right, sum(isinstance(name, int) for name in uses))
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise OperandError(f"einsum: the result of {formula!r} repeats or invents an axis")
    return inputs, output


def _agrees(sizes: dict[Name, int], name: Name, size: int) -> bool:
    """Notes the size of a named axis, unless it broadcasts."""
    if stretches(known := sizes.get(name, 1), size):
        sizes[name] = known = size
    return is_one(size) or size == known or size == 1


def _both_have(size: int, other: int) -> bool:
    return not (is_one(size) or is_one(other)) and size == other


def _aligned(x: Node, names: list[Name], order: list[Name]) -> Node:
    """`x` with one axis for each name in `order`. A repeated name takes a diagonal."""
    sizes = dict(zip(names, x.shape, strict=True))
    shape = tuple(sizes.get(name, 1) for name in order)
    if len(sizes) < len(names):
        return x.gather([positions(shape, order.index(name), x.device) for name in names])
    return x.permute([names.index(name) for name in order if name in sizes]).reshape(shape)


def _read_groups(side: str, formula: str) -> list[list[str] | None]:
    """The names that make up each axis. None is an ellipsis outside brackets."""
    groups: list[list[str] | None] = []
    for inside, bare in re.findall(r"\(([^()]*)\)|([^\s()]+|\S)", side.replace("…", "...")):
        names = [name for name in (inside or bare).split() if name != "1"]
        for name in names:
            if name != "..." and (not name.isidentifier() or name.strip("_") != name):
                raise OperandError(f"rearrange: {name!r} in {formula!r} cannot name an axis")
        groups.append(None if bare == "..." else names)
    return groups


def _expanded(groups: list[list[str] | None], hidden: int) -> list[list[Name]]:
    numbers = range(-hidden, 0)
    result: list[list[Name]] = []
    for group in groups:
        if group is None:
            result += [[number] for number in numbers]
        else:
            result.append([n for name in group for n in (numbers if name == "..." else [name])])
    return result


class Patterns(Topic):
    @classmethod
    def einsum(cls, formula: str, *operands: Any, dtype: DTypeLike | None = None) -> Self:
        """Sums of products in Einstein's notation, as `"ij,jk->ik"`, taken from left to right."""
        tensors = unpack(operands)
        nodes = [tensors[0]._operand("einsum", tensor) for tensor in tensors]
        inputs, output = _read_einsum(formula, nodes)
        sizes: dict[Name, int] = {}
        for names, node in zip(inputs, nodes, strict=True):
            own = dict(zip(names, node.shape, strict=True))
            for name, size in zip(names, node.shape, strict=True):
                if size != own[name] or not _agrees(sizes, name, size):
                    raise OperandError(f"einsum: {formula!r} does not fit {describe(*nodes)}")
        order = list(dict.fromkeys([*output, *(name for names in inputs for name in names)]))
        default = total_dtype(least_upper_dtype(*(node.dtype for node in nodes)))
        nodes, result, wanted = factors(nodes, dtype_or(dtype, default))
        nodes = [_aligned(node, names, order) for node, names in zip(nodes, inputs, strict=True)]
        summed, total = range(len(output), len(order)), nodes[0]
        for place, node in enumerate(nodes[1:], 2):
            done = [a for a in summed if all(is_one(later.shape[a]) for later in nodes[place:])]
            shared = [a for a in done if _both_have(total.shape[a], node.shape[a])]
            alone = [a for a in done if a not in shared]
            last = result if place == len(nodes) else node.dtype
            total, node = total.sum(*alone), node.sum(*alone)
            if shared:
                total = recognise(total.dot(node, shared, last))
            else:
                total = total.cast(last) * node.cast(last)
        total = total.cast(result).sum(*summed).cast(wanted)
        return cls._computed(total.reshape(total.shape[: len(output)]))

    def rearrange(self, formula: str, **sizes: int) -> Self:
        """A view in einops' notation, as `"b (h d) -> h b d"` with `h=8`."""
        if formula.count("->") != 1:
            raise OperandError(f"rearrange: {formula!r} needs exactly one '->'")
        left, right = (_read_groups(side, formula) for side in formula.split("->"))
        named = [
            [n for group in side for n in (["..."] if group is None else group)]
            for side in (left, right)
        ]
        if sorted(named[0]) != sorted(set(named[1])) or len(named[0]) != len(named[1]):
            raise OperandError(f"rearrange: each side of {formula!r} must name each axis once")
        if unknown := sizes.keys() - set(named[0]):
            raise OperandError(f"rearrange: {formula!r} has no axis {', '.join(sorted(unknown))}")
        hidden = self.ndim - len(left) + 1
        inputs, outputs = _expanded(left, hidden), _expanded(right, hidden)
        if len(inputs) != self.ndim or any("..." in group for group in left if group):
            raise OperandError(f"rearrange: {formula!r} does not describe {self!r}")
        known: dict[Name, int] = dict(
            zip(sizes, integers("rearrange", [*sizes.values()]), strict=True)
        )
        for group, length in zip(inputs, self.shape, strict=True):
            missing = [name for name in group if name not in known]
            if len(missing) == 1:
                known[missing[0]] = length // (math.prod(known.get(n, 1) for n in group) or 1)
            if len(missing) > 1 or math.prod(known[name] for name in group) != length:
                raise OperandError(
                    f"rearrange: {formula!r} with the sizes {sizes} does not fit {self!r}"
                )
        names = [name for group in inputs for name in group]
        x = self.node.reshape(to_shape("rearrange", [known[name] for name in names]))
        x = x.permute([names.index(name) for group in outputs for name in group])
        return self._viewed(x.reshape([math.prod(known[n] for n in group) for group in outputs]))
