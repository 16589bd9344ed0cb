"""The full-size sweep works, and notices what it should. `make test-gpu` runs all of it."""

import subprocess
import sys

import numpy as np
import pytest
from support.bert import ROOT
from support.emulator import Emulator
from sweep.families import SHARES, family_of
from sweep.guards import Guards
from sweep.trial import Trial, normal

from minigrad import Context


def test_a_small_case_of_each_kind():
    numbers = [next(n for n in range(100) if family_of(n) is family) for family in SHARES]
    command = [sys.executable, "-m", "sweep", "--small", "--jobs", "1", *map(str, numbers)]
    finished = subprocess.run(
        ["env", f"PYTHONPATH={ROOT}:{ROOT / 'test'}", *command], capture_output=True, text=True
    )
    assert f"{len(SHARES)} right, 0 wrong" in finished.stdout, finished.stdout + finished.stderr


@pytest.mark.parametrize("offset, where", [(-1, "before"), (100, "after")])
def test_a_write_beside_a_buffer_is_noticed_after_its_release(offset, where):
    guards = Guards(backend := Emulator())
    address = backend.allocate(100)
    backend.write(address, np.zeros(100, np.uint8))
    guards.check()
    backend.write(address + offset, np.zeros(1, np.uint8))
    backend.release(address, 100)
    with pytest.raises(AssertionError, match=f"a write {where} a buffer of 100 bytes"):
        guards.check()


def test_one_wrong_element_is_noticed():
    def spoiled(x):
        x = x.clone()
        x[17, 3] = 0
        return x

    with Context(DEV="CPU"), pytest.raises(AssertionError, match=r"most at \[17, 3\]"):
        Trial(0, 0).compare(lambda x: x.abs() + 1, lambda x: spoiled(x.abs() + 1), normal(300, 300))
