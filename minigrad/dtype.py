"""Element types, and the rules that combine them."""

from __future__ import annotations

import builtins
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.helpers import DEFAULT_FLOAT, SettingError

ConstType = bool | int | float
_NOT_IN_NUMPY = ("bfloat", "float8")


class UnknownDType(TypeError, AttributeError):
    """Also an AttributeError, which is what tinygrad raises."""


def numpy_dtype(name: str) -> np.dtype:
    """ml_dtypes has the floats that NumPy lacks. It is slow to import, so that waits until here."""
    if name.startswith(_NOT_IN_NUMPY):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Each exists once, so identity is equality."""

    name: str
    itemsize: int
    kind: str  # "b" bool, "i" signed, "u" unsigned, "f" float

    def __repr__(self) -> str:
        return f"dtypes.{self.name}"

    def __reduce__(self) -> Any:
        return to_dtype, (self.name,)

    def __lt__(self, other: DType) -> bool:
        """Bool comes first, then integers and then floats, each by size."""
        integers = sorted(dtypes.sints + dtypes.uints, key=_size)
        order = (dtypes.bool, *integers, *dtypes.fp8s, *dtypes.floats)
        return order.index(self) < order.index(other)

    @property
    def fmt(self) -> str | None:
        """The format code of `struct` and `memoryview`, for the types that NumPy has."""
        codes = {"int64": "q", "uint64": "Q"}
        return codes.get(self.name, self.numpy.char) if self.in_numpy else None

    @property
    def in_numpy(self) -> bool:
        """bfloat16 and the 8-bit floats are not, so users get them as float32."""
        return not self.unpacked.name.startswith(_NOT_IN_NUMPY)

    @functools.cached_property
    def numpy(self) -> np.dtype:
        return numpy_dtype(self.name)

    @property
    def unpacked(self) -> DType:
        """The type that arithmetic sees, which only for a quantized type is another."""
        return self

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_int(self) -> bool:
        return self.kind in "iu"

    @property
    def is_half(self) -> bool:
        """float16 or bfloat16."""
        return self.kind == "f" and self.itemsize == 2

    @property
    def is_fp8(self) -> bool:
        return self.kind == "f" and self.itemsize == 1

    @property
    def is_narrow(self) -> bool:
        """A float that is stored in 8 or 16 bits, and computed in float32."""
        return self.kind == "f" and self.itemsize < 4

    @functools.cached_property
    def min(self) -> Any:
        if self.is_int:
            return int(np.iinfo(self.numpy).min)
        return -self.max if self.is_float else False

    @functools.cached_property
    def max(self) -> Any:
        if self.is_int:
            return int(np.iinfo(self.numpy).max)
        if self is dtypes.fp8e4m3:  # it has no infinities
            return 448.0
        return math.inf if self.is_float else True

    def hold(self, value: Any) -> ConstType:
        """`value` as this type stores it: floats round and integers wrap."""
        if self.kind == "b":
            return bool(value)
        if self.is_int:
            return (int(value) - self.min) % (1 << 8 * self.itemsize) + self.min
        with np.errstate(over="ignore"):
            return float(self.round(np.float64(value)))

    def round(self, array: Any) -> Any:
        """NumPy's `astype`, but a float without infinities saturates, as in PyTorch."""
        if self.is_fp8 and array.dtype != self.numpy:
            array = array.astype(np.float32).clip(self.min, self.max)
        return array.astype(self.numpy, copy=False)


