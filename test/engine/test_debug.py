"""Settings, counters, and the debugging checks."""

import dataclasses
import inspect
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minigrad import Context, Device, GlobalCounters, Tensor, TinyJit, dtypes, getenv, nn
from minigrad.engine import plan
from minigrad.engine.debug import KernelMismatch
from minigrad.helpers import DEBUG, ContextVar, SettingError

ROOT = Path(__file__).parents[2]


def this_line():
    return f"{re.escape(__file__)}:{inspect.currentframe().f_back.f_lineno}\\b"


def python(script, **settings):
    command, settings = [sys.executable, "-c", script], {**os.environ, **settings}
    return subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)


@pytest.mark.parametrize("text, value", [("8", 8), (" 8\r\n", 8), ("", 3), ("True", 1), ("off", 0)])
def test_getenv_reads_what_people_write(monkeypatch, text, value):
    monkeypatch.setenv("BS", text)
    assert getenv("BS", 3) == value


@pytest.mark.parametrize("text, default", [("abc", 1), ("1.5", 1), ("fast", 0.1)])
def test_a_bad_value_names_its_variable(monkeypatch, text, default):
    monkeypatch.setenv("BS", text)
    with pytest.raises(SettingError, match=f"BS='{text}'"):
        getenv("BS", default)


def test_context_reads_text_as_the_environment_is_read():
    with Context(DEFAULT_FLOAT=" half", DEBUG="1", DEV="numpy", TRACK_MATCH_STATS=0):
        assert (Tensor([1.0]).dtype, DEBUG.value, Device.DEFAULT) == (dtypes.half, 1, "NUMPY")
    with pytest.raises(SettingError, match="DEBUG='loud'"):
        Context(DEBUG="loud")
    with pytest.raises(SettingError, match="DEBGU"):
        Context(DEBGU=2)
    with Context(DEFAULT_FLOAT="int8"), pytest.raises(SettingError, match="DEFAULT_FLOAT"):
        Tensor([1.0])


def test_settings_from_the_environment():
    script = "from minigrad import *; x = Tensor([-1.0]); print(x.dtype); x.log().realize()"
    result = python(script, DEFAULT_FLOAT="half", CHECK_NAN="yes", DEV="numpy")
    assert result.stdout == "dtypes.float16\n" and "log makes a NaN at <string>:1" in result.stderr


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "debugging.md").read_text()
    assert [key for key in ContextVar.registry if f"`{key}" not in page] == []


def test_debug_prints_each_kernel_even_on_replay(capsys):
    function, x = TinyJit(lambda x: (x * 3).contiguous().sum()), Tensor([1.0] * 23)
    for _ in range(3):
        function(x)
    GlobalCounters.reset()
    with Context(DEBUG=2):
        assert function(x).item() == 69
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == GlobalCounters.kernel_count == 2 and GlobalCounters.time_sum_s > 0
    assert all(re.search(r"_\w+ .* us .* TFLOP/s .* GB/s", line) for line in lines)


def test_debug_4_prints_source(capsys):
    with Context(DEBUG=4, DEV="CPU"):
        (Tensor([1.0] * 29) * 1.375).realize()
    assert re.search(r"void map_29\(.*1\.375", capsys.readouterr().out, re.DOTALL)


def test_memory_is_counted():
    before = GlobalCounters.mem_used
    x = Tensor.ones(1000).contiguous().realize()
    held = GlobalCounters.mem_used
    del x
    assert held - GlobalCounters.mem_used == 4000 and GlobalCounters.mem_used <= before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_kernels_pass_both_checks(dtype):
    Tensor.manual_seed(0)
    with Context(CHECK_KERNELS=1, CHECK_NAN=1, DEFAULT_FLOAT=dtype), Tensor.train():
        table, keys = nn.Embedding(11, 16), nn.Linear(16, 16)
        optimizer = nn.optim.SGD(nn.state.get_parameters([table, keys]), 0.1)
        x = table(Tensor([[1, 2, 2, 7, 9]])).layernorm()
        loss = x.scaled_dot_product_attention(keys(x), x, is_causal=True).square().mean().backward()
        loss.realize(*optimizer.schedule_step())
    assert 0 < loss.item() < 2


def test_a_wrong_kernel_is_named(monkeypatch):
    def miswritten(*arguments, render=plan.render):
        program = render(*arguments)
        return dataclasses.replace(program, source=program.source.replace("7.625", "7.626"))

    monkeypatch.setattr(plan, "render", miswritten)
    with Context(CHECK_KERNELS=1, DEV="CPU"):
        x = Tensor([1.0] * 31).exp().contiguous()
        y, line = (x * 7.625).contiguous(), this_line()
        with pytest.raises(KernelMismatch, match=f"map_31 on CPU .* 31 of 31 .* {line}"):
            y.sum().realize()


def test_the_line_that_makes_a_nan_is_named():
    with Context(CHECK_NAN=1):
        x = Tensor([4.0, -1.0])
        guarded = (x > 0).where(x.sqrt(), 0)
        assert guarded.tolist() == [2, 0]
        bad, line = ((x > 0).where(x.sqrt(), 1) - 2).log(), this_line()
        with pytest.raises(FloatingPointError, match=f"log makes a NaN at {line}"):
            (bad * 2 + x).sum().realize()
        read, line = Tensor([math.nan]) + 1, this_line()
        with pytest.raises(FloatingPointError, match=f"already holds a NaN is read at {line}"):
            read.realize()
    assert np.isnan((x.log() + 1).numpy()[1])


def test_a_nan_in_a_replayed_backward_pass_names_the_forward_line():
    class Root:
        def __call__(self, x):
            self.line = this_line(), x.square().sqrt()
            return self.line[1]

    layer, calls = Root(), Tensor([0])
    step = TinyJit(lambda x: (calls.assign(calls + 1), *layer(x).sum().gradient(x))[1])
    for _ in range(3):
        step(Tensor([1.0]))
    with Context(CHECK_NAN=1):
        assert [step(Tensor([2.0])).item() for _ in range(3)] == [1] * 3
        with pytest.raises(FloatingPointError, match=rf"{layer.line[0]} \(Root, backward\)"):
            step(Tensor([0.0]))
    assert calls.item() == 7
