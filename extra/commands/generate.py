"""Answers a prompt, or continues it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from . import options, reply


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT")
    reply.add_sampling_arguments(parser)
    options.add_parallel_argument(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")


def run(arguments: Namespace) -> None:
    if not arguments.prompt or (arguments.prompt.isspace() and not arguments.raw):
        raise ValueError("the prompt is empty")
    settings = reply.sampling_settings(arguments)
    model, tokenizer = options.load(arguments)
    raw = arguments.raw or tokenizer.chat_template is None
    if raw:
        prompt = tokenizer.encode(arguments.prompt)
    else:
        prompt = tokenizer.encode_chat([{"role": "user", "content": arguments.prompt}])
    reply.print_reply(model, tokenizer, prompt, settings, continues=raw)
