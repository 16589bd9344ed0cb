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
    """Fetches the files, unless an option is wrong."""
    if getattr(arguments, "quant", None) is not None:
        to_config(arguments.quant)
    _limits(getattr(arguments, "max_memory", None))
    return locate(arguments.model, LlamaConfig, arguments.revision, arguments.adapter)


def load_tokenizer(found: Located) -> Tokenizer:
    """One that was saved with the adapter comes first: it has the chat template of its training."""
    if found.adapter and found.adapter.is_dir():
        with contextlib.suppress(FileNotFoundError):
            return Tokenizer.from_pretrained(found.adapter)
    return Tokenizer.from_pretrained(found.model)


def silence_other_ranks(group: distributed.Group | None) -> None:
    if group and group.rank:  # rank 0 speaks for all
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _limits(text: str | None) -> Any:
    pairs = [pair.partition("=") for pair in (text or "").split(",") if pair]
    if not all(size for _, _, size in pairs):
        raise ValueError(f"--max-memory {text}: write DEVICE=SIZE, as in CUDA=4GiB")
    return {device: size for device, _, size in pairs} or None


def load_model(arguments: Namespace, found: Located, adapter: bool = True) -> LlamaForCausalLM:
    """Its weights are read only if they must be quantized."""
    model = LlamaForCausalLM.from_pretrained(
        found.model,
        quant=arguments.quant,
        dtype=arguments.dtype,
        device_map=arguments.device_map,
        max_memory=_limits(arguments.max_memory),
        group=distributed.init() if arguments.tensor_parallel else None,
        adapter=found.adapter if adapter else False,
    )
    model.name_or_path, model.revision = found.name, found.revision
    return model


def load(arguments: Namespace) -> tuple[LlamaForCausalLM, Tokenizer]:
    found = find(arguments)
    silence_other_ranks(distributed.init() if arguments.tensor_parallel else None)
    # Quantizing is slow, so a tokenizer's fault must show first.
    tokenizer = load_tokenizer(found) if arguments.quant else None
    return load_model(arguments, found), tokenizer or load_tokenizer(found)
