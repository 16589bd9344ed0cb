"""Groups of weights, the grid of values that each group gets, and rounding to it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad.dtype import DType, dtypes
from minigrad.formats.gguf_blocks import WRITTEN
from minigrad.formats.packed_array import from_codes
from minigrad.ir import packed
from minigrad.ir.packed import ZEROS, QuantizedDType, check_bits, quantized_dtype
from minigrad.quant.layers import Config, check_choice, check_count, check_switches
from minigrad.tensor import Tensor

# The clipping search tries ranges from the whole one down to this share of it.
_CLIP_STEPS, _NARROWEST = 24, 0.54
_END_STEPS = 8  # for each end of a range, where the two are tried apart
_NESTED_GROUPS, _NESTED_TOP = 8, 63  # GGUF's K types: groups that share a step, the most steps
# As in llama.cpp, the types for rows that are not whole K blocks.
_INSTEAD = {"Q4_K": "Q5_0", "Q5_K": "Q5_1"}


class Groups:
    """A matrix seen as groups. Per-group values are shaped to broadcast against `split`'s result.

    On axis 1 a group is a run of one row. With `cross_rows`, runs go on into the next row where
    they do not divide it. On axis 0 the members of a group are evenly spaced through the matrix.
    """

    def __init__(
        self, shape: tuple[int, ...], size: int | None, axis: int = 1, cross_rows: bool = False
    ) -> None:
        self.shape, self.axis, self.size = shape, axis, size or shape[axis]
        rows, columns = shape
        crosses = cross_rows and columns % self.size
        self.grouping = "strided" if axis == 0 else "flat" if crosses else "row"
        if self.grouping == "row":
            self.size = min(self.size, columns)
        elif rows * columns % self.size:
            raise ValueError(f"groups of {self.size} do not divide its {rows}x{columns} weights")

    def split(self, matrix: Tensor) -> Tensor:
        """A short last group is filled out with its last weight, which leaves its range alone."""
        if self.grouping == "strided":
            return matrix.reshape(self.size, -1)
        if self.grouping == "row" and (missing := -self.shape[1] % self.size):
            matrix = matrix.cat(matrix[:, -1:].expand(self.shape[0], missing), dim=1)
        return matrix.reshape(-1, self.size)

    def spread(self, values: Tensor) -> Tensor:
        """For each weight, its group's value."""
        return Tensor._computed(packed.spread(values.node, self.shape, self.grouping, self.size))

    def dtype(
        self, bits: int, zero: str, compute: DType, act_order: bool = False
    ) -> QuantizedDType:
        return quantized_dtype(bits, self.size, self.grouping, zero, act_order, compute)


class Grid(NamedTuple):
    """A group's values are (code - zero) * scale + offset, with a zero or an offset of 0."""

    scale: Tensor
    shift: Tensor  # the zero, or the offset


