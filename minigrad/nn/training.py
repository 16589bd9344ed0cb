"""A whole training step that never reads from the device, so TinyJit can capture it."""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from minigrad.dtype import DType, DTypeLike, dtypes, least_upper_dtype, to_dtype
from minigrad.engine.scalars import random_stream
from minigrad.ir.random import mix
from minigrad.nn.lazy_array import CheckpointError
from minigrad.nn.optim import Optimizer, OptimizerGroup, allocate
from minigrad.nn.safetensors_file import FilePath, safe_load, safe_load_metadata, safe_save
from minigrad.nn.state import get_parameters, get_state_dict, load_state_dict
from minigrad.tensor import Tensor

__all__ = ["LossScale", "Trainer", "clip_grad_norm_", "warmup_cosine", "warmup_linear"]

CHECKPOINT_VERSION = 1

# From the number of updates made so far, a float32 scalar, to the factor on the learning rate.
Schedule = Callable[[Tensor], Tensor]


class Ranks(Protocol):
    """What a `Trainer` needs of a `minigrad.distributed.Group`."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def broadcast(self, tensor: Tensor) -> Tensor: ...
    def all_reduce_many(self, tensors: list[Tensor]) -> list[Tensor]: ...
    def barrier(self) -> None: ...


def _warmup(warmup_steps: int, total_steps: int, final: float, decay: Schedule) -> Schedule:
    if not 0 <= warmup_steps <= total_steps:
        raise ValueError(f"schedule: cannot warm up for {warmup_steps} of {total_steps} steps")

    def factor(step: Tensor) -> Tensor:
        progress = ((step - warmup_steps) / max(total_steps - warmup_steps, 1)).clip(0, 1)
        falling = final + (1 - final) * decay(progress)
        return (step < warmup_steps).where((step + 1) / max(warmup_steps, 1), falling)

    return factor


def warmup_linear(warmup_steps: int, total_steps: int, final: float = 0.0) -> Schedule:
    """Rises to 1 over `warmup_steps`, then falls in a line to `final` at `total_steps`."""
    return _warmup(warmup_steps, total_steps, final, lambda progress: 1 - progress)


def warmup_cosine(warmup_steps: int, total_steps: int, final: float = 0.0) -> Schedule:
    """Rises to 1 over `warmup_steps`, then falls along half a cosine to `final`."""
    return _warmup(warmup_steps, total_steps, final, lambda at: 0.5 + 0.5 * (at * math.pi).cos())


def _widen(x: Tensor) -> Tensor:
    return x.cast(least_upper_dtype(x.dtype, dtypes.float32))


def _total_norm(grads: Iterable[Tensor], device: str) -> Tensor:
    squares = [_widen(grad).square().sum().to(device) for grad in grads]
    # In small stored groups, as one kernel can take only so many arguments.
    while len(squares) > 1:
        groups = (squares[start : start + 32] for start in range(0, len(squares), 32))
        squares = [functools.reduce(operator.add, group).contiguous() for group in groups]
    return squares[0].sqrt() if squares else Tensor(0.0, device, dtypes.float32)


def _clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).minimum(1.0)


def _check_max_norm(max_norm: float) -> None:
    if not max_norm > 0:
        raise ValueError(f"the largest gradient norm must be above 0, got {max_norm}")


def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients down to a joint norm of `max_norm`. Returns the norm that they had."""
    _check_max_norm(max_norm)
    grads = {id(param): (param, param.grad) for param in params}
    found = [(param, grad) for param, grad in grads.values() if grad is not None]
    if not found:
        raise RuntimeError("clip_grad_norm_: no parameter has a gradient; call backward first")
    norm = _total_norm((grad for _, grad in found), found[0][1].device)
    factor = _clip_factor(norm, max_norm).contiguous()
    for param, grad in found:
        param.grad = (_widen(grad) * factor.to(grad.device)).cast(grad.dtype)
    return norm


class LossScale:
    """The factor on the loss that keeps small float16 gradients from vanishing.

    It halves when a gradient overflows, and doubles after `growth_interval` steps without that.
    """

    def __init__(
        self, initial: float = 2.0**16, growth_interval: int = 2000, device: str | None = None
    ) -> None:
        if not 0 < initial < math.inf or growth_interval < 1:
            raise ValueError(f"LossScale: {initial} and {growth_interval} must both be positive")
        self.growth_interval = growth_interval
        self.value = Tensor([initial], device, dtypes.float32, requires_grad=False)
        self.good_steps = Tensor([0], device, dtypes.int32)

    def update(self, finite: Tensor) -> None:
        finite = finite.to(self.value.device)
        count = finite.where(self.good_steps + 1, 0)
        due = count >= self.growth_interval
        changed = self.value * finite.where(due.where(2.0, 1.0), 0.5).float()
        self.value.assign(changed.clip(2.0**-24, 2.0**64))  # 0 or infinity could never recover
        self.good_steps.assign(due.where(0, count))


