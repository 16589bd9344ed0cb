"""The tuned method: GPTQ, then gradient descent block by block, then distillation."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.dtype import dtypes
from minigrad.engine.modes import ModeBlock
from minigrad.ir.packed import PLANES
from minigrad.jit import TinyJit
from minigrad.nn import Linear
from minigrad.quant.blocks import Blocks
from minigrad.quant.gptq import GPTQConfig
from minigrad.quant.gptq_sweep import Sweep
from minigrad.quant.journal import Journal
from minigrad.quant.layers import Report, blamed_on, check_choice, check_weight, working_copy
from minigrad.quant.learning import Learner, Student, learn
from minigrad.quant.lockstep import standing_in
from minigrad.quant.recorder import Call, copied
from minigrad.quant.residual import residual_streams
from minigrad.quant.rounding import Format, check_format
from minigrad.quant.sensitivity import Sensitivity, logits_of, spend_bits
from minigrad.tensor import Tensor

_MEASURED = 6  # calls, for the sensitivities
_HELD_OUT = 24  # one call in so many
_BLOCK_RATE, _DISTIL_RATE = 0.004, 0.002  # in steps of a group's grid
# How far a code can move in all. GPTQ's roundings make up for each other, so one is changed only if
# nearly every step agrees.
_CODE_TRAVEL = 0.57


@dataclass
class TunedConfig(GPTQConfig):
    """For a model that gives logits. Each step of learning takes one of the calibration inputs.

    `bits` that are no whole number are a mean, and the most sensitive layers get more.
    """

    bits: float = 4  # type: ignore[assignment]
    zero: str = "float"
    static_groups: bool = True
    block_steps: int = field(default=24, repr=False)
    distil_steps: int = field(default=48, repr=False)
    progress: bool = field(default=False, repr=False, compare=False)

    def _check_format(self) -> None:
        if isinstance(self.bits, float) and not 2 <= self.bits <= 8:
            raise ValueError(f"a mean of {self.bits} bits is not supported, only from 2 to 8")
        self.bits = int(self.bits) if self.bits in PLANES else self.bits
        check_format(2 if isinstance(self.bits, float) else self.bits, self.zero)
        check_choice("static_groups", self.static_groups, (True,))
        for name in ("block_steps", "distil_steps"):
            if type(steps := getattr(self, name)) is not int or steps < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, not {steps!r}")

    def _fit(
        self,
        model: Any,
        layers: dict[str, Linear],
        calls: list[Call],
        journal: Journal,
        report: Report,
    ) -> dict[str, Tensor]:
        if len(calls) < 2:
            raise ValueError(
                "the tuned method needs at least 2 calibration inputs: one is held out"
            )
        for name, layer in layers.items():
            with blamed_on(name):
                check_weight(working_copy(layer.weight))
                self.format_for(layer.weight)
        with ModeBlock(no_grad=False, training=False):
            results = _Tuning(self, model, layers, calls, journal).run()
        for name, result in results.items():
            report(name, layers[name].weight, result)
        return results


class _WeightedSweep(Sweep):
    """Rows count by what their errors cost. It trusts the calibration's correlations less, too."""

    shrinkage, refits = 0.15, 2

    def __init__(self, tuning: _Tuning) -> None:
        model, layers, calls = tuning.model, tuning.layers, tuning.calls
        streams = residual_streams(lambda: logits_of(model, copied(calls[0])), layers.values())
        super().__init__(tuning.config, model, layers, calls, streams)
        self.tuning = tuning

    def format_for(self, name: str, weight: Tensor) -> Format:
        return self.tuning.formats[name]

    def weighted(self, name: str, x: Tensor) -> Tensor:
        # The Hessian gets the costs' square root: with all of it, too few rows would count.
        costs = self.tuning.sensitivity.by_position(name, x)
        return x * Tensor(np.maximum(costs, 1e-8) ** 0.25, x.device, x.dtype)


