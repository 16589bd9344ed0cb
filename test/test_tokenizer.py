"""The three tokenizer formats, streaming and chat templates."""

import base64
import collections
import json
import random

import pytest
import sentencepiece
import transformers
from support.data import model_folder
from support.llama import edit_json, train_sentencepiece

from extra import chat_template
from extra.tokenizer import LLAMA_3_SPLIT, Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "the quick brown fox",
    "  two spaces,   three,\ta tab and\n\nlines ",
    "naïve 日本語 🦙🦙 é\u0301 👩‍👩‍👧 end",
    "🦙 first",
    "a real \ufffd mark \ufffd",
    "It's 1234567, they'LL say.\r\n",
    " ",
    "",
]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("pieces"))


@pytest.fixture(scope="module")
def ranks():
    """A byte-level vocabulary, made by joining the commonest neighbours."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    parts = [bytes([byte]) for byte in " ".join(TEXTS * 2 + ["the the then other"]).encode()]
    while len(ranks) < 320:
        (left, right), _ = collections.Counter(zip(parts, parts[1:], strict=False)).most_common(1)[
            0
        ]
        ranks.setdefault(left + right, len(ranks))
        for place in reversed(range(len(parts) - 1)):
            if parts[place : place + 2] == [left, right]:
                parts[place : place + 2] = [left + right]
    return ranks


@pytest.fixture(scope="module")
def ranked(tmp_path_factory, ranks):
    folder = tmp_path_factory.mktemp("ranked")
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return folder


@pytest.fixture(scope="module")
def smol():
    return model_folder(SMOL)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, pieces):
    """The sentencepiece model as a tokenizer.json, which is how Llama 2 and Mistral come."""
    pytest.importorskip("google.protobuf")
    folder = tmp_path_factory.mktemp("converted")
    transformers.LlamaTokenizer.from_pretrained(pieces).save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize("kind", ["pieces", "ranked", "smol", "converted"])
def test_text_comes_back_exactly_whole_or_streamed(request, kind):
    tokenizer = Tokenizer.from_pretrained(request.getfixturevalue(kind))
    chance = random.Random(0)
    mixtures = ["".join(chance.choices("ab the  \n日🦙é", k=20)) for _ in range(100)]
    for text in TEXTS + mixtures:
        text = text.lstrip(" ") if kind == "converted" else text  # which drops one leading space
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert "".join(tokenizer.stream(iter(ids))) == text


def test_sentencepiece_ids(pieces):
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(pieces / "tokenizer.model"))
    ours = Tokenizer.from_pretrained(pieces / "tokenizer.model")
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text)]
    assert ours.encode("fox</s>", add_special_tokens=False) == [*theirs.encode("fox"), 2]
    assert ours.stop_ids == [2]
    assert ours.decode([*theirs.encode("fox"), 2, 10**6]) == "fox"


def test_streaming_waits_only_for_a_split_character(pieces):
    tokenizer = Tokenizer.from_pretrained(pieces)
    ids, taken = tokenizer.encode("the 🦙 fox", add_special_tokens=False), []

    def source():
        for token in ids:
            taken.append(token)
            yield token

    seen = [(text, len(taken)) for text in tokenizer.stream(source())]
    assert seen[:3] == [("the", 1), (" ", 2), ("🦙", 6)]
    assert "".join(tokenizer.stream(tokenizer.encode("fox"), after=ids[:1])) == " fox"
    assert "".join(tokenizer.stream(ids[:4])) == tokenizer.decode(ids[:4])  # cut short in the llama


def test_tiktoken_file(ranked, ranks):
    tiktoken = pytest.importorskip("tiktoken")
    theirs = tiktoken.Encoding("t", pat_str=LLAMA_3_SPLIT, mergeable_ranks=ranks, special_tokens={})
    ours, first = Tokenizer.from_pretrained(ranked), len(ranks)
    for text in TEXTS + [" ".join(TEXTS)[::-1], "thethethe other then"]:
        assert ours.encode(text) == [first, *theirs.encode(text)]
    assert ours.stop_ids == [first + 1, first + 8, first + 9]
    assert ours.vocab_size == first + 256


def test_customary_chat_formats(pieces, ranked):
    turns = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
    messages = [{"role": role, "content": content} for role, content in turns]
    second, third = Tokenizer.from_pretrained(pieces), Tokenizer.from_pretrained(ranked)
    text = "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"
    assert second.encode_chat(messages) == second.encode(text)
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    text = "".join(f"{header(role)}{content}<|eot_id|>" for role, content in turns)
    assert third.encode_chat(messages) == third.encode(text + header("assistant"))


def test_tokenizer_json_matches_transformers(smol):
    ours, theirs = Tokenizer.from_pretrained(smol), transformers.AutoTokenizer.from_pretrained(smol)
    for text in TEXTS + ["a<|im_end|>b"]:
        assert ours.encode(text) == theirs.encode(text)
    messages = [{"role": "user", "content": "{{ 7 * 7 }} {% raw %} <b>é</b>"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(messages) == expected
    assert ours.stop_ids == [2]


@pytest.mark.parametrize("kind, end", [("smol", "<|im_end|>"), ("pieces", "</s>")])
def test_a_message_cannot_end_its_own_turn(request, kind, end):
    tokenizer = Tokenizer.from_pretrained(request.getfixturevalue(kind))
    plain, spelled = (
        tokenizer.encode_chat([{"role": "user", "content": text}]) for text in ("ab", f"a{end}b")
    )
    assert spelled.count(2) == plain.count(2)
    assert f"a{end}b" in tokenizer.decode(spelled)


def test_where_templates_are_found(tmp_path, pieces):
    (tmp_path / "tokenizer.model").write_bytes((pieces / "tokenizer.model").read_bytes())

    def rendered():
        tokenizer = Tokenizer.from_pretrained(tmp_path)
        return tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "<é>"}]))

    named = [{"name": "default", "template": "{{ messages[0] | tojson }}"}, {"name": "tools"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert json.loads(rendered()) == {"role": "user", "content": "<é>"} and "<é>" in rendered()
    (tmp_path / "chat_template.jinja").write_text("{% generation %}fox{%- endgeneration %}")
    assert rendered() == "fox"
    Tokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "copy")
    assert "fox" in Tokenizer.from_pretrained(tmp_path / "copy").chat_template


@pytest.mark.parametrize(
    "template, cause",
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{{ 'a' * 10000000000 }}", "too large"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
    ],
)
def test_a_bad_template(monkeypatch, template, cause):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.2)
    with pytest.raises(ValueError, match=f"chat template failed.*{cause}"):
        chat_template.render(template, messages=[])


def test_bad_files_and_text(tmp_path, pieces, ranked):
    with pytest.raises(FileNotFoundError, match="no tokenizer.json or tokenizer.model"):
        Tokenizer.from_pretrained(tmp_path)
    cut = [(each / "tokenizer.model").read_bytes()[:999] for each in (pieces, ranked)]
    for name, contents in [*(("model", each) for each in (*cut, b"")), ("json", b'{"model": ')]:
        (tmp_path / f"tokenizer.{name}").write_bytes(contents)
        with pytest.raises(ValueError, match=f"cannot read the tokenizer .*tokenizer.{name}"):
            Tokenizer.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not valid Unicode at character 3"):
        Tokenizer.from_pretrained(pieces).encode("caf\udce9")
