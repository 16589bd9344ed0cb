"""An NVIDIA GPU: one stream, with CUDA graphs for replays."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
import queue
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from minigrad.codegen.program import Program, Target
from minigrad.helpers import SettingError, getenv, next_power_of_two
from minigrad.runtime.allocator import Allocator
from minigrad.runtime.backend import Backend, Call, Graph, Launch, LaunchList, check_arguments
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cuda.compiler import Cubin, CUDACompiler, nvrtc_version, triton_release
from minigrad.runtime.cuda.driver import Driver, Handle, KernelCall, library
from minigrad.runtime.cuda.pycuda_driver import PyCUDADriver
from minigrad.runtime.cuda.seats import find_clusters, seating
from minigrad.runtime.cuda.tensor_maps import (
    MAP_PADDING,
    MAP_WORDS,
    address_of,
    aligned_words,
    encoded,
)
from minigrad.runtime.cuda.versions import check_compilers
from minigrad.runtime.errors import CompileError, DeviceError
from minigrad.runtime.host import array_address
from minigrad.runtime.leases import finalizer
from minigrad.runtime.loader import Loader, is_exiting

MOST_POINTERS = 510  # with Triton's two, the 4 KiB of parameters that every driver allows
_MOST_MAPS = 24
_MAP_ROOM = _MOST_MAPS * MAP_WORDS
# Up to this size the driver puts a copy's bytes into the stream itself, and returns at once.
_INLINE_COPY_BYTES = 64 << 10
_STAGING_BYTES, _STAGING_SLOTS, _STAGING_THREADS = 4 << 20, 8, 4

# Keeps the GPU busy, for 0.1 to 0.2 ms, while the host queues the work that is to be timed.
_DELAY = Program(
    "delay",
    "cuda",
    'extern "C" __global__ void delay() {'
    " for (long long start = clock64(); clock64() - start < 250000;) {} }",
    parameters=(),
    grid=(1, 1, 1),
)


def open_driver(ordinal: int) -> Driver:
    name = getenv("CUDA_DRIVER", "").lower() or "bindings"
    if name not in ("bindings", "pycuda"):
        raise SettingError(f"CUDA_DRIVER={name!r}: expected bindings or pycuda")
    library()
    return Driver(ordinal) if name == "bindings" else cast(Driver, PyCUDADriver(ordinal))


class _Kernel(NamedTuple):
    function: Handle
    threads: int
    shared_bytes: int
    scratch_bytes: int  # global memory for each block


class _Arguments:
    """Slots for a kernel's arguments, and the table of their addresses that the driver reads.

    The slots are adjacent, so a kernel that takes one struct of pointers finds it at the first.
    Tensor maps come just before them.
    """

    def __init__(self, count: int) -> None:
        self.words = aligned_words(_MAP_ROOM + count + 2)
        self.slots = self.words[_MAP_ROOM:]
        self.first = address_of(self.slots)
        self.table = array("Q", range(self.first - 8, self.first + 8 * len(self.slots), 8))

    def fill(self, addresses: Sequence[int], scratch: int, maps: Sequence[memoryview] = ()) -> int:
        # Triton's kernels end with a pointer to scratch and an unused one for its profiler.
        self.slots[: len(addresses) + 2] = array("Q", (*addresses, scratch, 0))
        for place, words in enumerate(maps, _MOST_MAPS - len(maps)):
            self.words[place * MAP_WORDS : (place + 1) * MAP_WORDS] = words
        self.table[0] = self.first - 8 * MAP_WORDS * len(maps)
        return self.table.buffer_info()[0] + 8 * (not maps)


class _SharedArguments(_Arguments, threading.local):
    """Each thread has its own."""


class CUDABackend(Backend):
    def __init__(self, name: str) -> None:
        self.name = name
        self.driver = driver = open_driver(int(name.partition(":")[2] or 0))
        self.records_calls = driver.has_graphs
        capability = 10 * driver.attribute("COMPUTE_CAPABILITY_MAJOR")
        capability += driver.attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < 80:
            raise DeviceError(f"{name} is sm_{capability}, and minigrad needs sm_80 or later")
        try:
            check_compilers(driver.release, nvrtc_version(), triton_release(), capability)
        except CompileError as error:
            raise DeviceError(str(error)) from None
        processors = driver.attribute("MULTIPROCESSOR_COUNT")
        shared_bytes = driver.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.target = Target("cuda", processors, capability, shared_bytes)
        idle_limit = self.memory_info()[1] // 4
        self.allocator = Allocator(name, driver.allocate, self._free, self.memory_info, idle_limit)
        self._compiler = CUDACompiler(capability)
        self._kernels = Loader(self._compiler, self._load)
        self._arguments, self._scratch = _SharedArguments(MOST_POINTERS), Buffer(self, 0)
        self._seatings: dict[int, Buffer] = {}  # by the number of blocks
        # By size, idle pinned memory for `read_ahead`, each piece with an event.
        self._landings: dict[int, list[tuple[int, Handle]]] = defaultdict(list)

    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes. What the allocator has cached does not count as free."""
        return self.driver.memory_info()

    def allocate(self, nbytes: int) -> int:
        return self.allocator.allocate(nbytes)

    def release(self, address: int, nbytes: int) -> None:
        self.allocator.release(address)

    def _free(self, address: int) -> None:
        self.synchronize()  # queued work may still use it
        self.driver.free(address)

    def write(self, address: int, data: np.ndarray) -> None:
        host, nbytes = array_address(data), data.nbytes
        if nbytes <= _INLINE_COPY_BYTES:
            if nbytes:
                self.driver.copy_in(address, host, nbytes)
            return
        slots = self._staging

        def stage(start: int) -> None:
            size = min(_STAGING_BYTES, nbytes - start)
            pinned, emptied = slots.get()
            try:
                self.driver.wait(emptied)
                ctypes.memmove(pinned, host + start, size)
                self.driver.copy_in(address + start, pinned, size)
                self.driver.record(emptied)
            finally:
                slots.put((pinned, emptied))

        starts = range(0, nbytes, _STAGING_BYTES)
        if len(starts) <= 2 or is_exiting():
            list(map(stage, starts))
        else:  # one thread cannot fill pinned memory as fast as the bus empties it
            from concurrent.futures import ThreadPoolExecutor  # cannot be imported at exit

            with ThreadPoolExecutor(_STAGING_THREADS, "minigrad-copy") as pool:
                list(pool.map(stage, starts))

    @functools.cached_property
    def _staging(self) -> queue.SimpleQueue[tuple[int, Handle]]:
        """Pieces of pinned memory, each with the event that follows the last copy out of it."""
        slots: queue.SimpleQueue[tuple[int, Handle]] = queue.SimpleQueue()
        pinned = self.driver.allocate_pinned(_STAGING_SLOTS * _STAGING_BYTES)
        for slot in range(_STAGING_SLOTS):
            slots.put((pinned + slot * _STAGING_BYTES, self.driver.create_event(timed=False)))
        return slots

    def read(self, address: int, into: np.ndarray) -> None:
        if into.nbytes:
            self.driver.copy_out(array_address(into), address, into.nbytes)
        self.synchronize()

    def read_ahead(self, address: int, into: np.ndarray, queue_more: Callable[[], object]) -> None:
        size = next_power_of_two(into.nbytes)
        try:
            pinned, filled = self._landings[size].pop()
        except IndexError:  # a copy to any other memory would block until it is done
            pinned, filled = self.driver.allocate_pinned(size), self.driver.create_event(False)
        try:
            self.driver.copy_out(pinned, address, into.nbytes)
            self.driver.record(filled)
            queue_more()
            self.driver.wait(filled)
            ctypes.memmove(array_address(into), pinned, into.nbytes)
        finally:
            self._landings[size].append((pinned, filled))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.driver.copy(destination, source, nbytes)

    def prepare(self, programs: Sequence[Program]) -> None:
        self._kernels.prepare(programs)

    def start_compiling(self, program: Program) -> None:
        self._kernels.start(program)

    def _load(self, program: Program, binary: bytes) -> _Kernel:
        cubin = Cubin.from_bytes(binary)
        if cubin.shared_bytes > self.target.shared_bytes and program.stages > 1:
            # Triton decides which loads to pipeline, so only its result tells how many stages fit.
            shallower = dataclasses.replace(program, stages=program.stages - 1)
            return self._load(shallower, self._compiler.compile(shallower))
        check_resources(program, cubin, self.target)
        shared_bytes = cubin.dynamic_shared_bytes
        if program.resident and self.target.capability >= 90:  # take so much that no more fit
            share = self.target.shared_bytes // (program.resident + 1)
            shared_bytes += max(share - cubin.shared_bytes, 0)
        try:
            function = self.driver.load_function(cubin.image, program.name, shared_bytes)
        except DeviceError as error:
            raise DeviceError(f"cannot load {program.name}: {error}") from None
        return _Kernel(function, cubin.threads, shared_bytes, cubin.global_scratch_bytes)

    def scratch_bytes(self, program: Program) -> int:
        return self._kernels[program].scratch_bytes * math.prod(program.grid)

    def bind(self, program: Program, addresses: Sequence[int], scratch: int) -> KernelCall:
        """The call, whose arguments are valid until this thread's next `bind`."""
        check_arguments(program, addresses)
        function, threads, shared_bytes, _ = self._kernels[program]
        if program.seated:
            if (blocks := program.grid[0]) not in self._seatings:
                self._seatings.setdefault(blocks, seating(self, blocks, find_clusters(self)))
            addresses = (*addresses, self._seatings[blocks].address)
        maps = [
            encoded(self.driver, each, program.parameters[each[0]].itemsize, addresses[each[0]])
            for each in program.maps
        ]
        parameters = self._arguments.fill(addresses, scratch, maps)
        count = len(addresses) + 2 * (program.language == "triton") + MAP_WORDS * len(maps)
        padding = MAP_PADDING * bool(maps)
        return KernelCall(function, program.grid, threads, shared_bytes, parameters, count, padding)

    def launch(self, program: Program, addresses: Sequence[int]) -> None:
        if 0 in program.grid:
            return
        # Single launches never overlap, so they all share one scratch.
        if (nbytes := self.scratch_bytes(program)) > self._scratch.nbytes:
            self._scratch = Buffer(self, nbytes)
        scratch = self._scratch
        try:
            self.driver.launch(self.bind(program, addresses, scratch.address if nbytes else 0))
        except DeviceError as error:
            raise DeviceError(f"cannot launch {_describe(program)}: {error}") from None

    def graph(self, launches: Sequence[Any]) -> Graph:
        self.prepare([launch.program for launch in launches if isinstance(launch, Launch)])
        return (CUDAGraph if self.driver.has_graphs else LaunchList)(self, launches)

    def measure(self, work: Callable[[], None]) -> float:
        start, end = (self.driver.create_event(timed=True) for _ in range(2))
        try:
            self.launch(_DELAY, ())
            self.driver.record(start)
            work()
            self.driver.record(end)
            self.driver.wait(end)
            return self.driver.seconds_between(start, end)
        finally:
            with contextlib.suppress(DeviceError):  # a fault in `work` is the error to report
                self.driver.destroy_event(start)
                self.driver.destroy_event(end)

    def synchronize(self) -> None:
        self.driver.synchronize()


