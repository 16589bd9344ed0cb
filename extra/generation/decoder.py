"""The part of generation that lives on the device: caches, tokens and captured steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import Device, Tensor, TinyJit, Variable, dtypes
from minigrad.engine.cell import stored_cells
from minigrad.engine.modes import ModeBlock
from minigrad.helpers import ceil_div, round_up
from minigrad.ir.symbol import Assumptions
from minigrad.nn.state import get_parameters

from . import sampling, speculation
from .batch import NOWHERE, Batch, Form, Geometry, columns, pack
from .cache import KVCache, counting, look_up, store
from .sampling import MOST_LOGPROBS, Features

Generative = Any  # a model with the methods of generate.py's class, which imports this file

UNKNOWN = -1  # the token that is chosen from logits that are not finite
_RESULTS = 1024  # tokens that can wait on the device for the host to read them
# The sizes that steps are rounded up to. A GPU's kernels for few rows are not those for many, so
# there a short prompt does not take the longest step. A CPU pays for each row that is not in use.
_GPU_TOKENS, _GPU_ROWS, _GPU_CHECKED = (32, 128, 512, 2048), (1, 8, 32), (1, 4)
_CPU_TOKENS, _CPU_ROWS, _CPU_CHECKED = (512,), (1, 2, 4, 8, 16, 32), (1, 2)
_ROW_STEP = 64  # from those on


def on_gpu(model: Generative) -> bool:
    return any(device.startswith("CUDA") for device in model.cache_devices())


def load_weights(model: Generative) -> None:
    for weight in get_parameters(model):  # singly, so that making one never needs room for two
        for cell in stored_cells(weight.realize()._cell):
            cell.node.buffer.address  # noqa: B018 (reads it from the disk)


def geometry_for(
    model: Generative, seats: int, positions: int, page: int, tokens: int, lockstep: bool = False
) -> Geometry:
    """For sequences of up to `positions`, which hold up to `tokens` between them."""
    capacity = round_up(positions, page)
    chunk = (_GPU_TOKENS if on_gpu(model) else _CPU_TOKENS)[-1]
    chunk = min(chunk if lockstep else max(chunk, 2 * seats), seats * capacity)
    windows = tuple(dict.fromkeys(layer_windows(model, capacity)))
    pages, counts = min(ceil_div(max(tokens, capacity), page), seats * capacity // page), []
    for window in windows:
        sliding = seats * (ceil_div(window or 0, page) + 2) + ceil_div(chunk, page)
        counts.append(min(pages, sliding) + 1 if window else pages)
    return Geometry(seats, capacity, page, max(chunk, 2), windows, tuple(counts), lockstep)


def layer_windows(model: Generative, capacity: int) -> list[int | None]:
    return [each if each and each < capacity else None for each in model.cache_windows()]


def new_caches(model: Generative, geometry: Geometry) -> list[KVCache]:
    """They are lazy, so they take no memory yet."""
    caches, (heads, size) = [], model.cache_heads()
    windows = layer_windows(model, geometry.capacity)
    for device, window in zip(model.cache_devices(), windows, strict=True):
        group = geometry.windows.index(window)
        shape = geometry.pages[group], heads, geometry.page, size
        keys, values = (Tensor.zeros(*shape, dtype=model.dtype, device=device) for _ in range(2))
        caches.append(KVCache(keys.contiguous(), values.contiguous(), group))
    return caches


def describe(model: Generative) -> tuple[Any, ...]:
    """All of a model that a decoder's memory depends on."""
    caches = model.cache_devices(), model.cache_windows(), model.cache_heads(), model.dtype
    return *caches, model.device, model.config.vocab_size, model.logits_dtype()


class State(NamedTuple):
    geometry: Geometry
    caches: list[KVCache]
    tokens: Tensor  # a row for each seat
    logits: Tensor  # of the latest step
    results: Tensor  # for each recent step, the tokens that it chose, and then any that it checked
    logprobs: Tensor


def _seat(state: State, row: Tensor, seat: Variable) -> None:
    state.tokens[seat : seat + 1] = row


def _keep(state: State, logits: Tensor, chosen: Tensor, target: Tensor, result: Tensor) -> None:
    chosen = logits.max(-1, keepdim=True).isfinite().where(chosen, UNKNOWN)[:, 0]
    store(state.tokens.reshape(-1), chosen, target)
    store(state.results, chosen, result)


def _forward(state: State, model: Any, form: Form, array: Tensor, length: Any, keys: Any) -> None:
    """Reads a step's tokens, and chooses the likeliest one to follow each of its outputs."""
    batch = Batch(state.geometry, form, array, length, keys)
    if form.queries > 1:
        drafted = batch["draft"]
        store(state.tokens.reshape(-1), drafted, (drafted < 0).where(NOWHERE, batch["source"]))
    tokens = state.tokens.reshape(-1)
    ids = look_up(tokens, batch.by_token(batch["source"]).clip(0, tokens.shape[0] - 1))
    result = batch["result"] + counting(outputs := form.outputs(state.geometry.seats), array)
    if form.queries > 1:
        store(state.results, (ids := ids.contiguous()).reshape(-1), result + outputs)
    logits = model.next_logits(ids, state.caches, batch).cast(state.logits.dtype).contiguous()
    state.logits[: logits.shape[0]] = logits
    _keep(state, logits, logits.argmax(-1, keepdim=True), batch["target"], result)


