"""The names, signatures, settings and flags that release 0.1.0 documented are all still there.

interface.json was taken from that release. It is never edited to make a test pass.
"""

import json
import pkgutil
from pathlib import Path

import pytest
from support import interface

from extra import cli
from minigrad import Context
from minigrad.helpers import ContextVar

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text(encoding="utf-8"))


def test_names_and_signatures():
    broken = []
    for name, old in RELEASED["names"].items():
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            broken.append(f"{name}: {error}")
        else:
            reasons = interface.breaks(old, interface.parameters(found)) if old is not None else ()
            broken += [f"{name}: {reason}" for reason in reasons]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    "new, fits",
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda a=0, b=1, **more: 0, True),
        (lambda b, a=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_tells_additions_from_breaks(new, fits):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert fits == (not list(interface.breaks(old, interface.parameters(new))))


def test_settings():
    for name, default in RELEASED["settings"].items():
        assert ContextVar.registry[name].default == default, name
    Context(**dict.fromkeys(RELEASED["accepted settings"], 1))


def test_command_line_flags():
    today = interface.options(cli._parser())
    for flag, (default, count, choices) in RELEASED["flags"].items():
        assert flag in today
        assert default in (interface.REQUIRED, today[flag][0]), flag
        assert count == today[flag][1] or (count, today[flag][1]) == (None, "?"), flag
        assert not today[flag][2] or choices and set(choices) <= set(today[flag][2]), flag
