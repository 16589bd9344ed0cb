"""What the commands that generate have in common: their options, and printing a reply."""

from __future__ import annotations

import contextlib
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.helpers import next_power_of_two, round_up

from ..generation import DEFAULT_NEW_TOKENS, Engine, Sampling
from ..generation.engine import most_requests
from ..generation.request import NOT_FINITE, new_token_count
from ..generation.sampling import USER_SETTINGS
from ..generation.text import prepare, run, stop_strings
from ..models.llama import LlamaForCausalLM
from ..tokenizer import Tokenizer
from . import options

_CONTEXT_STEP = 256  # few sizes, so that kernels are found in the cache


def add_sampling_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add(
        "--temperature", type=float, metavar="T", help="default: 0, or 1 with any of the next three"
    )
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="sample among those over P times the likeliest")
    add(
        "--repetition-penalty", type=float, metavar="X", help="divides logits of tokens seen so far"
    )
    add(
        "--frequency-penalty", type=float, metavar="X", help="is subtracted for each use of a token"
    )
    add("--presence-penalty", type=float, metavar="X", help="is subtracted for the first use")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="ends the reply; may be given again")
    add("--generation-config", action="store_true", help="start from the model's own settings")
    add_draft_arguments(parser)


def add_draft_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--draft", metavar="MODEL", help="speculate with a smaller model, or 'prompt' for n-grams")
    add("--draft-tokens", type=int, metavar="N", help="in each guess; default: 4")


def drafting(arguments: Namespace, model: LlamaForCausalLM, tokenizer: Tokenizer) -> dict[str, Any]:
    """The keywords for an Engine."""
    draft, count = arguments.draft, arguments.draft_tokens
    if draft is None and count is not None:
        raise ValueError("--draft-tokens needs --draft")
    if draft not in (None, "prompt"):
        if Tokenizer.from_pretrained(draft).get_vocab() != tokenizer.get_vocab():
            raise ValueError(f"--draft {draft} has another vocabulary than {arguments.model}")
        draft = LlamaForCausalLM.from_pretrained(draft, dtype=arguments.dtype, device=model.device)
    return {"draft": draft} | ({} if count is None else {"draft_tokens": count})


class Speaker:
    """A model with the command's settings. Its engine is as large as the prompts need."""

    def __init__(self, arguments: Namespace, least_context: int = 0) -> None:
        """The settings are checked first, so that a mistake need not wait for a model."""
        self.count, self.stops = arguments.max_new_tokens, stop_strings(arguments.stop)
        if self.count is not None and self.count < 0:
            raise ValueError(f"--max-new-tokens must be 0 or more, not {self.count}")
        given = {name: getattr(arguments, name) for name in USER_SETTINGS}
        self.sampling = Sampling().changed(**given)
        self.model, self.tokenizer = options.load(arguments)
        if arguments.generation_config:
            self.sampling = self.model.default_sampling().changed(**given)
        self._drafting = drafting(arguments, self.model, self.tokenizer)
        self._least_context = least_context
        self._engine: Engine | None = None

    def engine(self, length: int, requests: int = 1) -> Engine:
        """For prompts of up to `length` tokens. One that is outgrown is followed by its double."""
        whole = self.model.config.context
        needed = min(length + (DEFAULT_NEW_TOKENS if self.count is None else self.count), whole)
        if not self._engine or self._engine.context < needed:
            least = 2 * self._engine.context if self._engine else self._least_context
            context = min(round_up(max(needed, least, 2), _CONTEXT_STEP), whole)
            self._engine = None  # before its successor allocates
            seats = min(next_power_of_two(requests), most_requests(self.model))
            self._engine = Engine(self.model, max_requests=seats, context=context, **self._drafting)
        return self._engine

    def say(
        self, prompt: Sequence[int], continues: bool = False, enough: Callable[[], bool] = bool
    ) -> str:
        """Prints the text until it ends or there is `enough` of it, and returns it.

        It `continues` the prompt, or answers it.
        """
        start, first, before = time.perf_counter(), 0.0, 0
        new_token_count(self.count, len(prompt), self.model.config.context)
        engine = self.engine(len(prompt))
        (reply,) = prepare(
            engine, self.tokenizer, [(prompt, continues)], self.count, self.sampling, self.stops
        )
        with contextlib.closing(run(engine, [reply])) as pieces:
            for _, piece in pieces:
                first, before = first or time.perf_counter(), before or reply.count
                print(piece, end="", flush=True)
                if enough():
                    break
        if reply.finish == "overflow":
            raise FloatingPointError(NOT_FINITE)
        print(flush=True)
        if reply.count > before and sys.stderr.isatty():
            rate = (reply.count - before) / (time.perf_counter() - first)
            print(f"[first token in {first - start:.2f} s, then {rate:.1f} tok/s]", file=sys.stderr)
        return reply.text
