"""Forks, Ctrl-C and long lives."""

import gc
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.handwritten import c, python, run

from minigrad import Device, GlobalCounters, Tensor, TinyJit
from minigrad.runtime.backend import Launch
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cpu import backend as cpu

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_forked_workers_draw_their_own_numbers_unless_seeded(tmp_path):
    script = f"""
        import multiprocessing
        from minigrad import Tensor, nn

        def draw():
            return tuple(Tensor.rand(4).tolist())

        def in_worker():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(draw)

        assert len({{draw(), in_worker(), in_worker(), in_worker(), draw()}}) == 5
        trainer = nn.training.Trainer(nn.optim.SGD([Tensor([1.0])]))
        trainer.save("{tmp_path}/run")
        trainer.load("{tmp_path}/run")
        assert in_worker() != in_worker()
        Tensor.manual_seed(1)
        assert in_worker() == draw()
    """
    python(script, DEV="CPU")


@pytest.mark.parametrize("work", ["(x @ x).realize()", "with lock: done.wait()"])
def test_a_fork_while_another_thread_realizes(work, tmp_path):
    script = f"""
        import os, signal, threading, time
        from minigrad import Tensor
        from minigrad.engine import forking
        from minigrad.engine.cell import lock

        forking._PATIENCE_SECONDS = {0.05 if "lock" in work else 30}
        x, done = Tensor.ones(256, 256).contiguous().realize(), threading.Event()

        def work():
            while not done.is_set():
                {work}

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        for _ in range(8):
            time.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit((Tensor([1.0]) + 2).item() != 3)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        thread.join()
    """
    python(script, DEV="CPU", MINIGRAD_CACHE=str(tmp_path))


def test_ctrl_c_stops_a_jitted_loop_every_time():
    step, x = TinyJit(lambda x: x + 1), Tensor([1.0], "CPU")
    for _ in range(3):
        x = step(x)
    gc.collect()
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()  # hypothesis leaves one, in which Python would swallow an interrupt
    previous, lost = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT)), 0
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 1e-3, 1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                end = time.perf_counter() + 0.1
                while time.perf_counter() < end:
                    step(x)
                lost += 1
            except KeyboardInterrupt:
                pass
    finally:
        signal.signal(signal.SIGALRM, previous)
        gc.callbacks.extend(callbacks)
    assert not lost and step(x).item() == 5


def test_ctrl_c_while_a_large_buffer_goes_back(monkeypatch):
    backend, before = Device["CPU"], GlobalCounters.mem_used
    buffers = [Buffer.from_host(backend, np.zeros(2 << 20, np.uint8))]
    monkeypatch.setattr(
        backend.allocator, "enforce_limit", lambda: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        buffers.clear()
        time.sleep(0.01)
    assert GlobalCounters.mem_used <= before


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


@linux
def test_kernels_are_unloaded_and_come_back(monkeypatch):
    monkeypatch.setattr(cpu._functions, "capacity", 4)
    backend, zero = Device["CPU"], np.zeros(1, np.float32)
    programs = [c(f"a[0] = {number};") for number in range(24)]
    out = Buffer.from_host(backend, zero)
    graph = backend.graph([Launch(programs[7], [out.address] * 2)])
    backend.prepare(programs)
    before = mappings()
    for number, program in enumerate(programs * 2):
        assert run(backend, program, zero, zero)[0] == number % 24
    assert mappings() < before + 24
    graph.replay()
    assert out.read(np.float32, (1,))[0] == 7


@linux
@pytest.mark.slow
def test_more_kernels_than_a_process_has_mappings(monkeypatch, tmp_path):
    backend, one = Device["CPU"], np.ones(1, np.float32)
    binary = cpu.CCompiler().compile(c("a[0] += b[0];"))
    backend.launch(c(""), [0, 0])
    # One binary stands for all, which spares the compiler. Each load is a library of its own.
    monkeypatch.setattr(
        "minigrad.runtime.loader.binaries", lambda _, wanted: [(key, binary) for key in wanted]
    )
    programs = [c(f"a[0] += b[0]; /* {number} */") for number in range(40_000)]
    assert all(run(backend, program, one, one)[0] == 2 for program in programs)
