"""`minigrad finetune`, against transformers with peft."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
from support.chats import conversations, logged, their_loss, their_losses, write_chats
from support.data import model_folder
from support.llama import (
    assert_close,
    edit_json,
    random_ids,
    reference_logits,
    reference_model,
    train_sentencepiece,
)
from support.ranks import mpiexec

from extra.cli import main
from extra.finetuning.examples import read_records, to_examples
from extra.finetuning.rows import Batches
from extra.finetuning.steps import Steps
from extra.models.llama import LlamaForCausalLM
from extra.tokenizer import Tokenizer
from minigrad import Context
from minigrad.nn.state import get_parameters

peft = pytest.importorskip("peft")
TEMPLATE = "{% for m in messages %}{{ bos_token ~ m.content ~ eos_token }}{% endfor %}"
IDS = random_ids(1, 9)
SMALL = "--seq-len 96 --batch-size 3 --lr 0.003".split()
CONSTANT = "--schedule constant --warmup 0 --held-out 0".split()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = train_sentencepiece(tmp_path_factory.mktemp("base"))
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    reference_model(vocab_size=300, **sizes).save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    write_chats(folder / "chats.jsonl", conversations(14))
    return folder


@pytest.fixture
def run(capsys, base):
    def run(out, *options, model=base, data=base / "chats.jsonl", device="NUMPY"):
        capsys.readouterr()
        with Context(DEV=device):
            status = main([str(word) for word in ("finetune", model, data, out, *options)])
        return status, *capsys.readouterr()

    return run


def batches_of(folder, data, length, size):
    examples = to_examples("", read_records(data), Tokenizer.from_pretrained(folder), length, 1e9)
    return Batches(examples.kept, length, size, packing=True, seed=0)


def weights(out):
    return next(out.glob("*model.safetensors")).read_bytes()


def follow_peft(run, model, data, folder, length, size, steps, lr, device):
    """Both start from an adapter that peft made."""
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    (theirs := peft.get_peft_model(plain, config)).save_pretrained(folder / "start")
    options = f"--seq-len {length} --batch-size {size} --steps {steps} --lr {lr}".split()
    options += ["--adapter", folder / "start", "--dtype", "float32", *CONSTANT]
    assert run(folder / "ours", *options, model=model, data=data, device=device)[0] == 0
    expected = their_losses(theirs, batches_of(model, data, length, size), steps, lr)
    found = list(logged(folder / "ours").values())
    print("losses", expected[0], expected[-1], np.abs(np.divide(found, expected) - 1).max())
    np.testing.assert_allclose(found, expected, rtol=0.01)
    theirs.save_pretrained(folder / "theirs")
    for name in ("ours", "theirs"):
        there = peft.AutoPeftModelForCausalLM.from_pretrained(folder / name, dtype=torch.float32)
        here = LlamaForCausalLM.from_pretrained(
            folder / name, dtype="float32", device=device or None
        )
        assert_close(here(IDS), reference_logits(there.requires_grad_(False), IDS))
    return found


def test_lora_follows_peft(run, base, tmp_path):
    follow_peft(run, base, base / "chats.jsonl", tmp_path, 96, 3, 6, 0.01, "NUMPY")


@pytest.mark.slow
def test_a_real_model_follows_peft_for_fifty_steps(run, tmp_path):
    model = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    data = write_chats(tmp_path / "chats.jsonl", conversations(120))
    losses = follow_peft(run, model, data, tmp_path, 128, 1, 50, 2e-4, "")
    assert losses[-1] < losses[0] / 2


def test_all_weights_follow_transformers_in_ragged_micro_batches(run, base, tmp_path):
    assert run(tmp_path, *SMALL, *CONSTANT, *"--full --steps 5 --micro-batch 2".split())[0] == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    expected = their_losses(theirs, batches_of(base, base / "chats.jsonl", 96, 3), 5, 0.003)
    np.testing.assert_allclose(list(logged(tmp_path).values()), expected, rtol=1e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        assert_close(reference_logits(saved, IDS), reference_logits(theirs, IDS), 1e-3)


def test_packed_documents_have_the_loss_and_gradients_of_separate_ones(base):
    batches = batches_of(base, base / "chats.jsonl", 200, 2)
    assert min(map(len, rows := batches.at(0))) > 1
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    (expected := their_loss(theirs, sum(rows, []))).backward()
    model = LlamaForCausalLM.from_pretrained(base, device="NUMPY")
    params = [each.requires_grad_() for each in get_parameters(model)]
    ids, labels, positions = batches.arrays(rows, 2)
    loss = model.loss(ids, labels, position_ids=positions).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    norms = [each.grad.norm().item() for each in theirs.parameters()]
    found = [np.linalg.norm(each.grad.numpy()) for each in params]
    np.testing.assert_allclose(sorted(found), sorted(norms), rtol=1e-4)
    assert_close(
        model.model.embed_tokens.weight.grad, theirs.model.embed_tokens.weight.grad.numpy()
    )


def test_an_interrupted_run_resumes_exactly(run, base, tmp_path, monkeypatch):
    options = [*SMALL, *"--steps 6 --save-every 2 --dropout 0.2 --quant int8".split()]
    status, out, progress = run(whole := tmp_path / "whole", *options)
    assert status == 0 and "tokens/s" in progress and "held-out loss at step 6" in out
    train, calls = Steps.train, iter(range(6))

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return train(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Steps, "train", interrupted)
        assert run(parts := tmp_path / "parts", *options)[0] == 130
    assert "--resume continues it" in run(parts, *options)[2]
    assert "--rank 4: it was 16" in run(parts, "--resume", "--rank", 4)[2]
    other = write_chats(tmp_path / "other.jsonl", conversations(14, seed=1))
    assert "other data" in run(parts, "--resume", data=other)[2]
    assert "resumed at step 2" in run(parts, "--resume")[1]
    assert weights(parts) == weights(whole) and logged(parts) == logged(whole)
    assert logged(parts, "held_out/loss") == logged(whole, "held_out/loss")

    assert run(parts, "--resume", "--merge")[0] == 0
    merged = LlamaForCausalLM.from_pretrained(parts, device="NUMPY")
    assert merged.model.layers[0].mlp.up_proj.weight.dtype.bits == 8
    adapted = LlamaForCausalLM.from_pretrained(whole, quant="int8", device="NUMPY")
    exact = LlamaForCausalLM.from_pretrained(whole, device="NUMPY")
    rounding, merging = ((each(IDS) - adapted(IDS)).std().item() for each in (exact, merged))
    assert merging < 1.5 * rounding


@pytest.mark.slow
def test_the_other_commands_take_the_adapter(run, base, tmp_path, capsys):
    (text := tmp_path / "book.txt").write_text("the quick brown fox saw the lazy dog\n" * 9)
    options = "--seq-len 16 --steps 8 --lr 0.02 --optimizer muon --checkpointing".split()
    assert run(out := tmp_path / "out", *options, data=text)[0] == 0

    def perplexity(*model):
        assert main(list(map(str, ["perplexity", *model, text, "--seq-len", 16]))) == 0
        return float(capsys.readouterr().out.split()[-1])

    with Context(DEV="NUMPY"):
        assert main(["quantize", str(out), str(tmp_path / "small"), "--bits", "8"]) == 0
        assert perplexity(base, "--adapter", out) == perplexity(out) < perplexity(base) / 2
        assert perplexity(tmp_path / "small") == pytest.approx(perplexity(out), rel=0.05)


@pytest.mark.parametrize(
    "options, complaint",
    [
        ("--full --rank 4", "--rank does not go with --full"),
        ("--full --quant int4", "--quant does not go with --full"),
        ("--steps 2 --epochs 1", "--epochs does not go with --steps"),
        ("--seq-len 600", "context is 512"),
        ("--seq-len 4", "nothing to learn in the first 4 tokens"),
        ("--targets wq", "'wq', which is not in the model"),
        ("--adapter {other}", r"does not fit this model"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, tmp_path, options, complaint):
    if "other" in options:
        config = peft.LoraConfig(target_modules=["q_proj"])
        peft.get_peft_model(reference_model(), config).save_pretrained(tmp_path / "other")
    status, _, errors = run(tmp_path / "out", *options.format(other=tmp_path / "other").split())
    assert status == 1 and complaint in errors and errors.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_cut_examples_are_reported_and_a_foreign_folder_is_kept(run, base, tmp_path):
    out = run(tmp_path, "--seq-len", 60, "--steps", 1)[1]
    examples = batches_of(base, base / "chats.jsonl", 512, 1).rows
    count = sum(len(each.ids) > 60 for row in examples for each in row)
    assert count and f"cut short at 60 tokens: {count} examples" in out
    assert "neither an empty folder" in run(base, "--resume")[2]


@pytest.mark.slow
def test_a_run_that_is_killed_on_the_compiled_device_resumes_exactly(run, base, tmp_path):
    options = [*SMALL, *"--steps 300 --save-every 7 --dropout 0.1 --checkpointing".split()]
    assert run(whole := tmp_path / "whole", *options, device="")[0] == 0
    command = ["-m", "extra.cli", "finetune", base, base / "chats.jsonl", tmp_path / "parts"]
    settings = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, *command, *options], env=settings) as process:
        while process.poll() is None and not list(tmp_path.glob("parts/training/checkpoint*")):
            time.sleep(0.01)
        process.kill()
    status, out, _ = run(parts := tmp_path / "parts", "--resume", device="")
    assert status == 0 and "resumed" in out and "tokens a second" in out
    assert weights(parts) == weights(whole) and logged(parts) == logged(whole)


@pytest.mark.slow
def test_two_ranks_with_sharded_state_follow_one_process(run, base, tmp_path):
    options = [*SMALL, *"--full --schedule constant --warmup 0 --held-out 0.2".split()]
    assert run(alone := tmp_path / "alone", *options, "--steps", 5)[0] == 0
    command = ["-m", "extra.cli", "finetune", base, base / "chats.jsonl", tmp_path / "ranks"]
    assert mpiexec(2, *command, *options, "--steps", 3, DEV="NUMPY").stdout.count("wrote") == 1
    assert run(ranks := tmp_path / "ranks", "--resume", "--steps", 5)[0] == 0
    assert logged(ranks) == pytest.approx(logged(alone), rel=1e-4)
    assert logged(ranks, "held_out/loss")[0] == pytest.approx(logged(alone, "held_out/loss")[0])