def _follow(state: State, form: Form, arrays: Tensor) -> tuple[Tensor, Tensor]:
    """Drafts on from where a lone request's check has ended.

    `arrays` has the next step for each number of rejected drafts. Gives the right one, and that.
    """
    geometry, count, tokens = state.geometry, form.queries - 1, state.tokens.reshape(-1)
    earlier = Batch(geometry, form, arrays[0], 0, 0)["result"] - state.logits.shape[0]
    places = counting(count, arrays)
    chosen, drafted = (state.results[earlier + n + places] for n in (0, form.queries + 1))
    rejected = (chosen == drafted).where(0, count - places).max(keepdim=True).contiguous()
    batch = Batch(geometry, form, arrays[rejected][0].contiguous(), 0, 0)
    last, position = batch["source"][0], batch["position"][0]
    draft = speculation.continuation(tokens, last, position, geometry.capacity, count)
    store(tokens, draft.contiguous(), batch["source"][1:])
    return batch.array, rejected


def _sample(state: State, draws: Tensor, count: Any, features: Features, rejected: Tensor) -> None:
    """Chooses again for the outputs whose requests want more than the likeliest token."""
    output, seat, place, target, result = (each[:count] for each in draws)
    logits, place, target = state.logits[output].contiguous(), place - rejected, target - rejected
    chosen = sampling.choose(logits, state.tokens[seat], place.unsqueeze(1), features)
    _keep(state, logits, chosen.contiguous(), target, result)


def _report(state: State, draws: Tensor, count: Any) -> None:
    output, *_, result = (each[:count] for each in draws)
    chosen = state.results[result].unsqueeze(1)
    state.logprobs[:count] = sampling.log_probabilities(state.logits[output], chosen)


class Draw(NamedTuple):
    """One of a step's outputs."""

    output: int
    seat: int
    place: int  # of the token that it chooses
    stores: bool


