"""The functions that a config's `hidden_act` can name."""

from __future__ import annotations

from collections.abc import Callable

from minigrad import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu", "gelu_python"), lambda x: x.gelu(approximate="none")),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Tensor.gelu),
    "quick_gelu": Tensor.quick_gelu,
    "relu": Tensor.relu,
    **dict.fromkeys(("silu", "swish"), Tensor.silu),
    "tanh": Tensor.tanh,
}