@dataclass(frozen=True)
class Format:
    """Which grids there are. Their numbers are rounded to `stored` before any code is chosen."""

    bits: int
    zero: str
    compute: DType
    stored: DType | None = None  # by default `compute`
    signed: bool = False  # a scale may be negative, so that either side can have the extra code
    nested: bool = False  # scales and offsets are whole numbers of steps that 8 groups share

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def bottom(self) -> int:
        """llama.cpp's kernels negate 8-bit weights, so -128 is not used."""
        return int(self.signed and self.bits == 8)

    @property
    def _least(self) -> float:
        return 2.0**-24 if (self.stored or self.compute) is dtypes.float16 else 1e-30

    def representable(self, values: Tensor) -> Tensor:
        return values.cast(self.stored or self.compute).float()

    def grid(self, low: Tensor, high: Tensor) -> Grid:
        """The grid for weights between `low` and `high`."""
        middle, largest = 1 << self.bits - 1, high.maximum(-low)
        if self.signed:
            scale = self.representable(largest / (middle - self.bottom)).maximum(self._least)
            return Grid((high > -low).where(-scale, scale), scale.full_like(middle))
        if self.zero == "symmetric":
            low, high = -largest, largest
        elif self.zero == "integer":
            low, high = low.minimum(0), high.maximum(0)
        elif self.nested:
            low = low.minimum(0)
        scale = self.representable(high / self.top - low / self.top).maximum(self._least)
        if self.zero == "symmetric":
            return Grid(scale, scale.full_like(middle))
        if self.zero == "integer":
            return Grid(scale, (-low / scale).round().clamp(0, self.top))
        return Grid(scale, self.representable(low))

    def _in_steps(self, values: Tensor, fewest: int) -> tuple[Tensor, Tensor]:
        """The largest of each run always has the most steps, so a second pass changes nothing."""
        runs = values.reshape(-1, _NESTED_GROUPS)
        largest = runs.max(1, keepdim=True)
        step = self.representable(largest / _NESTED_TOP).maximum(self._least)
        counts = (runs / step).round().clamp(fewest, _NESTED_TOP)
        return ((runs == largest) & (runs > 0)).where(_NESTED_TOP, counts), step

    def storable(self, grid: Grid) -> Grid:
        """The nearest that can be stored, for all the groups of some rows."""
        if not self.nested:
            shift = self.representable(grid.shift) if self.zero == "float" else grid.shift
            return Grid(self.representable(grid.scale), shift)
        scale, minimum = (
            Tensor.mul(*self._in_steps(*each)).reshape(grid.scale.shape)
            for each in ((grid.scale, 1), (-grid.shift, 0))
        )
        return Grid(scale, -minimum)

    def codes(self, weights: Tensor, grid: Grid) -> Tensor:
        if self.zero == "float":
            return ((weights - grid.shift) / grid.scale).round().clamp(0, self.top)
        return ((weights / grid.scale).round() + grid.shift).clamp(self.bottom, self.top)

    def values(self, codes: Tensor, grid: Grid) -> Tensor:
        if self.zero == "float":
            return codes * grid.scale + grid.shift
        return (codes - grid.shift) * grid.scale

    def _shares(self, thorough: bool) -> np.ndarray:
        """What the search multiplies a range's low end by, and its high end."""
        fitting = max(1 - 1.4 / self.top**0.5, 0.4)  # few levels are best spent near the middle
        narrowest = fitting if thorough else _NARROWEST
        if not thorough or self.zero == "symmetric":
            return np.tile(np.linspace(1, narrowest, _CLIP_STEPS), (2, 1))
        return np.reshape(np.meshgrid(*[np.linspace(1, narrowest, _END_STEPS)] * 2), (2, -1))

    def fit(
        self,
        groups: Tensor,
        axis: int,
        clip: bool = False,
        importance: Tensor | float = 1.0,
        thorough: bool = False,
    ) -> Grid:
        """Each group's grid. With `clip`, the range that leaves the least weighted error."""
        low, high = groups.min(axis, keepdim=True), groups.max(axis, keepdim=True)
        if not clip:
            return self.grid(low, high)
        shares = Tensor(self._shares(thorough), groups.device, dtypes.float32)
        shares = shares.reshape(2, -1, *[1] * groups.ndim)
        tried = self.grid(low * shares[0], high * shares[1])
        tried = Grid(tried.scale.contiguous(), tried.shift.contiguous())
        errors = (self.values(self.codes(groups, tried), tried) - groups).square() * importance
        best = errors.sum(axis % groups.ndim + 1, keepdim=True).argmin(0, keepdim=True)
        return Grid(*(each.gather(0, best)[0] for each in tried))

    def tables(self, grid: Grid) -> dict[str, Tensor]:
        """The parts that hold these grids."""
        stored = self.stored or self.compute
        if self.nested:
            scales, step = self._in_steps(grid.scale, 1)
            minimums, drop = self._in_steps(-grid.shift, 0)
            tables = {"scales": scales.cast(dtypes.uint8), "offsets": minimums.cast(dtypes.uint8)}
            return tables | {"scales_step": step.cast(stored), "offsets_step": (-drop).cast(stored)}
        tables = {"scales": grid.scale.cast(stored)}
        if self.zero == "integer":
            tables["zeros"] = grid.shift.cast(dtypes.uint8)
        elif self.zero == "float":
            tables["offsets"] = grid.shift.cast(stored)
        return tables


