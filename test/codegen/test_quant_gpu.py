"""The GPU's kernels for quantized weights: their values, and the code that they compile to."""

import dataclasses
import functools

import numpy as np
import pytest
from support.emulator import A100, H100, targeting
from support.hazards import overwritten_operands
from support.llama import assert_close
from support.quant import gguf_blocks, gptq_layer, normal, values

from minigrad import Context, Device, Tensor, TinyJit, dtypes, nn
from minigrad.engine.realize import Schedule
from minigrad.formats.gguf_blocks import BLOCKS, from_blocks
from minigrad.formats.lazy_array import LazyArray
from minigrad.quant import Int4WeightOnlyConfig, from_gptq
from minigrad.quant.api import to_config
from minigrad.runtime.cuda.backend import check_resources
from minigrad.runtime.cuda.compiler import compile_cubin
from minigrad.schedule.tiles import TritonTile

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def weight_on(device, spec, outputs, inputs, dtype):
    """It is made in the interpreter, which leaves only the kernel under test to compile."""
    with Context(DEV="NUMPY"):
        if spec == "act-order":
            weight = from_gptq(**gptq_layer(outputs, inputs, shuffled=True)[0], dtype=dtype)
        elif block := {each.name: each for each in BLOCKS.values()}.get(spec):
            raw = gguf_blocks(spec, outputs, inputs)[0]
            weight = from_blocks(block, LazyArray(raw.dtype, raw.shape, raw.copy)).tensor(dtype)
        else:
            weight = to_config(spec).quantize(Tensor(normal(outputs, inputs), dtype=dtype))
        return weight.to(device).realize(), values(weight).astype(np.float64)


def case(*settings, slow=False):
    return pytest.param(*settings, marks=[pytest.mark.slow] * slow)


SPECS = "int4 int8 rtn1 rtn2 rtn3:g32 rtn5 rtn6:g24 hqq4:g8 act-order Q4_K Q5_K Q6_K".split()
SPECS += "Q2_K Q3_K IQ4_NL IQ4_XS MXFP4 nf4 fp8:inputs=float fp8:g128:inputs=float".split()
CASES = [
    case("int4", "float16", 1, 40, 256),
    case("rtn3:g32", "bfloat16", 1, 17, 96),
    case("Q6_K", "float32", 1, 16, 256),
    case("Q4_K", "float16", 3, 24, 256),
    case("int4", "bfloat16", 5, 24, 2304),
    case("rtn5", "float16", 20, 40, 192),
    case("act-order", "bfloat16", 35, 40, 160),
    case("rtn4", "float16", 70, 40, 256),
    case("nf4", "bfloat16", 1, 17, 96),
    case("MXFP4", "float16", 3, 24, 96),
    case("IQ4_XS", "bfloat16", 70, 40, 256),
    case("fp8:g32:inputs=float", "float16", 1, 17, 96),
    *(
        case(spec, dtype, rows, 24, 512, slow=True)
        for spec in SPECS
        for dtype, rows in (("bfloat16", 1), ("float16", 9), ("bfloat16", 100), ("float32", 9))
    ),
]


