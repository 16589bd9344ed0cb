"""The CUDA backend and the real bindings, over a stand-in for the driver's library."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.handwritten import cuda, python, triton

from minigrad import Tensor, TinyJit, distributed
from minigrad.codegen.program import Target
from minigrad.device import Device
from minigrad.runtime.backend import Launch
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cuda import versions
from minigrad.runtime.cuda.backend import CUDABackend
from minigrad.runtime.errors import CompileError, DeviceError

DEFAULT = "from minigrad.device import Device; print(Device.DEFAULT, Device.DEFAULT)"
PLAIN = cuda("a[0] = b[0];", grid=3, threads=64, scratch_bytes=65536)
DESCRIPTOR = """
    rows = tl.make_tensor_descriptor(b, [16, 16], [16, 1], [16, 16])
    tl.store(a, tl.sum(rows.load([0, 0])))
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "support" / "emulator_driver.c"
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
    subprocess.run(["cc", *flags, source, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
    (folder / "nvidia/nccl/lib").mkdir(parents=True)
    (folder / "nvidia/nccl/lib/libnccl.so.2").symlink_to(folder / "libcuda.so.1")
    return functools.partial(python, LD_LIBRARY_PATH=str(folder))


def calls():
    """What the driver was asked for since the last look."""
    log = (ctypes.c_char * (1 << 20)).in_dll(ctypes.CDLL("libcuda.so.1"), "driver_log")
    lines, log.value = log.value.decode().splitlines(), b""
    return lines


def log_arguments(count):
    ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "logged_arguments").value = count


def check_memory():
    backend = Device[None]
    assert backend.name == "CUDA" and backend.target == Target("cuda", 132, 90, 232448)
    assert backend.memory_info() == (1 << 29, 1 << 30)
    for count in (0, 3, 20_000, 10_000_001):
        values = np.arange(count, dtype=np.int32)
        source, copy = Buffer.from_host(backend, values), Buffer(backend, values.nbytes)
        backend.copy(copy.address, source.address, values.nbytes)
        assert calls() == []  # no write waits for the stream
        assert (copy.read(np.int32, (count,)) == values).all()
        calls()
    later = functools.partial(backend.write, copy.address, np.full(3, -1, np.int32))
    for expected in ([0, 1, 2], [-1, -1, -1]):
        assert copy.read(np.int32, (3,), later).tolist() == expected
        assert calls() == []  # it waits for its own copy, not for the stream
    del source, copy, later
    with pytest.raises(MemoryError, match="CUDA .* 2.00 GiB.* 512.00 MiB of 1.00 GiB is free"):
        backend.allocate(2 << 30)
    assert calls() == ["synchronize", "free"] * 3


def check_launches():
    backend = Device["CUDA"]
    with ThreadPoolExecutor() as pool:
        pool.submit(backend.launch, PLAIN, [256, 1 << 47]).result()
    assert calls() == [f"launch kernel 3x1x1 64 65536 256 {1 << 47}"]
    assert backend.measure(lambda: backend.launch(PLAIN, [0, 0])) == 0.25
    assert [line.split()[1] for line in calls()] == ["delay", "kernel"]
    with pytest.raises(DeviceError, match=r"\(1, 70000, 1\).*cuLaunchKernel.*INVALID_VALUE"):
        backend.launch(dataclasses.replace(PLAIN, grid=(1, 70000, 1)), [0, 0])
    with pytest.raises(CompileError, match="300000 bytes of shared memory"):
        backend.prepare([dataclasses.replace(PLAIN, scratch_bytes=300_000)])

    log_arguments(4)
    program = triton(DESCRIPTOR, grid=5)
    backend.launch(program, [256, 512])
    graph = backend.graph([Launch(program, [256, 512])] * 2)
    graph.rebind(1, [256, 512])
    arguments = [list(map(int, line.split()[-4:])) for line in calls() if "kernel" in line]
    assert all(each[:2] == [256, 512] and each[2] and not each[3] for each in arguments)
    _, first, second, rebound = (each[2] for each in arguments)
    assert abs(first - second) >= 5 * 128 and rebound == second


def check_graphs():
    backend = Device["CUDA"]
    early = dataclasses.replace(PLAIN, dependent_launch=True)
    empty = dataclasses.replace(PLAIN, grid=(0, 1, 1))
    graph = backend.graph([Launch(each, [1, 2]) for each in (early, early, empty, PLAIN)])
    graph.rebind(3, [3, 4])
    graph.replay()
    del graph
    node = "node kernel 3x1x1 64 65536 1 2"
    hopper = backend.target.capability == 90 and "RELEASE" not in os.environ
    assert calls() == [
        node,
        *([node, "programmatic 1 2"] if hopper else ["edge 1 2", node]),
        *["edge 2 3", node, "upload"],
        *["3 becomes kernel 3x1x1 64 65536 3 4", "replay", "destroy"],
    ]
    backend.graph([]).replay()
    assert calls() == ["destroy"]


def check_early_starts():
    def edges(changes):
        first, second = (Tensor.empty(256, 256).realize() for _ in range(2))
        x = Tensor.empty(256).realize()

        @TinyJit
        def step():
            (first if changes else second).assign(x.expand(256, 256)).realize()
            return first @ (second @ x).contiguous()

        step(), calls(), step()
        return [line.split()[0] for line in calls() if line.startswith(("edge", "programmatic"))]

    # A product loads its matrix before it waits, so it must not start beside the writer.
    assert edges(changes=True) == ["programmatic", "edge"]
    assert edges(changes=False) == ["edge", "programmatic"]

    for resident in (1, 2, 3):
        Device["CUDA"].launch(
            dataclasses.replace(PLAIN, scratch_bytes=0, resident=resident), [1, 2]
        )
        taken = int(calls()[-1].split()[4]) + 1024  # the driver keeps that much for each block
        assert (228 << 10) // taken == resident


def check_nccl():
    sys.path.insert(0, os.environ["LD_LIBRARY_PATH"])  # ahead of any real wheel
    group = distributed.init()
    assert group.transport == "nccl"
    step = TinyJit(lambda x: group.broadcast(group.all_gather(group.all_reduce(x) + 1)) * 2)
    inputs = [Tensor(np.ones(3, np.float16)) for _ in range(3)]
    step(inputs[0])
    plain = ["all_reduce 3 of type 6", "all_gather 6 of type 1", "broadcast 6 of type 1"]
    assert [line for line in calls() if "type" in line] == plain
    step(inputs[1])
    log = calls()
    assert [line for line in log if "captured" in line] == [f"{x} captured" for x in plain]
    assert log.count("child") == 3 and log.count("upload") == 1 and "edge 4 5" in log
    assert not any("programmatic" in line for line in log)  # only a kernel can signal early
    step(inputs[2])
    assert [line for line in calls() if "becomes" not in line] == ["replay"]
    group.reduce_scatter(inputs[0]).realize()
    assert "reduce_scatter 3 of type 6" in calls()


def check_sharing():
    ours = int(Device["CUDA"].driver.stream)
    x = Tensor(np.arange(8, dtype=np.float32))
    calls()
    capsule = x.__dlpack__(stream=7)
    assert calls() == [f"7 waits for {ours}"]
    about = x[2:].__cuda_array_interface__
    assert "synchronize" in calls()
    y = Tensor.from_cuda_array(SimpleNamespace(__cuda_array_interface__={**about, "stream": 9}))
    assert calls() == [f"{ours} waits for 9"]
    assert y.tolist() == [2, 3, 4, 5, 6, 7] and y._cell.node.buffer.address % 16 == 0
    assert Tensor.from_dlpack(capsule).tolist() == x.tolist()


def check_pycuda():
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the functions that are called
    check_memory()
    backend = Device["CUDA"]
    assert type(backend.driver).__name__ == "PyCUDADriver"
    program = triton(DESCRIPTOR, grid=5)
    graph = backend.graph([Launch(PLAIN, [1, 2]), Launch(program, [256, 512])])
    graph.rebind(0, [3, 4])
    with ThreadPoolExecutor() as pool:
        pool.submit(graph.replay).result()
    first, second = calls()
    assert first == "16 bytes launch kernel 3x1x1 64 65536 3 4"
    assert second.startswith("32 bytes launch kernel 5x1x1 128") and second.endswith(" 256 512")
    assert backend.measure(graph.replay) == 0.25
    with pytest.raises(DeviceError, match=r"\(1, 70000, 1\).*cuLaunchKernel"):
        backend.launch(dataclasses.replace(PLAIN, grid=(1, 70000, 1)), [0, 0])


def check_gpuarray():
    sys.setdlopenflags(os.RTLD_LAZY)
    import pycuda.autoprimaryctx  # noqa: F401
    from pycuda.gpuarray import GPUArray, to_gpu

    theirs = to_gpu(np.zeros(3, np.float32))
    borrowed, ours = Tensor.from_cuda_array(theirs), Tensor(np.zeros(3, np.float32))
    about = ours.__cuda_array_interface__
    lent = GPUArray(about["shape"], about["typestr"], gpudata=about["data"][0], base=ours)
    theirs.set(np.float32([1, 2, 3]))
    lent.set(theirs.get() * 2)
    assert (borrowed.tolist(), ours.tolist()) == ([1, 2, 3], [2, 4, 6])


def test_nccl_calls_are_recorded_in_the_graph(with_driver):
    pytest.importorskip("mpi4py")
    assert with_driver(f"import {__name__} as t; t.check_nccl()").stderr == ""


def test_sharing_orders_the_streams(with_driver):
    assert with_driver(f"import {__name__} as t; t.check_sharing()").stderr == ""


def test_pycuda_as_the_driver(with_driver):
    pytest.importorskip("pycuda")
    script = f"import {__name__} as t; t.check_pycuda(); t.check_gpuarray()"
    assert with_driver(script, CUDA_DRIVER="pycuda").stderr == ""


def test_memory_launches_and_graphs(with_driver):
    script = f"import {__name__} as t; t.check_memory(); t.check_graphs(); t.check_launches()"
    assert with_driver(script).stderr == ""


def test_which_kernels_start_early_and_how_many_fit(with_driver):
    with_driver(f"import {__name__} as t; t.check_early_starts()")


def test_graphs_before_hopper_have_plain_edges(with_driver):
    assert with_driver(f"import {__name__} as t; t.check_graphs()", FAKE_MAJOR="8").stderr == ""


def test_graphs_on_a_driver_before_12_3_have_plain_edges(with_driver):
    script = f"""
        import os, {__name__} as t
        t.Device["CUDA"].driver.release = t.versions.driver_version(int(os.environ["RELEASE"]))
        t.check_graphs()
    """
    assert with_driver(script, RELEASE="12020").stderr == ""


@pytest.mark.parametrize(
    "driver, nvrtc, release, capability, advice",
    [
        ((13, 0), (13, 5), (3, 9), 90, None),
        ((12, 2), (12, 9), (3, 6), 100, None),
        ((12, 8), (12, 9), (3, 8), 90, None),
        ((12, 8), (12, 9), (3, 9), 80, None),
        ((12, 8), (12, 9), (3, 9), 90, "Triton 3.9 compiles for sm_90 with CUDA 13.*cuda12"),
        ((12, 8), (13, 5), (3, 6), 90, "pip uninstall nvidia-cuda-nvrtc`"),
    ],
)
def test_compilers_must_suit_the_driver(driver, nvrtc, release, capability, advice):
    with pytest.raises(CompileError, match=advice) if advice else contextlib.nullcontext():
        versions.check_compilers(driver, nvrtc, release, capability)


@pytest.mark.parametrize("release", ["3.5", "3.10"])
def test_an_untested_triton_is_refused(with_driver, tmp_path, release):
    (tmp_path / "triton.py").write_text(f"__version__ = '{release}.0'")
    result = with_driver(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {DEFAULT}")
    assert result.stdout == "CPU CPU\n"
    assert f"Triton {release} is installed, and minigrad is tested with 3.6 to 3.9" in result.stderr


def test_a_warm_start_runs_no_compiler(with_driver, tmp_path):
    script = f"""
        import subprocess, sys, {__name__} as t
        from cuda.bindings import nvrtc
        {{}}
        t.Device["CUDA"].prepare([t.PLAIN, t.triton(t.DESCRIPTOR)])
        print("triton" in sys.modules)
    """
    for sabotage in ("", "subprocess.Popen = nvrtc.nvrtcCreateProgram = None"):
        folders = {"MINIGRAD_CACHE": str(tmp_path / "cache"), "TRITON_HOME": str(tmp_path)}
        assert with_driver(script.format(sabotage), **folders).stdout == "False\n"
    assert [each.name for each in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize(
    "hidden, settings, advice",
    [
        ("cuda.bindings", {}, 'pip install ".[cuda]"'),
        ("triton", {}, "needs the triton package"),
        ("nothing", {"FAKE_VERSION": "11080"}, "update the driver"),
        ("nothing", {"FAKE_MAJOR": "7"}, "sm_80 or later"),
    ],
)
def test_an_unusable_gpu_falls_back_with_one_warning(with_driver, hidden, settings, advice):
    result = with_driver(f"import sys; sys.modules[{hidden!r}] = None; {DEFAULT}", **settings)
    assert result.stdout == "CPU CPU\n"
    assert result.stderr.count(advice) == 1


def test_a_driver_without_a_gpu_falls_back_quietly(with_driver):
    result = with_driver(DEFAULT, FAKE_GPUS="0")
    assert (result.stdout, result.stderr) == ("CPU CPU\n", "")


def test_a_missing_driver_says_what_to_install(monkeypatch):
    def refuse(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.raises(DeviceError, match="no NVIDIA driver.*install"):
        CUDABackend("CUDA")
