"""The profiler's figures: whose work a kernel is, how long it took, and why it stored things."""

import dataclasses
import gc
import itertools
import time
import weakref

import numpy as np
import pytest
from support.profiled import Model, batch, layers_of, trainer

from minigrad import Context, Device, GlobalCounters, Profile, Tensor, TinyJit, Variable, nn
from minigrad.engine import execute
from minigrad.engine.realize import run_schedule
from minigrad.ir.node import Node
from minigrad.jit.replay import Replay
from minigrad.profiling import recorder, roofline

pytestmark = pytest.mark.usefixtures("fixed_roofline")


@pytest.fixture
def fixed_roofline(monkeypatch):
    monkeypatch.setattr(roofline, "bandwidth", lambda device: 1e10)
    monkeypatch.setattr(roofline, "dot_rate", lambda device, dtype: 1e11)


@pytest.fixture
def interpreted():
    with Context(DEV="NUMPY"):
        yield


def profiled(work):
    with Profile() as profile:
        work()
    return profile.summary()["sections"][0]


def stored(*shape):
    return Tensor(np.random.default_rng(0).normal(size=shape).astype(np.float32))


def check_training_step(section):
    layers = layers_of(section)
    for number, name in itertools.product(range(2), ("inner", "output")):
        row = layers[f"encoder.layer.{number}.{name}"]
        assert min(row["forward"], row["backward"], row["optimizer"]) > 0
        # One dot forward, and one or two backward, of 16 by 32 by 64.
        dots = 2 if (number, name) == (0, "inner") else 3
        assert dots <= row["operations"] / (2 * 16 * 32 * 64) < dots + 1
    tops = [row for name, row in layers.items() if "." not in name]
    for field in ("seconds", "operations", "bytes"):
        assert sum(row[field] for row in tops) == pytest.approx(section[field])
        assert sum(row[field] for row in section["kernels"]) == pytest.approx(section[field])


def test_the_table_folds_repeated_layers(interpreted):
    model, unlike = Model(), [nn.Linear(32, 64), nn.Linear(64, 2)]
    with Profile() as profile:
        model(batch(0)).sequential(unlike).realize()
    layers = layers_of(profile.summary()["sections"][0])
    total = sum(layers[f"model.encoder.layer.{i}.inner"]["seconds"] for i in range(2))
    (row,) = [
        line for line in str(profile).splitlines() if line.startswith("model.encoder.layer.*.i")
    ]
    assert row.split()[:3] == ["model.encoder.layer.*.inner", "x2", f"{total * 1e3:.3f}"]
    assert "\nunlike.0 " in str(profile) and "\nmodel.encoder.layer.1" not in str(profile)
    assert "\nmodel.encoder.layer.1.inner " in profile.table(None)


def test_the_hosts_time_and_the_reason_for_each_capture():
    scale = 2.0

    @TinyJit
    def step(x):
        time.sleep(0.02)
        return (x * scale).sum()

    start = time.perf_counter()
    with Profile() as profile:
        for scale, shape in [(2.0, (3,))] * 3 + [(3.0, (3,))] * 2 + [(3.0, (3, 1))] * 2:  # noqa: B007
            step(stored(*shape))
    elapsed, summary = time.perf_counter() - start, profile.summary()
    host = summary["host"]
    assert min(host.values()) > 0 and 5 * 0.02 <= host["tracing"] < sum(host.values()) < elapsed
    reasons = ["it had no capture", "scale changed", "argument 0 changed"]
    assert [(each["name"], each["why"]) for each in summary["captures"]] == [
        ("step", reason) for reason in reasons
    ]
    assert all(word in str(profile) for word in (*reasons, *host))


def test_a_training_step_by_layer_and_phase():
    step = trainer()
    with Profile() as profile:
        for seed in range(6):
            step(batch(seed))
    replayed, outside = profile.summary()["sections"]
    check_training_step(replayed)
    assert (replayed["replays"], replayed["timed_apart"], replayed["timed_whole"]) == (4, 2, 2)
    assert replayed["whole_seconds"] > 0 and outside["whole_seconds"] is None
    text = profile.table(None)
    assert "encoder.layer.1.output" in text and "times the unprofiled step" in text
    assert "smaller layers" in profile.table(2)


def test_kernels_batched_across_layers_on_a_gpu(gpu):
    with Context(DEV=gpu):
        step = trainer()
        step(batch(0))
        section = profiled(lambda: step(batch(1)))
    check_training_step(section)
    batched = [row for row in section["kernels"] if "_times" in row["name"]]
    assert any(row["phase"] == "optimizer" and "*" in row["layers"][0] for row in batched)


def test_the_update_of_a_master_belongs_to_its_parameters_layer(interpreted):
    model = Model()
    optimizer = nn.optim.LAMB(nn.state.get_parameters(model))
    driver = nn.training.Trainer(optimizer, dtype="bfloat16", max_grad_norm=1.0)
    with Tensor.train():
        driver.step(model(batch(0).cast("bfloat16")).mean())
        section = profiled(lambda: driver.step(model(batch(0).cast("bfloat16")).mean()))
    layers = layers_of(section)
    assert all(layers[f"encoder.layer.{n}.inner"]["optimizer"] > 0 for n in range(2))
    assert layers["encoder"]["bytes"] > 0.9 * section["bytes"]


