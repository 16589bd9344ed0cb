"""The `minigrad` command, the Llama example and the Llama benchmark, on a small model."""

import io
import json
import os
import shutil
import signal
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
from extra.generation import Engine, Reply, complete
from extra.models.llama import LlamaForCausalLM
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


def reply(folder, reference, text, continues=False, count=6):
    tokenizer = Tokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(text)
    new = reference_greedy(reference, prompt, count)[len(prompt) :]
    return "".join(tokenizer.stream(new, after=prompt if continues else ()))


def test_generate(run, folder, reference):
    command = ("generate", folder, "the fox", "--max-new-tokens", 6)
    assert run(*command) == (0, reply(folder, reference, "the fox then") + "\n", "")
    assert run(*command, "--raw")[1] == reply(folder, reference, "the fox", continues=True) + "\n"
    first, again, other = (run(*command, "--temperature", 2, "--seed", n) for n in (1, 1, 2))
    assert first == again != other


@pytest.fixture
def interpreted():
    with Context(DEV="NUMPY", CPU=0, CUDA=0):
        yield


def test_stop_strings_drafts_and_the_models_settings(run, tmp_path, folder, reference, interpreted):
    command = ("generate", shutil.copytree(folder, tmp_path / "m"), "the fox", "--max-new", 6)
    edit_json(tmp_path / "m/generation_config.json", do_sample=True, temperature=3.0, top_k=9)
    wanted = reply(folder, reference, "the fox then")
    assert run(*command, "--draft", folder)[1] == wanted + "\n"
    assert run(*command, "--stop", wanted[3:5])[1] == wanted[: wanted.find(wanted[3:5])] + "\n"
    sampled = run(*command, "--generation-config", "--seed", 1)[1]
    assert sampled == run(*command, "--temperature=3", "--top-k=9", "--seed=1")[1] != wanted + "\n"


def test_many_prompts(run, tmp_path, folder, reference, interpreted):
    texts, chat = ["the lazy dog", "a"], [{"role": "user", "content": "a"}]
    wanted = [reply(folder, reference, f"{each} then") for each in texts]
    (tmp_path / "a.txt").write_text("the lazy dog\r\n\r\na", "utf-16")
    (tmp_path / "a.jsonl").write_text(f'"the lazy dog"\n{json.dumps({"id": 7, "messages": chat})}')
    for name, last in (("a.txt", {"prompt": "a"}), ("a.jsonl", {"id": 7, "messages": chat})):
        output = run("generate", folder, "--input", tmp_path / name, "--max-new-tokens", 6)[1]
        records = list(map(json.loads, output.splitlines()))
        assert [each.pop("reply") for each in records] == wanted
        assert records[1] == last | {"finish_reason": "length"}
    engine = Engine(LlamaForCausalLM.from_pretrained(folder), max_requests=2)
    replies = complete(engine, Tokenizer.from_pretrained(folder), [chat, "the", chat], 6)
    continued = reply(folder, reference, "the", continues=True)
    assert [each.text for each in replies] == [wanted[1], continued, wanted[1]]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("{", "not valid JSON"),
        ('{"text": "a"}', 'either "prompt" or "messages"'),
        ('{"prompt": "a", "reply": "b"}', 'a "reply" already'),
        ('{"messages": [1]}', "not [1]"),
        (f'"{"fox " * 200}"', "context is 128"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_among_prompts(run, tmp_path, folder, line, cause):
    (tmp_path / "a.jsonl").write_text(f'"the fox"\n{line}\n')
    status, output, errors = run("generate", folder, "--input", tmp_path / "a.jsonl")
    assert status and not output and "a.jsonl, line 2: " in errors and cause in errors


def test_ctrl_c_ends_a_reply_and_not_the_chat(run, folder, reference, monkeypatch, interpreted):
    def read(own):
        piece = usual(own)
        if own.count == 3 and not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))
        return piece

    usual, pressed = Reply.read, []
    monkeypatch.setattr(Reply, "read", read)
    monkeypatch.setattr(sys, "stdin", io.StringIO("the fox\nthe dog\n"))
    status, output, _ = run("chat", folder, "--max-new-tokens", 6)
    first = reply(folder, reference, "the fox then", count=3).rstrip("\ufffd")
    second = reply(folder, reference, f"the fox<s>{first}<s>the dog then")
    assert (status, output) == (0, f"{first}\n{second}\n")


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


def test_perplexity_against_a_reference(run, folder, reference, tmp_path):
    other = reference_model(seed=1, vocab_size=300)
    for ours, theirs in zip(other.parameters(), reference.parameters(), strict=True):
        ours.lerp_(theirs, 0.9)
    other.save_pretrained(shutil.copytree(folder, tmp_path / "other"))
    words = "perplexity", tmp_path / "other", folder / "text.txt", "--seq-len", 16, "--windows", 3
    with Context(DEV="NUMPY"):
        lines = run(*words, "--reference", folder)[1].splitlines()
    found = {line.split(": ")[0]: float(line.split()[-1].strip("%")) for line in lines[1:]}
    ids = Tokenizer.from_pretrained(folder).encode((folder / "text.txt").read_text("utf-16"), False)
    windows = torch.tensor(ids[:48]).view(3, 16)
    outputs = [each(windows, labels=windows) for each in (other, reference)]
    ours, theirs = (each.logits[:, :-1].flatten(0, 1).log_softmax(1) for each in outputs)
    expected = {
        "KL divergence": torch.kl_div(ours, theirs, 2, log_target=True) / len(ours),
        "top-1 agreement": 100 * (ours.argmax(1) == theirs.argmax(1)).float().mean(),
        "perplexity": outputs[0].loss.exp(),
        "reference's perplexity": outputs[1].loss.exp(),
    }
    for name, value in expected.items():
        assert found[name] == pytest.approx(value.item(), 1e-3)
    train_sentencepiece(tmp_path / "other", 290)
    assert "cuts the text into other tokens" in run(*words, "--reference", folder)[2]


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "required: COMMAND"),
        (["translate"], "invalid choice"),
        (["generate", "MODEL"], "either a PROMPT or --input"),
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
        (["generate", "MODEL", "a", "--draft-tokens", "2"], "needs --draft"),
        (["serve", "MODEL", "--port", "65536"], "from 0 to 65535"),
        (["serve", "MODEL", "--port", "0", "--api-key", ""], "not empty"),
        (["serve", "MODEL", "--port", "0", "--context", "129"], "from 2 to 128"),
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


@pytest.mark.slow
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
