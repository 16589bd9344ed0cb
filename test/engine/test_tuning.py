"""BEAM=1. A stopwatch of the test's own says which configuration is the fastest."""

import dataclasses

import numpy as np
import pytest

from minigrad import Context, Tensor, TinyJit, Variable
from minigrad.codegen.cuda import rows
from minigrad.engine import plan, tuning
from minigrad.runtime.cache import DiskCache

random = np.random.default_rng(0)
FEW = rows.Block(32, 1), rows.Block(8, 32)


def forget(monkeypatch):
    """As a new process would."""
    monkeypatch.setattr(plan, "_kernels", plan.RecentCache(100))
    monkeypatch.setattr(plan, "_plans", plan.RecentCache(10_000))


@pytest.fixture(autouse=True)
def timed(monkeypatch, tmp_path):
    """The options that were timed, of which the last is made the fastest."""
    calls, seconds = [], tuning._seconds

    def stopwatch(backend, programs, samples):
        calls.append(list(seconds(backend, programs, samples)))
        return {option: 0.5**place for place, option in enumerate(calls[-1])}

    monkeypatch.setattr(tuning, "_seconds", stopwatch)
    monkeypatch.setattr(tuning, "_MOST_SAMPLES", 2)
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    monkeypatch.setattr(tuning, "_choices", DiskCache(str(tmp_path)))
    monkeypatch.setattr(rows, "_MAPS", [rows.Block(128, 1), rows.Block(64, 1), *FEW])
    forget(monkeypatch)
    return calls


def spoil(monkeypatch, block, old, new):
    render = rows.render

    def spoiled(kernel, chosen, *rest):
        program = render(kernel, chosen, *rest)
        source = program.source.replace(old, new) if chosen == block else program.source
        return dataclasses.replace(program, source=source)

    monkeypatch.setattr(rows, "render", spoiled)


def doubled(gpu):
    """The threads of the kernel, whose result is checked."""
    x = random.standard_normal(1001).astype(np.float32)
    tensor = Tensor(x, device=gpu).realize()
    with Context(BEAM=1):
        (step,) = (result := tensor + tensor).schedule()
        np.testing.assert_array_equal(result.numpy(), 2 * x)
    return step.program.threads


def test_the_fastest_is_used_and_remembered(gpu, timed, monkeypatch):
    assert doubled(gpu) == 256
    forget(monkeypatch)
    assert doubled(gpu) == 256
    assert len(timed) == 1
    (step,) = (result := Tensor(np.ones(1001, "f"), device=gpu).realize() * 3).schedule()
    assert step.program.threads == 128 and len(timed) == 1 and result.numpy()[0] == 3


def test_one_that_does_not_compile_is_left_out(gpu, timed, monkeypatch):
    spoil(monkeypatch, FEW[1], "let_next_start();\n    wait", "no C at all")
    assert doubled(gpu) == 32
    assert FEW[1] not in timed[0]


def test_one_that_is_wrong_in_a_single_element_is_reported_and_left_out(gpu, monkeypatch):
    spoil(monkeypatch, FEW[1], "if (live && inside0)", "if (live && inside0 && place0 != 1000)")
    with pytest.warns(
        tuning.TuningWarning, match=r"map_1001 gives other results as Block\(across=8"
    ):
        assert doubled(gpu) == 32


@pytest.mark.filterwarnings("error")
def test_kernels_that_work_in_place_gather_and_scatter(gpu, timed):
    table, ids = random.standard_normal((50, 20)).astype("f"), random.permutation(50)[:45]
    weights, index = Tensor(table, device=gpu).realize(), Tensor(ids, device=gpu).realize()

    @TinyJit
    def step(start):
        weights.assign(weights * 0.5 + 1).realize()
        weights[index] = weights[index] * 2
        weights.realize()
        return (
            weights[start : start + 45]
            .scatter_reduce(0, index[:, None].expand(45, 20) % 7, weights[:45], "sum")
            .realize()
        )

    for start in range(3):
        with Context(BEAM=1):
            found = step(Variable("start", 0, 5).bind(start)).numpy()
        table = table * 0.5 + 1
        table[ids] *= 2
        wanted = table[start : start + 45].copy()
        np.add.at(wanted, ids % 7, table[:45])
        np.testing.assert_allclose(found, wanted, 1e-5)
    assert len(timed) >= 3


@pytest.mark.filterwarnings("error")
def test_a_dot_on_a_cpu(timed):
    x, y = random.standard_normal((2, 40, 40)).astype(np.float32)
    with Context(BEAM=1, DEV="CPU"):
        np.testing.assert_allclose((Tensor(x) @ Tensor(y)).relu().numpy(), (x @ y).clip(0), 0, 1e-4)
    assert len(timed[0]) > 1


def test_without_memory_to_spare_the_default_is_used(gpu, timed, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(tuning, "Sample", refuse)
    assert doubled(gpu) == 128 and not timed
