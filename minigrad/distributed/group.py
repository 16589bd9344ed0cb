"""The ranks of a job, and what they can do together."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.distributed import buckets, nccl
from minigrad.distributed.collectives import Collective
from minigrad.distributed.job import DistributedError, job
from minigrad.dtype import dtypes
from minigrad.engine.cell import active
from minigrad.engine.realize import realize
from minigrad.helpers import CPU, DEV, THREADS
from minigrad.ir.composite import composite, gradient_of
from minigrad.ir.node import Node, resized
from minigrad.ir.ops import Op
from minigrad.runtime.cuda.driver import gpu_count
from minigrad.runtime.devices import Device
from minigrad.runtime.errors import DeviceError
from minigrad.tensor import Tensor
from minigrad.tensor.checks import to_axis

Rule = Callable[[Node], Node]


@gradient_of("collective")
def _follow_rule(gradient: Node, node: Node, x: Node, rule: Rule) -> list[Node]:
    return [rule(gradient)]


def differentiable(result: Node, x: Node, rule: Rule) -> Node:
    """`result`, where `rule` turns its gradient into that of `x`."""
    return composite("collective", result, [x], rule)


def _node(operation: str, tensor: Tensor) -> Node:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation}: expected a Tensor, got a {type(tensor).__name__}")
    return tensor.node


def _term(operation: str, tensor: Tensor) -> Node:
    if (x := _node(operation, tensor)).dtype is dtypes.bool:
        raise TypeError(f"{operation}: cannot add up {tensor!r}; cast it to a number type")
    return x


def _summable(x: Node) -> Node:
    """NCCL has no sums of these types."""
    x = x.cast(dtypes.int32) if x.dtype in (dtypes.int16, dtypes.uint16) else x
    return x.widen() if x.dtype.is_fp8 else x


def _in_buckets(
    exchange: Callable[[Tensor], Tensor],
    tensors: Sequence[Tensor],
    most_bytes: int,
    rows: tuple[int, int],
) -> list[Tensor]:
    nodes = [_node(f"{exchange.__name__}_many", tensor) for tensor in tensors]
    results = buckets.in_buckets(
        nodes, lambda bucket: exchange(Tensor._computed(bucket)).node, most_bytes, rows
    )
    return [Tensor._computed(node) for node in results]


@dataclass(frozen=True)
class Group:
    """Every rank must write the same collectives in the same order; it need not use their results.

    Gradients are those of the sum of all ranks' losses.
    """

    rank: int
    size: int
    device: str  # this rank's
    transport: str  # for tensors on `device`: "nccl" or "mpi". All others go by MPI.

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor."""
        return Tensor._computed(self._sum(_term("all_reduce", tensor)))

    def reduce_scatter(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """This rank's part, along `axis`, of the sum of every rank's tensor."""
        x = _term("reduce_scatter", tensor)
        axis = self._divided_axis("reduce_scatter", tensor, axis)
        result = self._scattered(x, axis)
        return Tensor._computed(differentiable(result, x, lambda g: self._joined(g, axis)))

    def all_gather(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Every rank's tensor, joined along `axis` in the order of the ranks."""
        x = _node("all_gather", tensor)
        x = x.reshape(x.shape or (1,))
        axis = to_axis("all_gather", axis, len(x.shape))
        result = self._joined(x, axis)
        return Tensor._computed(differentiable(result, x, lambda g: self._scattered(g, axis)))

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """The tensor of rank `root`. The others give one of the same shape and dtype."""
        x, root = _node("broadcast", tensor), operator.index(root)
        if not 0 <= root < self.size:
            raise ValueError(f"broadcast: there is no rank {root} in a group of {self.size}")

        def rule(gradient: Node) -> Node:
            total = self._sum(gradient)
            return total if self.rank == root else total.like(0)

        return Tensor._computed(differentiable(self._collective("broadcast", x, root), x, rule))

    def all_reduce_many(
        self, tensors: Sequence[Tensor], bucket_bytes: int = buckets.DEFAULT_BYTES
    ) -> list[Tensor]:
        """Each tensor's sum, without a gradient. Small tensors share a collective."""
        return _in_buckets(self.all_reduce, tensors, bucket_bytes, (1, 1))

    def reduce_scatter_many(
        self, tensors: Sequence[Tensor], bucket_bytes: int = buckets.DEFAULT_BYTES
    ) -> list[Tensor]:
        """The same for `reduce_scatter` along the first axis."""
        for tensor in tensors:
            self._divided_axis("reduce_scatter_many", tensor, 0)
        return _in_buckets(self.reduce_scatter, tensors, bucket_bytes, (self.size, 1))

    def all_gather_many(
        self, tensors: Sequence[Tensor], bucket_bytes: int = buckets.DEFAULT_BYTES
    ) -> list[Tensor]:
        """The same for `all_gather` along the first axis."""
        nodes = [_node("all_gather_many", tensor) for tensor in tensors]
        with_axis = [Tensor._computed(x.reshape(x.shape or (1,))) for x in nodes]
        return _in_buckets(self.all_gather, with_axis, bucket_bytes // self.size, (1, self.size))

    def barrier(self) -> None:
        """Runs the collectives written so far, then waits for every rank."""
        if active.recording:
            raise DistributedError("barrier: a jitted function cannot wait on the host")
        realize([])
        Device[self.device].synchronize()
        job().started += 1
        job().meet("barrier")

    def _collective(self, name: str, x: Node, root: int = 0) -> Node:
        if not x.size:
            return x.mark(Op.DETACH)
        by_nccl = self.transport == "nccl" and x.device == self.device
        return Collective(name, x.dtype, x.shape, root, by_nccl).apply(x)

    def _sum(self, x: Node) -> Node:
        total = self._collective("all_reduce", _summable(x))
        return differentiable(total.cast(x.dtype), x, self._sum)

    def _divided_axis(self, operation: str, tensor: Tensor, axis: int) -> int:
        shape = _node(operation, tensor).shape
        if not shape or shape[axis := to_axis(operation, axis, len(shape))] % self.size:
            raise ValueError(f"{operation}: {self.size} ranks do not divide axis {axis} of {shape}")
        return axis

    def _scattered(self, x: Node, axis: int) -> Node:
        shape = resized(x.shape, axis, x.shape[axis] // self.size)
        if not x.size:
            return x.mark(Op.DETACH).reshape(shape)
        parts = _summable(x).reshape((*shape[:axis], self.size, *shape[axis:]))
        order = [axis, *range(axis), *range(axis + 1, len(shape) + 1)]
        return self._collective("reduce_scatter", parts.permute(order)).cast(x.dtype)

    def _joined(self, x: Node, axis: int) -> Node:
        shape = resized(x.shape, axis, self.size * x.shape[axis])
        if not x.size:
            return x.mark(Op.DETACH).reshape(shape)
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
        return self._collective("all_gather", x).permute(order).reshape(shape)

    def _own(self, whole: Node, axis: int) -> Node:
        share = whole.shape[axis] // self.size
        return whole.slice_axis(axis, range(self.rank * share, (self.rank + 1) * share))


def _choose_device() -> str:
    """The ranks of a machine take its GPUs in turn, unless a setting names one."""
    if not CPU and str(DEV.value).upper() in ("", "CUDA") and (count := gpu_count()) > 1:
        try:
            Device.DEFAULT = Device[f"CUDA:{job().machine.rank % count}"].name
        except DeviceError:
            pass  # the default device says why, or falls back
    return Device.DEFAULT


def _share_cores() -> None:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharers = sum(not cores.isdisjoint(other) for other in job().machine.allgather(cores))
    if "THREADS" not in os.environ:
        THREADS.value = max(THREADS.value // sharers, 1)


@functools.cache
def _join() -> tuple[str, bool]:
    """This rank's device, and whether every rank has a GPU to itself."""
    _share_cores()
    device = _choose_device()
    driver: Any = getattr(Device[device], "driver", None)
    slot = driver and [driver.attribute(f"PCI_{part}_ID") for part in ("DOMAIN", "BUS", "DEVICE")]
    alone = job().machine.allgather(slot).count(slot) == 1
    return device, all(job().world.allgather(bool(driver) and alone))


def _why_not_nccl() -> str:
    try:
        nccl.library()
        problem = ""
    except DistributedError as error:
        problem = str(error)
    return max(job().world.allgather(problem))


@functools.cache
def init(transport: str | None = None) -> Group:
    """Joins the launcher's job; without a launcher, the process is a job of one rank.

    GPU tensors go by NCCL if every rank has a GPU to itself, unless `transport` is "mpi".
    """
    if transport not in (None, "mpi", "nccl"):
        raise ValueError(f"init: the transport {transport!r} is not supported, only mpi, nccl")
    device, own_gpus = _join()
    if transport == "nccl" and not own_gpus:
        raise DistributedError("init: NCCL needs a GPU for each rank, and no two may share one")
    by_nccl = own_gpus and transport != "mpi"
    if by_nccl and (problem := _why_not_nccl()):
        if transport:
            raise DistributedError(problem)
        by_nccl = False
        if job().rank == 0:
            warnings.warn(f"GPU tensors go through the host: {problem}", RuntimeWarning, 2)
    if by_nccl:
        nccl.communicator(Device[device].driver)  # type: ignore[attr-defined]
    return Group(job().rank, job().size, device, "nccl" if by_nccl else "mpi")
