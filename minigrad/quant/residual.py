"""Finds the layers whose outputs a model adds up, as a transformer does in its residual stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.nn import Linear
from minigrad.quant.lockstep import intercepting
from minigrad.tensor import Tensor

_SUMS = (Op.ADD, Op.CAST, Op.IDENTITY, Op.CONTIGUOUS, Op.CONTIGUOUS_BACKWARD)


def residual_streams(forward: Callable[[], Tensor], layers: Iterable[Linear]) -> dict[int, int]:
    """For the id of each layer that shares a sum with others, a number that names the sum."""
    outputs: dict[int, list[Node]] = {}

    def note(layer: Linear, own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        y = own(*args, **kwargs)
        outputs.setdefault(id(layer), []).append(y.node)
        return y

    with intercepting(layers, note):
        result = forward()
    terms = {nodes[0]: {layer} for layer, nodes in outputs.items() if len(nodes) == 1}
    for node in toposort([result.node]):
        if node not in terms and node.op in _SUMS:
            terms[node] = set().union(*(terms.get(source, ()) for source in node.sources))
    sums = sorted((each for each in terms.values() if len(each) > 1), key=len)
    return {layer: number for number, each in enumerate(sums) for layer in each}
