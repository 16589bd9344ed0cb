"""Says why each result went to memory. It runs only while nodes are being labelled."""

from __future__ import annotations

from collections.abc import Callable

from minigrad.helpers import FUSE
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.groups import Access, Group, Grouping

Obstacle = Callable[[Group, Group], str | None]  # gets the larger group first

_BY_RESULT = {
    Op.CONTIGUOUS: "contiguous(), or a copy that an operation needs",
    Op.CHUNK: "a reduction's result, down columns",
    Op.SCATTER: "a scatter's result",
    Op.UNPACKED: "quantized weights, unpacked for a dot",
}
_BY_READER = {
    Op.MATMUL: "an operand of a dot",
    Op.ATTENTION: "an operand of attention",
    Op.SCAN: "an operand of a scan",
    Op.SORT: "an operand of a sort",
    Op.COPY: "copied to another device",
    Op.CALL: "passed to a call",
}
_BY_WRITER = {
    Op.ATTENTION: "a result of attention",
    Op.SCAN: "a scan's result",
    Op.SORT: "a sort's result",
    Op.COPY: "copied from another device",
    Op.CALL: "a call's result",
}


def _apart(grouping: Grouping, obstacle: Obstacle, stage: Node, reader: Node) -> str:
    """What kept `reader` out of the kernel of `stage`."""
    access = grouping.reads[reader][stage]
    if known := _BY_READER.get(reader.op) or _BY_WRITER.get(stage.op):
        return known
    if grouping.victims.get(reader) is stage:
        return "the base of a scatter"
    if not FUSE:
        return "FUSE=0"
    if stage.op is Op.REDUCE and access is not Access.SAME:
        return "a reduction's result"
    if access is Access.OTHER:
        return "read by a later kernel in another order"
    if access is not Access.SAME:
        return "broadcast by a later kernel"
    large, small = sorted((grouping.group[stage], grouping.group[reader]), key=lambda g: -g.size)
    if grouping.separated(large, small):
        return "read after other kernels that must run first"
    return obstacle(large, small) or "shared by several kernels"


def why_stored(grouping: Grouping, obstacle: Obstacle, stage: Node) -> str:
    if stage in grouping.outputs:
        return "assigned in place" if stage in grouping.victims else "an output"
    if stage.op in _BY_RESULT:
        return _BY_RESULT[stage.op]
    reasons = {}
    for reader in grouping.readers[stage]:
        if grouping.group[reader] is not grouping.group[stage]:
            phases = [node.label and node.label.phase for node in (stage, reader)]
            saved = phases == ["forward", "backward"]
            reason = "saved for backward" if saved else _apart(grouping, obstacle, stage, reader)
            reasons[reason] = saved
    return "; ".join(sorted(reasons, key=reasons.__getitem__))