def checked_group_size(size: Any) -> int | None:
    """None for a whole row, which -1 also means."""
    if size in (None, -1):
        return None
    check_count("group_size", size)
    return size


def check_format(bits: Any, zero: Any) -> None:
    check_bits(bits)
    check_choice("zero", zero, ZEROS)
    if (bits, zero) == (1, "symmetric"):
        raise ValueError("1 bit cannot be symmetric: one of its two values would be zero")


@dataclass
class GridConfig(Config):
    """Evenly spaced values for each group. A `gguf_type` sets the bits, group size and zero."""

    bits: int = 4
    group_size: int | None = 64
    gguf_type: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gguf_type is not None:
            check_choice("gguf_type", self.gguf_type, list(WRITTEN))
            kind = WRITTEN[self.gguf_type].dtype
            self.bits, self.group_size, self.zero = kind.bits, kind.group_size, kind.zero
        self.group_size = checked_group_size(self.group_size)

    def whole_bits(self) -> int:
        """`bits`, or where they are a mean, the next width that there is."""
        return min(bits for bits in packed.PLANES if bits >= self.bits)

    def format_for(self, weight: Tensor) -> Format:
        if self.gguf_type is None:
            return Format(self.whole_bits(), self.zero, weight.dtype)
        if weight.shape[1] % (block := WRITTEN[self.gguf_type]).weights:
            block = WRITTEN[_INSTEAD.get(block.name, block.name)]
        if weight.shape[1] % block.weights:
            raise ValueError(f"its {weight.shape[1]} inputs are not whole {block.name} blocks")
        bits, zero, nested = block.dtype.bits, block.dtype.zero, "scales_step" in block.tables
        return Format(bits, zero, weight.dtype, dtypes.float16, zero == "symmetric", nested)

    def dtype_for(self, weight: Tensor) -> QuantizedDType:
        """What a linear layer's weight will become."""
        form = self.format_for(weight)
        groups = Groups(weight.shape, self.group_size, getattr(self, "axis", 1))
        return groups.dtype(form.bits, form.zero, form.compute)


@dataclass
class RoundingConfig(GridConfig):
    """Rounds each weight to the nearest value of its group's grid. No group size: a whole row."""

    zero: str = "integer"
    axis: int = 1
    clip: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_format(self.bits, self.zero)
        check_choice("axis", self.axis, (1,) if self.gguf_type else (0, 1))
        check_switches(clip=self.clip)

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        groups = Groups(weight.shape, self.group_size, self.axis)
        return self.rounded(weight, groups.split(weight.detach()).float())

    def rounded(self, weight: Tensor, samples: Tensor) -> Tensor:
        """`weight` on the grids that fit `samples`, which has some values for each group."""
        form = self.format_for(weight)
        groups = Groups(weight.shape, self.group_size, self.axis)
        grid = form.fit(samples, self.axis, self.clip)
        grid = Grid(*(each.contiguous() for each in form.storable(grid)))
        codes = form.codes(weight.detach().float(), Grid(*map(groups.spread, grid)))
        dtype = groups.dtype(form.bits, form.zero, weight.dtype)
        return from_codes(dtype, codes.cast(dtypes.uint8).contiguous(), form.tables(grid))


class Int4WeightOnlyConfig(RoundingConfig):
    """4 bits with a float zero, as torchao has it."""

    def __init__(self, group_size: int | None = 128, **settings: Any) -> None:
        super().__init__(**{"bits": 4, "zero": "float", **settings}, group_size=group_size)


class Int8WeightOnlyConfig(RoundingConfig):
    """8 bits, symmetric, by default with one scale for each output."""

    def __init__(self, group_size: int | None = None, **settings: Any) -> None:
        super().__init__(**{"bits": 8, "zero": "symmetric", **settings}, group_size=group_size)
