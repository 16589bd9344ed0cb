"""Times quantizing a Llama that is already on the device.

    QUANT=hqq4 python benchmarks/quantize_llama.py
    QUANT=gptq LAYERS=3 python benchmarks/quantize_llama.py

Settings: QUANT (hqq4; as in the Llama benchmark, or gptq with its defaults), MODEL, LAYERS and
DEFAULT_FLOAT (as there), BS and SEQ_LEN (GPTQ's calibration: 128 rows of 2048 random tokens).
"""

from __future__ import annotations

import time

import llama
import quantized_linear
import spot_check
import workloads

from minigrad import Context, Device, Tensor, getenv
from minigrad.quant import GPTQConfig, quantize_


def main() -> bool:
    dtype = workloads.float_types("HALF" if Device.DEFAULT.startswith("CUDA") else "FLOAT32")[0]
    shape, spec = (
        (workloads.count("BS", 128), workloads.count("SEQ_LEN", 2048)),
        getenv("QUANT", "hqq4"),
    )
    config = None if spec.lower() == "gptq" else quantized_linear.config(spec)
    ends: dict[str, float] = {}

    def note(name: str, *_: Tensor) -> None:
        Device.default.synchronize()
        ends[".".join(name.split(".")[:3])] = time.perf_counter()

    with Context(DEFAULT_FLOAT="FLOAT32"):
        model = llama.load(dtype, "")
        rows = llama.random_prompts(model, *shape)[:, None]
        with workloads.timing():
            start = time.perf_counter()
            quantize_(model, config or GPTQConfig(calibration=list(rows)), report=note)
            took = time.perf_counter() - start
        times = [start, *ends.values()]
        for block, begin, end in zip(ends, times, times[1:], strict=False):
            print(f"{block}: {end - begin:.2f} s", flush=True)
        model = llama.load(dtype, "")
        with spot_check.checked():  # every block has the first one's kernels
            config = config or GPTQConfig(calibration=list(rows))
            quantize_(model, config, lambda _, name: ".layers.0." in name)
    print(f"in all: {took:.2f} s")
    return True


if __name__ == "__main__":
    workloads.run_main(main)
