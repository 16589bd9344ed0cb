"""GPTQ for a whole model: each layer is fitted to what its quantized predecessors feed it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.engine.randomness import random_stream
from minigrad.engine.rehearsal import rehearsal
from minigrad.helpers import Context, dedup
from minigrad.ir.packed import QuantizedDType
from minigrad.nn import Linear
from minigrad.quant.api import quantize_
from minigrad.quant.gptq_factor import Factor, Factoring, RehearsedFactoring
from minigrad.quant.gptq_solver import Solver, block_size_for
from minigrad.quant.gptq_statistics import statistics
from minigrad.quant.journal import Journal
from minigrad.quant.layers import (
    Layer,
    Report,
    blamed_on,
    check_count,
    check_switches,
    check_weight,
    tag_of,
    working_copy,
)
from minigrad.quant.lockstep import Run, watching
from minigrad.quant.recorder import (
    Call,
    MultiTensor,
    MultiTensorInputRecorder,
    copied,
    leaves_of,
    split_calls,
)
from minigrad.quant.rounding import Format, GridConfig, RoundingConfig, check_format
from minigrad.tensor import Tensor


@dataclass
class GPTQConfig(GridConfig):
    """`calibration` is a recorder, or the model's inputs: each a tensor or a tuple of arguments.

    `clip` searches for each group's range. `fit_float` makes each layer aim at the float model's
    outputs, so that it also makes up for the error of the layers before it. With
    `static_groups`, act-order leaves the stored columns where they are. Finished layers are kept in
    the folder `resume`, where a run with the same model, inputs and settings finds them.
    """

    block_size: int = 128
    damping: float = 0.01
    act_order: bool = True
    zero: str = "integer"
    clip: bool = True
    fit_float: bool = True
    calibration: Any = field(default=None, repr=False, compare=False)
    static_groups: bool = False
    resume: str | os.PathLike[str] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_format()
        check_count("block_size", self.block_size)
        check_switches(act_order=self.act_order, clip=self.clip, fit_float=self.fit_float)
        check_switches(static_groups=self.static_groups)
        if not isinstance(self.damping, int | float) or not 0 <= self.damping < math.inf:
            raise ValueError(f"damping must be a number that is not negative, not {self.damping!r}")
        self.static_groups = self.static_groups or self.gguf_type is not None

    def _check_format(self) -> None:
        check_format(self.bits, self.zero)

    def dtype_for(self, weight: Tensor) -> QuantizedDType:
        reordered = self.act_order and not self.static_groups
        return super().dtype_for(weight).changed(act_order=reordered)

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        """Without inputs to go by, as for an embedding, the best that can be done is to round."""
        rounding = RoundingConfig(
            self.whole_bits(), self.group_size, self.zero, clip=self.clip, gguf_type=self.gguf_type
        )
        return rounding.quantize(weight)

    def _calls(self, device: str) -> list[Call]:
        given = self.calibration
        if isinstance(given, str | os.PathLike):
            raise ValueError("GPTQ's calibration is the model's inputs, not text or a file's name")
        single = Tensor | MultiTensor | np.ndarray | dict
        if isinstance(given, single) or not isinstance(given, Iterable):
            given = [] if given is None else [given]
        calls = []
        for each in given:
            if isinstance(each, MultiTensorInputRecorder):
                calls += each.calls
            elif isinstance(each, dict):
                calls += split_calls((), each)
            else:
                each = Tensor(each, device) if isinstance(each, np.ndarray) else each
                calls += split_calls(each if isinstance(each, tuple) else (each,), {})
        if not calls:
            raise ValueError("GPTQ needs calibration inputs: pass GPTQConfig(calibration=...)")
        sizes = [leaf.numel() for leaf in leaves_of(calls) if isinstance(leaf, Tensor)]
        if sizes and not any(sizes):
            raise ValueError("GPTQ's calibration inputs are all empty")
        return calls

    def run(self, model: Any, layers: dict[str, Layer], report: Report) -> dict[str, Tensor]:
        calls = self._calls(next(iter(layers.values())).weight.device)
        if not callable(model):
            raise TypeError(f"GPTQ runs the model, and a {type(model).__name__} cannot be called")
        linear = {name: layer for name, layer in layers.items() if isinstance(layer, Linear)}
        with Context(ALLOW_TF32=0, JIT=1):
            journal = Journal.of(self.resume, linear, calls).section(self)
            results = self._fit(model, linear, calls, journal, report)
        if missed := dedup(tag_of(name) for name in linear if name not in results):
            message = f"GPTQ: calibration never called {', '.join(missed)}, so they are rounded"
            warnings.warn(message, stacklevel=3)
        rest = {name: layer for name, layer in layers.items() if name not in results}
        return results | super().run(model, rest, report)

    def _fit(
        self,
        model: Any,
        layers: dict[str, Linear],
        calls: list[Call],
        journal: Journal,
        report: Report,
    ) -> dict[str, Tensor]:
        """The quantized weights of the layers that the model calls."""
        return Sweep(self, model, layers, calls).run(journal, report)


class Sweep:
    """Goes through the layers in the order that the model calls them."""

    shrinkage = 0.0

    def __init__(
        self, config: GPTQConfig, model: Any, layers: dict[str, Linear], calls: list[Call]
    ) -> None:
        self.config, self.layers = config, layers
        self.quantized: dict[int, Tensor] = {}
        self.floats: dict[int, Tensor] = {}
        seeds = [random_stream.advance(1).key for _ in calls]

        def run(place: int, weights: dict[int, Tensor]) -> Run:
            args, kwargs = copied(calls[place])  # the model may write to them
            return Run(functools.partial(model, *args, **kwargs), weights, seeds[place])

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
        pairs = []
        for place, run in enumerate(self.runs):
            if run.layer is layer and run.x is not None and run.x.numel():
                # Where the two models route a token differently, their rows do not correspond.
                twin = self.twins[place] if self.twins and not hasattr(layer, "routed") else run
                alike = twin.layer is layer and twin.x is not None and twin.x.shape == run.x.shape
                pairs.append((run.x, twin.x if alike and twin.x is not None else run.x))
        if pairs and self.last_statistics is None and weight.device.startswith("CUDA"):
            self._rehearse(pairs[0][0])
        return self._solve(name, weight, pairs, self.factoring)

    def _solve(
        self,
        name: str,
        weight: Tensor,
        pairs: list[tuple[Tensor, Tensor]],
        kind: Callable[..., Factoring],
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
        return solver.solve(weight.detach(), *self.last_statistics, config.act_order)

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


class Int4WeightOnlyGPTQQuantizer:
    """torchao's interface and format: 4 bits, a float zero and no act-order."""

    def __init__(
        self, group_size: int = 64, blocksize: int = 128, percdamp: float = 0.01, **settings: Any
    ) -> None:
        form = {"zero": "float", "act_order": False}
        self.config = GPTQConfig(4, group_size, blocksize, percdamp, **{**form, **settings})

    def quantize(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Quantizes `model` in place, given its arguments with MultiTensors among them."""
        recorder = MultiTensorInputRecorder()
        recorder.calls = split_calls(args, kwargs) if args or kwargs else []
        quantize_(model, dataclasses.replace(self.config, calibration=recorder))
        return model