def _leaves(optimizer: Optimizer) -> list[Optimizer]:
    if isinstance(optimizer, OptimizerGroup):
        return [leaf for member in optimizer.optimizers for leaf in _leaves(member)]
    return [optimizer]


def _master(param: Tensor, dtype: DType) -> Tensor:
    """Converts `param`, and gives the tensor that the optimizer should update for it."""
    master = Tensor(_widen(param), param.device, requires_grad=True) if dtype.is_half else param
    if param.dtype is not dtype:
        param.replace(Tensor(param, param.device, dtype))
    return master


class Trainer:
    """Drives any optimizer with mixed precision, loss scaling, clipping and a schedule.

    With a half `dtype` the model's parameters are converted to it, and the optimizer is given
    float32 masters in their place. float16 has a `LossScale` unless `loss_scale` is False.

    With a `group`, every rank starts from rank 0's parameters, gets a random stream of its own, and
    steps by the mean of all ranks' losses.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        dtype: DTypeLike | None = None,
        max_grad_norm: float | None = None,
        schedule: Schedule | None = None,
        loss_scale: LossScale | bool | None = None,
        group: Ranks | None = None,
    ) -> None:
        wanted = None if dtype is None else to_dtype(dtype)
        if wanted is not None and wanted not in dtypes.floats:
            raise TypeError(f"Trainer: dtype must be a float type, got {wanted}")
        if max_grad_norm is not None:
            _check_max_norm(max_grad_norm)
        self.optimizer, self.max_grad_norm, self.schedule = optimizer, max_grad_norm, schedule
        self.params = list(optimizer.params)
        if len(set(map(id, self.params))) < len(self.params):
            raise ValueError("Trainer: a parameter belongs to more than one optimizer")
        device, self.group = self.params[0].device, group
        if group:
            for tensor in (*self.params, *optimizer.buffers):
                if tensor.dtype in dtypes.all:  # singly, so that there is room for the copy
                    tensor.assign(group.broadcast(tensor.detach())).realize()
            self._seed(random_stream.next.seed, random_stream.next.position)
        masters = {id(param): _master(param, wanted or param.dtype) for param in self.params}
        allocate([*masters.values(), *self.params])
        for each in {id(each): each for each in (optimizer, *_leaves(optimizer))}.values():
            each.params = [masters[id(param)] for param in each.params]
        if loss_scale is None:
            loss_scale = any(param.dtype is dtypes.float16 for param in self.params)
        self.loss_scale = LossScale(device=device) if loss_scale is True else loss_scale or None
        self.base_lr = [Tensor(each.lr, each.lr.device).realize() for each in _leaves(optimizer)]
        self.steps = Tensor([0], device, dtypes.int64)  # updates made, not counting skipped ones
        self.grad_norm = Tensor([0.0], device, dtypes.float32, requires_grad=False)

    def _seed(self, seed: int, position: int) -> None:
        """Gives this rank the stream that goes with rank 0's."""
        if self.group:
            shared = Tensor([seed % 2**64, position], self.params[0].device, dtypes.uint64)
            seed, position = self.group.broadcast(shared).tolist()
            seed = mix(seed, self.group.rank) if self.group.rank else seed
        random_stream.seed(seed, position)

    def step(self, *losses: Tensor) -> Tensor:
        """Makes one update from the mean of `losses`, and returns that mean.

        Several losses are micro-batches: each is computed in turn, so only one's activations are
        in memory at a time, and their gradients add up in float32.
        """
        if not Tensor.training:
            raise RuntimeError("Trainer: Tensor.training is off; use `with Tensor.train():`")
        if not losses or any(not isinstance(x, Tensor) or x.numel() != 1 for x in losses):
            raise ValueError(f"Trainer: step takes one or more scalar losses, got {losses!r}")
        loss, grads = self._accumulate(losses)
        count = len(losses)
        if self.group:
            count *= self.group.size
            places = list(grads)[::-1]  # as the backward pass finishes them
            *sums, loss = self.group.all_reduce_many(
                [*(_widen(grads.pop(place)) for place in places), loss / self.group.size]
            )
            grads.update(sorted(zip(places, sums, strict=True), key=operator.itemgetter(0)))
            del sums
        Tensor.realize(loss, *self._update(grads, count))
        return loss

    def _accumulate(self, losses: tuple[Tensor, ...]) -> tuple[Tensor, dict[int, Tensor]]:
        """The mean loss, and the sum of the scaled gradients of each parameter that has any."""
        grads: dict[int, Tensor] = {}
        mean = Tensor(0.0, losses[0].device, dtypes.float32)
        for number, loss in enumerate(losses):
            if number:
                Tensor.realize(mean, *grads.values())
            for param in self.params:
                param.grad = None
            scale = self.loss_scale.value.reshape(()).to(loss.device) if self.loss_scale else None
            _widen(loss).reshape(()).backward(scale)
            mean = mean + _widen(loss.detach()).reshape(()).to(mean.device) / len(losses)
            for place, param in enumerate(self.params):
                # Taken off the parameter, so that its memory is reused as soon as it is applied.
                grad, param.grad = param.grad, None
                if grad is not None and place in grads:
                    grads[place].assign(grads[place] + _widen(grad))
                elif grad is not None:
                    grads[place] = _widen(grad) if len(losses) > 1 else grad
            del grad
        return mean, grads

    def _update(self, grads: dict[int, Tensor], count: int) -> list[Tensor]:
        """Assigns the update, using up `grads`, and returns what must be realized."""
        device, finite = self.steps.device, None
        factor: Tensor | float = 1 / count
        if self.loss_scale:
            factor = factor / self.loss_scale.value.reshape(()).to(device)
        if self.loss_scale or self.max_grad_norm:
            norm = _total_norm(grads.values(), device) * factor
            self.grad_norm.assign(norm.float())
            if self.max_grad_norm:
                factor = factor * _clip_factor(norm, self.max_grad_norm)
            if self.loss_scale:
                finite = (norm < math.inf).contiguous()
                self.loss_scale.update(finite)
        if isinstance(factor, Tensor):
            factor = factor.contiguous()
        if self.schedule:
            share = self.schedule(self.steps.reshape(()).float())
            for each, base in zip(_leaves(self.optimizer), self.base_lr, strict=True):
                each.lr.assign((base * share.to(base.device)).cast(base.dtype))

        pairs = [(self.params[place], self.optimizer.params[place]) for place in grads]
        for param, master in pairs:
            if master is not param:
                # Values that were loaded or assigned to the model since the last step win.
                kept = master.detach().cast(param.dtype) == param.detach()
                master.assign(kept.where(master.detach(), param.detach().cast(master.dtype)))
        for place in list(grads):
            grad = _widen(grads.pop(place))
            scale = factor.to(grad.device) if isinstance(factor, Tensor) else factor
            self.optimizer.params[place].grad = grad * scale
        self.steps.assign(self.steps + (1 if finite is None else finite.cast(dtypes.int64)))
        state = self._step_optimizer(finite)
        for param, master in pairs:
            if master is not param:
                param.assign(master.detach().cast(param.dtype))
        return state + get_parameters([self.params, self.loss_scale, self.steps, self.grad_norm])

    def _step_optimizer(self, finite: Tensor | None) -> list[Tensor]:
        """Unless `finite` is true, the optimizer's update leaves everything as it was."""
        tensors = {id(t): t for t in get_parameters(self.optimizer)} if finite is not None else {}
        before = [(tensor, tensor.node) for tensor in tensors.values()]
        try:
            state = self.optimizer.schedule_step()
        finally:
            self.optimizer.zero_grad()
        for tensor, old in before:
            if finite is not None and tensor.node is not old:
                tensor._write(finite.node.to(tensor.device).where(tensor.node, old))
        return state + [each.lr for each in _leaves(self.optimizer)]

    def _state(self) -> dict[str, Tensor]:
        """Each tensor once, under the first of its names."""
        named = {id(t): (name, t) for name, t in reversed(get_state_dict(self).items())}
        return dict(named.values())

    def save(self, path: FilePath, notes: Any = None) -> None:
        """Writes all that resuming needs: parameters, buffers, optimizer and the random stream.

        `notes` is anything that JSON can hold, such as the place in the data. In a group every rank
        calls this, and rank 0 writes.
        """
        draw = random_stream.next
        about = {
            "version": CHECKPOINT_VERSION,
            "random": [draw.seed, draw.position],
            "notes": notes,
        }
        if not self.group or self.group.rank == 0:
            safe_save(self._state(), path, {"minigrad.trainer": json.dumps(about)})
        if self.group:
            self.group.barrier()

    def load(self, path: FilePath) -> Any:
        """Resumes from what a trainer that was built in the same way saved. Returns its `notes`."""
        metadata = safe_load_metadata(path)[2].get("__metadata__") or {}
        try:
            about = json.loads(metadata["minigrad.trainer"])
            version = operator.index(about["version"])
            if version <= CHECKPOINT_VERSION:
                (seed, position), notes = map(operator.index, about["random"]), about["notes"]
        except (KeyError, TypeError, ValueError, RecursionError):
            raise CheckpointError(f"{path} was not written by Trainer.save") from None
        if version > CHECKPOINT_VERSION:
            raise CheckpointError(f"{path} has version {version}, which needs a newer minigrad")
        saved, state = safe_load(path), self._state()
        for name in sorted(saved.keys() | state.keys()):
            there, here = (
                f"{each[name].dtype.name}{list(each[name].shape)}" if name in each else "absent"
                for each in (saved, state)
            )
            if there != here:
                raise CheckpointError(
                    f"{path} is from another model, optimizer or dtype: "
                    f"{name} is {there} there and {here} here"
                )
        load_state_dict(state, saved, verbose=False, consume=True)
        self._seed(seed, position)
        return notes
