"""Gradients."""

from __future__ import annotations

from typing import Self

from minigrad.engine.cell import active
from minigrad.ir.gradient import differentiate
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.tensor.core import TensorCore


class Autograd(TensorCore):
    @property
    def grad(self) -> Self | None:
        if active.recording:
            active.recording.before_gradient_read(self)
        if isinstance(self._grad, Node):
            self._grad = self._computed(self._grad.mark(Op.DETACH))
        return self._grad

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        if active.recording:
            active.recording.before_gradient_write(self)
        self._grad = gradient

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def detach(self) -> Self:
        """A view through which no gradient flows."""
        result = self._viewed(self.node.mark(Op.DETACH))
        result._requires_grad = False
        return result

    def contiguous(self) -> Self:
        """A copy that is put in memory, and that later kernels read from there."""
        return self._computed(self.node.mark(Op.CONTIGUOUS))

    def contiguous_backward(self) -> Self:
        """The same value, with its gradient put in memory."""
        return self._computed(self.node.mark(Op.CONTIGUOUS_BACKWARD))

    def _seed(self, operation: str, gradient: Self | None) -> Node:
        if not self.dtype.is_float:
            raise RuntimeError(f"{operation}: only floats have gradients, and this is {self!r}")
        if gradient is None:
            if self.numel() != 1:
                raise ValueError(f"{operation}: {self!r} is not a scalar, so pass its gradient")
            return self.node.like(1)
        self._same_device(operation, gradient)
        if gradient.shape not in (self.shape, ()):
            raise ValueError(f"{operation}: the gradient {gradient!r} does not fit {self!r}")
        return gradient.node.cast(self.dtype).expand(self.shape)

    def gradient(
        self, *targets: Self, gradient: Self | None = None, materialize_grads: bool = False
    ) -> list[Self]:
        """The gradient with respect to each target. The results can be differentiated in turn."""
        nodes = [target.node for target in targets]
        found = differentiate(self.node, self._seed("gradient", gradient), nodes)
        for target, node in zip(targets, nodes, strict=True):
            if node not in found and not (materialize_grads and node.dtype.is_float):
                raise RuntimeError(f"gradient: {self!r} does not depend on {target!r}")
        return [self._computed(found.get(node) or node.like(0)) for node in nodes]

    def backward(self, gradient: Self | None = None) -> Self:
        """Adds to `.grad` of every live tensor that requires a gradient and led to this one."""
        root, seed = self.node, self._seed("backward", gradient)
        owners: dict[Node, Self] = {}
        for node in toposort([root], lambda node: () if node.op is Op.DETACH else node.sources):
            owner = node.owner() if node.owner else None
            if owner is not None and owner._requires_grad:
                owners[node] = owner
        if not owners:
            raise RuntimeError(f"backward: nothing that led to {self!r} has requires_grad set")
        for node, total in differentiate(root, seed, owners).items():
            owner = owners[node]
            if not owner._is_leaf:
                # Left as a node, so that it is computed only if someone asks for it.
                earlier = owner._grad.node if isinstance(owner._grad, TensorCore) else owner._grad
                owner._grad = total if earlier is None else earlier + total
            elif (earlier := owner.grad) is None:
                owner.grad = self._computed(total.mark(Op.DETACH))
            else:
                earlier._write(earlier.node + total.mark(Op.DETACH).cast(earlier.dtype))
        return self
