"""Names layers by their attribute paths, found from the `self` objects on the Python stack."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any

from minigrad.engine.cell import Handle
from minigrad.ir.label import Label, variables
from minigrad.nn.optim import Optimizer
from minigrad.nn.training import Trainer
from minigrad.walk import is_users, members, walk

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ROLES = {
    ("nn", "optim"): "optimizer",
    ("nn", "training.py"): "optimizer",
    ("nn", "gradients.py"): "optimizer",
    ("tensor", "autograd.py"): "backward",
    ("engine", "plan.py"): "compiler",
    ("engine", "execute.py"): "compiler",
}
_CONTAINERS = (list, tuple, dict)
_OPAQUE = (str, bytes, int, float, type(None), FunctionType, MethodType, BuiltinFunctionType)
_MOST_OBJECTS = 100_000  # a model may hold its whole data set

_Key = tuple[int, type]
_paths: dict[_Key, str] = {}  # "" for an object that is no layer
_roots: dict[_Key, str] = {}
_parameters: dict[_Key, tuple[weakref.ref[Handle], str]] = {}
_roles: dict[str, str] = {}


def _key(item: Any) -> _Key:
    return id(item), type(item)


def _remember(table: dict[_Key, Any], item: Any, value: Any) -> None:
    """Never keeps `item` alive."""
    if _key(item) not in table:
        with contextlib.suppress(TypeError):
            weakref.finalize(item, table.pop, _key(item), None).atexit = False
    table[_key(item)] = value


def _walk(root: Any, name: str, most: int = _MOST_OBJECTS) -> Iterator[tuple[Any, str, str]]:
    """What `root` holds, nearest first: each item, its path, and that of the layer that has it."""
    ends = (Handle, Optimizer, Trainer, *_OPAQUE)
    for each in walk(root, lambda value: issubclass(type(value), ends), most=most):
        if not each.repeated and type(each.value) not in _OPAQUE:
            layers = (holder for holder in each.holders() if type(holder.value) not in _CONTAINERS)
            paths = (each.path, next((layer.path for layer in layers), ""))
            path, holder = (f"{name}.{path}" if path else name for path in paths)
            yield each.value, path, holder


def _register(layer: Any, name: str) -> None:
    for item, path, holder in _walk(layer, name):
        if issubclass(type(item), Handle):
            if _key(item) not in _parameters:
                _remember(_parameters, item, (weakref.ref(item), holder))
        elif type(item) not in _CONTAINERS and not _paths.get(_key(item)):
            _remember(_paths, item, path)


def _variable_for(layer: Any, frame: FrameType | None) -> tuple[Any, str]:
    """The variable of the calling code that leads to `layer`, and its name."""
    scopes = []
    while frame:
        if _role(frame) == "user":
            scopes += [variables(frame), frame.f_globals]
        frame = frame.f_back
    named = [(value, name) for scope in scopes for name, value in scope.items()]
    named = [(value, name) for value, name in named if name != "self" and name[:2] != "__"]
    # A list comes first, since the variable of a loop over it would give all its layers one name.
    lists = [each for each in named if type(each[0]) in _CONTAINERS and len(each[0]) <= 4096]
    for value, name in lists:
        if name != "args" and any(member is layer for _, member in members(value)):
            return value, name
    # Of several names, the outermost is the likeliest to tell two models apart.
    if direct := [each for each in named if each[0] is layer]:
        return direct[-1]
    for value, name in named:
        if not issubclass(type(value), (*_OPAQUE, type)):
            if any(item is layer for item, _, _ in _walk(value, name, 1024)):
                return value, name
    return layer, type(layer).__name__


def _path_of(layer: Any, frame: FrameType, parent: Any) -> str:
    if _key(layer) not in _paths and parent is not None:
        _register(parent, _paths[_key(parent)])  # it may have gained a layer since it was walked
    if _key(layer) not in _paths:
        _remember(_paths, layer, "")
        called = parent is None or frame.f_code.co_name in ("__call__", "forward")
        if called and any(issubclass(type(item), Handle) for item, _, _ in _walk(layer, "")):
            root, name = _variable_for(layer, frame.f_back)
            names = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
            name = next(each for each in names if each not in _roots.values())
            _remember(_roots, layer, name)
            _register(root, name)
    return _paths[_key(layer)]


def _role(frame: FrameType) -> str:
    """What the code of a frame is: a phase, "compiler", "layer", "user", or "" for the rest."""
    file = frame.f_code.co_filename
    if file not in _roles:
        if file.startswith(_PACKAGE):
            parts: Any = tuple(file[len(_PACKAGE) :].split(os.sep)[:2])
            layers = parts[0] in ("nn", "quant", "distributed")
            _roles[file] = _ROLES.get(parts, "layer" if layers else "")
        else:
            _roles[file] = "user" if is_users(frame.f_globals) else ""
    return _roles[file]


_label = functools.lru_cache(1 << 16)(Label)  # equal labels share their memory


def label_here() -> Label | None:
    """The label of a node that is being made now."""
    file, line, function, phase = "", 0, "", ""
    methods = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        role, code = _role(frame), frame.f_code
        if role == "compiler":  # it gives its nodes the labels of those that they replace
            return None
        if role == "optimizer" or role == "backward" and code.co_name in ("backward", "gradient"):
            phase = phase or role
        elif role in ("user", "layer"):
            if role == "user" and not file:
                file, line = code.co_filename, frame.f_lineno
            if role == "user" and not function and code.co_name[0] not in "<_":
                function = f"{code.co_name}()"
            if code.co_argcount and code.co_varnames[0] == "self" and code.co_name != "__init__":
                methods.append(frame)
        frame = frame.f_back
    path, layer = "", None
    for frame in reversed(methods):
        item = variables(frame).get("self")
        if issubclass(type(item), Optimizer):
            phase = phase or "optimizer"
        elif not issubclass(type(item), Handle) and (found := _path_of(item, frame, layer)):
            path, layer = found, item
    kind = "" if layer is None else type(layer).__name__
    return _label(file, line, kind, phase or "forward", path or function)


def parameter_layers() -> dict[int, str]:
    """The layer of each tensor that a model holds, by its address."""
    found = {}
    for reference, path in list(_parameters.values()):
        tensor = reference()
        home = None if tensor is None else tensor._cell.home
        if home is not None and home.buffer is not None and home.buffer.is_allocated:
            found[home.buffer.address] = path
    return found
