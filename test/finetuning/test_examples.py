"""Data files, the labels of conversations, and packed rows."""

import json

import numpy as np
import pytest
from support.chats import conversations, write_chats
from support.data import model_folder
from support.llama import train_sentencepiece

from extra.finetuning.examples import Example, chat_example, read_records, to_examples
from extra.finetuning.rows import Batches
from extra.tokenizer import Tokenizer

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "the fox?"},
    {"role": "assistant", "content": "the dog"},
    {"role": "user", "content": "then?"},
    {"role": "assistant", "content": "ο σκύλος </s> 犬\u2028!"},
]
TEMPLATES = {
    "plain": "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}",
    "the system prompt moves": (
        "{% for m in messages[1:] %}{{ m.role }}: "
        "{% if loop.revindex == 2 %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }} {{ eos_token if m.role == 'assistant' }}{% endfor %}"
    ),
    "the last turn differs": (
        "{% for m in messages %}{{ bos_token ~ m.role }} {{ 'thought ' if loop.last }}"
        "{{ m.content ~ eos_token }}{% endfor %}"
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.from_pretrained(train_sentencepiece(tmp_path_factory.mktemp("tokenizer")))


def learnt(tokenizer, example):
    places = np.flatnonzero(example.labels != -100)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [(tokenizer.decode(example.ids[run]).strip(), example.ids[run[-1]]) for run in runs]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_labels_are_the_assistants_turns_and_their_ends(tokenizer, name, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES[name])
    turns = [(CHAT[place]["content"], tokenizer.eos_token_id) for place in (2, 4)]
    assert learnt(tokenizer, chat_example(tokenizer, CHAT)) == turns
    unweighted = [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]
    assert learnt(tokenizer, chat_example(tokenizer, unweighted)) == turns[1:]


@pytest.mark.slow
def test_a_call_of_a_tool_is_learnt_and_its_result_is_not():
    tokenizer = Tokenizer.from_pretrained(model_folder("Qwen/Qwen3-0.6B", weights=False))
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "fox"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [CHAT[1], calling, {"role": "tool", "content": "secret"}, *CHAT[2:]]
    texts, ends = zip(*learnt(tokenizer, chat_example(tokenizer, chat)), strict=True)
    assert '"name": "look"' in texts[0] and texts[1:] == ("the dog", CHAT[4]["content"])
    assert set(ends) == {tokenizer.special_ids["<|im_end|>"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-le"])
@pytest.mark.parametrize("name", ["chats.jsonl", "chats.txt"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, name):
    text = write_chats(tmp_path / "plain.jsonl", [CHAT, *conversations(2)]).read_text("utf-8")
    (tmp_path / name).write_bytes(("\r\n" + text.replace("\n", "\r\n \r\n")).encode(encoding))
    plain, saved = read_records(tmp_path / "plain.jsonl"), read_records(tmp_path / name)
    assert [each.messages for each in saved] == [each.messages for each in plain]
    assert [each.line for each in saved] == [2, 4, 6] and saved[0].messages == CHAT


@pytest.mark.parametrize(
    "line, complaint",
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'["text"]', "expected an object"),
        (b'{"prompt": "a"}', "expected an object"),
        (b'{"text": 3}', "expected an object"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
        (b'{"messages": [{"from": "gpt"}]}', 'message 1 .* "role"'),
        (b'{"messages": [{"role": "assistant", "content": [{"image": 1}]}]}', "not text"),
        (b'{"text": "caf\xe9"}', "save it as UTF-8"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (b"[" * 100000, "recursion"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(tmp_path, tokenizer, line, complaint):
    (file := tmp_path / "data.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(ValueError, match=f"data.jsonl.* line 3.*{complaint}"):
        to_examples(file, read_records(file), tokenizer, 8, 300)


def test_long_examples_are_cut_and_counted(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES["plain"])
    lines = [{"text": "the fox"}, {"text": "the dog " * 9}, {"text": ""}, {"messages": CHAT}]
    (file := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    kept, cut, dropped = to_examples("data", read_records(file), tokenizer, 8, 300)
    assert (cut, dropped, len(kept[1].ids)) == ([2, 4], [4], 8)
    assert kept[0].ids.tolist() == [*tokenizer.encode("the fox"), tokenizer.eos_token_id]


@pytest.mark.parametrize("length", [2, 7, 8, 1000])
def test_every_token_of_a_plain_text_is_a_label_once(tmp_path, tokenizer, length):
    (file := tmp_path / "book.txt").write_text(text := "{the quick brown fox\n" * 5)
    kept, cut, _ = to_examples("book", read_records(file), tokenizer, length, 300)
    labels = np.concatenate([each.labels[1:] for each in kept]).tolist()
    assert labels == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id] and not cut


def test_an_epoch_has_each_example_once_in_nearly_full_rows():
    lengths = np.random.default_rng(0).integers(2, 101, 300)
    examples = [Example(*np.full((2, n), number)) for number, n in enumerate(lengths, 1)]
    batches = Batches(examples, 100, 7, packing=True, seed=0)
    assert len(batches.rows) < 1.05 * lengths.sum() / 100
    steps = range(batches.per_epoch, 2 * batches.per_epoch)
    ids, labels, positions = np.hstack([batches.arrays(batches.at(step), 7) for step in steps])
    assert np.bincount(ids.ravel())[1:].tolist() == lengths.tolist()
    assert (labels[ids == 0] == -100).all() and (positions[ids > 0] == 0).sum() == 300
    assert not np.array_equal(batches.arrays(batches.at(0), 7)[0], ids[:7])
