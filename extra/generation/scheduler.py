"""Continuous batching: which requests are in each step, and what becomes of its results."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import speculation
from .batch import NOWHERE, Form, Span, pack
from .decoder import UNKNOWN, Decoder, Draw, Generative
from .pages import Pages
from .request import LogProbability, Request
from .sampling import MOST_LOGPROBS, Features


class _Work(NamedTuple):
    """A request's part in a step."""

    request: Request
    count: int  # type: ignore[assignment]
    draft: Sequence[int] = ()


class _Expected(NamedTuple):
    """Tokens that a queued step chooses for a request."""

    request: Request
    alone: bool  # as it was then
    result: int
    draft: slice  # of the results
    report: int  # its first row of log-probabilities


class Scheduler:
    """Requests run in the order that they came. When pages run out, the latest waits again."""

    def __init__(
        self, model: Generative, decoder: Decoder, reuse: bool = False, drafter: Any = None
    ) -> None:
        self.model, self.decoder, self.geometry = model, decoder, decoder.geometry
        self._ropes = [rope for rope in model.config.ropes().values() if rope.varies]
        # With such RoPE, keys depend on how long the text was when they were made.
        self.pages = Pages(self.geometry, reuse and not self._ropes)
        self.drafter: Any = None if self._ropes else drafter
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self._seats = list(reversed(range(self.geometry.seats)))
        self._queued: list[list[_Expected]] = []  # for each step that the host has not read
        self._reading = False  # the results
        self._checked: list[Request] = []  # the latest step's requests, if it has drafts

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> Request:
        if not request.finish:
            self.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        if not request.finish:
            self._finish(request, "cancelled")

    def step(self, steps: int = 1, ahead: bool = True) -> list[Request]:
        """Runs up to so many steps, and returns the requests that have news.

        With `ahead`, a GPU is given one more before the host waits, so that it is never idle.
        """
        while len(self._queued) < min(steps, self.decoder.depth - 1):
            # The next step would overwrite log-probabilities.
            if self._queued and any(each.report >= 0 for each in self._queued[-1]):
                break
            if not self._queue():
                break
        expected, self._queued = [each for step in self._queued for each in step], []
        if not expected:
            return []
        self._reading = True
        try:
            reported = any(each.report >= 0 for each in expected)
            results, logprobs = self.decoder.read(reported, self._queue if ahead else None)
        finally:
            self._reading = False
        news = (each.request for each in expected if self._receive(each, results, logprobs))
        return list(dict.fromkeys(news))

    def _leave(self, request: Request, spoiled: bool = False) -> None:
        self.pages.close(request.seat, request.tokens[: request.read], spoiled)
        self._seats.append(request.seat)
        self.running.remove(request)
        request.seat, request.read, request.pending = -1, 0, 0

    def _finish(self, request: Request, reason: str) -> None:
        if request.seat >= 0:
            self._leave(request, spoiled=reason == "overflow")
        else:
            self.waiting.remove(request)
        request.finish = reason

    def _restart(self, request: Request, spoiled: bool = False) -> None:
        self._leave(request, spoiled)
        self.waiting.appendleft(request)
        if request.scores is not None:
            del request.scores[len(request.tokens) - request.prompt_length :]

    def _seat(self, request: Request) -> None:
        tokens = request.tokens[:]
        tokens.extend(request.forced[len(tokens) - request.prompt_length :])
        settings = request.sampling.words(request.key, request.prompt_length)
        self.decoder.seat(request.seat, settings, tokens)

    def _admit(self) -> Request | None:
        """Each running request is left a page to grow into, so that few have to be preempted."""
        if not (self.waiting and self._seats):
            return None
        request, spare = self.waiting[0], 0 if self.geometry.lockstep else len(self.running)
        cached = self.pages.open(self._seats[-1], request.tokens, not request.alone, spare)
        if cached is None:
            return None
        request.seat, request.read = self._seats.pop(), cached
        if request.cached is None:
            request.cached = cached
            self.counts.update(prompt_tokens=len(request.tokens), cached_tokens=cached)
        self.running.append(self.waiting.popleft())
        self._seat(request)
        return request

    def _decoding(self, settled: bool) -> list[Request] | None:
        """The requests that read one token, with room for it. None if the host must catch up."""
        found = []
        for request in self.running[:]:
            length = request.length
            if request.seat < 0 or request.read < length - 1 or length >= request.limit:
                continue
            if self._ropes and request.read_afresh_at < length:
                if any(rope.switches_at(length + request.padding) for rope in self._ropes):
                    if not settled:
                        return None
                    request.read_afresh_at = length
                    self._restart(request)
            while request.seat >= 0 and not self.pages.grow(request.seat, length - 1, length):
                if not settled:
                    return None
                self._preempt()
            if request.seat >= 0:
                found.append(request)
        return found

    def _preempt(self) -> None:
        self.counts["preemptions"] += 1
        self._restart(self.running[-1])

    def _chunks(self, budget: int) -> list[_Work]:
        """Of prompts: first those that have been begun, and then new ones."""
        begun = [each for each in self.running if each.read < each.length - 1]
        chunks, keys = list[_Work](), self.geometry.most_keys
        while budget > 0 and (request := begun.pop(0) if begun else self._admit()):
            count = min(request.length - request.read, budget, keys - request.read)
            if count <= 0 or chunks and (request.alone or chunks[0].request.alone):
                break
            if not self.pages.grow(request.seat, request.read, request.read + count):
                break
            chunks.append(_Work(request, count))
            # At once, so that the next prompt of this very step can share them.
            self.pages.publish(request.seat, request.tokens, request.read + count)
            budget, keys = budget - count, keys - request.read - count
            if request.read + count < request.length:
                break
        return chunks

    def _drafts(self, rows: list[Request], settled: bool) -> list[_Work] | None:
        """`rows`, with their drafts if there are few. None if the host must catch up."""
        forms = self.decoder.checking
        few = self.drafter and forms and len(rows) <= forms[-1].rows
        eager = [each for each in rows if few and not each.alone and self.drafter.is_hopeful(each)]
        if not eager:
            return [_Work(each, 1) for each in rows]
        if not settled:
            return None
        counts = [min(forms[0].queries, each.limit - each.length) - 1 for each in eager]
        drafts = {}
        for request, draft in zip(eager, self.drafter.draft(eager, counts), strict=True):
            if draft and self.pages.grow(request.seat, request.read, request.length + len(draft)):
                drafts[request] = draft
        return [_Work(each, 1 + len(own := drafts.get(each, ())), own) for each in rows]

    def _follow(self) -> bool:
        """Queues a lone request's next check, before the host knows how far the latest one gets."""
        request, form = self._checked[0], self.decoder.checking[0]
        lone = self._checked == self.running == [request] and not (self.waiting and self._seats)
        if not (lone and self.drafter.runs_ahead and request.pending == form.queries):
            return False
        end = request.length + form.queries
        if end > request.limit or not self.drafter.is_hopeful(request):
            return False
        if not self.pages.grow(request.seat, len(request.tokens), end - 1):
            return False
        self._launch(form, [_Work(request, form.queries, [NOWHERE] * (form.queries - 1))], [], True)
        return True

    def _queue(self) -> bool:
        """Gives the device one step, if there is one that needs no result which is still there."""
        settled = not (self._queued or self._reading)
        if self._checked and not settled:
            return self._follow()
        if (rows := self._decoding(settled)) is None:
            return False
        beside = self.decoder.reading[-1].rows > 0
        if chunks := self._chunks(self.geometry.chunk - len(rows) * beside):
            decoding = [_Work(each, 1) for each in rows if beside]
            total = sum(work.count for work in decoding + chunks)
            form = next(each for each in self.decoder.reading if each.tokens >= total)
        elif rows:
            if (drafted := self._drafts(rows, settled)) is None:
                return False
            decoding, checks = drafted, any(work.draft for work in drafted)
            forms = self.decoder.checking if checks else self.decoder.decoding
            form = next(each for each in forms if each.rows >= len(rows))
        elif settled and len(self.running) > 1:  # prompts that each hold what another needs
            self._preempt()
            return self._queue()
        else:
            return False
        # The longest first, so that attention's last blocks are short.
        order = (lambda w: w.request.seat) if self.geometry.lockstep else lambda w: -w.request.read
        self._launch(form, sorted(decoding, key=order), chunks)
        return True

    def _launch(
        self, form: Form, rows: list[_Work], chunks: list[_Work], follows: bool = False
    ) -> None:
        spans, outputs, draws, reports = [], [], list[Draw](), list[Draw]()
        features = set()
        for number, (request, count, draft) in enumerate(rows + chunks):
            start, length = request.read, request.length
            request.read += count
            chooses = request.read >= length
            stores = chooses and length - request.prompt_length >= len(request.forced)
            greedy, known = stores and not request.features, request.read_afresh_at
            spans.append(Span(request.seat, start, count, greedy, known, request.padding))
            if not chooses:
                continue
            request.pending += 1 + len(draft)
            output, report = number * form.queries, -1
            if request.features or request.sampling.logprobs is not None:
                places = range(1 + len(draft))
                own = [Draw(output + n, request.seat, length + n, stores) for n in places]
                if request.features:
                    draws += own
                    features.add(request.features)
                if request.sampling.logprobs is not None:
                    report = len(reports)
                    reports += own
            outputs.append((request, output, len(draft), report))
        drafted = [token for work in rows for token in work.draft]
        packed = functools.partial(
            pack, self.geometry, form, self.pages.tables, rows=len(rows), drafted=drafted
        )
        if follows:
            starts = (spans[0]._replace(start=spans[0].start - n) for n in range(form.queries))
            first = self.decoder.follow(self.model, [packed([span]) for span in starts])
        else:
            first = self.decoder.forward(self.model, packed(spans))
        if draws:
            self.decoder.sample(draws, Features(*map(any, zip(*features, strict=True))))
        if reports:
            self.decoder.report(reports)
        if scored := [(each.scores, row) for each, row, *_ in outputs if each.scores is not None]:
            logits = self.decoder.state.logits.float().clone().realize()
            for scores, row in scored:
                scores.append((logits, row))
        checked = first + form.rows * form.queries + 1
        self._queued.append(
            [
                _Expected(each, each.alone, first + n, slice(checked + n, checked + n + count), row)
                for each, n, count, row in outputs
            ]
        )
        self._checked = [work.request for work in rows if form.queries > 1]
        self.counts.update(steps=1, tokens_read=sum(work.count for work in chunks))

    def _receive(self, expected: _Expected, results: list[int], logprobs: Any) -> bool:
        request, alone, result, drafted, report = expected
        if request.finish or request.alone != alone:
            return False
        draft = results[drafted]
        request.pending -= 1 + len(draft)
        for accepted in range(1 + len(draft)):
            token, made = results[result + accepted], len(request.tokens) - request.prompt_length
            if made < len(request.forced):
                token = request.forced[made]
            elif token == UNKNOWN:
                return self._overflow(request)
            if report >= 0:
                request.logprobs.append(_reported(logprobs[report + accepted], request))
            request.tokens.append(token)
            self.counts["generated_tokens"] += 1
            ended = token in request.end_tokens or len(request.tokens) == request.limit
            if ended or not draft or draft[accepted : accepted + 1] != [token]:
                break
        if draft:
            self.counts.update(drafted_tokens=len(draft), accepted_tokens=accepted)
            speculation.judge(request, accepted)
            request.read = request.length - 1
        if ended:
            self._finish(request, "stop" if token in request.end_tokens else "length")
            return True
        self.pages.publish(request.seat, request.tokens, request.read)
        return True

    def _overflow(self, request: Request) -> bool:
        """A NaN among another request's values spreads within a tile, since 0 times NaN is NaN.
        So a request fails only if it overflows again with no prompt, prefix or draft beside it."""
        if request.alone:
            self._finish(request, "overflow")
            return True
        request.alone = True
        self._restart(request, spoiled=True)
        return False


def _reported(row: np.ndarray, request: Request) -> LogProbability:
    values, ids = row[1:].reshape(2, MOST_LOGPROBS)[:, : request.sampling.logprobs].tolist()
    pairs = zip(map(int, ids), values, strict=True)
    return LogProbability(float(row[0]), [pair for pair in pairs if pair[1] > -np.inf])
