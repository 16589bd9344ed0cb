"""The `minigrad` command, the Llama example and the Llama benchmark, on a small model."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.llama import (
    edit_json,
    reference_greedy,
    reference_model,
    save_as_meta,
    train_sentencepiece,
)
from support.ranks import mpiexec

from extra.cli import main
from extra.tokenizer import Tokenizer
from minigrad import Context

ROOT = Path(__file__).parents[2]
TEMPLATE = "{% for m in messages %}{{ bos_token + m.content }}{% endfor %} then"


@pytest.fixture(scope="module")
def reference():
    return reference_model(vocab_size=300, max_position_embeddings=128, eos_token_id=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference):
    folder = train_sentencepiece(tmp_path_factory.mktemp("model"))
    reference.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    (folder / "text.txt").write_text("the quick brown fox saw the other lazy dog\n" * 9, "utf-16")
    return folder


@pytest.fixture
def run(capsys):
    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def reply(folder, reference, text, continues=False):
    tokenizer = Tokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(text)
    new = reference_greedy(reference, prompt, 6)[len(prompt) :]
    return "".join(tokenizer.stream(new, after=prompt if continues else ()))


def test_generate(run, folder, reference):
    command = ("generate", folder, "the fox", "--max-new-tokens", 6)
    assert run(*command) == (0, reply(folder, reference, "the fox then") + "\n", "")
    assert run(*command, "--raw")[1] == reply(folder, reference, "the fox", continues=True) + "\n"
    first, again, other = (run(*command, "--temperature", 2, "--seed", n) for n in (1, 1, 2))
    assert first == again != other


def test_generate_over_two_devices_and_two_ranks(run, folder):
    words = "generate", folder, "the quick", "--raw", "--max-new-tokens", 3
    with Context(DEV="NUMPY"):
        expected = run(*words)
        assert run(*words, "--max-memory", "NUMPY:1=100KB,NUMPY=1GB") == expected
    assert (
        mpiexec(2, "-m", "extra.cli", *words, "--tensor-parallel", DEV="NUMPY").stdout
        == expected[1]
    )


def test_generate_from_metas_layout(run, tmp_path, folder, reference):
    shutil.copy(folder / "tokenizer.model", tmp_path)
    _, output, _ = run("generate", save_as_meta(reference, tmp_path / "7B"), "a", "--max-new", 6)
    assert output == reply(folder, reference, "a", continues=True) + "\n"


def test_chat_remembers_until_the_context_is_full(run, folder, reference, monkeypatch):
    long = "the fox " * 58
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"the fox\n\nthe dog\n{long}\n"))
    status, output, notes = run("chat", folder, "--max-new-tokens", 6)
    first = reply(folder, reference, "the fox then")
    second = reply(folder, reference, f"the fox<s>{first}<s>the dog then")
    assert output == f"{first}\n{second}\n{reply(folder, reference, long + 'then')}\n"
    assert status == 0 and notes.count("forgotten") == 2


@pytest.mark.parametrize(
    "encoding, end", [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_chat_reads_redirected_files(run, folder, reference, monkeypatch, encoding, end):
    saved = io.BufferedReader(io.BytesIO(f"café{end}the dog{end}".encode(encoding)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(saved, "ascii", newline="\n"))
    first = reply(folder, reference, "café then")
    second = reply(folder, reference, f"café<s>{first}<s>the dog then")
    assert run("chat", folder, "--max-new-tokens", 6)[:2] == (0, f"{first}\n{second}\n")


def test_perplexity(run, folder, reference):
    options = ("--seq-len", 16, "--windows", 3, "--skip", 1)
    status, output, _ = run("perplexity", folder, folder / "text.txt", *options)
    ids = Tokenizer.from_pretrained(folder).encode((folder / "text.txt").read_text("utf-16"), False)
    windows = torch.tensor(ids[16:64]).view(3, 16)
    expected = np.exp(reference(windows, labels=windows).loss.item())
    label, value = output.splitlines()[-1].split()
    assert (status, label) == (0, "perplexity:") and float(value) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "required: COMMAND"),
        (["translate"], "invalid choice"),
        (["generate", "MODEL"], "required: PROMPT"),
        (["generate", "MODEL", ""], "the prompt is empty"),
        (["generate", "MODEL", "fox " * 200], "the model's context is 128"),
        (["generate", "MODEL", "caf\udce9"], "not valid Unicode"),
        (["generate", "MODEL", "a", "--max-new-tokens", "999"], "there is room for"),
        (["generate", "MODEL", "a", "--temperature", "-1"], "temperature must be"),
        (["generate", "MODEL", "a", "--top-p", "90"], "top_p must be"),
        (["generate", "MODEL", "a", "--dtype", "int4"], "invalid choice"),
        (["generate", "MODEL", "a", "--max-memory", "4GB"], "write DEVICE=SIZE"),
        (["generate", "MODEL/absent", "a"], "no file or folder"),
        (["generate", "MODEL/text.txt", "a"], "not a valid safetensors file"),
        (["perplexity", "MODEL", "MODEL/absent.txt"], "absent.txt: No such file"),
        (["perplexity", "MODEL", "MODEL"], "Is a directory"),
        (["generate", "MODEL", "the", "fox"], "needs quotes"),
        (["generate", "MODEL/absent", "a", "--top-k", "-1"], "top_k must be"),
        (["chat", "MODEL", "--top-p", "90"], "top_p must be"),
        (["chat", "MODEL", "--max-new-tokens", "-1"], "0 or more"),
        (["chat", "MODEL", "--max-new-tokens", "128"], "no room for a prompt"),
        (["perplexity", "MODEL", "MODEL/text.txt"], "--seq-len is 512; the model's context is 128"),
        (["perplexity", "MODEL", "MODEL/text.txt", "--seq-len", "99", "--skip", "9"], "too short"),
        (["perplexity", "MODEL", "MODEL/text.txt", "--seq-len", "1"], "at least 2 tokens"),
        (["perplexity", "MODEL", "MODEL/text.txt", "--seq-len=9", "--windows=0"], "needed, not 0"),
    ],
)
def test_a_mistake_gives_one_line(run, folder, words, cause):
    status, output, errors = run(*(word.replace("MODEL", str(folder)) for word in words))
    assert status and not output and cause in errors and errors.count("\n") == 1


def test_streams_that_the_shell_closed(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(sys, "stdout", None)
    assert run("chat", folder) == (0, "", "")


def python(*words, **settings):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **settings}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)


def test_a_truncated_file_from_the_shell(tmp_path, folder):
    weights = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    result = python("-m", "extra.cli", "generate", weights.parent, "the fox")
    assert result.returncode == 1 and not result.stdout
    assert "cut short" in result.stderr and result.stderr.count("\n") == 1


def test_the_example(folder):
    result = python("examples/llama.py", folder)
    assert result.returncode == 0 and "The capital of France is" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "words, cause",
    [
        (["llama.py", "./absent"], "no file or folder"),
        (["finetune_lora.py", "README.md", "--save", "absent/adapters"], "a folder that exists"),
    ],
)
def test_a_mistake_in_an_example(words, cause):
    result = python(f"examples/{words[0]}", *words[1:])
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("attention", ["written", "fused"])
def test_the_peer_decodes_as_transformers_does(monkeypatch, reference, attention):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from llama_peer import Case, Decoder, LlamaConfig

    peer = Decoder(LlamaConfig.from_dict(reference.config.to_dict()), torch.float32)
    # Both list their weights in this order, once the projections are joined.
    weights = [reference.model.norm.weight, reference.model.embed_tokens.weight]
    for layer in reference.model.layers:
        query, key, value, *others, first_gain, second_gain = layer.parameters()
        weights += [first_gain, second_gain, torch.cat([query, key, value]), *others]
    for own, weight in zip(peer.parameters(), [*weights, reference.lm_head.weight], strict=True):
        own.requires_grad_(False).copy_(weight)
    step, _ = peer.stepper(Case(2, 4, 8), attention, compiled=False)
    assert [step()[1].item() for _ in range(8)] == reference_greedy(reference, [0], 8)[1:]


@pytest.mark.parametrize("peer", ["", pytest.param("torch", marks=pytest.mark.slow)])
def test_the_benchmark(peer):
    settings = {"BS": "1", "SEQ_LEN": "12", "TOKENS": "4", "PREFILL": "16", "BANDWIDTH": "10"}
    result = python("benchmarks/llama.py", MODEL="tiny", PEER=peer, **settings)
    assert result.returncode == 0, result.stderr
    for words in ("position 12", "tok/s", "of bandwidth", "first token", "memory", "prefill, 16"):
        assert words in result.stdout
    assert ("torch.compile" in result.stdout) == ("transformers" in result.stdout) == bool(peer)