class _Tuning:
    def __init__(
        self,
        config: TunedConfig,
        model: Any,
        layers: dict[str, Linear],
        calls: list[Call],
        journal: Journal,
    ) -> None:
        self.config, self.model, self.layers, self.journal = config, model, layers, journal
        self.device = next(iter(layers.values())).weight.device
        held = np.linspace(len(calls) - 1, 0, max(len(calls) // _HELD_OUT, 1)).astype(int).tolist()
        self.held_out = [calls[place] for place in held]
        order = np.random.default_rng(0).permutation(len(calls))
        self.calls = [calls[place] for place in order if place not in held]
        logits_of(model, copied(calls[0]))
        self.blocks = Blocks(model, layers, copied(calls[0])) if config.block_steps else None
        self.sensitivity = self._measure()
        self.formats = self._formats()

    def _bar(self, label: str, items: Iterable[Any] | None = None, **settings: Any) -> Any:
        from tqdm import tqdm

        interval, hidden = 0.1 if sys.stderr.isatty() else 10, not self.config.progress
        return tqdm(items, label, mininterval=interval, disable=hidden, **settings)

    def _measure(self) -> Sensitivity:
        journal = self.journal.section(self.blocks is None)
        if saved := journal.load("sensitivity", "CPU"):
            return Sensitivity({key: value.numpy() for key, value in saved.items()})
        parts = self.layers | (self.blocks.named if self.blocks else {})
        calls = self._bar("sensitivity", self.calls[:_MEASURED])
        journal.save("sensitivity", (found := Sensitivity.measure(self.model, parts, calls)).sums)
        return found

    def _formats(self) -> dict[str, Format]:
        config, weights = self.config, {name: each.weight for name, each in self.layers.items()}
        formats = {name: config.format_for(weight) for name, weight in weights.items()}
        bits = {name: form.bits for name, form in formats.items()}
        if isinstance(config.bits, float):
            cost = functools.partial(self.sensitivity.rounding_cost, group_size=config.group_size)
            costs = {name: cost(name, weight) for name, weight in weights.items()}
            bits = spend_bits(config.bits, costs, {n: w.numel() for n, w in weights.items()})
        # bfloat16 is too coarse to learn in, and float32 would waste half a bit for each weight.
        return {
            name: dataclasses.replace(form, bits=bits[name], stored=dtypes.float16)
            for name, form in formats.items()
        }

    def _learners(self, weights: dict[str, Tensor], rounding: float) -> dict[str, Learner]:
        return {
            n: Learner(self.layers[n], w, self.formats[n], rounding) for n, w in weights.items()
        }

    def run(self) -> dict[str, Tensor]:
        config = self.config
        with self._bar("GPTQ", total=len(self.layers)) as bar:
            weights = _WeightedSweep(self).run(self.journal, lambda *_: bar.update())
        journal = self.journal.section(config.block_steps)
        if self.blocks:
            self._tune_blocks(self.blocks, weights, journal)
        if config.distil_steps and weights:
            weights = self._distil(weights, journal.section(config.distil_steps))
        return weights

    def _tune_blocks(self, blocks: Blocks, weights: dict[str, Tensor], journal: Journal) -> None:
        """Each block learns to give the float block's output from its quantized input."""
        steps, first = self.config.block_steps, next(iter(blocks.named))
        calls = self.calls[:steps] + self.held_out
        with Tensor.test():
            exact = inputs = [blocks.apply(first, copied(call), None).realize() for call in calls]

        @Tensor.test()
        def outputs(name: str, hiddens: list[Tensor]) -> list[Tensor]:
            step = TinyJit(lambda call, hidden: blocks.apply(name, call, hidden), state=[])
            return [
                step(copied(c), hidden).realize() for c, hidden in zip(calls, hiddens, strict=True)
            ]

        for name in self._bar("blocks", blocks.named):
            own = {n: weight for n, weight in weights.items() if n.startswith(f"{name}.")}
            exact = outputs(name, exact)
            if saved := journal.load(name, exact[0].device):
                own = saved
            elif own:
                batches = list(zip(calls, inputs, exact, strict=True))
                own = self._tune_block(blocks, name, own, batches, journal.section(name))
                journal.save(name, own)
            weights |= own
            with standing_in((self.layers[n], weight) for n, weight in own.items()):
                inputs = outputs(name, inputs)

    def _tune_block(
        self,
        blocks: Blocks,
        name: str,
        weights: dict[str, Tensor],
        batches: list[Any],
        journal: Journal,
    ) -> dict[str, Tensor]:
        device = batches[0][2].device
        features = Tensor(self.sensitivity.by_output(name), device)
        batches = [(*b, Tensor(self.sensitivity.by_position(name, b[2]), device)) for b in batches]

        def loss(student: Student, batch: Any) -> Tensor:
            call, hidden, wanted, positions = batch
            with student():
                errors = blocks.apply(name, copied(call), hidden).float() - wanted.float()
            return (errors.square() * features * positions).mean(-1).sum()

        count, steps = len(batches) - len(self.held_out), range(self.config.block_steps)
        travel = _BLOCK_RATE * len(steps) / 2  # on average the rate is half of its peak
        learners = self._learners(weights, _CODE_TRAVEL / travel)
        training = [batches[step % count] for step in steps]
        return learn(learners, loss, training, batches[count:], _BLOCK_RATE, journal)

    def _distil(self, weights: dict[str, Tensor], journal: Journal) -> dict[str, Tensor]:
        """The whole model's scales and zeros learn to give the float model's predictions."""

        def loss(student: Student, call: Call) -> Tensor:
            wanted = logits_of(self.model, copied(call)).detach().log_softmax(-1)
            with student():
                found = logits_of(self.model, copied(call)).log_softmax(-1)
            return (wanted.exp() * (wanted - found)).sum()  # a mean's gradients underflow float16

        # It starts where the blocks stopped, with calls that they did not see.
        steps = range(self.config.block_steps, self.config.block_steps + self.config.distil_steps)
        calls = [self.calls[step % len(self.calls)] for step in steps]
        bar = functools.partial(self._bar, "distillation")
        learners = self._learners(weights, 0)
        return learn(learners, loss, calls, self.held_out, _DISTIL_RATE, journal, bar)
