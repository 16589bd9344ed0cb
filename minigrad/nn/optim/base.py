"""What all optimizers share: their parameters, their rate, and stepping several as one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes, least_upper_dtype
from minigrad.engine.cell import recorded_by
from minigrad.helpers import flatten
from minigrad.ir.node import Shape
from minigrad.nn.slices import Unsliced
from minigrad.nn.ties import tied_views
from minigrad.tensor import Tensor


def state_dtype(*tensors: Tensor) -> DType:
    return least_upper_dtype(dtypes.float32, *(tensor.dtype for tensor in tensors))


def zero_state(param: Tensor) -> Tensor:
    return Tensor.zeros(
        *param.shape, dtype=state_dtype(param), device=param.device, requires_grad=False
    )


def stored_zeros(param: Tensor) -> Tensor:
    """State that joins in mid-training. A capture must not record how it is made, or every replay
    would clear it."""
    with recorded_by(None):
        return Tensor(
            np.zeros(param.shape, state_dtype(param).numpy), param.device, requires_grad=False
        )


def scalar_for(value: Tensor, param: Tensor) -> Tensor:
    """A shared one-element tensor, fit for arithmetic with `param` whatever its rank and device."""
    return value.reshape(()).to(param.device)


def check_setting(name: str, value: float, below: float = float("inf")) -> None:
    if isinstance(value, Tensor) or not hasattr(value, "__float__"):  # YAML reads 1e-3 as text
        raise TypeError(f"optimizer: {name} must be a number, got {value!r}")
    if not 0 <= value < below:
        raise ValueError(f"optimizer: {name} must be in [0, {below}), got {value}")


def _without_tied_views(tensors: list[Tensor]) -> list[Tensor]:
    """A view such as `weight.T` follows its base, unless it alone was asked to be trained."""
    bases, kept = tied_views(tensors), []
    for tensor in tensors:
        base = bases.get(id(tensor))
        if base is None or tensor.requires_grad and base.requires_grad is False:
            kept.append(tensor)
        else:
            base._tied += (weakref.ref(tensor),)
    return kept


def _is_unfrozen(buffer: Tensor) -> bool:
    """A buffer that was assigned a value with a history requires a gradient too."""
    return bool(buffer.requires_grad) and buffer._is_leaf


def allocate(tensors: Iterable[Tensor]) -> None:
    """Stores those that are still only a formula, so the first step compiles as later ones do."""
    if fresh := [tensor for tensor in tensors if tensor._cell.home is None]:
        Tensor.realize(*fresh)


class Optimizer:
    """The base class. A subclass writes its update in `schedule_step_with_grads`.

    Floats whose `requires_grad` is unset become parameters. The other tensors are `buffers`, which
    each step realizes but does not train. One that is unfrozen later moves to the end of `params`.
    """

    _places: tuple[int, ...] = ()  # where each of `params + buffers` was in the given list
    # Whether the update is right when each parameter is a flat slice: an elementwise one is.
    shardable = False
    # While a Trainer lends slices, what they are cut by, and the shapes of the whole parameters.
    _slices = Unsliced()
    _shapes: Sequence[Shape] = ()

    def __init__(
        self, params: Iterable[Tensor], lr: float, device: Any = None, fused: Any = False
    ) -> None:
        """`device` and `fused` steer tinygrad. Here state is beside its parameter, and fused."""
        if isinstance(params, Tensor):
            raise TypeError(f"optimizer: expected a list of tensors, got {params!r} alone")
        given = params if isinstance(params, Iterable) else [params]
        tensors = list({id(tensor): tensor for tensor in given}.values())
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise TypeError(f"optimizer: got a {kind}; pass nn.state.get_parameters(model)")
        check_setting("lr", lr)
        tensors = _without_tied_views(tensors)
        for tensor in tensors:
            if tensor.requires_grad is None and tensor.dtype in dtypes.floats:
                tensor.requires_grad = True
            elif tensor.requires_grad and not tensor._is_leaf:
                tensor._end_history()
        self.params = [tensor for tensor in tensors if tensor.requires_grad]
        self.buffers = [tensor for tensor in tensors if not tensor.requires_grad]
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self._places = tuple(places[id(each)] for each in self.params + self.buffers)
        floats = self.params or [tensor for tensor in tensors if tensor.dtype in dtypes.floats]
        if not floats:
            raise ValueError(f"optimizer: none of the {len(tensors)} tensors can be trained")
        self.device = floats[0].device
        self.lr = Tensor([lr], self.device, state_dtype(*floats), requires_grad=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """A number given to `lr` is written into its tensor, where a captured step reads it."""
        rate = vars(self).get("lr") if name == "lr" else None
        if isinstance(rate, Tensor) and not isinstance(value, Tensor):
            check_setting("lr", value)
            value = rate.assign([float(value)])
        super().__setattr__(name, value)

    def leaf_optimizers(self) -> list[Optimizer]:
        """The optimizers that do the work: this one, or the members of a group."""
        return [self]

    def as_given(self) -> list[Tensor]:
        """`params` and `buffers`, in the order in which they were given."""
        tensors = self.params + self.buffers
        if len(self._places) != len(tensors):  # a subclass keeps the lists itself
            return tensors
        return [tensor for _, tensor in sorted(zip(self._places, tensors, strict=True))]

    def state_lists(self) -> dict[str, list[Tensor]]:
        """The attributes that hold a tensor for each parameter."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("params", "buffers") and isinstance(value, list)
            if len(value) == len(self.params) and all(isinstance(each, Tensor) for each in value)
        }

    def count_tables(self) -> list[Tensor]:
        """The state that has a column for each of `params + buffers`."""
        return []

    def add_state(self, params: list[Tensor]) -> None:
        """Extends the state for tensors that are about to join `self.params`."""
        for name in self.state_lists():
            raise NotImplementedError(
                f"{type(self).__name__} must define add_state, to extend `{name}` for the unfrozen "
                f"{params[0]!r}"
            )

    def adopt_unfrozen(self, chosen: Sequence[Tensor] = ()) -> None:
        """Turns the buffers that have been unfrozen, and those `chosen`, into parameters."""
        wanted = set(map(id, chosen))
        joining = [each for each in self.buffers if _is_unfrozen(each) or id(each) in wanted]
        if joining:
            self.add_state(joining)
            places = {id(tensor): place for place, tensor in enumerate(self.as_given())}
            joined = set(map(id, joining))
            self.params = self.params + joining
            self.buffers = [each for each in self.buffers if id(each) not in joined]
            self._places = tuple(places[id(each)] for each in self.params + self.buffers)

    def zero_grad(self) -> None:
        self.adopt_unfrozen()
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Updates every parameter that has a gradient."""
        Tensor.realize(*self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Assigns the update lazily, and returns the tensors to realize, perhaps with the loss."""
        if not Tensor.training:
            raise RuntimeError(
                "optimizer: Tensor.training is off; step inside `with Tensor.train():`"
            )
        self.adopt_unfrozen()
        grads = [param.grad for param in self.params]
        return self.schedule_step_with_grads(grads) + self.params + self.buffers

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """Assigns to the parameters and to the optimizer's state, and returns that state."""
        raise NotImplementedError(f"{type(self).__name__} must define schedule_step_with_grads")

    def _norms(self, *tensors: Tensor) -> list[Tensor]:
        return [self._slices.total((x * x).sum()).sqrt() for x in tensors]

    def _with_gradients(self, grads: Sequence[Tensor | None]) -> list[tuple[int, Tensor]]:
        """The place and the gradient of each parameter that has one."""
        found = []
        for place, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
            if grad is not None:
                if (grad.shape, grad.device) != (param.shape, param.device):
                    raise ValueError(f"optimizer: the gradient {grad!r} does not fit {param!r}")
                found.append((place, grad))
        return found


