"""Whole models on batches of changing shape and on packed sequences, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from support.bert import NO_DROPOUT, TINY
from support.decoders import ARCHITECTURES, small_model
from support.llama import assert_close, random_ids, reference_greedy, reference_logits

from extra.generation import decoder
from extra.generation.generate import _idle
from extra.models.bert import BertForSequenceClassification
from extra.models.llama import LlamaForCausalLM
from extra.models.packing import first_tokens, pack
from extra.perplexity import window_losses
from minigrad import Context, Tensor, TinyJit, nn
from minigrad.engine import plan


@pytest.fixture(autouse=True)
def on_numpy():
    with Context(DEV="NUMPY"):
        yield


def padded(lengths, vocabulary=53):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = 3 + random_ids(*mask.shape, seed=sum(lengths), vocab_size=vocabulary - 3)
    return np.where(mask, ids, 1).astype(np.int32), mask.astype(np.int32)


def classifier(folder, kind):
    config = transformers.AutoConfig.for_model(kind, **TINY, **NO_DROPOUT, num_labels=3)
    theirs = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    theirs.save_pretrained(folder)
    return BertForSequenceClassification.from_pretrained(folder, dtype="float32"), theirs


def llama(folder, kind="llama", **changes):
    (theirs := small_model(kind, **changes)).save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder, dtype="float32"), theirs


@pytest.mark.parametrize("kind, packed", [("bert", False), ("bert", True), ("roberta", True)])
def test_an_encoders_losses_and_gradients_at_each_shape(tmp_path, kind, packed):
    ours, theirs = classifier(tmp_path, kind)
    weights = nn.state.get_state_dict(ours)

    @TinyJit
    def step(labels, ids, **inputs):
        loss = ours(ids, **inputs).sparse_categorical_crossentropy(labels)
        return loss, loss.gradient(*weights.values(), materialize_grads=True)

    batches = [(3, 9, 5), (14, 2, 2), (6, 1, 7), (13, 14), (2, 3, 4), (5, 8)]
    for lengths in batches:
        (ids, mask), labels = padded(lengths), np.arange(len(lengths)) % 3
        theirs.zero_grad()
        wanted = theirs(torch.tensor(ids), torch.tensor(mask), labels=torch.tensor(labels)).loss
        wanted.backward()
        inputs = {"attention_mask": mask}
        if packed:
            ids, positions = pack(mask, ids)
            inputs = {"position_ids": positions, "starts": first_tokens(positions)}
        tensors = {name: Tensor(array) for name, array in inputs.items()}
        loss, gradients = step(Tensor(labels), Tensor(ids), **tensors)
        assert loss.item() == pytest.approx(wanted.item(), 1e-4)
        for name, gradient in zip(weights, gradients, strict=True):
            expected = theirs.get_parameter(name).grad
            np.testing.assert_allclose(gradient.numpy(), expected, atol=2e-5, err_msg=name)
    assert len(step.captures) == 2 and sum(each.replays for each in step.captures) == 3


def test_robertas_own_count_of_positions_is_understood_too(tmp_path):
    ours, theirs = classifier(tmp_path, "roberta")
    ids, mask = padded((5, 5))
    positions = np.tile(np.arange(2, 7), (2, 1))
    wanted = theirs(torch.tensor(ids), position_ids=torch.tensor(positions)).logits.detach()
    assert_close(ours(ids, position_ids=positions), wanted.numpy())
    with pytest.raises(ValueError, match="position_ids holds 14"):
        ours(ids, position_ids=[[0, 1, 2, 3, 14]])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_decoder_keeps_packed_sequences_apart(tmp_path, kind):
    ours, theirs = llama(tmp_path, kind)
    step = TinyJit(lambda ids, positions: ours(ids, position_ids=positions))
    for lengths in ((9, 4), (1, 12, 7), (3, 3, 9, 2), (30,)):
        ids, mask = padded(lengths)
        rows = (
            reference_logits(theirs, row[None, :n]) for row, n in zip(ids, lengths, strict=True)
        )
        assert_close(step(*map(Tensor, pack(mask, ids))), np.concatenate(list(rows), 1))
    assert [each.replays for each in step.captures] == [2]


def test_bad_packing_is_refused(tmp_path):
    ours, _ = llama(tmp_path)
    with pytest.raises(ValueError, match=r"position_ids is \(1, 2\), but input_ids is \(1, 3\)"):
        ours([[1, 2, 3]], position_ids=[[0, 1]])
    with pytest.raises(ValueError, match="position_ids holds 512"):
        ours([[1, 2]], position_ids=[[0, 512]])
    with pytest.raises(ValueError, match="row 1 of the mask has no real token"):
        pack([[1, 0], [0, 0]], [[5, 6], [7, 8]])
    with pytest.raises(ValueError, match=r"the mask is \(1, 2\), and the arrays are \(1, 3\)"):
        pack([[1, 0]], [[5, 6, 7]])


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "mixtral")) for kind in ARCHITECTURES],
)
def test_one_capture_reads_every_prompt(tmp_path, kind):
    ours, theirs = llama(tmp_path, kind)
    for length in (20, 23, 17, 31):
        prompt = random_ids(length, seed=length).tolist()
        assert ours.generate(prompt, 2).tolist() == [reference_greedy(theirs, prompt, 2)]
    assert [each.replays for each in _idle[ours].captured[decoder._forward].captures] == [2, 2]


def test_a_chat_compiles_only_when_its_cache_doubles(tmp_path):
    (ours, theirs), text, made = llama(tmp_path, num_hidden_layers=1), [], []
    for turn in range(8):
        text += random_ids(35 + turn, seed=turn).tolist()
        known = set(plan._kernels.entries)
        wanted, (text,) = reference_greedy(theirs, text, 3), ours.generate(text, 3).tolist()
        assert text == wanted
        made.append((_idle[ours].geometry.capacity, bool(set(plan._kernels.entries) - known)))
    assert made[2:] == [(256, False)] * 4 + [(512, True), (512, False)]


def test_the_losses_of_documents_of_any_length(tmp_path):
    ours, theirs = llama(tmp_path)
    documents = [random_ids(length, seed=length) for length in (9, 30, 2, 17)]
    tensors = (torch.tensor(each[None]) for each in documents)
    wanted = [theirs(ids, labels=ids).loss.item() for ids in tensors]
    np.testing.assert_allclose(window_losses(ours, documents, ours.device), wanted, 1e-4)
    with pytest.raises(ValueError, match="at least 2 tokens"):
        window_losses(ours, [[5]], ours.device)
