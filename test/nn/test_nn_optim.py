"""Optimizers and the Trainer, jitted, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from support.bert import TorchLamb, relative_error

from minigrad import Context, GlobalCounters, Tensor, TinyJit, dtypes, nn
from minigrad.nn import optim
from minigrad.nn.training import LossScale, Trainer, clip_grad_norm_, warmup_cosine, warmup_linear

RANDOM = np.random.default_rng(0)
START = [RANDOM.normal(size=shape).astype(np.float32) for shape in ((5, 3), (3,), ())]
BATCHES = RANDOM.normal(size=(6, 4, 5)).astype(np.float32)


@pytest.fixture(autouse=True)
def training():
    with Tensor.train():
        yield


def loss_of(params, x):
    weight, bias, gain = params
    return ((x @ weight + bias).tanh() * gain - 0.3).square().mean()


def both_sides():
    return [Tensor(a) for a in START], [torch.tensor(a, requires_grad=True) for a in START]


def assert_same_changes(ours, theirs, tolerance=1e-4):
    for got, right, start in zip(ours, theirs, START, strict=True):
        assert relative_error(got.numpy() - start, right.detach().numpy() - start) < tolerance


def stepper(optimizer, params):
    @TinyJit
    def step(x):
        optimizer.zero_grad()
        loss_of(params, x).backward()
        optimizer.step()

    return step


class TorchLars(TorchLamb):
    def step(self):
        for param, (velocity, _) in zip(self.params, self.moments, strict=True):
            size, slope = param.data.norm(), param.grad.norm()
            trust = 0.1 * size / (slope + self.decay * size)
            velocity.mul_(0.9).add_((param.grad + self.decay * param.data) * trust * self.lr)
            param.data -= velocity


@pytest.mark.parametrize(
    "kind, torch_kind, settings",
    [
        (optim.SGD, torch.optim.SGD, {}),
        (optim.SGD, torch.optim.SGD, dict(momentum=0.8, weight_decay=0.1, nesterov=True)),
        (optim.Adam, torch.optim.Adam, {}),
        (optim.AdamW, torch.optim.AdamW, dict(weight_decay=0.2)),
        (optim.LAMB, TorchLamb, dict(weight_decay=0.2)),
        (lambda *a, **k: optim.LARS(*a, **k, tcoef=0.1), TorchLars, dict(weight_decay=0.2)),
    ],
)
def test_optimizer_follows_pytorch_and_leaves_an_unused_parameter(kind, torch_kind, settings):
    ours, theirs = both_sides()
    unused = Tensor([1.0, 2.0])
    step = stepper(kind([*ours, unused, ours[0]], 0.1, **settings), ours)
    torch_optimizer = torch_kind(theirs, 0.1, **settings)
    for batch in BATCHES:
        step(Tensor(batch))
        torch_optimizer.zero_grad()
        loss_of(theirs, torch.tensor(batch)).backward()
        torch_optimizer.step()
    assert_same_changes(ours, theirs)
    assert unused.tolist() == [1, 2]


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}]
)
@Context(DEV="CPU")  # a GPU iterates in bfloat16
def test_muon_follows_pytorch(settings, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # it would iterate in that
    start = [START[0], RANDOM.normal(size=(3, 7)).astype(np.float32)]
    ours, theirs = [Tensor(a) for a in start], [torch.tensor(a, requires_grad=True) for a in start]
    trainer = Trainer(optim.Muon(ours, 0.1, **settings))
    step = TinyJit(lambda x: trainer.step(((x @ ours[0]).tanh() @ ours[1]).sin().mean()))
    torch_optimizer = torch.optim.Muon(theirs, 0.1, **settings)
    for batch in BATCHES:
        step(Tensor(batch))
        torch_optimizer.zero_grad()
        ((torch.tensor(batch) @ theirs[0]).tanh() @ theirs[1]).sin().mean().backward()
        torch_optimizer.step()
    for got, right, first in zip(ours, theirs, start, strict=True):
        assert relative_error(got.numpy() - first, right.detach().numpy() - first) < 1e-3


def test_a_captured_group_sees_a_new_rate():
    params, _ = both_sides()
    group = optim.OptimizerGroup(optim.SGD(params[:1], 0.1), optim.SGD(params[1:], 0.1))
    step = stepper(group, params)
    for batch in BATCHES[:3]:
        step(Tensor(batch))
    group[0].lr.assign([0.0])
    before = [param.numpy() for param in params]
    step(Tensor(BATCHES[3]))
    assert [np.array_equal(p.numpy(), old) for p, old in zip(params, before, strict=True)] == [
        *(True, False, False)
    ]


def test_large_half_gradients_are_cast_before_squaring():
    param = Tensor([1.0, 1.0], dtype=dtypes.half)
    optimizer = optim.LAMB([param], lr=0.25)
    param.grad = Tensor([8192.0, -8192.0], dtype=dtypes.half)
    optimizer.step()
    assert param.tolist() == [0.75, 1.25]
    assert optimizer.v[0].dtype is optimizer.lr.dtype is dtypes.float32


@pytest.mark.parametrize(
    "attempt, complaint",
    [
        (lambda: optim.SGD([]), "can be trained"),
        (lambda: optim.SGD(Tensor([1.0])), "list of tensors"),
        (lambda: optim.SGD([nn.Linear(1, 1)]), "get_parameters"),
        (lambda: optim.SGD(nn.Linear(1, 1)), "get_parameters"),
        (lambda: optim.SGD([Tensor([1.0])], lr="1e-3"), "lr must be a number"),
        (lambda: optim.SGD([Tensor([1.0])], lr=-1), "lr"),
        (lambda: optim.Adam([Tensor([1.0])], b2=1), "b2"),
        (Tensor.train(False)(lambda: optim.SGD([Tensor([1.0])]).step()), "Tensor.training"),
        (lambda: Trainer(optim.SGD([Tensor([1.0])]), dtype="int8"), "float type"),
        (lambda: Trainer(optim.SGD([Tensor([1.0])]), max_grad_norm=0), "above 0"),
        (lambda: Trainer(optim.SGD([Tensor([1.0])])).step(Tensor([1.0, 2.0])), "scalar"),
        (lambda: Trainer(optim.SGD([Tensor([1.0])]), loss_scale=1024), "a LossScale or bool"),
        (
            lambda: Trainer(optim.SGD([Tensor([1.0])])).step(Tensor([1.0], requires_grad=True)),
            "none of the optimizer's parameters",
        ),
        (lambda: optim.OptimizerGroup(*map(optim.SGD, [[Tensor([1.0])]] * 2)), "more than one"),
        (lambda: warmup_linear(10, 5), "warm up"),
    ],
)
def test_misuse_is_named(attempt, complaint):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
        attempt()


def test_clip_grad_norm():
    ours, theirs = both_sides()
    loss_of([param.requires_grad_() for param in ours], Tensor(BATCHES[0])).backward()
    loss_of(theirs, torch.tensor(BATCHES[0])).backward()
    norm = clip_grad_norm_(ours, 0.01)
    assert relative_error(norm, torch.nn.utils.clip_grad_norm_(theirs, 0.01)) < 1e-5
    for got, right in zip(ours, theirs, strict=True):
        assert relative_error(got.grad, right.grad) < 1e-5


@Tensor.train()
def test_a_schedule_is_a_function_and_may_give_a_number():
    weight = Tensor([1.0], requires_grad=True)
    with pytest.raises(TypeError, match="schedule .* not 0.5"):
        Trainer(optim.SGD([weight], 0.5), schedule=0.5)
    Trainer(optim.SGD([weight], 0.5), schedule=lambda step: 0.5).step(weight.sum())
    assert weight.item() == 0.75


def test_schedules():
    steps = Tensor([0.0, 1, 2, 3, 6, 9])
    np.testing.assert_allclose(warmup_linear(2, 6)(steps).numpy(), [0.5, 1, 1, 0.75, 0, 0])
    cosine = [0.5, 1, 1, 0.55 + 0.45 * math.cos(math.pi / 4), 0.1, 0.1]
    np.testing.assert_allclose(warmup_cosine(2, 6, 0.1)(steps).numpy(), cosine, rtol=1e-6)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("float16", 1e-2)])
def test_accumulation_clipping_and_a_schedule_in_one_step(dtype, tolerance):
    ours, theirs = both_sides()
    group = optim.OptimizerGroup(*(optim.SGD(part, 0.5, 0.9) for part in (ours[:1], ours[1:])))
    scale = dtype == "float16" and LossScale(1024.0, growth_interval=4)
    trainer = Trainer(
        group, dtype=dtype, max_grad_norm=0.3, schedule=warmup_linear(2, 6), loss_scale=scale
    )
    step = TinyJit(lambda *parts: trainer.step(*(loss_of(ours, x) for x in parts)))
    torch_optimizer = torch.optim.SGD(theirs, 0.5, 0.9)
    for batch, share in zip(BATCHES, (0.5, 1, 1, 0.75, 0.5, 0.25), strict=True):
        loss = step(Tensor(batch[:2], dtype=dtype), Tensor(batch[2:], dtype=dtype))
        torch_optimizer.param_groups[0]["lr"] = 0.5 * share
        torch_optimizer.zero_grad()
        (expected := loss_of(theirs, torch.tensor(batch))).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.3)
        torch_optimizer.step()
        assert relative_error(loss, expected) < tolerance
        assert trainer.grad_norm.item() == pytest.approx(norm.item(), rel=tolerance)
    assert_same_changes(group.params, theirs, tolerance)
    assert ours[0].dtype.name == dtype
    assert not scale or scale.value.item() == 2048


def test_masters_keep_small_updates_and_yield_to_loaded_weights():
    param = Tensor([1.0, 1.0])
    trainer = Trainer(optim.SGD([param], lr=2**-11), dtype="bfloat16")
    step = TinyJit(lambda: trainer.step(param.sum()))
    for _ in range(16):
        step()
    assert param.tolist() == [1 - 2**-7] * 2  # each step alone would have been rounded away
    param.assign([0.0, 4.0])
    step()
    assert param.tolist() == [-(2**-11), 4]


def test_an_optimizer_outlives_its_trainers():
    param = Tensor([0.0])
    optimizer = optim.SGD([param], lr=1.0)
    for expected in (-0.25, -0.5):
        trainer = Trainer(optimizer, dtype="bfloat16", schedule=warmup_linear(4, 8))
        trainer.step(param.sum())
        assert (param.item(), trainer.rates[0].item(), optimizer.lr.item()) == (expected, 0.25, 1)
    optimizer.lr = 2.0
    trainer.step(param.sum())
    param.sum().backward()
    optimizer.step()
    assert param.item() == -0.5 - 1 - 2


def test_an_overflow_skips_the_step_and_halves_the_scale():
    param = Tensor([1.0, 2.0])
    optimizer = optim.AdamW([param], lr=0.1)
    trainer = Trainer(optimizer, dtype="float16", loss_scale=LossScale(1024.0))
    step = TinyJit(lambda x: trainer.step((param * x).float().sum()))
    for slope in (100.0, 1.0, 1.0, 1000.0, math.nan, 1.0):
        before = [tensor.tolist() for tensor in (param, *nn.state.get_parameters(optimizer))]
        step(Tensor([slope, 1.0], dtype=dtypes.half))
        after = [tensor.tolist() for tensor in (param, *nn.state.get_parameters(optimizer))]
        assert (before == after) == (slope != 1)
    assert (trainer.steps.item(), trainer.loss_scale.value.item()) == (3, 128)


def test_a_trainer_stores_no_gradient_between_steps():
    layer = nn.Linear(256, 256, bias=False)
    before = GlobalCounters.mem_used
    trainer = Trainer(optim.AdamW([layer.weight]), dtype="bfloat16", max_grad_norm=1.0)
    trainer.step(layer(Tensor.ones(2, 256, dtype="bfloat16")).sum())
    assert GlobalCounters.mem_used - before < 256 * 256 * (2 + 3 * 4) + 4096


def test_resuming_continues_the_curve_and_the_dropout_stream(tmp_path):
    def build(dtype="bfloat16"):
        params, _ = both_sides()
        trainer = Trainer(optim.LAMB(params, 0.05), dtype=dtype, schedule=warmup_linear(2, 6))
        return trainer, TinyJit(lambda x: trainer.step(loss_of(params, x.dropout(0.3))))

    def run(step, batches):
        return [step(Tensor(batch, dtype="bfloat16")).item() for batch in batches]

    path, (trainer, step) = tmp_path / "state", build()
    run(step, BATCHES[:3])
    trainer.save(path, {"batch": 3})
    expected = run(step, BATCHES[3:])
    for other, other_step in (build(), (trainer, step)):  # a new trainer, and one already captured
        assert other.load(path) == {"batch": 3}
        assert run(other_step, BATCHES[3:]) == expected
    with pytest.raises(ValueError, match="another model, optimizer or dtype"):
        build("float32")[0].load(path)
    for metadata, complaint in (({}, "not written by"), ({"version": 3}, "newer")):
        nn.state.safe_save({}, path, {"minigrad.trainer": metadata})
        with pytest.raises(ValueError, match=complaint):
            trainer.load(path)
