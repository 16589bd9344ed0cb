"""The three tokenizer formats, streaming and chat templates."""

import base64
import collections
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import transformers
from support.data import model_folder
from support.llama import edit_json, train_sentencepiece

from extra.tokenizer import Tokenizer, chat_template
from extra.tokenizer.vocabularies import LLAMA_3_SPLIT
from minigrad import Tensor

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


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """BERT's vocab.txt, with no tokenizer.json."""
    folder = tmp_path_factory.mktemp("words")
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] the it It ' s naive naï ##ve 日 本 , . q ##uick e é"
    (folder / "vocab.txt").write_text("\n".join(tokens.split()) + "\n", "utf-8")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=True)
    return folder


@pytest.fixture
def edited(request, tmp_path):
    """A copy of one of the tokenizers above, with other settings."""

    def edited(kind, **settings):
        weights = shutil.ignore_patterns("*.safetensors")
        folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / kind, ignore=weights)
        usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
        edit_json(
            folder / "tokenizer_config.json", **(usual if kind == "pieces" else {}) | settings
        )
        return folder

    return edited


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
    invalid = list(tokenizer.stream(ids[2:3] * 200))
    assert "".join(invalid) == "\ufffd" * 200 and len(invalid) > 2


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
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for a in range(30000) %}{{ 'a' * 1000 }}{% endfor %}", "writes more than"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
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


def test_a_template_computes_with_whole_numbers():
    assert chat_template.render("{{ 3600*24*365 }} {{ 2**3 }} {{ 1.5*2 }}") == "31536000 8 3.0"


def test_bad_files_and_text(tmp_path, pieces, ranked):
    with pytest.raises(FileNotFoundError, match="no tokenizer.json, tokenizer.model or"):
        Tokenizer.from_pretrained(tmp_path)
    cut = [(each / "tokenizer.model").read_bytes()[:999] for each in (pieces, ranked)]
    for name, contents in [*(("model", each) for each in (*cut, b"")), ("json", b'{"model": ')]:
        (tmp_path / f"tokenizer.{name}").write_bytes(contents)
        with pytest.raises(ValueError, match=f"cannot read the tokenizer .*tokenizer.{name}"):
            Tokenizer.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not valid Unicode at character 3"):
        Tokenizer.from_pretrained(pieces).encode("caf\udce9")


def added(special):
    return {"added_tokens_decoder": {"300": {"content": "<x>", "special": special}}}


def assert_matches_transformers(folder, texts):
    ours, theirs = (
        kind.from_pretrained(folder) for kind in (Tokenizer, transformers.AutoTokenizer)
    )
    for text in texts:
        assert ours.encode(text) == (ids := theirs.encode(text))
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    return ours


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("pieces", {"add_eos_token": True}),
        ("pieces", {"add_prefix_space": False}),
        ("pieces", {"legacy": False}),
        ("pieces", {"legacy": False, **added(special=False)}),
        ("pieces", added(special=False)),
        ("pieces", added(special=True)),
        ("converted", added(special=False)),
        ("converted", added(special=True)),
        ("converted", {"eos_token": "<x>", **added(special=False)}),
        ("converted", {"eos_token": "▁fox"}),
    ],
)
def test_settings_beside_a_vocabulary(edited, kind, settings):
    texts = ["the fox", "the</s>fox", "the<x>fox dog<x>"]
    assert len(assert_matches_transformers(edited(kind, **settings), texts).stop_ids) == 1


def test_tokens_added_the_old_way(edited):
    folder = edited("pieces", eos_token="<x>")
    edit_json(folder / "added_tokens.json", **{"<x>": 300, "<y>": 301})
    assert assert_matches_transformers(folder, ["the<x>fox<y>dog"]).stop_ids == [300]


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
def test_word_pieces(edited, settings):
    assert_matches_transformers(edited("words", **settings), [*TEXTS, "the [MASK]."])


@pytest.mark.parametrize("kind, name", [("converted", "tokenizer.json"), ("words", "vocab.txt")])
def test_a_vocabulary_saved_by_an_editor(edited, kind, name):
    file = edited(kind) / name
    expected = Tokenizer.from_pretrained(file).encode(TEXTS[2])
    file.write_text(file.read_text("utf-8"), "utf-16", newline="\r\n")
    assert Tokenizer.from_pretrained(file).encode(TEXTS[2]) == expected


def test_a_template_sees_every_special_token_and_any_message(edited):
    template = "{{ unk_token }}{{ mask_token is defined }}{{ messages | tojson }}"
    folder = edited("converted", chat_template=template)
    ours = Tokenizer.from_pretrained(folder)
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "the fox"}]},
        {"role": "assistant", "tool_calls": [{"name": "dog"}]},
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, return_dict=False)
    assert 2 not in ours.encode_chat([{"role": "assistant", "tool_calls": [{"name": "</s>"}]}])


@pytest.mark.parametrize("messages", ["hi", ["hi"], [], [{"role": "user", "text": "hi"}]])
def test_bad_messages(pieces, messages):
    with pytest.raises(ValueError, match="encode_chat: "):
        Tokenizer.from_pretrained(pieces).encode_chat(messages)


def test_decoding_takes_one_row_of_a_tensor(pieces):
    tokenizer = Tokenizer.from_pretrained(pieces)
    sequences = Tensor([tokenizer.encode("the fox")])
    assert tokenizer.decode(sequences[0]) == "the fox"
    with pytest.raises(TypeError, match="one row of ids"):
        tokenizer.decode(sequences)


def test_saving_keeps_a_new_template_and_does_not_mix_tokenizers(tmp_path, pieces, converted):
    tokenizer = Tokenizer.from_pretrained(converted)
    tokenizer.chat_template = "fox"
    for _ in range(2):
        tokenizer.save_pretrained(tmp_path)
    assert Tokenizer.from_pretrained(tmp_path).chat_template == "fox"
    with pytest.raises(FileExistsError, match="tokenizer.json is another tokenizer's"):
        Tokenizer.from_pretrained(pieces).save_pretrained(tmp_path)


@pytest.mark.slow
def test_the_oldest_release_of_the_library_agrees(tmp_path, edited, smol, ranked, words, pieces):
    """transformers decides which release the other tests get, and users need not have it."""
    target = tmp_path / "library"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target]
    install.append("tokenizers==0.21.*")
    subprocess.run(install, check=True, capture_output=True)
    script = f"""if True:
        import sys, tokenizers
        from extra.tokenizer import Tokenizer
        print(tokenizers.__version__)
        for tokenizer in map(Tokenizer.from_pretrained, sys.argv[1:]):
            tokenizer.chat_template = "{{{{ eos_token }}}}{{{{ messages[0].content }}}}"
            print(sorted(tokenizer.special_ids.items()), tokenizer.vocab_size)
            for text in {[*TEXTS, "a<x></s>[SEP]<|im_end|><|eot_id|>b"]!a}:
                print(ids := tokenizer.encode(text), ascii(list(tokenizer.stream(ids))))
                print(tokenizer.encode_chat([dict(role="user", content=text)]))
    """
    folders = (
        smol,
        ranked,
        words,
        pieces,
        edited("pieces"),
        edited("converted", eos_token="▁fox", **added(special=True)),
    )
    usual, other = (
        subprocess.check_output(
            [sys.executable, "-c", script, *folders],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONPATH": path},
        ).splitlines()
        for path in (".", f"{target}{os.pathsep}.")
    )
    assert usual[0] != other[0] and usual[1:] == other[1:]
