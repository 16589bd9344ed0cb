"""The CPU: kernels in C, run by the native thread pool in pool.c."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

from minigrad.codegen.program import Program, Target
from minigrad.helpers import THREADS, SettingError
from minigrad.runtime.allocator import format_bytes
from minigrad.runtime.backend import Graph, Launch, check_arguments
from minigrad.runtime.cpu.compiler import CCompiler, load_library, vector_bytes
from minigrad.runtime.errors import CompileError
from minigrad.runtime.host import HostBackend
from minigrad.runtime.loader import Loader

_MOST_THREADS = 1024


def _threads() -> int:
    if not (isinstance(THREADS.value, int) and 1 <= THREADS.value <= _MOST_THREADS):
        raise SettingError(f"THREADS={THREADS.value!r}: expected 1 to {_MOST_THREADS}")
    return THREADS.value


def _load_function(program: Program, binary: bytes) -> int:
    try:
        function = load_library(program.name, binary)[program.name]
    except AttributeError:
        raise CompileError(f"the source of {program.name} defines no such function") from None
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _PoolCompiler(CCompiler):
    @functools.cached_property
    def command(self) -> list[str]:
        # Unlike a kernel, the pool needs the C library's start-up code, for its fork handler.
        return [flag for flag in CCompiler().command if flag != "-nostartfiles"] + ["-pthread"]


@functools.cache
def _native_runner() -> Callable[[int, int, int], int]:
    source = Path(__file__).with_name("pool.c").read_text()
    pool = Program("run_launches", "c", source, (), (1, 1, 1))
    signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_long, ctypes.c_long)
    return signature(Loader(_PoolCompiler(), _load_function)[pool])


def _run(words: array[int], count: int) -> None:
    if wanted := _native_runner()(words.buffer_info()[0], count, _threads()):
        raise MemoryError(
            f"CPU is out of memory: cannot allocate {format_bytes(wanted)} of scratch"
        )


_functions = Loader(CCompiler(), _load_function)  # CPU, CPU:1 and so on share their code


def _pack(program: Program, addresses: Sequence[int]) -> array[int]:
    """One `Launch` of pool.c."""
    check_arguments(program, addresses)
    header = _functions[program], program.grid[0], program.scratch_bytes, len(addresses)
    return array("Q", (*header, *addresses))


class CPUGraph(Graph):
    def __init__(self, launches: Sequence[Launch]) -> None:
        self._words = array("Q")
        self._places: list[tuple[Program, int]] = []
        for launch in launches:
            self._places.append((launch.program, len(self._words)))
            self._words += _pack(launch.program, launch.addresses)

    def rebind(self, position: int, addresses: Sequence[int]) -> None:
        program, start = self._places[position]
        words = _pack(program, addresses)
        self._words[start : start + len(words)] = words

    def replay(self) -> None:
        _run(self._words, len(self._places))


class CPUBackend(HostBackend):
    def __init__(self, name: str) -> None:
        super().__init__(name, Target("cpu", _threads(), vector_bytes=vector_bytes()))

    def prepare(self, programs: Sequence[Program]) -> None:
        _functions.prepare(programs)

    def launch(self, program: Program, addresses: Sequence[int]) -> None:
        _run(_pack(program, addresses), 1)

    def graph(self, launches: Sequence[Launch]) -> Graph:
        self.prepare([launch.program for launch in launches])
        return CPUGraph(launches)
