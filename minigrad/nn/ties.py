"""Views that a model holds beside their base, such as a decoder's `encoder.weight.T`."""

from __future__ import annotations

from collections.abc import Collection

from minigrad.engine.cell import active
from minigrad.tensor import Tensor


def tied_views(tensors: Collection[Tensor]) -> dict[int, Tensor]:
    """The base of each of `tensors` that is a view of another of them, by the view's id."""
    bases = {tensor._cell: tensor for tensor in tensors if not tensor._view}
    return {id(each): bases[each._cell] for each in tensors if each._view and each._cell in bases}


def load_tied(view: Tensor, base: Tensor, value: Tensor) -> None:
    """Keeps the tie to `base`, which is loaded already, unless `value` differs from it."""
    view._show(base)
    if view.dtype is not value.dtype:
        view.replace(value)
    elif active.recording or any(each() is view for each in base._tied):
        # A jitted function cannot look at values, and an optimizer relies on the tie.
        view.assign(value)
    elif not ((view == value) | (view != view) & (value != value)).all().item():
        view.replace(value)
