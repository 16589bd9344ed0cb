"""Runs steps one at a time, counts their work, and reports it under DEBUG."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.codegen.program import Program
from minigrad.engine.clock import spent_on
from minigrad.helpers import DEBUG, GlobalCounters
from minigrad.ir.interpreter import evaluate
from minigrad.ir.node import Node
from minigrad.ir.ops import External, Op
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device
from minigrad.schedule.kernel import Kernel

SCALAR_BYTES = 16  # Triton is told that every pointer is a multiple of this


@dataclass(frozen=True, eq=False)
class Step:
    """One launch, copy or call. `slots` has the buffers that it writes, then those it reads."""

    name: str
    device: str
    program: Program | None  # None for a copy, a call, or the NumPy interpreter
    kernels: tuple[Kernel, ...]  # several where like kernels share a launch; none if from the disk
    slots: tuple[int, ...]
    written: int  # how many of `slots`
    operations: int
    nbytes: int

    @property
    def external(self) -> External | None:
        """The call, unless it is a kernel like any other."""
        first = None if self.program else self.kernels[0].stages[0]
        return first.arg if first and first.op is Op.CALL else None

    def __repr__(self) -> str:
        return f"<Step {self.name} on {self.device}>"


def read_node(node: Node, address: int) -> np.ndarray:
    array = np.empty(node.shape, node.dtype.numpy)
    if array.size:
        Device[node.device].read(address, array)
    return array


def operands(kernel: Kernel, written: Sequence[int], read: Sequence[int]) -> dict[Node, np.ndarray]:
    """What the NumPy interpreter needs to work out what `kernel` should store."""
    known = {node: read_node(node, at) for node, at in zip(kernel.inputs, read, strict=True)}
    for node, address in zip(kernel.outputs, written, strict=True):
        if node.op is Op.SCATTER:  # it works in place, on memory that already holds its base
            known[node.sources[0]] = read_node(node, address)
    return known


def _run(step: Step, pointers: Sequence[int]) -> None:
    backend = Device[step.device]
    if step.program:
        backend.launch(step.program, pointers)
        return
    kernel, written, read = step.kernels[0], pointers[: step.written], pointers[step.written :]
    if external := step.external:
        external.queued()
        external.launch(backend, written[0], read)
        return
    if kernel.stages[0].op is Op.COPY:
        backend.write(written[0], read_node(kernel.inputs[0], read[0]))
        return
    values = evaluate(kernel.outputs, operands(kernel, written, read))
    for address, value in zip(written, values, strict=True):
        backend.write(address, np.ascontiguousarray(value))


# Each is called as `observer(step, pointers, run)` in place of `run()`, to time or check a step.
observers: list[Callable[[Step, Sequence[int], Callable[[], None]], None]] = []


def count(kernels: int, operations: int, nbytes: int) -> None:
    GlobalCounters.kernel_count += kernels
    GlobalCounters.global_ops += operations
    GlobalCounters.global_mem += nbytes


_shown: set[str] = set()


def _report(step: Step, pointers: Sequence[int], run: Callable[[], None]) -> None:
    if DEBUG.value >= 4 and step.program and step.program.source not in _shown:
        _shown.add(step.program.source)
        print(step.program.source)
    seconds = max(Device[step.device].measure(run), 1e-9)
    GlobalCounters.time_sum_s += seconds
    print(
        f"{step.device:5} {GlobalCounters.kernel_count + 1:5} {step.name:44} "
        f"{seconds * 1e6:10.1f} us {step.operations / seconds / 1e12:8.3f} TFLOP/s "
        f"{step.nbytes / seconds / 1e9:8.1f} GB/s"
    )


def run_steps(steps: Sequence[Step], addresses: Sequence[int] | Mapping[int, int]) -> None:
    watching: list[Any] = [_report] * (DEBUG.value >= 2) + observers
    with spent_on("running"):
        for step in steps:
            pointers = [addresses[slot] for slot in step.slots]
            run = functools.partial(_run, step, pointers)
            for observer in watching:
                run = functools.partial(observer, step, pointers, run)
            run()
            count(1, step.operations, step.nbytes)


def write_scalars(buffer: Buffer, values: Sequence[int]) -> None:
    block = struct.pack(f"q{SCALAR_BYTES - 8}x" * len(values), *values)
    buffer.backend.write(buffer.address, np.frombuffer(block, np.uint8))


def scalar_addresses(scalars: Sequence[tuple[str, int]]) -> tuple[list[Buffer], list[int]]:
    """A block of all the values on each device that needs one, and the address of each value."""
    devices = dict.fromkeys(device for device, _ in scalars)
    blocks = {name: Buffer(Device[name], SCALAR_BYTES * len(scalars)) for name in devices}
    for block in blocks.values():
        write_scalars(block, [value for _, value in scalars])
    places = [blocks[name].address + SCALAR_BYTES * i for i, (name, _) in enumerate(scalars)]
    return list(blocks.values()), places
