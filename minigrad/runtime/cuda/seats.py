"""Numbers a GPU's multiprocessors so that those of one GPC are neighbours.

A GPC fetches a line from the L2 cache once for all of its multiprocessors that want it together.
So a dot's blocks choose their tiles by where they find themselves. Which multiprocessors share a
GPC differs between chips, and the driver does not say.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.codegen.program import Program
from minigrad.dtype import dtypes
from minigrad.runtime.backend import Backend
from minigrad.runtime.buffer import Buffer

_CLUSTER, _BLOCKS = 4, 4096
# The blocks of a cluster always share a GPC. They stay for different times, so that clusters mix.
_PROBE = Program(
    "probe",
    "cuda",
    f'extern "C" __global__ void __cluster_dims__({_CLUSTER}) probe(unsigned *places) {{'
    ' asm volatile("mov.u32 %0, %%smid;" : "=r"(places[blockIdx.x]));'
    " for (long long start = clock64(); clock64() - start < blockIdx.x * 7919 % 5000;) {} }",
    parameters=(dtypes.uint32,),
    grid=(_BLOCKS, 1, 1),
    threads=1024,
)


def find_clusters(backend: Backend) -> list[list[int]]:
    """Many lists of multiprocessors, each from one GPC."""
    places = np.empty((_BLOCKS // _CLUSTER, _CLUSTER), np.uint32)
    buffer = Buffer(backend, places.nbytes)
    backend.launch(_PROBE, (buffer.address,))
    backend.read(buffer.address, places)
    return places.tolist()


def seating(backend: Backend, count: int, clusters: Sequence[Sequence[int]]) -> Buffer:
    """For launches of `count` blocks, as `take_seat` in codegen/hopper/tiles.h has it."""
    gpcs = {place: {place} for place in range(count)}
    for cluster in set(map(frozenset, clusters)):
        joined = set[int]().union(*(gpcs[place] for place in cluster if place < count))
        gpcs |= dict.fromkeys(joined, joined)
    # Small ones come first, and so together: a few multiprocessors take part in no cluster.
    order = sorted(gpcs, key=lambda place: (len(gpcs[place]), min(gpcs[place]), place))
    words = np.append(np.argsort(order), 0).astype(np.uint64)
    buffer = Buffer(backend, words.nbytes)
    backend.write(buffer.address, words)
    return buffer
