"""Answers OpenAI's API over HTTP."""

from __future__ import annotations

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from minigrad import distributed
from minigrad.quant.api import to_config

from ..generation import Engine
from ..loading.hub import resolve
from ..models.bert import BertConfig
from ..sentences import Embedder
from ..text_files import read_json
from . import options, reply

_KEY = "MINIGRAD_API_KEY"
_SIZES = ("max_requests", "context", "cache_tokens")
_FOR_DECODERS = (*_SIZES, "draft", "draft_tokens", "tensor_parallel", "max_memory", "adapter")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_parallel_argument(parser)
    reply.add_draft_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, so only this machine")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes any that is free")
    add("--api-key", metavar="KEY", help=f"what clients must send; default: ${_KEY}, or none")
    add("--name", help="the model's name in requests; default: MODEL")
    add("--max-requests", type=int, metavar="N", help="sequences that run at once")
    add("--max-queue", type=int, default=1024, metavar="N", help="that wait; default: %(default)s")
    add("--context", type=int, metavar="N", help="the most tokens of a prompt and its reply")
    add("--cache-tokens", type=int, metavar="N", help="positions in the cache, for all requests")


def _is_encoder(arguments: Namespace) -> bool:
    file = resolve(arguments.model, weights=False, revision=arguments.revision) / "config.json"
    return file.is_file() and str(read_json(file).get("model_type")) in BertConfig.known()


def _embedder(arguments: Namespace) -> Embedder:
    for name in _FOR_DECODERS:
        if getattr(arguments, name, None):
            raise ValueError(f"--{name.replace('_', '-')} is for decoders, and this is an encoder")
    return Embedder.from_pretrained(
        arguments.model,
        revision=arguments.revision,
        dtype=arguments.dtype,
        quant=arguments.quant and to_config(arguments.quant),
        device_map=arguments.device_map,
    )


def _service(serve: Any, arguments: Namespace) -> Any:
    name = arguments.name or arguments.model
    if _is_encoder(arguments):
        return serve.Embeddings(name, _embedder(arguments), arguments.max_queue)
    model, tokenizer = options.load(arguments)
    sampling, sizes = model.default_sampling(), {each: getattr(arguments, each) for each in _SIZES}
    engine = Engine(model, **sizes, **reply.drafting(arguments, model, tokenizer))
    return serve.Completions(name, engine, tokenizer, sampling, arguments.max_queue)


def run(arguments: Namespace) -> None:
    try:
        from .. import serve
    except ModuleNotFoundError as error:
        advice = 'run `pip install ".[serve]"` in minigrad\'s folder'
        raise ImportError(f"the server needs {error.name}; {advice}") from None
    key = os.environ.get(_KEY) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key.isascii() and key.split() == [key]):
        raise ValueError("the API key must be ASCII with no blanks, and not empty")
    if not arguments.host or arguments.max_queue < 0:
        raise ValueError("--max-queue must be 0 or more" if arguments.host else "--host is empty")
    follows = arguments.tensor_parallel and distributed.init().rank
    # Before the model loads, so that a port which is taken shows at once.
    listener = None if follows else serve.listen(arguments.host, arguments.port)

    def announce() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        if listener:
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            print(f"ready at http://{host}:{listener.getsockname()[1]}/v1", flush=True)

    try:
        server = serve.Server(_service(serve, arguments), key)
        if listener:
            print("warming up", file=sys.stderr, flush=True)
        server.run(listener, announce)
    finally:
        if listener:
            listener.close()
