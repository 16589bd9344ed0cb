"""The manual's Python examples run, and its links lead somewhere.

A page's examples are one program. A block that starts with a `# Needs ...` comment is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.data import model_folder

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*).*\n((?:.*\n)*?)```$", re.MULTILINE)
HUB_NAME = re.compile(r'(?:from_pretrained\(|name = )"([\w.-]+/[\w.-]+)"')


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def program(page):
    """The page's examples, each on the lines that it has there, so that tracebacks point to it."""
    text, source = read(page), ""
    for block in FENCED.finditer(text):
        if block[1] in ("python", "py") and not block[2].startswith("# Needs "):
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


def anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if HUB_NAME.search(source) else [])
        for page in PAGES
        if (source := program(page))
    ],
)
def test_the_examples_run(page, tmp_path):
    source = program(page)
    for name in HUB_NAME.findall(source):
        model_folder(name)
    if "distributed.init" in source:
        pytest.importorskip("mpi4py")
    (tmp_path / "examples.py").write_text(source, encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "examples.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES[1:] if f"]({page})" not in read("README.md")]
