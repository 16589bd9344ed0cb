"""The benchmarks of quantizing and of quantized layers, and the Llama benchmark's 4-bit peer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.llama import assert_close
from support.quant import normal

from minigrad import Tensor
from minigrad.helpers import SettingError
from minigrad.quant import Int4WeightOnlyConfig

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_peers_int4_layer_is_ours(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from llama_peer import Int4Linear

    weight, x = normal(64, 256), normal(3, 256, seed=1)
    ours = Tensor(x) @ Int4WeightOnlyConfig().quantize(Tensor(weight)).T
    # PyTorch's kernel for GPUs takes only bfloat16.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float)
    layer = Int4Linear(torch.tensor(weight, device=device))
    layer.grids = layer.grids.to(dtype)
    theirs = layer(torch.tensor(x).to(device, dtype)).float().cpu().numpy()
    assert_close(ours, theirs, 1e-5 if device == "cpu" else 2e-2)


def test_the_peer_refuses_a_type_that_its_gpu_kernel_lacks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("QUANT", "int4")
    from llama_cases import peer_is_quantized

    assert peer_is_quantized(True, "bfloat16") and peer_is_quantized(False, "float32")
    with pytest.raises(SettingError, match="DEFAULT_FLOAT: .* not float16"):
        peer_is_quantized(True, "float16")


def test_each_kernel_is_timed_and_agrees(monkeypatch):
    settings = {"SIZE": "128", "ROWS": "1,4", "COPIES": "2", "CNT": "1"}
    for name, value in {**settings, "KERNELS": "default,dequantize"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, BENCHMARKS / "quantized_linear.py"]
    rows = re.findall(
        r"M=(\d+) +(\w+) +(\S+) us, (\S+) dB", subprocess.check_output(command, text=True)
    )
    assert [row[:2] for row in rows] == [(m, k) for m in "14" for k in ("default", "dequantize")]
    assert all(float(time) > 0 and float(decibels) > 50 for *_, time, decibels in rows)


@pytest.mark.parametrize("method", ["hqq4", pytest.param("gptq", marks=pytest.mark.slow)])
def test_quantizing_is_timed_by_block(monkeypatch, method):
    for name, value in {"MODEL": "TINY", "BS": "4", "SEQ_LEN": "64", "QUANT": method}.items():
        monkeypatch.setenv(name, value)
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "quantize_llama.py"], text=True)
    names, times = zip(*re.findall(r"(.+): (\S+) s", printed), strict=True)
    assert names == ("model.layers.0", "model.layers.1", "in all")
    assert 0 < float(times[0]) <= float(times[2])
