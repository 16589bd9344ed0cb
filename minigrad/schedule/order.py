"""Puts kernels in order, and gives each result a slot.

Readers of a value run before whatever overwrites it. Where they cannot, they get a copy.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.storage import Storage

_SMALL_BYTES = 4 << 20
_MOST_BATCH_BYTES = 1 << 29  # a batch runs some kernels early, which keeps their results longer
_MOST_BATCH_POINTERS = 480  # what fits in a launch's parameters
MOST_BATCH_DOTS = 4  # each block picks its pointers with a chain of tests


@dataclass(eq=False)
class Task:
    kernel: Kernel
    reads: list[Node]  # whose memory each of the kernel's inputs is read from
    key: Hashable = None  # equal for kernels that can share a launch
    priority: float = 0
    needs: set[Task] = field(default_factory=set)  # for their results
    follows: set[Task] = field(default_factory=set)  # because they read what this overwrites
    waiters: list[Task] = field(default_factory=list)


def _copy(node: Node) -> Task:
    copy = node.mark(Op.IDENTITY)
    copy.label = node.label
    return Task(Kernel([copy], [copy], [node], [node, copy], node.size), [node])


class _Orderer:
    def __init__(self, kernels: list[Kernel], storage: Storage) -> None:
        self.tasks = [Task(kernel, list(kernel.inputs)) for kernel in kernels]
        self.victims = storage.victims
        self.readers: dict[Node, list[Task]] = defaultdict(list)
        producer = {node: task for task in self.tasks for node in task.kernel.outputs}
        for task in self.tasks:
            for node in task.reads:
                self.readers[node].append(task)
        for task in self.tasks:
            victims = [self.victims[node] for node in task.kernel.outputs if node in self.victims]
            task.needs.update(producer[node] for node in task.reads + victims if node in producer)
            task.follows = {reader for node in victims for reader in self.readers[node]} - {task}
            for other in task.needs | task.follows:
                other.waiters.append(task)
        self.batches: list[list[Task]] = []
        self.done: set[Task] = set()

    def snapshot(self, victim: Node, readers: list[Task]) -> None:
        copy = _copy(victim)
        self.batches.append([copy])
        for reader in readers:
            reader.reads = [copy.kernel.outputs[0] if n is victim else n for n in reader.reads]

    def protect(self, task: Task) -> None:
        """Copies what `task` overwrites, for readers that come later and for itself."""
        kernel = task.kernel
        for output in kernel.outputs:
            if (victim := self.victims.get(output)) is None:
                continue
            readers = [each for each in self.readers[victim] if each not in self.done]
            elementwise = output.op not in (Op.CHUNK, Op.SCATTER, Op.MATMUL)
            elementwise = elementwise and kernel.skeleton in ("rows", "vector", "matmul")
            if readers == [task] and elementwise and victim in kernel.in_step:
                kernel.aliases[victim] = output
            elif readers:
                self.snapshot(victim, readers)

    def prioritise(self, batching: bool) -> None:
        """Program order. With `batching`, small kernels wait until needed, when more are ready."""
        end = max(task.kernel.position for task in self.tasks) + 1
        for task in sorted(self.tasks, key=lambda task: -task.kernel.stages[-1].serial):
            task.priority = task.kernel.position
            if batching and sum(node.nbytes for node in task.kernel.parameters) < _SMALL_BYTES:
                needed = min([each.priority for each in task.waiters], default=end)
                task.priority = needed - 1e-3

    def run(self, batch_key: Callable[[Kernel], Hashable]) -> list[list[Task]]:
        self.prioritise(any(batch_key(task.kernel) for task in self.tasks))
        number = {task: place for place, task in enumerate(self.tasks)}
        ready: list[tuple[float, int]] = []
        blocked: list[tuple[float, int]] = []  # has its inputs, but waits for readers
        alike: dict[Hashable, list[Task]] = defaultdict(list)

        def consider(task: Task) -> None:
            if not task.needs and task not in self.done:
                heapq.heappush(blocked if task.follows else ready, (task.priority, number[task]))
                if not task.follows and task.key is None:
                    task.key = batch_key(task.kernel) or task
                    alike[task.key].append(task)

        for task in self.tasks:
            consider(task)
        while ready or blocked:
            first = self.tasks[heapq.heappop(ready or blocked)[1]]
            if first in self.done:
                continue
            batch = self._batch(first, alike[first.key])
            for task in batch:
                self.protect(task)
            # Aliases are part of a kernel's source, and only now known.
            variants = defaultdict(list)
            for task in batch:
                places = map(task.kernel.parameters.index, sum(task.kernel.aliases.items(), ()))
                variants[tuple(places)].append(task)
            self.batches += variants.values()
            self.done.update(batch)
            for task in batch:
                for waiter in task.waiters:
                    waiter.needs.discard(task)
                    waiter.follows.discard(task)
                    consider(waiter)
        assert len(self.done) == len(self.tasks), "fusion made a cycle"
        return self.batches

    def _batch(self, first: Task, waiting: list[Task]) -> list[Task]:
        parameters = first.kernel.parameters
        nbytes = sum(node.nbytes for node in first.kernel.outputs if node not in self.victims)
        room = min(_MOST_BATCH_POINTERS // len(parameters), _MOST_BATCH_BYTES // (nbytes + 1))
        room = min(room, MOST_BATCH_DOTS) if first.kernel.skeleton == "matmul" else room
        batch = [first]
        while waiting and len(batch) < room:
            if (task := waiting.pop()) is not first and task not in self.done:
                batch.append(task)
        return batch


def order_kernels(
    kernels: list[Kernel], storage: Storage, batch_key: Callable[[Kernel], Hashable]
) -> list[list[Task]]:
    """Batches of like, independent tasks. `batch_key` gives None for a kernel that runs alone."""
    return _Orderer(kernels, storage).run(batch_key) if kernels else []
