"""Long runs, large graphs, interruptions and threads."""

import cProfile
import gc
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minigrad import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, nn
from minigrad.engine import execute, plan
from minigrad.engine.realize import Schedule


def trainer():
    layer, average = nn.Linear(4, 4), Tensor.zeros(4)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer))

    @Tensor.train()
    def step(x, position):
        optimizer.zero_grad()
        output = layer(x[position]).dropout(0.1)
        average.assign(average * 0.9 + output.detach() * 0.1)
        loss = output.square().mean().backward()
        return loss.realize(average, *optimizer.schedule_step())

    return step


@pytest.mark.parametrize(
    "jit, steps", [(TinyJit, 10_000), (lambda step: step, 1_000)], ids=["jitted", "plain"]
)
def test_memory_stays_flat(jit, steps):
    step, position, levels = jit(trainer()), Variable("position", 0, 1), []
    for count in (steps // 10, steps):
        for i in range(count):
            loss = step(Tensor(np.ones((2, 4), np.float32)), position.bind(i % 2))
        assert np.isfinite(loss.item())
        gc.collect()
        levels.append((GlobalCounters.mem_used, sys.getallocatedblocks()))
    assert levels[1][0] <= levels[0][0] and levels[1][1] - levels[0][1] < steps / 2


def stacked(count):
    return [Tensor.stack(*[Tensor([1.0, 2.0]) * 2 for _ in range(count)])]


def unstacked(count):
    x = Tensor(np.ones((count, 2), np.float32))
    return sum(row.square().sum() for row in x).gradient(x)


def chain(count):
    x = first = Tensor([1.0, 2.0])
    for _ in range(count):
        x = (x * 1.5).sin()
    return [x, *x.sum().gradient(first)]


def layers(count):
    x = Tensor(np.ones((8, 32), np.float32))
    weights = [Tensor(np.ones((32, 32), np.float32)) for _ in range(count // 10)]
    optimizer = nn.optim.LAMB(weights)
    for weight in weights:
        x = (x + (x @ weight).relu()).layernorm()
    with Tensor.train():
        return [x.sum().backward(), *optimizer.schedule_step()]


def writes(count):
    x = Tensor(np.ones(8, np.float32))
    for i in range(count // 3):
        x[i % 8] += x[(i + 3) % 8]
    return [x]


def kept(count):
    x = Tensor([1.0, 2.0])
    return [x * 2 for _ in range(3 * count)]


GRAPHS = [stacked, unstacked, chain, layers, writes, kept]


def schedule_afresh(graph, count):
    """The seconds that scheduling takes, once the graph is built."""
    with pytest.MonkeyPatch.context() as patch, Context(DEV="NUMPY"):
        patch.setattr(plan, "_plans", plan.RecentCache(0))
        cells = [tensor._cell for tensor in graph(count) if not tensor._cell.realized]
        gc.collect()
        start = time.process_time()
        assert Schedule(cells)
        return time.process_time() - start


@pytest.mark.parametrize("graph", GRAPHS)
def test_ten_times_the_graph_takes_at_most_twelve_times_the_calls(graph):
    calls = []
    for count in (60, 600):
        with cProfile.Profile() as profile:
            schedule_afresh(graph, count)
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[1] <= 12 * calls[0]


@pytest.mark.slow
@pytest.mark.parametrize("graph", GRAPHS)
def test_ten_times_the_graph_takes_at_most_twelve_times_as_long(graph):
    """The smaller one must not fit in the processor's cache either."""
    small = np.median([schedule_afresh(graph, 1000) for _ in range(3)])
    assert any(schedule_afresh(graph, 10_000) <= 12 * small for _ in range(3))


def test_very_deep_chains():
    with Context(DEV="NUMPY"):
        x = first = Tensor([0.0, 1.0])
        view = Tensor([[0, 1], [2, 3]])
        for _ in range(3000):
            x, view = x + 1, view.T[::-1]
        assert x.sum().gradient(first)[0].tolist() == [1, 1] and x.tolist() == [3000, 3001]
        assert (view + 0).tolist() == [[0, 1], [2, 3]]
    for _ in range(50_000):
        x = -x
    del x  # freeing must not recurse either


@pytest.mark.parametrize("jit", [TinyJit, lambda step: step], ids=["jitted", "plain"])
def test_ctrl_c_never_leaves_an_update_half_done(jit):
    first, second = Tensor([0]), Tensor([0, 0])

    @jit
    def step():
        Tensor.realize(first.assign(first + 1), second.assign(second + 1))

    def interrupt(step, pointers, run):
        run()
        signal.raise_signal(signal.SIGINT)

    for _ in range(3):
        step()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(execute, "observers", [interrupt])
        step()
    step()
    assert (first.tolist(), second.tolist()) == ([5], [5, 5])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
def test_ctrl_c_at_any_moment_leaves_the_process_usable():
    """It is raised at each Python call in turn, through a real signal."""

    def interrupted(work, moment):
        def count(frame, event, argument):
            nonlocal moment
            moment -= event == "call"
            if moment == 0:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(count)
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return moment <= 0

    with Context(DEV="NUMPY"):
        for calls in range(3):
            for moment in range(1, 100_000):
                count = Tensor([0])
                step = TinyJit(lambda count=count: count.assign(count + 1) * 2)
                for _ in range(calls):
                    step()
                if not interrupted(step, moment):
                    break
                reached = count.item()
                assert reached in (calls, calls + 1)
                assert [step().item() // 2 - reached for _ in range(3)] == [1, 2, 3]
            assert moment > 20


@pytest.mark.parametrize("jit", [TinyJit, lambda step: step], ids=["jitted", "plain"])
def test_running_out_of_memory_loses_nothing(jit):
    weight = Tensor([1.0, 2.0])
    step = jit(lambda size: weight.expand(size, 2).contiguous()[-1] + 1)
    reader = weight * 10
    for _ in range(3):
        with pytest.raises(MemoryError, match="TiB|bytes|GiB"):
            step(1 << 44).realize(weight.assign(weight + 0))
    assert [step(3).tolist() for _ in range(3)] == [[2, 3]] * 3 and reader.tolist() == [10, 20]


def test_several_threads_realize_at_once():
    shared, device = Tensor.arange(8).float().exp2(), Device.DEFAULT
    scale = TinyJit(lambda x: x * shared)

    def work(number):
        own = Tensor([float(number)] * 8, device, requires_grad=True)
        for _ in range(20):
            (own * shared).sum().backward()
            assert scale(own.detach()).tolist() == [number * 2.0**i for i in range(8)]
            own.grad.realize()
        return own.grad.tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(8))) == [[20 * 2.0**i for i in range(8)]] * 8
    finally:
        sys.setswitchinterval(interval)
