"""Adds launches up by layer and by kernel, as plain data that every output is made from."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import median_low
from typing import Any

from minigrad.profiling.attribution import Work
from minigrad.profiling.recorder import Launch, Recorder, Section

VERSION = 1
PHASES = ("forward", "backward", "optimizer")
Row = dict[str, Any]


def _shortener(paths: Iterable[str]) -> Callable[[str], str]:
    """Where there is only one model, its own name is left out of its layers'."""
    models = {path.partition(".")[0] for path in paths if "." in path}
    lists = any(re.match(r"[^.]*\.\d+(\.|$)", path) for path in paths)
    if len(models) != 1 or lists:
        return lambda path: path
    return lambda path: f"({path})" if path in models else path.partition(".")[2] or path


def ancestry(layer: str) -> list[str]:
    """The layers that hold this one, outermost first, and then itself."""
    parts = layer.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _row() -> Row:
    return dict.fromkeys(("seconds", "operations", "bytes", "roofline_seconds", "peak_bytes"), 0)


def _add(row: Row, launch: Launch, time: float, operations: float, nbytes: float) -> None:
    row["seconds"] += time * median_low(launch.samples)
    row["roofline_seconds"] += time * launch.calls * launch.work.least_seconds
    row["operations"] += launch.calls * operations
    row["bytes"] += launch.calls * nbytes
    row["peak_bytes"] = max(row["peak_bytes"], launch.memory)


def _layers(launches: list[Launch], short: Callable[[str], str]) -> list[Row]:
    """A tree in the order of first use. Each row includes those under it."""
    rows: dict[str, Row] = defaultdict(lambda: _row() | dict.fromkeys(PHASES, 0))
    for launch in launches:
        for share in launch.work.shares:
            for name in ancestry(short(share.layer)):
                _add(rows[name], launch, share.time, share.operations, share.nbytes)
                rows[name][share.phase] += share.time * median_low(launch.samples)
    first = {name: place for place, name in enumerate(rows)}
    names = sorted(rows, key=lambda name: [first[each] for each in ancestry(name)])
    return [{"name": name} | rows[name] for name in names]


def _folded(layers: Counter[str]) -> list[str]:
    """The busiest first, with those that differ only in a number as one: `layer.*.output`."""
    groups = defaultdict(list)
    for layer in layers:
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer)].append(layer)
    order = sorted(groups, key=lambda pattern: -sum(layers[each] for each in groups[pattern]))
    return [pattern if len(groups[pattern]) > 1 else groups[pattern][0] for pattern in order]


def _kernel_key(work: Work) -> tuple[Any, ...]:
    return work.name, work.device, work.program and work.program.source, work.shares[0].phase


def _kernel(launches: list[Launch], short: Callable[[str], str], sources: dict[str, int]) -> Row:
    row, work = _row(), launches[0].work
    layers: Counter[str] = Counter()
    stored: Counter[Any] = Counter()
    for launch in launches:
        _add(row, launch, 1, launch.work.operations, launch.work.nbytes)
        for share in launch.work.shares:
            layers[short(share.layer)] += share.time  # type: ignore[assignment]
        for each in launch.work.stored:
            stored[each] += launch.calls
    largest = sorted(stored, key=lambda each: -each.nbytes * stored[each])
    return row | {
        "name": work.name,
        "device": work.device,
        "phase": work.shares[0].phase,
        "calls": sum(launch.calls for launch in launches),
        "precision": work.precision,
        "layers": _folded(layers),
        "line": work.line,
        "stored": [
            {"what": each.what, "bytes": each.nbytes, "count": stored[each], "why": each.why}
            for each in largest
        ],
        "source": work.program and sources.setdefault(work.program.source, len(sources)),
    }


def _section(section: Section, short: Callable[[str], str], sources: dict[str, int]) -> Row:
    launches = section.launches + list(section.overflow.values())
    groups, total = defaultdict(list), _row()
    for launch in launches:
        groups[_kernel_key(launch.work)].append(launch)
        _add(total, launch, 1, launch.work.operations, launch.work.nbytes)
    kernels = {key: _kernel(group, short, sources) for key, group in groups.items()}
    order = sorted(kernels, key=lambda key: -kernels[key]["seconds"])
    places, layers = {key: place for place, key in enumerate(order)}, _layers(launches, short)
    return total | {
        **{each: sum(row[each] for row in layers if "." not in row["name"]) for each in PHASES},
        "name": section.name,
        "launches": sum(launch.calls for launch in launches),
        "replays": section.replays,
        "timed_apart": len(launches[0].samples) if section.replays else 0,
        "timed_whole": len(section.whole),
        "whole_seconds": median_low(section.whole) if section.whole else None,
        "layers": layers,
        "kernels": [kernels[key] for key in order],
        "timeline": [
            {
                "kernel": places[_kernel_key(launch.work)],
                "layer": short(launch.work.shares[0].layer),
                "seconds": median_low(launch.samples),
                "peak_bytes": launch.memory,
            }
            for launch in section.launches
        ],
    }


def summarize(recorder: Recorder, peak_bytes: int) -> Row:
    """A profile's figures, under these keys:

    version, program  that of this format, and the script's name
    peak_bytes        the most memory held at any moment
    roofline          by device: `bandwidth` in bytes a second, and `dots`, operations a second by
                      dtype
    host              seconds by activity
    captures          in order, each with `name`, `why` and `seconds`
    sections          busiest first, each with `name`, `launches`, `replays`, `timed_apart`,
                      `timed_whole`, `whole_seconds`, seconds by phase, `layers`, `kernels` and
                      `timeline`
    sources           kernels' sources; a kernel's `source` is an index into these

    Each section, layer and kernel has `seconds`, `operations`, `bytes`, `roofline_seconds` and
    `peak_bytes`. A multiply-add counts as two operations.
    """
    recorded = [each for each in (*recorder.steps, recorder.outside) if each.launches]
    works = [x.work for each in recorded for x in (*each.launches, *each.overflow.values())]
    short = _shortener({share.layer for work in works for share in work.shares})
    sources: dict[str, int] = {}
    sections = [_section(each, short, sources) for each in recorded]
    sections.sort(key=lambda section: -section["replays"] * section["seconds"])
    roofs: dict[str, Row] = {}
    for work in works:
        roof = roofs.setdefault(work.device, {"bandwidth": work.bandwidth, "dots": {}})
        if work.precision:
            roof["dots"][work.precision] = work.dot_rate
    return {
        "version": VERSION,
        "program": os.path.basename(sys.argv[0]) if sys.argv else "",
        "peak_bytes": peak_bytes,
        "roofline": roofs,
        "host": dict(recorder.host.seconds),
        "captures": [
            {"name": name, "why": why, "seconds": seconds}
            for name, why, seconds in recorder.host.captures
        ],
        "sections": sections,
        "sources": list(sources),
    }
