"""Loss functions. Half types are computed in float32, and rounded once at the end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from minigrad.dtype import DType, dtypes, least_upper_float
from minigrad.ir import composite
from minigrad.ir.node import Node, all_positions, positions, resized
from minigrad.ir.ops import Op
from minigrad.tensor import formulas
from minigrad.tensor.checks import OperandError, broadcast_to, check_tensors, one_of, to_shape
from minigrad.tensor.chunked_loss import chunked
from minigrad.tensor.functions import wide_float
from minigrad.tensor.indexing import as_index
from minigrad.tensor.operands import Topic


def _total(x: Node) -> Node:
    return x.sum(*range(len(x.shape))).reshape(())


def _pick(x: Node, target: Node, axis: int) -> Node:
    index = all_positions(target.shape, x.device)
    index[axis] = target
    return x.gather(index)


def _is_target(x: Node, target: Node, axis: int) -> Node:
    return positions(x.shape, axis, x.device).cast(target.dtype).equals(target)


def _shifted_total(logits: Node, axis: int) -> tuple[Node, Node]:
    """The largest logit, and the logarithm of the sum of exponentials relative to it."""
    largest = logits.widen().reduce(Op.MAX, [axis])
    return largest, formulas.log(formulas.exp(logits.widen() - largest).sum(axis))


def _surprise(logits: Node, target: Node, axis: int) -> Node:
    """Minus the target's log-probability, without the log-probabilities of the other classes."""
    largest, total = _shifted_total(logits, axis)
    loss = largest - _pick(logits, target, axis).widen() + total
    return composite.composite("surprise", loss, [logits, target], axis)


@composite.gradient_of("surprise")
def _surprise_gradient(
    gradient: Node, output: Node, logits: Node, target: Node, axis: int
) -> list[Node | None]:
    largest, total = _shifted_total(logits, axis)
    chance = formulas.exp(logits.widen() - largest - total)
    slope = _is_target(logits, target, axis).where(chance - 1, chance)
    return [(gradient * slope).cast(logits.dtype), None]


@composite.gradient_of("pick")
def _pick_gradient(
    gradient: Node, output: Node, x: Node, target: Node, axis: int
) -> list[Node | None]:
    return [_is_target(x, target, axis).where(gradient, 0), None]


@formulas.with_slope(lambda x: (1 - x) / (x * (1 - x)).apply(Op.MAX, 1e-12))
def _bounded_log(x: Node) -> Node:
    """As in PyTorch, a certain and wrong prediction costs 100 rather than infinity."""
    return formulas.log(x).apply(Op.MAX, -100)


