"""From programs to loaded kernels: through the disk cache, and compiling in parallel."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from minigrad.codegen.program import Program
from minigrad.helpers import usable_cores
from minigrad.runtime.cache import DiskCache

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Kernel = TypeVar("Kernel")

_BINARIES = DiskCache("kernels")
_QUIET_SECONDS = 2.0  # a compile shorter than this shows no progress


def is_exiting() -> bool:
    """Whether exit handlers are running, when no thread can be started."""
    return not threading.main_thread().is_alive()


class Compiler(Protocol):
    def key(self, program: Program) -> str:
        """Everything that the binary depends on. Finding it must not run the compiler."""

    def compile(self, program: Program) -> bytes:
        """Called on several threads at once."""


def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor  # cannot be imported at exit

    return ThreadPoolExecutor(usable_cores(), "minigrad-compile")


def binaries(compiler: Compiler, programs: dict[str, Program]) -> Iterator[tuple[str, bytes]]:
    """The binary for each key, from the cache or the compiler, in the order they become ready."""

    def build(key: str) -> tuple[str, bytes]:
        binary = compiler.compile(programs[key])
        _BINARIES.put(key, binary)
        return key, binary

    missing = []
    for key in programs:
        if (binary := _BINARIES.get(key)) is None:
            missing.append(key)
        else:
            yield key, binary
    if len(missing) <= 1 or is_exiting():
        yield from map(build, missing)
        return
    from concurrent.futures import as_completed

    missing.sort(key=len, reverse=True)  # long sources first, so that none is left to finish alone
    pool = _pool()
    try:
        done = as_completed([pool.submit(build, key) for key in missing])
        if sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            done = tqdm(
                done, "compiling", len(missing), leave=False, unit="kernel", delay=_QUIET_SECONDS
            )
        for future in done:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Loader(Generic[Kernel]):
    """A device's loaded kernels. Programs with equal keys share one.

    Beyond `capacity` it forgets them all. Those still in use are soon back, from the disk cache.
    """

    def __init__(
        self,
        compiler: Compiler,
        load: Callable[[Program, bytes], Kernel],
        capacity: float = math.inf,
    ) -> None:
        self._compiler, self._load, self.capacity = compiler, load, capacity
        self._by_key: dict[str, Kernel] = {}
        self._by_program: weakref.WeakKeyDictionary[Program, Kernel] = weakref.WeakKeyDictionary()
        self._started: dict[str, Future[list[tuple[str, bytes]]]] = {}

    @functools.cached_property
    def _background(self) -> ThreadPoolExecutor:
        return _pool()

    def start(self, program: Program) -> None:
        """Compiles it in the background. An error waits for whoever prepares it."""
        key = self._compiler.key(program)
        if key not in self._by_key and key not in self._started:
            work = binaries(self._compiler, {key: program})
            self._started[key] = self._background.submit(lambda: list(work))

    def prepare(self, programs: Sequence[Program]) -> None:
        keys = {each: self._compiler.key(each) for each in programs if each not in self._by_program}
        missing = {key: program for program, key in keys.items() if key not in self._by_key}
        started = {key: self._started.pop(key) for key in missing if key in self._started}
        rest = {key: program for key, program in missing.items() if key not in started}
        awaited = (found for future in started.values() for found in future.result())
        for key, binary in itertools.chain(binaries(self._compiler, rest), awaited):
            if len(self._by_key) >= self.capacity:
                self._by_key, self._by_program = {}, weakref.WeakKeyDictionary()
            self._by_key[key] = self._load(missing[key], binary)
        for program, key in keys.items():
            if (kernel := self._by_key.get(key)) is not None:
                self._by_program[program] = kernel

    def __getitem__(self, program: Program) -> Kernel:
        while (kernel := self._by_program.get(program)) is None:
            self.prepare([program])
        return kernel
