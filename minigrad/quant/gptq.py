"""GPTQ's settings, and its calibration inputs."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.helpers import Context, dedup
from minigrad.ir.packed import QuantizedDType
from minigrad.nn import Linear
from minigrad.quant.api import quantize_
from minigrad.quant.gptq_sweep import Sweep
from minigrad.quant.journal import Journal
from minigrad.quant.layers import (
    Layer,
    Report,
    check_count,
    check_switches,
    tag_of,
)
from minigrad.quant.recorder import (
    Call,
    MultiTensor,
    MultiTensorInputRecorder,
    leaves_of,
    split_calls,
)
from minigrad.quant.rounding import GridConfig, RoundingConfig, check_format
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
