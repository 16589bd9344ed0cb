"""CUDA C on the host: compiled against emulator_shim.h, and run by emulator_runtime.cpp."""

import ctypes
import dataclasses
import functools
import os
import re
from pathlib import Path

import numpy as np

from minigrad.codegen.program import Program
from minigrad.runtime.cpu.compiler import CCompiler, find_compiler, load_library
from minigrad.runtime.errors import DeviceError
from minigrad.runtime.loader import Loader

_SHIM = Path(__file__).with_name("emulator_shim.h").read_text()
_FLAGS = """-std=gnu++17 -w -shared -fPIC -pipe -fwrapv -fno-strict-aliasing -fno-math-errno
    -fsigned-char -fno-exceptions -fno-threadsafe-statics -fno-gnu-unique -fcf-protection=none
    -U_FORTIFY_SOURCE -nostdlib""".split()
# The kernel flavour of the address sanitizer calls a hook for each access, and needs no library.
_CHECKS = """-O1 -fvisibility=hidden -fsanitize=kernel-address,alignment,bounds-strict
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
    source = source.replace('#include "emulator_shim.h"', _SHIM)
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
    def key(self, program):
        return super().key(self._for_host(program))

    def compile(self, program):
        return super().compile(self._for_host(program))

    @staticmethod
    def _for_host(program):
        body = _DYNAMIC_SHARED.sub(r"\2 *const \3 = (\2 *)emulator_dynamic_shared", program.source)
        export = f"EMULATOR_EXPORT({program.name}, {len(program.parameters)})"
        return dataclasses.replace(program, source=f"{_SHIM}\n#line 1\n{body}\n{export}\n")


def _load(program, binary):
    _runtime()
    return ctypes.cast(load_library(program.name, binary).emulator_kernel, ctypes.c_void_p)


kernels = Loader(_KernelCompiler(_CHECKS), _load)


def run(program, addresses, ranges):
    bound = re.search(r"__launch_bounds__\((\d+)", program.source)
    if bound and program.threads > int(bound[1]):
        raise DeviceError(f"{program.name}: {program.threads} threads exceed {bound[0]})")
    slots, grid = np.array(addresses, np.uint64), np.array(program.grid, np.uint32)
    memory = slots.ctypes.data, len(slots), ranges.ctypes.data, len(ranges)
    shape = grid.ctypes.data, program.threads, program.scratch_bytes
    if fault := _runtime()(kernels[program], *memory, *shape):
        raise DeviceError(f"{program.name}: {fault.decode()}")
