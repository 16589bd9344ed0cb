"""On Hopper an update in place can be a dot's epilogue. Here it is, at small and ragged sizes."""

import dataclasses

import numpy as np
import pytest
from support.emulator import H100, targeting
from support.llama import assert_close

from minigrad import Context, Tensor, nn
from minigrad.engine import execute
from minigrad.nn.training import Trainer
from minigrad.schedule import fuse

RANDOM = np.random.default_rng(0)
X, FIRST, SECOND, SQUARE = (
    RANDOM.normal(size=shape).astype(np.float32) / 8
    for shape in ((88, 72), (136, 72), (40, 136), (136, 136))
)


@Tensor.train()
def trained():
    """The first weight's gradient needs the second as it was."""
    first, second = Tensor(FIRST), Tensor(SECOND)
    trainer = Trainer(nn.optim.SGD([first, second], 0.05, momentum=0.9), dtype="bfloat16")
    x = Tensor(X).cast("bfloat16").realize()
    for _ in range(2):
        trainer.step(((x @ first.T).tanh() @ second.T).float().square().sum())
    return [
        master.numpy() - old for master, old in zip(trainer.masters, (FIRST, SECOND), strict=True)
    ]


def squared():
    """The dot reads all of what its epilogue overwrites."""
    x = Tensor(SQUARE).cast("bfloat16").realize()
    return [x.assign(x * 0.5 + x @ x).float().numpy()]


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("work", [trained, squared])
def test_an_update_in_a_dots_epilogue(gpu, monkeypatch, work, place):
    def choose(decision, options, preferred):
        return options[place] if decision.startswith("dot") else preferred

    def observe(step, pointers, run):
        kernels.extend(step.kernels)
        run()

    with Context(DEV="NUMPY"):
        expected = work()
    monkeypatch.setattr(fuse, "_SEVERAL_TILES", 0)
    monkeypatch.setattr(fuse, "_DEPTH_A_BYTE", 0)
    kernels = []
    execute.observers.append(observe)
    try:
        with targeting(gpu, dataclasses.replace(H100, chooser=choose)):
            found = work()
    finally:
        execute.observers.remove(observe)
    assert any(each.skeleton == "matmul" and each.aliases for each in kernels) == (work is trained)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 2e-2)
