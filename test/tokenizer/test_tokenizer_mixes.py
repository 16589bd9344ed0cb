"""Generated mixes of vocabularies, settings, texts and call options, against transformers."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from support.data import model_folder
from support.llama import edit_json, train_sentencepiece

from extra.models.bert import Bert
from extra.tokenizer import Tokenizer, long_text

WORDS = """the The quick fox dog over it's n't 's . , ! 12 34567 café cafe\u0301 ÉCOLE 日本語 🦙
    <s> </s> <unk> [MASK] [SEP] <mask> <|endoftext|> <x> <X> <y>""".split()
BLANKS = ["", " ", " ", " ", "  ", "\n", " \n ", "\t"]
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
SWITCHES = {
    "Llama": ["legacy", "add_prefix_space", "add_bos_token", "add_eos_token"],
    "Gemma": ["add_bos_token", "add_eos_token"],
    "GPT2": ["add_prefix_space", "add_bos_token", "add_eos_token"],
    "Qwen2": ["add_prefix_space", "add_bos_token"],
    "Roberta": ["add_prefix_space", "trim_offsets"],
    "Bert": ["do_lower_case", "strip_accents", "tokenize_chinese_chars"],
}


def some_text(chance, most=9):
    return "".join(
        chance.choice(BLANKS) + chance.choice(WORDS) for _ in range(chance.randrange(most))
    ) + chance.choice(BLANKS)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """For each class, a folder with its oldest kind of vocabulary, and that vocabulary's size."""
    root, lines = tmp_path_factory.mktemp("vocabularies"), [" ".join(WORDS[:-10])] * 9
    folders = {kind: root / kind for kind in SWITCHES}
    for folder in folders.values():
        folder.mkdir()
    train_sentencepiece(folders["Llama"])
    gemmas = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "add_dummy_prefix": False}
    train_sentencepiece(folders["Gemma"], **gemmas, user_defined_symbols=["<mask>", "\n", "▁▁"])
    merging, pieces = (
        tokenizers.ByteLevelBPETokenizer(),
        tokenizers.BertWordPieceTokenizer(lowercase=False),
    )
    special = "<s> <pad> </s> <unk> <mask> <|endoftext|>".split()
    merging.train_from_iterator(lines, 310, show_progress=False, special_tokens=special)
    pieces.train_from_iterator([*lines, lines[0].lower()], 120, show_progress=False)
    pieces.save_model(str(folders["Bert"]))
    for kind in ("GPT2", "Qwen2", "Roberta"):
        merging.save_model(str(folders[kind]))
    sizes = {"Llama": 300, "Gemma": 300, "Bert": pieces.get_vocab_size()}
    return {kind: (folders[kind], sizes.get(kind, merging.get_vocab_size())) for kind in folders}


def with_settings(vocabularies, kind, folder, **settings):
    shutil.copytree(vocabularies[kind][0], folder, dirs_exist_ok=True)
    edit_json(
        folder / "tokenizer_config.json", **{"tokenizer_class": f"{kind}Tokenizer", **settings}
    )
    return folder


def both(folder):
    return Tokenizer.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def some_settings(chance, kind, size):
    names = [*SWITCHES[kind], "clean_up_tokenization_spaces", "split_special_tokens"]
    settings = {name: chance.random() < 0.5 for name in names if chance.random() < 0.5}
    settings["added_tokens_decoder"] = {
        str(size + place): {"content": token} | {flag: chance.random() < 0.4 for flag in FLAGS}
        for place, token in enumerate(["<x>", "<y>"][: chance.randrange(3)])
    }
    choices = {
        "padding_side": ["left", "right"],
        "truncation_side": ["left", "right"],
        "model_max_length": [12, 17],
        "additional_special_tokens": [["<X>"], ["dog"]],
        # transformers' Qwen2 forgets the flags of an added token that also has a role.
        "image_token": ["<z>" if kind == "Qwen2" else "<y>"],
    }
    settings |= {
        name: chance.choice(each) for name, each in choices.items() if chance.random() < 0.3
    }
    if kind == "Gemma":  # given this list, transformers forgets the model's user-defined pieces
        settings.pop("additional_special_tokens", None)
    return settings | ({"pad_token": "</s>"} if kind in ("Llama", "GPT2") else {})


