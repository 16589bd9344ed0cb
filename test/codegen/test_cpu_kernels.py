"""The CPU's skeletons and float32 functions, at every vector width, against float64."""

import dataclasses
import math

import numpy as np
import pytest

from minigrad import Context, Device, GlobalCounters, Tensor, Variable
from minigrad.quant import RoundingConfig

random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_cpu():
    with Context(DEV="CPU"):
        yield


@pytest.fixture(params=[16, 32, 64])
def any_width(request, monkeypatch):
    """A compiler splits vectors that are wider than the processor's, so each runs anywhere."""
    target = dataclasses.replace(Device["CPU"].target, vector_bytes=request.param, processors=3)
    monkeypatch.setattr(Device["CPU"], "target", target)


def normal(*shape, dtype="float32"):
    return Tensor(random.standard_normal(shape), dtype=dtype).realize()


def exact(tensor):
    return tensor.float().numpy().astype(np.float64)


def assert_close(tensor, wanted, tolerance=1e-5):
    np.testing.assert_allclose(exact(tensor), wanted, rtol=0, atol=tolerance * abs(wanted).max())


# Near multiples of pi / 2. The last is within 2^-29 of one.
HARD_ANGLES = np.array([*(np.arange(1, 2000) * np.pi / 2), 16367173 * 2.0**72], np.float32)
FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_two_units_in_the_last_place(name):
    edges = [
        0,
        np.inf,
        np.nan,
        1e-45,
        2.0**-126,
        3.4e38,
        88.72283,
        88.72284,
        127.99999,
        128,
        149,
        1,
    ]
    everywhere = np.arange(0, 1 << 31, 20011, np.uint32).view(np.float32)
    x = np.concatenate([edges, np.linspace(0, 5, 50000), np.linspace(80, 155, 20000)])
    x = np.concatenate([x.astype(np.float32), everywhere, HARD_ANGLES])
    x = np.concatenate([x, -x])
    found = getattr(Tensor(x), name)().numpy()
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[name](x.astype(np.float64))
        rounded = wanted.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    assert (abs(found[finite] - wanted[finite]) / np.spacing(abs(rounded[finite]))).max() <= 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_widens_exactly(any_width, dtype):
    values = Tensor(np.arange(1 << 16, dtype=np.uint16)).bitcast(dtype).realize()
    matrix = (values.reshape(-1, 1).pad((0, 63))).contiguous().realize()
    found = matrix @ normal(64, dtype=dtype).sign().abs()
    np.testing.assert_array_equal(found.float().numpy(), values.float().numpy())


def test_float16_rounds_as_numpy_does_at_and_beside_every_tie():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(Tensor(halves).float().numpy(), halves.astype(np.float32))
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        wanted = x.astype(np.float16)
    for found in (Tensor(x).half().numpy(), Tensor(x).half().float().numpy()):
        np.testing.assert_array_equal(found, wanted)
        np.testing.assert_array_equal(np.signbit(found), np.signbit(wanted))


@pytest.mark.parametrize(
    "rows, columns, depth, layout, dtype",
    [
        (70, 403, 401, "nt", "float32"),
        (1043, 21, 530, "tn", "float32"),
        (3, 50, 77, "nn", "float16"),
        (7, 131, 150, "nt", "bfloat16"),
        (41, 17, 9, "tt", "float64"),
    ],
)
def test_dots_with_ragged_edges(any_width, rows, columns, depth, layout, dtype):
    left = (
        normal(rows, depth, dtype=dtype) if layout[0] == "n" else normal(depth, rows, dtype=dtype).T
    )
    right = (
        normal(depth, columns, dtype=dtype)
        if layout[1] == "n"
        else normal(columns, depth, dtype=dtype).T
    )
    result = (left @ right).relu()
    total = result.sum(0)
    Tensor.realize(result, total)
    wanted, tolerance = (
        np.maximum(exact(left) @ exact(right), 0),
        {"float16": 2e-3, "bfloat16": 2e-2}.get(dtype, 1e-5),
    )
    assert_close(result, wanted, tolerance)
    assert_close(total, wanted.sum(0), tolerance)


@pytest.mark.parametrize("depth, transposed", [(401, False), (77, True)])
def test_products_of_bfloat16_pairs(any_width, monkeypatch, depth, transposed):
    target = dataclasses.replace(Device["CPU"].target, bfloat16_pairs=True)
    monkeypatch.setattr(Device["CPU"], "target", target)
    left, right = (
        normal(depth, n, dtype="bfloat16").T if transposed else normal(n, depth, dtype="bfloat16")
        for n in (37, 53)
    )
    found = left.dot(right.T, dtype="float32")
    assert "add_pairs" in found.schedule()[-1].program.source
    assert_close(found, exact(left) @ exact(right).T)


