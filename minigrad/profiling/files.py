"""A summary as a trace for Perfetto, and as one HTML page."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from minigrad.profiling.summary import Row, ancestry
from minigrad.profiling.tables import comparison

_TRACKS = ("whole step", "phases", "layers", "kernels")


def _runs(names: list[str | None]) -> Iterator[tuple[str, int, int]]:
    """Each run of one name, with the place of its first item and the one after its last."""
    start = 0
    for name, run in itertools.groupby(names):
        end = start + len(list(run))
        if name is not None:
            yield name, start, end
        start = end


def _events(section: Row, process: int) -> Iterator[Row]:
    timeline = section["timeline"]
    kernels = [section["kernels"][launch["kernel"]] for launch in timeline]
    # Eighths of a microsecond are exact as floats and as nanoseconds, so nested spans end together.
    lengths = (max(round(launch["seconds"] * 8e6), 1) / 8 for launch in timeline)
    edges = list(itertools.accumulate(lengths, initial=0.0))

    def span(track: str, name: str, start: float, end: float, **details: object) -> Row:
        where = {"pid": process, "tid": process + 1 + _TRACKS.index(track), "cat": track}
        return {"ph": "X", "name": name, "ts": start, "dur": end - start, "args": details} | where

    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": section["name"]}}
    for thread, track in enumerate(_TRACKS, process + 1):
        where = {"pid": process, "tid": thread}
        yield {"ph": "M", "name": "thread_name", "args": {"name": track}} | where
    if whole := section["whole_seconds"]:
        yield span("whole step", "unprofiled", 0, whole * 1e6, note=comparison(section))
    for name, start, end in _runs([kernel["phase"] for kernel in kernels]):
        yield span("phases", name, edges[start], edges[end])
    for level in itertools.zip_longest(*(ancestry(launch["layer"]) for launch in timeline)):
        for name, start, end in _runs(list(level)):
            yield span("layers", name, edges[start], edges[end])
    for launch, kernel, since, until in zip(timeline, kernels, edges, edges[1:], strict=False):
        stores = [f"{each['what']}: {each['why']}" for each in kernel["stored"]]
        details = {key: kernel[key] for key in ("device", "phase", "line")}
        details |= {key: kernel[key] / kernel["calls"] for key in ("operations", "bytes")}
        details |= {"layer": launch["layer"], "stores": stores}
        yield span("kernels", kernel["name"], since, until, **details)
        memory = {"bytes": launch["peak_bytes"]}
        yield {"ph": "C", "name": "memory", "pid": process, "ts": since, "args": memory}


def trace(summary: Row) -> str:
    """The Trace Event Format, with a process for each section."""
    numbered = enumerate(summary["sections"], 1)
    events = [event for number, section in numbered for event in _events(section, 10 * number)]
    return json.dumps({"traceEvents": events, "otherData": {"version": summary["version"]}})


def report(summary: Row) -> str:
    sections = [each | {"comparison": comparison(each)} for each in summary["sections"]]
    # With no "<" in it, no text can end the element that holds it. The page shows it only as text.
    data = json.dumps(summary | {"sections": sections}).replace("<", "\\u003c")
    page = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return page.replace("{{summary}}", data)
