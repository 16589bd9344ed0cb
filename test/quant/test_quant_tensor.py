"""Quantized weights as tensors: packing, rounding, every operation, and the three kernels."""

import copy
import pickle

import numpy as np
import pytest
from support.llama import assert_close
from support.quant import gptq_layer, linear, normal, uncompiled, values  # noqa: F401

from minigrad import Context, GlobalCounters, Tensor, TinyJit, dtypes, nn
from minigrad.formats.lazy_array import CheckpointError
from minigrad.nn.state import get_parameters, get_state_dict, load_state_dict, safe_load, safe_save
from minigrad.quant import (
    HqqConfig,
    Int4WeightOnlyConfig,
    Int8WeightOnlyConfig,
    RoundingConfig,
    add_lora,
    from_gptq,
    lora_state_dict,
    quantize_,
)
from minigrad.quant.api import to_config

interpreted = pytest.mark.usefixtures("uncompiled")
KERNELS = ("vector", "fused", "dequantize")


def quantized(rows=24, columns=96, config="rtn4:g32", dtype="float32", seed=0):
    return (
        to_config(config).quantize(Tensor(normal(rows, columns, seed=seed), dtype=dtype)).realize()
    )


def rounded(weight, bits, size, zero):
    top, result = 2**bits - 1, []
    for group in np.split(weight, range(size, weight.shape[1], size), axis=1):
        low, high = group.min(1, keepdims=True), group.max(1, keepdims=True)
        if zero == "float":
            scale = (high - low) / top
            result.append(np.round((group - low) / scale) * scale + low)
            continue
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        scale = (high - low) / top if zero == "integer" else 2 * np.maximum(high, -low) / top
        point = np.round(-low / scale) if zero == "integer" else 2 ** (bits - 1)
        result.append((np.clip(np.round(group / scale) + point, 0, top) - point) * scale)
    return np.hstack(result)


