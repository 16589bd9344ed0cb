"""Small inputs that have broken similar systems."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minigrad import Device, GlobalCounters, Tensor, TinyJit, Variable, nn


def test_jitted_results_can_be_kept():
    total = TinyJit(lambda x: x.sum())
    kept = [total(Tensor([i, i])) for i in (1, 2, 3)]
    assert [each.item() for each in kept] == [2, 4, 6]


def test_jitted_python_argument():
    add = TinyJit(lambda x, k: x + k)
    assert [add(Tensor([0]), k).item() for k in range(5)] == [0, 1, 2, 3, 4]


def test_jitted_fresh_tensor_in_a_list():
    first = TinyJit(lambda tensors: tensors[0] + 1)
    assert [first([Tensor([i])]).item() for i in range(5)] == [1, 2, 3, 4, 5]


def test_jitted_random_draws():
    draw, runs = TinyJit(lambda: Tensor.rand(4)), []
    for _ in range(2):
        Tensor.manual_seed(3)
        runs.append([tuple(draw().tolist()) for _ in range(5)])
    assert runs[0] == runs[1] and len(set(runs[0])) == 5


def test_jitted_variable_length():
    head, x = TinyJit(lambda x, n: x[:n] + 1), Tensor([1, 2, 3, 4])
    for n in (1, 2, 3, 4) * 3:
        assert head(x, Variable("n", 1, 4).bind(n)).tolist() == [2, 3, 4, 5][:n]


def test_a_computed_tensor_keeps_its_value():
    x = Tensor([1, 2])
    r = x + 10
    x[0] = 9
    assert (x.tolist(), r.tolist()) == ([9, 2], [11, 12])


@pytest.mark.parametrize("realized", [False, True])
def test_equal_tensors_do_not_share_memory(realized):
    first, second = Tensor.zeros(3).contiguous(), Tensor.zeros(3).contiguous()
    if realized:
        Tensor.realize(first, second)
    first[1] = 5
    assert (first.tolist(), second.tolist()) == ([0, 5, 0], [0, 0, 0])


def test_chained_index_assignment():
    t = Tensor.zeros(3, 3)
    t[1][1] += 1
    assert t.tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_stack_6000_tensors():
    stacked = Tensor.stack(*[Tensor([i, -i]) for i in range(6000)])
    assert stacked.tolist() == [[i, -i] for i in range(6000)]


@pytest.mark.slow
def test_more_than_2_to_the_31_elements_in_memory():
    size = 2**31 + 7
    if Device.default.memory_info()[0] < 2 * size or Device.DEFAULT == "NUMPY":
        pytest.skip("needs 4 GiB of free memory and a compiler")
    x = (Tensor.arange(size) % 251).cast("uint8").realize()
    assert x[-1].item() == (size - 1) % 251 == (x[-3:] + 0)[-1].item()
    assert x[Tensor([size - 1])].item() == (size - 1) % 251 and x.max().item() == 250


def test_the_last_of_more_than_2_to_the_31_elements():
    device = "CPU" if Device.DEFAULT == "NUMPY" else None  # the interpreter would store them all
    assert Tensor.arange(2**31 + 7, device=device)[-1].item() == 2**31 + 6
    assert Tensor([1, 2, 3], device).expand(2**30, 3).flatten()[-1].item() == 3


def test_mean_of_70000_float16_ones():
    assert Tensor(np.ones(70000, np.float16)).mean().item() == 1


def test_max_with_nan():
    assert math.isnan(Tensor([1, math.nan]).max().item())
    assert math.isnan(Tensor([math.nan, 1]).max().item())


def test_gradient_of_elu_far_out():
    x = Tensor([100.0], requires_grad=True)
    x.elu().sum().backward()
    assert x.grad.item() == 1


def test_a_lookup_costs_its_rows():
    costs = []
    for rows in (100, 100_000):
        table, ids = Tensor(np.ones((rows, 16), np.float32)), Tensor([3, 99, 3])
        GlobalCounters.reset()
        assert table[ids].numpy().sum() == 48
        costs.append((GlobalCounters.global_mem, GlobalCounters.global_ops))
    assert costs[0] == costs[1] and costs[0][0] <= 2 * 3 * 16 * 4 + 64


@pytest.mark.parametrize("kind", [nn.optim.SGD, nn.optim.AdamW, nn.optim.LAMB])
def test_an_unused_parameter_is_left_alone(kind):
    used, unused = Tensor([1.0]), Tensor([2.0])
    optimizer = kind([used, unused], lr=0.1, weight_decay=0.1)
    with Tensor.train():
        used.square().sum().backward()
        optimizer.step()
    assert used.item() < 1 and unused.item() == 2


def test_a_shared_corrupt_or_read_only_kernel_cache(tmp_path):
    cache, compiler = tmp_path / "cache", tmp_path / "other-cc"
    compiler.write_text('#!/bin/sh\nexec cc "$@"\n')
    compiler.chmod(0o755)
    script = "from minigrad import Tensor; print((Tensor([1.0, 2.0]) * 3).sum().item())"

    def run(count=1, **settings):
        settings = {**os.environ, "MINIGRAD_CACHE": str(cache), **settings}
        command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
        started = [
            subprocess.Popen(command, cwd=root, env=settings, stdout=subprocess.PIPE, text=True)
            for _ in range(count)
        ]
        assert [each.communicate()[0] for each in started] == ["9.0\n"] * count

    run(2)
    for file in (each for each in cache.rglob("*") if each.is_file()):
        file.write_bytes(file.read_bytes()[::-1])
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)
    run()
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o755)
    run(CC=str(compiler))
