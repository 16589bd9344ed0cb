"""The functions behind a network's layers: norms, dropout and attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Self

from minigrad.dtype import dtypes, least_upper_dtype, least_upper_float
from minigrad.engine.modes import modes
from minigrad.engine.randomness import random_stream
from minigrad.ir import attention, composite, random
from minigrad.ir.node import Node, Shape, broadcast_shape, positions
from minigrad.ir.ops import Op
from minigrad.tensor.checks import Axes, OperandError, broadcasts_to, describe, to_axes
from minigrad.tensor.operands import Topic


def _shared_heads(x: Node, heads: int) -> Node:
    """Each head of keys or values, repeated for its group of query heads."""
    *batch, own, rows, columns = x.shape
    spread = x.reshape((*batch, own, 1, rows, columns))
    return spread.expand((*batch, own, heads // own, rows, columns)).reshape(
        (*batch, heads, rows, columns)
    )


class Layers(Topic):
    def sequential(self, ll: Iterable[Callable[[Any], Any]]) -> Self:
        """Passes this tensor through each function in turn."""
        result = self
        for layer in ll:
            result = layer(result)
        return result

    def _normalize(self, axes: Axes, eps: float, center: bool) -> Self:
        """Layer norm, or without `center` RMS norm. Half inputs give float32."""
        x = self.node.cast(least_upper_float(self.dtype))
        chosen = to_axes("layernorm", axes, self.ndim)
        return self._computed(composite.normalize(x, chosen, eps, center))

    def layernorm(self, axis: Axes = -1, eps: float = 1e-5) -> Self:
        return self._normalize(axis, eps, True).cast(least_upper_float(self.dtype))

    def batchnorm(
        self, weight: Self | None, bias: Self | None, mean: Self, invstd: Self, axis: Axes = 1
    ) -> Self:
        """`(self - mean) * invstd * weight + bias`, where those four lie along `axis`."""
        axes = to_axes("batchnorm", axis, self.ndim)
        shape = tuple(size if i in axes else 1 for i, size in enumerate(self.shape))
        steps = ((Op.SUB, mean), (Op.MUL, invstd), (Op.MUL, weight), (Op.ADD, bias))
        terms = [(op, self._operand("batchnorm", term)) for op, term in steps if term is not None]
        dtype = least_upper_float(least_upper_dtype(self.dtype, *(term.dtype for _, term in terms)))
        x = self.node.cast(dtype).widen()
        for op, term in terms:
            if term.size == math.prod(shape):
                term = term.reshape(shape)
            elif len(term.shape) != self.ndim or not broadcasts_to(term.shape, self.shape):
                raise OperandError(
                    f"batchnorm: {describe(term)} does not fit axis {axis} of {self!r}"
                )
            x = x.apply(op, term.cast(x.dtype))
        return self._computed(x.cast(dtype))

    def _kept(self, operation: str, shape: Shape, p: float) -> tuple[Node | None, float]:
        """The elements that dropout keeps, if it is active, and their scale."""
        if not 0 <= p <= 1:
            raise OperandError(f"{operation}: the probability {p} is not in [0, 1]")
        if not modes.training or p == 0:
            return None, 1.0
        keep = random.keep_mask(random_stream.draw(self.device), shape, p)
        return (keep, 1 / (1 - p)) if p < 1 else (keep.like(False), 1.0)

    def dropout(self, p: float = 0.5) -> Self:
        """While training, zeroes each element with probability `p` and scales up the rest."""
        keep, scale = self._kept("dropout", self.shape, p)
        if keep is None:
            return self
        x = self.node.cast(least_upper_float(self.dtype))
        return self._computed(composite.dropout(x, keep, scale))

    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        softcap: float | None = None,
    ) -> Self:
        """`softmax(self @ key.T * scale + mask) @ value` over the last two axes.

        A boolean mask is true where attention is allowed; a row that allows nothing gives zeros.
        With `enable_gqa`, each head of keys and values serves a group of query heads. With
        `softcap`, a score s becomes `softcap * tanh(s / softcap)` before the mask.
        """
        name = "scaled_dot_product_attention"
        given = [self.node, self._operand(name, key), self._operand(name, value)]
        dtype = least_upper_float(least_upper_dtype(*(node.dtype for node in given)))
        query, keys, values = (
            node.cast(dtypes.bfloat16 if dtype.is_fp8 else dtype) for node in given
        )
        rank = min(len(node.shape) for node in given)
        if enable_gqa and rank > 2:
            heads = query.shape[-3]
            keys, values = (
                _shared_heads(x, heads)
                if 1 < x.shape[-3] < heads and not heads % x.shape[-3]
                else x
                for x in (keys, values)
            )
        batch = broadcast_shape(*(x.shape[:-2] for x in (query, keys, values)))
        if (
            rank < 2
            or query.shape[-1] != keys.shape[-1]
            or keys.shape[-2] != values.shape[-2]
            or not all(broadcasts_to(x.shape[:-2], batch) for x in (query, keys, values))
        ):
            raise OperandError(f"{name}: query, key and value do not fit: {describe(*given)}")
        scores = (*batch, query.shape[-2], keys.shape[-2])
        allowed = bias = None
        if is_causal:
            if attn_mask is not None:
                raise OperandError(f"{name}: attn_mask cannot be given with is_causal=True")
            row, column = (positions(scores[-2:], axis, query.device) for axis in (0, 1))
            allowed = column.apply(Op.LE, row)
        elif attn_mask is not None:
            mask = self._operand(name, attn_mask)
            wide = (*broadcast_shape(batch, mask.shape[:-2]), *scores[-2:])
            if not (broadcasts_to(mask.shape, wide) and broadcasts_to(scores, wide)):
                raise OperandError(f"{name}: the mask {attn_mask!r} does not fit {list(scores)}")
            allowed, bias = (mask, None) if mask.dtype is dtypes.bool else (None, mask)
            scores = wide
        keep, keep_scale = self._kept(name, scores, dropout_p)
        scale = max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale)
        squeeze = 0.0
        if softcap is not None and not 0 < softcap < math.inf:
            raise OperandError(f"{name}: softcap must be positive and finite, not {softcap}")
        if softcap and scale:
            scale, squeeze = float(softcap), scale / float(softcap)
        holes = allowed, bias, keep, keep_scale
        mixed = attention.attention(query, keys, values, scale, *holes, squeeze=squeeze)
        return self._computed(mixed.cast(dtype))
