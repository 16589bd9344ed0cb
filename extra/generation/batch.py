"""One step's work as a flat array of integers: the host packs it, and the device reads it.

A step either decodes, with a row of queries for each sequence, or reads prompts. Then it has one
row: a token for each sequence that is decoding, followed by the chunks of the prompts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import Tensor

from .sampling import SETTINGS

NOWHERE = -1  # as an index, it drops a write


class Geometry(NamedTuple):
    """The sizes of a decoder's memory. Each running sequence has a seat."""

    seats: int
    capacity: int  # of a sequence, in whole pages of positions
    page: int  # positions
    chunk: int  # the most tokens in a step
    windows: tuple[int | None, ...]  # layers with the same one share their page numbers
    pages: tuple[int, ...]  # for each window
    lockstep: bool  # all prompts are read first, and then every seat is in every step

    @property
    def row_length(self) -> int:
        """In the table of tokens, where a seat's sampling settings come first."""
        return SETTINGS + self.capacity + 1

    @property
    def most_keys(self) -> int:
        """That the chunks of one step see between them."""
        return min(self.seats * self.capacity, self.capacity + self.chunk)


class Form(NamedTuple):
    """The sizes that decide a step's kernels."""

    rows: int  # sequences that decode
    queries: int = 1  # for each: its latest token, and those drafted after it
    tokens: int = 0  # the most in all, if the step reads prompts

    def outputs(self, seats: int) -> int:
        return min(seats, self.tokens) or self.rows * self.queries


class Span(NamedTuple):
    """The tokens of one sequence that a step reads."""

    seat: int
    start: int
    count: int  # type: ignore[assignment]
    stores: bool  # whether the likeliest token goes into the table as the next one
    known: int = 0  # RoPE that depends on the text's length takes it to be at least this,
    padding: int = 0  # and this much longer


@functools.lru_cache(256)
def _layout(geometry: Geometry, form: Form) -> tuple[int, dict[str, tuple[slice, tuple[int, ...]]]]:
    groups, outputs = len(geometry.windows), form.outputs(geometry.seats)
    tokens = form.tokens or form.rows * form.queries
    shapes = {
        "result": (1,),  # where the chosen tokens go for the host to read
        "source": (tokens,),  # each token's place in the table
        "position": (tokens,),
        "reach": (tokens,),
        "slot": (groups, tokens),  # and that of its keys in the cache
        "target": (outputs,),  # each chosen token's place in the table
        "start": (form.rows,),  # the positions of each row's first query, and of its last
        "end": (form.rows,),
        "table": (groups, form.rows, geometry.capacity // geometry.page),
    }
    if form.queries > 1:
        shapes["draft"] = (form.rows * form.queries,)  # tokens that are not in the table yet
    if form.tokens:
        shapes["last"] = (outputs,)  # the tokens whose logits are wanted
        shapes["keys"] = (groups, geometry.most_keys)  # the slots that the chunks see
        shapes["low"] = shapes["high"] = (groups, tokens)  # each token's run of those
    fields, size = {}, 0
    for name, shape in shapes.items():
        fields[name] = slice(size, size + math.prod(shape)), shape
        size += -(-math.prod(shape) // 4) * 4  # so that kernels can load 16 bytes at a time
    return size, fields


class Batch:
    """The fields of a step's array, which is NumPy's on the host and a Tensor on the device.

    A step that reads prompts has `length` tokens, which see `keys` keys.
    """

    def __init__(self, geometry: Geometry, form: Form, array: Any, length: Any, keys: Any) -> None:
        self.geometry, self.form, self.array = geometry, form, array
        self.length, self.keys = length, keys
        self._fields = _layout(geometry, form)[1]

    def __getitem__(self, name: str) -> Any:
        part, shape = self._fields[name]
        return self.array[part].reshape(shape)

    def to(self, device: str) -> Batch:
        return Batch(self.geometry, self.form, self.array.to(device), self.length, self.keys)

    def by_token(self, values: Tensor) -> Tensor:
        """A field with a value for each token, shaped as the model's input."""
        if self.form.tokens:
            return values[: self.length].unsqueeze(0)
        return values.reshape(self.form.rows, self.form.queries)

    def wanted(self, hidden: Tensor) -> Tensor:
        """The hidden states [outputs, 1, size] that logits are computed from."""
        if not self.form.tokens:
            return hidden.reshape(-1, 1, hidden.shape[2])
        return hidden[0][self["last"].to(hidden.device)].unsqueeze(1).contiguous()


def columns(records: Sequence[tuple[int, ...]], width: int) -> np.ndarray:
    """Several times as fast as `np.array`, which inspects each named tuple."""
    return np.fromiter(itertools.chain.from_iterable(records), np.int32).reshape(-1, width).T


def pack(
    geometry: Geometry,
    form: Form,
    tables: np.ndarray,
    spans: Sequence[Span],
    rows: int,
    drafted: Sequence[int] = (),
) -> Batch:
    """The first `rows` of `spans` decode, and what follows their first tokens is `drafted`.

    `tables` [windows, seats, pages] has page numbers.
    """
    batch = Batch(geometry, form, np.zeros(_layout(geometry, form)[0], np.int32), 0, 0)
    seat, start, count, stores, known, padding = columns(spans, len(Span._fields))
    ends, owner = count.cumsum(), np.arange(len(spans)).repeat(count)
    within = np.arange(len(owner)) - (ends - count)[owner]
    places = np.arange(len(owner)) if form.tokens else owner * form.queries + within
    position = start[owner] + within
    source = seat[owner] * geometry.row_length + SETTINGS + position

    def slots(table: np.ndarray, seats: Any, positions: np.ndarray) -> np.ndarray:
        pages = table[..., seats, positions // geometry.page]
        return pages * geometry.page + positions % geometry.page

    for name in ("slot", "target", "start", "end"):
        batch[name][:] = NOWHERE
    batch["source"][:] = SETTINGS
    batch["source"][places], batch["position"][places] = source, position
    batch["reach"][places] = np.maximum(position + 1, known[owner]) + padding[owner]
    batch["slot"][:, places] = slots(tables, seat[owner], position)
    batch["start"][:rows], batch["end"][:rows] = start[:rows], (start + count - 1)[:rows]
    batch["table"][:, :rows] = tables[:, seat[:rows]]
    if form.queries > 1:
        batch["draft"][:] = NOWHERE
        batch["draft"][places[within > 0]] = drafted
    if not form.tokens:
        batch["target"][places] = np.where(stores[owner], source + 1, NOWHERE)
        return batch

    batch["last"][: len(spans)] = ends - 1
    batch["target"][: len(spans)] = np.where(stores, source[ends - 1] + 1, NOWHERE)
    batch["low"][:], batch["high"][:], batch.length = geometry.most_keys, NOWHERE, len(owner)
    for group, window in enumerate(geometry.windows):
        used = 0
        for span, end in zip(spans[rows:], ends[rows:], strict=True):
            own = slice(end - span.count, end)
            lows = np.maximum(position[own] + 1 - (window or geometry.capacity), 0)
            seen = np.arange(lows[0], span.start + span.count)
            batch["keys"][group, used : used + len(seen)] = slots(tables[group], span.seat, seen)
            batch["low"][group, own] = lows + used - lows[0]
            batch["high"][group, own] = position[own] + used - lows[0]
            used += len(seen)
        batch.keys = max(batch.keys, used)
    return batch
