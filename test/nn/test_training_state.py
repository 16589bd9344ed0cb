"""What training remembers: step counts, unfrozen parameters, checkpoints and micro-batches."""

import json
import math

import numpy as np
import pytest
import torch
from support.ranks import on_ranks

from minigrad import Context, GlobalCounters, Tensor, TinyJit, distributed, nn
from minigrad.nn import optim
from minigrad.nn.state import get_parameters, get_state_dict, load_state_dict, safe_save
from minigrad.nn.training import LossScale, Trainer

START = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def training():
    with Tensor.train():
        yield


def loss_of(params):
    return sum(((param - 0.5) ** 2).sum() * (1 + place) for place, param in enumerate(params))


def torch_run(schedule, kind=torch.optim.Adam, **settings):
    """`schedule` has the parameters that each step trains."""
    params = [torch.tensor(row, requires_grad=True) for row in START]
    optimizer = kind(params, 0.01, **settings)
    for places in schedule:
        optimizer.zero_grad()
        loss_of([p if i in places else p.detach() for i, p in enumerate(params)]).backward()
        optimizer.step()
    return np.stack([param.detach().numpy() for param in params])


def values(params):
    return np.stack([param.numpy() for param in params])


def test_adam_counts_each_parameters_steps():
    params = list(map(Tensor, START))
    optimizer = optim.Adam(params, 0.01)

    @TinyJit
    def step(places):
        optimizer.zero_grad()
        loss_of([p if i in places else p.detach() for i, p in enumerate(params)]).backward()
        optimizer.step()

    schedule = [(0,)] * 1000 + [(0, 1), (2,)] * 5
    for places in schedule:
        step(places)
    np.testing.assert_allclose(values(params), torch_run(schedule), atol=1e-5)


def test_float64_steps_keep_their_precision():
    ours, theirs = Tensor([1.0], dtype="float64"), torch.ones(1, dtype=torch.float64)
    optimizers = optim.Adam([ours], 0.1), torch.optim.Adam([theirs.requires_grad_()], 0.1)
    for param, optimizer in list(zip((ours, theirs), optimizers, strict=True)) * 3:
        optimizer.zero_grad()
        loss_of([param]).backward()
        optimizer.step()
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-12)


def test_parameters_of_one_shape_share_a_launch(gpu):
    def launches(count):
        params = [Tensor(START, gpu) for _ in range(count)]
        optimizer = optim.AdamW(params)
        for _ in range(2):
            for param in params:
                param.grad = Tensor(START, gpu)
            GlobalCounters.reset()
            optimizer.step()
        return GlobalCounters.kernel_count

    assert launches(12) == launches(2) <= 3


@pytest.mark.parametrize("jit", [lambda step: step, TinyJit])
@pytest.mark.parametrize("driver", ["adam", "momentum", "group", "trainer"])
def test_a_frozen_parameter_trains_once_it_is_unfrozen(driver, jit):
    params = [Tensor(row, requires_grad=place == 1) for place, row in enumerate(START)]
    optimizer = optim.SGD(params, 0.01, 0.9) if driver == "momentum" else optim.Adam(params, 0.01)
    if driver == "group":
        optimizer = optim.OptimizerGroup(*(optim.Adam([param], 0.01) for param in params))
    trainer = Trainer(optimizer)

    @jit
    def step():
        if driver == "trainer":
            return trainer.step(loss_of(params))
        optimizer.zero_grad()
        loss_of(params).backward()
        optimizer.step()

    schedule = [(1,)] * 4 + [(1, 2)] * 4 + [(0, 1, 2)] * 4 + [(0, 1)] * 4
    for places in schedule:
        for place, param in enumerate(params):
            param.requires_grad = place in places
        step()
    settings = dict(kind=torch.optim.SGD, momentum=0.9) if driver == "momentum" else {}
    np.testing.assert_allclose(values(params), torch_run(schedule, **settings), atol=1e-5)


