"""PROFILE=1, the trace, and the report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support.profiled import Model, batch, trainer

from minigrad import Profile, nn

MARKUP = '</script><img src=x onerror="document.title=1"><!--{{summary}}&amp;\x1b[31m'
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)

PROGRAM = """
from support.profiled import batch, trainer
from minigrad import Context
step = trainer()
with Context({setting}):
    print([step(batch(seed)).item() for seed in range(5)])
{ending}
"""


def run_program(folder, setting="", ending="", **environment):
    here = Path(__file__).parents[1]
    paths = os.pathsep.join(map(str, (here, here.parent)))
    return subprocess.run(
        [sys.executable, "-c", PROGRAM.format(setting=setting, ending=ending)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_the_setting_reports_at_exit_and_changes_no_result(tmp_path):
    plain = run_program(tmp_path)
    assert (plain.returncode, plain.stderr, list(tmp_path.iterdir())) == (0, "", [])
    profiled = run_program(tmp_path, ending="raise SystemExit(3)", PROFILE="1")
    assert (profiled.returncode, profiled.stdout) == (3, plain.stdout)
    for text in ("encoder.layer.1.output", "TFLOP/s", "roofline", "times the unprofiled step"):
        assert text in profiled.stderr
    written = {path.name for path in (tmp_path / "minigrad-profile").iterdir()}
    assert written == {"report.html", "trace.json"}


def test_the_setting_in_a_context_and_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").write_text("kept")
    finished = run_program(tmp_path, "PROFILE=1", "step(batch(0))", PROFILE_DIR="file/inside")
    assert finished.returncode == 0 and "replayed 3 times" in finished.stderr
    assert "cannot write into" in finished.stderr and "Traceback" not in finished.stderr
    assert (tmp_path / "file").read_text() == "kept"


@pytest.fixture(scope="module")
def profile():
    step, model = trainer(), Model()
    setattr(model, MARKUP, nn.Linear(32, 32))
    with Profile() as profile:
        for seed in range(5):
            step(batch(seed))
        getattr(model, MARKUP)(model(batch(0))).realize()
    return profile


def test_a_name_cannot_drive_the_terminal(profile):
    text = profile.table(None)
    assert "<img" in text and "\x1b" not in text


def test_the_trace_is_in_the_trace_event_format(profile, tmp_path):
    events = json.loads(profile.save(tmp_path / "new" / "folder")[0].read_text())["traceEvents"]
    named = {(each["pid"], each["tid"]) for each in events if each["name"] == "thread_name"}
    assert {each["ph"] for each in events} == {"M", "X", "C"}
    tracks = defaultdict(list)
    for each in (each for each in events if each["ph"] == "X"):
        assert each["dur"] > 0 and (each["pid"], each["tid"]) in named
        tracks[each["pid"], each["cat"]].append(each)
    for spans in tracks.values():  # those of one thread must nest
        ends = []
        for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
            ends = [end for end in ends if end > span["ts"]] + [span["ts"] + span["dur"]]
            assert ends == sorted(ends, reverse=True)
    kernels = [spans for (_, track), spans in tracks.items() if track == "kernels"]
    for spans, section in zip(kernels, profile.summary()["sections"], strict=True):
        assert len(spans) == section["launches"]
        total = sum(span["dur"] for span in spans)
        assert total == pytest.approx(section["seconds"] * 1e6, abs=len(spans) / 8)
    assert any(each["name"].endswith(".encoder.layer.1.output") for each in events)


def in_browser(report, script):
    """What `script` returns when it runs at the end of the page, which must raise no error."""
    if not BROWSER:
        pytest.skip("needs Chromium or Chrome")
    watch = "<script>const errors = []; onerror = text => errors.push(text)</script>"
    ask = f"<script>const answer = (() => {{ {script} }})()</script>"
    tell = "<script>document.body.dataset.found = JSON.stringify([errors, answer])</script>"
    page = report.read_text().replace("<title>", watch + "<title>", 1)
    report.write_text(page.replace("</body>", ask + tell + "</body>"))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--window-size=1400,1000", f"--user-data-dir={report.parent / 'browser'}"]
    command = [BROWSER, *flags, "--dump-dom", report.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    errors, answer = json.loads(html.unescape(re.search(r'data-found="([^"]*)"', shown)[1]))
    assert errors == []
    return answer


def test_the_report_in_a_browser(profile, tmp_path):
    report = profile.save(tmp_path)[1]
    assert not re.search(r"https?:|@import|url\(|<link", report.read_text())
    found = in_browser(
        report,
        """
        const all = selector => [...document.querySelectorAll(selector)];
        const found = {dots: all("#roofline circle").length, sources: [], names: []};
        const canvas = $("timeline"), area = canvas.getBoundingClientRect();
        const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        found.painted = pixels.data.filter((value, at) => at % 4 == 3 && value).length;
        const widest = boxes.filter(box => box.kernel).sort((p, q) => q.b - q.a - p.b + p.a)[0];
        const at = {clientX: area.x + (widest.a + widest.b) / 2, clientY: area.y + widest.y + 9};
        canvas.dispatchEvent(new MouseEvent("mousemove", at));
        canvas.dispatchEvent(new MouseEvent("click", at));
        const heading = all("#detail h2")[0].textContent;
        found.clicked = [widest.kernel.name, heading, $("tip").textContent];
        const before = canvas.toDataURL();
        canvas.dispatchEvent(new WheelEvent("wheel", {...at, deltaY: -300}));
        found.zoomed = canvas.toDataURL() != before;
        for (let row = 1; row < $("kernels").rows.length; row++) {
          $("kernels").rows[row].click();
          found.sources.push(all("#detail pre")[0].textContent);
        }
        $("sections").selectedIndex = 1;
        $("sections").dispatchEvent(new Event("change"));
        for (let shut; shut = all("#layers tr").find(row => row.textContent[0] == "\\u25b8");) {
          shut.click();
        }
        found.names = all("#layers td[title]").map(cell => cell.title);
        found.text = $("layers").textContent;
        return {...found, images: all("img").length, title: document.title};
        """,
    )
    summary = profile.summary()
    replayed, outside = summary["sections"]
    assert found["dots"] == sum(bool(row["operations"]) for row in replayed["kernels"]) > 0
    assert found["painted"] > 50_000 and found["zoomed"]
    name, heading, tip = found["clicked"]
    assert heading == name and tip.startswith(name)
    for shown, row in zip(found["sources"], replayed["kernels"], strict=True):
        generated = row["source"] is not None
        assert shown == summary["sources"][row["source"]] if generated else "not generated" in shown
    assert found["names"] == [row["name"] for row in outside["layers"]]
    assert "</script><img src=x" in found["text"]
    assert (found["images"], found["title"]) == (0, "minigrad profile")


def test_an_empty_report_in_a_browser(tmp_path):
    assert "No kernel ran" in in_browser(
        Profile().save(tmp_path)[1], "return document.body.innerText"
    )
