"""The user's API, one topic a file. `Tensor` joins the topics."""

from __future__ import annotations

import builtins
import copy
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self, cast, overload  # noqa: F401 (tinygrad's BERT takes `cast`)

from minigrad.dtype import DTypeLike, dtypes, to_dtype
from minigrad.engine.cell import Handle, PackedCell
from minigrad.engine.modes import ModeBlock
from minigrad.helpers import TRAINING
from minigrad.ir import packed
from minigrad.ir.node import Shape
from minigrad.ir.ops import Op
from minigrad.ir.shape import capacity
from minigrad.runtime.devices import Device
from minigrad.tensor.arithmetic import Arithmetic
from minigrad.tensor.autograd import Autograd
from minigrad.tensor.checks import OperandError, check_tensors, to_axis
from minigrad.tensor.creation import Creation
from minigrad.tensor.functions import Functions
from minigrad.tensor.indexing import Indexing
from minigrad.tensor.joining import Joining
from minigrad.tensor.layers import Layers
from minigrad.tensor.linalg import LinearAlgebra
from minigrad.tensor.losses import Losses
from minigrad.tensor.movement import Movement
from minigrad.tensor.patterns import Patterns
from minigrad.tensor.products import Products
from minigrad.tensor.reductions import Reductions
from minigrad.tensor.sampling import Sampling
from minigrad.tensor.sharing import Sharing
from minigrad.tensor.sorting import Sorting
from minigrad.tensor.spatial import Spatial

__all__ = ["OperandError", "Tensor"]