def test_an_unfrozen_half_parameter_gets_a_master():
    first, late = Tensor([1.0]), Tensor([1.0], dtype="bfloat16", requires_grad=False)
    trainer = Trainer(optim.SGD([late, first], lr=2**-11), dtype="bfloat16")
    step = TinyJit(lambda: trainer.step((first + late).sum()))
    for number in range(32):
        late.requires_grad = number >= 16
        step()
    assert (first.item(), late.item()) == (1 - 2**-6, 1 - 2**-7)


def test_an_optimizer_that_cannot_extend_its_state_says_so():
    class Own(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, 0.1)
            self.sums = [param.zeros_like() for param in self.params]

    late = Tensor([1.0], requires_grad=False)
    optimizer = Own([Tensor([1.0]), late])
    late.requires_grad = True
    with pytest.raises(NotImplementedError, match="Own must define add_state"):
        optimizer.step()


def build(order="abc", named=True, kind=optim.Adam, frozen="", **settings):
    model = {
        name: Tensor(START[i], requires_grad=name not in frozen) for i, name in enumerate("abc")
    }
    optimizer = kind([model[name] for name in order], 0.01)
    return list(model.values()), Trainer(optimizer, model=model if named else None, **settings)


def train(params, trainer, schedule):
    for places in schedule:
        trainer.step(loss_of([p if i in places else p.detach() for i, p in enumerate(params)]))


class WithDict(optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.sums = {place: param.zeros_like() for place, param in enumerate(self.params)}


UNEVEN = [(0,), (0, 1), (0, 1, 2)]


@pytest.mark.parametrize(
    "saver, loader",
    [({}, dict(order="cab")), ({}, dict(named=False)), (dict(named=False), {})],
)
def test_a_checkpoint_resumes_by_name_or_else_by_position(saver, loader, tmp_path):
    params, trainer = build(**saver)
    train(params, trainer, UNEVEN)
    trainer.save(tmp_path / "run")
    params, trainer = build(**loader)
    trainer.load(tmp_path / "run")
    train(params, trainer, UNEVEN)
    np.testing.assert_allclose(values(params), torch_run(UNEVEN * 2), atol=1e-6)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("frozen", ["", "a"])
def test_a_run_that_unfroze_a_parameter_resumes(named, frozen, tmp_path):
    params, trainer = build(named=named, frozen="a")
    train(params, trainer, [(1, 2)])
    params[0].requires_grad = True
    train(params, trainer, UNEVEN)
    trainer.save(tmp_path / "run")
    params, trainer = build(named=named, frozen=frozen)
    trainer.load(tmp_path / "run")
    params[0].requires_grad = True
    train(params, trainer, UNEVEN)
    np.testing.assert_allclose(values(params), torch_run([(1, 2), *UNEVEN * 2]), atol=1e-6)


@pytest.mark.parametrize(
    "saver, loader, complaint",
    [
        ({}, dict(kind=optim.LAMB), "Adam there and LAMB here"),
        ({}, dict(order="ab"), "c is only there"),
        (dict(named=False), dict(order="ab"), "3 tensors there and 2 here"),
        (dict(named=False), dict(named=False, order="bac"), "another order"),
        (dict(named=False), dict(order="bac"), "another order"),
        (dict(kind=WithDict), dict(kind=WithDict, order="bac"), "sums.0 is of no known parameter"),
        (dict(frozen="b"), {}, "b is frozen there"),
        ({}, dict(dtype="bfloat16"), "master:a is absent there"),
    ],
)
def test_another_runs_checkpoint_is_refused(saver, loader, complaint, tmp_path):
    params, trainer = build(**saver)
    train(params, trainer, UNEVEN)
    trainer.save(tmp_path / "run")
    params, trainer = build(**loader)
    before = values(params)
    with pytest.raises(ValueError, match=complaint):
        trainer.load(tmp_path / "run")
    assert (values(params) == before).all()


def test_state_with_one_step_count_still_loads(tmp_path):
    params, trainer = build()
    train(params, trainer, [(0, 1, 2)] * 2)
    old = {name: t for name, t in get_state_dict(trainer).items() if name[0] in "osg"}
    powers = old.pop("optimizer.decay_powers")
    old.update({"optimizer.b1_t": powers[0, :1], "optimizer.b2_t": powers[1, :1]})
    about = json.dumps({"version": 1, "random": [0, 0], "notes": 7})
    safe_save(old, tmp_path / "run", {"minigrad.trainer": about})
    for load in (
        lambda trainer: trainer.load(tmp_path / "run"),
        lambda trainer: load_state_dict({"optimizer": trainer.optimizer}, old, verbose=False),
    ):
        params, trainer = build()
        load(trainer)
        train(params, trainer, UNEVEN)
        np.testing.assert_allclose(values(params), torch_run([(0, 1, 2)] * 2 + UNEVEN), atol=1e-6)


LABELS = np.array([[2, -1, -1, -1], [0, 1, 1, 2], [-1] * 4], np.int32)


def check_weights(group=None):
    inputs = np.random.default_rng(1).normal(size=(3, 4, 3)).astype(np.float32)
    ours, theirs = Tensor(START[:, :3]), torch.tensor(START[:, :3], requires_grad=True)
    trainer = Trainer(optim.SGD([ours], 0.5), group=group)

    @TinyJit
    def step(batches):
        losses = [(x @ ours).sparse_categorical_crossentropy(y, -1) for x, y in batches]
        return trainer.step(*losses, weights=[(y != -1).sum() for _, y in batches])

    own = slice(group.rank, None, group.size) if group else slice(None)
    for shift in range(4):
        labels = np.roll(LABELS, shift, 0)
        loss = step([(Tensor(x), Tensor(y)) for x, y in zip(inputs[own], labels[own], strict=True)])
        logits, targets = torch.tensor(inputs).flatten(0, 1) @ theirs, torch.tensor(labels).long()
        expected = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1)
        theirs.data -= 0.5 * torch.autograd.grad(expected, theirs)[0]
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), atol=1e-5)


