"""Encodes the descriptions of matrices that Hopper's copy engine reads."""

from __future__ import annotations

import ctypes
import functools
from array import array

from minigrad.codegen.program import TensorMap
from minigrad.runtime.cuda.driver import Driver, library
from minigrad.runtime.errors import DeviceError

MAP_WORDS, MAP_ALIGNMENT = 16, 64
MAP_PADDING = -0x210 % MAP_ALIGNMENT  # Hopper's arguments start there in constant memory
_TYPES = {1: 0, 2: 1, 4: 7}  # by size: uint8, uint16, and float32, which may be added to
_SWIZZLE_128_BYTES, _PROMOTE_256_BYTES = 3, 3


def aligned_words(count: int) -> memoryview:
    """Zeros of 64 bits, where a map may start."""
    room = array("Q", bytes(8 * count + MAP_ALIGNMENT))
    skipped = -room.buffer_info()[0] % MAP_ALIGNMENT // 8
    return memoryview(room)[skipped : skipped + count]


def address_of(words: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(words))


@functools.lru_cache(4096)  # a jitted function's arguments keep returning to the same addresses
def encoded(driver: Driver, layout: TensorMap, itemsize: int, address: int) -> memoryview:
    result = aligned_words(MAP_WORDS)
    lists = [array("Q", layout.sizes), array("Q", layout.strides)]
    lists += [array("I", (*layout.box, 1)), array("I", (1, 1, 1))]
    pointers = map(ctypes.c_void_p, (address, *(each.buffer_info()[0] for each in lists)))
    options = 0, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES, 0
    with driver.current():  # through ctypes, since PyCUDA lacks it
        status = library().cuTensorMapEncodeTiled(
            ctypes.c_void_p(address_of(result)), _TYPES[itemsize], 3, *pointers, *options
        )
    if status:
        raise DeviceError(f"cuTensorMapEncodeTiled: error {status} for {layout} at {address:#x}")
    return result
