"""Hand-written GPU kernels, which must behave alike on a GPU and on the emulator."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
from support.handwritten import cuda, run, triton

from minigrad.codegen.program import Program
from minigrad.device import Device
from minigrad.dtype import dtypes
from minigrad.runtime.backend import Launch
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cuda.compiler import compile_cubin
from minigrad.runtime.cuda.tensor_maps import MAP_ALIGNMENT, MAP_PADDING
from minigrad.runtime.errors import CompileError

RANDOM = np.random.default_rng(0)

ROW_SUMS = """
    __shared__ float partial[4];
    extern __shared__ __align__(16) float staged[];
    ((float4 *)staged)[threadIdx.x] = __ldg((const float4 *)b + blockIdx.x * 128 + threadIdx.x);
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < 4; i++) sum += staged[i * blockDim.x + 127 - threadIdx.x];
    for (int flip = 16; flip; flip /= 2) sum += __shfl_xor_sync(~0u, sum, flip);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) a[blockIdx.x] = partial[0] + partial[1] + partial[2] + partial[3];
"""
DESCRIPTOR_DOT = """
    left = tl.make_tensor_descriptor(b, [100, 136], [136, 1], [64, 64])
    right = tl.make_tensor_descriptor(c, [136, 64], [64, 1], [64, 64])
    result = tl.make_tensor_descriptor(a, [100, 64], [64, 1], [64, 64])
    for tile in tl.range(tl.program_id(0), 2, tl.num_programs(0), flatten=True):
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, 136, 64):
            total = tl.dot(left.load([tile * 64, k]), right.load([k, 0]), total)
        result.store([tile * 64, 0], total.to(tl.bfloat16))
