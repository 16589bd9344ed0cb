"""/v1/completions and /v1/chat/completions: from a body to requests, and from those to bytes."""

from __future__ import annotations

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic_core import from_json

from ..generation import Engine, Reply, Request, Sampling
from ..generation.request import new_token_count
from ..generation.sampling import USER_SETTINGS, key_of
from ..generation.text import end_tokens
from ..tokenizer import Tokenizer
from . import tools
from .choices import ChatChoice, Choice, TextChoice
from .output import Output
from .protocol import Chat, Completion, Generation, Message, Refusal, too_long
from .service import Service
from .worker import Listener, Worker

_COMPLETION_TOKENS = 16  # OpenAI's default
_COUNTS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Tokens of prompts that were found in the cache",
    "generated_tokens": "Tokens in replies",
    "drafted_tokens": "Tokens that were drafted",
    "accepted_tokens": "Drafted tokens that were right",
    "preemptions": "Times that a request gave up its pages",
    "steps": "Runs of the model",
}
_SECONDS = [base * 10.0**power for power in range(-2, 3) for base in (1, 2.5, 5)]


class Completions(Service):
    """Serves a decoder. Beyond those that the engine runs, `max_queue` sequences may wait."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        tokenizer: Tokenizer,
        sampling: Sampling | None = None,
        max_queue: int = 1024,
    ) -> None:
        super().__init__(name, tokenizer, engine.geometry.seats + max_queue)
        self.engine, self._worker = engine, Worker(engine)
        self._defaults = sampling or engine.model.default_sampling()
        self.leads = not (engine.model.group and engine.model.group.rank)
        self.endpoints = {
            "/v1/completions": (Completion, self._complete),
            "/v1/chat/completions": (Chat, self._chat),
        }
        self.metrics.register(self)  # type: ignore[arg-type]
        histogram = functools.partial(Histogram, buckets=_SECONDS, registry=self.metrics)
        self._first = histogram("minigrad_first_token_seconds", "Time to a reply's first token")
        self._whole = histogram("minigrad_reply_seconds", "Time to a whole reply")

    def warm_up(self) -> None:
        self.engine.warm_up()

    def work(self, wanted: Callable[[], bool]) -> None:
        self._worker.work(wanted)

    def collect(self) -> Iterator[Metric]:
        engine = self.engine
        for name, meaning in _COUNTS.items():
            yield CounterMetricFamily(f"minigrad_{name}", meaning, engine.counts[name])
        for name, meaning, value in (
            ("requests_running", "Sequences that hold pages", len(engine.running)),
            ("requests_waiting", "Sequences in the queue", len(engine.waiting)),
            ("cache_usage_ratio", "The share of pages that they hold", engine.pages.usage),
        ):
            yield GaugeMetricFamily(f"minigrad_{name}", meaning, value)

    def _sampling(self, body: Generation, logprobs: int | None) -> Sampling:
        given = body.model_dump(include=set(USER_SETTINGS), exclude_none=True)
        if given.get("top_k") == -1:  # as other servers spell "all"
            given["top_k"] = 0
        if given.get("top_p") == 0:
            given |= {"top_p": 1, "top_k": 1}
        given["logit_bias"] = {int(token): value for token, value in body.logit_bias.items()}
        given.setdefault("seed", secrets.randbits(63))
        return self._defaults.changed(**given, logprobs=logprobs)

    def _requests(
        self, body: Generation, ids: Sequence[int], count: int | None, sampling: Any, param: str
    ) -> list[Request]:
        """One for each choice. Without a `count` they may fill the context."""
        engine = self.engine
        count = max(engine.context - len(ids), 1) if count is None else count
        try:
            new_token_count(count, len(ids), engine.context)
        except ValueError as error:
            raise too_long(str(error), param) from None
        ends = () if body.ignore_eos else end_tokens(engine, self.tokenizer)
        keys = (key_of(sampling.seed, n, engine.model.config.vocab_size) for n in range(body.n))
        return [engine.request(ids, count, sampling, ends, key) for key in keys]

    async def _complete(self, body: Completion, output: Output) -> None:
        prompts: Any = body.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        with self.places(len(prompts) * body.n):
            choices = await asyncio.to_thread(self._text_choices, body, prompts)
            await self._answer(body, choices, output)

    def _text_choices(self, body: Completion, prompts: list[Any]) -> list[Choice]:
        if body.echo and body.logprobs is not None:
            raise Refusal(400, "echo with logprobs is not supported", "echo")
        tokenizer, choices = self.tokenizer, list[Choice]()
        count = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        for prompt in prompts:
            if is_text := isinstance(prompt, str):
                self.refuse_far_too_long(prompt, self.engine.context, "prompt")
            ids = tokenizer.encode(prompt) if is_text else prompt
            sampling = self._sampling(body, body.logprobs)  # without a seed, each has its own
            for request in self._requests(body, ids, count, sampling, "prompt"):
                echo = "" if not body.echo else prompt if is_text else tokenizer.decode(ids)
                reply = Reply(request, tokenizer, body.stop, continues=True)
                choices.append(TextChoice(reply, tokenizer, echo))
        return choices

    async def _chat(self, body: Chat, output: Output) -> None:
        with self.places(body.n):
            await self._answer(body, await asyncio.to_thread(self._chat_choices, body), output)

    def _chat_choices(self, body: Chat) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        sampling = self._sampling(body, (body.top_logprobs or 0) if body.logprobs else None)
        ids, names, opening = self._chat_prompt(body)
        count = body.max_completion_tokens
        count, choices = body.max_tokens if count is None else count, list[Choice]()
        for request in self._requests(body, ids, count, sampling, "messages"):
            reply = Reply(request, self.tokenizer, body.stop, continues=bool(opening))
            reader = tools.CallReader(names, opening) if names else None
            most = None if body.parallel_tool_calls else 1
            choices.append(ChatChoice(reply, self.tokenizer, reader, most))
        return choices

    def _chat_prompt(self, body: Chat) -> tuple[list[int], set[str], str]:
        """Its ids, the tools that may be called, and the start of a call that the ids end with."""
        tokenizer, choice = self.tokenizer, body.tool_choice
        messages = list(map(_for_template, body.messages))
        names = {tool.function.name for tool in body.tools if choice != "none"}
        options: Any = body.chat_template_kwargs
        render = functools.partial(
            tokenizer.apply_chat_template, messages, add_generation_prompt=True, **options
        )
        offered = [tool.model_dump(exclude_unset=True) for tool in body.tools] if names else None
        text = render(tools=offered, tokenize=False)
        self.refuse_far_too_long(text, self.engine.context, "messages")
        if offered and text == render(tokenize=False):
            raise Refusal(400, "the model's chat template has no place for tools", "tools")
        ids = render(tools=offered, return_dict=False)
        if choice in ("auto", "none"):
            return ids, names, ""
        name = None if isinstance(choice, str) else choice.function.name
        if not names or name not in {None, *names}:
            raise Refusal(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
        if len(names) == 1:  # so the model cannot misspell it
            (name,) = names
        if not (opening := tools.opening(tokenizer, messages, name, tools=offered, **options)):
            raise Refusal(400, "the model's chat template has no form for a call", "tool_choice")
        # That is the template's own text, but for a name which cannot spell a special token.
        begun = tokenizer.encode_template_text(opening)
        return ids + begun, {name} if name else names, tokenizer.decode(begun)

    async def _answer(self, body: Generation, choices: list[Choice], output: Output) -> None:
        start, first = time.monotonic(), choices[0]
        head = {
            "id": f"{first.prefix}-{secrets.token_hex(12)}",
            "object": first.chunk_kind if body.stream else first.kind,
            "created": int(time.time()),
            "model": self.name,
        }
        counted = body.stream_options.include_usage
        chunk = head | {"usage": None} if counted else head
        listener, unfinished = Listener(body.stream or bool(body.stop)), dict(enumerate(choices))
        if first.reply.request.finish:  # no tokens were asked for
            listener.news.set()
        with self._worker.running([each.reply.request for each in choices], listener) as cancel:
            while unfinished:
                await listener.news.wait()
                listener.news.clear()
                pieces = []
                for index, choice in list(unfinished.items()):
                    choice.advance()
                    if body.stream:
                        pieces += [{"index": index, **piece} for piece in choice.pieces()]
                    if choice.reply.finish:
                        cancel(unfinished.pop(index).reply.request)
                if pieces:
                    await output.events([chunk | {"choices": [piece]} for piece in pieces])
        self._whole.observe(time.monotonic() - start)
        self._first.observe((listener.first_token or start) - start)
        usage = _usage([each.reply for each in choices], body.n)
        if body.stream:
            await output.events([head | {"choices": [], "usage": usage}] * counted, last=True)
        else:
            wholes = await asyncio.to_thread(list, (each.whole() for each in choices))
            listed = [{"index": index, **each} for index, each in enumerate(wholes)]
            await output.json(head | {"choices": listed, "usage": usage})


def _usage(replies: list[Reply], each: int) -> dict[str, Any]:
    """A prompt counts once, though it has so many replies."""
    prompts = [reply.request for reply in replies[::each]]
    asked, made = sum(one.prompt_length for one in prompts), sum(one.count for one in replies)
    return {
        "prompt_tokens": asked,
        "completion_tokens": made,
        "total_tokens": asked + made,
        "prompt_tokens_details": {"cached_tokens": sum(one.cached or 0 for one in prompts)},
    }


def _for_template(message: Message) -> dict[str, Any]:
    """Templates know one text for a message, and arguments that have been parsed."""
    content = message.content
    if content is None and not message.tool_calls:
        raise Refusal(400, f"a message from the {message.role} has no content", "messages")
    found = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    found["role"] = "system" if message.role == "developer" else message.role
    parts = [content] if isinstance(content, str) else [part.text for part in content or ()]
    found["content"] = "\n".join(parts)
    for call in message.tool_calls:
        own = call.model_dump(exclude={"index"}, exclude_none=True)
        try:
            own["function"]["arguments"] = from_json(call.function.arguments or "{}")
        except ValueError as error:
            raise Refusal(
                400, f"a tool call's arguments are not JSON: {error}", "messages"
            ) from None
        found.setdefault("tool_calls", []).append(own)
    return found
