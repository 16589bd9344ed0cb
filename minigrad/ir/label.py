"""Which part of the user's program made a node, for debugging and profiling."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from minigrad.ir.node import Node

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAYERS = _PACKAGE + "nn" + os.sep
_OPTIMIZERS = _LAYERS + "optim" + os.sep


class Label(NamedTuple):
    file: str  # the innermost call outside minigrad
    line: int
    layer: str  # the class of the innermost layer being called, or ""
    phase: str  # "forward", "backward" or "optimizer"
    path: str = ""  # while profiling, the way to that layer: "model.encoder.layer.3.output"

    def __str__(self) -> str:
        details = [self.layer] * bool(self.layer) + [self.phase] * (self.phase != "forward")
        return f"{self.file}:{self.line}" + f" ({', '.join(details)})" * bool(details)


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's variables. Before Python 3.13, asking for them leaves a copy in the frame, which
    would keep dead tensors alive and so change what is stored."""
    kept = frame.f_locals
    found = dict(kept)
    if type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        kept.clear()
    return found


def here() -> Label:
    file, line, layer, phase = "", 0, "", "forward"
    frame: FrameType | None = sys._getframe(1)
    while frame and not (file and layer):
        code = frame.f_code
        outside = not code.co_filename.startswith(_PACKAGE)
        if outside and not file:
            file, line = code.co_filename, frame.f_lineno
        if code.co_filename.startswith(_OPTIMIZERS):
            phase = "optimizer"
        if code.co_name == "__call__" and code.co_argcount and not layer:
            if outside or code.co_filename.startswith(_LAYERS):
                layer = type(variables(frame).get(code.co_varnames[0])).__name__
        frame = frame.f_back
    return Label(file, line, layer, phase)


class labelled:
    """Nodes made in the block get `label`, that of the node they stand for, if labels are on."""

    def __init__(self, label: Label | None) -> None:
        self.label = label

    def __enter__(self) -> None:
        self.outer = Node.labeller
        if self.outer:
            Node.labeller = lambda: self.label

    def __exit__(self, *exception: object) -> None:
        if self.outer:
            Node.labeller = self.outer


_users: dict[str, Callable[[], Label | None]] = {}


def want_labels(user: str, wanted: bool, labeller: Callable[[], Label | None] = here) -> None:
    """New nodes are labelled for as long as any user wants it. It slows the building of graphs."""
    _users.pop(user, None)
    if wanted:
        _users[user] = labeller
    # Any other labeller says all that `here` does, and more.
    Node.labeller = min(_users.values(), key=lambda each: each is here, default=None)
