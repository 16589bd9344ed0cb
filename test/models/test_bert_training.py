"""Jitted training from real weights on real text, beside PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.bert import (
    MINILM,
    NO_DROPOUT,
    TorchLamb,
    masked_batches,
    relative_error,
    torch_device,
)
from support.data import model_folder

from extra.models.bert import BertForPretraining
from minigrad import Tensor, TinyJit, nn
from minigrad.nn.training import Trainer, warmup_linear


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """MiniLM with the pretraining heads that it lacks, saved so that both sides begin alike."""
    Tensor.manual_seed(0)
    with pytest.warns(UserWarning, match="untrained"):
        model = BertForPretraining.from_pretrained(model_folder(MINILM), **NO_DROPOUT)
    model.save_pretrained(folder := tmp_path_factory.mktemp("start"))
    return folder


def our_loss(model, ids, mask, places, words):
    return model.loss(*model(ids, mask, masked_lm_positions=places), words)


def torch_loss(model, batch):
    ids, mask, places, words = (torch.tensor(array).long().to(model.device) for array in batch)
    hidden = model.bert(ids, mask).last_hidden_state
    chosen = hidden[torch.arange(len(ids), device=model.device)[:, None], places]
    return F.cross_entropy(model.cls.predictions(chosen).flatten(0, 1), words.flatten())


def torch_model(folder):
    return transformers.BertForPreTraining.from_pretrained(folder).to(torch_device()).train()


@pytest.mark.parametrize(
    "kind, lr", [pytest.param("AdamW", 1e-4, marks=pytest.mark.slow), ("LAMB", 2e-3)]
)
@Tensor.train()
def test_twenty_steps_follow_pytorch(start, kind, lr):
    batches = masked_batches(start, 4, 2, 32) * 5
    model, theirs = BertForPretraining.from_pretrained(start), torch_model(start)
    before = {name: param.detach().clone() for name, param in theirs.named_parameters()}
    optimizer = getattr(nn.optim, kind)(nn.state.get_parameters(model), lr=lr, weight_decay=0.01)
    if kind == "LAMB":
        torch_optimizer = TorchLamb(theirs.parameters(), lr, weight_decay=0.01)
    else:
        torch_optimizer = torch.optim.AdamW(theirs.parameters(), lr, weight_decay=0.01, fused=True)

    @TinyJit
    def step(batch):
        optimizer.zero_grad()
        return our_loss(model, *batch).backward().realize(*optimizer.schedule_step())

    ours, expected = [step([Tensor(array) for array in batch]).item() for batch in batches], []
    for batch in batches:
        torch_optimizer.zero_grad()
        (loss := torch_loss(theirs, batch)).backward()
        torch_optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(ours, expected, rtol=1e-3)
    assert np.mean(ours[-4:]) < 0.9 * np.mean(ours[:4])
    state = nn.state.get_state_dict(model)
    for name, param in theirs.named_parameters():
        # Softmax ignores the key's bias, so its gradient is rounding noise, which Adam magnifies.
        if not name.endswith("key.bias"):
            change = state[name].numpy() - before[name].cpu().numpy()
            assert relative_error(change, param - before[name]) < 0.02, name


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@Tensor.train()
def test_two_hundred_mixed_precision_steps_follow_pytorch_and_resume(start, dtype, tmp_path):
    batches = masked_batches(start, 200, 4, 32)

    def run(first, save_at=None):
        model = BertForPretraining.from_pretrained(start)
        optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=1e-4)
        # A scale that never overflows, since a skipped step would put the curves out of step.
        scale = dtype == "float16" and nn.training.LossScale(256.0)
        schedule = warmup_linear(20, 200)
        trainer = Trainer(
            optimizer, dtype=dtype, max_grad_norm=1.0, schedule=schedule, loss_scale=scale
        )
        step = TinyJit(lambda batch: trainer.step(our_loss(model, *batch)))
        if first:
            assert trainer.load(tmp_path / "checkpoint") == first
        for number in range(first, 200):
            if number == save_at:
                trainer.save(tmp_path / "checkpoint", number)
            yield step([Tensor(array) for array in batches[number]]).item()
        assert trainer.steps.item() == 200

    ours = list(run(0, save_at=160))
    theirs, expected = torch_model(start), []
    torch_optimizer = torch.optim.AdamW(theirs.parameters(), 1e-4, fused=True)
    # Half precision alone moves PyTorch's early losses by 1%, so it is compared like with like.
    # The exception is float16 on a CPU, where PyTorch takes seconds for each step.
    mixed = dtype == "bfloat16" or torch_device() == "cuda"
    scaler = torch.amp.GradScaler(torch_device(), 256.0, enabled=mixed and dtype == "float16")
    for number, batch in enumerate(batches):
        torch_optimizer.param_groups[0]["lr"] = 1e-4 * min((number + 1) / 20, (200 - number) / 180)
        torch_optimizer.zero_grad()
        with torch.autocast(torch_device(), getattr(torch, dtype), enabled=mixed):
            loss = torch_loss(theirs, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(torch_optimizer)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        scaler.step(torch_optimizer)
        scaler.update()
        expected.append(loss.item())
    print(f"largest gap: {np.abs(np.divide(ours, expected) - 1).max():.2%}")
    np.testing.assert_allclose(ours, expected, rtol=0.01)
    assert np.mean(ours[-20:]) < 0.9 * np.mean(ours[:4])  # from where it began
    # Not exactly equal everywhere: a GPU adds the embeddings' gradients in no fixed order.
    np.testing.assert_allclose(list(run(160)), ours[160:], rtol=2e-3)
