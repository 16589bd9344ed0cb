"""Provisional: every graph is one step of the NumPy interpreter."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from minigrad.engine.execute import Step
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.outline import Outline


def plan_for(structure: Outline) -> Any:
    nodes: list[Node] = []
    for op, dtype, shape, sources, arg, device, _ in structure.entries:
        if op is Op.CONSTANT and dtype.is_float:
            arg = float.fromhex(arg)
        nodes.append(Node(op, dtype, shape, tuple(nodes[s] for s in sources), arg, device))
    inputs = [n for n in nodes if n.op is Op.BUFFER] + [n for n in nodes if n.op is Op.VARIABLE]
    fresh = iter(range(len(inputs), 1 << 30))
    written = [next(fresh) if home is None else nodes[home].arg for _, home in structure.outputs]
    outputs = [nodes[place].mark(Op.IDENTITY) for place, _ in structure.outputs]
    slots = (*written, *range(len(inputs)))
    kernels = (Kernel(inputs, outputs),)
    steps = [Step("all", outputs[0].device, None, kernels, slots, len(written), 1, 1)] if outputs else []
    return SimpleNamespace(steps=steps, arenas={}, places=[], overwrites=True, prepare=lambda: None)
