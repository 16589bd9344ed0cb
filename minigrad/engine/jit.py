"""TinyJit: runs a function's kernels again without running its Python."""

from __future__ import annotations

import copy
import functools
import io
import sys
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from minigrad.engine.arguments import parts
from minigrad.engine.call import Call
from minigrad.engine.capture import Capture
from minigrad.engine.cell import Cell, Handle, active, lock
from minigrad.engine.layout import Layout
from minigrad.engine.lead import path_to
from minigrad.engine.outcome import Outcome, run_on_stand_ins
from minigrad.engine.realize import raise_finding
from minigrad.engine.recording import JitError, Recording
from minigrad.engine.replay import stepwise
from minigrad.engine.routes import ATTRIBUTES, Leftovers, Routes, Survey
from minigrad.helpers import JIT
from minigrad.ir.extents import fix_sizes
from minigrad.ir.node import Node
from minigrad.ir.symbol import Assumptions
from minigrad.runtime.buffer import Buffer
from minigrad.walk import WRAPPERS

__all__ = ["JitError", "TinyJit"]

_MOST_CAPTURES = 32
_MOST_SIGNATURES = 1024
_MISSES_BEFORE_WARNING = 16  # in a row
_RETRY_EVERY = 32  # calls, once three captures in a row have failed


class _Entry(NamedTuple):
    signature: Hashable
    capture: Capture
    outcome: Outcome
    routes: Routes
    layout: Layout
    leftovers: Leftovers | None
    labeller: Any  # a capture without the labels that are wanted now is made again
    given: list[tuple[int, Any]]  # the arguments whose `.grad` was read, and weakly what it was

    def applies(self, call: Call) -> bool:
        for place, found in self.given:
            gradient = call.tensors[place]._grad
            if gradient is not (found and found()) or (found and gradient is None):
                return False
        if self.leftovers and not self.leftovers.hold(call.root):
            return False
        found = self.capture.applies(call.variables) and self.routes.reach(call.root)
        return bool(found and self.layout.holds(found))

    def is_obsolete(self, signature: Hashable, call: Call) -> bool:
        if self.signature == signature:
            if self.leftovers and not self.leftovers.hold(call.root):
                return True
            if (found := self.routes.reach(call.root)) and not self.layout.holds(found):
                return True
        return self.capture.is_stale()


def _is_data_iterator(argument: Any) -> bool:
    return isinstance(argument, Iterator) and not isinstance(argument, io.IOBase)


def _guards(
    call: Call, inputs: list[Cell], recording: Recording, before: Survey, outcome: Outcome
) -> tuple[Routes, Layout, Leftovers | None] | None:
    """What a replay checks of Python's objects. None if the call did what no replay could."""

    def made(tensor: Handle) -> bool:
        return tensor._birth is recording.token

    read = {id(reference()) for reference in recording.closure}
    routes = Routes(before, before.where(lambda tensor: id(tensor) in read))
    after = Survey(call.root)
    left = after.where(made)
    if (found := routes.reach(call.root)) is None:
        recording.obstacle = "it replaces tensors that it reads; use assign"
    elif any(_is_data_iterator(each) for each in parts(call.root[1:])):
        recording.obstacle = "it is given an iterator; pass the items instead"
    elif not after.paths(left) <= before.paths(before.tensors):
        recording.obstacle = "it keeps storing tensors in new places; return them instead"
    elif {*map(id, Survey(outcome).where(made).values())} - {*map(id, left.values())}:
        recording.obstacle = "it returns tensors inside an object; use a tuple, dict or dataclass"
    if recording.obstacle or found is None:
        return None
    return routes, Layout(found), Leftovers(after, left, inputs) if left else None


