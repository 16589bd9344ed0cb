"""Every GPU skeleton against the interpreter, and the code that it compiles to.

`-k odd` is small enough for compute-sanitizer, with MEMORY_POOL=0.
"""

import re

import numpy as np
import pytest
from support.emulator import A100, H100, Emulator, targeting, unfilled
from support.hazards import overwritten_operands

from minigrad import Context, Device, Tensor, TinyJit, Variable, dtypes
from minigrad.engine.realize import Schedule
from minigrad.helpers import round_up
from minigrad.ir.interpreter import evaluate
from minigrad.runtime.cuda.backend import check_resources
from minigrad.runtime.cuda.compiler import compile_cubins
from minigrad.runtime.cuda.triton_worker import unpair_integers
from minigrad.schedule.dot_times import fastest_tile
from minigrad.schedule.tiles import Dot, hopper_tiles

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest element
WIDE_LOAD = r"ld\.global\S*\.(v4\.[bsuf]32|v2\.[bsu]64)|cp\.async"
CASES = {}


def case(skeleton, **sizes):
    def register(function):
        for name, size in sizes.items():
            CASES[f"{function.__name__}-{name}"] = skeleton, function, size
        return function

    return register


def with_gradients(new, output, *inputs):
    return [output, *output.gradient(*inputs, gradient=new(*output.shape))]


@case("map", odd=(37, 51), aligned=(64, 256))
def elementwise(new, rows, columns):
    x = new(rows, columns)
    return [(x * new(columns) + new(columns, rows).T).tanh(), x.pad((1, 7, 0, 2))[::2, 1:] * 2]


@case("rows", odd=(37, 51), odd_long=(3, 9001), aligned=(64, 1024))
def softmax(new, rows, columns):
    x = new(rows, columns)
    return with_gradients(new, x.softmax(), x)


@case("rows_columns", odd=(301, 51), aligned=(320, 1024))
def norm(new, rows, columns):
    x, weight, bias = new(rows, columns), new(columns), new(columns)
    with Tensor.train():
        output = (x.dropout(0.1) + new(rows, 1)).layernorm() * weight + bias
    return with_gradients(new, output, x, weight, bias)


@case("columns", odd=(3, 301, 13), aligned=(1, 1024, 64))
def column_totals(new, *shape):
    return [new(*shape).sum(1), new(*shape).max(1), new(*shape).argmax(1)]


@case("rows", odd=(70001,), aligned=(65536,))
def total(new, size):
    return [new(size).square().mean(), new(size).max()]


@case("scan", odd=(3, 301), aligned=(64, 64))
def scan(new, rows, columns):
    return [new(rows, columns).cumsum(1), new(rows, columns).cummax(0)]


@case("scatter", odd=(51, 13), aligned=(64, 128))
def lookup(new, rows, columns):
    table = new(rows, columns)
    return with_gradients(
        new, table[Tensor([[1, 2, 2, rows - 1, rows, -rows - 1, 1 << 30]])], table
    )


@case("vector", odd=(131, 77), odd_tall=(267, 70), aligned=(256, 512))
def matrix_vector(new, rows, columns):
    x = new(1, columns).layernorm()
    return [(x @ new(rows, columns).T).silu() * (x @ new(rows, columns).T)]


@case("dot", odd=(131, 45, 77), aligned=(256, 256, 128), large_aligned=(2048, 1024, 1024))
def linear(new, rows, columns, depth):
    x, weight, bias = new(rows, depth), new(columns, depth), new(columns)
    return with_gradients(new, (x @ weight.T * 0.1 + bias).gelu(), x, weight, bias)


@case("dot", odd=(3, 77, 1032), odd_taller=(72, 77, 520), aligned=(16, 256, 1024))
def few_rows(new, rows, columns, depth):
    x = new(rows, depth)
    return [x @ new(columns, depth).T, (x @ new(depth, columns)).relu()]


@case("dot", odd=(3, 19, 21, 5), aligned=(2, 64, 64, 2048))
def batched_dot(new, batch, rows, columns, depth):
    return [new(batch, depth, rows).transpose(1, 2) @ new(batch, depth, columns)]


@case("dot", odd=(3, 11, 5), aligned=(16, 16, 32))
def convolution(new, channels, size, filters):
    return [new(2, channels, size, size).conv2d(new(filters, channels, 3, 3), padding=1)]


