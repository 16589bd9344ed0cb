"""The options that choose a model, and loading it."""

from __future__ import annotations

import contextlib
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from minigrad import distributed
from minigrad.quant.api import to_config

from ..loading.adapters import Located, locate
from ..models.llama import LlamaConfig, LlamaForCausalLM
from ..tokenizer import Tokenizer


def add_model_arguments(parser: ArgumentParser, quant: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, a folder or a file")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--adapter", metavar="NAME", help="a peft LoRA adapter: a name or a folder")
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


def find(arguments: Namespace) -> Located:
    return locate(arguments.model, LlamaConfig, arguments.revision, arguments.adapter)


def load_tokenizer(found: Located) -> Tokenizer:
    """One that was saved with the adapter comes first: it has the chat template of its training."""
    if found.adapter and found.adapter.is_dir():
        with contextlib.suppress(FileNotFoundError):
            return Tokenizer.from_pretrained(found.adapter)
    return Tokenizer.from_pretrained(found.model)


def load(arguments: Namespace) -> tuple[LlamaForCausalLM, Tokenizer]:
    """The model, whose weights are read only if they must be quantized, and its tokenizer."""
    quant = None if arguments.quant is None else to_config(arguments.quant)
    pairs = [pair.partition("=") for pair in (arguments.max_memory or "").split(",") if pair]
    if not all(size for _, _, size in pairs):
        raise ValueError(f"--max-memory {arguments.max_memory}: write DEVICE=SIZE, as in CUDA=4GiB")
    found = find(arguments)
    group = distributed.init() if arguments.tensor_parallel else None
    if group and group.rank:  # rank 0 speaks for all
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    settings: dict[str, Any] = {
        "dtype": arguments.dtype,
        "device_map": arguments.device_map,
        "max_memory": {device: size for device, _, size in pairs} or None,
        "group": group,
        "adapter": found.adapter,
    }
    # Quantizing is slow, so a tokenizer's fault must show first.
    tokenizer = load_tokenizer(found) if quant else None
    model = LlamaForCausalLM.from_pretrained(found.model, quant=quant, **settings)
    model.name_or_path, model.revision = found.name, found.revision
    return model, tokenizer or load_tokenizer(found)
