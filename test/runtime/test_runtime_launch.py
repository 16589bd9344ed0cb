"""Launches and graphs on every backend, the CPU's threads, and the compile cache."""

import dataclasses
import os
import shutil
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.handwritten import c, cuda, python, run

from minigrad.device import Device
from minigrad.dtype import dtypes
from minigrad.helpers import Context, SettingError
from minigrad.runtime.backend import Launch
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cache import DiskCache
from minigrad.runtime.cpu.compiler import CCompiler
from minigrad.runtime.errors import CompileError
from minigrad.runtime.loader import Loader

ADD = c("a[i] += b[i];", grid=1000)
VALUES = np.arange(1000, dtype=np.float32)
SCRIPT = """
    import numpy as np
    from minigrad.device import Device
    from support.handwritten import c, run
    ones = np.ones(64, np.float32)
    def double():
        return run(Device["CPU"], c("a[i] += b[i];", grid=64), ones, ones).sum()
"""


@pytest.fixture(params=["CPU", "CUDA"])
def adder(request):
    if request.param == "CPU":
        return Device["CPU"], ADD
    program = cuda("a[blockIdx.x] += b[blockIdx.x];", grid=1000)
    return Device[request.getfixturevalue("gpu")], program


def test_a_graph_replays_and_rebinds(adder):
    backend, add = adder
    x, y, z, other = (Buffer.from_host(backend, VALUES) for _ in range(4))
    nothing = dataclasses.replace(add, grid=(0, 1, 1))
    steps = [(add, y, x), (nothing, x, x), (add, z, y)]
    graph = backend.graph([Launch(p, [a.address, b.address]) for p, a, b in steps])
    graph.replay()
    graph.rebind(2, [other.address, y.address])
    backend.write(x.address, 10 * VALUES)
    assert 0 < backend.measure(graph.replay) < 5
    assert [each.read(np.float32, (1000,))[999] / 999 for each in (y, z, other)] == [12, 3, 13]
    with pytest.raises(ValueError, match="takes 2 pointers, got 1"):
        graph.rebind(0, [x.address])
    backend.graph([]).replay()


def test_several_threads_share_a_device(adder):
    backend, add = adder

    def accumulate(scale):
        total, step = (Buffer.from_host(backend, scale * VALUES) for _ in range(2))
        for _ in range(99):
            backend.launch(add, [total.address, step.address])
        return (total.read(np.float32, (1000,)) == 100 * scale * VALUES).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(accumulate, range(8)))


@pytest.mark.gpu
def test_small_writes_keep_their_order_and_do_not_wait():
    backend = Device["CUDA"]
    slow = cuda("for (long long t = clock64(); clock64() - t < 20000000;) {} a[0] += b[0];")
    total, step = (Buffer.from_host(backend, np.zeros(1, np.float32)) for _ in range(2))
    graph = backend.graph([Launch(slow, [total.address, step.address])])
    graph.replay()
    backend.synchronize()
    value, start = np.zeros(1, np.float32), time.perf_counter()
    for value[0] in range(10):
        backend.write(step.address, value)
        graph.replay()
    queued = time.perf_counter() - start
    assert total.read(np.float32, ()) == 45
    assert queued < (time.perf_counter() - start) / 4


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("items", [1, 3, 57, 1000])
def test_each_work_item_runs_once(threads, items):
    total, step = (Buffer.from_host(Device["CPU"], each) for each in (0 * VALUES, VALUES + 1))
    launch = Launch(dataclasses.replace(ADD, grid=(items, 1, 1)), [total.address, step.address])
    with Context(THREADS=threads):
        Device["CPU"].graph([launch] * 2000).replay()
    assert (total.read(np.float32, (1000,)) == 2000 * (VALUES + 1) * (VALUES < items)).all()


def test_threads_work_side_by_side_with_their_own_aligned_scratch():
    body = """
        *(volatile long *)(scratch + 99992) = i;
        __atomic_add_fetch(b, 1, __ATOMIC_SEQ_CST);
        for (long spin = 0; *(volatile int *)b < 5 && spin < 20000000000; spin++) {}
        a[i] = *b == 5 && *(volatile long *)(scratch + 99992) == i && (long)scratch % 256 == 0;
    """
    program = c(body, [dtypes.int32] * 2, grid=5, scratch_bytes=100_000)
    with Context(THREADS=5):
        assert run(Device["CPU"], program, *np.zeros((2, 5), np.int32)).all()


