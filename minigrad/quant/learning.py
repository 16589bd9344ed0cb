"""Quantized weights as parameters, and the loop that trains them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from minigrad.dtype import dtypes
from minigrad.formats.packed_array import codes_of, from_codes, table_of
from minigrad.ir.packed import QuantizedDType
from minigrad.jit import TinyJit
from minigrad.nn import Linear
from minigrad.nn.optim import Adam
from minigrad.nn.state import get_state_dict
from minigrad.quant.journal import Journal
from minigrad.quant.lockstep import standing_in
from minigrad.quant.rounding import Format, Grid, Groups
from minigrad.tensor import Tensor

_SAVE_SECONDS = 60


def _through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The rounded value, with the exact one's gradient."""
    return rounded.detach() + (exact - exact.detach())


class Learner:
    """A layer's quantized weight, and changes to it that start at zero.

    Each change is counted in steps of its group's grid, so that one rate suits every layer.
    """

    def __init__(self, layer: Linear, start: Tensor, form: Format, rounding: float) -> None:
        """`rounding` is how many times faster than the grids the codes learn; 0 keeps them."""
        assert isinstance(start.dtype, QuantizedDType)
        self.layer, self.start, self.form, self.rounding = layer, start, form, rounding
        self.groups, device = Groups(start.shape, start.dtype.group_size), start.device
        self.codes = Tensor(codes_of(start), device)
        scale = Tensor(table_of(start, "scales"), device)
        if form.zero == "symmetric":
            self.first = Grid(scale, scale.full_like(1 << form.bits - 1))
        else:
            name = "offsets" if form.zero == "float" else "zeros"
            self.first = Grid(scale, Tensor(table_of(start, name), device))
        shapes = {"scale": scale.shape}
        shapes |= {"shift": scale.shape} if form.zero == "float" else {}
        shapes |= {"codes": start.shape} if rounding else {}
        self.changes = {
            name: Tensor.zeros(shape, dtype=dtypes.float32, device=device).contiguous()
            for name, shape in shapes.items()
        }
        Tensor.realize(self.codes, *self.first, *self.changes.values())

    def _grid(self) -> Grid:
        (scale, shift), half = self.first, self.form.top / 2
        growth = scale * self.changes["scale"] * (2 / half)  # most codes are within half / 2
        if self.form.zero == "float":  # it grows about its middle
            shift = shift + scale * self.changes["shift"] - growth * half
        exact = Grid(scale + growth, shift)
        rounded = self.form.storable(Grid(*(each.detach() for each in exact)))
        return Grid(*(_through(*both).contiguous() for both in zip(exact, rounded, strict=True)))

    def _codes(self) -> Tensor:
        if not self.rounding:
            return self.codes.float()
        exact = self.codes.float() + self.changes["codes"] * self.rounding
        return _through(exact, exact.round().clamp(self.form.bottom, self.form.top))

    def values(self) -> Tensor:
        grid = Grid(*(self.groups.spread(each) for each in self._grid()))
        return self.form.values(self._codes(), grid).cast(self.form.compute)

    def result(self) -> Tensor:
        assert isinstance(self.start.dtype, QuantizedDType)
        tables = self.form.tables(Grid(*(each.detach() for each in self._grid())))
        codes = self._codes().detach().cast(dtypes.uint8).contiguous()
        return from_codes(self.start.dtype, codes, tables).realize()


Student = Callable[[], contextlib.AbstractContextManager[None]]  # inside, the weights are quantized


def learn(
    learners: Mapping[str, Learner],
    loss: Callable[[Student, Any], Tensor],
    batches: Sequence[Any],
    held_out: Sequence[Any],
    rate: float,
    journal: Journal,
    progress: Callable[[range], Iterable[int]] = iter,
) -> dict[str, Tensor]:
    """The weights after a step on each batch, or as they were if that did not help `held_out`."""
    params = [change for each in learners.values() for change in each.changes.values()]
    optimizer = Adam(params, rate, b2=0.99, eps=1e-12)

    def student() -> contextlib.AbstractContextManager[None]:
        return standing_in((each.layer, each.values()) for each in learners.values())

    def train(batch: Any) -> None:
        slopes = loss(student, batch).gradient(*params, materialize_grads=True)
        Tensor.realize(*optimizer.schedule_step_with_grads(slopes), *params)

    def test() -> float:
        with Tensor.test():
            return sum(loss(student, batch).item() for batch in held_out)

    step, state = TinyJit(train, state=[optimizer]), get_state_dict(optimizer)
    saved, saved_at = journal.load("training", optimizer.device), time.monotonic()
    first, before = saved.pop("progress").tolist() if saved else (0, test())
    for name, value in saved.items():
        state[name].assign(value.to(state[name].device)).realize()
    for number in progress(range(int(first), count := len(batches))):
        # Adam's first steps move every parameter by the whole rate, so it rises slowly.
        share = min(4 * (number + 1) / count, 4 / 3 * (1 - number / count))
        optimizer.lr.assign([rate * share]).realize()
        step(batches[number])
        if time.monotonic() > saved_at + _SAVE_SECONDS:
            reached = Tensor([number + 1, before], dtype=dtypes.float64)
            journal.save("training", state | {"progress": reached})
            saved_at = time.monotonic()
    after = test()
    return {
        name: each.result() if after < before else each.start for name, each in learners.items()
    }
