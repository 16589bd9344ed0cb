"""A few random programs on each device. `python test/fuzz.py` runs as many as wanted."""

import fuzz
import pytest

from minigrad import Context
from minigrad.ir import interpreter
from minigrad.ir.ops import Op


def check(seeds, rotate=True, large=False):
    for seed in seeds:
        report = fuzz.check(
            seed, [fuzz.MODES[seed % len(fuzz.MODES)]] if rotate else fuzz.MODES, large
        )
        assert report is None, report


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_scheduler_and_interpreter(first):
    with Context(DEV="NUMPY"):
        check(range(first, first + 40), rotate=False)


def test_default_device():
    check(range(200, 218))
    check([219, 222], large=True)


def test_gpu(gpu):
    with Context(DEV=gpu):
        check(range(300, 309))


def test_a_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(interpreter._FUNCTIONS, Op.SUB, interpreter._FUNCTIONS[Op.ADD])
    with Context(DEV="NUMPY"):
        report = next(filter(None, map(fuzz.check, range(20))))
    assert "value: result" in report and report.index("value:") < 700
