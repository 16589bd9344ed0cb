"""What a Tensor is: a cell, perhaps seen through views. How it is made, written and read."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from minigrad.dtype import ConstType, DType, DTypeLike, dtypes, from_numpy, to_dtype
from minigrad.engine.cell import Cell, Handle, PackedCell, active, lock, stored_cells
from minigrad.engine.history import renamed
from minigrad.engine.modes import HasModes, mode_property, modes
from minigrad.engine.realize import Schedule, create_schedule, realize
from minigrad.ir import interpreter
from minigrad.ir.node import Node, Shape, constant, from_symbol, stored
from minigrad.ir.ops import Op
from minigrad.ir.symbol import Symbol
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device
from minigrad.tensor import views
from minigrad.tensor.checks import broadcasts_to, check_tensors
from minigrad.tensor.host import to_array


def _nobody() -> None:
    """Stands as the cell of a view's nodes, so that no cell takes them as its own."""


def _cells(operation: str, *tensors: TensorCore) -> list[Cell]:
    check_tensors(operation, *tensors)
    return [tensor._touched_cell() for tensor in tensors]


class TensorCore(Handle, metaclass=HasModes):
    """The base of `Tensor`. The topics stand side by side on it, each in a file of its own.

    An operation reads `self.node`, builds nodes, and returns `self._computed(result)`, or
    `self._viewed(result)` if the result should alias `self`.
    """

    training: Any = mode_property("training")  # as attributes of a tensor too
    no_grad: Any = mode_property("no_grad")
    _tied: tuple[weakref.ref[TensorCore], ...] = ()  # views that `replace` takes along
    _peers: Any = None  # for a shard of a parameter, the group whose ranks hold the rest
    __array_priority__ = 1000  # makes `array + tensor` call Tensor.__radd__

    def __init__(
        self,
        data: Any = None,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        wanted = None if dtype is None else to_dtype(dtype)
        if isinstance(data, TensorCore):
            node = data.node.mark(Op.DETACH).to(Device.canonicalize(device or data.device))
        elif isinstance(data, Symbol):
            node = from_symbol(data, Device.canonicalize(device))
        elif isinstance(data, bool | int | float):
            node = constant(data, wanted or dtypes.from_py(data), Device.canonicalize(device))
        else:
            array, device = to_array(data, wanted), Device.canonicalize(device)
            buffer = Buffer.from_host(Device[device], array)
            if active.recording:
                active.recording.trace.append(hash(array.tobytes()))
            node = stored(buffer, from_numpy(array.dtype), array.shape, device)
        self._start(Cell(node.cast(wanted or node.dtype)), None)
        self.requires_grad = requires_grad

    @classmethod
    def _computed(cls, node: Node, requires_grad: bool | None = None) -> Self:
        """A tensor with a cell of its own. Creation functions pass their `requires_grad` on."""
        if node.tracked and modes.no_grad:
            node = node.mark(Op.DETACH)
        result = cls._over(Cell(node))
        if node.tracked:
            result._requires_grad, result._is_leaf = True, False
        elif requires_grad is not None:
            result.requires_grad = requires_grad
        return result

    def _viewed(self, node: Node) -> Self:
        """A tensor that aliases this one. `node` leads to `self.node` through first sources."""
        base, top = self._view or (self._cell.node, self._cell.node)
        if node is top:
            return self
        if node.tracked and modes.no_grad:
            node = node.mark(Op.DETACH)
        node.cell = _nobody
        result = self._over(self._cell, (base, node))
        if node.tracked:
            result._requires_grad, result._is_leaf = True, False
        return result

    @classmethod
    def _deferred(
        cls, load: Callable[[], np.ndarray], dtype: DType, shape: Shape, device: str | None = None
    ) -> Self:
        """A tensor whose data is fetched from the host when a kernel first needs it."""
        device = Device.canonicalize(device)
        buffer = Buffer.deferred(Device[device], math.prod(shape) * dtype.itemsize, load)
        return cls._computed(stored(buffer, dtype, shape, device))

    @property
    def node(self) -> Node:
        """The present value."""
        recording = active.recording
        if recording and self._birth is not recording.token:
            recording.touch(self)
        node = self._cell.node
        if self._view:
            if self._view[0] is not node:
                self._follow(*self._view)
            node = self._view[1]
        if self._requires_grad:
            node.tracked = node.tracked or self._is_leaf
            node.owner = weakref.ref(self)
        elif self._requires_grad is None and not node.tracked:
            node.owner = weakref.ref(self)  # for a `backward` that finds nothing marked
        return node

    def _follow(self, base: Node, top: Node) -> None:
        """Moves this view to its cell's new value. A parameter along the way stays one."""
        node = self._cell.node
        for link in (base, *views.chain(base, top)):
            node = node if link is base else link.replace(node, *link.sources[1:])
            owner = link.owner() if link.owner else None
            if owner is not None and owner._requires_grad and owner._is_leaf:
                if owner._cell is self._cell:
                    node.tracked, node.owner = True, link.owner
        node.cell = _nobody
        self._view = (self._cell.node, node)

    @property
    def shape(self) -> Shape:
        return (self._view[1] if self._view else self._cell.node).shape

    @property
    def dtype(self) -> DType:
        cell = self._cell
        return cell.dtype if isinstance(cell, PackedCell) else cell.node.dtype

    @property
    def device(self) -> str:
        return self._cell.node.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype.name}{list(self.shape)} on {self.device}>"

    @property
    def requires_grad(self) -> bool | None:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        if wanted and not self.dtype.is_float:
            raise TypeError(f"requires_grad: only floats have gradients, and this is {self!r}")
        if wanted and isinstance(self._cell, PackedCell):
            raise TypeError(f"requires_grad: {self!r} is quantized, and so frozen")
        if self._requires_grad and not wanted and self._is_leaf:
            (self._view[1] if self._view else self._cell.node).tracked = False
        if active.recording and self._birth is not active.recording.token:
            active.recording.touch(self)
        self._become(self._generation ^ (bool(wanted) != bool(self._requires_grad)))
        self._requires_grad = wanted
        if wanted:
            node = self._view[1] if self._view else self._cell.node
            node.tracked, node.owner = True, weakref.ref(self)

    @property
    def is_param(self) -> bool:
        """Whether an optimizer would train this, if it holds floats."""
        return self._requires_grad is not False

    @is_param.setter
    def is_param(self, wanted: bool) -> None:
        self.requires_grad = (self._requires_grad or None) if wanted else False

    def is_param_(self, is_param: bool = True) -> Self:
        self.is_param = is_param
        return self

    def _same_device(self, operation: str, *others: TensorCore) -> None:
        check_tensors(operation, *others)
        for other in others:
            if other.device != self.device:
                raise RuntimeError(
                    f"{operation}: {self!r} and {other!r} are on different devices; use .to()"
                )

    def assign(self, x: Any) -> Self:
        """Gives this tensor, and whatever it is a view of, a new value. `x` may broadcast."""
        if not isinstance(x, TensorCore):
            x = type(self)(x, self.device, self.dtype)
        if x.dtype.unpacked is not self.dtype.unpacked:
            raise TypeError(f"assign: cannot write {x!r} into {self!r}; cast it first")
        self._same_device("assign", x)
        if not broadcasts_to(x.shape, self.shape):
            raise ValueError(f"assign: {x!r} does not broadcast to {self!r}")
        return self._write(x.node.expand(self.shape))

    def _write(self, value: Node, indexed: bool = False) -> Self:
        """Assigns a node of this tensor's shape and dtype."""
        with lock:
            current, base = self.node, self._cell.node
            owners = [link.owner and link.owner() for link in (base, *views.chain(base, current))]
            # A parameter's new value starts a new history.
            fresh_start = any(
                each is not None and each._requires_grad and each._is_leaf for each in owners
            )
            value = views.write_through(base, current, value.expand(current.shape))
            if (indexed or self._view) and base.tracked and not (value.tracked or fresh_start):
                # An index that covers everything keeps the history, as any other index would.
                value = self._constant(True, dtypes.bool).where(value, base)
            self._cell.assign(value.mark(Op.DETACH) if fresh_start or modes.no_grad else value)
            if self._cell.node.tracked:
                self._requires_grad, self._is_leaf = True, False
        return self

    def replace(self, x: Self, allow_shape_mismatch: bool = False) -> Self:
        """Makes this tensor another name for `x`, whose dtype and device may differ."""
        check_tensors("replace", x)
        if x.shape != self.shape and not allow_shape_mismatch:
            raise ValueError(f"replace: {x!r} has another shape than {self!r}")
        x._touched_cell()
        if not x._is_leaf and x.node.tracked:
            if self._is_leaf and self._requires_grad is not None:
                x = self._computed(x.node.mark(Op.DETACH))  # a parameter has no history
            else:
                self._requires_grad, self._is_leaf = True, False
                renamed.add(x._cell)
        if x._cell is not self._cell or x._view is not self._view:
            self._become(self._generation + 2)
        old, whole, same_shape = self._cell, not self._view, x.shape == self.shape
        self._cell, self._view = x._cell, x._view
        self._cell.admit(self)
        if self._requires_grad and self.dtype not in dtypes.floats:
            self._requires_grad = False
        for reference in self._tied if whole and same_shape else ():
            if (view := reference()) is not None and view._cell is old and view._view:
                view._show(self)
        return self

    def _show(self, base: TensorCore) -> None:
        """Makes this view the same view of `base`, which has the shape of its present base."""
        if self._view and self._cell is not base._cell:
            top = views.reapply(*self._view, base.node)
            top.cell = _nobody
            self._cell, self._view = base._cell, (base._cell.node, top)
            self._become(self._generation + 2)

    def _touched_cell(self) -> Cell:
        self.node  # noqa: B018 (reading it tells TinyJit that the tensor is used)
        return self._cell

    def realize(self, *others: TensorCore, do_update_stats: bool = True) -> Self:
        """Computes these tensors together, and keeps them in memory."""
        realize(cells := _cells("realize", self, *others))
        for cell in cells:
            for part in stored_cells(cell):
                if (buffer := part.node.buffer) is not None:
                    buffer.address  # noqa: B018 (reads what is still in a file, which can close)
        return self

    def schedule(self, *others: TensorCore) -> Schedule:
        """The steps that `realize` would run, for `run_schedule`."""
        return create_schedule(_cells("schedule", self, *others))

    def schedule_with_vars(self, *others: TensorCore) -> tuple[Schedule, dict[Any, int]]:
        return self.schedule(*others), {}

    schedule_linear, linear_with_vars = schedule, schedule_with_vars  # tinygrad's later names

    def _dense(self) -> Cell:
        """A cell that holds exactly this tensor's elements, in order."""
        node = self.node
        if not self._view and not isinstance(self._cell, PackedCell):
            return self._cell
        if self._cell.realized and not active.recording:
            start = views.contiguous_start(self._cell.node, node)
            if start is not None:  # a plain copy needs no kernel, whose source would hold `start`
                realize([])
                source, backend = self._cell.node.buffer, Device[self.device]
                buffer = Buffer(backend, node.nbytes)
                address = source.address + start * node.dtype.itemsize
                backend.copy(buffer.address, address, node.nbytes)
                return Cell(stored(buffer, node.dtype, node.shape, node.device))
        return Cell(node.mark(Op.DETACH))

    def _read(self, queue_more: Callable[[], object] | None = None) -> np.ndarray:
        """A copy of the elements, with bfloat16 as ml_dtypes has it. See `Backend.read_ahead`."""
        if active.recording:
            active.recording.before_host_read()
        shape = tuple(map(int, self.shape))
        with lock:
            if self._view and views.is_small(*self._view):
                realize([self._touched_cell()])  # cheaper to apply the view here than to compile it
                return np.array(interpreter.evaluate([self.node])[0], order="C")
            cell = self._dense()
            realize([cell])
            return cell.node.buffer.read(self.dtype.numpy, shape, queue_more)

    def numpy(self) -> np.ndarray:
        """A copy of the elements. bfloat16 and FP8, which NumPy lacks, become float32."""
        array = self._read()
        return array if self.dtype.in_numpy else array.astype(np.float32)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(f"item: {self!r} has {self.numel()} elements, not one")
        return self.numpy().item()

    def _constant(self, value: ConstType, dtype: DType | None = None) -> Node:
        return constant(value, dtype or self.dtype, self.device)
