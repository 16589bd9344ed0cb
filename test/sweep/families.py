"""Which kind of case each number is."""

import random

from . import extents, operations, whole_models

# Cases in each hundred. Those that compile many kernels are few.
SHARES = {
    operations.dot: 21,
    operations.batched_dot: 5,
    operations.indexed_dot: 5,
    operations.rows: 18,
    operations.quantized: 13,
    operations.attention: 12,
    operations.convolution: 6,
    operations.images: 4,
    operations.lines: 3,
    extents.varying_layer: 5,
    extents.varying_attention: 5,
    whole_models.whole_model: 2,
    whole_models.decoding: 1,
}
_ORDER = [family for family, share in SHARES.items() for _ in range(share)]
random.Random(0).shuffle(_ORDER)


def family_of(number):
    return _ORDER[number % len(_ORDER)]


def turn_of(number):
    rounds, place = divmod(number, len(_ORDER))
    return rounds * SHARES[_ORDER[place]] + _ORDER[:place].count(_ORDER[place])