@pytest.mark.parametrize(
    "bits, group_size, zero, columns",
    [
        (4, 32, "symmetric", 253),
        (8, None, "integer", 208),
        (3, 96, "float", 800),
        pytest.param(1, 128, "float", 1024, marks=pytest.mark.slow),
        pytest.param(6, 16, "symmetric", 192, marks=pytest.mark.slow),
    ],
)
def test_quantized_products(any_width, bits, group_size, zero, columns):
    with Context(DEV="NUMPY"):
        config = RoundingConfig(bits, group_size, zero)
        weight = config.quantize(normal(37, columns)).realize()
    wanted, weight = exact(weight), weight.to("CPU").realize()
    for x in (normal(1, columns), normal(5, columns), normal(20, columns)):
        assert_close(x @ weight.T, exact(x) @ wanted.T)


@pytest.mark.parametrize(
    "bits, group_size, zero", [(2, 64, "integer"), (4, 64, "float"), (8, 32, "symmetric")]
)
def test_whole_words_of_codes_in_several_work_items(any_width, bits, group_size, zero):
    with Context(DEV="NUMPY"):
        weight = RoundingConfig(bits, group_size, zero).quantize(normal(403, 320)).realize()
    wanted, weight = exact(weight), weight.to("CPU").realize()
    for size in (1, 1e-25, 1e30):
        x = Tensor(random.standard_normal(320) * size, dtype="float32").realize()
        assert_close(weight @ x, wanted @ exact(x))


def test_a_norm_a_product_and_a_rotation_are_one_kernel(any_width):
    x, weight, state = normal(200), normal(1056, 200), normal(33, 2, 16)
    wanted = exact(weight) @ (exact(x) / np.sqrt((exact(x) ** 2).mean()))
    wanted = wanted.reshape(33, 2, 16)
    wanted = wanted * exact(state) - wanted[:, ::-1]
    product = (weight @ (x / x.square().mean().sqrt())).reshape(33, 2, 16)
    state.assign(product * state - product.flip(1))
    del product
    GlobalCounters.reset()
    state.realize()
    assert GlobalCounters.kernel_count == 1
    assert_close(state, wanted)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float16", 2e-3)])
def test_decoding_reads_only_the_open_keys(any_width, dtype, tolerance):
    query, cache = normal(2, 4, 2, 32, dtype=dtype), random.standard_normal((2, 2, 90, 32))
    cache[:, :, :20] = cache[:, :, 62:] = np.nan
    cache, bias = Tensor(cache, dtype=dtype).realize(), normal(90, dtype=dtype)
    keys, places = (
        Tensor.arange(90),
        Tensor.arange(2)[:, None] + Tensor(Variable("at", 0, 88).bind(60)),
    )

    def mask():
        return ((keys <= places) & (keys > places - 41)).where(bias, -math.inf)

    found = query.scaled_dot_product_attention(cache, cache, attn_mask=mask(), enable_gqa=True)
    seen = np.nan_to_num(exact(cache)).repeat(2, 1)
    weights = np.exp(exact(query) @ seen.swapaxes(2, 3) / math.sqrt(32) + exact(mask()))
    assert_close(found, weights / weights.sum(3, keepdims=True) @ seen, tolerance)


@pytest.mark.parametrize("columns", [2, 3, 4, 9, 15])
def test_many_short_rows(columns):
    x = random.standard_normal((3, 2001, columns)).astype(np.float32)
    x[0, 5, 0] = x[1, 7, -1] = np.nan
    ours, weights = Tensor(x), np.exp(x.astype(np.float64))
    np.testing.assert_array_equal(ours.max(2).numpy(), x.max(2))
    np.testing.assert_array_equal(ours.permute(1, 0, 2).min(2).numpy(), x.min(2).T)
    np.testing.assert_array_equal((ours > 0).sum(2).numpy(), (x > 0).sum(2))
    ours.assign(ours.softmax(2))
    np.testing.assert_allclose(ours.numpy(), weights / weights.sum(2, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("shape", [(5, 3, 7, 11), (9, 4, 2, 1), (3, 2, 70, 3)])
def test_rows_that_lie_in_pieces(shape):
    x = normal(*shape)
    wanted = exact(x) - exact(x).mean((0, 2, 3), keepdims=True)
    assert_close(x.var((0, 2, 3), correction=0), (wanted**2).mean((0, 2, 3)))
    channels = x.transpose(0, 1).flatten(1)
    assert_close(channels - channels.mean(1, True), wanted.swapaxes(0, 1).reshape(shape[1], -1))
