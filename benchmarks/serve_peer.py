"""The serving benchmark's peer: transformers' continuous batching, as `generate_batch` runs it.

That call takes one length for all replies, so the requests go to its manager. After PEER_SECONDS
(all that it takes) the rate so far is reported.
"""

from __future__ import annotations

import json
import sys
import time

import serve_cases  # isort: skip (it sets the default model)
import llama_cases
import torch
import workloads
from peer_imports import transformers

from minigrad import getenv


def measure(manager, requests: serve_cases.Requests, seconds: float) -> tuple[int, float]:
    """The tokens that were made, and the time."""
    start, made, unfinished = time.perf_counter(), {}, set()
    for prompt, count in requests:
        unfinished.add(manager.add_request(prompt, max_new_tokens=count, streaming=seconds > 0))
    while unfinished and not 0 < seconds < time.perf_counter() - start:
        if (result := manager.get_result(timeout=0.1)) is None:
            if not manager.is_running():
                sys.exit("transformers' thread has ended")
        elif result.error:
            sys.exit(f"transformers: {result.error}")
        elif result.request_id in unfinished:
            made[result.request_id] = len(result.generated_tokens)
            if result.is_finished():
                unfinished.remove(result.request_id)
    took = time.perf_counter() - start
    for name in unfinished:
        manager.cancel_request(name)
    return sum(made.values()), took


def main(device: str, dtype: str, *works: str) -> None:
    config = transformers.AutoConfig.for_model(**llama_cases.config().to_dict())
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    options = {}
    if tokens := getenv("CACHE_TOKENS", 0):
        sizes = transformers.ContinuousBatchingConfig(num_blocks=-(-tokens // 256))
        options["continuous_batching_config"] = sizes
    with model.eval().continuous_batching_context_manager(settings, **options) as manager:
        measure(manager, [([3] * 32, 8)] * 8, 0)
        for work in works:
            requests = serve_cases.requests(work, config.vocab_size)
            with workloads.timing():
                tokens, took = measure(manager, requests, getenv("PEER_SECONDS", 0.0))
            whole = tokens == sum(count for _, count in requests)
            row = {"work": work, "tokens": tokens, "seconds": took, "whole": whole}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