class Decoder:
    """Queues steps, and does not wait for them. Nothing in it keeps the model alive."""

    def __init__(self, model: Generative, geometry: Geometry, drafted: int = 0) -> None:
        """A step may check up to `drafted` tokens for each of a few rows."""
        self.geometry, self.graph, self._gpu, seats = geometry, True, on_gpu(model), geometry.seats
        tokens, rows, checked = (
            (_GPU_TOKENS, _GPU_ROWS, _GPU_CHECKED)
            if self._gpu
            else (_CPU_TOKENS, _CPU_ROWS, _CPU_CHECKED)
        )
        rows = () if geometry.lockstep else (*rows, *range(_ROW_STEP, seats, _ROW_STEP))
        beside = 0 if geometry.lockstep or seats == 1 else seats
        self.decoding = [Form(n) for n in (*(n for n in rows if n < seats), seats)]
        self.checking = [Form(n, 1 + drafted) for n in checked if drafted and n <= seats]
        sizes = (*(n for n in tokens if n < geometry.chunk), geometry.chunk)
        self.reading = [Form(min(beside, n), 1, n) for n in sizes]
        self.outputs = max([seats, *(2 * form.outputs(seats) for form in self.checking)])
        self.depth, self._turn = max(_RESULTS // self.outputs, 2), 0
        self.decoded = 0  # steps that read no prompt

        def zeros(*shape: int, dtype: Any = dtypes.int32) -> Tensor:
            return Tensor.zeros(*shape, dtype=dtype, device=model.device).contiguous()

        load_weights(model)
        self.made_for = describe(model)
        self.state = State(
            geometry,
            new_caches(model, geometry),
            zeros(seats, geometry.row_length),
            zeros(self.outputs, model.config.vocab_size, dtype=model.logits_dtype()),
            zeros(self.depth * self.outputs),
            zeros(self.outputs, 1 + 2 * MOST_LOGPROBS, dtype=dtypes.float32),
        )
        Tensor.realize(*get_parameters(self.state))
        self._rejected = self._none = zeros(1).realize()  # how far back the latest step was moved
        self.captured = {
            function: TinyJit(functools.partial(function, self.state), dynamic=False)
            for function in (_seat, _forward, _follow, _sample, _report)
        }
        self.captured[_forward].version = object()  # an engine's model never changes

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with ModeBlock(no_grad=True):
            if self.graph:
                return self.captured[function](*arguments)
            # The kernels that TinyJit would run: with run-time lengths, and all that is pending.
            with Assumptions(each for each in arguments if isinstance(each, Variable)):
                function(self.state, *arguments)
                Tensor.realize(*get_parameters(self.state))

    def _upload(self, array: np.ndarray) -> Tensor:
        return Tensor(array, self.state.tokens.device)

    def seat(self, seat: int, settings: np.ndarray, tokens: Sequence[int]) -> None:
        if self.geometry.lockstep:  # a call of `generate` begins, and the model may have changed
            self.captured[_forward].version = object()
        row = np.zeros((1, self.geometry.row_length), np.int32)
        row[0, : len(settings)] = settings
        row[0, len(settings) : len(settings) + len(tokens)] = tokens
        place = Variable("seat", 0, self.geometry.seats - 1).bind(seat)
        self._run(_seat, self._upload(row), place)

    def _next_result(self) -> int:
        self._turn = (self._turn + 1) % self.depth
        return self._turn * self.outputs

    def forward(self, model: Generative, batch: Batch) -> int:
        """Returns where in `results` its first output's token will be."""
        form, length, keys, self._rejected = batch.form, None, None, self._none
        first = batch["result"][0] = self._next_result()
        if form.tokens:
            keys = Variable("keys", 2, self.geometry.most_keys).bind(max(batch.keys, 2))
            length = Variable("length", 2, form.tokens).bind(max(batch.length, 2))
            if self._gpu and batch.length == self.geometry.chunk:  # most steps have this length
                length = batch.length
        self.decoded += not form.tokens
        self._run(_forward, model, form, self._upload(batch.array), length, keys)
        return first

    def follow(self, model: Generative, batches: Sequence[Batch]) -> int:
        """`forward` of `batches[n]` with a new draft, if the latest step rejects n of its own."""
        form, first = batches[0].form, self._next_result()
        for batch in batches:
            batch["result"][0] = first
        arrays = self._upload(np.stack([batch.array for batch in batches]))
        array, self._rejected = self._run(_follow, form, arrays)
        self._run(_forward, model, form, array, None, None)
        return first

    def _draws(self, draws: Sequence[Draw]) -> tuple[Tensor, Any]:
        array = np.zeros((5, self.outputs), np.int32)
        array[3:] = NOWHERE
        output, seat, place, stores = columns(draws, len(Draw._fields))
        target = seat * self.geometry.row_length + sampling.SETTINGS + place
        result = self._turn * self.outputs + output
        array[:, : len(draws)] = output, seat, place, np.where(stores, target, NOWHERE), result
        if self.geometry.lockstep:
            return self._upload(array), self.outputs
        if len(draws) == 1 or self.outputs == 2:  # a lone row's kernels divide it among threads
            return self._upload(array), len(draws)
        return self._upload(array), Variable("draws", 2, self.outputs).bind(len(draws))

    def sample(self, draws: Sequence[Draw], features: Features) -> None:
        self._run(_sample, *self._draws(draws), features, self._rejected)

    def report(self, draws: Sequence[Draw]) -> None:
        """Fills a row of `state.logprobs` for each."""
        self._run(_report, *self._draws(draws))

    def read(self, reported: bool, queue_more: Callable[[], Any] | None) -> tuple[list[int], Any]:
        """`results`, and `logprobs` if any are `reported`. Both are on their way to the host
        before `queue_more` gives the device work that overwrites them."""
        results: list[int] = []

        def read_results() -> None:
            results.extend(self.state.results._read(queue_more).tolist())

        logprobs = self.state.logprobs._read(read_results) if reported else None
        if not results:  # only a device that works by itself calls back
            read_results()
        return results, logprobs

    def warm_up(self, model: Generative) -> None:
        """Captures every step, on work that stores nothing."""
        geometry = self.geometry
        tables = np.zeros((len(geometry.windows), 1, geometry.capacity // geometry.page), np.int32)
        # A capture made far below its largest sizes would not serve them.
        lengths = [(form, form.tokens // 3) for form in self.reading]
        lengths += [(self.reading[-1], geometry.chunk)] * self._gpu
        lengths += [(form, 0) for form in self.decoding + self.checking]
        steps: list[Any] = [functools.partial(self.seat, 0, np.zeros(0, np.int32), ())]
        for form, length in lengths:
            batch = pack(geometry, form, tables, [], 0)
            batch.length, batch.keys = length, geometry.most_keys // 4
            steps.append(functools.partial(self.forward, model, batch))
        for form in self.checking[:1]:
            batches = [pack(geometry, form, tables, [], 0)] * form.queries
            steps.append(functools.partial(self.follow, model, batches))
        for count in {1, min(max(self.outputs // 8, 2), self.outputs)}:
            draws = [Draw(n, 0, 0, False) for n in range(count)]
            steps.append(functools.partial(self.report, draws))
            for features in itertools.product((False, True), repeat=len(Features._fields)):
                steps.append(functools.partial(self.sample, draws, Features(*features)))
        for step in steps:
            for _ in ("compiled", "captured", "replayed"):
                step()
        Device[model.device].synchronize()
