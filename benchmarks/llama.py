"""Times Llama's decoding, prefill and first token, and measures its memory.

    PEER=torch python benchmarks/llama.py

Settings: MODEL (7B; a size with random weights, or a name or folder), BS and SEQ_LEN (lists that
pair up; by default 1,16,1 and 125,125,2000), TOKENS (decoded around each position, 50), PREFILL
(lengths; 2048 unless BS or SEQ_LEN is set), LAYERS, CNT (timed runs, 3), TEMPERATURE, TOP_K,
TOP_P, DEFAULT_FLOAT (BFLOAT16 on a GPU), BANDWIDTH (GB/s; a GPU reports its own), PEER, QUANT (as
--quant takes it, such as int4; or ACT_ORDER or a GGUF block type such as Q4_K, with random codes).
"""

from __future__ import annotations

import sys
import time
from pathlib import Path

import llama_cases
import numpy as np
import quantized_linear
import spot_check
import workloads
from llama_cases import Case

from extra.generation import Job, Sampling
from extra.generation.decoder import load_weights
from extra.models.experts import MixtureConfig
from extra.models.llama import LlamaForCausalLM
from minigrad import Context, Device, GlobalCounters, getenv, nn
from minigrad.helpers import SettingError
from minigrad.quant import quantize_


def load(dtype: str, quant: str) -> LlamaForCausalLM:
    """The model with its weights on the device. Random ones are made there, one at a time."""
    if llama_cases.model_name().upper() in llama_cases.SIZES:
        model = LlamaForCausalLM(llama_cases.config(), dtype=dtype)
    else:
        model = LlamaForCausalLM.from_pretrained(llama_cases.model_name(), dtype=dtype)
    if quant:
        quantize_(model, quantized_linear.config(quant))
    load_weights(model)
    Device[model.device].synchronize()
    return model


def peak_bandwidth() -> float:
    """Bytes a second, or 0 if unknown."""
    if getenv("BANDWIDTH", 0.0) or not Device.DEFAULT.startswith("CUDA"):
        return getenv("BANDWIDTH", 0.0) * 1e9
    from cuda.bindings import driver

    device = driver.cuDeviceGet(int(Device.DEFAULT.partition(":")[2] or 0))[1]
    kinds = driver.CUdevice_attribute
    kilohertz, bits = (
        driver.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), device)[1] or 0
        for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    return 2 * kilohertz * 1e3 * bits / 8


def random_prompts(model: LlamaForCausalLM, batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, model.config.vocab_size, (batch, length))


def measure_decoding(model: LlamaForCausalLM, case: Case) -> dict[str, float]:
    prompts = random_prompts(model, case.batch, case.prompt)
    settings = getenv("TEMPERATURE", 0.0), getenv("TOP_K", 0), getenv("TOP_P", 1.0)
    sampling = Sampling(*settings, seed=0)

    def run(streamed: bool) -> tuple[float, float]:
        """Seconds to the first token, and for each later one: `generate`, with a clock inside."""
        start = time.perf_counter()
        job = Job(model, prompts, None, case.steps + 1, [], None)
        steps = job.steps(sampling, graph=True, streamed=streamed)
        next(steps)
        first = time.perf_counter()
        for _ in steps:
            pass
        return first - start, (time.perf_counter() - first) / case.steps

    model.release_cache()
    cold, _ = run(False)
    run(False)  # captures the prefill
    with workloads.timing():
        times = [run(False) for _ in range(llama_cases.repeats())]
        streamed = run(True)[1]
    figures = {
        "cold": cold,
        "first": min(first for first, _ in times),
        "seconds": min(each for _, each in times),
        "streamed": streamed,
        "memory": GlobalCounters.mem_used,  # captured steps keep their intermediates: a peak
    }
    model.release_cache()
    with spot_check.checked():
        run(False)
    return figures


def measure_prefill(model: LlamaForCausalLM, length: int) -> float:
    prompt, times = random_prompts(model, 1, length), []
    for _ in range(2):  # the second call captures
        model.generate(prompt, max_new_tokens=1)
    with workloads.timing():
        for _ in range(llama_cases.repeats()):
            start = time.perf_counter()
            model.generate(prompt, max_new_tokens=1)
            times.append(time.perf_counter() - start)
    model.release_cache()
    with spot_check.checked():
        model.generate(prompt, max_new_tokens=1)
    return min(times)


