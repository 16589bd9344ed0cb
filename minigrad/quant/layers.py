"""Which of a model's layers are quantized, and the loop that quantizes them."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.dtype import dtypes
from minigrad.helpers import dedup
from minigrad.nn import Embedding, Linear
from minigrad.nn.state import get_state_dict
from minigrad.tensor import Tensor

Layer = Linear | Embedding
# Told of each layer as it is done: its name, its float weight and its quantized one.
Report = Callable[[str, Tensor, Tensor], None]
HEAD = "lm_head"


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}")


def check_choice(name: str, value: Any, known: Sequence[Any]) -> None:
    if value not in known:
        raise ValueError(f"{name}={value!r} is not supported, only {', '.join(map(repr, known))}")


def check_switches(**switches: Any) -> None:
    """Text such as `no` would otherwise count as true."""
    for name, value in switches.items():
        check_choice(name, value, (True, False))


def tag_of(name: str) -> str:
    """A layer's name without what differs from block to block: `mlp.up_proj`."""
    words = name.split(".")
    return ".".join(w for w in words if w not in ("model", "layers") and not w.isdigit()) or name


def is_named(name: str, by: str) -> bool:
    """Whether `by` is the layer's tag, or some whole words of its name."""
    return by == tag_of(name) or f".{by}." in f".{name}."


def require_named(setting: str, wanted: Collection[str], names: Collection[str]) -> None:
    for each in wanted:
        if not any(is_named(name, each) for name in names):
            tags = ", ".join(dedup(map(tag_of, names)))
            raise ValueError(f"{setting} names {each!r}, which is not in the model; it has {tags}")


def layers_of(model: Any) -> dict[str, Layer]:
    """Linear layers and embeddings, by their paths."""
    kinds: Any = (Linear, Embedding)
    return get_state_dict(model, tensor_type=kinds)


@contextlib.contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot quantize {name or 'the layer'}: {error}") from None


def check_weight(weight: Tensor) -> None:
    if weight.dtype not in dtypes.floats or weight.ndim != 2 or not weight.numel():
        kind = "already quantized" if weight.dtype not in dtypes.all else "not a float matrix"
        raise ValueError(f"its weight {weight!r} is {kind}")
    if not math.isfinite(weight.detach().abs().max().item()):
        raise ValueError("its weight holds NaN or infinity")


@dataclass(kw_only=True)
class Config(ABC):
    """A way to quantize, and the layers to leave alone.

    By default that is `lm_head`, and embeddings along with any layer that shares their weight.
    A shared weight is quantized for all who share it, or for none if one of them is skipped; only
    `embeddings` outranks a skipped `lm_head`.
    """

    skip_modules: Sequence[str] | None = None
    embeddings: bool = False

    def __post_init__(self) -> None:
        check_switches(embeddings=self.embeddings)
        skipped = [HEAD] if self.skip_modules is None else self.skip_modules
        self.skip_modules = [skipped] if isinstance(skipped, str) else list(skipped)
        for name in self.skip_modules:
            if not isinstance(name, str):
                raise ValueError(f"skip_modules holds {name!r}, which is not a layer's name")

    @abstractmethod
    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        """The quantized form of one float matrix."""

    def row_group(self, name: str) -> int | None:
        """The size of a layer's groups, if they are runs of a row."""
        return getattr(self, "group_size", None) if getattr(self, "axis", 1) else None

    def select(self, layers: dict[str, Layer]) -> dict[str, Layer]:
        skipped = list(self.skip_modules or ())
        by_default = skipped == [HEAD]
        require_named("skip_modules", () if by_default else skipped, layers)
        tables = {id(each.weight) for each in layers.values() if isinstance(each, Embedding)}
        # Others must leave a skipped layer's weight alone, but `embeddings` outranks a tied head.
        kept = {
            id(layer.weight)
            for name, layer in layers.items()
            if any(is_named(name, s) for s in skipped if s != HEAD)
        }

        def wanted(name: str, layer: Layer) -> bool:
            looked_up = isinstance(layer, Embedding) or (by_default and id(layer.weight) in tables)
            skip = id(layer.weight) in kept or any(is_named(name, s) for s in skipped)
            return (self.embeddings or not looked_up) and not skip

        return {name: layer for name, layer in layers.items() if wanted(name, layer)}

    def run(self, model: Any, layers: dict[str, Layer], report: Report) -> dict[str, Tensor]:
        """Each layer's quantized weight. The model is left as it was."""
        results = {}
        for name, layer in layers.items():
            weight = working_copy(layer.weight)
            with blamed_on(name):
                check_weight(weight)
                results[name] = self.quantize(weight, name).realize()
            report(name, weight, results[name])
        return results


def working_copy(weight: Tensor) -> Tensor:
    """The same values. A weight that is not in memory yet gets there only while the copy lives."""
    buffer = weight.node.buffer
    if weight.dtype not in dtypes.all or weight._view or (buffer and not buffer._load):
        return weight
    if buffer:
        return Tensor._deferred(buffer._load, weight.dtype, weight.shape, weight.device)
    node = weight.node
    return Tensor(Tensor._computed(node.replace(*node.sources))).realize()


def chosen_layers(
    model: Any, config: Config, filter_fn: Callable[[Any, str], bool] | None = None
) -> dict[str, Layer]:
    """One layer for each weight that is to be quantized."""
    layers = layers_of(model)
    if filter_fn:
        chosen = {name: layer for name, layer in layers.items() if filter_fn(layer, name)}
    else:
        chosen = config.select(layers)
    if not chosen:
        tags = ", ".join(dedup(map(tag_of, layers))) or "no nn.Linear or nn.Embedding"
        raise ValueError(f"quantize_: no layer is left to quantize; the model has {tags}")
    first = {id(layer.weight): name for name, layer in reversed(chosen.items())}
    return {name: layer for name, layer in chosen.items() if first[id(layer.weight)] == name}


def compute_error(x: Tensor, y: Tensor) -> float:
    """How far `x` stands above its difference from `y`, in decibels."""
    if x.shape != y.shape:
        raise ValueError(f"compute_error: {x!r} and {y!r} differ in shape")
    x, y = x.detach().float(), y.detach().float()
    signal, noise = Tensor.stack(x.square().sum(), (x - y).square().sum()).tolist()
    if not noise or not signal or noise == math.inf:
        return -math.inf if noise else math.inf
    return 10 * math.log10(signal / noise)