def compare(ours, theirs, chance, count):
    for _ in range(count):
        texts = [some_text(chance) for _ in range(3)]
        for text in texts:
            assert ours.encode(text) == (ids := theirs.encode(text)), repr(text)
            for skip in (True, False):
                assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
        pairs = chance.choice([None, [f"the{some_text(chance)}" for _ in texts]])
        options = {
            "padding": chance.choice([False, True, "max_length"]),
            "truncation": chance.random() < 0.6,
            "add_special_tokens": chance.random() < 0.8,
            # transformers may leave the space in the offsets of the first token that is kept.
            "return_offsets_mapping": ours.truncation_side == "right",
            "return_special_tokens_mask": True,
            "return_token_type_ids": chance.choice([None, True]),
        }
        if options["padding"] == "max_length" or (options["truncation"] and chance.random() < 0.7):
            options["max_length"] = chance.randrange(7, 20)
        found, expected = ours(texts, pairs, **options), theirs(texts, pairs, **options)
        assert found == dict(expected), (texts, pairs, options)
        assert found.word_ids(1) == expected.word_ids(1)


@pytest.mark.parametrize("kind", SWITCHES)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 40))]
)
def test_mixes(vocabularies, tmp_path, kind, seed):
    chance = random.Random(f"{kind}{seed}")
    settings = some_settings(chance, kind, vocabularies[kind][1])
    ours, theirs = both(with_settings(vocabularies, kind, tmp_path / "old", **settings))
    compare(ours, theirs, chance, 8)
    theirs.save_pretrained(tmp_path / "new")  # as a tokenizer.json, under other switches
    edit_json(
        tmp_path / "new/tokenizer_config.json", **{chance.choice(SWITCHES[kind]): bool(seed % 2)}
    )
    ours, theirs = both(tmp_path / "new")
    compare(copy.deepcopy(ours), theirs, chance, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "dslim/bert-base-NER",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "facebook/bart-large-mnli",
    ],
)
def test_published_tokenizers(name):
    compare(*both(model_folder(name, weights=False)), random.Random(0), 100)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
        | {"remove_extra_whitespaces": False, "user_defined_symbols": ["<x>", "quick"]},
        {"model_type": "bpe", "add_dummy_prefix": False},
        {"model_type": "unigram"},
    ],
)
def test_a_bare_model_gives_sentencepieces_ids(tmp_path, options):
    chance = random.Random(0)
    lines = [" ".join(chance.choices(WORDS[:15], k=9)) for _ in range(99)]
    with open(file := tmp_path / "tokenizer.model", "wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=writer,
            vocab_size=60 + 256 * options.get("byte_fallback", 0),
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
    ours, theirs = (
        Tokenizer.from_pretrained(tmp_path),
        sentencepiece.SentencePieceProcessor(str(file)),
    )
    for text in (some_text(chance) for _ in range(300)):
        if not any(name in text for name in ours.special_ids):
            assert ours.encode(text, add_special_tokens=False) == theirs.encode(text), repr(text)


def test_an_added_token_swallows_the_newline_after_it(vocabularies, tmp_path):
    added = {"300": {"content": "<x>", "rstrip": True, "special": True, "normalized": False}}
    ours, theirs = both(with_settings(vocabularies, "Llama", tmp_path, added_tokens_decoder=added))
    assert ours.encode("<x>\nthe") == theirs.encode("<x>\nthe") == ours.encode("<x>the")


@pytest.mark.parametrize("legacy", [{}, {"legacy": True}])
def test_a_spelled_special_token_leaves_the_other_turns_alone(vocabularies, tmp_path, legacy):
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    ours, theirs = both(
        with_settings(vocabularies, "Llama", tmp_path, chat_template=template, **legacy)
    )
    first, second = ({"role": "user", "content": text} for text in ("the fox", "the <s> dog"))
    alone = theirs.apply_chat_template([first], return_dict=False)
    for each in (ours, copy.deepcopy(ours)):
        ids = each.encode_chat([first, second])
        assert ids[: len(alone)] == alone and ids.count(1) == 2


def test_an_old_added_token_is_special_if_it_is_listed(vocabularies, tmp_path):
    edit_json(tmp_path / "added_tokens.json", **{"<x>": 300, "<y>": 301})
    for each in both(
        with_settings(vocabularies, "Llama", tmp_path, additional_special_tokens=["<y>"])
    ):
        assert each.decode([300, 301], skip_special_tokens=True) == "<x>"


def test_a_vocabulary_and_merges_without_any_settings(vocabularies):
    folder = vocabularies["GPT2"][0]
    ours, theirs = (
        Tokenizer.from_pretrained(folder),
        transformers.GPT2Tokenizer.from_pretrained(folder),
    )
    assert ours.encode(text := " ".join(WORDS)) == theirs.encode(text)


def test_the_class_that_a_model_implies_is_saved_with_edits(vocabularies, tmp_path):
    shutil.copytree(vocabularies["Roberta"][0], folder := tmp_path / "model")
    edit_json(folder / "config.json", model_type="roberta")
    ours = Tokenizer.from_pretrained(folder)
    ours.pad_token, ours.padding_side = ours.eos_token, "left"
    ours.save_pretrained(tmp_path / "saved")
    for each in both(tmp_path / "saved"):
        assert each(["", "."], padding=True)["input_ids"][0] == [2, 0, 2]


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer class 'BertJapaneseTokenizer'"),
        ({"tokenizer_class": "XLMRobertaTokenizer"}, "XLMRobertaTokenizer needs a tokenizer.json"),
        ({"do_basic_tokenize": False}, "do_basic_tokenize"),
        ({"never_split": ["a-b"]}, "never_split"),
        ({"sp_model_kwargs": {"enable_sampling": True}}, "sp_model_kwargs"),
        ({"padding_side": "middle"}, "padding_side 'middle'"),
        ({"do_lower_case": "no"}, "do_lower_case"),
    ],
)
def test_settings_that_are_refused(vocabularies, tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        Tokenizer.from_pretrained(with_settings(vocabularies, "Bert", tmp_path, **settings))


def test_an_unknown_setting_is_named(vocabularies, tmp_path):
    with pytest.warns(UserWarning, match="'keep_vowels' is unknown"):
        Tokenizer.from_pretrained(with_settings(vocabularies, "Bert", tmp_path, keep_vowels=True))


def test_other_forms_of_a_call(vocabularies, tmp_path):
    ours, theirs = both(with_settings(vocabularies, "Bert", tmp_path))
    long = "the quick fox , the dog"
    for arguments, options in [
        (["the fox"], {}),
        (["the fox", "dog"], {"padding": True, "pad_to_multiple_of": 8, "padding_side": "left"}),
        ([[("the", "fox"), ("dog", long)]], {"truncation": "only_second", "max_length": 9}),
        ([long, "dog"], {"truncation": "only_first", "max_length": 9}),
        ([long], {"max_length": 4}),
        ([["the", "quickest"]], {"is_split_into_words": True}),
        (
            [[["the", "fox"], ["dog"]]],
            {"is_split_into_words": True, "return_attention_mask": False},
        ),
    ]:
        assert ours(*arguments, **options) == dict(theirs(*arguments, **options))
    batch = ours(["the fox", "dog"], padding=True, return_tensors="np")
    np.testing.assert_equal(batch.input_ids, theirs(["the fox", "dog"], padding=True).input_ids)
    sizes = dict(hidden_size=4, intermediate_size=4, num_attention_heads=1, num_hidden_layers=1)
    assert Bert(**sizes)(**batch).shape == (*batch.input_ids.shape, 4)
    assert ours.batch_decode(batch.input_ids) == ["the fox", "dog"]


@pytest.mark.parametrize(
    "arguments, options, cause",
    [
        ([["a", "b"]], {"padding": True}, "needs a pad token"),
        ([["a", "b c d"]], {"return_tensors": "np"}, "unequal lengths"),
        (["a"], {"return_tensors": "pt"}, "return_tensors 'pt'"),
        ([["a", "b"], ["c"]], {}, "text_pair must match"),
        (["a"], {"truncation": "sideways"}, "truncation 'sideways'"),
        (["a"], {"max_length": 0}, "max_length"),
        (["a b c", "d"], {"truncation": "only_second", "max_length": 2}, "cannot fit"),
        ([["a", None]], {}, "expected text"),
    ],
)
def test_bad_calls(vocabularies, arguments, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Tokenizer.from_pretrained(vocabularies["GPT2"][0])(*arguments, **options)


TOOLS = [{"type": "function", "function": {"name": "é", "parameters": {"type": "object"}}}]
CHAT = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "the dog "}]
TEMPLATES = {
    "default": "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}</s>"
    "{% endfor %}{{ documents }}{{ thinking }}{% if add_generation_prompt %}over{% endif %}",
    "tool_use": "{{ tools | tojson(indent=2) }}{% for m in messages %}{{ m.content }}.{% endfor %}",
}


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True, "thinking": False},
        {"tools": TOOLS, "continue_final_message": True},
        {"documents": [{"title": "a", "text": "b"}], "continue_final_message": True},
        {"chat_template": "tool_use"},
        {"chat_template": "{{ messages | length }}{{ eos_token }}", "eos_token": "dog"},
    ],
)
def test_apply_chat_template(vocabularies, tmp_path, options):
    listed = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
    ours, theirs = both(with_settings(vocabularies, "Llama", tmp_path / "a", chat_template=listed))
    theirs.save_pretrained(tmp_path / "b")  # with a file for each template
    before = json.dumps(CHAT)
    for each in (ours, Tokenizer.from_pretrained(tmp_path / "b")):
        for form in ({"tokenize": False}, {}, {"return_dict": False}):
            expected = theirs.apply_chat_template(CHAT, **options, **form)
            assert expected == each.apply_chat_template(CHAT, **options, **form)
    assert json.dumps(CHAT) == before