class _DTypes:
    bool = DType("bool", 1, "b")
    int8 = char = DType("int8", 1, "i")
    uint8 = uchar = DType("uint8", 1, "u")
    int16 = short = DType("int16", 2, "i")
    uint16 = ushort = DType("uint16", 2, "u")
    int32 = int = default_int = DType("int32", 4, "i")
    uint32 = uint = DType("uint32", 4, "u")
    int64 = long = DType("int64", 8, "i")
    uint64 = ulong = DType("uint64", 8, "u")
    fp8e4m3 = float8_e4m3fn = DType("float8_e4m3fn", 1, "f")
    fp8e5m2 = float8_e5m2 = DType("float8_e5m2", 1, "f")
    float16 = half = DType("float16", 2, "f")
    bfloat16 = DType("bfloat16", 2, "f")
    float32 = float = DType("float32", 4, "f")
    float64 = double = DType("float64", 8, "f")

    floats = (float16, bfloat16, float32, float64)  # those that a model can compute in
    fp8s = (fp8e4m3, fp8e5m2)
    uints = (uint8, uint16, uint32, uint64)
    sints = (int8, int16, int32, int64)
    ints = uints + sints
    int8s, int16s, int32s, int64s = zip(uints, sints, strict=True)
    all = floats + ints + (bool,) + fp8s

    @property
    def default_float(self) -> DType:
        value = DEFAULT_FLOAT.value
        dtype = _BY_NAME.get(value.lower()) if isinstance(value, str) else value
        if dtype not in self.floats:
            raise SettingError(
                f"DEFAULT_FLOAT={value!r}: expected HALF, BFLOAT16, FLOAT32 or FLOAT64"
            )
        return dtype

    @default_float.setter
    def default_float(self, dtype: DType) -> None:
        DEFAULT_FLOAT.value = dtype

    @staticmethod
    def is_float(dtype: DType) -> builtins.bool:
        return dtype.is_float

    @staticmethod
    def is_int(dtype: DType) -> builtins.bool:
        return dtype.is_int

    @staticmethod
    def is_unsigned(dtype: DType) -> builtins.bool:
        return dtype.kind == "u"

    @staticmethod
    def is_bool(dtype: DType) -> builtins.bool:
        return dtype.kind == "b"

    @staticmethod
    def min(dtype: DType) -> Any:
        return dtype.min

    @staticmethod
    def max(dtype: DType) -> Any:
        return dtype.max

    @staticmethod
    def as_const(value: Any, dtype: DType) -> ConstType:
        return {"b": builtins.bool, "f": builtins.float}.get(dtype.kind, builtins.int)(value)

    @staticmethod
    def finfo(dtype: DType) -> tuple[builtins.int, builtins.int]:
        """The bits of the exponent and of the mantissa."""
        if not dtype.is_float:
            raise ValueError(f"finfo: {dtype} is not a float type")
        if not dtype.in_numpy:
            return {dtypes.fp8e4m3: (4, 3), dtypes.fp8e5m2: (5, 2)}.get(dtype, (8, 7))
        info = np.finfo(dtype.numpy)
        return info.nexp, info.nmant

    @staticmethod
    def fields() -> dict[str, DType]:
        return dict(_BY_NAME)

    def from_py(self, value: Any) -> DType:
        """The type that a Python scalar, or nested lists of them, gets by default."""
        if isinstance(value, builtins.bool | np.bool_):
            return self.bool
        if isinstance(value, builtins.int | np.integer):
            wider = (self.default_int, self.int64, self.uint64)
            return next((each for each in wider if each.min <= value <= each.max), self.int64)
        if isinstance(value, builtins.float | np.floating):
            return self.default_float
        if isinstance(value, list | tuple):
            return least_upper_dtype(*map(self.from_py, value)) if value else self.default_float
        raise TypeError(f"no dtype holds a value of type {type(value).__name__}")


dtypes = _DTypes()
DTypeLike = DType | str
_BY_NAME = {
    name: value
    for name, value in vars(_DTypes).items()
    if isinstance(value, DType) and name != "default_int"
}


def to_dtype(dtype: DTypeLike) -> DType:
    if isinstance(dtype, DType):
        return dtype.unpacked
    if isinstance(dtype, str) and dtype.lower() in _BY_NAME:
        return _BY_NAME[dtype.lower()]
    if type(dtype).__module__ == "torch":
        return to_dtype(str(dtype).removeprefix("torch."))
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return from_numpy(np.dtype(dtype))
    names = ", ".join(each.name for each in dtypes.all)
    raise UnknownDType(f"unknown dtype {dtype!r}; the dtypes are {names}")


@functools.cache
def from_numpy(dtype: np.dtype) -> DType:
    if dtype.name not in _BY_NAME:
        raise TypeError(f"NumPy's {dtype} has no minigrad dtype")
    return _BY_NAME[dtype.name]


@functools.cache
def _promote(left: DType, right: DType) -> DType:
    if left is right or right.kind == "b":
        return left
    if left.kind == "b":
        return right
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left.is_fp8 and right.is_fp8:
        return dtypes.float16
    if left.kind == right.kind:
        return dtypes.float32 if left.itemsize == right.itemsize else max(left, right, key=_size)
    signed, unsigned = (left, right) if left.kind == "i" else (right, left)
    wide = [each for each in dtypes.sints if each.itemsize > unsigned.itemsize]
    return max(signed, wide[0], key=_size) if wide else dtypes.float64


def _size(dtype: DType) -> int:
    return dtype.itemsize


def least_upper_dtype(*types: DType) -> DType:
    """The narrowest type that all of `types` convert to."""
    return functools.reduce(_promote, [each.unpacked for each in types])


def least_upper_float(dtype: DType) -> DType:
    return dtype.unpacked if dtype.is_float else dtypes.default_float


def index_dtype(largest: int) -> DType:
    """For an index of at most this magnitude."""
    return dtypes.int32 if largest <= dtypes.int32.max else dtypes.int64


def sum_acc_dtype(dtype: DType) -> DType:
    """The type in which sums of `dtype` accumulate."""
    if dtype.is_float:
        return least_upper_dtype(dtype, dtypes.float32)
    return least_upper_dtype(dtype, dtypes.uint32 if dtype.kind == "u" else dtypes.int32)