class TinyJit:
    """Runs `fxn` plainly the first time it sees a signature, captures it the second time,
    and from then on replays the capture. See docs/jit.md."""

    __class_getitem__: Any = classmethod(types.GenericAlias)

    def __init__(self, fxn: Callable[..., Any], prune: bool = False, optimize: bool = False):
        if not callable(fxn):
            raise TypeError(f"TinyJit: expected a function, got {fxn!r}")
        self.function = fxn
        functools.update_wrapper(self, fxn, updated=())
        self._instances: dict[int, TinyJit] = {}
        self.reset()

    @property
    def fxn(self) -> Callable[..., Any]:
        """The plain function, under tinygrad's name for it."""
        return self.function

    def reset(self) -> None:
        """Forgets every capture."""
        self._entries: list[_Entry] = []
        self._seen: OrderedDict[Hashable, int] = OrderedDict()  # calls since the last capture
        self._closure: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._arenas: dict[str, Buffer] = {}
        # Views are passed as copies, so that every slice shares a capture, until one is written.
        self._writes_views = False
        self._likely: Capture | None = None
        self._misses = 0
        self._obstacle: str | None = None  # why the last capture failed
        self.cnt = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> TinyJit:
        return TinyJit(copy.deepcopy(self.function, memo))

    def __reduce__(self) -> Any:
        """Without its captures. A decorated function goes by its name, which now means this."""
        named: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            named = getattr(named, part, None)
        return vars(self)["__qualname__"] if named is self else (TinyJit, (self.function,))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not JIT or active.recording:
            return self.function(*args, **kwargs)
        with lock:
            # The capture that served the last two calls will most likely serve this one.
            likely, self._likely = self._likely, None
            started = likely.start_early((args, kwargs)) if likely and not stepwise() else None
            call = Call(self.function, args, kwargs)
            signature = call.signature(self._closure, self._writes_views)
            self.cnt += 1
            for entry in self._entries:
                if entry.signature == signature and entry.applies(call):
                    if Node.labeller in (None, entry.labeller) and not entry.capture.is_stale():
                        self._misses = min(self._misses, 0)
                        return self._replay(
                            entry, call, started if entry.capture is likely else None
                        )
            self._note_miss(signature)
            # A capture can cost far more than a call, so one that keeps failing is tried seldom.
            calls = self._seen.get(signature, 0)
            return self._record(call, capturing=0 < calls < 4 or calls % _RETRY_EVERY == 3)

    def _note_miss(self, signature: tuple[Any, ...]) -> None:
        self._misses += self._misses >= 0
        if self._misses == _MISSES_BEFORE_WARNING:
            self._misses = -1
            previous: Any = next(reversed(self._seen), signature)
            changed = [new[0] for new, old in zip(signature, previous, strict=False) if new != old]
            cause = (
                f"argument {changed[0]!r} keeps changing; pass a Variable, or Tensors of one shape"
                if changed
                else self._obstacle
                or "tensors that it reads keep being replaced (use assign) or joined by others, or "
                "it needs the number in a Variable, as for a length"
            )
            name = getattr(self, "__name__", "a function")
            warnings.warn(f"TinyJit cannot replay {name}: {cause}", RuntimeWarning, stacklevel=3)

    def _replay(self, entry: _Entry, call: Call, started: Any) -> Any:
        if entry is self._entries[0]:
            self._likely = entry.capture
        else:
            self._entries = [entry, *(each for each in self._entries if each is not entry)]
        inputs = call.cells(not self._writes_views)
        outputs = entry.capture(inputs, call.variables, started)
        if entry.leftovers:
            entry.leftovers.restore(call.root, inputs)
        result = entry.outcome.fill(call, outputs)
        raise_finding()
        return result

    def _record(self, call: Call, capturing: bool) -> Any:
        copy_views = capturing and not self._writes_views
        inputs = call.cells(copy_views)
        recording = Recording(capturing, inputs)
        before = Survey(call.root if capturing else None)
        try:
            active.recording = recording
            with Assumptions(call.variables) as assumed:
                outcome, outputs = run_on_stand_ins(call, inputs, copy_views, recording)
                carried = recording.carried_history()
                recording.flush()
            active.recording = None
            for cell in (*recording.born, *recording.written):
                if cell.node.sources:
                    cell.renew()  # no gradient flows through a replay, so none does through this
        finally:
            active.recording = None  # before any call, where Ctrl-C could strike
            for tensor in call.tensors:
                tensor.node  # type: ignore[attr-defined]  # noqa: B018 (takes its node's gradient back)
        if carried and capturing:
            message = (
                f"TinyJit: state of shape {carried.shape} is assigned a value that has a history. "
                "Only without TinyJit would a gradient flow through it to earlier calls; detach it"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._closure.update({*recording.state, *recording.born}.difference(outputs))
        views: Any = [(t, cell) for t, cell in zip(call.tensors, inputs, strict=True) if t._view]
        for view, cell in views:
            if cell is not view._cell and cell in recording.written:
                view._write(cell.node)  # the function was given a copy
            if view._cell in recording.written or cell in recording.written:
                capturing = capturing and not copy_views
                self._entries = self._entries if self._writes_views else []
                self._writes_views = True
        # Again, now that more is known of what the function holds.
        signature = call.signature(self._closure, self._writes_views)
        self._seen[signature] = self._seen.get(signature, 0) + 1
        self._seen.move_to_end(signature)
        if len(self._seen) > _MOST_SIGNATURES:
            self._seen.popitem(last=False)
        if capturing and (guards := _guards(call, inputs, recording, before, outcome)):
            current = [entry for entry in self._entries if not entry.is_obsolete(signature, call)]
            self._entries = current[: _MOST_CAPTURES - 1]
            paths = [path_to(tensor, (call.args, call.kwargs)) for tensor in call.tensors]
            capture = self._likely = Capture(
                recording, inputs, paths, assumed, outputs, self._arenas
            )
            named = getattr(self.function, "func", self.function)  # a partial has no name
            capture.replay.name = getattr(named, "__qualname__", type(named).__name__)
            read = recording.gradients_given
            given = [(i, read[id(t)][1]) for i, t in enumerate(call.tensors) if id(t) in read]
            entry = _Entry(signature, capture, outcome, *guards, Node.labeller, given)
            self._entries.insert(0, entry)
            self._seen[signature] = 1
        if capturing:
            self._obstacle = recording.obstacle
        fix_sizes(cell.node for cell in outputs)
        return outcome.fill(call, outputs)


class _Method:
    """A jitted method of one instance. Its captures live and die with that instance."""

    def __init__(self, jit: TinyJit, instance: Any) -> None:
        self.instance, self.jit = instance, jit
        if hasattr(instance, "__weakref__"):
            if id(instance) not in jit._instances:
                jit._instances[id(instance)] = TinyJit(jit.function)
                weakref.finalize(instance, jit._instances.pop, id(instance))
            self.jit = jit._instances[id(instance)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jit(self.instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("jit"), name)


WRAPPERS[TinyJit] = ("fxn",)
ATTRIBUTES.update({TinyJit: ("function",), _Method: ("instance", "jit")})
