"""Shows the devices, the compilers and the cache, and what is missing."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrad import Device
from minigrad.distributed import nccl
from minigrad.helpers import cache_folder
from minigrad.runtime.allocator import format_bytes
from minigrad.runtime.cpu.compiler import CCompiler
from minigrad.runtime.cuda.compiler import nvrtc_version, triton_version
from minigrad.runtime.cuda.driver import gpu_count


def add_arguments(parser: ArgumentParser) -> None:
    """It has none."""


def _version(package: str, extra: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(f'run `pip install ".{extra}"` in minigrad\'s folder') from None


def _minigrad() -> str:
    versions = [each.version for each in importlib.metadata.distributions(name="minigrad")]
    return f"{(versions or ['a checkout'])[0]} in {Path(__file__).parents[2]}"


def _default_device() -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the GPU's own line gives the reason
        return Device.DEFAULT


def _device(name: str) -> str:
    backend: Any = Device[name]
    target, (free, total) = backend.target, map(format_bytes, backend.memory_info())
    if target.kind == "cpu":
        about = (
            f"{platform.machine()}, {target.processors} threads, {target.vector_bytes}-byte vectors"
        )
    else:
        about = f"sm_{target.capability}, {target.processors} multiprocessors"
        about += f", CUDA {backend.driver.release[0]}"
    return f"{about}, {free} of {total} free"


def _c_compiler() -> str:
    path = CCompiler().command[0]
    result = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30)
    return f"{path}: {(result.stdout.splitlines() or ['unknown version'])[0]}"


def _triton() -> str:
    triton_version()
    return _version("triton", "[cuda]")


def _mpi() -> str:
    version = _version("mpi4py", "[distributed]")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (launcher := shutil.which("mpiexec", path=path)):
        raise RuntimeError("there is no mpiexec; run `pip install mpich`")
    return f"mpi4py {version}, {launcher}"


def _cache() -> str:
    folder, sizes = cache_folder(), []
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                sizes.append(os.path.getsize(os.path.join(parent, name)))
            except OSError:  # another process is writing it
                continue
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    state = "" if os.access(nearest, os.W_OK) else "; it is read-only, so set MINIGRAD_CACHE"
    return f"{folder}: {len(sizes)} files, {format_bytes(sum(sizes))}{state}"


def _show(title: str, describe: Callable[..., Any], *arguments: Any) -> None:
    try:
        text = describe(*arguments)
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        text = "missing: " + " ".join(str(error).split()).removeprefix(f"{title}: ")
    print(f"{title:15}{text}")


def run(arguments: Namespace) -> None:
    _show("minigrad", _minigrad)
    _show("Python", platform.python_version)
    _show("default device", _default_device)
    for name in ("CPU", "CUDA", *(f"CUDA:{number}" for number in range(1, gpu_count()))):
        _show(name, _device, name)
    _show("C compiler", _c_compiler)
    _show("NVRTC", lambda: ".".join(map(str, nvrtc_version())))
    _show("Triton", _triton)
    _show("PyCUDA", _version, "pycuda", "[pycuda]")
    _show("MPI", _mpi)
    _show("NCCL", lambda: nccl.library()._name)
    _show("cache", _cache)
