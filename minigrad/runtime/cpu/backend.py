"""The CPU: kernels in C, run by the native thread pool in pool.c."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import weakref
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

from minigrad.codegen.program import Program, Target
from minigrad.helpers import THREADS, SettingError
from minigrad.runtime.allocator import format_bytes
from minigrad.runtime.backend import Graph, Launch, check_arguments
from minigrad.runtime.cpu.compiler import CCompiler, has_bfloat16_pairs, load_library, vector_bytes
from minigrad.runtime.errors import CompileError
from minigrad.runtime.host import HostBackend
from minigrad.runtime.loader import Loader

_MOST_THREADS = 1024
_MOST_LOADED = 8192  # each takes two memory mappings or more, of the 65,530 that a process may have


def _threads() -> int:
    if not (isinstance(THREADS.value, int) and 1 <= THREADS.value <= _MOST_THREADS):
        raise SettingError(f"THREADS={THREADS.value!r}: expected 1 to {_MOST_THREADS}")
    return THREADS.value


class _Function:
    """A kernel's code, which is unloaded along with this object."""

    def __init__(self, program: Program, binary: bytes) -> None:
        library = load_library(program.name, binary)
        # At exit it stays: exit handlers and daemon threads may still run it.
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        try:
            self.address = ctypes.cast(library[program.name], ctypes.c_void_p).value or 0
        except AttributeError:
            raise CompileError(f"the source of {program.name} defines no such function") from None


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
    library = Loader(_PoolCompiler(), lambda _, binary: load_library(pool.name, binary))[pool]
    return signature((pool.name, library))


def _run(words: array[int], count: int) -> None:
    if wanted := _native_runner()(words.buffer_info()[0], count, _threads()):
        raise MemoryError(
            f"CPU is out of memory: cannot allocate {format_bytes(wanted)} of scratch"
        )


_functions = Loader(CCompiler(), _Function, _MOST_LOADED)  # shared by CPU, CPU:1 and so on


def _pack(program: Program, function: _Function, addresses: Sequence[int]) -> array[int]:
    """One `Launch` of pool.c. The caller keeps `function` alive for as long as that may run."""
    check_arguments(program, addresses)
    header = function.address, program.grid[0], program.scratch_bytes, len(addresses)
    return array("Q", (*header, *addresses))


class CPUGraph(Graph):
    def __init__(self, launches: Sequence[Launch]) -> None:
        self._words = array("Q")
        self._places: list[tuple[Program, _Function, int]] = []
        for launch in launches:
            function = _functions[launch.program]
            self._places.append((launch.program, function, len(self._words)))
            self._words += _pack(launch.program, function, launch.addresses)

    def rebind(self, position: int, addresses: Sequence[int]) -> None:
        program, function, start = self._places[position]
        words = _pack(program, function, addresses)
        self._words[start : start + len(words)] = words

    def replay(self) -> None:
        _run(self._words, len(self._places))


class CPUBackend(HostBackend):
    def __init__(self, name: str) -> None:
        width, pairs = vector_bytes(), has_bfloat16_pairs()
        super().__init__(name, Target("cpu", _threads(), vector_bytes=width, bfloat16_pairs=pairs))

    def prepare(self, programs: Sequence[Program]) -> None:
        _functions.prepare(programs)

    def launch(self, program: Program, addresses: Sequence[int]) -> None:
        function = _functions[program]
        _run(_pack(program, function, addresses), 1)

    def graph(self, launches: Sequence[Launch]) -> Graph:
        self.prepare([launch.program for launch in launches])
        return CPUGraph(launches)
