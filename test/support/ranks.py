"""Runs a function of a test module on several MPI ranks."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def launcher(ranks):
    """The words that go before a command."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which("mpiexec", path=path)
    if not found or not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py and mpiexec")
    return [found, "-n", str(ranks)]


def mpiexec(ranks, *arguments, check=True, **environment):
    """`arguments` go to Python. The output is text."""
    # Open MPI refuses more ranks than cores unless it is told.
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    result = subprocess.run(
        [*launcher(ranks), sys.executable, *map(str, arguments)],
        env={**os.environ, **settings, "MPIEXEC_TIMEOUT": "280", **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stderr + result.stdout
    return result


def on_ranks(ranks, function, *arguments, **options):
    """Calls `function(*arguments)`, with the arguments as text, on each rank."""
    module, name = function.__module__, function.__name__
    script = f"import sys, {module} as tests; tests.{name}(*sys.argv[1:])"
    return mpiexec(ranks, "-c", script, *arguments, **options)