"""


@pytest.fixture
def backend(gpu):
    return Device[gpu]


def test_shared_memory_and_shuffles(backend):
    rows = RANDOM.standard_normal((5, 512), np.float32)
    program = cuda(ROW_SUMS, grid=5, threads=128, scratch_bytes=64 << 10)
    sums = run(backend, program, np.zeros(5, np.float32), rows)
    np.testing.assert_allclose(sums, rows.sum(1, np.float64), atol=1e-4)


def test_warp_operations_and_atomics(backend):
    body = """
        int lane = threadIdx.x, sum = lane;
        for (int step = 1; step < 8; step *= 2) {
            int lower = __shfl_up_sync(~0u, sum, step, 8);
            if (lane % 8 >= step) sum += lower;
        }
        a[lane] = sum;
        a[32 + lane] = __shfl_sync(~0u, lane, 3, 16) + __shfl_down_sync(~0u, lane, 1);
        if (lane < 16) a[64] = __ballot_sync(0xffff, lane % 2);
        atomicAdd(a + 65, lane);
        atomicMax(a + 66, lane);
    """
    program = cuda(body, [dtypes.int32], threads=32)
    lanes = np.arange(32)
    shuffled = lanes // 16 * 16 + 3 + np.minimum(lanes + 1, 31)
    expected = [*lanes.reshape(4, 8).cumsum(1).flat, *shuffled, 0xAAAA, 496, 31]
    assert run(backend, program, np.zeros(67, np.int32)).tolist() == expected


def test_one_struct_of_many_pointers(backend):
    program = cuda(
        "if (threadIdx.x) atomicAdd(table.all[0], *table.all[threadIdx.x]);",
        [dtypes.int32] * 480,
        threads=480,
        prelude="struct Table { int *all[480]; };",
        parameters="const __grid_constant__ Table table",
    )
    arrays = [np.array([value], np.int32) for value in range(480)]
    assert run(backend, program, *arrays) == sum(range(480))


def test_descriptor_dot_in_bfloat16_alone_and_in_a_graph(backend):
    program = triton(DESCRIPTOR_DOT, [dtypes.bfloat16] * 3, grid=2, stages=3)
    lefts = RANDOM.integers(-9, 9, (3, 100, 136)).astype(ml_dtypes.bfloat16)
    right = RANDOM.integers(-9, 9, (136, 64)).astype(ml_dtypes.bfloat16)
    expected = (lefts.astype(np.float32) @ right.astype(np.float32)).astype(ml_dtypes.bfloat16)
    assert (run(backend, program, np.zeros_like(expected[0]), lefts[0], right) == expected[0]).all()

    shared = Buffer.from_host(backend, right)
    pairs = [(Buffer(backend, 100 * 64 * 2), Buffer.from_host(backend, each)) for each in lefts]
    launches = [Launch(program, [out.address, x.address, shared.address]) for out, x in pairs]
    backend.graph(launches).replay()
    for (out, _), wanted in zip(pairs, expected, strict=True):
        assert (out.read(ml_dtypes.bfloat16, (100, 64)) == wanted).all()


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16])
def test_half_casts_and_arithmetic_round_to_nearest_even(backend, dtype):
    body = f"""
        i = tl.arange(0, 1024)
        x = tl.load(b + i).to(tl.{dtype.name})
        tl.store(a + i, tl.where(x > 0.5, x * x, -x))
    """
    values = RANDOM.standard_normal(1024, np.float32)
    values[:4] = 1 + np.array([1, 3, 5, 7]) * float(ml_dtypes.finfo(dtype.numpy).eps) / 2  # ties
    rounded = values.astype(dtype.numpy)
    result = run(backend, triton(body, [dtype, dtypes.float32]), np.zeros_like(rounded), values)
    assert (result == np.where(rounded > 0.5, rounded * rounded, -rounded)).all()


def test_triton_library_functions_and_reductions(backend):
    body = """
        rows, columns = tl.arange(0, 4), tl.arange(0, 32)
        x = tl.load(b + rows[:, None] * 20 + columns, mask=columns[None, :] < 20, other=0.0)
        y = libdevice.tanh(x) + libdevice.erf(x) + libdevice.pow(tl.abs(x), 1.5)
        y += tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        largest = tl.reduce(x, 1, larger) + tl.maximum(tl.max(x, 1), float("nan"))
        for i in range(-1, 0):
            largest += (i // 2).to(tl.float32)
        tl.store(a + rows, y.sum(1) + largest + tl.sigmoid(tl.sum(x)))
    """
    prelude = "@triton.jit\ndef larger(x, y):\n    return tl.where(x > y, x, y)"
    values = RANDOM.standard_normal((4, 20), np.float32)
    x = np.pad(values, ((0, 0), (0, 12))).astype(np.float64)
    y = np.tanh(x) + np.vectorize(math.erf)(x) + np.abs(x) ** 1.5 + np.exp2(x)
    expected = y.sum(1) + 2 * x.max(1) + 1 / (1 + np.exp(-x.sum()))
    result = run(backend, triton(body, prelude=prelude), np.zeros(4, np.float32), values)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_triton_takes_every_dtype(backend):
    loads = " + ".join(f"tl.load({name}).to(tl.float64)" for name in "bcdefghijklmn")
    program = triton(f"tl.store(a, {loads})", [dtypes.float64, *dtypes.all])
    arrays = [np.array([-2]).astype(dtype.numpy) for dtype in dtypes.all]
    expected = sum(float(each[0]) for each in arrays)
    assert run(backend, program, np.zeros(1), *arrays)[0] == pytest.approx(expected, rel=1e-15)
    assert compile_cubin(program, 80).registers > 0


def test_dependent_launches_in_a_graph_see_their_predecessors(backend):
    body = """
        #if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.launch_dependents;");
        asm volatile("griddepcontrol.wait;" ::: "memory");
        #endif
        a[blockIdx.x] = b[gridDim.x - 1 - blockIdx.x] + 1;
    """
    program = cuda(body, grid=64, dependent_launch=True)
    start = np.arange(64, dtype=np.float32)
    buffers = [Buffer.from_host(backend, start) for _ in range(4)]
    x, y, other, result = (each.address for each in buffers)
    steps = [Launch(program, (x, y) if i % 2 else (y, x)) for i in range(20)]
    graph = backend.graph(steps)
    graph.replay()
    graph.rebind(0, (y, other))
    graph.rebind(19, (result, y))
    graph.replay()
    assert (buffers[0].read(np.float32, (64,)) == start + 18).all()
    assert (buffers[3].read(np.float32, (64,)) == start + 20).all()


def test_cubins_report_their_resources():
    dot = triton(DESCRIPTOR_DOT, [dtypes.bfloat16] * 3, stages=3)
    hopper, ampere = compile_cubin(dot, 90), compile_cubin(dot, 80)
    assert "wgmma" in hopper.ptx and "mma.sync" in ampere.ptx
    assert hopper.global_scratch_bytes >= 3 * 128 and hopper.shared_bytes > 16384
    assert hopper.registers > 32 and hopper.spill_bytes == 0 and hopper.image[:4] == b"\x7fELF"
    assert hopper.ptx.count(".param .u64") == 3 + 2  # the launcher adds two pointers

    rows = compile_cubin(cuda(ROW_SUMS, threads=128, scratch_bytes=2048), 90)
    assert "sm_90a" in rows.ptx and "ld.global.nc.v4" in rows.ptx
    assert rows.shared_bytes == 2048 + 16 and rows.stack_bytes == 0
    crowded = """
        float x[200];
        _Pragma("unroll") for (int i = 0; i < 200; i++) x[i] = ((volatile float *)b)[i];
        _Pragma("unroll") for (int i = 0; i < 200; i++) ((volatile float *)a)[i] = x[199 - i];
    """
    assert compile_cubin(cuda(crowded, threads=1024), 80).spill_bytes > 0


@pytest.mark.parametrize("make", [cuda, triton])
def test_a_compile_error_names_the_kernel_and_the_cause(make):
    with pytest.raises(CompileError, match=r"(?s)could not compile kernel for sm_90.*missing"):
        compile_cubin(make("missing(a);"), 90)


def test_tensor_maps_are_where_pycuda_is_told_to_put_them():
    source = f"""struct __align__({MAP_ALIGNMENT}) Maps {{ long at[16]; }};
        extern "C" __global__ void kernel(const __grid_constant__ Maps maps) {{}}"""
    image = compile_cubin(Program("kernel", "cuda", source, (), (1, 1, 1), 1), 90).image
    (offset,) = re.findall(rb"\x04\x17\x0c\0{7}(.)\0", image, re.S)  # argument 0's entry
    assert ord(offset) == MAP_PADDING
