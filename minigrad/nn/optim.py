"""Optimizers. They compute, and keep their state, in at least float32."""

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

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Muon", "Optimizer", "OptimizerGroup"]


def _wide(*tensors: Tensor) -> DType:
    return least_upper_dtype(dtypes.float32, *(tensor.dtype for tensor in tensors))


def _zeros(param: Tensor) -> Tensor:
    return Tensor.zeros(*param.shape, dtype=_wide(param), device=param.device, requires_grad=False)


def stored_zeros(param: Tensor) -> Tensor:
    """State that joins in mid-training. A capture must not record how it is made, or every replay
    would clear it."""
    with recorded_by(None):
        return Tensor(np.zeros(param.shape, _wide(param).numpy), param.device, requires_grad=False)


def _scalar(value: Tensor, param: Tensor) -> Tensor:
    """A shared one-element tensor, fit for arithmetic with `param` whatever its rank and device."""
    return value.reshape(()).to(param.device)


def _check(name: str, value: float, below: float = float("inf")) -> None:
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
        _check("lr", lr)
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
        self.lr = Tensor([lr], self.device, _wide(*floats), requires_grad=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """A number given to `lr` is written into its tensor, where a captured step reads it."""
        rate = vars(self).get("lr") if name == "lr" else None
        if isinstance(rate, Tensor) and not isinstance(value, Tensor):
            _check("lr", value)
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


class LARS(Optimizer):
    """SGD whose rate for each parameter is scaled by `tcoef` |weight| / |gradient|.

    With `classic` the rate is applied before the momentum, and otherwise after, as in PyTorch.
    """

    shardable = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        nesterov: bool = False,
        classic: bool = True,
        tcoef: float = 0.001,
        **hints: Any,
    ) -> None:
        _check("momentum", momentum)
        _check("weight_decay", weight_decay)
        super().__init__(params, lr, **hints)
        self.momentum, self.wd, self.tcoef = momentum, weight_decay, tcoef
        self.nesterov, self.classic = nesterov, classic
        self.b = [_zeros(param) for param in self.params] if momentum else []

    def add_state(self, params: list[Tensor]) -> None:
        if self.momentum or self.b:
            self.b += map(stored_zeros, (self.params + params)[len(self.b) :])

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        updates = self._with_gradients(grads)
        LARS.add_state(self, [])  # momentum may have been switched on
        allocate(self.params + self.b)
        for place, grad in updates:
            param = self.params[place]
            weight, update = (each.detach().cast(_wide(param)) for each in (param, grad))
            rate = _scalar(self.lr, param).cast(weight.dtype)
            if self.tcoef:
                size, slope = self._norms(weight, update)
                trust = self.tcoef * size / (slope + self.wd * size)
                rate = rate * ((size > 0) & (slope > 0)).where(trust, 1.0)
            if self.wd:
                update = update + self.wd * weight
            if self.classic:
                update = update * rate
            if self.momentum:
                velocity = self.b[place].assign(self.momentum * self.b[place] + update)
                update = update + self.momentum * velocity if self.nesterov else velocity
            param.assign((weight - (update if self.classic else update * rate)).cast(param.dtype))
        return list(self.b)


class SGD(LARS):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        classic: bool = False,
        **hints: Any,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, nesterov, classic, tcoef=0.0, **hints)


