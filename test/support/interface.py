"""An interface as plain data, so that a release's can be kept and compared with today's."""

import argparse
import inspect
import math

REQUIRED, OPAQUE = "<required>", "<object>"
_MARKS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def _plain(value):
    if value is inspect.Parameter.empty:
        return REQUIRED
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value if isinstance(value, bool | int | float | str | None) else OPAQUE


def parameters(function):
    """Defaults by name, in order. "*" comes before the keyword-only ones, as in a signature."""
    found = {}
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*args" not in found:
            found.setdefault("*", None)
        if each.kind in _MARKS:
            found[_MARKS[each.kind] + "args"] = None
        else:
            found[each.name] = _plain(each.default)
    return found


def _positional(signature):
    names = list(signature)
    return names[: next((at for at, name in enumerate(names) if name[0] == "*"), None)]


def breaks(old, new):
    """The ways in which a call that fitted the parameters `old` may not mean the same to `new`."""
    if _positional(new)[: len(_positional(old))] != _positional(old):
        yield f"the order was {_positional(old)}"
    if "*args" in old and _positional(new) != _positional(old):
        yield "a new parameter takes from *args"
    for name, default in old.items():
        if name not in new:
            if name != "*" and (name[0] == "*" or "**args" not in new):
                yield f"{name} is gone"
        elif default != REQUIRED and new[name] != default:
            yield f"{name} was {default!r} by default, and is {new[name]!r}"
    yield from (f"{name} is new and required" for name in new.keys() - old if new[name] == REQUIRED)


def options(parser):
    """Each command's flags and arguments: the default, the number of values and the choices."""
    (commands,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    return {
        f"{command} {flag}": [
            REQUIRED if action.required else _plain(action.default),
            action.nargs,
            list(action.choices or ()),
        ]
        for command, inner in commands.choices.items()
        for action in inner._actions
        for flag in action.option_strings or [str(inner._get_positional_actions().index(action))]
    }