def test_a_step_captured_earlier_keeps_its_results_and_kernels(interpreted):
    def run(profile):
        step, losses, names = trainer(), [], []
        execute.observers.append(lambda step, _, run: (names.append(step.name), run()))
        try:
            for seed in range(9):
                with profile if profile and 3 <= seed < 7 else Context():
                    losses.append(step(batch(seed)).item())
        finally:
            execute.observers.pop()
        return losses, names

    profile = Profile()
    assert run(profile) == run(None)
    replayed = profile.summary()["sections"][0]
    assert replayed["replays"] == 3
    check_training_step(replayed)
    assert "no unprofiled step" in str(profile)  # the other observer had to see every kernel


def test_no_step_runs_twice_and_long_programs_stay_small(interpreted, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_IN_ORDER", 3)
    count = Tensor([0])
    step = TinyJit(lambda: count.assign(count + 1).realize())
    with Profile() as profile:
        for _ in range(50):
            step()
        for _ in range(10):
            step.function()
    replayed, outside = profile.summary()["sections"]
    assert count.item() == 60
    assert replayed["timed_apart"] == replayed["timed_whole"] == recorder.MOST_SAMPLES
    assert replayed["replays"] * replayed["launches"] + outside["launches"] >= 60
    assert len(outside["timeline"]) == 3
    assert sum(row["calls"] for row in outside["kernels"]) == outside["launches"] >= 12


def test_rates_come_from_the_devices_clock(monkeypatch):
    monkeypatch.setattr(Device.default, "measure", lambda work: (work(), 1e-4)[1])
    left, right = stored(64, 128), stored(128, 32)
    section = profiled(lambda: (left @ right).realize())
    assert section["seconds"] == 1e-4 * section["launches"]
    dot = next(row for row in section["kernels"] if row["name"].startswith("dot"))
    assert dot["operations"] == 2 * 64 * 128 * 32
    assert dot["roofline_seconds"] == max(dot["operations"] / 1e11, dot["bytes"] / 1e10)
    section = profiled(lambda: (left + 1).realize())
    assert section["bytes"] == 2 * 4 * 64 * 128
    assert section["roofline_seconds"] == section["bytes"] / 1e10


def test_a_fused_kernel_is_shared_by_its_work(interpreted):
    class Scale:
        def __init__(self):
            self.weight = stored(256)

        def forward(self, x):
            return x * self.weight

    class Pair:
        def __init__(self):
            self.parts = {"dense": nn.Linear(256, 256), "scale": Scale()}

        def __call__(self, x):
            return self.parts["scale"].forward(self.parts["dense"](x))

    model, x = Pair(), stored(64, 256)
    Tensor.realize(*nn.state.get_parameters(model))
    section = profiled(lambda: model(x).realize())
    layers = layers_of(section)
    assert section["launches"] == 1
    assert layers["parts.scale"]["operations"] == 64 * 256
    assert layers["parts.dense"]["seconds"] > 5 * layers["parts.scale"]["seconds"] > 0


def test_names_of_loose_layers_two_models_and_functions(interpreted):
    teacher, student, x = Model(), Model(), batch(0)
    stack, head = [nn.Linear(32, 32), nn.Linear(32, 32)], nn.Linear(32, 32)

    def squash(x):
        return x.tanh().contiguous()

    with Profile() as profile:
        x = student.encoder.layer[1](teacher(x))
        for layer in stack:
            x = layer(x)
        squash(head(x)).realize()
    names = layers_of(profile.summary()["sections"][0])
    wanted = {"teacher.encoder.layer.0.inner", "student.encoder.layer.1.output", "squash()"}
    assert wanted | {"stack.0", "stack.1", "head"} <= set(names)


def test_a_layer_added_later_and_a_model_that_refers_to_itself(interpreted):
    model = Model()
    model.encoder.owner = model
    profiled(lambda: model(batch(0)).realize())
    model.encoder.layer.append(nn.Linear(32, 32))
    assert "encoder.layer.2" in layers_of(profiled(lambda: model(batch(0)).realize()))


def test_profiling_keeps_nothing_alive(interpreted):
    class Rebinding:
        def __call__(self, x):
            x = x.exp()
            x = x.sin()
            return x.realize()

    x, model = stored(8), Model()
    assert len(profiled(lambda: Rebinding()(x))["kernels"][0]["stored"]) == 1
    with Profile() as profile:
        model(batch(0)).realize()
    references = weakref.ref(model), weakref.ref(model.encoder.layer[0].inner.weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert "encoder" in str(profile)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x: x + 1, "an output"),
        (lambda x: x.assign(x + 1), "assigned in place"),
        (lambda x: x.exp() @ x, "an operand of a dot"),
        (lambda x: x.exp().contiguous() + 1, "contiguous()"),
        (lambda x: x - x.sum(1), "a reduction's result"),
        (lambda x: x - x.sum(0), "a reduction's result, down columns"),
        (lambda x: (y := x @ x) + y.T, "read by a later kernel in another order"),
        (lambda x: (x @ x).sum(1), "does not fit in a dot's epilogue"),
        (lambda x: x.cumsum(1) + 1, "a scan's result"),
        (lambda x: x[0].exp() * x, "broadcast by a later kernel"),
        (lambda x: x.assign(x.T + 1), "overwritten before its last use"),
        (lambda x: ((x @ x).sin() @ x).square().sum().gradient(x)[0], "saved for backward"),
    ],
)
def test_why_a_result_is_stored(interpreted, program, reason):
    x = stored(64, 64)
    kernels = profiled(lambda: program(x).realize())["kernels"]
    reasons = [each["why"] for kernel in kernels for each in kernel["stored"]]
    assert all(reasons) and any(reason in each for each in reasons), reasons


