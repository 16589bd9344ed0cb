"""What release 0.1.0 stored still opens, and gives the values that it gave then."""

import json

import numpy as np
import pytest
from support.data import shared_file

from extra.models.llama import LlamaForCausalLM
from minigrad import Tensor, nn
from minigrad.nn.state import get_parameters, load_state_dict, safe_load
from minigrad.nn.training import Trainer
from minigrad.quant import add_lora


def expected(name):
    return json.loads(shared_file("released/values.json").read_text())[name]


def assert_logits(model, name):
    logits = model(Tensor([[3, 9, 27, 14, 5]])).numpy()[0, -1, :8]
    np.testing.assert_allclose(logits, expected(name), atol=1e-5)


@pytest.mark.parametrize("name", ["int4", "hqq3", "gptq"])
def test_quantized_models(name):
    assert_logits(LlamaForCausalLM.from_pretrained(shared_file(f"released/{name}")), name)


def test_adapters():
    model = LlamaForCausalLM.from_pretrained(shared_file("released/int4"))
    add_lora(model, rank=2, targets=["q_proj"])
    load_state_dict(model, safe_load(shared_file("released/lora.safetensors")), strict=False)
    assert_logits(model, "lora")


@Tensor.train()
def test_a_trainers_checkpoint():
    model = nn.Linear(8, 4)
    trainer = Trainer(nn.optim.AdamW(get_parameters(model), 0.05), dtype="float16", max_grad_norm=1)
    assert trainer.load(shared_file("released/trainer.safetensors")) == {"batch": 12}
    x = Tensor.linspace(-1, 1, 24).reshape(3, 8).half()
    losses = [trainer.step(model(x).float().square().mean()).item() for _ in range(12)]
    np.testing.assert_allclose(losses, expected("trainer"), rtol=1e-3)
