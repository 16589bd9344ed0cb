"""Many tensors in few collectives, since each one costs a round trip however small it is.

Buckets are filled and emptied by plain copies. Slices would do, but each has its own offset, so no
two parameters could share the optimizer's kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.ir.node import Node
from minigrad.ir.ops import External, Op

DEFAULT_BYTES = 32 << 20


@dataclass(frozen=True)
class _Pieces(External):
    """The output is a run of bytes from each input in turn."""

    runs: tuple[tuple[int, int], ...]  # start, count
    name = "copy"
    in_graph = True

    def launch(self, backend: Any, output: int, inputs: Sequence[int]) -> None:
        for address, (start, count) in zip(inputs, self.runs, strict=True):
            backend.copy(output, address + start, count)
            output += count


def _buckets(nodes: Sequence[Node], most_bytes: int) -> Iterator[list[int]]:
    filling: dict[Any, tuple[list[int], int]] = {}
    for place, node in enumerate(nodes):
        places, nbytes = filling.get((node.dtype, node.device), ([], 0))
        if places and nbytes + node.nbytes > most_bytes:
            yield places
            places, nbytes = [], 0
        places.append(place)
        filling[node.dtype, node.device] = places, nbytes + node.nbytes
    yield from (places for places, _ in filling.values())


def in_buckets(
    nodes: Sequence[Node], exchange: Callable[[Node], Node], most_bytes: int
) -> list[Node]:
    """What an elementwise `exchange` makes of each node."""
    results = [node.mark(Op.DETACH) for node in nodes]
    for places in _buckets(results, most_bytes):
        if len(places := [place for place in places if results[place].size]) < 2:
            for place in places:
                results[place] = exchange(results[place])
            continue
        members = tuple(results[place] for place in places)
        dtype, sizes = members[0].dtype, [node.nbytes for node in members]
        fill = _Pieces(tuple((0, size) for size in sizes))
        bucket = exchange(Node(Op.CALL, dtype, (sum(sizes) // dtype.itemsize,), members, fill))
        for place, end, size in zip(places, itertools.accumulate(sizes), sizes, strict=True):
            take = _Pieces(((end - size, size),))
            results[place] = Node(Op.CALL, dtype, nodes[place].shape, (bucket,), take)
    return results
