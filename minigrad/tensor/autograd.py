"""Gradients, and checkpointing."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar

from minigrad.dtype import dtypes
from minigrad.engine.cell import Cell, active, lock, recorded_by
from minigrad.engine.history import detached
from minigrad.ir.gradient import differentiate
from minigrad.ir.node import Node, needed_sources, serials, toposort
from minigrad.ir.ops import Op
from minigrad.ir.recompute import Region, mark_region
from minigrad.schedule.outline import check_present
from minigrad.tensor.checks import check_tensors
from minigrad.tensor.core import TensorCore
from minigrad.tensor.operands import Topic
from minigrad.walk import WRAPPERS, map_leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _tensors_in(tree: Any) -> list[TensorCore]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree, records=True)
    return [leaf for leaf in leaves if isinstance(leaf, TensorCore)]


class checkpoint(Generic[Arguments, Result]):
    """`function`, keeping none of its intermediate values for the backward pass.

    That pass computes them again from the arguments, with the same random draws. The Python runs
    once. Results and gradients are those of the plain function.

    Without `keep_results`, matrix products do not keep its results either. That suits cheap work
    whose arguments the backward pass needs in any case, such as a norm.
    """

    def __init__(self, function: Callable[Arguments, Result], keep_results: bool = True) -> None:
        if not callable(function):
            raise TypeError(f"checkpoint: expected a function or a layer, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.keep_results = function, keep_results

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a copy asks for these before it has its function
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        kinds = (*dtypes.floats, *dtypes.ints)  # not masks, nor quantized weights
        given = [each.node for each in _tensors_in((args, kwargs)) if each.dtype in kinds]
        region, first = Region(frozenset(x.serial for x in given), self.keep_results), next(serials)
        result = self.__wrapped__(*args, **kwargs)
        mark_region(region, [each.node for each in _tensors_in(result)], first)
        return result


WRAPPERS[checkpoint] = ("__wrapped__",)


class Autograd(Topic):
    @property
    def grad(self) -> Self | None:
        holder = self if self._original is None else self._original
        if isinstance(holder._grad, Node):
            holder._grad = self._computed(holder._grad.mark(Op.DETACH))
        elif isinstance(holder._grad, Cell):
            with recorded_by(None):  # an earlier replay made it
                holder._grad = self._over(holder._grad)
        if active.recording:
            active.recording.on_gradient_read(self)
        return holder._grad

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        if active.recording:
            active.recording.before_gradient_write(self)
        (self if self._original is None else self._original)._grad = gradient

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def detach(self) -> Self:
        """A view through which no gradient flows."""
        result = self._viewed(self.node.mark(Op.DETACH))
        result._requires_grad = False
        if (base := self._cell.node).tracked and base.sources:
            with lock:
                detached.nodes.add(base)
        return result

    def _end_history(self) -> None:
        """Makes this tensor a parameter in its own right, whatever it was computed from."""
        if self._cell.node.tracked and self._cell.node.sources:
            self._cell.assign(self._cell.node.mark(Op.DETACH))
        self._is_leaf = True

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
        if gradient.ndim and gradient.shape != self.shape:
            raise ValueError(f"{operation}: the gradient {gradient!r} does not fit {self!r}")
        return gradient.node.cast(self.dtype).expand(self.shape)

    def gradient(
        self, *targets: Self, gradient: Self | None = None, materialize_grads: bool = False
    ) -> list[Self]:
        """The gradient with respect to each target. The results can be differentiated in turn."""
        check_tensors("gradient", *targets)
        nodes = [target.node for target in targets]
        found = differentiate(self.node, self._seed("gradient", gradient), nodes)
        for node in toposort(found.values(), needed_sources):
            check_present(node)
        for target, node in zip(targets, nodes, strict=True):
            if node not in found and not (materialize_grads and node.dtype.is_float):
                raise RuntimeError(f"gradient: {self!r} does not depend on {target!r}")
        return [self._computed(found.get(node) or node.like(0)) for node in nodes]

    def backward(self, gradient: Self | None = None) -> Self:
        """Adds to `.grad` of every live tensor that requires a gradient and led to this one.

        If none does, every float tensor whose `requires_grad` is unset counts.
        """
        root, seed = self.node, self._seed("backward", gradient)
        history = toposort([root], lambda node: () if node.op is Op.DETACH else node.sources)
        named = {node: x for node in history if node.owner and (x := node.owner()) is not None}
        owners: dict[Node, Self] = {node: x for node, x in named.items() if x._requires_grad}
        if not owners and not any(source.tracked for node in history for source in node.sources):
            owners = {
                node: x
                for node, x in named.items()
                if node is not root and x.dtype in dtypes.floats and x._requires_grad is None
            }
        if not owners:
            raise RuntimeError(f"backward: nothing that led to {self!r} has requires_grad set")
        if active.recording:
            active.recording.before_backward(history)
        # A named value that fusing bypassed gets its gradient apart, so that the rest stay fused.
        bypassed = {serial for node in history if node.op is Op.SHORTCUT for serial in node.arg}
        apart = [x for x, owner in owners.items() if x.serial in bypassed and not owner._is_leaf]
        found = differentiate(root, seed, [node for node in owners if node not in apart])
        found |= differentiate(root, seed, apart) if apart else {}
        # Left until it is realized, a gradient that cannot be had would fail other work too.
        wanted = [total for node, total in found.items() if owners[node]._is_leaf]
        for node in toposort(wanted, needed_sources):
            check_present(node)
        for node, total in found.items():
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
