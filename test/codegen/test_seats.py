"""A Hopper dot's blocks take their tiles by seat. Each tile must be made, wherever they land."""

import dataclasses

import numpy as np
import pytest
from support.emulator import targeting

from minigrad import Device, Tensor
from minigrad.engine.realize import Schedule
from minigrad.runtime.cuda.seats import find_clusters, seating
from minigrad.schedule.tiles import HopperTile


@pytest.mark.parametrize(
    "processors, copies, rows, columns",
    [
        (7, 1, 100, 40),  # seats are left over
        (7, 3, 100, 24),  # and here one has no copy
        (5, 2, 130, 72),
        (48, 1, 400, 168),  # one wave, in bands of unequal height
        (6, 1, 1100, 168),  # several, in patches of unequal width
    ],
)
def test_every_tile_is_made_at_every_launch(gpu, processors, copies, rows, columns):
    def chooser(decision, options, preferred):
        tile = HopperTile(64, 32)
        return True if decision == "seats" else tile if tile in options else preferred

    if Device[gpu].target.capability != 90:
        pytest.skip("needs Hopper")
    target = dataclasses.replace(Device[gpu].target, processors=processors, chooser=chooser)
    random = np.random.default_rng(0)
    with targeting(gpu, target):
        for _ in range(3):
            x, *weights = (
                random.integers(-3, 4, (lines, 24)).astype(np.float16)
                for lines in (rows, *[columns] * copies)
            )
            left = Tensor(x)
            products = [left @ Tensor(weight).T for weight in weights]
            (step,) = schedule = Schedule([each._cell for each in products])
            assert step.program.seated and step.program.grid == (processors, 1, 1)
            schedule.run()
            for product, weight in zip(products, weights, strict=True):
                np.testing.assert_array_equal(product.numpy(), x @ weight.T)


def seats_of(backend, count, clusters):
    words, buffer = np.empty(count + 1, np.uint64), seating(backend, count, clusters)
    backend.read(buffer.address, words)
    return words[:count].tolist()


def test_clusters_that_overlap_are_seated_together():
    clusters = [[0, 2], [1, 3], [4, 2], [3, 5], [5, 7], [9, 1]]
    assert seats_of(Device["CPU"], 8, clusters) == [1, 4, 2, 5, 3, 6, 0, 7]


@pytest.mark.gpu
def test_the_probe_finds_most_multiprocessors():
    if (target := Device["CUDA"].target).capability != 90:
        pytest.skip("needs Hopper")
    found = {place for cluster in find_clusters(Device["CUDA"]) for place in cluster}
    assert 0.8 * target.processors <= len(found) <= target.processors
