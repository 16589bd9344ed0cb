"""Ranks that each hold a slice of the optimizer's state follow one process with all the batch."""

import numpy as np
import pytest
from support.ranks import on_ranks

from minigrad import Tensor, TinyJit, distributed
from minigrad.nn import optim
from minigrad.nn.state import get_parameters
from minigrad.nn.training import Trainer, warmup_linear

RANDOM = np.random.default_rng(0)
SHAPES = ((5, 31), (31,), (), (31, 7), (3, 3))  # the last is never used
START = [RANDOM.normal(size=shape).astype(np.float32) for shape in SHAPES]
BATCHES = RANDOM.normal(size=(6, 6, 5)).astype(np.float32)
CASES = {
    "adamw": (
        lambda p: optim.AdamW(p, 0.05),
        {"max_grad_norm": 0.1, "schedule": warmup_linear(2, 9)},
    ),
    "half": (lambda p: optim.AdamW(p, 0.05), {"dtype": "float16", "loss_scale": False}),
    "lamb": (lambda p: optim.LAMB(p, 0.05, weight_decay=0.1), {"loss_scale": True}),
    "muon": (
        lambda p: optim.OptimizerGroup(optim.LARS(p[1:3], 0.5), optim.Muon([p[0], *p[3:]], 0.05)),
        {},
    ),
}


class Run:
    def __init__(self, case, group=None):
        make, settings = CASES[case]
        self.params = params = [Tensor(each) for each in START]
        params[1].requires_grad = False
        self.trainer = trainer = Trainer(
            make(params), group=group, shard_state=bool(group), **settings
        )
        self.group = group

        def loss(x):
            hidden = (x.cast(params[0].dtype) @ params[0] + params[1]).tanh() * params[2]
            return (hidden.float() @ params[3].float()).sin().mean()

        self.step = TinyJit(lambda x: trainer.step(loss(x)))

    @Tensor.train()
    def train(self, steps):
        for number in steps:
            self.params[1].requires_grad = number >= 1
            batch = BATCHES[number].copy()
            if self.trainer.loss_scale and number == 4:
                batch[-1] = np.nan  # one rank's overflow makes all of them skip the step
            parts = np.split(batch, self.group.size if self.group else 1)
            self.step(Tensor(parts[self.group.rank if self.group else 0]))
        return self

    def state_size(self):
        state = get_parameters([self.trainer.optimizer, self.trainer.masters])
        kept = {id(each): each for each in state if not any(each is p for p in self.params)}
        return sum(each.numel() for each in kept.values())

    def assert_follows(self, other):
        half = self.params[0].dtype.is_half
        for ours, theirs in zip(self.params, other.params, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=6e-3 if half else 2e-5)
        assert np.array_equal(self.params[-1].numpy(), START[-1].astype(self.params[0].dtype.numpy))


def rank_follows_one_process(folder, *cases):
    group = distributed.init()
    for case in cases:
        run, alone = Run(case, group).train(range(3)), Run(case).train(range(6))
        run.trainer.save(f"{folder}/{case}")
        run.train(range(3, 6)).assert_follows(alone)
        assert run.state_size() < 0.53 * alone.state_size()


def rank_resumes(folder, *cases):
    for case in cases:
        run = Run(case, distributed.init())
        run.trainer.load(f"{folder}/{case}")
        run.train(range(3, 6)).assert_follows(Run(case).train(range(6)))


@pytest.mark.parametrize("device", ["NUMPY", pytest.param("CPU", marks=pytest.mark.slow)])
def test_two_ranks_follow_one_process_and_resume_on_three_or_none(tmp_path, device):
    on_ranks(2, rank_follows_one_process, tmp_path, *CASES, DEV=device)
    on_ranks(3, rank_resumes, tmp_path, "half", "muon", DEV=device)
    (run := Run("adamw")).trainer.load(tmp_path / "adamw")
    run.train(range(3, 6)).assert_follows(Run("adamw").train(range(6)))


def test_sharding_needs_a_group_and_an_optimizer_that_allows_it():
    with pytest.raises(ValueError, match="needs a group"):
        Trainer(optim.SGD([Tensor([1.0])]), shard_state=True)
    with pytest.raises(ValueError, match="shardable = True` on Optimizer"):
        Trainer(optim.Optimizer([Tensor([1.0])], 0.1), group=object(), shard_state=True)
