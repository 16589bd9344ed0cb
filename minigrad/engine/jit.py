"""TinyJit: runs a function's kernels again without running its Python."""

from __future__ import annotations

import copy
import functools
import operator
import sys
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from minigrad.engine.arguments import Identity, containers, contents, describe, map_leaves, refill
from minigrad.engine.capture import Capture
from minigrad.engine.cell import Cell, Handle, active, lock
from minigrad.engine.lead import path_to
from minigrad.engine.realize import raise_finding, realize
from minigrad.engine.recording import JitError, Recording
from minigrad.engine.replay import stepwise
from minigrad.engine.routes import Leftovers, Routes, Survey
from minigrad.engine.scalars import Symbol
from minigrad.helpers import ALLOW_TF32, DEFAULT_FLOAT, FUSE, JIT, QUANT_KERNEL
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device

__all__ = ["JitError", "TinyJit"]

_MOST_CAPTURES = 32
_MOST_SIGNATURES = 1024
_MISSES_BEFORE_WARNING = 16  # in a row


class _Call:
    """One call's arguments, and the signature under which a capture of it is kept."""

    def __init__(self, jit: TinyJit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.jit, self.args, self.kwargs = jit, args, kwargs
        self.root = (jit.function, args, kwargs)  # all that the function can reach starts here
        self.leaves: list[Any] = []
        self.structure = {}
        for name, value in (*enumerate(args), *kwargs.items()):
            first = len(self.leaves)
            self.structure[name] = (describe(value, self.leaves), first, len(self.leaves))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Handle)]
        symbols = [leaf for leaf in self.leaves if isinstance(leaf, Symbol)]
        self.variables = list({id(v): v for each in symbols for v, _ in each.terms}.values())
        self.places = {id(variable): place for place, variable in enumerate(self.variables)}

    def _leaf_key(self, leaf: Any, seen: dict[int, int]) -> Hashable:
        if isinstance(leaf, Symbol):
            terms = [(self.places[id(v)], v.name, v.low, v.high, k) for v, k in leaf.terms]
            return type(leaf), leaf.offset, *terms
        cell, view = leaf._cell, None
        if leaf._view and self.jit._writes_views:
            links = toposort([leaf._view[1]], lambda n: () if n is leaf._view[0] else n.sources)
            shapes = [link.shape for link in links]
            args = [(n.op, n.arg.value if n.op is Op.VARIABLE else n.arg) for n in links[1:]]
            view = (*shapes, *args)
        # Which arguments share memory, with each other or with the function's own state.
        same = seen.setdefault(id(leaf), len(seen))
        shared = seen.setdefault(id(cell), len(seen)), bool(leaf._view)
        state = Identity(cell) if cell in self.jit._closure else None
        role = bool(leaf._requires_grad), leaf._is_leaf
        return leaf.shape, leaf.dtype, leaf.device, role, view, same, shared, state

    def signature(self) -> tuple[Any, ...]:
        seen: dict[int, int] = {}
        keys = [self._leaf_key(leaf, seen) for leaf in self.leaves]
        modes = (Handle.public.training, Handle.public.no_grad, Device.DEFAULT)
        settings = (DEFAULT_FLOAT.value, ALLOW_TF32.value, FUSE.value, QUANT_KERNEL.value)
        described = self.structure.items()
        parts = [(name, key, *keys[first:end]) for name, (key, first, end) in described]
        return ("mode or setting", modes, settings), *parts

    def cells(self, copy_views: bool) -> list[Cell]:
        """The memory that the call reads each tensor from."""
        realize([tensor._cell for tensor in self.tensors if not tensor._view or not copy_views])
        dense: Any = {id(t): t for t in self.tensors if t._view and copy_views}
        if not dense:
            return [tensor._cell for tensor in self.tensors]
        dense = {number: tensor._dense() for number, tensor in dense.items()}
        realize(dense.values())
        return [dense.get(id(tensor), tensor._cell) for tensor in self.tensors]


class _Place:
    """Stands for a tensor, or for a list or dict that was passed, in a call's outcome."""

    def __init__(self, kind: str, place: int) -> None:
        self.kind, self.place = kind, place  # an "argument", "container" or "output", and which