def check_resources(program: Program, cubin: Cubin, target: Target) -> None:
    for what, wanted, most in (
        ("bytes of shared memory", cubin.shared_bytes, target.shared_bytes),
        ("pointers", len(program.parameters), MOST_POINTERS - MAP_WORDS * len(program.maps)),
        ("tensor maps", len(program.maps), _MOST_MAPS),
    ):
        if wanted > most:
            raise CompileError(f"{program.name} takes {wanted} {what}; the GPU allows {most}")


def _describe(program: Program) -> str:
    return f"{program.name} as {program.grid} blocks of {program.threads} threads"


class CUDAGraph(Graph):
    """A chain, which allows early launches. A graph that branched was measured to be no faster."""

    def __init__(self, backend: CUDABackend, launches: Sequence[Launch | Call]) -> None:
        self._backend, self._driver = backend, backend.driver
        self._programs = {i: x.program for i, x in enumerate(launches) if isinstance(x, Launch)}
        self._nodes: dict[int, Handle] = {}  # by position; a launch with an empty grid has none
        # A launch may overlap the one before, so each has a scratch of its own.
        self._scratch: dict[int, tuple[int, int]] = {}
        self._graph = self._executable = None
        self._graph = self._driver.create_graph()
        for position, launch in enumerate(launches):
            previous = next(reversed(self._nodes), None)
            after = [] if previous is None else [self._nodes[previous]]
            if isinstance(launch, Call):
                self._nodes[position] = self._driver.add_call(self._graph, launch.queue, after)
            elif 0 not in launch.program.grid:
                self._add(position, launch, after, after_kernel=previous in self._programs)
        if self._nodes:
            self._executable = self._driver.instantiate(self._graph)

    def _add(self, position: int, launch: Launch, after: list[Handle], after_kernel: bool) -> None:
        """Only a kernel can let its successor start early."""
        program, backend = launch.program, self._backend
        if nbytes := backend.scratch_bytes(program):
            self._scratch[position] = backend.allocate(nbytes), nbytes
        early = after_kernel and program.dependent_launch and backend.target.capability >= 90
        early = early and self._driver.release >= (12, 3)  # which brought such edges to graphs
        call = self._bind(position, launch.addresses)
        try:
            node = self._driver.add_node(self._graph, call, [] if early else after)
            if early:
                self._driver.add_programmatic_edge(self._graph, after[0], node)
        except DeviceError as error:
            raise DeviceError(f"cannot record {_describe(program)}: {error}") from None
        self._nodes[position] = node

    def _bind(self, position: int, addresses: Sequence[int]) -> KernelCall:
        scratch, _ = self._scratch.get(position, (0, 0))
        return self._backend.bind(self._programs[position], addresses, scratch)

    def rebind(self, position: int, addresses: Sequence[int]) -> None:
        call = self._bind(position, addresses)
        if position in self._nodes:
            self._driver.update_node(self._executable, self._nodes[position], call)

    def replay(self) -> None:
        if self._nodes:
            self._driver.launch_graph(self._executable)

    @finalizer
    def __del__(self) -> None:
        for address, nbytes in self._scratch.values():
            self._backend.release(address, nbytes)
        try:
            if self._graph is not None:
                self._driver.destroy_graph(self._graph, self._executable)
        except Exception:  # after a fault or at exit the driver refuses, and nothing is lost
            pass
