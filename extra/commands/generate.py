"""Answers a prompt, or continues it. With --input, many at once."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from tqdm import tqdm

from ..generation import text
from ..generation.request import NOT_FINITE, new_token_count
from ..text_files import JSON_LINES_SUFFIXES, parse_lines, read_text
from ..tokenizer import Tokenizer
from . import options, reply


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?")
    parser.add_argument(
        "--input", metavar="FILE", help="a prompt on each line, as text or in a .jsonl file as JSON"
    )
    reply.add_sampling_arguments(parser)
    options.add_parallel_argument(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")


def _record(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    record = value if isinstance(value, dict) else {"prompt": value}
    if isinstance(record.get("prompt"), str) == isinstance(record.get("messages"), list):
        raise ValueError('expected a text, or an object with either "prompt" or "messages"')
    if taken := record.keys() & {"reply", "finish_reason"}:
        raise ValueError(f'it has a "{min(taken)}" already')
    return record


def _records(path: str) -> dict[int, dict[str, Any]]:
    """By line."""
    parse = _record if path.lower().endswith(JSON_LINES_SUFFIXES) else lambda line: {"prompt": line}
    if not (records := parse_lines(path, read_text(path).split("\n"), parse)):
        raise ValueError(f"{path} has no prompts")
    return records


def _encoded(tokenizer: Tokenizer, record: dict[str, Any], raw: bool) -> tuple[list[int], bool]:
    """The ids, and whether the reply continues them."""
    if not isinstance(prompt := record.get("prompt"), str):
        return tokenizer.encode_chat(record["messages"]), False
    if not prompt:
        raise ValueError("the prompt is empty")
    if raw or tokenizer.chat_template is None:
        return tokenizer.encode(prompt), True
    return tokenizer.encode_chat([{"role": "user", "content": prompt}]), False


def _answer_file(arguments: Namespace) -> None:
    """Prints each record with its reply, in their order, as soon as that is possible."""
    records = _records(arguments.input)
    speaker, prompts = reply.Speaker(arguments), []
    for number, record in records.items():
        try:
            prompts.append(_encoded(speaker.tokenizer, record, arguments.raw))
            new_token_count(speaker.count, len(prompts[-1][0]), speaker.model.config.context)
        except ValueError as error:
            raise ValueError(f"{arguments.input}, line {number}: {error}") from None
    engine = speaker.engine(max(len(ids) for ids, _ in prompts), len(prompts))
    settings = speaker.count, speaker.sampling, speaker.stops
    replies = text.prepare(engine, speaker.tokenizer, prompts, *settings)
    progress = text.run(engine, replies)
    pairs = zip(records.values(), replies, strict=True)
    for record, own in tqdm(pairs, total=len(replies), unit="prompt", disable=None, leave=False):
        while not own.finish:
            next(progress)
        print(json.dumps(record | {"reply": own.text, "finish_reason": own.finish}), flush=True)
    if failed := sum(each.finish == "overflow" for each in replies):
        raise FloatingPointError(f"for {failed} of the prompts, {NOT_FINITE}")


def run(arguments: Namespace) -> None:
    if (arguments.prompt is None) == (arguments.input is None):
        raise ValueError("give either a PROMPT or --input FILE")
    if arguments.input is not None:
        return _answer_file(arguments)
    if not arguments.prompt or (arguments.prompt.isspace() and not arguments.raw):
        raise ValueError("the prompt is empty")
    speaker = reply.Speaker(arguments)
    speaker.say(*_encoded(speaker.tokenizer, {"prompt": arguments.prompt}, arguments.raw))
