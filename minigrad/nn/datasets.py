"""Small image data sets, downloaded once. Each gives training images, their labels, test images
and their labels, as bytes. Images are [count, channels, height, width]."""

from __future__ import annotations

import math

import numpy as np

from minigrad.helpers import fetch
from minigrad.nn.state import tar_extract
from minigrad.tensor import Tensor

__all__ = ["cifar", "mnist"]

MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"
FASHION_MNIST = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
)
CIFAR = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"


def _idx(url: str, rank: int) -> np.ndarray:
    """A file of the IDX format: a mark, the sizes, and the elements."""
    data, start = (path := fetch(url, gunzip=True)).read_bytes(), 4 + 4 * rank
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != start + math.prod(shape):
        raise ValueError(f"mnist: {path}, from {url}, is not a whole IDX file of {rank} axes")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def mnist(device: str | None = None, fashion: bool = False) -> tuple[Tensor, ...]:
    """Handwritten digits of 28 by 28 pixels (LeCun et al.), or clothes (Xiao et al.)."""
    folder, arrays = FASHION_MNIST if fashion else MNIST, []
    for part in ("train", "t10k"):
        arrays.append(_idx(f"{folder}{part}-images-idx3-ubyte.gz", 3)[:, None])
        arrays.append(_idx(f"{folder}{part}-labels-idx1-ubyte.gz", 1))
    return tuple(Tensor(each, device) for each in arrays)


def cifar(device: str | None = None) -> tuple[Tensor, ...]:
    """CIFAR-10 (Krizhevsky): photographs of 32 by 32 pixels."""
    files, arrays = tar_extract(fetch(CIFAR, gunzip=True)), []
    for names in ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]):
        batches = [files[f"cifar-10-batches-bin/{name}.bin"].numpy() for name in names]
        records = np.concatenate(batches).reshape(-1, 1 + 3 * 32 * 32)  # a label, then pixels
        arrays += [records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]]
    return tuple(Tensor(each, device) for each in arrays)
