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
    nodes: Sequence[Node],
    exchange: Callable[[Node], Node],
    most_bytes: int,
    rows: tuple[int, int] = (1, 1),
) -> list[Node]:
    """What `exchange` makes of each node.

    It takes its argument as `rows[0]` rows, and makes `rows[1]` rows of them, column by column.
    """
    results, (before, after) = [node.mark(Op.DETACH) for node in nodes], rows
    for places in _buckets(results, most_bytes):
        if len(places := [place for place in places if results[place].size]) < 2:
            for place in places:
                results[place] = exchange(results[place])
            continue
        members = tuple(results[place] for place in places)
        dtype, widths = members[0].dtype, [node.nbytes // before for node in members]
        fill = _Pieces(tuple((row * width, width) for row in range(before) for width in widths))
        length = sum(node.size for node in members)
        bucket = exchange(Node(Op.CALL, dtype, (length,), members * before, fill))
        for place, end, width in zip(places, itertools.accumulate(widths), widths, strict=True):
            take = _Pieces(tuple((row * sum(widths) + end - width, width) for row in range(after)))
            shape = nodes[place].shape
            shape = shape if before == after else (shape[0] * after // before, *shape[1:])
            results[place] = Node(Op.CALL, dtype, shape, (bucket,) * after, take)
    return results
