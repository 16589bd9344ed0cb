"""Devices whose memory is the host's, and whose work is done when the call returns."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from minigrad.codegen.program import ALIGNMENT, Program, Target
from minigrad.helpers import round_up
from minigrad.runtime.allocator import LARGEST_SMALL, Allocator
from minigrad.runtime.backend import Backend, Graph, Launch


def array_address(array: np.ndarray) -> int:
    if not array.flags.c_contiguous:
        raise ValueError(f"copy: the array of shape {array.shape} is not contiguous")
    return array.ctypes.data


class HostBackend(Backend):
    """Everything but running programs."""

    eager_release_bytes = LARGEST_SMALL

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self._segments: dict[int, np.ndarray] = {}
        idle_limit = min(self.memory_info()[1] // 16, 2 << 30)
        self.allocator = Allocator(name, self._reserve, self._free, self.memory_info, idle_limit)

    def _reserve(self, nbytes: int) -> int:
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)  # NumPy asks for huge pages where it pays
        address = round_up(memory.ctypes.data, ALIGNMENT)
        self._segments[address] = memory
        return address

    def _free(self, address: int) -> None:
        del self._segments[address]

    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes."""
        page, total = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES")
        free = os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in os.sysconf_names else total
        return free * page, total * page

    def allocate(self, nbytes: int) -> int:
        return self.allocator.allocate(nbytes)

    def release(self, address: int, nbytes: int) -> None:
        self.allocator.release(address)
        if nbytes > LARGEST_SMALL:  # other programs need the host's memory too
            self.allocator.enforce_limit()

    def write(self, address: int, data: np.ndarray) -> None:
        ctypes.memmove(address, array_address(data), data.nbytes)

    def read(self, address: int, into: np.ndarray) -> None:
        ctypes.memmove(array_address(into), address, into.nbytes)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def measure(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def synchronize(self) -> None:
        pass


class NumpyBackend(HostBackend):
    """Memory for the NumPy interpreter, which the engine runs in place of programs."""

    def __init__(self, name: str) -> None:
        super().__init__(name, Target("numpy"))

    def prepare(self, programs: Sequence[Program]) -> None:
        if programs:
            raise self._refusal()

    def launch(self, program: Program, addresses: Sequence[int]) -> None:
        raise self._refusal()

    def graph(self, launches: Sequence[Launch]) -> Graph:
        raise self._refusal()

    def _refusal(self) -> TypeError:
        return TypeError(f"{self.name} interprets the IR and cannot run compiled programs")
