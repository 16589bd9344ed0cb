"""Devices for tests. EMULATE_GPU=1 makes the emulated GPU the default for the whole run."""

import atexit
import gc
import signal
import sys

import pytest
from support import emulator

from minigrad import Tensor
from minigrad.device import Device
from minigrad.helpers import getenv


def has_real_gpu():
    return not getenv("EMULATE_GPU") and Device.best == "CUDA"


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit.register(gc.unfreeze)  # or Triton takes what `_small_heap` froze for leaks
    if getenv("EMULATE_GPU"):
        emulator.install(default=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_real_gpu():
        pytest.skip("needs a real GPU")
    Tensor.manual_seed(0)  # so that a failure can be repeated, whatever ran before
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Keeps the collector off what earlier modules left. To walk PyTorch takes it a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def gpu():
    """The name of a GPU: the real one where there is one, otherwise the emulator."""
    if not has_real_gpu():
        emulator.install()
    return "CUDA"
