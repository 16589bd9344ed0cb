"""The two jitted functions of a run: a training step, and the held-out loss."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad import Tensor, TinyJit, dtypes
from minigrad.helpers import ceil_div
from minigrad.nn.training import Trainer

from ..models.llama import LlamaForCausalLM
from ..token_ids import IGNORED
from .rows import Batches, Row


class Steps:
    """Each rank takes its share of a batch's rows, `micro_batch` of them at a time."""

    def __init__(self, model: LlamaForCausalLM, trainer: Trainer, micro_batch: int | None) -> None:
        self.device, self.group, self.micro_batch = model.device, trainer.group, micro_batch

        def loss_and_count(table: Tensor) -> tuple[Tensor, Tensor]:
            ids, labels, positions = table
            return model.loss(ids, labels, position_ids=positions), (labels != IGNORED).sum()

        @Tensor.train()
        def train(tables: list[Tensor]) -> Tensor:
            losses, counts = zip(*map(loss_and_count, tables), strict=True)
            return trainer.step(*losses, weights=counts)

        @Tensor.test()
        def measure(table: Tensor) -> Tensor:
            loss, count = loss_and_count(table)
            return Tensor.stack((count > 0).where(loss * count, 0.0), count.cast(loss.dtype))

        self._train, self._measure = TinyJit(train), TinyJit(measure)

    def _tables(self, batches: Batches, rows: Sequence[Row]) -> list[Tensor]:
        """They have the same shapes in every step and on every rank."""
        rank, ranks = (self.group.rank, self.group.size) if self.group else (0, 1)
        share = ceil_div(batches.size, ranks)
        own, each = rows[rank::ranks], min(self.micro_batch or share, share)
        parts = (own[start : start + each] for start in range(0, share, each))
        return [Tensor(batches.arrays(part, each), self.device) for part in parts]

    def train(self, batches: Batches, rows: Sequence[Row]) -> float:
        return self._train(self._tables(batches, rows)).item()

    def mean_loss(self, batches: Batches) -> float:
        """For each labelled token of all the rows."""
        totals = np.zeros(2)
        for step in range(batches.per_epoch):
            for table in self._tables(batches, batches.at(step)):
                totals += self._measure(table).numpy()
        if self.group:
            totals = self.group.all_reduce(Tensor(totals, self.device, dtypes.float64)).numpy()
        return totals[0] / totals[1]
