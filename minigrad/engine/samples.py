"""Made-up operands on which a kernel can be timed, and its configurations compared."""

from __future__ import annotations

import numpy as np

from minigrad.codegen.program import Program
from minigrad.dtype import dtypes
from minigrad.engine.debug import precision
from minigrad.engine.execute import read_node
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import COMPARISONS, Op
from minigrad.runtime.backend import Backend
from minigrad.runtime.buffer import Buffer
from minigrad.schedule.kernel import Kernel

_PERIOD = 262_147  # elements after which values repeat: a prime, so that rows do not
_NEED_POSITIVES = frozenset({Op.SQRT, Op.LOG, Op.POW, Op.DIV})
_JUMPS = COMPARISONS | {Op.TRUNC, Op.FLOOR, Op.ROUND}
_MOST_JUMPED = 0.005  # of the elements


def _index_limits(kernel: Kernel) -> dict[Node, int | None]:
    """For each input that becomes an index, the size of its axis; None if all must differ."""
    limits: dict[Node, int | None] = {}
    inputs = set(kernel.inputs)
    for node in kernel.body:
        if node.op not in (Op.GATHER, Op.SCATTER, Op.TAKE) or node in inputs:
            continue
        table, overwrites = node.sources[0], node.op is Op.SCATTER and node.arg is None
        sizes = table.shape[:1] if node.op is Op.TAKE else table.shape[::-1]
        for index, size in zip(node.sources[::-1], sizes, strict=False):
            below = toposort([index], lambda each: () if each in inputs else each.sources)
            for source in inputs.intersection(below):
                known = limits.get(source, size)
                limits[source] = None if overwrites or known is None else min(known, size)
    return limits


def _jumps(node: Node) -> bool:
    """Whether a change in its operand's last digit can change it outright."""
    rounds = node.op in _JUMPS or (node.op is Op.CAST and not node.dtype.is_float)
    return rounds and node.sources[0].dtype.is_float


class Sample:
    """Memory for one launch of `copies` of a kernel. Outputs get values too, as some are read."""

    def __init__(self, kernel: Kernel, copies: int, backend: Backend) -> None:
        self.kernel, self.backend, self.limits = kernel, backend, _index_limits(kernel)
        self.nodes = kernel.outputs * copies + kernel.inputs * copies
        self.written = len(kernel.outputs) * copies
        self.buffers = [Buffer(backend, max(node.nbytes, 8)) for node in self.nodes]
        self.addresses = [buffer.address for buffer in self.buffers]
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers)
        self.computed = set(kernel.body).difference(kernel.inputs)
        for place in range(len(self.nodes)):
            self._fill(place)

    def _values(self, node: Node, random: np.random.Generator) -> np.ndarray:
        count = min(node.size, _PERIOD)
        if node.op is Op.VARIABLE:  # at its largest, so that no part of a result is left unwritten
            return np.array([node.arg[1].high])
        if self.kernel.live and node is self.kernel.live.extent:
            return np.array([node.dtype.max])
        if node.dtype.is_float:
            values = random.standard_normal(count, np.float32) / 2
            wary = self.kernel.skeleton == "rows" and any(
                each.op in _NEED_POSITIVES for each in self.computed
            )
            return np.abs(values) + 0.125 if wary else values
        if node in self.limits:
            limit = self.limits[node]
            return np.arange(node.size) if limit is None else random.integers(limit, size=count)
        if node.dtype is dtypes.bool:
            return random.random(count) < 0.9
        # Unsigned integers are mostly packed weights or random keys, and signed ones masks or ids.
        most = node.dtype.max if node.dtype.kind == "u" else 7
        return random.integers(0, most, count, np.uint64, endpoint=True)

    def _fill(self, place: int) -> None:
        node, address = self.nodes[place], self.addresses[place]
        values = self._values(node, np.random.default_rng(place)).astype(node.dtype.numpy)
        self.backend.write(address, values)
        filled = values.nbytes
        while filled < node.nbytes:
            self.backend.copy(address + filled, address, min(filled, node.nbytes - filled))
            filled *= 2

    def results(self, program: Program) -> list[np.ndarray]:
        """What one launch stores, from the same start each time."""
        for place in range(self.written):
            self._fill(place)
        self.backend.launch(program, self.addresses)
        return list(map(read_node, self.nodes[: self.written], self.addresses))

    def agree(self, found: list[np.ndarray], wanted: list[np.ndarray]) -> bool:
        """Whether they differ by no more than the order of sums explains."""
        share = max(4 * max(map(precision, self.kernel.body)), 2.0**-13)
        sums = self.kernel.stages_of(Op.REDUCE, Op.MATMUL)
        jumped = _MOST_JUMPED * bool(sums and any(map(_jumps, self.computed)))
        for node, one, other in zip(self.nodes, found, wanted, strict=False):
            if one.tobytes() == other.tobytes():
                continue
            if node.dtype.is_float:
                one, other = (
                    each.astype(np.result_type(np.float32, f"f{each.itemsize}"))
                    for each in (one, other)
                )
                allowed = share * np.abs(other[np.isfinite(other)]).max(initial=0)
                wrong = ~np.isclose(one, other, 0, allowed, equal_nan=True)
            else:
                wrong = one != other
            if np.mean(wrong) > jumped:
                return False
        return True