_UNCHANGED = object()


class _Outcome(NamedTuple):
    """What a call gives its caller, in a form that suits any call with the same signature."""

    result: Any
    gradients: list[Any]  # what each argument's `.grad` becomes
    edits: dict[int, list[Any]]  # the new contents of the lists and dicts that it changed

    def fill(self, call: _Call, outputs: list[Cell]) -> Any:
        found = {"argument": call.tensors, "output": list(map(Handle.public._over, outputs))}

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, _Place):
                return leaf
            if leaf.kind not in found:
                found["container"] = containers((call.args, call.kwargs))
            return found[leaf.kind][leaf.place]

        for tensor, gradient in zip(call.tensors, self.gradients, strict=True):
            if gradient is not _UNCHANGED:
                tensor._grad = real(gradient)
        for place, items in self.edits.items():
            refill(real(_Place("container", place)), map_leaves(real, items, records=True))
        return map_leaves(real, self.result, records=True)


class _Entry(NamedTuple):
    signature: Hashable
    capture: Capture
    outcome: _Outcome
    routes: Routes
    leftovers: Leftovers | None
    labeller: Any  # a capture without the labels that are wanted now is made again
    given: list[tuple[int, Any]]  # the arguments whose `.grad` was read, and weakly what it was

    def applies(self, call: _Call) -> bool:
        for place, found in self.given:
            gradient = call.tensors[place]._grad
            if gradient is not (found and found()) or (found and gradient is None):
                return False
        if self.leftovers and not self.leftovers.hold(call.root):
            return False
        return self.capture.applies(call.variables) and self.routes.hold(call.root)

    def is_obsolete(self, signature: Hashable, call: _Call) -> bool:
        if self.leftovers and self.signature == signature and not self.leftovers.hold(call.root):
            return True
        return self.capture.is_stale()


