"""The tests of every Tensor operation, again with run-time lengths."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_operations_tests_pass_with_run_time_lengths():
    folder = Path(__file__).parents[1] / "tensor"
    files = [folder / f"test_tensor_{topic}.py" for topic in ("math", "indexing", "layers")]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env={**os.environ, "RUN_TIME_LENGTHS": "1", "DEV": "NUMPY"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-4000:]
