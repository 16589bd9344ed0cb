"""What the compiler knows of a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")
# Is given a decision's name, its valid options and the preferred one, and returns one of them.
Chooser = Callable[[str, Sequence[Any], Any], Any]


@dataclass(frozen=True)
class Target:
    """The facts about a device that shape its kernels."""

    kind: Literal["cpu", "cuda", "numpy"]
    processors: int = 1  # threads of a CPU, multiprocessors of a GPU
    capability: int = 0  # 90 for sm_90
    shared_bytes: int = 0  # the most shared memory that a GPU block may have
    vector_bytes: int = 16  # the width of a CPU's vector registers
    chooser: Chooser | None = None  # tests and tuning overrule the compiler's preferences with it
    bfloat16_pairs: bool = False  # whether a CPU is faster at products of two bfloat16s to a lane

    def choose(self, decision: str, options: Sequence[T], preferred: T) -> T:
        """Every choice between ways to compute the same thing is made through here."""
        assert preferred in options, f"{decision}: {preferred} is not one of {options}"
        return self.chooser(decision, options, preferred) if self.chooser else preferred