class Tensor(
    Autograd,
    Creation,
    Movement,
    Arithmetic,
    Functions,
    Indexing,
    Joining,
    Reductions,
    Sorting,
    Sampling,
    Products,
    LinearAlgebra,
    Layers,
    Losses,
    Spatial,
    Patterns,
    Sharing,
):
    """A lazy array. Operations build a graph, which runs when a value is needed."""

    @staticmethod
    def train(mode: builtins.bool = True) -> ModeBlock:
        """Sets `Tensor.training` for a block or a function."""
        return ModeBlock(shared=True, training=mode)

    @staticmethod
    def test(mode: builtins.bool = True) -> ModeBlock:
        """Sets `Tensor.no_grad` for a block or a function."""
        return ModeBlock(shared=True, no_grad=mode)

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Shape | builtins.int:
        return self.shape if dim is None else self._length("size", dim)[1]

    @property
    def max_shape(self) -> Shape:
        """With each run-time length at its largest."""
        return tuple(map(capacity, self.shape))

    def max_numel(self) -> builtins.int:
        return math.prod(self.max_shape)

    def element_size(self) -> builtins.int:
        return self.dtype.itemsize

    def nbytes(self) -> builtins.int:
        if isinstance(self._cell, PackedCell):
            return sum(part.node.nbytes for part in self._cell.parts.values())
        return self.numel() * self.dtype.itemsize

    def dequantize(self, dtype: DTypeLike | None = None) -> Self:
        """A quantized tensor's values as floats: by default, of the type that it computes in."""
        wanted = to_dtype(dtype or self.dtype)
        return self._computed((packed.retyped(self.node, wanted) or self.node).cast(wanted))

    def is_floating_point(self) -> builtins.bool:
        return self.dtype.is_float

    def float(self) -> Self:
        return self.cast(dtypes.float32)

    def half(self) -> Self:
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.cast(dtypes.bfloat16)

    def double(self) -> Self:
        return self.cast(dtypes.float64)

    def short(self) -> Self:
        return self.cast(dtypes.int16)

    def long(self) -> Self:
        return self.cast(dtypes.int64)

    def int(self) -> Self:
        return self.cast(dtypes.int32)

    def bool(self) -> Self:
        return self.cast(dtypes.bool)

    def __float__(self) -> builtins.float:
        return float(self.item())

    def __int__(self) -> builtins.int:
        return int(self.item())

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no truth value; use .item(), .any() or `is not None`")

    def data(self) -> memoryview:
        """A copy of the elements. A type with no format code is given as its bits."""
        array = self._read().reshape(self.shape if self.numel() else 0)
        return (array if self.dtype.in_numpy else array.view(f"u{array.itemsize}")).data

    def _copy_on(self, device: str) -> Self:
        if isinstance(cell := self._touched_cell(), PackedCell):
            return self._over(cell.copy_on(device), self._view)
        result = self._computed(self.node.to(device))
        if not self.requires_grad:
            result.requires_grad = self.requires_grad
        if self._is_leaf and self._grad is not None and self.grad is not None:
            result.grad = self.grad._copy_on(device)
        return result

    def clone(self, device: str | None = None) -> Self:
        """A copy, through which gradients flow."""
        return self._copy_on(Device.canonicalize(device or self.device))

    def to(self, device: str | Sequence[str] | None) -> Self:
        """This tensor if it is on `device`, and otherwise a copy through which gradients flow."""
        if isinstance(device, tuple | list):
            return self.shard(device)
        name = Device.canonicalize(device)  # type: ignore[arg-type]
        return self if name == self.device else self._copy_on(name)

    def to_(self, device: str | Sequence[str] | None) -> Self:
        """Moves this tensor, and its gradient, to `device`."""
        moved = self.to(device)
        if moved is not self:
            if self.grad is not None:
                self.grad.to_(moved.device)
            fresh = self._is_leaf and not isinstance(self._cell, PackedCell)
            self.replace(self._computed(moved.node.mark(Op.DETACH)) if fresh else moved)
        return self

    def shard(self, devices: Sequence[str], axis: builtins.int | None = None) -> Self:
        """A tensor lives on one device, so this puts all of it on the first of `devices`."""
        names = [Device.canonicalize(device) for device in devices]
        if not names:
            raise OperandError("shard: no devices were given")
        if axis is not None:
            to_axis("shard", axis, self.ndim)
        if len(set(names)) > 1:
            message = f"shard: using only {names[0]}; for several devices, see minigrad.distributed"
            warnings.warn(message, stacklevel=2)
        return self.to(names[0])

    def shard_(self, devices: Sequence[str], axis: builtins.int | None = None) -> Self:
        return self.to_(self.shard(devices, axis).device)

    def shard_like(self, y: Tensor) -> Self:
        check_tensors("shard_like", y)
        return self.to(y.device)

    def kernelize(self, *others: Self) -> Self:
        """Does nothing: kernels are formed by `realize`."""
        return self

    def fuse(self) -> Self:
        """The same value: the compiler fuses whatever it can, unasked."""
        return self._computed(self.node)

    def __copy__(self) -> Self:
        if isinstance(self._cell, PackedCell):
            return self.clone()
        return self._computed(self.node.mark(Op.DETACH), self.requires_grad)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        """The value and the gradient, without their history. Nothing is computed yet.

        A view that is copied along with its base is a view of the base's copy.
        """
        result = memo[id(self)] = self.__copy__()
        result._peers = self._peers
        waiting = memo.setdefault((self._cell, "views"), [])
        if self._view:
            waiting.append((self, result))
        else:
            memo.setdefault((self._cell, "base"), (self, result))
        while waiting and (self._cell, "base") in memo:
            view, twin = waiting.pop()
            twin._cell, twin._view, twin._is_leaf = view._cell, view._view, view._is_leaf
            base, base_twin = memo[self._cell, "base"]
            twin._show(base_twin)
            base_twin._tied += tuple(weakref.ref(twin) for each in base._tied if each() is view)
        if self._grad is not None:
            result.grad = copy.deepcopy(self.grad, memo)
        return result

    @staticmethod
    def _packed(dtype: packed.QuantizedDType, shape: Shape, parts: dict[str, Tensor]) -> Tensor:
        """A quantized tensor, which takes over `parts`: nothing else may write to them."""
        cells = {
            name: part._cell if part._cell.realized and not part._view else part.contiguous()._cell
            for name, part in parts.items()
        }
        return Tensor._over(PackedCell(dtype, shape, cells))

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(cell := self._cell, PackedCell) and not self._view:
            parts = {name: self._over(part) for name, part in cell.parts.items()}
            return Tensor._packed, (cell.dtype, self.shape, parts)
        state = None if self._grad is None else {"_grad": self.grad}
        return Tensor, (self._read(), self.device, self.dtype, self.requires_grad), state


Handle.public = type(TRAINING).tensor = Tensor
