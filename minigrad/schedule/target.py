"""What the compiler knows of a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    """The facts about a device that shape its kernels."""

    kind: Literal["cpu", "cuda", "numpy"]
    processors: int = 1  # threads of a CPU, multiprocessors of a GPU
    capability: int = 0  # 90 for sm_90
    shared_bytes: int = 0  # the most shared memory that a GPU block may have
    vector_bytes: int = 16  # the width of a CPU's vector registers
