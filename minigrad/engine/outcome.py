"""Runs a jitted function for real, and keeps what its caller sees for replays to give again."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from minigrad.engine.arguments import contents, map_leaves, parts, refill
from minigrad.engine.call import Call
from minigrad.engine.cell import Cell, Handle
from minigrad.engine.recording import JitError, Recording
from minigrad.ir.ops import Op
from minigrad.ir.symbol import Symbol


class _Place:
    """Stands for a tensor, or for anything else that was passed, in a call's outcome."""

    def __init__(self, kind: str, place: int) -> None:
        self.kind, self.place = kind, place  # an "argument", "part" or "output", and which


_UNCHANGED = object()


class Outcome(NamedTuple):
    """What a call gives its caller, in a form that suits any call with the same signature."""

    result: Any
    gradients: list[Any]  # what each argument's `.grad` becomes
    edits: dict[int, list[Any]]  # the new contents of the lists and dicts that it changed

    def fill(self, call: Call, outputs: list[Cell]) -> Any:
        found = {"argument": call.tensors, "output": list(map(Handle.public._over, outputs))}

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, _Place):
                return leaf
            if leaf.kind not in found:
                found["part"] = parts((call.args, call.kwargs))
            return found[leaf.kind][leaf.place]

        for tensor, gradient in zip(call.tensors, self.gradients, strict=True):
            if gradient is not _UNCHANGED:
                tensor._grad = real(gradient)
        for place, items in self.edits.items():
            container = real(_Place("part", place))
            if list(map(id, found["part"])).count(id(container)) > 1:  # the function saw two copies
                kind = type(container).__name__
                raise JitError(f"TinyJit: cannot change a {kind} that is passed twice in one call")
            refill(container, map_leaves(real, items, records=True))
        return map_leaves(real, self.result, records=True)


def run_on_stand_ins(
    call: Call, inputs: list[Cell], copy_views: bool, recording: Recording
) -> tuple[Outcome, list[Cell]]:
    """Calls the function on stand-ins, which tell its arguments from state it also holds."""
    stand_ins: dict[int, Any] = {}
    for tensor, cell in zip(call.tensors, inputs, strict=True):
        stand_in: Any = type(tensor)._over(cell, None if copy_views else tensor._view)
        stand_in._requires_grad, stand_in._is_leaf = tensor._requires_grad, tensor._is_leaf
        stand_in._original = tensor
        stand_ins.setdefault(id(tensor), stand_in)
        if not tensor._is_leaf and stand_in.node.sources:
            recording.histories.add(stand_in.node.serial)
    args, kwargs = map_leaves(lambda x: stand_ins.get(id(x), x), (call.args, call.kwargs))
    arguments = [stand_ins[id(tensor)] for tensor in call.tensors]
    given = parts((args, kwargs))  # its lists and dicts are copies, since they hold stand-ins
    places = {id(each): _Place("part", at) for at, each in enumerate(given) if each is not None}
    places |= {id(each): _Place("argument", place) for place, each in enumerate(arguments)}
    earlier = [contents(each) for each in given]
    outputs: dict[Cell, _Place] = {}

    def place_of(leaf: Any) -> Any:
        if id(leaf) in places:
            return places[id(leaf)]
        if isinstance(leaf, Symbol):
            leaf.val  # noqa: B018 (a replay returns this very one, so its value must not change)
        if isinstance(leaf, Iterator):
            recording.obstacle = "it returns an iterator; return a list"
        if not isinstance(leaf, Handle):
            return leaf
        node = leaf.node  # type: ignore[attr-defined]
        if leaf._birth is not recording.token:
            return leaf
        cell = leaf._cell
        if leaf._view or cell.birth is not recording.token or not recording.produced(cell):
            cell = Cell(node.mark(Op.DETACH))
        return outputs.setdefault(cell, _Place("output", len(outputs)))

    result = map_leaves(place_of, call.function(*args, **kwargs), True, places)
    edits = {
        place: map_leaves(place_of, now, True, places)
        for place, (then, now) in enumerate(zip(earlier, map(contents, given), strict=True))
        if len(then) != len(now) or not all(map(operator.is_, then, now))
    }
    gradients = [
        place_of(tensor._grad) if id(tensor) in recording.gradients_changed else _UNCHANGED
        for tensor in call.tensors
    ]
    for tensor, stand_in, gradient in zip(call.tensors, arguments, gradients, strict=True):
        tensor._grad = tensor._grad if gradient is _UNCHANGED else None
        if stand_in._cell not in recording.arguments:
            raise JitError(f"TinyJit: cannot replace the argument {tensor!r}; use assign")
    del args, kwargs, given
    # Replays update what the function left behind, so an output must not share its memory.
    left = [each for reference in recording.handles if (each := reference()) is not None]
    held = {each._cell for each in left}
    for each in left:
        each._fix_shape()  # a replay could not change it
    cells = [Cell(cell.node.mark(Op.DETACH)) if cell in held else cell for cell in outputs]
    return Outcome(result, gradients, edits), cells
