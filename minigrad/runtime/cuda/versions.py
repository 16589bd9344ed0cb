"""The drivers and compilers that minigrad works with, and what to do about others."""

from __future__ import annotations

from minigrad.runtime.errors import CompileError, DeviceError

Version = tuple[int, int]

INSTALL_ADVICE = (
    'run `pip install ".[cuda]"` in minigrad\'s folder, or ".[cuda12]" if the driver is older '
    "than release 580"
)
_OLDEST_DRIVER = (12, 0)
# The releases of Triton that are tested, each with the first GPUs that it assembles for with
# CUDA 13's ptxas. setup.py has the same bounds.
TRITONS = {(3, 6): None, (3, 7): 100, (3, 8): 100, (3, 9): 90}


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def driver_version(encoded: int) -> Version:
    """The version of CUDA that a driver supports, unless it is too old."""
    version = encoded // 1000, encoded % 1000 // 10
    if version < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {_dotted(version)}, and minigrad needs "
            f"{_dotted(_OLDEST_DRIVER)}; update the driver to release 525 or later"
        )
    return version


def check_triton(triton: Version) -> None:
    if triton not in TRITONS:
        raise CompileError(
            f"Triton {_dotted(triton)} is installed, and minigrad is tested with "
            f"{_dotted(min(TRITONS))} to {_dotted(max(TRITONS))}; {INSTALL_ADVICE}"
        )


def check_compilers(driver: Version, nvrtc: Version, triton: Version, capability: int) -> None:
    """A driver loads only what a compiler of its own major version, or an older one, has made."""
    supported = f"the NVIDIA driver supports CUDA {_dotted(driver)}"
    if nvrtc[0] > driver[0]:
        # The two packages have different names, so installing one leaves the other in place.
        raise CompileError(
            f"{supported}, but NVRTC {_dotted(nvrtc)} is loaded; run `pip uninstall "
            'nvidia-cuda-nvrtc`, then `pip install ".[cuda12]"` in minigrad\'s folder'
        )
    if driver[0] < 13 and (first := TRITONS[triton]) and capability >= first:
        raise CompileError(
            f"{supported}, but Triton {_dotted(triton)} compiles for sm_{capability} with CUDA 13; "
            'run `pip install ".[cuda12]"` in minigrad\'s folder'
        )
