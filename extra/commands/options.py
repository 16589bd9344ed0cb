"""What the commands that run a model have in common."""

from __future__ import annotations

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from extra.generation import DEFAULT_NEW_TOKENS
from extra.hub import resolve
from extra.models.llama import LlamaForCausalLM
from extra.tokenizer import Tokenizer
from minigrad import distributed
from minigrad.quant.api import to_config


def add_model_arguments(parser: ArgumentParser, quant: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, a folder or a file")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("float32", "float16", "bfloat16", "float", "half"),
        metavar="{float32,float16,bfloat16}",
        help="default: the checkpoint's on a GPU, float32 on a CPU",
    )
    if quant:
        examples = "int4, int8, hqq4, rtn5:g32"
        parser.add_argument("--quant", metavar="SPEC", help=f"quantize while loading: {examples}")
        parser.add_argument(
            "--device-map", choices=("auto",), help="spread the layers over the GPUs, then the CPU"
        )
        parser.add_argument(
            "--max-memory",
            metavar="LIMITS",
            help="limits for the weights, as in CUDA=4GiB,CUDA:1=8GiB",
        )
        parser.set_defaults(tensor_parallel=False)


def add_parallel_argument(parser: ArgumentParser) -> None:
    text = "shard the model over the ranks of mpiexec"
    parser.add_argument("--tensor-parallel", action="store_true", help=text)


def load(arguments: Namespace) -> tuple[LlamaForCausalLM, Tokenizer]:
    """The model, whose weights are read only if they must be quantized, and its tokenizer."""
    quant = None if arguments.quant is None else to_config(arguments.quant)
    path = resolve(arguments.model)
    group = distributed.init() if arguments.tensor_parallel else None
    if group and group.rank:  # rank 0 speaks for all
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    pairs = [pair.partition("=") for pair in (arguments.max_memory or "").split(",") if pair]
    if not all(size for _, _, size in pairs):
        raise ValueError(f"--max-memory {arguments.max_memory}: write DEVICE=SIZE, as in CUDA=4GiB")
    settings: dict[str, Any] = {
        "dtype": arguments.dtype,
        "device_map": arguments.device_map,
        "max_memory": {device: size for device, _, size in pairs} or None,
        "group": group,
    }
    if quant:  # quantizing is slow, so a tokenizer's fault must show first
        tokenizer = Tokenizer.from_pretrained(path)
        return LlamaForCausalLM.from_pretrained(path, quant=quant, **settings), tokenizer
    return LlamaForCausalLM.from_pretrained(path, **settings), Tokenizer.from_pretrained(path)


def add_sampling_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add("--temperature", type=float, metavar="T", help="default: 0, or 1 with --top-k or --top-p")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, help="makes sampling repeatable")


def print_reply(
    model: LlamaForCausalLM,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    arguments: Namespace,
    continues: bool = False,
) -> str:
    """Prints the text as it comes, and returns it. It `continues` the prompt, or answers it."""
    temperature = arguments.temperature
    if temperature is None:
        temperature = 0.0 if arguments.top_k is None and arguments.top_p is None else 1.0
    stops = model.config.end_tokens + tokenizer.stop_ids
    steps = model.stream(
        prompt,
        arguments.max_new_tokens,
        temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
        eos_token_id=stops,
    )
    times, pieces = [time.perf_counter()], []

    def tokens() -> Iterator[int]:
        for (token,) in steps:
            times.append(time.perf_counter())
            if token is not None and token not in stops:
                yield token

    for piece in tokenizer.stream(tokens(), after=prompt if continues else ()):
        print(piece, end="", flush=True)
        pieces.append(piece)
    print(flush=True)
    if len(times) > 2 and sys.stderr.isatty():
        first, rate = times[1] - times[0], (len(times) - 2) / (times[-1] - times[1])
        print(f"[first token in {first:.2f} s, then {rate:.1f} tok/s]", file=sys.stderr)
    return "".join(pieces)
