from __future__ import annotations

from dataclasses import dataclass

from minigrad.ir.node import Node


@dataclass(eq=False)
class Kernel:
    inputs: list[Node]
    outputs: list[Node]
