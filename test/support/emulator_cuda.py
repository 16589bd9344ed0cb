"""CUDA C on the host: compiled against emulator_shim.h, and run by emulator_runtime.cpp."""

import ctypes
import dataclasses
import functools
import os
import re
from array import array
from pathlib import Path

import numpy as np

from minigrad.codegen.program import Program
from minigrad.runtime.cpu.compiler import CCompiler, find_compiler, load_library
from minigrad.runtime.cuda.tensor_maps import address_of, aligned_words
from minigrad.runtime.errors import DeviceError
from minigrad.runtime.loader import Loader

_SHIM = Path(__file__).with_name("emulator_shim.h").read_text()
_HOPPER = Path(__file__).with_name("emulator_hopper.h").read_text()
_FLAGS = """-std=gnu++17 -w -shared -fPIC -pipe -fwrapv -fno-strict-aliasing -fno-math-errno
    -fsigned-char -fno-exceptions -fno-threadsafe-statics -fno-gnu-unique -fcf-protection=none
    -U_FORTIFY_SOURCE -nostdlib""".split()
# The kernel flavour of the address sanitizer calls a hook for each access, and needs no library.
_CHECKS = """-Og -fvisibility=hidden -fsanitize=kernel-address,alignment,bounds-strict
    -fsanitize=integer-divide-by-zero --param=asan-instrumentation-with-call-threshold=0""".split()
_DYNAMIC_SHARED = re.compile(
    r"extern\s+((?:__shared__\s+|__align__\(\d+\)\s*)+)([\w\s]+?)\s+(\w+)\s*\[\s*\]"
)


class _Compiler(CCompiler):
    language = "c++"
    libraries = ("-lm", "-lc", "-lgcc")

    def __init__(self, flags):
        self.flags = flags

    @functools.cached_property
    def command(self):
        return [*find_compiler("EMULATOR_CXX", ["g++"]), *_FLAGS, *self.flags]


@functools.cache
def _runtime():
    source = Path(__file__).with_name("emulator_runtime.cpp").read_text()
    source = re.sub(
        r'#include "(.*)"', lambda m: Path(__file__).with_name(m[1]).read_text(), source
    )
    program = Program("emulator_runtime", "c", source, (), (1, 1, 1))
    compiler = _Compiler(["-O2", "-fno-semantic-interposition"])
    library = Loader(compiler, lambda _, binary: load_library(program.name, binary))[program]
    ctypes.CDLL(library._name, os.RTLD_GLOBAL | os.RTLD_NOLOAD)  # kernels link to its hooks
    pointer, number = ctypes.c_void_p, ctypes.c_long
    launch = library.emulator_launch
    launch.argtypes = pointer, pointer, number, pointer, number, pointer, number, number
    launch.restype = ctypes.c_char_p
    return launch


class _KernelCompiler(_Compiler):
    libraries = ("-lgcc",)  # the runtime brings the others, and to link them is a fifth of the time

    def key(self, program):
        return super().key(self._for_host(program))

    def compile(self, program):
        return super().compile(self._for_host(program))

    @staticmethod
    def _for_host(program):
        own = r"\2 *const \3 = (\2 *)emulator_dynamic_shared"
        body, words = _DYNAMIC_SHARED.sub(own, program.source), 16 * len(program.maps)
        export = (
            f"EMULATOR_EXPORT({program.name}, {words + len(program.parameters) + program.seated})"
        )
        shim = _SHIM + _HOPPER * ("struct Channel" in program.source)
        return dataclasses.replace(program, source=f"{shim}\n#line 1\n{body}\n{export}\n")


def _load(program, binary):
    _runtime()
    return ctypes.cast(load_library(program.name, binary).emulator_kernel, ctypes.c_void_p)


kernels = Loader(_KernelCompiler(_CHECKS), _load)


def _tensor_map(program, layout, addresses):
    """As emulator_hopper.h has it, if the driver would accept it."""
    address, itemsize = addresses[layout.parameter], program.parameters[layout.parameter].itemsize
    aligned = not any(each % 16 for each in (address, *layout.strides))
    sized = all(0 < size <= 1 << 32 for size in layout.sizes) and 0 < layout.box[1] <= 256
    if not (aligned and sized and layout.box[0] * itemsize == 128):
        raise DeviceError(f"{program.name}: the copy engine cannot take {layout} at {address:#x}")
    return [address, itemsize, *layout.sizes, *layout.strides, *layout.box, *[0] * 7]


def run(program, addresses, ranges):
    bound = re.search(r"__launch_bounds__\((\d+)", program.source)
    if bound and program.threads > int(bound[1]):
        raise DeviceError(f"{program.name}: {program.threads} threads exceed {bound[0]})")
    words = [word for each in program.maps for word in _tensor_map(program, each, addresses)]
    slots, grid = aligned_words(len(words) + len(addresses) + 1), np.array(program.grid, np.uint32)
    slots[:-1] = array("Q", (*words, *addresses))
    memory = address_of(slots), len(slots) - 1, ranges.ctypes.data, len(ranges)
    shape = grid.ctypes.data, program.threads, program.scratch_bytes
    if fault := _runtime()(kernels[program], *memory, *shape):
        raise DeviceError(f"{program.name}: {fault.decode()}")
