"""Runs a jitted function for real, and keeps what its caller sees for replays to give again."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from minigrad.engine.cell import Cell, Handle, active
from minigrad.engine.clock import spent_on
from minigrad.ir.extents import fix_sizes
from minigrad.ir.ops import Op
from minigrad.ir.symbol import Bindings, Symbol
from minigrad.jit.recording import JitError, Recording, Unrepeatable
from minigrad.jit.signature import Call, value_key
from minigrad.jit.state import Survey, is_tensor, is_value, within
from minigrad.walk import is_sequence, map_leaves


class _Place:
    """Stands for something that differs from call to call."""

    def __init__(self, among: str, place: int) -> None:
        self.among, self.place = among, place  # among the "outputs", "tensors" or "parts"


class _Size:
    """Stands for a number that was worked out from the arguments' Lengths."""

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol


def _parts(tree: Any) -> list[Any]:
    """`tree` and everything in its lists, tuples and dicts."""
    items = tree.values() if isinstance(tree, dict) else tree if is_sequence(tree) else ()
    return [tree, *(each for item in items for each in _parts(item))]


def _contents(container: Any) -> list[Any]:
    """What a function may change: a list's items, or a dict's keys and values in turn."""
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container) if type(container) is list else []


class Results:
    """What a call gives its caller, in a form that suits any call with the same signature."""

    def __init__(self, call: Call, recording: Recording) -> None:
        """Calls the function on stand-ins, which tell its arguments from state it also holds."""
        stand_ins: dict[int, Any] = {}
        for tensor, cell in zip(call.tensors, recording.inputs, strict=True):
            stand_in = type(tensor)._over(cell, tensor._view if cell is tensor._cell else None)
            stand_in._requires_grad, stand_in._is_leaf = tensor._requires_grad, tensor._is_leaf
            stand_in._original = tensor
            stand_ins.setdefault(id(tensor), stand_in)
            if not tensor._is_leaf and stand_in.node.sources:
                recording.histories.add(stand_in.node.serial)
        args, kwargs = map_leaves(lambda x: stand_ins.get(id(x), x), (call.args, call.kwargs))
        given = _parts((args, kwargs))  # its lists and dicts are copies, as they hold stand-ins
        places = {id(x): _Place("parts", at) for at, x in enumerate(given) if x is not None}
        for at, tensor in enumerate(call.tensors):
            places[id(stand_ins[id(tensor)])] = _Place("tensors", at)
        outputs: dict[Cell, _Place] = {}
        self._objects: list[Any] = []  # those among the results that are not looked into

        def place_of(leaf: Any) -> Any:
            if id(leaf) in places:
                return places[id(leaf)]
            if isinstance(leaf, Symbol) and leaf.is_length:
                recording.trace.append(None)
                return _Size(leaf)
            if not isinstance(leaf, Handle):
                for each in within(leaf) if call.variables else ():
                    if issubclass(type(each), Symbol) and each.tracer:
                        int(each)  # a replay returns this very one, so its value must not change
                recording.trace.append(value_key(leaf) if is_value(leaf) else None)
                self._objects.append(leaf)
                return leaf
            node, cell = leaf.node, leaf._cell  # type: ignore[attr-defined]
            if not recording.made(leaf):
                return leaf
            if leaf._view or cell.birth is not recording.token or not recording.produced(cell):
                cell = Cell(node.mark(Op.DETACH))
            return outputs.setdefault(cell, _Place("outputs", len(outputs)))

        earlier = list(map(_contents, given))
        self._result = map_leaves(place_of, call.function(*args, **kwargs), True, places)
        self._edits = {  # the new contents of the lists and dicts that it changed
            at: map_leaves(place_of, now, True, places)
            for at, (then, now) in enumerate(zip(earlier, map(_contents, given), strict=True))
            if len(then) != len(now) or not all(map(operator.is_, then, now))
        }
        self._gradients = {}  # what each argument's `.grad` becomes
        for at, tensor in enumerate(call.tensors):
            if stand_ins[id(tensor)]._cell not in recording.arguments:
                raise JitError(f"TinyJit: cannot replace the argument {tensor!r}; use assign")
            if id(tensor) in recording.gradients_set:
                self._gradients[at] = place_of(tensor._grad)
        for at in self._gradients:
            call.tensors[at]._grad = None
        recording.outputs = list(outputs)

    def check(self, recording: Recording, left: Any) -> None:
        """`left` has the ids of the tensors that the function leaves behind in any case."""
        if any(isinstance(each, Iterator) for each in self._objects):
            raise Unrepeatable("it returns an iterator; return a list")
        for each in within(self._objects):
            if is_tensor(each) and recording.made(each) and id(each) not in left:
                raise Unrepeatable("it returns tensors inside an object; use a tuple or dataclass")

    def fill(self, call: Call, outputs: list[Cell], bindings: Bindings) -> Any:
        found = {"tensors": call.tensors, "outputs": list(map(Handle.public._over, outputs))}

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, _Place):
                return leaf.symbol.evaluate(bindings) if type(leaf) is _Size else leaf
            if leaf.among not in found:
                found["parts"] = _parts((call.args, call.kwargs))
            return found[leaf.among][leaf.place]

        for at, gradient in self._gradients.items():
            call.tensors[at]._grad = real(gradient)
        for at, edit in self._edits.items():
            container, items = real(_Place("parts", at)), map_leaves(real, edit, records=True)
            if sum(each is container for each in found["parts"]) > 1:  # the function saw two copies
                kind = type(container).__name__
                raise JitError(f"TinyJit: cannot change a {kind} that is passed twice in one call")
            container.clear()
            if isinstance(container, list):
                container.extend(items)
            else:
                for key, item in zip(items[::2], items[1::2], strict=True):
                    container[key] = item
        return map_leaves(real, self._result, records=True)


def run_recorded(call: Call, capturing: bool) -> tuple[Recording, Results, Survey | None]:
    """Runs the function and all that it leaves pending. A capture also needs a survey of then."""
    recording = Recording(capturing, call.cells(capturing and call.copy_views), call.variables)
    recording.hopeful = call.exact is not None
    try:
        active.recording = recording
        with recording.assumed:
            with spent_on("tracing"):
                results = Results(call, recording)
            after = Survey(call) if capturing else None
            for kept in (each.value for each in after.tensors) if after else ():
                if recording.made(kept) and kept._cell in recording.arguments:  # which will move
                    kept._cell, kept._original = Cell(kept._cell.node.mark(Op.DETACH)), None
            recording.flush()
        active.recording = None
        for cell in (*recording.born, *recording.written):
            if cell.node.sources:
                cell.renew()  # no gradient flows through a replay, so none does through this
    except Exception as error:
        for handle in recording.handles:
            if (tensor := handle()) is not None:
                tensor._fix_shape()
        if call.exact and isinstance(error, TypeError):
            error.add_note(
                "TinyJit: a size that changes is a Symbol here; use int(size), or dynamic=False"
            )
        raise
    finally:
        active.recording = None  # before any call, where Ctrl-C could strike
        for tensor in call.tensors:
            tensor.node  # noqa: B018 (takes its node's gradient back)
    if any(call.tensors[place]._cell in recording.written for place in call.shapes):
        raise JitError(
            "TinyJit: an argument whose shape changes shares memory with state that the function "
            "wrote; pass a clone of it, or use dynamic=False"
        )
    for view, cell in zip(call.tensors, recording.inputs, strict=True):
        if cell is not view._cell and cell in recording.written:
            fix_sizes([cell.node])
            view._write(cell.node)  # the function was given a copy
            recording.written[view._cell] = cell.node.serial
    return recording, results, after