class OptimizerGroup(Optimizer):
    """Several optimizers, stepped together in one schedule."""

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = optimizers
        given = flatten(optimizer.params for optimizer in optimizers)
        if len(set(map(id, given))) < len(given):
            raise ValueError("OptimizerGroup: a parameter belongs to more than one optimizer")
        self.params = given
        self.buffers = flatten(optimizer.buffers for optimizer in optimizers)

    def leaf_optimizers(self) -> list[Optimizer]:
        return flatten(optimizer.leaf_optimizers() for optimizer in self.optimizers)

    def adopt_unfrozen(self, chosen: Sequence[Tensor] = ()) -> None:
        for optimizer in self.optimizers:
            optimizer.adopt_unfrozen(chosen)
        if sum(len(optimizer.params) for optimizer in self.optimizers) != len(self.params):
            OptimizerGroup.__init__(self, *self.optimizers)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr" and not isinstance(value, Tensor):
            raise AttributeError("OptimizerGroup: each member has its own rate; set group[i].lr")
        super().__setattr__(name, value)

    def __getitem__(self, index: int) -> Optimizer:
        return self.optimizers[index]

    def schedule_step(self) -> list[Tensor]:
        self.adopt_unfrozen()
        return flatten(optimizer.schedule_step() for optimizer in self.optimizers)
