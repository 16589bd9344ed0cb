"""Keeps the steps of large graphs on disk, since scheduling them again would take seconds."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from minigrad.codegen.program import Program, TensorMap
from minigrad.dtype import to_dtype
from minigrad.engine.execute import Step
from minigrad.runtime.cache import DiskCache

Temporaries = dict[int, tuple[str, int]]
_cache = DiskCache("plans")


@functools.cache
def _compiler_version() -> str:
    """Any edit to the compiler makes earlier plans misses."""
    digest, package = hashlib.sha256(), Path(__file__).parent.parent
    for pattern in (
        "*.py",
        "ir/*.py",
        "schedule/*.py",
        "codegen/**/*.py",
        "codegen/**/*.h",
        "engine/*.py",
    ):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def store(key: str, steps: list[Step], temporaries: Temporaries) -> None:
    """Steps come back without their kernels' graphs, so only generated programs can be kept."""
    programs = {step.program: None for step in steps if step.program}
    if any(step.program is None for step in steps):
        return
    places = {program: place for place, program in enumerate(programs)}
    record = {
        "programs": [vars(p) | {"parameters": [d.name for d in p.parameters]} for p in programs],
        "steps": [
            vars(s) | {"program": places[s.program], "kernels": ()} for s in steps if s.program
        ],
        "temporaries": list(temporaries.items()),
    }
    _cache.put(_compiler_version() + key, json.dumps(record).encode())


def _program(fields: dict[str, Any]) -> Program:
    fields |= {name: tuple(each) for name, each in fields.items() if isinstance(each, list)}
    fields["parameters"] = tuple(map(to_dtype, fields["parameters"]))
    fields["maps"] = tuple(TensorMap(at, *map(tuple, rest)) for at, *rest in fields["maps"])
    return Program(**fields)


def fetch(key: str) -> tuple[list[Step], Temporaries] | None:
    data = _cache.get(_compiler_version() + key)
    if data is None:
        return None
    record = json.loads(data)
    programs = list(map(_program, record["programs"]))
    steps = [
        Step(
            **each
            | {"program": programs[each["program"]], "kernels": (), "slots": tuple(each["slots"])}
        )
        for each in record["steps"]
    ]
    return steps, {slot: (device, size) for slot, (device, size) in record["temporaries"]}
