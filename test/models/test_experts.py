"""Mixtures of experts: values, memory and capture."""

import numpy as np
import pytest
import torch
from support.decoders import small_model
from support.llama import assert_close, random_ids, reference_logits
from support.quant import normal, uncompiled  # noqa: F401

from extra.models.experts import Experts, Mixture, largest
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import Context, Tensor, TinyJit, nn
from minigrad.quant import quantize_


def choices(tokens, experts, k, skew=0.0):
    scores = np.random.default_rng(tokens).random((tokens, experts)) + skew * np.arange(experts)
    return scores.argsort(1)[:, :k].astype(np.int32)


@pytest.mark.parametrize("tokens", [1, 10, 375])  # only the last has its choices grouped
def test_compiled_values_and_gradients(tokens):
    layer = Experts(
        LlamaConfig(hidden_size=24, num_attention_heads=2, initializer_range=0.3), 5, 20
    )
    ids, x = choices(tokens, 5, 2, skew=0.3), Tensor(normal(tokens, 24))
    tensors = [each.requires_grad_() for each in (x, *nn.state.get_parameters(layer))]
    result = layer(x, Tensor(ids))
    result.square().sum().backward()
    result.realize(*(each.grad for each in tensors))
    twins = [torch.tensor(each.numpy(), requires_grad=True) for each in tensors]
    gate, up, down = (each.unflatten(0, (5, -1))[ids.astype(int)] for each in twins[1:])
    gate, up = (torch.einsum("ti,tkoi->tko", twins[0], each) for each in (gate, up))
    expected = torch.einsum("tki,tkoi->tko", torch.nn.functional.silu(gate) * up, down)
    expected.square().sum().backward()
    assert_close(result, expected.detach().numpy())
    for ours, theirs in zip(tensors, twins, strict=True):
        assert_close(ours.grad, theirs.grad.numpy())


def test_many_tokens_take_no_matrix_each():
    layer = Experts(LlamaConfig(hidden_size=256, num_attention_heads=2), 8, 256)
    weights = [each.requires_grad_().realize() for each in nn.state.get_parameters(layer)]
    x, ids = Tensor(normal(1024, 256)), Tensor(choices(1024, 8, 2))
    layer(x, ids).square().sum().backward()
    schedule = Tensor.schedule(*(each.grad for each in weights))
    a_matrix_for_each_choice = 1024 * 2 * 256 * 256 * 4
    assert sum(schedule.plan.arenas.values()) < a_matrix_for_each_choice / 16


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_a_replay_routes_anew_and_stacked_files_load(tmp_path, kind):
    theirs = small_model(kind, norm_topk_prob=True)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    ours = TinyJit(LlamaForCausalLM.from_pretrained(tmp_path, dtype="float32"))
    for seed in range(4):
        ids = random_ids(2, 13, seed=seed)
        assert_close(ours(Tensor(ids)), reference_logits(theirs, ids))


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 7), (33, 130, 8)])
def test_the_largest_scores_with_ties(shape):
    scores = np.random.default_rng(0).integers(0, 9, shape[:2]).astype(np.float32)
    expected = np.argsort(-scores, 1, kind="stable")[:, : shape[2]]
    ids, chosen = largest(Tensor(scores), shape[2])
    assert ids.tolist() == expected.tolist()
    assert (chosen.numpy() == (expected[..., None] == np.arange(shape[1])).any(1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "gemma2", "phi3"])
def test_one_capture_serves_many_lengths_in_training(tmp_path, kind):
    with Context(DEV="NUMPY"):
        small_model(kind, num_hidden_layers=1, output_router_logits=True).save_pretrained(tmp_path)
        model = LlamaForCausalLM.from_pretrained(tmp_path)
        weights = nn.state.get_parameters(model.model.layers[0].mlp)

        def plain(ids):
            return (loss := model.loss(ids)), *loss.gradient(*weights)

        step = TinyJit(plain)
        for length in (20, 33, 9, 64, 21, 100, 17):
            ids = Tensor(random_ids(2, length, seed=length))
            for found, expected in zip(step(ids), plain(ids), strict=True):
                assert_close(found, expected.numpy())
    assert len(step.captures) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 3, 45])
@pytest.mark.parametrize("quant", [None, "rtn4:g32"])
def test_gpu_kernels_give_the_interpreters_values(gpu, tokens, quant):
    sizes = dict(hidden_size=64, num_experts=5, num_experts_per_tok=2)
    config = LlamaConfig(model_type="qwen3_moe", **sizes, initializer_range=0.2)
    with Context(DEV="NUMPY", DEFAULT_FLOAT="HALF"):
        block = Mixture(config, 96, normalize=True)
        if quant:
            quantize_(block, quant)
    results = []
    for device in ("NUMPY", gpu):
        for weight in nn.state.get_parameters(block):
            weight.to_(device).realize()
        x = Tensor(normal(1, tokens, 64).astype(np.float16), device)
        trained = [x] if quant else [x, block.gate.weight, block.experts.up_proj.weight]
        found = [y := block(x), *y.float().square().sum().gradient(*trained)]
        Tensor.realize(*found)
        results.append([each.numpy() for each in found])
    for expected, found in zip(*results, strict=True):
        assert_close(found, expected, 1e-2)
