"""What `generate` and `chat` have in common: the sampling options, and printing a reply."""

from __future__ import annotations

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from ..generation import DEFAULT_NEW_TOKENS, Sampling
from ..models.llama import LlamaForCausalLM
from ..tokenizer import Tokenizer


def add_sampling_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add("--temperature", type=float, metavar="T", help="default: 0, or 1 with --top-k or --top-p")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, help="makes sampling repeatable")


def sampling_settings(arguments: Namespace) -> dict[str, Any]:
    """The keywords for `model.stream`, checked here so that a mistake need not wait for a model."""
    if (count := arguments.max_new_tokens) is not None and count < 0:
        raise ValueError(f"--max-new-tokens must be 0 or more, not {count}")
    settings = {
        name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed")
    }
    if arguments.temperature is None:
        settings["temperature"] = (
            0.0 if arguments.top_k is None and arguments.top_p is None else 1.0
        )
    Sampling(**settings)
    return {"max_new_tokens": count, **settings}


def print_reply(
    model: LlamaForCausalLM,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    settings: dict[str, Any],
    continues: bool = False,
) -> str:
    """Prints the text as it comes, and returns it. It `continues` the prompt, or answers it."""
    stops = model.config.end_tokens + tokenizer.stop_ids
    steps = model.stream(prompt, eos_token_id=stops, **settings)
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
