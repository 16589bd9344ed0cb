"""Which part of the user's program made a node, for debugging and profiling."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

from minigrad.ir.node import Node

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAYERS = _PACKAGE + "nn" + os.sep
_OPTIMIZERS = _LAYERS + "optim.py"


class Label(NamedTuple):
    file: str  # the innermost call outside minigrad
    line: int
    layer: str  # the class of the innermost layer being called, or ""
    phase: str  # "forward", "backward" or "optimizer"

    def __str__(self) -> str:
        details = [self.layer] * bool(self.layer) + [self.phase] * (self.phase != "forward")
        return f"{self.file}:{self.line}" + f" ({', '.join(details)})" * bool(details)


def here() -> Label:
    file, line, layer, phase = "", 0, "", "forward"
    frame: FrameType | None = sys._getframe(1)
    while frame and not (file and layer):
        code = frame.f_code
        outside = not code.co_filename.startswith(_PACKAGE)
        if outside and not file:
            file, line = code.co_filename, frame.f_lineno
        if code.co_filename == _OPTIMIZERS:
            phase = "optimizer"
        if code.co_name == "__call__" and code.co_argcount and not layer:
            if outside or code.co_filename.startswith(_LAYERS):
                layer = type(frame.f_locals.get(code.co_varnames[0])).__name__
        frame = frame.f_back
    return Label(file, line, layer, phase)


_users: set[str] = set()


def want_labels(user: str, wanted: bool) -> None:
    """New nodes are labelled for as long as any user wants it. It slows the building of graphs."""
    (_users.add if wanted else _users.discard)(user)
    Node.labeller = here if _users else None
