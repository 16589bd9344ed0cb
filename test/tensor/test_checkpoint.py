"""`checkpoint` changes what a backward pass keeps, and no value."""

import numpy as np
import pytest
from support.decoders import small_model
from support.emulator import H100, targeting
from support.llama import assert_close, random_ids

from extra.models.bert import Bert, BertConfig
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import Context, Tensor, TinyJit, checkpoint, nn
from minigrad.engine.realize import Schedule


class Block:
    def __init__(self, size=16, width=48):
        self.up, self.down = nn.Linear(size, width), nn.Linear(width, size)

    def __call__(self, x, *, scale=1.0):
        inner = self.up(x.layernorm()).gelu().dropout(0.25)
        return {"sum": x + self.down(inner) * scale, "parts": [inner.mean()]}


def through(blocks, x):
    total = 0
    for block in blocks:
        result = block(x, scale=0.5)
        x, total = result["sum"], total + result["parts"][0]
    return x.square().mean() + total


def parameters(model):
    return [each.realize().requires_grad_() for each in nn.state.get_parameters(model)]


def values_and_gradients(function, *inputs):
    Tensor.manual_seed(1)
    with Tensor.train():
        loss = function()
    results = [loss, *loss.gradient(*inputs)]
    Tensor.realize(*results)
    return [each.float().numpy() for each in results]


def assert_same(found, wanted, relative=1e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs, relative)


@pytest.mark.parametrize("keep_results", [True, False])
def test_gradients_and_dropout_masks_are_those_of_the_plain_function(keep_results):
    with Context(DEV="NUMPY"):
        blocks, x = [Block(), Block()], Tensor.randn(3, 5, 16)
        inputs = parameters([blocks, x])
        wrapped = [checkpoint(block, keep_results) for block in blocks]
        wanted = values_and_gradients(lambda: through(blocks, x), *inputs)
        assert_same(values_and_gradients(lambda: through(wrapped, x), *inputs), wanted)
        nested = checkpoint(through)
        assert_same(values_and_gradients(lambda: nested(wrapped, x), *inputs), wanted)


def test_second_derivatives_and_values_from_a_closure():
    x = Tensor([0.5, -1.0, 2.0], requires_grad=True)
    doubled = x * 2
    (slope,) = checkpoint(lambda y: (y * doubled).sin())(x).sum().gradient(x)
    at = x.numpy()
    assert_close(slope, 4 * at * np.cos(2 * at**2))
    assert_close(slope.sum().gradient(x)[0], 4 * np.cos(2 * at**2) - 16 * at**2 * np.sin(2 * at**2))


def test_a_wrapped_layer_has_its_parameters_and_updates_its_statistics_once():
    norm, x = nn.BatchNorm(4), Tensor.randn(8, 4).realize()
    wrapped = checkpoint(norm)
    assert nn.state.get_state_dict([wrapped]).keys() == nn.state.get_state_dict([norm]).keys()
    optimizer = nn.optim.SGD(nn.state.get_parameters(wrapped))
    with Tensor.train():
        wrapped(x).square().sum().backward()
        optimizer.step()
    assert_close(wrapped.running_mean, 0.1 * x.numpy().mean(0))
    with pytest.raises(TypeError, match="expected a function"):
        checkpoint(x)


def test_a_jitted_step_with_changing_lengths_follows_the_plain_one():
    def losses(wrap):
        Tensor.manual_seed(0)
        blocks = [wrap(Block()), wrap(Block())]
        trainer = nn.training.Trainer(nn.optim.SGD(nn.state.get_parameters(blocks), 0.1))
        step = TinyJit(Tensor.train()(lambda x: trainer.step(through(blocks, x))))
        rows = np.random.default_rng(0).standard_normal((2, 9, 16), np.float32)
        return [step(Tensor(rows[:, :length].copy())).item() for length in (9, 5, 7, 6, 6, 3)]

    with Context(DEV="NUMPY"):
        assert_close(np.array(losses(checkpoint)), losses(lambda block: block))


def test_attention_with_dropout_on_a_gpu(gpu):
    def attend(x):
        return (x * 2).scaled_dot_product_attention(x, x.relu(), dropout_p=0.3, is_causal=True)

    with targeting(gpu, H100):
        x = Tensor.randn(1, 2, 70, 16).half().realize()
        wanted = values_and_gradients(lambda: attend(x).float().square().sum(), x)
        found = values_and_gradients(lambda: checkpoint(attend)(x).float().square().sum(), x)
    assert_same(found, wanted, 4e-3)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma2", "phi3"])
def test_the_switch_on_a_model(kind, tmp_path):
    small_model(kind, attention_dropout=0.2).save_pretrained(tmp_path)
    with Context(DEV="NUMPY"):
        model, ids = LlamaForCausalLM.from_pretrained(tmp_path), random_ids(2, 9)
        inputs, places = parameters(model), np.array([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
        wanted = values_and_gradients(lambda: model.loss(ids, position_ids=places), *inputs)
        model.gradient_checkpointing_enable()
        found = values_and_gradients(lambda: model.loss(ids, position_ids=places), *inputs)
    assert_same(found, wanted)


def test_the_switch_on_an_encoder():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    with Context(DEV="NUMPY"):
        model = Bert(BertConfig(vocab_size=96, num_hidden_layers=2, **sizes))
        inputs, ids = parameters(model.encoder), random_ids(2, 9)
        wanted = values_and_gradients(lambda: model(ids).sin().sum(), *inputs)
        model.gradient_checkpointing_enable()
        assert model(ids).node.region
        assert_same(values_and_gradients(lambda: model(ids).sin().sum(), *inputs), wanted)


def test_each_further_layer_costs_only_its_input():
    def arena(layers, checkpointing):
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=64, num_hidden_layers=layers))
        model.model.gradient_checkpointing = checkpointing
        inputs = parameters(model)
        loss = model.loss(random_ids(64, 32, vocab_size=64))
        return Schedule([x._cell for x in (loss, *loss.gradient(*inputs))]).plan.arenas["NUMPY"]

    hidden = 64 * 32 * 64 * 4
    with Context(DEV="NUMPY"):
        assert arena(5, True) - arena(2, True) <= 3 * 1.5 * hidden
        assert arena(5, False) - arena(2, False) >= 3 * 10 * hidden
