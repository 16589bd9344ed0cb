"""The benchmark of a layer of experts, and that its peers compute what we do."""

import os
import subprocess
import sys

import pytest
import torch
from support.bert import ROOT
from support.llama import assert_close
from support.quant import normal, uncompiled  # noqa: F401

from extra.models.experts import Mixture
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import Tensor, nn


@pytest.mark.usefixtures("uncompiled")
def test_the_peers_layers_are_ours(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from experts_peer import mixture
    from llama_peer import Routed

    sizes = dict(hidden_size=64, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=16)
    config, x = LlamaConfig(model_type="qwen3_moe", **sizes), normal(9, 64)
    ours, routed = Mixture(config, 16, normalize=True), Routed(config).requires_grad_(False)
    for own, weight in zip(routed.parameters(), nn.state.get_parameters(ours), strict=True):
        own.copy_(torch.tensor(weight.numpy()).view_as(own))
    weights = routed.router, torch.cat([routed.gate, routed.up], 1), routed.down
    for theirs in (routed(torch.tensor(x)), mixture(torch.tensor(x), *weights, 2)):
        assert_close(ours(Tensor(x)), theirs.numpy())


@pytest.mark.parametrize("name, published", [("Qwen3-8B", 8.19), ("Qwen3-30B-A3B", 30.53)])
def test_the_shapes_have_their_billions_of_weights(monkeypatch, name, published):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("MODEL", name)
    from llama_cases import config

    weights = nn.state.get_parameters(LlamaForCausalLM(config()))
    assert round(sum(each.numel() for each in weights) / 1e9, 2) == published


@pytest.mark.slow
def test_the_benchmark_runs():
    sizes = dict(TOKENS="200", EXPERTS="8", CHOSEN="2", SIZE="128", WIDTH="64", CNT="1")
    settings = {**os.environ, "PYTHONPATH": str(ROOT), "PEER": "torch", **sizes}
    command = [sys.executable, ROOT / "benchmarks" / "experts.py"]
    printed = subprocess.check_output(command, env=settings, text=True)
    assert "both passes" in printed and "torch.compile" in printed
