"""GPTQ for a whole model: each layer is fitted to what its quantized predecessors feed it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

from minigrad.engine.randomness import random_stream
from minigrad.engine.rehearsal import rehearsal
from minigrad.helpers import Context
from minigrad.nn import Linear
from minigrad.quant.gptq_factor import Factor, Factoring, RehearsedFactoring
from minigrad.quant.gptq_solver import Solver, block_size_for
from minigrad.quant.gptq_statistics import residual_pull, statistics
from minigrad.quant.journal import Journal
from minigrad.quant.layers import (
    Report,
    blamed_on,
    check_weight,
    working_copy,
)
from minigrad.quant.lockstep import Run, watching
from minigrad.quant.recorder import (
    Call,
    copied,
)
from minigrad.quant.rounding import Format
from minigrad.tensor import Tensor

# Of a residual stream's error, how much a layer aims to cancel. All of it would fit the noise too.
_CANCELLED = 0.5


class Settings(Protocol):
    """See `GPTQConfig`."""

    group_size: int | None
    block_size: int
    damping: float
    act_order: bool
    clip: bool
    fit_float: bool
    static_groups: bool

    def format_for(self, weight: Tensor) -> Format: ...


class Sweep:
    """Goes through the layers in the order that the model calls them."""

    shrinkage, refits = 0.0, 0

    def __init__(
        self,
        config: Settings,
        model: Any,
        layers: dict[str, Linear],
        calls: list[Call],
        streams: dict[int, int] | None = None,
    ) -> None:
        """A layer of one of the residual `streams` also makes up for the errors in that."""
        self.config, self.layers, self.streams = config, layers, streams or {}
        self.quantized: dict[int, Tensor] = {}
        self.floats: dict[int, Tensor] = {}
        seeds = [random_stream.advance(1).key for _ in calls]

        def run(place: int, weights: dict[int, Tensor]) -> Run:
            args, kwargs = copied(calls[place])  # the model may write to them
            return Run(
                functools.partial(model, *args, **kwargs), weights, seeds[place], self.streams
            )

        places = range(len(calls))
        self.runs = [run(place, self.quantized) for place in places]
        self.twins = [run(place, self.floats) for place in places] if config.fit_float else []
        self.factoring, self.solver = functools.cache(Factoring), functools.cache(Solver)
        self.last_inputs: list[Any] = []
        self.last_statistics: tuple[Factor, Tensor | None] | None = None

    def format_for(self, name: str, weight: Tensor) -> Format:
        return self.config.format_for(weight)

    def weighted(self, name: str, x: Tensor) -> Tensor:
        """A layer's input, with each row scaled by how much it should count."""
        return x

    def run(self, journal: Journal, report: Report) -> dict[str, Tensor]:
        names = {id(layer): name for name, layer in self.layers.items()}
        results: dict[str, Tensor] = {}

        def settle(name: str, weight: Tensor, result: Tensor) -> None:
            report(name, weight, result)
            results[name], layer = result, self.layers[name]
            self.quantized[id(layer)], self.floats[id(layer)] = result, layer.weight

        for name, own in self.layers.items():
            for result in journal.load(name, own.weight.device).values():
                settle(name, working_copy(own.weight), result)
        waiting = everyone = self.runs + self.twins
        with watching(self.layers.values(), everyone):
            while len(results) < len(names):
                # A model may be jitted, and a replay would not come by the layers.
                with Context(JIT=0):
                    for run in waiting:
                        run.advance()
                layer = next((run.layer for run in self.runs if run.layer), None)
                if layer is None:
                    break
                name, weight = names[id(layer)], working_copy(layer.weight)
                with blamed_on(name):
                    check_weight(weight)
                    result = self.quantize(name, layer, weight)
                journal.save(name, {name: result})
                settle(name, weight, result)
                waiting = [run for run in everyone if run.layer is layer]
        return results

    def quantize(self, name: str, layer: Linear, weight: Tensor) -> Tensor:
        # Each input, with the float model's in its place if that came the same way.
        pairs, errors, stream = [], [], self.streams.get(id(layer), -1)
        for place, run in enumerate(self.runs):
            if run.layer is layer and run.x is not None and run.x.numel():
                # Where the two models route a token differently, their rows do not correspond.
                twin = self.twins[place] if self.twins and not hasattr(layer, "routed") else run
                alike = twin.layer is layer and twin.x is not None and twin.x.shape == run.x.shape
                pairs.append((run.x, twin.x if alike and twin.x is not None else run.x))
                if alike and twin is not run and stream in run.sums and stream in twin.sums:
                    errors.append((run.x, twin.sums[stream] - run.sums[stream]))
        if pairs and self.last_statistics is None and weight.device.startswith("CUDA"):
            self._rehearse(pairs[0][0])
        owed = residual_pull(errors, functools.partial(self.weighted, name)) if errors else None
        return self._solve(name, weight, pairs, self.factoring, owed)

    def _solve(
        self,
        name: str,
        weight: Tensor,
        pairs: list[tuple[Tensor, Tensor]],
        kind: Callable[..., Factoring],
        owed: Tensor | None = None,
    ) -> Tensor:
        config, (rows, size) = self.config, weight.shape
        factoring = kind(size, block_size_for(size, config.group_size, config.block_size))
        inputs = [x.node for pair in pairs for x in pair]
        if inputs != self.last_inputs or self.last_statistics is None:  # as for Q, K and V
            hessian, drift = statistics(pairs, weight, functools.partial(self.weighted, name))
            factor = factoring(hessian, config.damping, config.act_order, self.shrinkage)
            self.last_inputs, self.last_statistics = inputs, (factor, drift)
        form = self.format_for(name, weight)
        solver = self.solver(
            rows, factoring, form, config.group_size, config.clip, config.static_groups
        )
        (factor, drift), weight = self.last_statistics, weight.detach()
        pull = None if drift is None else weight.float() @ drift
        if owed is not None:
            pull = owed * _CANCELLED + (0 if pull is None else pull)
        return solver.solve(weight, factor, pull, config.act_order, self.refits)

    def _rehearse(self, x: Tensor) -> None:
        """Each shape of weight has dozens of kernels, which a GPU's compilers are slow to make."""

        def blank(like: Tensor, *shape: int) -> Tensor:
            return Tensor.empty(*shape, dtype=like.dtype, device=like.device).realize()

        named = {(each.weight.shape, each.weight.device): n for n, each in self.layers.items()}
        # A weight that cannot be quantized is refused when its turn comes.
        with rehearsal(), contextlib.suppress(ValueError, TypeError):
            for (shape, _), name in named.items():
                weight = blank(self.layers[name].weight, *shape)
                check_weight(weight)
                own, exact = (blank(weight, *x.shape[:-1], shape[1]) for _ in range(2))
                self._solve(name, weight, [(own, exact if self.twins else own)], RehearsedFactoring)
