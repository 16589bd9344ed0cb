"""What codegen hands to a runtime."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from minigrad.dtype import DType
from minigrad.schedule.target import Target

__all__ = ["ALIGNMENT", "Program", "Target"]

# Every buffer starts at a multiple of this, so kernels may use wide loads and descriptors.
# Memory borrowed from another library is aligned only to 16 on a GPU, and to an element on a CPU.
ALIGNMENT = 256


class TensorMap(NamedTuple):
    """A parameter as Hopper's copy engine sees it: layers of lines, fetched in swizzled boxes."""

    parameter: int
    sizes: tuple[int, ...]  # the elements in a line, the lines in a layer, and the layers
    strides: tuple[int, ...]  # the bytes from line to line, and from layer to layer
    box: tuple[int, ...]  # elements and lines


@dataclass(frozen=True, eq=False)
class Program:
    """One kernel. Sizes are part of its source, so a launch is given only pointers.

    c       `void name(void **arguments, long begin, long end, char *scratch)` does the work items
            [begin, end) out of `grid[0]`, on any thread, with `scratch_bytes` of its own.
    cuda    `extern "C" __global__ void name(...)` takes the pointers in order, singly or as one
            struct of arrays, and runs as `grid` blocks of `threads` threads. If it has `maps`, a
            struct of them comes first.
    triton  the source is a module whose `@triton.jit` function `name` takes the pointers. It runs
            as `grid` programs of `threads // 32` warps, pipelined `stages` deep.
    """

    name: str
    language: Literal["c", "cuda", "triton"]
    source: str
    parameters: tuple[DType, ...]  # the element type behind each pointer
    grid: tuple[int, int, int]
    threads: int = 1
    stages: int = 1
    scratch_bytes: int = 0  # c: memory for each thread; cuda: dynamic shared memory for each block
    # The kernel waits for its predecessor itself (griddepcontrol.wait), so it may start early.
    dependent_launch: bool = False
    # The parameters that it reads even before that wait. No earlier kernel may be writing them.
    early_reads: tuple[int, ...] = ()
    # If not 0, the most blocks for each multiprocessor. Blocks that start early go wherever there
    # is room, so without a limit they crowd onto the multiprocessors that finish first.
    resident: int = 0
    # Whether it takes one more pointer, to what runtime/cuda/seats.py makes for so many blocks.
    seated: bool = False
    maps: tuple[TensorMap, ...] = ()