def test_weights_give_the_whole_batchs_loss():
    check_weights()
    param = Tensor([2.0])
    trainer = Trainer(optim.SGD([param], 0))
    assert trainer.step(param, param * 6, weights=[1, 4]).item() == pytest.approx(10)
    for weights in ([1], [1, -1], [1, Tensor([1, 2])]):
        with pytest.raises(ValueError, match="weight"):
            trainer.step(param, param, weights=weights)


@Tensor.train()
def check_ranks():
    group = distributed.init()
    check_weights(group)
    # Only rank 0 reaches the second parameter, and at first no rank reaches the third.
    params, trainer = build(group=group)
    for last in (0, 0, 1, 1):
        train(params, trainer, [(0, 1, 1 + last) if group.rank == 0 else (0,)])
    np.testing.assert_allclose(values(params), torch_run([(0, 1)] * 2 + [(0, 1, 2)] * 2), atol=1e-5)


@pytest.mark.slow
def test_weights_and_step_counts_over_ranks():
    on_ranks(2, check_ranks, DEV="CPU")


@pytest.mark.parametrize("parts", [1, 2])
def test_check_nan_passes_over_skipped_steps(parts):
    with Context(CHECK_NAN=1):
        layer = nn.Linear(2, 2)
        scale = LossScale(2.0**20)
        trainer = Trainer(optim.AdamW(get_parameters(layer)), dtype="half", loss_scale=scale)
        step = TinyJit(lambda x: trainer.step(*(layer(x).float().sum() for _ in range(parts))))
        for _ in range(8):
            step(Tensor([[1.0, 0.0]], dtype="half"))
        assert (trainer.steps.item(), scale.value.item()) == (3, 2**15)
        with pytest.raises(FloatingPointError, match="already holds a NaN"):
            for _ in range(20):
                step(Tensor([[math.nan, 0.0]], dtype="half"))
        assert scale.value.item() == 0.5


def test_check_nan_reports_the_first_infinity_but_not_a_mask():
    with Context(CHECK_NAN=1):
        x = Tensor([1.0, 100.0, 0.0])
        (x > 1).where(x, math.inf).realize(x.log(), (x > 1).where(x, -math.inf).contiguous())
        with pytest.raises(FloatingPointError, match=f"exp makes an infinity at {__file__}"):
            (x.exp() + 1).realize()
