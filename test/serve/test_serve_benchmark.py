"""benchmarks/serve.py, which checks its own replies, at a small size."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_work_beside_the_peer():
    sizes = {"MODEL": "TINY", "REQUESTS": "3", "SCALE": "0.05", "CACHE_TOKENS": "4096", "CNT": "1"}
    path = os.pathsep.join([str(ROOT), *sys.path])
    output = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/serve.py"],
        env={**os.environ, **sizes, "PEER": "torch", "PYTHONPATH": path},
        text=True,
    )
    for words in ("long: ", "mixed: ", "without HTTP", "single: ", "checking, ", "transformers "):
        assert words in output
    assert "after warm-up: 0 steps" in output
