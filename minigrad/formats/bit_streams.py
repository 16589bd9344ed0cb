"""Small whole numbers end to end in int32 words, lowest bit first, as other projects pack them."""

from __future__ import annotations

import numpy as np

from minigrad.dtype import dtypes
from minigrad.formats.lazy_array import LazyArray
from minigrad.formats.packed_array import covering
from minigrad.helpers import ceil_div
from minigrad.tensor import Tensor


def read(
    streams: LazyArray,
    axis: int,
    bits: int,
    kept: range,
    device: str,
    places: Tensor | None = None,
    added: int = 0,
) -> Tensor:
    """A row for each stream along `axis`, of its values `kept`.

    `places` picks among those, counting from the first. Each word has `added` added to it first.
    """
    part = streams.run(axis, covering(range(kept.start * bits, kept.stop * bits), 32))

    def fetch() -> np.ndarray:
        words = part.read().view(np.uint32)
        return words + np.uint32(added) if added else words

    words = LazyArray(dtypes.uint32.numpy, part.shape, fetch).tensor(device=device)
    words = words if axis else words.T
    places = Tensor.arange(len(kept), device=words.device) if places is None else places
    starts = places * bits + skipped if (skipped := kept.start * bits % 32) else places * bits
    word, shift = starts // 32, (starts % 32).cast(dtypes.uint32)
    values = words[:, word] >> shift
    if 32 % bits:  # a value may go on into the next word
        values = values | words[:, (word + 1).minimum(words.shape[1] - 1)] << 32 - shift
    return (values & (1 << bits) - 1).cast(dtypes.uint8)


def write(values: np.ndarray, bits: int) -> np.ndarray:
    """Each row as a stream of bits in int32 words."""
    rows, count = values.shape
    runs = np.pad(values, ((0, 0), (0, -count % 32))).reshape(rows, -1, 32)
    words = np.zeros((*runs.shape[:2], bits + 1), np.uint32)
    for place in range(32):
        word, shift = divmod(place * bits, 32)
        words[..., word] |= runs[..., place].astype(np.uint32) << shift
        if shift + bits > 32:
            words[..., word + 1] |= runs[..., place] >> 32 - shift
    return words[..., :bits].reshape(rows, -1)[:, : ceil_div(count * bits, 32)].view(np.int32)
