"""CUDA C and Triton sources to cubins. None of this needs a GPU."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minigrad.codegen.program import Program
from minigrad.dtype import DType
from minigrad.runtime.cuda.versions import INSTALL_ADVICE, check_triton
from minigrad.runtime.errors import CompileError
from minigrad.runtime.loader import binaries


@dataclasses.dataclass(frozen=True)
class Cubin:
    """A compiled kernel, how to launch it, and what the assembler said about it."""

    image: bytes = dataclasses.field(repr=False)
    ptx: str = dataclasses.field(repr=False)
    log: str
    threads: int
    dynamic_shared_bytes: int
    global_scratch_bytes: int = 0  # for each block; Triton builds tensor descriptors there

    @property
    def registers(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        """Local memory: spills, and arrays that could not be kept in registers."""
        return self._figure(r"(\d+) bytes stack frame")

    @property
    def shared_bytes(self) -> int:
        return self._figure(r"(\d+) bytes smem") + self.dynamic_shared_bytes

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name != "image"}
        return json.dumps(fields).encode() + b"\n" + self.image

    @staticmethod
    def from_bytes(data: bytes) -> Cubin:
        fields, _, image = data.partition(b"\n")
        return Cubin(image, **json.loads(fields))


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise CompileError(f"CUDA needs NVRTC ({reason}); {INSTALL_ADVICE}") from None


def _nvrtc_options(capability: int) -> list[str]:
    architecture = "sm_90a" if capability == 90 else f"sm_{capability}"
    options = [f"-arch={architecture}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    if nvrtc_version() >= (12, 4):
        options.append("-minimal")  # leaves out textures and the device runtime, and starts sooner
    if nvrtc_version() >= (12, 9):
        options.append("-no-cache")  # the driver's cache would repeat ours and drop the log
    return options


def _compile_cuda(program: Program, capability: int) -> Cubin:
    options = [option.encode() for option in _nvrtc_options(capability)]
    from cuda.bindings import nvrtc

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(nvrtc, name)(*arguments)
        if status.value:
            raise CompileError(f"{name} failed on {program.name}: {status.name}")
        return results[0] if results else None

    def fetch(part: str) -> bytes:
        data = bytearray(call(f"nvrtcGet{part}Size", unit))
        call(f"nvrtcGet{part}", unit, data)
        return bytes(data)

    unit = call("nvrtcCreateProgram", program.source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status.value:
            raise CompileError(
                f"NVRTC could not compile {program.name} for sm_{capability} ({status.name}):\n"
                + log[:4000]
            )
        ptx = fetch("PTX").rstrip(b"\0").decode()
        return Cubin(fetch("CUBIN"), ptx, log, program.threads, program.scratch_bytes)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _triton_environment() -> dict[str, str]:
    ours = {"TRITON_INTERPRET": "0", "TRITON_DUMP_PTXAS_LOG": "1"}
    return {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_DEFAULT_FP_FUSION": "1", **os.environ, **ours}


def _triton_package() -> Path:
    specification = importlib.util.find_spec("triton")
    if specification is None or specification.origin is None:
        raise CompileError(f"CUDA needs the triton package; {INSTALL_ADVICE}")
    return Path(specification.origin)


def triton_release() -> tuple[int, int]:
    """That of the installed Triton, if it is one that minigrad is tested with."""
    found = re.search(r"__version__ = .(\d+)\.(\d+)", _triton_package().read_text())
    check_triton(release := (int(found[1]), int(found[2])) if found else (0, 0))
    return release


@functools.cache
def triton_version() -> str:
    """Identifies the installed Triton and its settings, without the time it takes to import it."""
    triton_release()
    package = _triton_package()
    release = re.findall(r"__version__ = .*", package.read_text())
    build = sorted(file.stat().st_size for file in package.parent.glob("_C/libtriton*.so"))
    settings = sorted(
        (name, value)
        for name, value in _triton_environment().items()
        if name.startswith(("TRITON_", "PTXAS_", "DISABLE_LLVM", "DISABLE_PTXAS", "DISABLE_MMA"))
    )
    return f"{release} {build} {settings}"


class _TritonWorker:
    """The caller's end of triton_worker.py. Each compiling thread borrows one."""

    idle: list[_TritonWorker] = []

    def __init__(self) -> None:
        script = Path(__file__).with_name("triton_worker.py")
        # -P keeps this folder's modules, which could hide a package, off the worker's path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-B", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_triton_environment(), "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )

    @classmethod
    def ask(cls, request: tuple[Any, ...]) -> dict[str, Any] | str:
        """The fields of a `Cubin`, or the reason why there is none."""
        while True:
            try:
                worker, is_new = cls.idle.pop(), False
            except IndexError:
                worker, is_new = cls(), True
            assert worker.process.stdin is not None and worker.process.stdout is not None
            try:
                pickle.dump(request, worker.process.stdin)
                worker.process.stdin.flush()
                reply = pickle.load(worker.process.stdout)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                worker.stop()
                if is_new:  # an old one may simply have left for lack of work
                    return f"the compiler's process ended with status {worker.process.returncode}"
            except BaseException:
                worker.stop()
                raise
            else:
                cls.idle.append(worker)
                return reply

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()

    @classmethod
    def stop_idle(cls) -> None:
        while cls.idle:
            cls.idle.pop().stop()


atexit.register(_TritonWorker.stop_idle)
os.register_at_fork(after_in_child=_TritonWorker.idle.clear)


def triton_pointer_type(dtype: DType) -> str:
    if dtype.is_fp8:  # its bits: Triton has no e4m3 for GPUs before sm_89
        return "*u8"
    if dtype.name in ("bool", "bfloat16"):
        return "*i1" if dtype.name == "bool" else "*bf16"
    return f"*{'fp' if dtype.is_float else dtype.kind}{8 * dtype.itemsize}"


def _compile_triton(program: Program, capability: int) -> Cubin:
    types = [triton_pointer_type(dtype) for dtype in program.parameters]
    shape = capability, program.threads // 32, program.stages
    reply = _TritonWorker.ask((program.name, program.source, types, *shape))
    if isinstance(reply, str):
        raise CompileError(f"Triton could not compile {program.name} for sm_{capability}: {reply}")
    return Cubin(**reply)


class CUDACompiler:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def key(self, program: Program) -> str:
        settings: tuple[Any, ...]
        if program.language == "triton":
            settings = triton_version(), program.parameters, program.stages
        else:
            settings = nvrtc_version(), _nvrtc_options(self.capability), program.scratch_bytes
        launch = self.capability, program.name, program.threads, program.resident
        return f"cubin 3\n{settings}\n{launch}\n{program.source}"

    def compile(self, program: Program) -> bytes:
        build = _compile_triton if program.language == "triton" else _compile_cuda
        return build(program, self.capability).to_bytes()


def compile_cubins(programs: Sequence[Program], capability: int) -> list[Cubin]:
    """The programs compiled for, say, capability 90: in parallel, and through the disk cache."""
    compiler = CUDACompiler(capability)
    keys = [compiler.key(program) for program in programs]
    built = dict(binaries(compiler, dict(zip(keys, programs, strict=True))))
    return [Cubin.from_bytes(built[key]) for key in keys]


def compile_cubin(program: Program, capability: int) -> Cubin:
    return compile_cubins([program], capability)[0]
