"""The manual's examples and the example programs of release 0.1.0 run on today's code.

The copies end in .txt, so that no formatter or renaming brings them up to date. Small models in
folders stand in for those on the Hub.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.bert import TINY
from support.llama import edit_json, reference_model, train_sentencepiece

from extra.models.bert import BertForPretraining

HERE = Path(__file__).parent
LLAMA, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "the quick brown fox saw the other lazy dog\n" * 9


def write_llama(home, vocab_size):
    (folder := home / LLAMA).mkdir(parents=True)
    sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, vocab_size=vocab_size)
    reference_model(**sizes).save_pretrained(train_sentencepiece(folder))
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    return home


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = write_llama(tmp_path_factory.mktemp("released"), 300)
    (home / "text.txt").write_text(TEXT)
    BertForPretraining(**{**TINY, "num_hidden_layers": 1}).save_pretrained(home / BERT)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(TEXT.split())]
    (home / BERT / "vocab.txt").write_text("\n".join(words))
    return home


def run(home, *arguments):
    paths = os.pathsep.join([str(HERE.parents[1]), *sys.path])
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=home,
        env={**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def example(home, name, arguments):
    return run(home, HERE / "examples" / f"{name}.txt", *arguments.split())


@pytest.mark.parametrize("page", sorted(path.stem for path in HERE.glob("manual/*.txt")))
def test_the_manual(page, home, tmp_path):
    if page == "distributed":
        pytest.importorskip("mpi4py")
        home = write_llama(tmp_path, 3600)  # the page spells out its ids
    run(home, HERE / "manual" / f"{page}.txt")


def test_llama(home):
    assert "The capital of France is" in example(home, "llama", "")


def test_finetune_lora(home):
    arguments = "text.txt --steps 4 --seq-len 8 --held-out 2 --lr 0.01 --save lora.safetensors"
    before, after = re.findall(r"loss \w+: (\S+)", example(home, "finetune_lora", arguments))
    assert float(after) < float(before) and (home / "lora.safetensors").is_file()


def test_train_bert(home):
    arguments = "text.txt --seq-len 16 --out run --steps"
    assert example(home, "train_bert", f"{arguments} 2").count("loss") == 2
    assert example(home, "train_bert", f"{arguments} 3 --resume").count("loss") == 1


def test_train_shapes(home):
    assert "accuracy" in example(home, "train_shapes", "--steps 3")
