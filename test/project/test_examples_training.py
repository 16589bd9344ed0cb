"""The training examples, run as a user would run them."""

import importlib
import json
import os
import re
import shutil
import signal

import pytest
from support.bert import MINILM, TINY
from support.data import model_folder
from support.ranks import mpiexec

from extra.models.bert import BertForPretraining
from minigrad import Context

train_bert, train_shapes = map(importlib.import_module, ("train_bert", "train_shapes"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    BertForPretraining(**{**TINY, "num_hidden_layers": 1}).save_pretrained(folder)
    words = list(dict.fromkeys(re.findall("[a-z]+", train_bert.TEXT.lower())))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join(special + words[:48]), encoding="utf-8-sig")
    return ["--model", str(folder), "--seq-len", "16"]


def run(capsys, *arguments):
    status = train_bert.main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    return status, [float(loss) for loss in re.findall(r"loss (\S+)", printed.out)], printed.err


@pytest.mark.slow
def test_two_ranks_follow_one_process_with_twice_the_batch(model, capsys, tmp_path):
    folder = shutil.copytree(model[1], tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    settings.update(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    (folder / "config.json").write_text(json.dumps(settings))
    common = "--model", folder, "--seq-len", 16, "--steps", 6, "--lr", 0.01
    _, alone, _ = run(capsys, *common, "--batch-size", 4)
    printed = mpiexec(2, train_bert.__file__, *common, "--batch-size", 2, "--out", tmp_path / "run")
    together = [float(loss) for loss in re.findall(r"loss (\S+)", printed.stdout)]
    assert len(alone) == 6 and together == pytest.approx(alone, abs=2e-4)
    assert (tmp_path / "run" / "model.safetensors").is_file()


def test_packed_lines_follow_padded_ones(model, capsys, tmp_path):
    folder = shutil.copytree(model[1], tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    settings.update(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    (folder / "config.json").write_text(json.dumps(settings))
    common = "--model", folder, "--seq-len", 16, "--steps", 6, "--lr", 0.01, "--lines"
    with Context(DEV="NUMPY"):
        padded, packed = (run(capsys, *common, *more)[1] for more in ([], ["--pack"]))
    assert len(padded) == 6 and packed == pytest.approx(padded, abs=2e-4)


def test_an_interrupted_run_resumes_on_the_same_curve(model, capsys, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text(train_bert.TEXT, encoding="utf-16", newline="\r\n")
    common = [text, *model, "--steps", 7]
    status, whole, _ = run(capsys, *common)
    assert (status, len(whole)) == (0, 7)
    fetch = train_bert.Batches.__getitem__

    def interrupting(self, number):
        if number == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return fetch(self, number)

    monkeypatch.setattr(train_bert.Batches, "__getitem__", interrupting)
    common += ["--out", tmp_path / "run"]
    status, first, _ = run(capsys, *common)
    assert (status, len(first)) == (130, 3)
    assert "--resume" in run(capsys, *common)[2]
    assert "seed 0, not 1" in run(capsys, *common, "--resume", "--seed", 1)[2]
    assert first + run(capsys, *common, "--resume")[1] == pytest.approx(whole, abs=2e-4)
    assert BertForPretraining.from_pretrained(tmp_path / "run").config.vocab_size == 53


def test_special_tokens_under_other_names(model, capsys, tmp_path):
    folder = shutil.copytree(model[1], tmp_path / "model")
    names = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}
    words = (folder / "vocab.txt").read_text("utf-8")
    (folder / "vocab.txt").write_text(
        words.replace("[CLS]\n[SEP]\n[MASK]", "<s>\n</s>\n<mask>"), "utf-8"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    expected = run(capsys, *model, "--steps", 1)[:2]
    assert expected[0] == 0 and run(capsys, *model, "--steps", 1, "--model", folder)[:2] == expected


def test_mistakes_get_one_line(model, capsys, tmp_path):
    (tmp_path / "blank").write_text(" \n")
    for arguments, complaint in (
        ([tmp_path / "blank"], "no words"),
        ([tmp_path / "absent"], "absent"),
        (["--seq-len", 17], "limit is 16"),
        (["--out", tmp_path, "--resume"], "does not exist"),
    ):
        status, _, errors = run(capsys, *model, *arguments)
        assert status == 1 and complaint in errors and errors.count("\n") == 1


@pytest.mark.slow
def test_the_default_run_learns(capsys):
    status, losses, _ = run(capsys, "--model", model_folder(MINILM))
    assert status == 0 and losses[-1] < 0.9 * losses[0]


@pytest.mark.slow
def test_the_classifier_learns():
    assert train_shapes.train(100) > 0.85
