"""What the engine asks of a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minigrad.codegen.program import Program, Target


def check_arguments(program: Program, addresses: Sequence[int]) -> None:
    if len(addresses) != len(program.parameters):
        raise ValueError(
            f"launch: {program.name} takes {len(program.parameters)} pointers, got {len(addresses)}"
        )


class Launch(NamedTuple):
    program: Program
    addresses: Sequence[int]


class Call(NamedTuple):
    """Work that a function queues on the device, at fixed addresses, for a graph to record."""

    queue: Callable[[], None]


class Graph(ABC):
    """Launches recorded once and replayed in order with one call."""

    @abstractmethod
    def rebind(self, position: int, addresses: Sequence[int]) -> None:
        """Gives one launch new pointers. Replays already queued keep the old ones."""

    @abstractmethod
    def replay(self) -> None: ...


class Backend(ABC):
    """One device. Its work runs in the order given, and perhaps after the call returns."""

    named: ClassVar[Callable[[str], Backend]]  # opens a device; devices.py provides it
    name: str
    target: Target
    records_calls = False  # whether `graph` takes a `Call`
    eager_release_bytes = math.inf  # larger buffers go back when they die, the others a bit later

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """An address that is a multiple of `ALIGNMENT`. Raises MemoryError with the sizes."""

    @abstractmethod
    def release(self, address: int, nbytes: int) -> None:
        """Takes memory back for later work. Finalizers call this, on any thread at any moment."""

    @abstractmethod
    def write(self, address: int, data: np.ndarray) -> None:
        """Copies contiguous bytes in. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def read(self, address: int, into: np.ndarray) -> None:
        """Waits for earlier work, then fills a contiguous array."""

    def read_ahead(self, address: int, into: np.ndarray, queue_more: Callable[[], object]) -> None:
        """`read`. A device that would sit idle during it is first given the work of `queue_more`,
        which the read neither sees nor waits for. Any other device does not call that.
        """
        self.read(address, into)

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copies within this device."""

    @abstractmethod
    def prepare(self, programs: Sequence[Program]) -> None:
        """Compiles, in parallel, and loads those of `programs` that are not yet loaded."""

    def start_compiling(self, program: Program) -> None:  # noqa: B027
        """May do so in the background, for a later `prepare`."""

    @abstractmethod
    def launch(self, program: Program, addresses: Sequence[int]) -> None: ...

    @abstractmethod
    def graph(self, launches: Sequence[Any]) -> Graph:
        """Each is a `Launch`, or with `records_calls` a `Call`."""

    @abstractmethod
    def measure(self, work: Callable[[], None]) -> float:
        """The seconds that the device spends on what `work` gives it."""

    @abstractmethod
    def synchronize(self) -> None: ...


class LaunchList(Graph):
    """For a device without graphs: a replay launches each in turn."""

    def __init__(self, backend: Backend, launches: Sequence[Launch]) -> None:
        self._backend, self._launches = backend, list(launches)

    def rebind(self, position: int, addresses: Sequence[int]) -> None:
        check_arguments(self._launches[position].program, addresses)
        self._launches[position] = self._launches[position]._replace(addresses=addresses)

    def replay(self) -> None:
        for program, addresses in self._launches:
            self._backend.launch(program, addresses)
