"""Holds a conversation, a line of standard input a turn."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from typing import Any

from ..generation import DEFAULT_NEW_TOKENS
from ..text_files import encoding_of
from ..tokenizer import Tokenizer
from . import options, reply

_FIRST_CONTEXT = 2048  # a chat that outgrows its cache reads its history again


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    reply.add_sampling_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="instructions that open the conversation")


def _fit(tokenizer: Tokenizer, messages: list[dict[str, str]], limit: int) -> list[int]:
    """The prompt, once the oldest turns have been dropped from `messages` to make it fit."""
    oldest = int(messages[0]["role"] == "system")
    while len(prompt := tokenizer.encode_chat(messages)) > limit and len(messages) > oldest + 1:
        del messages[oldest : oldest + 2]
        print("[the context is full, so the oldest turn is forgotten]", file=sys.stderr)
    return prompt


def _read_input_as_a_file() -> None:
    """Redirected input is in the encoding that it was saved in, whatever the locale says."""
    stream = sys.stdin
    if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.BufferedReader):
        encoding = encoding_of(stream.buffer.peek())
        stream.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)


@contextlib.contextmanager
def _interruption() -> Iterator[Callable[[], bool]]:
    """Gives a way to ask whether Ctrl-C has been pressed. Only a second one raises."""
    usual: Any = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield lambda: signal.getsignal(signal.SIGINT) is usual
    finally:
        signal.signal(signal.SIGINT, usual)


def run(arguments: Namespace) -> None:
    speaker = reply.Speaker(arguments, _FIRST_CONTEXT)
    model, tokenizer = speaker.model, speaker.tokenizer
    if not (tokenizer.chat_template or tokenizer.customary_template):
        raise ValueError(f"{arguments.model} has no chat template; use `minigrad generate`")
    context = model.config.context
    limit = context - (arguments.max_new_tokens or min(DEFAULT_NEW_TOKENS, context // 4))
    if limit < 1:
        raise ValueError(f"--max-new-tokens leaves no room for a prompt in a context of {context}")
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if not sys.stdin.isatty():
        _read_input_as_a_file()
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.isspace():
            continue
        asked = [*messages, {"role": "user", "content": line.strip()}]
        try:
            with _interruption() as pressed:
                answer = speaker.say(_fit(tokenizer, asked, limit), enough=pressed)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            print(f"minigrad: {error}", file=sys.stderr)  # one bad turn must not lose the others
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]
