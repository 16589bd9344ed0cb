"""minigrad: lazy tensors, compiled into fused kernels for CUDA or the CPU."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform not in ("linux", "darwin"):
    raise ImportError(f"minigrad runs on Linux and macOS, not {sys.platform}; try WSL 2")

from minigrad import moved as _moved  # noqa: F401 (it keeps old import paths working)
from minigrad.compat import function
from minigrad.device import Device
from minigrad.dtype import dtypes
from minigrad.engine import debug as _debug  # noqa: F401 (it follows its settings)
from minigrad.engine import forking as _forking  # noqa: F401 (it makes forks safe)
from minigrad.helpers import BEAM, PROFILE, Context, GlobalCounters, fetch, getenv
from minigrad.ir.symbol import Symbol as UOp  # noqa: F401 (tinygrad's name for it)
from minigrad.ir.symbol import Variable
from minigrad.jit import TinyJit
from minigrad.tensor import Tensor
from minigrad.tensor.autograd import checkpoint

if TYPE_CHECKING:
    from minigrad import nn
    from minigrad.custom import CustomKernel
    from minigrad.profiling import Profile

__version__ = "0.2.0"
__all__ = [
    "BEAM",
    "Context",
    "CustomKernel",
    "Device",
    "GlobalCounters",
    "Profile",
    "Tensor",
    "TinyJit",
    "Variable",
    "checkpoint",
    "dtypes",
    "fetch",
    "function",
    "getenv",
    "nn",
]
# These are imported on first use.
_HOMES = {
    "nn": "nn",
    "distributed": "distributed",
    "CustomKernel": "custom",
    "Profile": "profiling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
    module = importlib.import_module(f"minigrad.{_HOMES[name]}")
    return module if name == _HOMES[name] else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


def _load_profiler() -> None:
    if PROFILE:
        importlib.import_module("minigrad.profiling")  # it follows the setting from then on


Context.listeners.append(_load_profiler)
_load_profiler()