def test_bad_cpu_launches_are_errors():
    cpu = Device["CPU"]
    with pytest.raises(MemoryError, match="scratch"):
        run(cpu, dataclasses.replace(ADD, scratch_bytes=1 << 55), VALUES, VALUES)
    with Context(THREADS=0), pytest.raises(SettingError, match="THREADS=0"):
        run(cpu, ADD, VALUES, VALUES)
    with pytest.raises(CompileError, match=r"(?s)could not compile kernel.*missing"):
        cpu.prepare([c("missing();"), c("a[i] = 1;")])
    assert (run(cpu, ADD, VALUES, VALUES) == 2 * VALUES).all()


def test_kernels_call_the_maths_library_and_keep_nan():
    program = c("a[i] = b[i] != b[i] ? 7 : __builtin_erff(b[i]) + __builtin_logf(b[i]);", grid=2)
    x = np.array([np.nan, 1], np.float32)
    np.testing.assert_allclose(run(Device["CPU"], program, x, x), [7, 0.8427008], rtol=1e-6)


def test_a_forked_child_has_working_threads():
    script = """
    import os
    print(double(), flush=True)
    if os.fork() == 0:
        print(double(), len(os.listdir("/proc/self/task")), flush=True)
        os._exit(0)
    os.wait()
    """
    assert python(SCRIPT + script, THREADS="3").stdout.split() == ["128.0", "128.0", "3"]


def test_equal_sources_share_one_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    loader = Loader(CCompiler(), lambda program, binary: object())
    twins = [c("a[i] = 2;"), c("a[i] = 2;", grid=5)]
    loader.prepare([*twins, ADD])
    assert loader[twins[0]] is loader[twins[1]] is not loader[ADD]
    assert len(list(tmp_path.glob("kernels/*"))) == 2


def test_compiles_that_were_started_are_awaited_and_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    compiled = []

    def build(program):
        compiled.append(threading.current_thread())
        if program is not ADD:
            raise CompileError("refused")
        return b"built"

    compiler = types.SimpleNamespace(key=lambda each: each.source, compile=build)
    bad, loader = c("?"), Loader(compiler, lambda program, binary: binary)
    for program in (bad, ADD, ADD):
        loader.start(program)
    assert loader[ADD] == b"built"
    with pytest.raises(CompileError, match="refused"):
        loader.prepare([bad])
    assert len(compiled) == 2 and threading.current_thread() not in compiled


def test_the_cache_survives_damage_and_notices_a_new_compiler(tmp_path):
    compiler, runs = tmp_path / "compiler", tmp_path / "runs"
    compiler.write_text(f'#!/bin/sh\necho >> {runs}\nexec {shutil.which("cc")} "$@"\n')
    compiler.chmod(0o755)

    def compiles(cache=tmp_path / "cache"):
        runs.write_text("")
        result = python(
            SCRIPT + "\n    print(double())", MINIGRAD_CACHE=str(cache), CC=str(compiler)
        )
        assert (result.stdout, result.stderr) == ("128.0\n", "")
        return len(runs.read_text())

    with ThreadPoolExecutor() as pool:  # two processes fill one cache
        for racer in [pool.submit(compiles) for _ in range(2)]:
            racer.result()
    assert compiles() == 0
    truncated, flipped = tmp_path.glob("cache/kernels/*")
    os.truncate(truncated, 100)
    flipped.write_bytes(flipped.read_bytes().replace(b"ELF", b"ELG"))
    assert (compiles(), compiles()) == (2, 0)
    compiler.write_text(compiler.read_text() + "# a new release\n")
    assert compiles() == 2
    assert compiles(cache=compiler / "not a folder") == 2


def test_a_cache_entry_belongs_to_its_key(tmp_path, monkeypatch):
    monkeypatch.delenv("MINIGRAD_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = DiskCache("things")
    cache.put("empty", b"")
    cache.put("full", b"value")
    assert [cache.get(key) for key in ("empty", "full", "other")] == [b"", b"value", None]
    shutil.copy(*sorted(tmp_path.glob("minigrad/things/*"), key=os.path.getsize))
    assert cache.get("full") is None


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler -O1")
    with pytest.raises(CompileError, match="no-such-compiler.*apt install gcc"):
        CCompiler().key(ADD)


def test_the_cache_drops_what_has_not_been_used(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    cache, value = DiskCache("things", most_bytes=100_000), bytes(2000)
    cache.put("wanted", value)
    for number in range(300):
        cache.put(str(number), value)
        assert cache.get("wanted") == value
    assert cache.get("0") is None and cache.get("299") == value
    assert 90_000 < sum(each.stat().st_size for each in tmp_path.glob("things/*")) < 150_000
