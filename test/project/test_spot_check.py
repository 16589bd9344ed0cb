"""A benchmark reports no time for kernels that are wrong."""

import dataclasses
import importlib

import pytest
import support.bert  # noqa: F401 (it puts the benchmarks on the path)
from support.emulator import targeting

from minigrad import Device, Tensor
from minigrad.codegen import edges

spot_check = importlib.import_module("spot_check")


def layer(dtype):
    x, weight, table = (
        Tensor.randn(*shape, dtype=dtype).realize() for shape in ((2, 70, 24), (40, 24), (9, 24))
    )
    with Tensor.train():
        hidden = ((x + table[Tensor.arange(70) % 9]).layernorm() @ weight.T).gelu().dropout(0.1)
        mixed = hidden.scaled_dot_product_attention(hidden, hidden.pad((0, 3)), is_causal=True)
    return [mixed, *mixed[:, 1:].float().square().sum().gradient(x, weight, table)]


@pytest.mark.parametrize("device, dtype", [("CPU", "float32"), ("CUDA", "bfloat16")])
def test_right_kernels_pass(gpu, device, dtype):
    with targeting(device, Device[device].target), spot_check.checked():
        Tensor.realize(*layer(dtype))


def test_a_few_wrong_elements_at_an_edge_are_found(monkeypatch):
    """A row's last elements are left out of its sum."""
    monkeypatch.setattr(edges, "has_rest", lambda limit, size: False)
    # Another target, so that no other test is given this kernel.
    with targeting("CPU", dataclasses.replace(Device["CPU"].target, capability=-1)):
        left, right = Tensor.randn(50, 131).realize(), Tensor.randn(37, 131).realize()
        with pytest.raises(spot_check.WrongValues, match=r"dot_50x37x131 is wrong in \d+ of"):
            with spot_check.checked():
                (left @ right.T).realize()
