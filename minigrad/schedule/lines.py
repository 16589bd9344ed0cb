"""Cuts long scans and sorts into runs, so that a few lines still keep the whole device busy."""

from __future__ import annotations

import math

from minigrad.dtype import DType, dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.target import Target

# With this many lines side by side in memory, each has one thread. Otherwise a warp shares one.
SIDE_BY_SIDE = 16
_THREAD_RUN, _WARP_RUN = 128, 2048
_BUSY_THREADS = 512  # for each multiprocessor
# A GPU thread sorts this many keys. An odd number spreads a warp over the banks of shared memory.
KEYS_A_THREAD = 17
SORTED_RUN = 256 * KEYS_A_THREAD


def running_type(scan: Node) -> DType:
    """A long running sum would drift in float32."""
    dtype = scan.sources[0].dtype
    return dtypes.float64 if dtype.is_float and scan.arg[0] is Op.ADD else dtype


def rounded_scan(node: Node) -> Node | None:
    """A scan that is cast to a half type stores that type itself."""
    if node.op is Op.CAST and node.dtype.is_half and (scan := node.sources[0]).op is Op.SCAN:
        if scan.dtype is dtypes.float32:
            return Node(Op.SCAN, node.dtype, node.shape, scan.sources, scan.arg)
    return None


def scan_form(node: Node, target: Target) -> Node | None:
    """Each run of a long line starts from the scan of the totals of the runs before it.

    That reads the line twice, but no block waits for another and the sums never change order.
    """
    (op, axis, *formed), source = node.arg, node.sources[0]
    if formed:
        return None
    length = node.shape[axis]
    outer, inner = math.prod(node.shape[:axis]), math.prod(node.shape[axis + 1 :])
    if length == 1:
        return source.cast(node.dtype)
    sources = [source.reshape((outer, length, inner))]
    threads, run = (1, _THREAD_RUN) if inner >= SIDE_BY_SIDE else (32, _WARP_RUN)
    idle = outer * inner * threads < _BUSY_THREADS * target.processors
    if target.kind == "cuda" and idle and length > 2 * run:
        earlier = ceil_div(length, run) - 1
        whole = sources[0].cast(running_type(node)).slice_axis(1, range(earlier * run))
        totals = whole.reshape((outer, earlier, run, inner)).reduce(op, [2])
        sources.append(totals.reshape((outer, earlier, inner)).scan(op, 1))
    else:
        run = length
    scan = Node(Op.SCAN, node.dtype, (outer, length, inner), tuple(sources), (op, 1, run))
    return scan.reshape(node.shape)


def sort_form(node: Node) -> Node | None:
    """A merge sort. One kernel sorts runs that fit in a block, and each other merges pairs."""
    if node.arg:
        return None
    keys, run = node.sources[0], SORTED_RUN
    keys = Node(Op.SORT, keys.dtype, keys.shape, (keys,), run)
    while run < keys.shape[1]:
        run *= 2
        keys = Node(Op.SORT, keys.dtype, keys.shape, (keys,), run)
    return keys
