"""Every decoder architecture on two ranks. Ranks import this file, so it loads PyTorch late."""

from pathlib import Path

import pytest
from support.decoders import ARCHITECTURES, small_model
from support.ranks import on_ranks
from test_parallel_llama import IDS, close, load, matrix_bytes, same_model

from minigrad import Context, distributed, nn

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


def rank_matches_and_differentiates(root):
    group = distributed.init()
    for folder in sorted(Path(root).iterdir()):
        shard, whole = load(folder, group=group), load(folder)
        same_model(shard, whole)
        assert matrix_bytes(shard) < 0.6 * matrix_bytes(whole), folder
        if folder.name not in ARCHITECTURES:
            continue
        quantized = (load(folder, quant="rtn4:g16", **each) for each in ({"group": group}, {}))
        close(*(model(IDS) for model in quantized))
        ours, theirs = map(nn.state.get_state_dict, (shard, whole))
        repeated = [name for name in ours if "norm" in name or name.endswith("gate.weight")]
        for model, weights in ((shard, ours), (whole, theirs)):
            for name in repeated:
                weights[name].requires_grad = True
            model.loss(IDS).backward()
        for name in repeated:
            close(ours[name].grad, theirs[name].grad)


@pytest.mark.slow
def test_experts_and_fused_layers_on_two_ranks(tmp_path):
    small_model("qwen3_moe", num_hidden_layers=1, **BALANCED).save_pretrained(
        tmp_path / "qwen3_moe"
    )
    small_model("phi3", num_hidden_layers=1).save_pretrained(tmp_path / "fused")
    on_ranks(2, rank_matches_and_differentiates, tmp_path, DEV="NUMPY")


@pytest.mark.slow
def test_each_architecture_on_two_ranks(tmp_path):
    from support.gguf_models import save_as_gguf

    for kind in ARCHITECTURES:
        small_model(kind, **BALANCED).save_pretrained(tmp_path / kind)
    wide = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}
    save_as_gguf(small_model("phi3", **wide, rope_parameters=None), tmp_path / "phi3.gguf", "Q4_K")
    save_as_gguf(small_model("mixtral", hidden_size=64), tmp_path / "mixtral.gguf", "Q8_0")
    with Context(DEV="NUMPY"):
        for form in ("minigrad", "gptq"):
            load(tmp_path / "qwen3_moe", quant="rtn4:g16").save_pretrained(
                tmp_path / form, format=form
            )
    on_ranks(2, rank_matches_and_differentiates, tmp_path, DEV="NUMPY")


def test_experts_that_do_not_divide_are_refused(tmp_path):
    small_model("qwen3_moe", moe_intermediate_size=7).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="experts.gate_proj: its outputs do not divide among 2"):
        load(tmp_path, group=distributed.Group(0, 2, "CPU", "mpi"))
