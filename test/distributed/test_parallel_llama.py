"""Llama over several devices and ranks. Ranks import this file, so it loads PyTorch late."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
from support.data import model_folder
from support.ranks import mpiexec, on_ranks

from extra.generation import decoder
from extra.generation.generate import _idle
from extra.models.llama import LlamaForCausalLM
from minigrad import Context, Tensor, distributed, nn
from minigrad.nn.training import Trainer, clip_grad_norm_
from minigrad.quant import GPTQConfig, HqqConfig
from minigrad.runtime.cuda.driver import gpu_count

IDS = np.random.default_rng(0).integers(0, 95, (2, 7))
PROMPTS = [IDS[0].tolist(), IDS[1, :4].tolist()]
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4, "vocab_size": 95}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
load = LlamaForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from support.llama import reference_model, save_as_meta

    root = tmp_path_factory.mktemp("parallel")
    reference_model(**SHAPE).save_pretrained(root / "plain")
    tied = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    reference_model(**SHAPE, **tied).save_pretrained(root / "tied")
    save_as_meta(reference_model(**{**SHAPE, "vocab_size": 96}), root / "meta", 2, hidden_dim=128)
    return root


@pytest.fixture(scope="module")
def quantized(folders):
    from support.gguf_models import llama_as_gguf
    from support.llama import reference_model

    root, wide = folders, {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    llama_as_gguf(root / "blocks.gguf", reference_model(**{**SHAPE, **wide}), "Q4_K")
    with Context(DEV="NUMPY"):
        load(root / "plain", quant="rtn3:g16").save_pretrained(root / "packed")
        calibrated = GPTQConfig(group_size=16, calibration=[Tensor(IDS)], clip=False)
        load(root / "plain", quant=calibrated).save_pretrained(root / "gptq", format="gptq")


def close(actual, expected):
    expected = expected.numpy()
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4 * np.abs(expected).max())


def same_model(parts, whole):
    close(parts(IDS), whole(IDS))
    assert parts.generate(PROMPTS, 5).tolist() == whole.generate(PROMPTS, 5).tolist()


def rank_reads_prompts_with_one_capture(root):
    shard, whole = load(Path(root, "plain"), group=distributed.init()), load(Path(root, "plain"))
    for length in (3, 7, 4, 6):
        assert (
            shard.generate(IDS[0, :length], 1).tolist()
            == whole.generate(IDS[0, :length], 1).tolist()
        )
    assert [each.replays for each in _idle[shard].captured[decoder._forward].captures] == [2]


def matrix_bytes(model):
    return sum(t.nbytes() for t in nn.state.get_parameters(model) if t.ndim == 2)


def rank_matches(root, *cases):
    group = distributed.init()
    for case in cases:
        name, _, quant = case.partition("=")
        folder, quant = Path(root, name), quant or None
        shard, whole = load(folder, quant=quant, group=group), load(folder, quant=quant)
        same_model(shard, whole)
        assert 0.95 < matrix_bytes(shard) * group.size / matrix_bytes(whole) < 1.15, case


def rank_samples_and_differentiates(root):
    group = distributed.init()
    shard, whole = load(Path(root, "tied"), group=group), load(Path(root, "tied"))
    drawn = group.all_gather(copy.deepcopy(shard).generate(PROMPTS[0], 6, 2.0)).tolist()
    assert drawn[0] == drawn[1]
    for model in (shard, whole):
        for weight in nn.state.get_parameters(model):
            weight.requires_grad = True
        model(IDS).square().mean().backward()
    ours, theirs = shard.model.layers[0], whole.model.layers[0]
    close(ours.input_layernorm.weight.grad, theirs.input_layernorm.weight.grad)
    close(group.all_gather(ours.mlp.up_proj.weight.grad), theirs.mlp.up_proj.weight.grad)
    norms = (clip_grad_norm_(nn.state.get_parameters(model), 1e-3) for model in (shard, whole))
    close(*norms)
    with pytest.raises(ValueError, match="this one is a shard"):
        Trainer(nn.optim.SGD(nn.state.get_parameters(copy.deepcopy(shard))), group=group)
    with pytest.raises(ValueError, match="only a shard"):
        shard.save_pretrained(Path(root, "never"))


@pytest.mark.parametrize("device", ["NUMPY", pytest.param("CPU", marks=pytest.mark.slow)])
def test_two_ranks_give_the_logits_and_tokens_of_one(folders, device):
    on_ranks(2, rank_matches, folders, "tied", DEV=device)


def test_ranks_read_prompts_of_any_length_with_one_capture(folders):
    on_ranks(2, rank_reads_prompts_with_one_capture, folders, DEV="NUMPY")


@pytest.mark.slow
def test_four_ranks_with_every_kind_of_checkpoint(folders, quantized):
    cases = "meta", "packed", "gptq", "blocks.gguf", "plain=rtn4:g16"
    cases += "tied=int8", "plain=int4"
    on_ranks(4, rank_matches, folders, *cases, DEV="NUMPY")


def test_ranks_sample_alike_and_have_the_gradients_of_one(folders):
    on_ranks(2, rank_samples_and_differentiates, folders, DEV="NUMPY")


def test_what_does_not_divide_is_refused_before_any_read(folders, monkeypatch):
    monkeypatch.setattr(Tensor, "_deferred", None)
    for size, quant, message in (
        (3, None, "num_key_value_heads is 4, which does not divide among 3 ranks"),
        (4, "rtn4:g32", "o_proj: the group size 32 does not divide the 16 inputs"),
        (4, HqqConfig(group_size=32, axis=1), "o_proj: the group size 32"),
    ):
        with pytest.raises(ValueError, match=message):
            load(folders / "plain", quant=quant, group=distributed.Group(0, size, "CPU", "mpi"))


def devices(model):
    modules = [
        model.model.embed_tokens,
        *(x.mlp.up_proj for x in model.model.layers),
        model.lm_head,
    ]
    return [module.weight.device for module in modules]


def test_a_memory_limit_spills_layers_to_the_cpu(folders):
    model = load(folders / "plain", max_memory={"cpu": "1GB", "CPU:1": "200KB"})
    assert devices(model) == ["CPU:1", "CPU:1", "CPU", "CPU"]
    same_model(model, load(folders / "plain", device="CPU"))


@pytest.mark.parametrize("name, quant", [("packed", None), ("plain", HqqConfig(group_size=16))])
def test_quantized_layers_are_placed_by_their_packed_size(folders, quantized, name, quant):
    with Context(DEV="NUMPY"):
        whole = load(folders / name, quant=quant)
        first = [whole.model.embed_tokens, whole.model.layers[0]]
        limit = int(1.1 * sum(t.nbytes() for t in nn.state.get_parameters(first)))
        limits = {"NUMPY:1": limit, "NUMPY": "1MiB"}
        model = load(folders / name, quant=quant, device_map="auto", max_memory=limits)
        assert devices(model) == ["NUMPY:1", "NUMPY:1", "NUMPY", "NUMPY"]
        same_model(model, whole)


def test_explicit_maps_and_their_mistakes(folders):
    places = {"": "CPU", "model.layers.1": "CPU:1", "lm_head": "CPU:2"}
    assert devices(load(folders / "plain", device_map=places)) == ["CPU", "CPU", "CPU:1", "CPU:2"]
    assert devices(load(folders / "tied", device_map=places)) == ["CPU", "CPU", "CPU:1", "CPU"]
    for error, message, settings in (
        (ValueError, "no module 'model.layers.2'", {"device_map": {"model.layers.2": "CPU"}}),
        (ValueError, "all of model.layers.0", {"device_map": {"model.layers.0.mlp": "CPU:1"}}),
        (ValueError, "'lots' is not a size", {"max_memory": {"CPU": "lots"}}),
        (MemoryError, "no room for model.layers.0", {"max_memory": {"CPU": "30KB"}}),
    ):
        with pytest.raises(error, match=message):
            load(folders / "plain", **settings)


def test_auto_follows_free_memory(folders, gpu, monkeypatch):
    from minigrad import Device

    if gpu_count() > 1:
        pytest.skip("needs at most one GPU")
    monkeypatch.setattr(Device[gpu], "memory_info", lambda: (220_000, 1 << 30))
    model = load(folders / "plain", device=gpu, device_map="auto", dtype="float32")
    assert devices(model) == ["CUDA", "CUDA", "CPU", "CPU"]


def test_gradients_cross_devices():
    x = Tensor([1.0, 2.0], "CPU", requires_grad=True)
    (x.to("CPU:1").square().to("NUMPY") * 3).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("CPU", [6, 12])


def rank_runs_a_trained_model(folder):
    group, prompt = distributed.init(), [[504, 3575, 282, 4649, 314]]
    shard = load(folder, group=group)
    ours = shard.generate(prompt, 4, output_scores=True)
    if group.rank == 0:
        whole = load(folder)
        theirs = whole.generate(prompt, 4, output_scores=True)
        assert ours.sequences.tolist() == theirs.sequences.tolist()
        assert 3 * matrix_bytes(shard) == matrix_bytes(whole)
        for pair in zip(ours.scores, theirs.scores, strict=True):
            close(*pair)


@pytest.mark.slow
def test_a_trained_model_on_three_ranks():
    on_ranks(3, rank_runs_a_trained_model, model_folder(SMOL), DEV="CPU")


@pytest.mark.slow
def test_the_command_on_three_ranks_answers_as_one_does():
    command = (
        "-m",
        "extra.cli",
        "generate",
        model_folder(SMOL),
        "Name a colour.",
        "--max-new-tokens=8",
    )
    alone = mpiexec(1, *command, DEV="CPU").stdout
    assert mpiexec(3, *command, "--tensor-parallel", DEV="CPU").stdout == alone != "\n"
    refused = mpiexec(2, *command, "--tensor-parallel", check=False, DEV="CPU")
    assert refused.returncode and re.search("num_key_value_heads is 3.* 2 ranks", refused.stderr)


@pytest.mark.gpu
def test_a_model_split_between_the_gpu_and_the_cpu(folders):
    model = load(folders / "plain", max_memory={0: "200KB"}, dtype="float32")
    assert devices(model) == ["CUDA", "CUDA", "CPU", "CPU"]
    same_model(model, load(folders / "plain", device="CPU"))


def rank_in_float16(root, transport):
    group = distributed.init(transport)
    model = load(Path(root, "plain"), dtype="float16", group=group)
    logits, tokens = model(IDS).numpy(), model.generate(PROMPTS[0], 5)
    assert len({tuple(row) for row in group.all_gather(tokens).tolist()}) == 1
    np.save(Path(root, f"{transport}{group.rank}.npy"), logits)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["mpi", "nccl"])
def test_two_ranks_on_gpus_stay_within_the_float16_bound(folders, transport):
    from support.llama import reference_logits, reference_model

    if transport == "nccl" and gpu_count() < 2:
        pytest.skip("needs two GPUs")
    on_ranks(2, rank_in_float16, folders, transport, DEV="CUDA")
    exact = reference_logits(reference_model(**SHAPE), IDS)
    bound = 3 * np.abs(reference_logits(reference_model(**SHAPE).half(), IDS) - exact).max()
    for rank in range(2):
        assert np.abs(np.load(folders / f"{transport}{rank}.npy") - exact).max() < bound


@pytest.mark.gpu
def test_layers_on_two_gpus(folders):
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    model = load(folders / "plain", quant="rtn4:g16", device_map="auto")
    assert len(set(devices(model))) > 1
    same_model(model, load(folders / "plain", quant="rtn4:g16"))