def run_peer(dtype: str) -> dict[str, float]:
    """The peer's least seconds for each case, from a process of its own."""
    script = Path(__file__).with_name("llama_peer.py")
    device = "cuda" if Device.DEFAULT.startswith("CUDA") else "cpu"
    command = [sys.executable, str(script), "--device", device, "--type", dtype]
    rows = workloads.peer_rows(command)
    return {row["case"]: row["seconds"] for row in sorted(rows, key=lambda row: -row["seconds"])}


def report_decoding(model: LlamaForCausalLM, case: Case, peer: float | None, int4: bool) -> None:
    config, embedding = model.config, model.model.embed_tokens.weight
    weights = sum({id(each): each.nbytes() for each in nn.state.get_parameters(model)}.values())
    per_position = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    per_position *= case.batch * model.dtype.itemsize
    unread = 0 if model.lm_head.weight is embedding else embedding.nbytes()
    if isinstance(config, MixtureConfig):  # on average, if tokens choose at random
        idle = (1 - config.num_experts_per_tok / config.experts) ** case.batch
        state = nn.state.get_state_dict(model).items()
        unread += int(idle * sum(each.nbytes() for name, each in state if ".experts." in name))
    ours = measure_decoding(model, case)
    flow = (weights - unread + per_position * (case.prompt + case.steps / 2)) / ours["seconds"]
    share = f", {flow / peak:.0%} of bandwidth" if (peak := peak_bandwidth()) else ""
    print(f"{case}: {case.batch / ours['seconds']:.1f} tok/s, {flow / 1e9:.0f} GB/s{share}")
    if peer:
        rate = f"{case.batch / peer:.1f} tok/s" + " in int4" * int4
        print(f"  torch.compile {rate}: {peer / ours['seconds']:.2f} times")
    print(f"  streamed      {case.batch / ours['streamed']:.1f} tok/s")
    print(f"  first token   {ours['first'] * 1e3:.1f} ms; {ours['cold']:.2f} s in the first call")
    excess = ours["memory"] / (weights + per_position * (case.prompt + case.steps)) - 1
    print(
        f"  memory        {ours['memory'] / 1e9:.2f} GB: weights + cache + {excess:.1%}", flush=True
    )


def main() -> bool:
    on_gpu = Device.DEFAULT.startswith("CUDA")
    dtype = workloads.float_types("BFLOAT16" if on_gpu else "FLOAT32")[0]
    cases, lengths = llama_cases.cases(), llama_cases.prefill_lengths()
    try:
        context = llama_cases.config().max_position_embeddings
    except (OSError, ValueError) as error:
        raise SettingError(
            f"MODEL: {error}; the sizes are {', '.join(llama_cases.SIZES)}"
        ) from None
    if max(lengths + [case.prompt + case.steps for case in cases]) > context:
        raise SettingError(f"SEQ_LEN and PREFILL must stay within the context of {context} tokens")
    int4 = workloads.wants_peer() and llama_cases.peer_is_quantized(on_gpu, dtype)
    peer = run_peer(dtype) if workloads.wants_peer() else {}
    with Context(DEFAULT_FLOAT="FLOAT32"):
        start, model = time.perf_counter(), load(dtype, getenv("QUANT", ""))
        took = time.perf_counter() - start
        kind = model.model.layers[0].self_attn.o_proj.weight.dtype.name
        print(f"{llama_cases.model_name()}: {kind} on {model.device}, loaded in {took:.1f} s")
        for case in cases:
            report_decoding(model, case, peer.get(str(case)), int4)
        for length in lengths:
            ours, theirs = measure_prefill(model, length), peer.get(f"prefill {length}")
            beside = f"; transformers {theirs * 1e3:.1f} ms: {ours / theirs:.2f}" if theirs else ""
            print(f"prefill, {length} tokens: {ours * 1e3:.1f} ms{beside}", flush=True)
    return not workloads.wants_peer() or len(peer) == len({*cases, *lengths})


if __name__ == "__main__":
    workloads.run_main(main)
