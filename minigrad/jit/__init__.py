"""TinyJit: runs a function's kernels again without running its Python. See docs/jit.md."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
import time
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from minigrad.engine.cell import active, lock
from minigrad.engine.clock import HostClock, spent_on
from minigrad.engine.findings import raise_finding
from minigrad.helpers import JIT
from minigrad.jit.axes import ChangingAxes, serves_others
from minigrad.jit.capture import Capture
from minigrad.jit.guards import Guard
from minigrad.jit.recording import JitError, Recording, Unrepeatable
from minigrad.jit.results import Results, run_recorded
from minigrad.jit.signature import Call
from minigrad.jit.state import State, Survey
from minigrad.walk import WRAPPERS

__all__ = ["JitError", "TinyJit"]

_MOST_CAPTURES, _MOST_SIGNATURES = 32, 1024
_MISSES_BEFORE_WARNING = 16  # in a row
_RETRY_EVERY = 32  # calls, if three attempts in a row give no capture that serves
# A value is taken for a counter once its changes have wasted this much. A capture that equals the
# one before counts 4 if nothing was replayed since the last change, and 1 if little was.
_MOST_WASTE, _BRIEFLY = 8, 100


def _warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(__name__):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"TinyJit {message}", RuntimeWarning, stacklevel=level)


class TinyJit:
    """Runs `fxn` plainly the first time it sees a signature, captures it the second time, and
    from then on replays the capture. `state` holds the models, optimizers and tensors that `fxn`
    uses besides its arguments. Without it they are searched for. With `dynamic`, one capture
    serves a range of sizes on each axis of an argument that has been seen to change.

    Numbers and tensors that are themselves in the closure, defaults or globals are checked even
    with `state`. A `requires_grad` that `fxn` sets on an argument holds only inside the call,
    though the caller's tensor gets the `.grad`.
    """

    __class_getitem__: Any = classmethod(types.GenericAlias)
    # Unless None, a promise: while it stays the same object, so do the function's models and
    # settings, apart from their tensors' values. Each capture then checks them only once.
    version: object = None

    def __init__(
        self,
        fxn: Callable,
        prune: bool = False,
        optimize: bool = False,
        *,
        state: Any = None,
        dynamic: bool = True,
    ) -> None:
        if not callable(fxn):
            raise TypeError(f"TinyJit: expected a function, got {fxn!r}")
        if isinstance(state, str | int | float | types.GeneratorType):
            raise TypeError(f"TinyJit: state must hold models or tensors, and is {state!r}")
        functools.update_wrapper(self, fxn, updated=())
        named = getattr(fxn, "func", fxn)  # a partial has no name
        self._name = getattr(named, "__qualname__", type(named).__name__).rpartition(">.")[2]
        self.fxn, self.function, self._state, self._is_method = fxn, fxn, state, False
        self._dynamic = dynamic
        self._instances: dict[int, TinyJit] = {}
        self.reset()

    if not TYPE_CHECKING:

        @functools.wraps(__init__)
        def __new__(cls, *args, **options):
            """Given only options, as in `@TinyJit(state=model)`, it is a decorator."""
            if cls is TinyJit and not args and "fxn" not in options:
                return functools.partial(cls, **options)
            return super().__new__(cls)

    def reset(self) -> None:
        """Forgets every capture."""
        self.captures: list[Capture] = []  # the most recently used first
        # By signature, the latest last: the calls since a capture served, and the last one's trace.
        self._seen: dict[Hashable, tuple[int, Any]] = {}
        self._arenas: dict[str, Any] = {}  # its captures never run at once, so they share these
        self._axes = ChangingAxes()
        self._copy_views = True  # until the function writes to one
        self._waste: Counter[str] = Counter()  # by label
        self._changed_at: Counter[str] = Counter()  # by label, `_replays` when it last changed
        self._replays = 0
        self._counters: set[str] = set()  # what the function itself changes, to no effect
        self._misses, self._warned, self._obstacle, self.cnt = 0, False, "", 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> TinyJit:
        fxn, state = copy.deepcopy((self.fxn, self._state), memo)
        return TinyJit(fxn, state=state, dynamic=self._dynamic)

    def __reduce__(self) -> Any:
        """Without its captures. A decorated function goes by its name, which now means this."""
        named: Any = sys.modules.get(self.__module__)
        for part in (name := getattr(self, "__qualname__", "")).split("."):
            named = getattr(named, part, None)
        settings = {"_state": self._state, "_dynamic": self._dynamic}
        return name if named is self else (TinyJit, (self.fxn,), settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not JIT.value or active.recording:
            return self.fxn(*args, **kwargs)
        with lock:
            self.cnt += 1
            call = Call(self.fxn, self._state, args, kwargs, self._copy_views)
            # The GPU is waiting, and nearly every call is like the one before.
            if self.captures and (latest := self.captures[0]).signature == call.signature:
                if not (HostClock.current or latest.objection(call, self.version)):
                    return self._replay(call, latest)
            with spent_on("guards"):
                return self._dispatch(call)

    def _dispatch(self, call: Call) -> Any:
        reason = ""
        # Its own shapes first. The forms are looked up only if those have no capture.
        for each in itertools.chain([call], self._axes.known(call)):
            for capture in (x for x in self.captures if x.signature == each.signature):
                if not (objection := capture.objection(each, self.version)):
                    with spent_on("replaying"):
                        return self._replay(each, capture)
                reason = reason or objection
        with spent_on("capturing"):
            call = self._axes.widened(call, self.cnt) if self._dynamic else call
            return self._run(call, self._note_miss(call, reason))

    def _replay(self, call: Call, capture: Capture) -> Any:
        result = capture.run(call)
        self._replays += 1
        if call.exact:
            self._axes.served(call.exact)
        if capture is not self.captures[0]:
            self.captures = [capture, *(each for each in self.captures if each is not capture)]
        if self._misses:
            self._misses, self._obstacle, self._seen[call.signature] = 0, "", (1, capture.trace)
        raise_finding()
        return result

    def _note_miss(self, call: Call, reason: str) -> str:
        """Gives the reason that no capture serves `call`, and warns once if that goes on."""
        latest: Any = next(reversed(self._seen), ())
        if latest == call.signature and self.captures:
            latest = self.captures[0].signature
        new = [key[0] for key, old in zip(call.signature, latest, strict=False) if key != old]
        reason = reason or (f"argument {new[0]!r} changed" if new else "it had no capture")
        self._misses += 1
        if self._misses == _MISSES_BEFORE_WARNING and not self._warned:
            self._warned, advice = True, "pass a changing number as a Tensor or a Variable"
            if self._axes.assigns_changing(call):
                advice = "return a new tensor, since one that is assigned keeps its exact shape"
            _warn(f"cannot replay {self._name}: {self._obstacle or f'{reason} again; {advice}'}")
        return reason

    def _run(self, call: Call, reason: str) -> Any:
        """Runs the function's Python, and captures it unless that is unlikely to pay."""
        start, (calls, last_trace) = time.perf_counter(), self._seen.get(call.signature, (0, None))
        # A call in another shape has already done what only a first call does.
        hopeful = not calls and call.exact is not None and self._axes.has_run(call)
        capturing = hopeful or 0 < calls % _RETRY_EVERY < 4
        earlier = [x for x in self.captures if capturing and x.signature == call.signature]
        outdated = {x: labels for x in earlier if (labels := set(x.guard.changes(call)))}
        before = Survey(call) if capturing else None
        recording, results, after = run_recorded(call, capturing)
        self._axes.ran(call, recording)
        if call.exact and not serves_others(call, recording):
            self._axes.keep_exact(call := call.exact)
            if line := recording.assumed.needed_at:
                where = f"{line.file}:{line.line}"
                self._obstacle = f"its shapes keep changing, and {where} needs a size as a number"
            calls, after = self._seen.get(call.signature, (0, None))[0], None
        if capturing and recording.carried:
            _warn(
                f"assigns state of shape {recording.carried[0]} a value that has a history. Only "
                "without TinyJit would a gradient flow through it to earlier calls; detach it"
            )
        if self._copy_views and any(x._view and x._cell in recording.written for x in call.tensors):
            self._copy_views, self.captures, after = False, [], None
            call = Call(self.fxn, self._state, call.args, call.kwargs, False)
        self._seen.pop(call.signature, None)
        self._seen[call.signature] = calls + 1, recording.trace
        if len(self._seen) > _MOST_SIGNATURES:
            del self._seen[next(iter(self._seen))]
        try:
            if before and after:
                state = State(before, after, recording, self._is_method)
                self._find_counters(state, recording.trace, last_trace, outdated)
                self._capture(call, recording, results, state, list(outdated))
                if clock := HostClock.current:
                    clock.captures.append((self._name, reason, time.perf_counter() - start))
        except Unrepeatable as obstacle:
            self._obstacle = str(obstacle)
        return results.fill(call, recording.hand_over(), {})

    def _capture(
        self, call: Call, recording: Recording, results: Results, state: State, old: list[Capture]
    ) -> None:
        results.check(recording, state.tensors)
        guard = Guard(state, {label for label, n in self._waste.items() if n >= _MOST_WASTE})
        # Each holds memory, so of those that are out of date one stays: a swap is often undone.
        kept = [each for each in self.captures if each not in old[1:] and not each.is_dead()]
        self.captures, self._obstacle = kept[: _MOST_CAPTURES - 1], ""
        self.captures.insert(0, Capture(call, recording, results, guard, self._arenas))
        self.captures[0].replay.name, self.captures[0].made_at = self._name, self._replays
        if not old or old[0].replays:
            self._seen[call.signature] = 1, recording.trace

    def _find_counters(self, state: State, trace: Any, last_trace: Any, outdated: Any) -> None:
        """Tells the numbers that change to no effect from those that the kernels depend on."""
        if (unknown := state.counters - self._counters) and trace != last_trace:
            raise Unrepeatable(f"it changes {min(unknown)}, and computes something else each time")
        for label in sorted(unknown and unknown & state.tested_counters()):
            _warn(
                f"does not advance {label} when it replays {self._name}, which changes and tests "
                "it. Count outside, and pass the outcome of the test as an argument"
            )
        self._counters |= state.counters
        capture = next(iter(outdated), None)
        if not capture or capture.trace != trace:
            return
        for label in sorted(outdated[capture] - state.by_value):
            if capture.made_at < self._changed_at[label] or self._waste[label] >= _MOST_WASTE:
                continue  # this change has been counted for another shape
            replays = self._replays - self._changed_at[label]
            self._waste[label] += replays < _BRIEFLY if replays else 4
            self._changed_at[label] = self._replays
            if self._waste[label] >= _MOST_WASTE:
                _warn(
                    f"stops checking {label} for {self._name}: it keeps changing, so far to no "
                    "effect. If a later value matters, pass it as an argument"
                )


class _Method:
    """A jitted method of one instance. Its captures live and die with that instance."""

    def __init__(self, jit: TinyJit, instance: Any) -> None:
        if hasattr(instance, "__weakref__") and id(instance) not in jit._instances:
            jit._instances[id(instance)] = TinyJit(jit.fxn, state=jit._state, dynamic=jit._dynamic)
            weakref.finalize(instance, jit._instances.pop, id(instance))
        self.instance, self.jit = instance, jit._instances.get(id(instance), jit)
        self.jit._is_method = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jit(self.instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("jit"), name)


WRAPPERS.update({TinyJit: ("fxn",), _Method: ("instance", "jit")})
