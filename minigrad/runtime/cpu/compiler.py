"""The system C compiler, and loading what it makes."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from minigrad.codegen.program import Program
from minigrad.helpers import cache_folder, getenv
from minigrad.runtime.errors import CompileError

_FLAGS = """-O2 -ftree-vectorize -fopenmp-simd -fno-math-errno -fno-trapping-math -fwrapv
    -fno-strict-aliasing -Werror=implicit-function-declaration -shared -fPIC -pipe""".split()
# Kernels need no start-up code or unwind tables. Packed segments halve the memory mappings that
# each takes, of which a process may have only 65,530.
_LINUX_FLAGS = """-nostartfiles -fno-asynchronous-unwind-tables -fno-semantic-interposition
    -Wl,-z,noseparate-code,-z,norelro,-Bsymbolic""".split()
_ADVICE = "install one (`apt install gcc`, `dnf install gcc` or `xcode-select --install`) or set CC"


@functools.cache
def processor_description() -> str:
    """The model and the features of this CPU, which decide what `-march=native` means."""
    wanted = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "isa")
    lines = []
    try:
        with open("/proc/cpuinfo") as file:
            while line := file.readline().strip():  # the first processor ends at a blank line
                if line.partition(":")[0].strip() in wanted:
                    lines.append(line)
    except OSError:
        pass
    return "\n".join([platform.machine(), *(lines or [platform.node()])])


def vector_bytes() -> int:
    features = processor_description().split()
    return 64 if "avx512f" in features else 32 if "avx" in features else 16


def has_bfloat16_pairs() -> bool:
    """Intel's processors have the instruction too, but run float32's twice as fast."""
    return {"avx512_bf16", "AuthenticAMD"} <= set(processor_description().split())


def _machine_flags() -> list[str]:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return ["-mcpu=native", "-fsigned-char"]
    # GCC 12 can put an array below the stack pointer unaligned, and then store to it as aligned.
    flags = ["-march=native", "-mno-red-zone"]
    return [*flags, *(["-mprefer-vector-width=512"] if vector_bytes() == 64 else [])]


def find_compiler(setting: str, names: Sequence[str]) -> list[str]:
    """The command in the environment variable `setting`, or the first of `names` on the path."""
    chosen = getenv(setting, "")
    for name, *options in [shlex.split(chosen)] if chosen else [[name] for name in names]:
        if path := shutil.which(name):
            return [path, *options]
    tried = f"{setting}={chosen!r}" if chosen else ", ".join(names)
    raise CompileError(f"no C compiler was found (tried {tried}); {_ADVICE}")


class CCompiler:
    """Compiles a program's source to a shared library for this CPU."""

    language = "c"
    libraries: Sequence[str] = ("-lm",)

    @functools.cached_property
    def command(self) -> list[str]:
        system = _LINUX_FLAGS if sys.platform == "linux" else []
        return [*find_compiler("CC", ("cc", "gcc", "clang")), *_FLAGS, *_machine_flags(), *system]

    @functools.cached_property
    def _toolchain(self) -> str:
        # The executable's size and date stand for its version, which only running it would tell.
        path = os.path.realpath(self.command[0])
        status = os.stat(path)
        identity = path, status.st_size, status.st_mtime_ns, self.command, self.libraries
        return f"{identity}\n{platform.libc_ver()}\n{processor_description()}"

    def key(self, program: Program) -> str:
        return f"{self._toolchain}\n{program.name}\n{program.source}"

    def compile(self, program: Program) -> bytes:
        with tempfile.TemporaryDirectory(prefix="minigrad-") as folder:
            output = Path(folder, "kernel.so")
            command = [*self.command, "-x", self.language, "-", "-o", str(output), *self.libraries]
            try:
                result = subprocess.run(command, input=program.source.encode(), capture_output=True)
            except OSError as error:
                raise CompileError(f"cannot run {command[0]}: {error}; {_ADVICE}") from None
            if result.returncode or not output.exists():
                messages = result.stderr.decode(errors="replace")[:4000]
                raise CompileError(f"{command[0]} could not compile {program.name}:\n{messages}")
            return output.read_bytes()


def load_library(name: str, binary: bytes) -> ctypes.CDLL:
    """Loads from a private file, so that nothing done to the cache can touch running code."""
    problems = []
    # The temporary folder may be mounted without the right to execute.
    for folder in (tempfile.gettempdir(), cache_folder()):
        # The system takes a path that it has seen before for the same library.
        prefix = f"minigrad-{os.urandom(8).hex()}"
        try:
            with tempfile.NamedTemporaryFile(prefix=prefix, suffix=".so", dir=folder) as file:
                file.write(binary)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            problems.append(str(error))
    raise CompileError(f"cannot load the compiled kernel {name}: {'; '.join(problems)}")
