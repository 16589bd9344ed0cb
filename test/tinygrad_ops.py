"""Runs tinygrad's own operator tests against minigrad, and prints the pass rate.

    python test/tinygrad_ops.py [--release 0.10.3] [--jobs N] [--source DIR] [-k TEXT]

The tests come from tinygrad's repository, downloaded once unless `--source` names a copy. They need
PyTorch, and run on the default device (`DEV=CPU`, `DEV=CUDA`).
"""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import io
import multiprocessing
import os
import sys
import time
import types
import unittest
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

RELEASES = ("0.14.0", "0.10.3")
ARCHIVE = "https://github.com/tinygrad/tinygrad/archive/refs/tags/v{}.tar.gz"
PLACES = ("backend/test_ops.py", "test_ops.py")
REQUIRED_RATE = 0.97
ALIASED = ("", ".tensor", ".dtype", ".device", ".helpers", ".nn", ".engine", ".engine.jit")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def download(release):
    from minigrad import fetch

    try:
        return fetch(ARCHIVE.format(release), extract=True) / f"tinygrad-{release}"
    except OSError as error:
        sys.exit(f"{error}; pass an unpacked copy with --source")


def install_alias():
    """Makes `import tinygrad` give minigrad's names, plus the private ones that the tests use."""
    for suffix in ALIASED:
        alias = sys.modules["tinygrad" + suffix] = types.ModuleType("tinygrad" + suffix)
        names = vars(importlib.import_module("minigrad" + suffix))
        vars(alias).update({key: value for key, value in names.items() if key[:2] != "__"})
    sys.modules["tinygrad.tensor"]._to_np_dtype = lambda dtype: dtype.numpy.type
    # The rest describes tinygrad's compiler, and only decides what the tests skip.
    helpers, ours = sys.modules["tinygrad.helpers"], sys.modules["minigrad"]
    for name, value in {"IMAGE": 0, "TRANSCENDENTAL": 1, "DEVECTORIZE": 1}.items():
        setattr(helpers, name, helpers.ContextVar(name, value))
    helpers.CI, helpers.OSX = False, sys.platform == "darwin"
    helpers.DEV = types.SimpleNamespace(interface="", renderer="", device="")
    sys.modules["tinygrad.renderer.nir"] = types.SimpleNamespace(NIRRenderer=())
    renderer = types.SimpleNamespace(supported_dtypes=lambda: ours.dtypes.all)
    ours.Device[ours.Device.DEFAULT].renderer = renderer


@functools.cache
def load(path):
    """The file's tests by name."""
    install_alias()
    spec = importlib.util.spec_from_file_location("tinygrad_tests", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    groups = unittest.defaultTestLoader.loadTestsFromModule(module)
    return {test.id().partition(".")[2]: test for group in groups for test in group}


def run_test(path, name):
    """The outcome, and the traceback of a failure."""
    result = unittest.TestResult()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unittest.TestSuite([load(path)[name]]).run(result)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    # What tinygrad expects to fail says nothing about compatibility, unless it passes here.
    return "skipped" if result.skipped or result.expectedFailures else "passed", ""


def run_all(path, names, jobs):
    """Yields each name with its result. A test that kills its process fails, and no other."""
    context = multiprocessing.get_context("spawn")
    lost = []
    with ProcessPoolExecutor(jobs, context) as pool:
        for name, future in [(name, pool.submit(run_test, path, name)) for name in names]:
            try:
                yield name, *future.result()
            except BrokenProcessPool:
                lost.append(name)
    if len(names) == 1 and lost:
        yield names[0], "failed", "the process died"
    elif lost:
        # The culprit was among the first to be lost, which were the ones running.
        for name in lost[:jobs]:
            yield from run_all(path, [name], 1)
        yield from run_all(path, lost[jobs:], jobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--release", choices=RELEASES, default=RELEASES[0])
    parser.add_argument("--source", type=Path, help="a copy of tinygrad's repository")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    parser.add_argument("-k", default=[], action="append", help="only names that contain this")
    parser.add_argument("--verbose", action="store_true", help="print every test, and tracebacks")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // options.jobs)))
    started, counts = time.monotonic(), {"passed": 0, "failed": 0, "skipped": 0}
    folder = (options.source or download(options.release)) / "test"
    if not (path := next(filter(Path.is_file, (folder / each for each in PLACES)), None)):
        parser.error(f"{folder} has no test_ops.py")
    names = [name for name in load(path) if any(k in name for k in options.k or [""])]
    for name, outcome, details in run_all(path, names, options.jobs):
        counts[outcome] += 1
        if outcome == "failed" or options.verbose:
            summary = details.strip().rpartition("\n  File")[2].splitlines()[2:8]
            print(outcome, name, details if options.verbose else " ".join(summary), flush=True)
    ran = counts["passed"] + counts["failed"]
    rate = counts["passed"] / max(ran, 1)
    print(
        f"{sys.modules['minigrad'].Device.DEFAULT}: {counts['passed']} of {ran} passed "
        f"({rate:.1%}), {counts['skipped']} skipped by tinygrad, {time.monotonic() - started:.0f} s"
    )
    return int(rate < REQUIRED_RATE)


if __name__ == "__main__":
    sys.exit(main())