@interpreted
@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("zero", ["integer", "float"])
def test_rounding_is_right_and_really_packed(bits, zero):
    weight = normal(8, 576)
    result = RoundingConfig(bits, 128, zero).quantize(Tensor(weight))  # with a short last group
    np.testing.assert_allclose(values(result), rounded(weight, bits, 128, zero), atol=1e-5)
    assert result.dtype.bits == bits and result.shape == (8, 576)
    assert result.nbytes() == 8 * (576 * bits // 8 + 5 * (5 if zero == "integer" else 8))


@interpreted
def test_groups_on_axis_0_are_strided():
    weight = normal(32, 20)
    result = values(RoundingConfig(4, 16, axis=0).quantize(Tensor(weight)))
    expected = rounded(weight.reshape(16, -1).T, 4, 16, "integer").T.reshape(32, 20)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@interpreted
def test_symmetric_error_is_at_most_half_a_step():
    weight = np.array([[0.83, 0.46, 0.44, 0.20]], np.float32)
    result = values(RoundingConfig(4, None, "symmetric").quantize(Tensor(weight)))
    assert np.abs(result - weight).max() <= 0.83 / 15 + 1e-7


@interpreted
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("config", ["int4", "int8", "rtn4:clip=true", "hqq8", "hqq8:axis=1"])
def test_flat_tiny_and_huge_groups(dtype, config):
    weight = normal(64, 128) * np.repeat([0, 1e-6, 1, 1e4], 16)[:, None].astype(np.float32)
    weight[32] = 5
    layer = linear(Tensor(weight, dtype=dtype))
    quantize_(layer, config)
    assert_close(layer.weight, weight, 0.25 if "4" in config else 0.02)
    if not config.startswith("hqq"):
        assert not values(layer.weight)[:16].any()
        np.testing.assert_allclose(values(layer.weight)[32], 5, rtol=0.07)


OPERATIONS = {
    "arithmetic": lambda w: (w + 1) * w - 2 / (w.abs() + 1) + w**2 - (-w) // 2 + w % 3,
    "functions": lambda w: w.exp() + w.gelu() + w.relu() + w.sigmoid() + w.sign() + w.clamp(-1, 1),
    "reductions": lambda w: w.sum(1) + w.mean(1) + w.max(1) + w.std(1) + w.argmax(1) + w.min(),
    "scans": lambda w: w.cumsum(1) + w.softmax() + w.log_softmax() + w.layernorm(),
    "views": lambda w: (
        w.T[3:9, ::2].flip(0).reshape(-1).unsqueeze(0).expand(2, -1).pad((1, 1), value=2)
    ),
    "indexing": lambda w: w[Tensor([3, 1, 3])].cat(w[:2], w.gather(0, Tensor([[1] * 96]))),
    "choices": lambda w: (w > 0).where(w, 0.5).triu() + w.maximum(0) + w.masked_fill(w < 0, 1),
    "creation": lambda w: (
        w.zeros_like() + w.ones_like() + w.full_like(2) + Tensor(w) + w.rand_like() * 0
    ),
    "casts": lambda w: w.half().float() + w.int() + w.cast(w.dtype) + w.contiguous() + w.detach(),
    "products": lambda w: (w @ w.T) @ w + Tensor.einsum("ik,jk,jl->il", w, w, w) + w[0] @ w[1],
    "stacks": lambda w: Tensor.stack(w, w).repeat(1, 2, 1).roll(1, 2).sort()[0],
    "layers": lambda w: (
        w.reshape(1, 2, 12, 96).avg_pool2d().sum() + w.scaled_dot_product_attention(w, w)
    ),
    "windows": lambda w: (
        w.reshape(1, 2, 12, 96).max_pool2d().sum()
        + w.reshape(1, 1, 24, 96).conv2d(w[:2, :2].reshape(1, 1, 2, 2))
    ),
    "writes": lambda w: Tensor.zeros(24, 96).assign(w).scatter(0, Tensor([[0] * 96]), w),
}


@interpreted
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_see_floats(name):
    weight = from_gptq(**gptq_layer(24, 96, shuffled=True)[0], dtype="float32")
    result, expected = (OPERATIONS[name](each) for each in (weight, Tensor(values(weight))))
    assert result.dtype.unpacked is expected.dtype
    assert_close(result, expected.numpy(), 1e-5)


@pytest.mark.parametrize(
    "config, dtype, rows",
    [
        ("rtn4:g32", "float16", 5),
        ("rtn3:g64:zero=float", "bfloat16", 1),
        ("rtn8:zero=symmetric", "float32", 40),
        ("hqq5:g16:offload_meta=true", "float32", 5),
    ],
)
def test_every_kernel_matches_dequantize_then_multiply(config, dtype, rows):
    with Context(DEV="NUMPY"):
        weight = quantized(48, 200, config, dtype)
    x = Tensor(normal(rows, 200, seed=1), dtype=dtype)
    expected, weight = x.numpy().astype(np.float64) @ values(weight).T, weight.to(x.device)
    for kernel in KERNELS:
        with Context(QUANT_KERNEL=kernel):
            result = x @ weight.T
            assert result.dtype is x.dtype
            assert_close(
                result, expected, {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}[dtype]
            )


@pytest.mark.parametrize("kernel", KERNELS)
def test_act_order_that_differs_between_projections(kernel):
    layers = [gptq_layer(32, 128, shuffled=True, seed=seed) for seed in range(3)]
    x = Tensor(normal(2, 3, 128))
    with Context(QUANT_KERNEL=kernel):
        results = [x @ from_gptq(**tensors).realize().T for tensors, _ in layers]
        Tensor.realize(*results)
    for result, (_, weight) in zip(results, layers, strict=True):
        assert_close(result, x.numpy() @ weight.T, 1e-5)


@interpreted
def test_an_unknown_kernel_is_refused():
    with Context(QUANT_KERNEL="fastest"), pytest.raises(ValueError, match="fastest.*vector, fused"):
        (Tensor.ones(3, 96) @ quantized().T).realize()


@interpreted
def test_a_product_and_a_lookup_read_only_packed_bytes():
    weight = from_gptq(**gptq_layer(512, 512, size=128, shuffled=True)[0]).realize()
    x, table = Tensor(normal(1, 512)), nn.Embedding(512, 512)
    table.weight = weight
    for work, most in (
        (lambda: x @ weight.T, 1.2 * weight.nbytes()),
        (lambda: table(Tensor([7, 9])), 30000),
    ):
        GlobalCounters.reset()
        work().realize()
        assert GlobalCounters.global_mem < most
    np.testing.assert_array_equal(table(Tensor([7, 512])).numpy(), [weight.numpy()[7], [0] * 512])
    assert_close(weight @ x[0], values(weight) @ x.numpy()[0], 1e-5)


@interpreted
def test_it_is_never_stored_unpacked():
    layer = linear(quantized(256, 256))
    step, x = TinyJit(lambda x: layer(x) + layer.weight[0]), Tensor(normal(1, 256))
    given = TinyJit(lambda x, weight: x @ weight.T)
    before = GlobalCounters.mem_used
    for _ in range(3):
        assert_close(step(x) - layer.weight[0], given(x, layer.weight).numpy(), 1e-5)
    copies = [copy.deepcopy(layer).weight, layer.weight.clone(), layer.weight.T.realize().T]
    Tensor.realize(*copies)
    assert layer.weight.numpy().shape == (256, 256)
    assert GlobalCounters.mem_used - before < 20000
    assert all(each.dtype is layer.weight.dtype for each in copies)


@interpreted
def test_a_captured_step_sees_that_its_layer_was_quantized():
    layer, x = linear(normal(24, 96)), Tensor(normal(2, 96))
    step = TinyJit(layer.__call__)
    for _ in range(3):
        step(x)
    quantize_(layer, "rtn2")
    assert_close(step(x), x.numpy() @ values(layer.weight).T, 1e-5)


@interpreted
@pytest.mark.parametrize("config", ["rtn3:g32", "int8", "hqq4:g32:offload_meta=true"])
def test_copies_and_files_stay_packed(config, tmp_path):
    layer = linear(quantized(config=config, dtype="bfloat16"))
    safe_save(get_state_dict(layer), tmp_path / "layer.safetensors")
    loaded = nn.Linear(96, 24, bias=False)
    load_state_dict(loaded, safe_load(tmp_path / "layer.safetensors"), verbose=False)
    moved = copy.deepcopy(layer.weight).to_("NUMPY:1")
    assert moved.device == "NUMPY:1" != layer.weight.device
    for other in (loaded.weight, moved, pickle.loads(pickle.dumps(layer.weight))):
        assert other.dtype is layer.weight.dtype and other.nbytes() == layer.weight.nbytes()
        # Decoded on one device, since another may fuse a multiplication with an addition.
        decoded = [values(each.to("NUMPY:1")) for each in (other, layer.weight)]
        np.testing.assert_array_equal(*decoded)


@interpreted
@pytest.mark.parametrize(
    "old, new, message",
    [
        ('version\\":1', 'version\\":2', "version 2"),
        ('bits\\":4', 'bits\\":7', "7 bits"),
        ('bits\\":4', 'bits\\":8', "its codes are"),
        ('size\\":32', 'size\\":16', "its scales are"),
        ('"w.zeros"', '"w.zeroz"', "lacks 'w.zeros'"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(old, new, message, tmp_path):
    safe_save({"w": quantized()}, path := tmp_path / "w.safetensors")
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(CheckpointError, match=message):
        safe_load(path)


@interpreted
def test_it_is_frozen():
    weight = quantized()
    with pytest.raises(TypeError, match="frozen"):
        weight.requires_grad = True
    with pytest.raises(TypeError, match="cannot be written"):
        weight[0] = 1.0


@pytest.mark.parametrize("kernel", ["fused", "dequantize"])
def test_input_gradients(kernel):
    tensors, weight = gptq_layer(32, 128, shuffled=True)
    x, seed = Tensor(normal(6, 128), requires_grad=True), normal(6, 32, seed=1)
    with Context(QUANT_KERNEL=kernel):
        ((x @ from_gptq(**tensors).realize().T) * Tensor(seed)).sum().backward()
        assert_close(x.grad, seed @ weight, 1e-5)


@interpreted
def test_training_unpacks_one_weight_at_a_time():
    layers = [linear(quantized(256, 256, seed=seed)) for seed in range(8)]
    x = Tensor(normal(8, 256), requires_grad=True)
    with Context(QUANT_KERNEL="dequantize"):
        x.sequential(layers).square().sum().backward()
        assert sum(x.grad.schedule().plan.arenas.values()) < 2 * 256 * 256 * 4


class Network:
    def __init__(self):
        self.embed, self.blocks = (
            nn.Embedding(16, 64),
            [{"up": nn.Linear(64, 64)} for _ in range(2)],
        )
        self.lm_head = nn.Linear(64, 16)

    def __call__(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = hidden + block["up"](hidden).relu()
        return self.lm_head(hidden)


def packed_names(model):
    return [name for name, t in get_state_dict(model).items() if t.dtype not in dtypes.all]


@interpreted
def test_which_layers_are_quantized():
    blocks = ["blocks.0.up.weight", "blocks.1.up.weight"]
    for config, chosen, expected in [
        (Int4WeightOnlyConfig(), None, blocks),
        (Int8WeightOnlyConfig(embeddings=True), None, ["embed.weight", *blocks]),
        ("int4:skip_modules=blocks.1", None, [blocks[0], "lm_head.weight"]),
        ("int4", lambda layer, name: name == "embed", ["embed.weight"]),
        (HqqConfig(dynamic_config={"lm_head": {"nbits": 2}}), None, ["lm_head.weight"]),
    ]:
        quantize_(model := Network(), config, chosen)
        assert packed_names(model) == expected


@interpreted
def test_a_skipped_weight_is_not_quantized_through_a_layer_that_shares_it():
    blocks = ["blocks.0.up.weight", "blocks.1.up.weight"]
    for spec, expected in [
        ("int4:skip_modules=embed", blocks),
        ("int4:embeddings=true", ["embed.weight", *blocks, "lm_head.weight"]),
    ]:
        model = Network()
        model.lm_head.weight = model.embed.weight
        quantize_(model, spec)
        assert packed_names(model) == expected


def test_more_adapters_leave_the_earlier_ones_trainable():
    layers = [nn.Linear(8, 4), nn.Linear(8, 4)]
    trained = add_lora(layers, 2, targets=["0"]) + add_lora(layers, 3, targets=["1"])
    assert [each.requires_grad for each in trained] == [True] * 4
    assert not any(layer.weight.requires_grad for layer in layers)


def test_lora_refuses_a_bad_alpha_before_it_changes_anything():
    model = Network()
    for alpha in (float("nan"), "16"):
        with pytest.raises(ValueError, match="alpha"):
            add_lora(model, alpha=alpha)
    assert type(model.blocks[0]["up"]) is nn.Linear


@interpreted
@pytest.mark.parametrize(
    "config, message",
    [
        (lambda: RoundingConfig(7), "7 bits"),
        (lambda: RoundingConfig(4, 0), "group_size"),
        (lambda: HqqConfig(7), "nbits=7"),
        (lambda: HqqConfig(4, 12), "multiple of 8"),
        (lambda: HqqConfig(4, 24), "blocks.0.up: groups of 24"),
        (lambda: HqqConfig(skip_modules=["down"]), "'down'.*embed, blocks.up, lm_head"),
        (lambda: HqqConfig(dynamic_config={"down": {}}), "'down'.*embed, blocks.up, lm_head"),
        (lambda: HqqConfig(dynamic_config={"blocks.up": {"bitz": 4}}), "bitz"),
        (lambda: "nf5", "cannot read the quantization 'nf5'"),
        (lambda: "int4:colour=red", "colour"),
        (lambda: "rtn4:clip=no", "clip='no'"),
        (lambda: "int4:embeddings=off", "embeddings='off'"),
        (lambda: "hqq4:quant_zero=no", "quant_zero='no'"),
        (lambda: "int4", "blocks.1.up: its weight holds NaN"),
    ],
)
def test_bad_input_is_refused_by_name_and_changes_nothing(config, message):
    model = Network()
    model.blocks[1]["up"].weight[3, 3] = float("nan")
    with pytest.raises(ValueError, match=message):
        quantize_(model, config())
    assert not packed_names(model)


@interpreted
def test_lora_trains_while_the_weights_stay():
    Tensor.manual_seed(0)
    model, ids = Network(), Tensor.arange(16).realize()
    quantize_(model, "int4")
    with pytest.raises(ValueError, match="already quantized"):
        quantize_(model, "int4")
    before, plain, weight = (
        model(ids).numpy(),
        copy.deepcopy(model),
        values(model.blocks[0]["up"].weight),
    )
    trained = add_lora(model, rank=4)
    np.testing.assert_array_equal(model(ids).numpy(), before)
    optimizer = nn.optim.Adam(get_parameters(model), 0.03)
    assert list(map(id, optimizer.params)) == list(map(id, trained))

    @TinyJit
    @Tensor.train()
    def step():
        optimizer.zero_grad()
        loss = model(ids).sparse_categorical_crossentropy(ids).backward()
        return loss.realize(*optimizer.schedule_step())

    losses = [step().item() for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    np.testing.assert_array_equal(values(model.blocks[0]["up"].weight), weight)
    add_lora(plain, rank=4)
    load_state_dict(plain, lora_state_dict(model), strict=False, verbose=False)
    assert_close(plain(ids), model(ids).numpy())
