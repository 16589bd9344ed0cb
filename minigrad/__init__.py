"""minigrad: lazy tensors, compiled into fused kernels for CUDA or the CPU."""

from minigrad import nn
from minigrad.custom import CustomKernel
from minigrad.device import Device
from minigrad.dtype import dtypes
from minigrad.engine import debug as _debug  # noqa: F401 (it follows its settings)
from minigrad.engine.jit import TinyJit
from minigrad.engine.scalars import Variable
from minigrad.helpers import Context, GlobalCounters, getenv
from minigrad.profiling import Profile
from minigrad.tensor import Tensor

__all__ = [
    *("Context", "Device", "GlobalCounters", "Profile", "Tensor", "TinyJit", "Variable"),
    *("CustomKernel", "dtypes", "getenv", "nn"),
]