def test_a_graph_built_before_the_profile(interpreted):
    x = stored(64, 64)
    (x.exp() @ x).realize()
    result = x.exp() @ x
    section = profiled(result.realize)
    assert list(layers_of(section)) == ["(no layer)"]
    assert {row["stored"][0]["why"] for row in section["kernels"]} == {
        "an output",
        "an operand of a dot",
    }


def test_a_length_that_only_bounds_a_kernel():
    x, weight = (Tensor.ones(40, 40).contiguous().realize() for _ in range(2))
    step = TinyJit(lambda rows: (x @ weight @ weight)[:rows].sum())
    with Profile() as profile:
        for rows in (7, 9, 11):
            assert step(Variable("rows", 1, 40).bind(rows)).item() == rows * 40**3
    names = {each["name"] for part in profile.summary()["sections"] for each in part["kernels"]}
    assert "dot_40x40x40" in names


def test_a_schedule_whose_kernels_were_not_kept():
    schedule = (stored(64) + 1).schedule()
    schedule[:] = [dataclasses.replace(step, kernels=()) for step in schedule]
    section = profiled(lambda: run_schedule(schedule))
    assert layers_of(section)["(no layer)"]["bytes"] == 2 * 4 * 64


def test_a_step_on_two_devices(interpreted):
    x = stored(8, 8)
    step = TinyJit(lambda x: x.exp().to("NUMPY:1").sum())
    with Profile() as profile:
        totals = [step(x).item() for _ in range(4)]
    assert totals == pytest.approx([np.exp(x.numpy()).sum()] * 4)
    summary = profile.summary()
    assert set(summary["roofline"]) == {"NUMPY", "NUMPY:1"}
    assert summary["sections"][0]["whole_seconds"] > 0
    assert "copied to another device" in str(profile)


def test_peak_memory(interpreted):
    x, megabyte = stored(512, 512), 1 << 20
    step = TinyJit(lambda x: x.exp().contiguous().T.sin().contiguous().sum(1).contiguous() + 1)
    gc.collect()
    before = GlobalCounters.mem_used
    with Profile() as profile:
        Tensor(np.zeros(8 * megabyte, np.uint8))  # no kernel runs while this is alive
        for _ in range(3):
            step(x)
    summary = profile.summary()
    assert summary["peak_bytes"] == before + 8 * megabyte
    levels = [launch["peak_bytes"] - before for launch in summary["sections"][0]["timeline"]]
    assert [round(level / megabyte) for level in levels] == [1, 2, 1, 0]


def test_nesting_errors_and_leaving_no_trace(interpreted):
    x, observers = stored(4), execute.observers[:]
    with pytest.raises(ZeroDivisionError), Profile() as outer:
        with Profile() as inner:
            (x + 1).realize(), (x + 2).realize()
        with pytest.raises(RuntimeError, match="already recording"), outer:
            pass
        (x + 3).realize()
        raise ZeroDivisionError
    assert [each.summary()["sections"][0]["launches"] for each in (outer, inner)] == [1, 2]
    assert (execute.observers, Node.labeller, Replay.supervisor) == (observers, None, None)
    assert str(Profile()) == "Profile: no kernel ran."
    with pytest.raises(ValueError, match="rows must be a positive number"):
        outer.table(0)


def test_the_roofline_is_measured_once_and_unnoticed(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setattr(roofline, "_known", {})
    monkeypatch.setattr(roofline._cache, "section", tmp_path)
    x = stored(64, 64)
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    with Profile() as profile:
        (x @ x).realize()
    summary = profile.summary()
    roof = summary["roofline"][x.device]
    assert 1e3 < roof["bandwidth"] < 1e14 and 1e3 < roof["dots"]["float32"] < 1e16
    assert GlobalCounters.kernel_count == summary["sections"][0]["launches"]
    assert summary["peak_bytes"] < before + (1 << 19)
    monkeypatch.setattr(roofline, "_known", {})
    monkeypatch.setattr(roofline, "_least_seconds", None)
    assert roofline.bandwidth(x.device) == roof["bandwidth"]
