"""This process's part in an MPI job: joining it, waiting politely, and never leaving it hanging."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from minigrad.engine.realize import realize

_ADVICE = 'run `pip install ".[distributed]" mpich` in minigrad\'s folder'
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_EAGER_SECONDS, _LONGEST_NAP = 1e-3, 2e-3
_WATCH_SECONDS = 0.2
_DESCRIPTION_BYTES = 128


class DistributedError(RuntimeError):
    """The job cannot start, or its ranks disagree."""


def launched() -> bool:
    """Whether mpiexec or srun started this process as one of several. It needs no MPI to tell."""
    return any(os.environ.get(name, "1") != "1" for name in _LAUNCHER_SIZES)


def _wait(done: Callable[[], bool], patient: bool) -> None:
    """MPI's own waits spin, which starves a rank that shares the core. Data moves only while it
    is polled, so only a wait for ranks to arrive is `patient`, and sleeps."""
    start = time.perf_counter()
    while not done():
        waited = time.perf_counter() - start
        if patient and waited > _EAGER_SECONDS:
            time.sleep(min(waited / 16, _LONGEST_NAP))
        else:
            os.sched_yield()


def _say_last(message: str) -> None:
    sys.stderr.write(f"minigrad: {message}\n")  # in one piece, among other ranks' lines
    sys.stderr.flush()
    sys.stdout.flush()
    time.sleep(_WATCH_SECONDS)  # the launcher drops what it has not yet passed on


class Job:
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            reason = str(error).splitlines()[0]
            raise DistributedError(f"MPI is not available ({reason}); {_ADVICE}") from None
        self.mpi, self.world = MPI, MPI.COMM_WORLD.Dup()  # apart from the program's own messages
        self.rank, self.size = self.world.rank, self.world.size
        if self.size == 1 and launched():
            raise DistributedError(
                "the launcher started several ranks, but mpi4py sees one: the launcher belongs to "
                "another MPI than the one that mpi4py loaded"
            )
        self.machine = self.world.Split_type(MPI.COMM_TYPE_SHARED)
        self.started = 0  # collectives
        self._farewells = self.world.Dup()
        self._departed: dict[int, int] = {}  # the collectives that each rank ran before it ended
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="minigrad-ranks", daemon=True)
        if self.size > 1:
            sys.excepthook = functools.partial(self._on_error, sys.excepthook)
            atexit.register(self._leave)
            if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                self._watcher.start()

    def meet(self, description: str) -> None:
        """Waits until every rank is here, and checks that they came for the same thing."""
        mine = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        every = np.empty(self.size, f"S{_DESCRIPTION_BYTES}")
        _wait(self.world.Iallgather(mine, every.view(np.uint8)).Test, patient=True)
        for rank in np.flatnonzero(every != mine):
            raise DistributedError(
                f"the ranks disagree: rank {self.rank} is at {description}, and rank {rank} at "
                f"{every[rank].decode().strip()}"
            )

    def share(self, value: Any) -> Any:
        """The first rank's Python value; the others get copies. It waits for no device."""
        self.started += 1
        self.meet("sharing a value")
        copy = self.world.bcast(value)
        return copy if self.rank else value

    def finish(self, request: Any) -> None:
        _wait(request.Test, patient=False)

    def _abort(self, message: str) -> NoReturn:
        try:
            _say_last(message)
        finally:
            self.world.Abort(1)
            os._exit(1)

    def _on_error(self, report: Callable[..., Any], *error: Any) -> None:
        report(*error)
        summary = traceback.format_exception_only(error[1])[-1].strip()
        self._abort(f"rank {self.rank} ends the job: {summary}")

    def _all_departed(self) -> bool:
        """Ends the job if this rank needs one that has gone."""
        while message := self._farewells.improbe():
            rank, count = message.recv()
            self._departed[rank] = count
        for rank, count in self._departed.items():
            if count < self.started:
                self._abort(f"rank {rank} has ended, and rank {self.rank} is waiting for it")
        return len(self._departed) == self.size

    def _watch(self) -> None:
        while not self._leaving.wait(_WATCH_SECONDS) and not self.mpi.Is_finalized():
            self._all_departed()

    def _leave(self) -> None:
        if self.mpi.Is_finalized():
            return
        try:
            realize([])  # others may be waiting in a collective whose result this rank never used
        except BaseException as error:
            self._on_error(traceback.print_exception, type(error), error, error.__traceback__)
        self._leaving.set()
        if self._watcher.is_alive():
            self._watcher.join()
        sent = [self._farewells.isend((self.rank, self.started), to) for to in range(self.size)]
        _wait(self._all_departed, patient=True)
        self.mpi.Request.waitall(sent)


@functools.cache
def job() -> Job:
    return Job()


@atexit.register
def _end_if_never_joined() -> None:
    """MPICH lets the others wait for ever for a rank that has not joined, unless it is killed."""
    if launched() and hasattr(sys, "last_value") and not job.cache_info().currsize:
        try:
            _say_last("a rank raised before distributed.init(), and ends the job")
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