@pytest.mark.parametrize("kind", SWITCHES)
def test_windows_give_the_ids_of_the_whole_text(vocabularies, tmp_path, kind, monkeypatch):
    settings = {"add_bos_token": True, "add_eos_token": True}
    ours, chance = (
        Tokenizer.from_pretrained(with_settings(vocabularies, kind, tmp_path, **settings)),
        random.Random(0),
    )
    runs = [" " * 700, "1234" * 301, "the" * 300, "\n" * 555, "日" * 400, ""]
    texts = [run.join(some_text(chance, 300) for _ in range(3)) for run in runs] + runs
    expected = list(map(ours.encode, texts))
    monkeypatch.setattr(long_text, "WINDOW", 150)
    monkeypatch.setattr(long_text, "OVERLAP", 128)
    assert list(map(ours.encode, texts)) == expected


@pytest.mark.slow
def test_ten_megabytes_take_memory_near_that_of_their_ids(vocabularies):
    from support.handwritten import python

    python(f"""
        import pathlib, re
        from extra.tokenizer import Tokenizer
        status = pathlib.Path("/proc/self/status")
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1])
        tokenizer = Tokenizer.from_pretrained({str(vocabularies["GPT2"][0])!r})
        text = "the quick fox, 12 dogs.\\n" * 420_000
        before = peak()
        ids = tokenizer.encode(text)
        assert (peak() - before) * 1024 < 16 * len(ids) + 50e6
    """)
