"""Shares out a launch among the layers and phases whose work it does."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from minigrad.codegen.program import Program
from minigrad.engine.execute import Step
from minigrad.ir.node import Node
from minigrad.ir.ops import VIEWS, Op
from minigrad.profiling import roofline
from minigrad.profiling.layers import parameter_layers
from minigrad.schedule.kernel import Kernel, loop_size, read_sources

Place = tuple[str, str]  # a layer and a phase
NO_LAYER = "(no layer)"
_OPERATIONS_A_BYTE = 10  # how elementwise arithmetic is weighed against traffic


class Share(NamedTuple):
    layer: str
    phase: str
    time: float  # the fraction of the launch's
    operations: float
    nbytes: float


class Stored(NamedTuple):
    what: str  # its dtype and shape
    nbytes: int
    why: str


class Work(NamedTuple):
    """All that is known of a launch before it is timed."""

    name: str
    device: str
    program: Program | None
    operations: int
    nbytes: int
    precision: str  # that of its dots, or "" if it has none
    bandwidth: float  # the device's, in bytes a second
    dot_rate: float  # and its operations a second at that precision
    line: str  # the user's, for the largest part of the work
    stored: tuple[Stored, ...]
    shares: tuple[Share, ...]  # the largest first

    @property
    def least_seconds(self) -> float:
        """The time that it would take on the roofline."""
        limits = ((self.nbytes, self.bandwidth), (self.operations, self.dot_rate))
        return max((amount / rate for amount, rate in limits if rate), default=0.0)


def _place(node: Node) -> Place:
    return (node.label.path, node.label.phase) if node.label else ("", "forward")


def _parts(kernel: Kernel) -> dict[Place, tuple[float, float, Node]]:
    """For each layer and phase: the operations, the bytes and the last node that it has here.

    A load counts for the first operation that needs it, and a store for the one that made it.
    """
    inputs, user = set(kernel.inputs), {node: node for node in kernel.outputs}
    for node in reversed(kernel.body):
        passes = node.op in VIEWS or node.op is Op.CAST
        for source in () if node in inputs else read_sources(node):
            user[source] = user.get(node, node) if passes else node
    nodes: dict[Place, list[Node]] = defaultdict(list)
    traffic: dict[Place, float] = defaultdict(float)
    for node in kernel.body:
        if node not in inputs:
            nodes[_place(node)].append(node)
        elif reader := user.get(node):  # a run-time length may only bound the loop
            tiled = reader.op in (Op.MATMUL, Op.ATTENTION)
            count = node.size if tiled else min(node.size, kernel.size)
            traffic[_place(reader)] += count * node.dtype.itemsize
    for node in kernel.outputs:
        traffic[_place(node)] += min(node.size, loop_size(node)) * node.dtype.itemsize
    scale = kernel.nbytes() / (sum(traffic.values()) or 1)
    parts: dict[Place, tuple[float, float, Node]] = {}
    for place, body in nodes.items():
        operations = dataclasses.replace(kernel, body=body).operations()
        if operations or traffic[place]:
            parts[place] = operations, traffic[place] * scale, body[-1]
    return parts or {_place(kernel.outputs[0]): (0, 0, kernel.outputs[0])}


def _stored(kernel: Kernel, node: Node) -> Stored:
    what = f"{node.dtype.name}{[size for size in node.shape if size > 1]}"
    # Only the copies that ordering adds are made after the reasons are given.
    why = kernel.reasons.get(node, "a copy of a value that is overwritten before its last use")
    return Stored(what, node.nbytes, why)


class Attributor:
    """Sees launches in the order that they run, and so can follow a gradient to its update."""

    def __init__(self) -> None:
        self._parts: weakref.WeakKeyDictionary[Kernel, dict] = weakref.WeakKeyDictionary()
        self._writers: dict[int, str] = {}  # by address, the layer that last wrote there
        self._parameters: dict[int, str] | None = None

    def _updated(self, kernel: Kernel, written: Sequence[int], read: Sequence[int]) -> list[str]:
        """The layers that an optimizer's kernel works for: those of the parameters that it touches,
        or else those that made its largest inputs."""
        if self._parameters is None:
            self._parameters = parameter_layers()
        sizes = dict(zip((*written, *read), (n.size for n in kernel.parameters), strict=True))
        for table, addresses in ((self._parameters, list(sizes)), (self._writers, read)):
            known = [address for address in addresses if table.get(address)]
            largest = max((sizes[address] for address in known), default=0)
            if layers := [table[address] for address in known if sizes[address] == largest]:
                return layers
        return [""]

    def _shares(self, kernel: Kernel, written: Sequence[int], read: Sequence[int]) -> list[tuple]:
        if kernel not in self._parts:
            self._parts[kernel] = _parts(kernel)
        parts, shares = self._parts[kernel], []
        if all(phase != "optimizer" for _, phase in parts):
            self._parameters = None  # they may move before the next update
        for (layer, phase), (operations, nbytes, node) in parts.items():
            layers = self._updated(kernel, written, read) if phase == "optimizer" else [layer]
            count = len(layers)
            shares += [(each, phase, operations / count, nbytes / count, node) for each in layers]
        main = max(shares, key=lambda share: share[3])[0]
        for node, address in zip(kernel.outputs, written, strict=True):
            layer, phase = _place(node)
            self._writers[address] = main if phase == "optimizer" else layer
        return shares

    def describe(self, step: Step, pointers: Sequence[int]) -> Work:
        known = step.name, step.device, step.program, step.operations, step.nbytes
        bandwidth, precision, dot_rate = roofline.bandwidth(step.device), "", 0.0
        if not step.kernels:  # read from the disk cache, for a schedule made before the profile
            share = Share(NO_LAYER, "forward", 1, step.operations, step.nbytes)
            return Work(*known, precision, bandwidth, dot_rate, "", (), (share,))
        if dots := step.kernels[0].stages_of(Op.MATMUL, Op.ATTENTION):
            dtype = dots[0].sources[0].dtype
            precision = roofline.precision(step.device, dtype)
            dot_rate = roofline.dot_rate(step.device, dtype)
        ridge = dot_rate / bandwidth if dot_rate and bandwidth else _OPERATIONS_A_BYTE

        written, read = iter(pointers[: step.written]), iter(pointers[step.written :])
        totals: dict[Place, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        heaviest, label = -1.0, None
        for kernel in step.kernels:
            own = [next(written) for _ in kernel.outputs], [next(read) for _ in kernel.inputs]
            for layer, phase, operations, nbytes, node in self._shares(kernel, *own):
                weight, total = operations / ridge + nbytes or 1, totals[layer or NO_LAYER, phase]
                total[:] = total[0] + weight, total[1] + operations, total[2] + nbytes
                if weight > heaviest:
                    heaviest, label = weight, node.label
        whole = sum(weight for weight, _, _ in totals.values())
        shares = [Share(*place, weight / whole, *rest) for place, (weight, *rest) in totals.items()]
        return Work(
            *known,
            *(precision, bandwidth, dot_rate),
            line=f"{label.file}:{label.line}" if label and label.file else "",
            stored=tuple(_stored(kernel, n) for kernel in step.kernels for n in kernel.outputs),
            shares=tuple(sorted(shares, key=lambda share: -share.time)),
        )
