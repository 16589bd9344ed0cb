"""minigrad: lazy tensors, compiled into fused kernels for CUDA or the CPU."""

from minigrad import nn
from minigrad.device import Device
from minigrad.dtype import dtypes
from minigrad.engine.jit import TinyJit
from minigrad.engine.scalars import Variable
from minigrad.helpers import Context, GlobalCounters, getenv
from minigrad.tensor import Tensor

__all__ = [
    *("Context", "Device", "GlobalCounters", "Tensor", "TinyJit", "Variable"),
    *("dtypes", "getenv", "nn"),
]
