"""Holds a conversation, a line of standard input a turn."""

from __future__ import annotations

import io
import sys
from argparse import ArgumentParser, Namespace

from ..generation import DEFAULT_NEW_TOKENS
from ..text_files import encoding_of
from ..tokenizer import Tokenizer
from . import options, reply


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


def run(arguments: Namespace) -> None:
    settings = reply.sampling_settings(arguments)
    model, tokenizer = options.load(arguments)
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
            answer = reply.print_reply(model, tokenizer, _fit(tokenizer, asked, limit), settings)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            print(f"minigrad: {error}", file=sys.stderr)  # one bad turn must not lose the others
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]