class Losses(Topic):
    max: Callable[..., Self]

    def one_hot(self, num_classes: int = -1) -> Self:
        """A new last axis, with 1 at each index. Without `num_classes` it reads the largest."""
        if not self.dtype.is_int:
            raise OperandError(f"one_hot: {self!r} does not hold integers")
        count = self.max().item() + 1 if num_classes == -1 else num_classes
        index = as_index("one_hot", self.node).reshape((*self.shape, 1))
        classes = positions(to_shape("one_hot", [count]), 0, self.device).cast(index.dtype)
        return self._computed(classes.equals(index).cast(dtypes.default_int))

    def _loss(
        self,
        operation: str,
        losses: Node,
        reduction: str,
        dtype: DType,
        weights: Node | None = None,
    ) -> Self:
        """A mean divides by the sum of `weights`, if there are any."""
        one_of(operation, "reduction", reduction, ("mean", "sum", "none"))
        if reduction == "sum":
            losses = _total(losses)
        elif reduction == "mean":
            losses = _total(losses) / (losses.size if weights is None else _total(weights))
        return self._computed(losses.cast(dtype))

    def binary_crossentropy(self, Y: Self, reduction: str = "mean") -> Self:
        """Of probabilities, against the targets `Y`."""
        x, target, dtype = self._pair("binary_crossentropy", Y, floating=True)
        x, target = x.widen(), target.widen()
        losses = (target - 1) * _bounded_log(1 - x) - target * _bounded_log(x)
        return self._loss("binary_crossentropy", losses, reduction, dtype)

    def binary_crossentropy_logits(
        self, Y: Self, reduction: str = "mean", pos_weight: Self | None = None
    ) -> Self:
        """`pos_weight` multiplies the loss of the positive examples."""
        x, target, dtype = self._pair("binary_crossentropy_logits", Y, floating=True)
        x, target = x.widen(), target.widen()
        surprise = formulas.softplus(-x)
        if pos_weight is not None:
            weight = self._operand("binary_crossentropy_logits", pos_weight).cast(x.dtype)
            weight = broadcast_to("binary_crossentropy_logits", weight, x.shape)
            surprise = surprise * ((weight - 1) * target + 1)
        losses = (1 - target) * x + surprise
        return self._loss("binary_crossentropy_logits", losses, reduction, dtype)

    def _targets(
        self, operation: str, labels: Self, axis: int, ignore_index: int | None
    ) -> tuple[Node, Node]:
        """The labels with a class axis of size 1, and which of them count."""
        check_tensors(operation, labels)
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        if not self.ndim or labels.shape != shape or not labels.dtype.is_int:
            raise OperandError(
                f"{operation}: the targets of {self!r} should be integers of shape {list(shape)}, "
                f"not {labels!r}"
            )
        target = as_index(operation, labels.node.to(self.device))
        target = target.reshape(resized(self.shape, axis, 1))
        counted = (target > -1) & (target < self.shape[axis])
        if ignore_index is not None and 0 <= ignore_index < self.shape[axis]:
            counted = counted & ~target.equals(ignore_index)
        return target, counted

    def _class_weights(self, operation: str, weight: Self, axis: int, dtype: DType) -> Node:
        """Shaped to broadcast along `axis`."""
        check_tensors(operation, weight)
        if weight.shape != self.shape[axis : axis + 1]:
            raise OperandError(f"{operation}: the weights {weight!r} do not fit {self!r}")
        shape = resized((1,) * self.ndim, axis, self.shape[axis])
        return self._operand(operation, weight).cast(dtype).reshape(shape)

    def _class_loss(
        self,
        operation: str,
        labels: Self,
        axis: int,
        ignore_index: int | None,
        smoothing: float,
        reduction: str,
        weight: Self | None = None,
    ) -> Self:
        target, counted = self._targets(operation, labels, axis, ignore_index)
        dtype = least_upper_float(self.dtype)
        logits = self.node.cast(dtype)
        losses = _surprise(logits, target, axis)
        weights, spread = counted.cast(losses.dtype), None
        if _checked_smoothing(operation, smoothing):
            spread = composite.log_softmax(logits.widen(), (axis,)) / self.shape[axis]
        if weight is not None:
            each = self._class_weights(operation, weight, axis, losses.dtype)
            own = each.reshape((each.size,)).gather([target])
            losses, weights = chunked(losses, logits, target, axis, 0) * own, weights * own
            spread = spread and spread * each
        if spread:
            losses = losses * (1 - smoothing) - spread.sum(axis) * smoothing
        if weight is None:
            losses = chunked(losses, logits, target, axis, smoothing)
        losses = counted.where(losses, 0).reshape(labels.shape)
        return self._loss(operation, losses, reduction, dtype, weights)

    def sparse_categorical_crossentropy(
        self,
        Y: Self,
        ignore_index: int = -1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Self:
        """Of logits along the last axis. Targets that are ignored or name no class do not count."""
        name, axis = "sparse_categorical_crossentropy", max(self.ndim - 1, 0)
        return self._class_loss(name, Y, axis, ignore_index, label_smoothing, reduction)

    def cross_entropy(
        self,
        Y: Self,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        weight: Self | None = None,
        ignore_index: int | None = None,
    ) -> Self:
        """Of logits along axis 1. `Y` holds class indices, or probabilities in the same shape.

        `weight` has one entry for each class. Indices that name no class, such as -100, do not
        count, nor does `ignore_index`.
        """
        check_tensors("cross_entropy", Y)
        name, axis = "cross_entropy", int(self.ndim > 1)
        if Y.shape != self.shape or not self.ndim:
            return self._class_loss(name, Y, axis, ignore_index, label_smoothing, reduction, weight)
        if ignore_index is not None and ignore_index >= 0:
            raise OperandError(f"{name}: ignore_index={ignore_index} needs indices, not {Y!r}")
        logits, target, dtype = self._pair(name, Y, floating=True)
        target = target.widen()
        if _checked_smoothing(name, label_smoothing):
            target = target * (1 - label_smoothing) + label_smoothing / self.shape[axis]
        if weight is not None:
            target = target * self._class_weights(name, weight, axis, target.dtype)
        losses = -(composite.log_softmax(logits.widen(), (axis,)) * target).sum(axis)
        losses = losses.reshape(self.shape[:axis] + self.shape[axis + 1 :])
        return self._loss(name, losses, reduction, dtype)

    def nll_loss(
        self,
        Y: Self,
        weight: Self | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> Self:
        """Of log-probabilities along axis 1. `weight` has one entry for each class."""
        axis = int(self.ndim > 1)
        target, counted = self._targets("nll_loss", Y, axis, ignore_index)
        x, dtype = wide_float(self.node)
        picked = composite.composite("pick", _pick(x, target, axis), [x, target], axis)
        weights = counted.cast(x.dtype)
        if weight is not None:
            each = self._class_weights("nll_loss", weight, axis, x.dtype)
            weights = weights * each.reshape((each.size,)).gather([target])
        losses = (counted.where(-picked, 0) * weights).reshape(Y.shape)
        return self._loss("nll_loss", losses, reduction, dtype, weights)


def _checked_smoothing(operation: str, smoothing: float) -> float:
    if not 0 <= smoothing <= 1:
        raise OperandError(f"{operation}: label_smoothing={smoothing} is not in [0, 1]")
    return smoothing
