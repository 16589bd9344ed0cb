"""A summary as text for a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from minigrad.profiling.summary import PHASES, Row, ancestry
from minigrad.runtime.allocator import format_bytes

_MOST_STEPS = 3
_RATES = ("ms", "share", "TFLOP/s", "GB/s", "roofline", "peak memory")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("es" if noun.endswith("h") else "s") * (number != 1)


def comparison(section: Row) -> str:
    """How the kernels' times compare with the step as it runs when it is not profiled."""
    total = f"{_count(section['launches'], 'launch')}, timed one by one on the device, add up to "
    total += f"{section['seconds'] * 1e3:.3f} ms"
    if not section["replays"]:
        return f"{total}. Only replays of a TinyJit can be compared with an unprofiled run."
    total += f" (medians of {_count(section['timed_apart'], 'replay')})"
    if not (whole := section["whole_seconds"]):
        return f"{total}. No replay ran whole, so there is no unprofiled step to compare with."
    return (
        f"{total}: {section['seconds'] / whole:.2f} times the unprofiled step's {whole * 1e3:.3f} "
        f"ms (median of {_count(section['timed_whole'], 'other replay')}, timed whole)."
    )


def _aligned(rows: Sequence[Sequence[str]], numbers: range) -> list[str]:
    # A name can hold anything, and must not be able to drive the terminal.
    rows = [[c if c.isprintable() else ascii(c)[1:-1] for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if place in numbers else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _rates(row: Row, section: Row) -> list[str]:
    seconds = row["seconds"] or float("inf")
    return [
        f"{row['seconds'] * 1e3:.3f}",
        f"{row['seconds'] / (section['seconds'] or 1):.1%}",
        f"{row['operations'] / seconds / 1e12:.3f}",
        f"{row['bytes'] / seconds / 1e9:.1f}",
        f"{row['roofline_seconds'] / seconds:.0%}",
        format_bytes(row["peak_bytes"]),
    ]


def _folded(layers: list[Row]) -> list[Row]:
    """The members of a list become one row, `layer.*`, if they do about as much work each."""
    work = defaultdict(list)
    for row in layers:
        holder, _, last = row["name"].rpartition(".")
        if last.isdigit():
            work[holder].append(row["operations"])
    alike = {name for name, each in work.items() if len(each) > 1 and max(each) <= 2 * min(each)}
    groups = defaultdict(list)
    for row in layers:
        parts = zip(["", *ancestry(row["name"])], row["name"].split("."), strict=False)
        pattern = ".".join("*" if up in alike and part.isdigit() else part for up, part in parts)
        groups[pattern].append(row)
    first = {pattern: place for place, pattern in enumerate(groups)}
    folded = []
    for pattern in sorted(groups, key=lambda name: [first[each] for each in ancestry(name)]):
        rows = groups[pattern]
        total = {key: sum(row[key] for row in rows) for key in rows[0] if key != "name"}
        name = f"{pattern} x{len(rows)}" if len(rows) > 1 else rows[0]["name"]
        folded.append(total | {"name": name, "peak_bytes": max(row["peak_bytes"] for row in rows)})
    return folded


def _by_layer(section: Row, most: int | None) -> list[str]:
    layers = _folded(section["layers"]) if most else section["layers"]
    shown = {row["name"] for row in sorted(layers, key=lambda row: -row["seconds"])[:most]}
    rows = [["layer", *PHASES, *_RATES]]
    total: Row = section | {"name": "total"}
    for row in (*(row for row in layers if row["name"] in shown), total):
        phases = [f"{row[phase] * 1e3:.3f}" if row[phase] else "-" for phase in PHASES]
        rows.append([row["name"], *phases, *_rates(row, section)])
    hidden = len(layers) - len(shown)
    return _aligned(rows, range(1, 10)) + [f"and {_count(hidden, 'smaller layer')}"] * bool(hidden)


def _by_kernel(section: Row, most: int | None) -> list[str]:
    rows = [["kernel", "calls", *_RATES, "phase", "layer"]]
    notes: list[list[str]] = [[]]
    for row in section["kernels"][:most]:
        layer = row["layers"][0] + f" +{len(row['layers']) - 1}" * (len(row["layers"]) > 1)
        rows.append([row["name"], str(row["calls"]), *_rates(row, section), row["phase"], layer])
        notes.append([f"    stores {each['what']}: {each['why']}" for each in row["stored"]])
    lines = []
    for line, stores in zip(_aligned(rows, range(1, 8)), notes, strict=True):
        lines += [line, *stores]
    hidden = len(section["kernels"]) - len(rows) + 1
    return lines + [f"and {_count(hidden, 'smaller kernel')}"] * bool(hidden)


def _host(summary: Row, most: int | None) -> list[str]:
    times = [[name, f"{seconds * 1e3:.3f}"] for name, seconds in summary["host"].items()]
    lines = ["", "== the host ==", *_aligned([["activity", "ms"], *times], range(1, 2))]
    causes = defaultdict(list)
    for capture in summary["captures"]:
        causes[capture["name"], capture["why"]].append(capture["seconds"])
    costliest = sorted(causes.items(), key=lambda cause: -sum(cause[1]))[:most]
    rows = [[name, str(len(x)), f"{sum(x) * 1e3:.3f}", why] for (name, why), x in costliest]
    if rows:
        lines += ["", *_aligned([["captured", "times", "ms", "because"], *rows], range(1, 3))]
    return lines


def tables(summary: Row, most: int | None) -> str:
    if not summary["sections"]:
        return "Profile: no kernel ran."
    lines = [f"Profile: peak memory {format_bytes(summary['peak_bytes'])}"]
    for device, roof in summary["roofline"].items():
        dots = [f"{rate / 1e12:.3f} TFLOP/s in {name}" for name, rate in roof["dots"].items()]
        rates = ", ".join([f"{roof['bandwidth'] / 1e9:.1f} GB/s", *dots])
        lines.append(f"Measured roofline of {device}: {rates}")
    steps = sum(bool(section["replays"]) for section in summary["sections"])
    for place, section in enumerate(summary["sections"]):
        if most and _MOST_STEPS <= place < steps:
            continue
        title, rows = section["name"], most
        if section["replays"]:
            title = f"one call of {title}, replayed {_count(section['replays'], 'time')}"
        elif steps and most:  # mostly the first calls of the steps above
            rows = max(most // 8, 1)
        lines += ["", *_aligned([[f"== {title} =="]], range(0)), comparison(section)]
        lines += ["", *_by_layer(section, rows), "", *_by_kernel(section, rows and (rows + 1) // 2)]
    if most and steps > _MOST_STEPS:
        lines += ["", f"and {_count(steps - _MOST_STEPS, 'smaller step')}"]
    return "\n".join(lines + _host(summary, most))
