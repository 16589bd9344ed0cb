"""The context manager, and the profile that `PROFILE=1` keeps for the whole program."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path
from typing import Any, Self

from minigrad.engine import execute
from minigrad.engine.cell import lock
from minigrad.engine.clock import HostClock
from minigrad.helpers import PROFILE, GlobalCounters, atomic_write, getenv
from minigrad.ir.label import want_labels
from minigrad.jit.replay import Replay
from minigrad.profiling import files
from minigrad.profiling.layers import label_here
from minigrad.profiling.recorder import Recorder
from minigrad.profiling.summary import summarize
from minigrad.profiling.tables import tables
from minigrad.runtime.buffer import Buffer

_open: list[Profile] = []  # only the last one records


def _switch(profiles: list[Profile]) -> None:
    with lock:
        if _open:
            _open[-1]._peak = max(_open[-1]._peak, Buffer.peak)
            execute.observers.remove(_open[-1]._recorder.observe)
        _open[:], Replay.supervisor, Buffer.peak = profiles, None, GlobalCounters.mem_used
        HostClock.current = _open[-1]._recorder.host if _open else None
        want_labels("profile", bool(_open), label_here)
        if _open:
            # First is innermost, so that what other observers do is not timed.
            execute.observers.insert(0, _open[-1]._recorder.observe)
            Replay.supervisor = _open[-1]._recorder.supervise


class Profile:
    """Times every kernel that runs in a `with` block. Entered again, it adds to what it has.

    with Profile() as profile:
        step(batch)
    print(profile)
    profile.save("profile")
    """

    def __init__(self) -> None:
        self._recorder, self._peak = Recorder(), 0

    def __enter__(self) -> Self:
        if self in _open:
            raise RuntimeError("Profile: this profile is already recording")
        _switch([*_open, self])
        return self

    def __exit__(self, *exception: object) -> None:
        _switch([each for each in _open if each is not self])

    def summary(self) -> dict[str, Any]:
        """Every figure, as data that JSON can hold."""
        with lock:
            return summarize(self._recorder, max(self._peak, Buffer.peak * (self in _open[-1:])))

    def table(self, rows: int | None = 40) -> str:
        """The tables by layer and by kernel, with repeated layers folded and cut to the largest
        `rows`, unless that is None."""
        if rows is not None and not (isinstance(rows, int) and rows > 0):
            raise ValueError(f"Profile.table: rows must be a positive number or None, got {rows!r}")
        return tables(self.summary(), rows)

    def __str__(self) -> str:
        return self.table()

    def save(self, folder: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Writes `trace.json` and `report.html` into `folder`, and returns their paths."""
        summary, paths = self.summary(), (Path(folder, "trace.json"), Path(folder, "report.html"))
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, text in zip(paths, (files.trace(summary), files.report(summary)), strict=True):
            with atomic_write(path) as file:
                file.write(text.encode())
        return paths


_program = Profile()


def _folder() -> Path:
    folder = Path(os.path.expanduser(getenv("PROFILE_DIR", "minigrad-profile"))).absolute()
    rank = getenv("OMPI_COMM_WORLD_RANK", "") or getenv("PMI_RANK", "")
    return folder / f"rank{rank}" if rank.isdigit() else folder


def _report(process: int, folder: Path) -> None:
    if process != os.getpid() or not (
        _program._recorder.steps or _program._recorder.outside.launches
    ):
        return  # a child that inherited the setting must not overwrite its parent's files
    print(f"\n{_program}", file=sys.stderr)
    try:
        trace, report = _program.save(folder)
    except OSError as error:
        print(f"\nPROFILE: cannot write into {folder}: {error}; set PROFILE_DIR", file=sys.stderr)
    else:
        print(f"\nReport: {report}\nTrace, for Perfetto: {trace}", file=sys.stderr)


def follow_setting() -> None:
    """Records while PROFILE is set, by the environment or by a `Context`, and reports at exit."""
    if PROFILE and _program not in _open:
        atexit.unregister(_report)
        atexit.register(_report, os.getpid(), _folder())
        _switch([_program, *_open])
    elif not PROFILE and _program in _open:
        _program.__exit__()
