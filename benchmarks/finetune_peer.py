"""The fine-tuning benchmark's peer: transformers and peft under torch.compile, in one CUDA graph.

benchmarks/finetune.py runs this for PEER=torch; it reads the same settings, and prints a line of
JSON for each work. What is trained is float32 under autocast, and frozen weights are bfloat16.

    python benchmarks/finetune_peer.py full lora
"""

from __future__ import annotations

import argparse
import functools
import json
from typing import Any

import finetune_cases
import torch
import torch_peer
import workloads
from finetune_cases import RANK, RATE
from peer_imports import transformers
from torch.nn.attention import sdpa_kernel


def training_step(work: finetune_cases.Work, device: str) -> torch_peer.Work:
    settings = work.config().to_dict()
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    dtype = torch.bfloat16 if work.adapters else torch.float32
    with torch.device(device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        if work.adapters:
            import peft

            adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
            peft.get_peft_model(model, adapters)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True, capturable=device == "cuda")
    ids = torch.tensor(work.ids(0)[0], device=device).long()
    body = model.model
    # The layers share one compiled function. With no mask, attention is causal and fused.
    for layer in body.layers:
        layer.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head(hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return model.loss_function(model.lm_head(body.norm(hidden)), ids, config.vocab_size)

    def step() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            hidden = body.embed_tokens(ids).requires_grad_()
            turns = body.rotary_emb(hidden, torch.arange(ids.shape[1], device=device)[None])
            for layer in body.layers:
                hidden = layer(hidden, position_embeddings=turns)
                hidden = hidden[0] if isinstance(hidden, tuple) else hidden
            loss = head(hidden, ids)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def refill(seed: int) -> None:
        ids.copy_(torch.from_numpy(work.ids(seed)[0]))

    return torch_peer.Work(step, refill)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+", choices=finetune_cases.COMPARED)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    for name in options.works:
        build = functools.partial(training_step, finetune_cases.WORKS[name], options.device)
        with sdpa_kernel(torch_peer.FASTEST_FIRST, set_priority=True):
            figures = torch_peer.measure(build, options.device)
        print(json.dumps({"work": name, **figures}), flush=True)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