@case("attention", odd=(37, 71, 24), aligned=(128, 128, 64))
def masked_attention(new, queries, keys, depth):
    inputs = [new(2, length, 2, depth) for length in (queries, keys, keys)]
    query, key, value = (each.transpose(1, 2) for each in inputs)
    with Tensor.train():
        output = query.scaled_dot_product_attention(key, value, new(2, 1, 1, keys), dropout_p=0.1)
    return with_gradients(new, output.transpose(1, 2).flatten(2), *inputs)


@case("attention", odd=(141, 9), aligned=(256, 128))
def causal_attention(new, length, depth):
    inputs = [new(1, length, depth) for _ in range(3)]
    return with_gradients(
        new, Tensor.scaled_dot_product_attention(*inputs, is_causal=True), *inputs
    )


@case("attention", odd=(77, 24), aligned=(1024, 128))
def decoding(new, length, depth):
    position, cache = (
        Variable("position", 0, length - 1).bind(length // 3),
        new(1, 2, length, depth),
    )
    cache[:, :, position : position + 1] = new(1, 2, 1, depth)
    seen = Tensor.arange(length) <= position
    return [new(1, 4, 1, depth).scaled_dot_product_attention(cache, cache, seen, enable_gqa=True)]


@case("attention", odd=(531, 24))
def checking_drafts(new, length, depth):
    """The heads that share keys make 20 rows between them."""
    cache, ahead = new(1, 2, length, depth), Tensor.arange(length) - Tensor.arange(5).unsqueeze(1)
    bias = (ahead <= length - 9).where(new(1, 8, 5, length), -np.inf)
    return [new(1, 8, 5, depth).scaled_dot_product_attention(cache, cache, bias, enable_gqa=True)]


def build(name, dtype):
    rng = np.random.default_rng(0)
    _, function, size = CASES[name]
    return function(lambda *shape: Tensor(rng.standard_normal(shape), dtype=dtype), *size)


# Compiling takes seconds, so the quick run has each case in one dtype, and `slow` the others.
def dtypes_of(names, quick):
    return [
        pytest.param(name, dtype, marks=[] if dtype == quick(place) else [pytest.mark.slow])
        for place, name in enumerate(names)
        for dtype in TOLERANCE
    ]


@pytest.mark.parametrize("name, dtype", dtypes_of(CASES, lambda place: [*TOLERANCE][place % 3]))
def test_values(gpu, name, dtype):
    if "large" in name and isinstance(Device[gpu], Emulator):
        pytest.skip("too large for the emulator")
    with Context(DEV=gpu):
        results = build(name, dtype)
        wanted = evaluate([result.node for result in results])
        steps = Tensor.schedule(*results)
        assert any(step.name.startswith(CASES[name][0]) for step in steps), steps
        for result, expected in zip(results, wanted, strict=True):
            expected = expected.astype(np.float64)
            bound = TOLERANCE[dtype] * np.abs(expected).max() * result.dtype.is_float
            np.testing.assert_allclose(result.numpy(), expected, rtol=0, atol=bound)


QUICK = (
    "norm-aligned",
    "linear-large_aligned",
    "masked_attention-aligned",
    "matrix_vector-aligned",
)


@pytest.mark.parametrize("target", [H100, A100], ids=["sm_90", "sm_80"])
@pytest.mark.parametrize(
    "name, dtype", dtypes_of(CASES, lambda place: "float16" * ([*CASES][place] in QUICK))
)
def test_compiles(gpu, name, dtype, target):
    with targeting(gpu, target):
        steps = Schedule([result._cell for result in build(name, dtype)])
    programs = list(dict.fromkeys(step.program for step in steps))
    for program, cubin in zip(programs, compile_cubins(programs, target.capability), strict=True):
        check_resources(program, cubin, target)
        if program.name.startswith(("dot", "attention")):
            assert "serialized" not in cubin.log or program.language == "triton", program.name
            assert re.search(r"\b(wgmma|mma)\.", cubin.ptx), program.name
            assert not overwritten_operands(cubin.image), program.name
        if name.endswith("aligned") and dtype != "float32":
            assert cubin.spill_bytes == 0, program.name
        if name in QUICK and dtype != "float32" and program.name.startswith(CASES[name][0]):
            assert re.search(WIDE_LOAD, cubin.ptx), program.name
            assert (
                "wgmma" in cubin.ptx or CASES[name][0] not in ("dot", "attention") or target is A100
            )


def test_small_indices_are_not_added_in_pairs(gpu):
    """Triton 3.6 pairs those of this mask, and its ptxas then gets them wrong."""
    with targeting(gpu, H100):
        images = unfilled(50, 256, 14, 14, dtype="float32")
        result = images.conv2d(unfilled(256, 256, 3, 3, dtype="float32"), padding=1)
        (dot,) = (step.program for step in Schedule([result._cell]) if "dot" in step.name)
    assert "16x2" not in compile_cubins([dot], H100.capability)[0].ptx
    unpaired = unpair_integers("add.s16x2 %r3, %r1, %r2; fma.rn.f16x2 %r4, %r1, %r2, %r3;")
    assert unpaired.count("add.s16 ") == 2 and "s16x2" not in unpaired and "f16x2" in unpaired


def test_rows_that_overflow_the_registers_are_loaded_in_their_turn(gpu):
    random = np.random.default_rng(0)
    x, gate, up = (random.standard_normal(shape) for shape in (8192, (16, 8192), (16, 8192)))
    with targeting(gpu, H100):
        vector = Tensor(x)
        product = (vector @ Tensor(gate).T) * (vector @ Tensor(up).T)
        (program,) = [step.program for step in Schedule([product._cell]) if step.program]
    assert not compile_cubins([program], H100.capability)[0].spill_bytes
    vector = Tensor(x, gpu)
    product = (vector @ Tensor(gate, gpu).T) * (vector @ Tensor(up, gpu).T)
    np.testing.assert_allclose(product.numpy(), (gate @ x) * (up @ x), rtol=1e-10)


@pytest.mark.parametrize("rows", [1100, 1700, 2100, 9068])
@pytest.mark.parametrize("columns", [768, 2048, 4096])
def test_a_large_dots_tiles_fill_most_of_their_waves(rows, columns):
    dot = Dot((1, rows, columns, 4096), dtypes.bfloat16)
    tile = fastest_tile(hopper_tiles(dot, H100), [dot], H100)
    room = round_up(tile.blocks(dot.shape), H100.processors) * tile.rows * tile.columns
    assert rows * columns >= 0.75 * room


@pytest.mark.parametrize(
    "left, right, streamed",
    [
        ((17, 200), (264, 200), True),
        ((3, 17, 200), (3, 264, 200), True),
        ((3, 72, 200), (264, 200), False),  # too many rows
        ((2, 3, 40, 200), (3, 264, 200), False),  # two batches read each
    ],
)
def test_weights_that_are_read_once_leave_the_cache_first(gpu, left, right, streamed):
    if Device[gpu].target.capability != 90:
        pytest.skip("needs Hopper")
    random = np.random.default_rng(0)
    x, weight = (random.integers(-3, 4, shape).astype(np.float16) for shape in (left, right))
    with targeting(gpu, H100):
        product = Tensor(x) @ Tensor(weight).transpose(-1, -2)
        (step,) = schedule = Schedule([product._cell])
        assert ("stream_box" in step.program.source) == streamed
        schedule.run()
    np.testing.assert_array_equal(product.numpy(), x @ weight.swapaxes(-1, -2))


@pytest.mark.gpu
def test_a_replay_multiplies_by_the_matrix_that_it_has_just_written():
    matrix, x = Tensor.zeros(4096, 4096).contiguous().realize(), Tensor.ones(4096).contiguous()

    @TinyJit
    def step():
        matrix.assign(matrix + 1).realize()
        return matrix.flip(0) @ x

    for count in range(1, 40):
        assert (step().numpy() == 4096 * count).all()


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [256, 1024, 8192])
def test_float32_dots_are_within_twice_pytorchs_error(depth):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    left, right = np.random.default_rng(0).standard_normal((2, 1024, depth), np.float32)
    exact = left.astype(np.float64) @ right.T
    theirs = (torch.tensor(left).cuda() @ torch.tensor(right).cuda().T).cpu().numpy()
    ours = (Tensor(left) @ Tensor(right).T).numpy()
    errors = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in (ours, theirs)]
    print(f"K={depth}: relative error {errors[0]:.2e}, and PyTorch's {errors[1]:.2e}")
    assert errors[0] <= 2 * errors[1]
