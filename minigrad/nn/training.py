"""A whole training step that never reads from the device, so TinyJit can capture it."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from minigrad.dtype import DType, DTypeLike, dtypes, to_dtype
from minigrad.engine.findings import findings
from minigrad.engine.randomness import random_stream
from minigrad.formats.safetensors_file import FilePath
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.ir.random import mix
from minigrad.nn import checkpoint
from minigrad.nn.fp8 import use_fp8
from minigrad.nn.gradients import (
    LossScale,
    Reached,
    check_max_norm,
    clip_factor,
    clip_grad_norm_,
    sum_over_ranks,
    total_norm,
    weighted,
    widen,
)
from minigrad.nn.optim.base import Optimizer, allocate, stored_zeros
from minigrad.nn.slices import Ranks, Slices, Unsliced
from minigrad.nn.state import get_parameters
from minigrad.tensor import Tensor

__all__ = ["LossScale", "Trainer", "clip_grad_norm_", "warmup_cosine", "warmup_linear"]

# From the number of updates made so far, a float32 scalar, to the factor on the learning rate.
Schedule = Callable[[Tensor], Tensor | float]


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


def _trainable(value: Tensor) -> Tensor:
    return Tensor(value, value.device, requires_grad=True)


def _master(param: Tensor, dtype: DType, slices: Unsliced) -> Tensor:
    """Converts `param`, and gives the tensor that the optimizer should update for it."""
    master = _trainable(slices.own(widen(param))) if dtype.is_half else param
    if param.dtype is not dtype:
        param.replace(Tensor(param, param.device, dtype))
    return master


def _any_real(update: Node, real: dict[Node, Tensor | None], ends: set[Node]) -> Tensor | None:
    """Whether any gradient that `update` reads is real. None, here as in `real`, is for certain."""

    def read(node: Node) -> Sequence[Node]:
        ordered = node.op is Op.CALL and node.arg.ordered
        return () if node in ends else node.sources[:1] if ordered else node.sources

    sources = toposort([update], read) if real else ()
    flags: Any = [real[node] for node in sources if node in real]
    certain = not flags or any(flag is None for flag in flags)
    return None if certain else functools.reduce(operator.or_, flags)


class Trainer:
    """Drives any optimizer with mixed precision, loss scaling, clipping and a schedule.

    With a half `dtype` the model's parameters are converted to it, and the optimizer updates
    float32 masters in their place. float16 has a `LossScale` unless `loss_scale` is False.

    With a `group`, every rank starts from rank 0's parameters, gets a random stream of its own, and
    steps by the mean of all ranks' losses. With `shard_state`, each holds only its slice of the
    masters and of the optimizer's state, and the optimizer can no longer be used alone.

    With a `model`, checkpoints know the parameters by their names in it, and not by their order.
    With `fp8`, its linear layers but `lm_head` multiply in FP8 while training.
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
        model: Any = None,
        fp8: bool = False,
        shard_state: bool = False,
    ) -> None:
        wanted = None if dtype is None else to_dtype(dtype)
        if wanted is not None and wanted not in dtypes.floats:
            raise TypeError(f"Trainer: dtype must be a float type, got {wanted}")
        if max_grad_norm is not None:
            check_max_norm(max_grad_norm)
        if not isinstance(loss_scale, LossScale | bool | None):
            raise TypeError(f"Trainer: loss_scale must be a LossScale or bool, not {loss_scale!r}")
        if schedule and not callable(schedule):
            raise TypeError(f"Trainer: schedule must be a function of the step, not {schedule!r}")
        if group and any(param._peers for param in optimizer.params):
            raise ValueError("Trainer: group is for copies of a model, and this one is a shard")
        if shard_state and not group:
            raise ValueError("Trainer: shard_state needs a group")
        for each in optimizer.leaf_optimizers() if shard_state else ():
            if not each.shardable:
                raise ValueError(
                    f"Trainer: shard_state needs `shardable = True` on {type(each).__name__}, "
                    "which says that its update is elementwise"
                )
        if fp8:
            use_fp8(model)
        self.optimizer, self.max_grad_norm, self.schedule = optimizer, max_grad_norm, schedule
        optimizer.adopt_unfrozen()
        self.params = list(optimizer.params)
        device, self.group = (self.params or optimizer.buffers)[0].device, group
        self.steps = Tensor([0], device, dtypes.int64)  # updates made, not counting skipped ones
        if group:
            for tensor in (*self.params, *optimizer.buffers):
                if tensor.dtype in dtypes.all:  # singly, so that there is room for the copy
                    tensor.assign(group.broadcast(tensor.detach())).realize()
            self._seed(random_stream.next.seed, random_stream.next.position)
        self._slices = Slices(group) if group and shard_state else Unsliced()
        self.masters = [_master(each, wanted or each.dtype, self._slices) for each in self.params]
        self._slice_state(self.params, lambda x: Tensor(x, x.device, requires_grad=False))
        allocate([*self.masters, *self.params])
        if loss_scale is None:
            loss_scale = any(param.dtype is dtypes.float16 for param in self.params)
        self.loss_scale = LossScale(device=device) if loss_scale is True else loss_scale or None
        scheduled = optimizer.leaf_optimizers() if schedule else []
        self.rates = [Tensor(each.lr, each.lr.device).realize() for each in scheduled]
        self.grad_norm = Tensor([0.0], device, dtypes.float32, requires_grad=False)
        self._descriptions = checkpoint.describe(optimizer.leaf_optimizers(), model)

    @property
    def shards_state(self) -> bool:
        return isinstance(self._slices, Slices)

    def _slice_state(self, params: list[Tensor], make: Callable[[Tensor], Tensor]) -> None:
        wanted = set(map(id, params))
        for each in self.optimizer.leaf_optimizers() if self.shards_state else ():
            for state in each.state_lists().values():
                for place, param in enumerate(each.params):
                    if id(param) in wanted:
                        state[place] = make(self._slices.own(state[place]))

    def follow_optimizer(self) -> None:
        """Takes on the parameters that have been unfrozen. They keep the dtype that they have."""
        self.optimizer.adopt_unfrozen()
        if len(self.params) != len(self.optimizer.params):
            masters = dict(zip(map(id, self.params), self.masters, strict=True))
            self.params = list(self.optimizer.params)
            joined = [param for param in self.params if id(param) not in masters]
            for param in joined:  # its first update starts from the model's value
                half = param.dtype.is_half
                masters[id(param)] = stored_zeros(self._slices.own(param)) if half else param
            self._slice_state(joined, stored_zeros)
            self.masters = [masters[id(param)] for param in self.params]

    def _seed(self, seed: int, position: int) -> None:
        """Gives this rank the stream that goes with rank 0's."""
        if self.group:
            shared = Tensor([seed % 2**64, position], self.steps.device, dtypes.uint64)
            seed, position = self.group.broadcast(shared).tolist()
            seed = mix(seed, self.group.rank) if self.group.rank else seed
        random_stream.resume(seed, position)

    def step(self, *losses: Tensor, weights: Sequence[Tensor | float] | None = None) -> Tensor:
        """Makes one update from the mean of `losses`, and returns that mean.

        Several losses are micro-batches: each is computed in turn, so only one's activations are
        in memory at a time, and their gradients add up in float32. With `weights`, such as each
        one's number of labelled tokens, the mean is weighted, over all ranks too.
        """
        if not Tensor.training:
            raise RuntimeError("Trainer: Tensor.training is off; use `with Tensor.train():`")
        if not losses or any(not isinstance(x, Tensor) or x.numel() != 1 for x in losses):
            raise ValueError(f"Trainer: step takes one or more scalar losses, got {losses!r}")
        self.follow_optimizer()
        if weights is not None:
            losses = tuple(weighted(losses, weights, self.group))
        with findings.held():  # only the end shows whether the step is skipped
            loss, grads = self._accumulate(losses)
            count: Tensor | int = len(losses)
            reached = None
            if self.group:
                loss, count, reached = sum_over_ranks(
                    self.group, self.params, grads, loss, len(losses), self.shards_state
                )
            state = self._update(grads, count, reached if reached and reached.absent else None)
            Tensor.realize(loss, *state)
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
            widen(loss).reshape(()).backward(scale)
            mean = mean + widen(loss.detach()).reshape(()).to(mean.device) / len(losses)
            for place, param in enumerate(self.params):
                # Taken off the parameter, so that its memory is reused as soon as it is applied.
                grad, param.grad = param.grad, None
                if grad is not None and place in grads:
                    grads[place].assign(grads[place] + widen(grad))
                elif grad is not None:
                    grads[place] = widen(grad) if len(losses) > 1 else grad
        if not grads and not self.group:
            raise RuntimeError("Trainer: the loss depends on none of the optimizer's parameters")
        return mean, grads

    def _update(
        self, grads: dict[int, Tensor], count: Tensor | int, reached: Reached | None
    ) -> list[Tensor]:
        """Assigns the update, using up `grads`, and returns what must be realized."""
        device, finite = self.steps.device, None
        factor: Tensor | float = 1 / (count.to(device) if isinstance(count, Tensor) else count)
        if self.loss_scale:
            factor = factor / self.loss_scale.value.reshape(()).to(device)
        if self.loss_scale or self.max_grad_norm:
            norm = total_norm(((self.params[i], grads[i]) for i in grads), device)
            norm = (self._slices.total(norm * norm).sqrt() if self.shards_state else norm) * factor
            self.grad_norm.assign(norm.float())
            if self.max_grad_norm:
                factor = factor * clip_factor(norm, self.max_grad_norm)
            if self.loss_scale:
                finite = (norm < math.inf).contiguous()
                self.loss_scale.update(finite)
        if isinstance(factor, Tensor):
            factor = factor.contiguous()
        if self.schedule:
            share = self.schedule(self.steps.reshape(()).float())
            for each, rate in zip(self.optimizer.leaf_optimizers(), self.rates, strict=True):
                own = share.to(rate.device) if isinstance(share, Tensor) else share
                rate.assign((each.lr * own).cast(rate.dtype))

        masters, places = self._current_masters(grads), list(grads)
        for place in places:
            grad = widen(grads.pop(place))
            scale = factor.to(grad.device) if isinstance(factor, Tensor) else factor
            masters[place].grad = grad * scale
        self.steps.assign(self.steps + (1 if finite is None else finite.cast(dtypes.int64)))
        with self._lent(masters):
            state = self._step_optimizer(finite, reached)
        pairs = [(self.params[i], masters[i]) for i in places if masters[i] is not self.params[i]]
        rounded = [master.detach().cast(param.dtype) for param, master in pairs]
        values = self._slices.joined(rounded, [param.shape for param, _ in pairs])
        for (param, _), value in zip(pairs, values, strict=True):
            param.assign(value)
        return state + get_parameters([self.params, self.loss_scale, self.steps, self.grad_norm])

    def _current_masters(self, places: Iterable[int]) -> list[Tensor]:
        """What the optimizer updates in this step."""
        masters = list(self.masters)
        for place in places:
            param, master = self.params[place], masters[place]
            value = self._slices.own(param.detach())
            if master is not param:
                # Values that were loaded or assigned to the model since the last step win.
                kept = master.detach().cast(param.dtype) == value
                master.assign(kept.where(master.detach(), value.cast(master.dtype)))
            elif self.shards_state:  # the parameter is exact, so its slice need not be kept
                masters[place] = _trainable(value)
        return masters

    @contextlib.contextmanager
    def _lent(self, lent: list[Tensor]) -> Iterator[None]:
        """The optimizer has the masters and scheduled rates only this long, so it can be reused."""
        masters = dict(zip(map(id, self.params), lent, strict=True))
        leaves = self.optimizer.leaf_optimizers()
        loans: list[tuple[Optimizer, str, Any]] = [
            (each, "params", [masters[id(param)] for param in each.params])
            for each in (self.optimizer, *leaves)
        ]
        loans += [(each, "lr", rate) for each, rate in zip(leaves, self.rates, strict=False)]
        for each in leaves if self.shards_state else ():
            shapes = [param.shape for param in each.params]
            loans += [(each, "_slices", self._slices), (each, "_shapes", shapes)]
        with contextlib.ExitStack() as returns:
            for each, name, value in loans:
                returns.callback(setattr, each, name, getattr(each, name))
                setattr(each, name, value)
            yield

    def _step_optimizer(self, finite: Tensor | None, reached: Reached | None) -> list[Tensor]:
        """The optimizer's update leaves everything as it was unless `finite` is true, and so it
        does whatever follows from stand-in gradients alone."""
        watched = get_parameters(self.optimizer) if finite is not None or reached else []
        before = [(tensor, tensor.node) for tensor in {id(t): t for t in watched}.values()]
        gradients = enumerate(master.grad for master in self.optimizer.params if reached)
        flags = {place: reached.anywhere[place] for place in reached.absent} if reached else {}
        real = {grad.node: flags.get(place) for place, grad in gradients if grad is not None}
        counted = self._counted(reached.anywhere) if reached else {}
        try:
            state = self.optimizer.schedule_step()
        finally:
            self.optimizer.zero_grad()
        ends = {*real, *(old for _, old in before)}
        for tensor, old in before:
            for wanted in (finite, counted.get(id(tensor)), _any_real(tensor.node, real, ends)):
                if wanted is not None and tensor.node is not old:
                    tensor._write(wanted.node.to(tensor.device).where(tensor.node, old))
        return state + [each.lr for each in self.optimizer.leaf_optimizers()]

    def _counted(self, anywhere: Tensor) -> dict[int, Tensor]:
        """For each of the optimizer's counters, the elements that had a real gradient."""
        counted, start = {}, 0
        for each in self.optimizer.leaf_optimizers():
            own = anywhere[start : start + len(each.params)].pad(((0, len(each.buffers)),))
            counted.update(dict.fromkeys(map(id, each.count_tables()), own))
            start += len(each.params)
        return counted

    def save(self, path: FilePath, notes: Any = None) -> None:
        """Writes all that resuming needs: parameters, buffers, optimizer and the random stream.

        `notes` is anything that JSON can hold, such as the place in the data. In a group every rank
        calls this, and rank 0 writes.
        """
        self.follow_optimizer()
        draw = random_stream.next
        checkpoint.save(self, path, [draw.seed, draw.position], notes)
        if self.group:
            self.group.barrier()

    def load(self, path: FilePath) -> Any:
        """Resumes from what a trainer that was built in the same way saved. Returns its `notes`."""
        self.follow_optimizer()
        random, notes = checkpoint.load(self, path)
        self._seed(*random)
        return notes
