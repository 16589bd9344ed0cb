"""Groups of weights, the grid of values that each group gets, and rounding to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from minigrad.dtype import DType, dtypes
from minigrad.formats.packed_array import from_codes
from minigrad.ir import packed
from minigrad.ir.packed import ZEROS, QuantizedDType, check_bits, quantized_dtype
from minigrad.quant.layers import Config, check_choice, check_count, check_switches
from minigrad.tensor import Tensor

# The clipping search tries ranges from the whole one down to this share of it.
_CLIP_STEPS, _NARROWEST = 24, 0.54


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
    """Which grids there are. Their numbers are rounded to `compute` before any code is chosen."""

    bits: int
    zero: str
    compute: DType

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    def representable(self, values: Tensor) -> Tensor:
        return values.cast(self.compute).float()

    def grid(self, low: Tensor, high: Tensor) -> Grid:
        """The grid for weights between `low` and `high`."""
        if self.zero == "symmetric":
            low, high = -high.maximum(-low), high.maximum(-low)
        elif self.zero == "integer":
            low, high = low.minimum(0), high.maximum(0)
        scale = self.representable(high / self.top - low / self.top)
        least = 2.0**-24 if self.compute is dtypes.float16 else 1e-30
        scale = scale.maximum(least)
        if self.zero == "symmetric":
            return Grid(scale, scale.full_like(1 << self.bits - 1))
        if self.zero == "integer":
            return Grid(scale, (-low / scale).round().clamp(0, self.top))
        return Grid(scale, self.representable(low))

    def codes(self, weights: Tensor, grid: Grid) -> Tensor:
        if self.zero == "float":
            return ((weights - grid.shift) / grid.scale).round().clamp(0, self.top)
        return ((weights / grid.scale).round() + grid.shift).clamp(0, self.top)

    def values(self, codes: Tensor, grid: Grid) -> Tensor:
        if self.zero == "float":
            return codes * grid.scale + grid.shift
        return (codes - grid.shift) * grid.scale

    def fit(
        self, groups: Tensor, axis: int, clip: bool = False, importance: Tensor | float = 1.0
    ) -> Grid:
        """Each group's grid. With `clip`, the range that leaves the least weighted error."""
        low, high = groups.min(axis, keepdim=True), groups.max(axis, keepdim=True)
        if not clip:
            return self.grid(low, high)
        steps = Tensor.arange(_CLIP_STEPS, device=groups.device).float()
        shares = 1 - steps.reshape(-1, *[1] * groups.ndim) * ((1 - _NARROWEST) / (_CLIP_STEPS - 1))
        tried = self.grid(low * shares, high * shares)
        tried = Grid(tried.scale.contiguous(), tried.shift.contiguous())
        errors = (self.values(self.codes(groups, tried), tried) - groups).square() * importance
        best = errors.sum(axis % groups.ndim + 1, keepdim=True).argmin(0, keepdim=True)
        return Grid(*(each.gather(0, best)[0] for each in tried))

    def tables(self, grid: Grid) -> dict[str, Tensor]:
        """The parts that hold these grids."""
        tables = {"scales": grid.scale.cast(self.compute)}
        if self.zero == "integer":
            tables["zeros"] = grid.shift.cast(dtypes.uint8)
        elif self.zero == "float":
            tables["offsets"] = grid.shift.cast(self.compute)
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
class RoundingConfig(Config):
    """Rounds each weight to the nearest value of its group's grid. No group size: a whole row."""

    bits: int = 4
    group_size: int | None = 64
    zero: str = "integer"
    axis: int = 1
    clip: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_format(self.bits, self.zero)
        check_choice("axis", self.axis, (0, 1))
        check_switches(clip=self.clip)
        self.group_size = checked_group_size(self.group_size)

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        groups = Groups(weight.shape, self.group_size, self.axis)
        return self.rounded(weight, groups.split(weight.detach()).float())

    def rounded(self, weight: Tensor, samples: Tensor) -> Tensor:
        """`weight` on the grids that fit `samples`, which has some values for each group."""
        form = Format(self.bits, self.zero, weight.dtype)
        groups = Groups(weight.shape, self.group_size, self.axis)
        grid = form.fit(samples, self.axis, self.clip)
        grid = Grid(*(each.contiguous() for each in grid))
        codes = form.codes(weight.detach().float(), Grid(*map(groups.spread, grid)))
        dtype = groups.dtype(self.bits, self.zero, weight.dtype)
        return from_codes(dtype, codes.cast(dtypes.uint8).contiguous(), form.tables(grid))


class Int4WeightOnlyConfig(RoundingConfig):
    """4 bits with a float zero, as torchao has it."""

    def __init__(self, group_size: int | None = 128, **settings: Any) -> None:
        super().__init__(**{"bits": 4, "zero": "float", **settings}, group_size=group_size)


class Int8WeightOnlyConfig(RoundingConfig):
    """8 bits, symmetric, by default with one scale for each output."""

    def __init__(self, group_size: int | None = None, **settings: Any) -> None:
        super().__init__(**{"bits": 8, "zero": "symmetric", **settings}, group_size=group_size)