class LAMB(Optimizer):
    """AdamW whose rate for each parameter is scaled by |weight| / |update|, unless `adam`."""

    shardable = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        **hints: Any,
    ) -> None:
        _check("b1", b1, below=1)
        _check("b2", b2, below=1)
        _check("eps", eps)
        _check("weight_decay", weight_decay)
        super().__init__(params, lr, **hints)
        self.b1, self.b2, self.eps, self.wd, self.adam = b1, b2, eps, weight_decay, adam
        # b1 and b2 to the power of each parameter's steps. In float32, 1 - 0.999 would keep only
        # four digits.
        ones = np.ones((2, len(self.params + self.buffers)))
        self.decay_powers = Tensor(ones, self.device, dtypes.float64, requires_grad=False)
        self.m = [_zeros(param) for param in self.params]
        self.v = [_zeros(param) for param in self.params]

    @property
    def b1_t(self) -> Tensor:
        return self.decay_powers[0]

    @property
    def b2_t(self) -> Tensor:
        return self.decay_powers[1]

    def count_tables(self) -> list[Tensor]:
        return [self.decay_powers]

    def add_state(self, params: list[Tensor]) -> None:
        self.m += map(stored_zeros, params)
        self.v += map(stored_zeros, params)

    def _count_step(self, places: list[int]) -> Tensor:
        """Advances these parameters' counts. Gives the two bias corrections of each."""
        powers = self.decay_powers
        stepped = Tensor(np.isin(np.arange(powers.shape[1]), places), self.device)
        advanced = powers * Tensor([[self.b1], [self.b2]], self.device, dtypes.float64)
        powers.assign(stepped.where(advanced, powers))
        return (1 / (1 - advanced)).cast(self.lr.dtype).contiguous()

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        updates = self._with_gradients(grads)
        allocate(self.params + self.m + self.v)
        corrections = self._count_step([place for place, _ in updates])
        for place, grad in updates:
            param, mean, square = self.params[place], self.m[place], self.v[place]
            weight, grad = (each.detach().cast(mean.dtype) for each in (param, grad))
            # Read from memory, so that parameters of one shape still share a kernel and a launch.
            index, table = (
                Tensor([place], param.device, dtypes.uint32),
                corrections.to(param.device),
            )
            rate, first, second = (
                _scalar(each, param).cast(mean.dtype)
                for each in (self.lr, table[0][index], table[1][index])
            )
            mean.assign(self.b1 * mean + (1 - self.b1) * grad)
            square.assign(self.b2 * square + (1 - self.b2) * (grad * grad))
            update = mean * first / ((square * second).sqrt() + self.eps)
            if self.wd:
                update = update + self.wd * weight
            if not self.adam:
                size, length = self._norms(weight, update)
                rate = rate * ((size > 0) & (length > 0)).where(size / length, 1.0)
            param.assign((weight - rate * update).cast(param.dtype))
        return [self.decay_powers, *self.m, *self.v]


class AdamW(LAMB):
    """Adam with weight decay that is applied apart from the gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **hints: Any,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, **hints)


class Adam(AdamW):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        **hints: Any,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay=0.0, **hints)


class Muon(Optimizer):
    """Momentum whose singular values are brought near 1 (Jordan et al., 2024), as in PyTorch.

    It is meant for a network's hidden matrices. Any other tensor counts as a matrix of its first
    axis by the rest. The rate is scaled by sqrt(rows / columns) if that is above 1, or with
    `adjust_lr_fn="match_rms_adamw"` so that AdamW's rates suit it.
    """

    shardable = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        ns_steps: int = 5,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        nesterov: bool = True,
        eps: float = 1e-7,
        adjust_lr_fn: str | None = None,
        **hints: Any,
    ) -> None:
        _check("momentum", momentum, below=1)
        _check("weight_decay", weight_decay)
        _check("ns_steps", ns_steps, below=100)
        _check("eps", eps)
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(
                f"Muon: adjust_lr_fn is original or match_rms_adamw, not {adjust_lr_fn!r}"
            )
        super().__init__(params, lr, **hints)
        self.momentum, self.wd, self.nesterov, self.eps = momentum, weight_decay, nesterov, eps
        self.ns_steps, self.ns_coefficients = ns_steps, tuple(ns_coefficients)
        self.adjust_lr_fn = adjust_lr_fn
        self.b = [_zeros(param) for param in self.params]

    def add_state(self, params: list[Tensor]) -> None:
        self.b += map(stored_zeros, params)

    def _orthogonal(self, update: Tensor) -> Tensor:
        if not update.numel():
            return update
        rows, columns = (matrix := update.reshape(*update.shape[:1] or (1,), -1)).shape
        if matrix.dtype is dtypes.float32 and matrix.device.startswith("CUDA"):
            matrix = matrix.cast(dtypes.bfloat16)  # the iteration is rougher than this rounding
        matrix = matrix.newton_schulz(self.ns_steps, self.ns_coefficients, self.eps)
        matched = self.adjust_lr_fn == "match_rms_adamw"
        scale = 0.2 * max(rows, columns) ** 0.5 if matched else max(1, rows / columns) ** 0.5
        return matrix.cast(update.dtype).reshape(update.shape) * scale

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        updates = self._with_gradients(grads)
        allocate(self.params + self.b)
        for place, grad in updates:
            param, mean = self.params[place], self.b[place]
            weight, grad = (each.detach().cast(mean.dtype) for each in (param, grad))
            mean.assign(self.momentum * mean + (1 - self.momentum) * grad)
            update = self.momentum * mean + (1 - self.momentum) * grad if self.nesterov else mean
            (whole,) = self._slices.joined([update], self._shapes[place : place + 1])
            update = self._slices.own(self._orthogonal(whole)) + self.wd * weight
            rate = _scalar(self.lr, param).cast(mean.dtype)
            param.assign((weight - rate * update).cast(param.dtype))
        return list(self.b)
