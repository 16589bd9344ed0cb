"""The scheduler's passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from minigrad.helpers import FUSE
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.ir.simplify import in_order
from minigrad.schedule.extents import limit_kernels
from minigrad.schedule.forms import to_forms
from minigrad.schedule.fuse import fuse
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.order import Task, order_kernels
from minigrad.schedule.outline import Outline, node_of
from minigrad.schedule.stages import choose_stages
from minigrad.schedule.storage import assign_storage
from minigrad.schedule.sums import join_dots
from minigrad.schedule.target import Target

_BATCHED = ("rows", "vector", "matmul")


@dataclass
class Scheduled:
    batches: list[list[Task]]
    slots: dict[Node, int]  # numbered as in `Outline`, and then the temporaries
    temporaries: dict[int, Node]


def schedule(outline: Outline, target_of: Callable[[str], Target]) -> Scheduled:
    nodes: list[Node] = []
    for entry in outline.entries:
        nodes.append(node_of(entry, nodes))
    buffers = sum(node.op is Op.BUFFER for node in nodes)
    supplied = buffers + sum(node.op is Op.VARIABLE for node in nodes)
    fresh = iter(range(supplied, supplied + len(outline.outputs)))
    # An empty output has a slot but nothing to compute.
    wanted = [
        (nodes[place], None if home is None else nodes[home], next(fresh) if home is None else None)
        for place, home in outline.outputs
    ]
    next_slot = next(fresh, supplied + len(outline.outputs))
    wanted = [each for each in wanted if each[0].size]

    homes = [home for _, home, _ in wanted if home is not None]
    roots = to_forms([node for node, _, _ in wanted] + homes, target_of)
    if FUSE:
        join_dots(roots, target_of)
    renamed = dict(zip(homes, roots[len(wanted) :], strict=True))
    storage = assign_storage(roots[: len(wanted)], [h and renamed[h] for _, h, _ in wanted])
    order = in_order(storage.outputs)
    stages = choose_stages(order, storage.outputs)
    kernels = fuse([node for node in order if node in stages], storage, target_of)
    limit_kernels(kernels, order, storage.outputs)

    def batch_key(kernel: Kernel) -> Hashable:
        batched = FUSE and kernel.skeleton in _BATCHED and target_of(kernel.device).kind == "cuda"
        # A matrix is unpacked just before its product, so that only one is in memory at a time.
        batched = batched and not kernel.stages_of(Op.UNPACKED)
        return (kernel.device, kernel.structure()) if batched else None

    batches = order_kernels(kernels, storage, batch_key)

    slots = {node: node.arg for node in [*order, *renamed.values()] if node.op is Op.BUFFER}
    slots.update({node: buffers + node.arg[0] for node in order if node.op is Op.VARIABLE})
    for node, (_, _, slot) in zip(storage.outputs, wanted, strict=True):
        if slot is not None:
            while node in storage.victims:
                node = storage.victims[node]
            slots[node] = slot
    temporaries = {}
    for node in (node for batch in batches for task in batch for node in task.kernel.outputs):
        if node in storage.victims:
            slots[node] = slots[storage.victims[node]]
        elif node not in slots:
            slots[node], temporaries[next_slot] = next_slot, node
            next_slot += 1
    return Scheduled(batches, slots, temporaries)
