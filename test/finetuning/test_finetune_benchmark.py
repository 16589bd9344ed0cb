"""The fine-tuning benchmark runs, with its check of the kernels' values."""

import os
import subprocess
import sys

import pytest
from support.bert import ROOT


@pytest.mark.slow
def test_the_benchmark_runs():
    sizes = {"MODEL": "135M", "LAYERS": "1", "SEQ_LEN": "64", "CNT": "1"}
    command = [sys.executable, ROOT / "benchmarks/finetune.py", "full", "checkpointed"]
    settings = {**os.environ, "PYTHONPATH": str(ROOT), **sizes}
    printed = subprocess.check_output(command, env=settings, text=True)
    assert [line.split(":")[0] for line in printed.splitlines()] == ["full", "checkpointed"]