class TinyJit:
    """Runs `fxn` plainly the first time it sees a signature, captures it the second time,
    and from then on replays the capture. See docs/jit.md."""

    _followed = ("function",)  # by a Survey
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
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._closure: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._arenas: dict[str, Buffer] = {}
        # Views are passed as copies, so that every slice shares a capture, until one is written.
        self._writes_views = False
        self._likely: Capture | None = None
        self._misses = 0
        self._obstacle: str | None = None  # why the last call that was recorded cannot be replayed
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
            call = _Call(self, args, kwargs)
            signature = call.signature()
            self.cnt += 1
            for entry in self._entries:
                if entry.signature == signature and entry.applies(call):
                    if Node.labeller in (None, entry.labeller) and not entry.capture.is_stale():
                        self._misses = min(self._misses, 0)
                        return self._replay(
                            entry, call, started if entry.capture is likely else None
                        )
            self._note_miss(signature)
            return self._record(call, capturing=signature in self._seen)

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
                or "tensors that it reads keep being replaced (use assign), or it needs the number "
                "in a Variable, as for a length"
            )
            name = getattr(self, "__name__", "a function")
            warnings.warn(f"TinyJit cannot replay {name}: {cause}", RuntimeWarning, stacklevel=3)

    def _replay(self, entry: _Entry, call: _Call, started: Any) -> Any:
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

    def _record(self, call: _Call, capturing: bool) -> Any:
        copy_views = capturing and not self._writes_views
        inputs = call.cells(copy_views)
        recording, self._obstacle = Recording(capturing, inputs), None
        before = Survey(call.root if capturing else None)
        try:
            active.recording = recording
            outcome, outputs = self._run(call, inputs, copy_views, recording)
            recording.flush()
            active.recording = None
            for cell in (*recording.born, *recording.written):
                if cell.node.sources:
                    cell.renew()  # no gradient flows through a replay, so none does through this
        finally:
            active.recording = None  # before any call, where Ctrl-C could strike
            for tensor in call.tensors:
                tensor.node  # type: ignore[attr-defined]  # noqa: B018 (takes its node's gradient back)
        self._closure.update({*recording.state, *recording.born}.difference(outputs))
        views: Any = [(t, cell) for t, cell in zip(call.tensors, inputs, strict=True) if t._view]
        for view, cell in views:
            if cell is not view._cell and cell in recording.written:
                view._write(cell.node)  # the function was given a copy
            if view._cell in recording.written or cell in recording.written:
                capturing = capturing and not copy_views
                self._entries = self._entries if self._writes_views else []
                self._writes_views = True
        signature = call.signature()  # now that more is known of what the function holds
        self._seen[signature] = None
        self._seen.move_to_end(signature)
        if len(self._seen) > _MOST_SIGNATURES:
            self._seen.popitem(last=False)
        if capturing and (guards := self._guards(call, inputs, recording, before, outcome)):
            current = [entry for entry in self._entries if not entry.is_obsolete(signature, call)]
            self._entries = current[: _MOST_CAPTURES - 1]
            paths = [path_to(tensor, (call.args, call.kwargs)) for tensor in call.tensors]
            capture = self._likely = Capture(
                recording, inputs, paths, call.variables, outputs, self._arenas
            )
            named = getattr(self.function, "func", self.function)  # a partial has no name
            capture.replay.name = getattr(named, "__qualname__", type(named).__name__)
            read = recording.gradients_given
            given = [(i, read[id(t)][1]) for i, t in enumerate(call.tensors) if id(t) in read]
            entry = _Entry(signature, capture, outcome, *guards, Node.labeller, given)
            self._entries.insert(0, entry)
        return outcome.fill(call, outputs)

    def _guards(
        self, call: _Call, inputs: list[Cell], recording: Recording, before: Survey, outcome: Any
    ) -> tuple[Routes, Leftovers | None] | None:
        """What a replay checks of Python's objects. None if the call did what no replay could."""

        def made(tensor: Handle) -> bool:
            return tensor._birth is recording.token

        read = {id(reference()) for reference in recording.closure}
        routes = Routes(before, before.where(lambda tensor: id(tensor) in read))
        after = Survey(call.root)
        left = after.where(made)
        if not routes.hold(call.root):
            self._obstacle = "it replaces tensors that it reads; use assign"
        elif not after.paths(left) <= before.paths(before.tensors):
            self._obstacle = "it keeps storing tensors in new places; return them instead"
        elif {*map(id, Survey(outcome).where(made).values())} - {*map(id, left.values())}:
            self._obstacle = "it returns tensors inside an object; use a tuple, dict or dataclass"
        return (
            None if self._obstacle else (routes, Leftovers(after, left, inputs) if left else None)
        )

    def _run(
        self, call: _Call, inputs: list[Cell], copy_views: bool, recording: Recording
    ) -> tuple[_Outcome, list[Cell]]:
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
        places = {id(each): _Place("argument", place) for place, each in enumerate(arguments)}
        given = containers((args, kwargs))  # copies, since they hold stand-ins
        places |= {id(each): _Place("container", place) for place, each in enumerate(given)}
        earlier = [contents(each) for each in given]
        outputs: dict[Cell, _Place] = {}

        def place_of(leaf: Any) -> Any:
            if isinstance(leaf, Symbol):
                leaf.val  # noqa: B018 (a replay returns this very one, so its value must not change)
            if id(leaf) in places:
                return places[id(leaf)]
            if isinstance(leaf, Iterator):
                self._obstacle = "it returns an iterator; return a list"
            if not isinstance(leaf, Handle):
                return leaf
            node = leaf.node  # type: ignore[attr-defined]
            if leaf._birth is not recording.token:
                return leaf
            cell = leaf._cell
            if leaf._view or cell.birth is not recording.token or not recording.produced(cell):
                cell = Cell(node.mark(Op.DETACH))
            return outputs.setdefault(cell, _Place("output", len(outputs)))

        result = map_leaves(place_of, self.function(*args, **kwargs), True, places)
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
        held = {each._cell for reference in recording.handles if (each := reference()) is not None}
        cells = [Cell(cell.node.mark(Op.DETACH)) if cell in held else cell for cell in outputs]
        return _Outcome(result, gradients, edits), cells


class _Method:
    """A jitted method of one instance. Its captures live and die with that instance."""

    _followed = ("instance", "jit")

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