@pytest.mark.parametrize("spec, dtype, rows, outputs, inputs", CASES)
def test_values(gpu, spec, dtype, rows, outputs, inputs):
    weight, expected = weight_on(gpu, spec, outputs, inputs, dtype)
    x, bias = Tensor(normal(rows, inputs, seed=1), gpu, dtype), Tensor(normal(outputs), gpu, dtype)
    expected = x.numpy() @ expected.T + bias.numpy()
    with Context(QUANT_KERNEL="vector" if rows == 1 else "fused"):
        assert_close(x @ weight.T + bias, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("spec", ["int4", "int8", "rtn3", "rtn6:g32", "rtn2:zero=symmetric"])
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_few_rows_see_the_weights_that_dequantize_gives(gpu, spec, dtype):
    weight, expected = weight_on(gpu, spec, 16, 128, dtype)
    picked = Tensor(np.eye(128)[3::7], gpu, dtype) @ weight.T
    np.testing.assert_array_equal(picked.numpy(), Tensor(expected.T[3::7], dtype=dtype).numpy())


@pytest.fixture(params=["CPU", "GPU"])
def either_device(request):
    return "CPU" if request.param == "CPU" else request.getfixturevalue("gpu")


def skeletons(tensor):
    return [step.program.name.split("_")[0] for step in Schedule([tensor._cell]) if step.program]


@pytest.mark.parametrize("pick", [lambda x: x[-1], lambda x: x[Tensor([2], x.device)] * 2])
def test_a_vector_cut_from_a_larger_tensor(either_device, pick):
    weight, expected = weight_on(either_device, "int4", 256, 256, "float32")
    x = Tensor(normal(5, 256, seed=1), either_device)
    assert skeletons(pick(x) @ weight.T)[-1] == "vector"
    assert_close(pick(x) @ weight.T, pick(x).numpy() @ expected.T, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_batch_of_vectors_each_with_its_own_matrix(either_device, dtype):
    weight, expected = weight_on(either_device, "Q4_K", 3 * 24, 256, dtype)
    x, experts = Tensor(normal(3, 1, 256, seed=1), either_device, dtype), weight.reshape(3, 24, 256)
    assert "rows" not in skeletons(x @ experts.transpose(1, 2))
    expected = x.numpy() @ expected.reshape(3, 24, 256).swapaxes(1, 2)
    assert_close(x @ experts.transpose(1, 2), expected, TOLERANCE[dtype])
    assert_close(experts @ x.transpose(1, 2), expected.swapaxes(1, 2), TOLERANCE[dtype])


def test_blocks_that_take_unequal_numbers_of_turns(gpu):
    weight, expected = weight_on(gpu, "int4", 4 * 53, 1024, "float32")
    x = normal(1024, seed=1)
    with targeting(gpu, dataclasses.replace(Device[gpu].target, processors=1)):
        assert_close(Tensor(x) @ weight.T, x @ expected.T, 1e-5)


def test_a_vector_of_any_magnitude(gpu):
    weight, expected = weight_on(gpu, "rtn4:g32", 32, 128, "float32")
    for size in (1e-20, 1e8, 1e9, 1e30):
        x = normal(128, seed=1) * np.float32(size)
        assert_close(Tensor(x, gpu) @ weight.T, x @ expected.T, 1e-5)


@pytest.mark.parametrize("target", [H100, A100], ids=["sm_90", "sm_80"])
@pytest.mark.parametrize("rows", [1, 16, 32, 128])
def test_codes_are_loaded_wide_and_never_converted(gpu, rows, target):
    with targeting(gpu, target), Context(QUANT_KERNEL="fused" if rows > 1 else ""):
        weight = weight_on("NUMPY", "int4", 64, 2048, "float16")[0].to(gpu)
        product = Tensor(normal(rows, 2048), dtype=dtypes.half) @ weight.T
        steps = Schedule([product._cell])
    program = next(step.program for step in steps if step.name.startswith(("dot", "vector")))
    cubin = compile_cubin(program, target.capability)
    check_resources(program, cubin, target)
    assert not cubin.spill_bytes and "cvt.rn.f32.u32" not in cubin.ptx
    assert "ld.global.v4" in cubin.ptx or "ld.global.v2.u64" in cubin.ptx or "cp.async" in cubin.ptx
    assert ("mma" in cubin.ptx) == (rows > 1) and not overwritten_operands(cubin.image)


def test_no_product_that_reads_registers_outlasts_its_turn(gpu):
    def in_triton(decision, options, preferred):
        return max(
            (each for each in options if isinstance(each, TritonTile)),
            key=lambda tile: tile.rows,
            default=preferred,
        )

    with targeting(gpu, dataclasses.replace(H100, chooser=in_triton)):
        weight = weight_on("NUMPY", "int4", 64, 4096, "float16")[0].to(gpu)
        steps = Schedule([(Tensor(normal(128, 4096), dtype=dtypes.half) @ weight.T)._cell])
    ptx = compile_cubin(next(step.program for step in steps if step.name.startswith("dot")), 90).ptx
    last_product = ptx.rindex("wgmma.mma_async")
    rest_of_turn = ptx[last_product : ptx.index("$L__BB", last_product)]
    assert "wgmma.wait_group.sync.aligned 0;" in rest_of_turn


def default_and_fused_products():
    """Functions that each replay one kernel's product of the same 2,048 rows."""
    layer = nn.Linear(4096, 4096, bias=False)
    layer.weight = Int4WeightOnlyConfig().quantize(layer.weight.half()).realize()
    x = Tensor.randn(1, 2048, 4096, dtype=dtypes.half).realize()
    for kernel in ("", "fused"):
        with Context(QUANT_KERNEL=kernel):
            product = functools.partial(TinyJit(layer.__call__), x)
            for _ in range(3):
                product()
            yield product


@pytest.mark.gpu
def test_two_kernels_agree_on_2048_rows():
    assert_close(*[product().numpy() for product in default_and_fused_products()], 2e-3)


@pytest.mark.gpu
def test_the_default_kernel_is_the_faster_on_2048_rows():
    # The least of many short timings, since other processes take turns on the GPU.
    default, fused = [
        min(Device.default.measure(lambda run=run: [run() for _ in range(3)]) for _ in range(30))
        for run in default_and_fused_products()
    ]
    assert default < fused


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["int4", "int8", "rtn3"])
def test_kernels_that_fill_the_gpu_are_right_in_every_replay(spec):
    weight = to_config(spec).quantize(Tensor.randn(14336, 4096, dtype=dtypes.half) / 64).realize()
    x = Tensor.randn(256, 4096, dtype=dtypes.half).realize()
    expected = x.numpy().astype(np.float32) @ values(weight).astype(np.float32).T
    for rows in (1, 16, 32, 64, 128, 256):
        step, part = TinyJit(lambda part: part @ weight.T), x[:rows].contiguous().realize()
        for _ in range(8):
            assert_close(step(part), expected[:rows], 2e-3)
