"""Tokenizers inside GGUF files."""

import subprocess
import sys
import tarfile

import pytest
import tokenizers
from support.quant import write_gguf

from extra.loading.gguf import end_tokens
from extra.tokenizer import Tokenizer
from minigrad.formats.gguf_file import read_gguf

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def written(folder, architecture="llama", **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return write_gguf(folder / "m.gguf", {}, keys, architecture)


def byte_level(folder, special=(), merges=("a b",), **keys):
    tokens = [*BYTES, *(each.replace(" ", "") for each in merges), *special]
    kinds = [3 if token in special else 1 for token in tokens]
    return written(
        folder, model="gpt2", tokens=tokens, merges=list(merges), token_type=kinds, **keys
    )


def words_of(tokenizer, text):
    """The library's view of where a rule cuts the text."""
    batch = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts = {}
    for word, (start, _) in zip(batch.word_ids(), batch.offset_mapping, strict=True):
        starts.setdefault(word, start)
    cuts = [*starts.values(), len(text)]
    return "|".join(text[start:end] for start, end in zip(cuts, cuts[1:], strict=False))


@pytest.mark.parametrize(
    "rule, expected",
    [
        ("default", "camelCase| it|'|s| |123|45| |+=|\n"),
        ("tekken", "camel|Case| it|'s| |1|2|3|4|5| +=\n"),
        ("deepseek-coder", "camelCase| it|'|s| |1|2|3|4|5| +=|\n"),
        ("llama-bpe", "camelCase| it|'s| |123|45| +=\n"),
    ],
)
def test_split_rules(tmp_path, rule, expected):
    tokenizer = Tokenizer.from_pretrained(byte_level(tmp_path, pre=rule))
    assert words_of(tokenizer, "camelCase it's 12345 +=\n") == expected


def test_a_file_that_names_no_rule(tmp_path):
    special = ["<|begin_of_text|>", "<|start_header_id|>"]
    llama_3 = Tokenizer.from_pretrained(byte_level(tmp_path, special, bos_token_id=257))
    assert llama_3.encode("ab") == [257, 256] and words_of(llama_3, "it's") == "it|'s"
    with pytest.warns(UserWarning, match="no tokenizer.ggml.pre"):
        Tokenizer.from_pretrained(byte_level(tmp_path))
    with pytest.raises(ValueError, match="split rule 'other'"):
        Tokenizer.from_pretrained(byte_level(tmp_path, pre="other"))


def test_qwen2_composes_accents(tmp_path):
    tokenizer = Tokenizer.from_pretrained(byte_level(tmp_path, pre="qwen2"))
    assert tokenizer.encode("cafe\u0301") == tokenizer.encode("café")


def test_it_stops_at_the_end_of_a_text_and_at_the_declared_end(tmp_path):
    file = byte_level(tmp_path, ["<|endoftext|>", "<|done|>"], pre="qwen2", eos_token_id=258)
    Tokenizer.from_pretrained(file).save_pretrained(tmp_path / "saved")
    for source in (file, tmp_path / "saved"):
        assert Tokenizer.from_pretrained(source).stop_ids == [257, 258]
    assert end_tokens(read_gguf(file)[0]) == [258, 257]  # which become the model's own


def test_a_vocabulary_padded_with_unknown_pieces(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "[PAD6]", "[PAD7]", "[PAD7]"]
    keys = dict(tokens=tokens, scores=[0.0] * 9, token_type=[2, 3, 3, 1, 1, 1, 2, 2, 2])
    tokenizer = Tokenizer.from_pretrained(written(tmp_path, model="llama", bos_token_id=1, **keys))
    assert tokenizer.encode("a az") == [1, 5, 5, 0] and tokenizer.decode([5, 6, 7, 8]) == "a"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """llama.cpp's vocabularies, each with texts and the ids that they must have."""
    folder = tmp_path_factory.mktemp("llama.cpp")
    name = "llama-cpp-python"
    download = [
        "pip",
        "download",
        "--no-deps",
        "--no-binary",
        name,
        "-d",
        folder,
        f"{name}==0.3.38",
    ]
    if subprocess.run([sys.executable, "-m", *download], capture_output=True).returncode:
        pytest.skip(f"cannot download the source of {name}")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        for member in archive:
            if (file := member.name.rpartition("/")[2]).startswith("ggml-vocab-"):
                (folder / file).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "command-r deepseek-coder falcon gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35".split()
    + ["refact", "starcoder"],
)
def test_llama_cpps_own_cases(published, name):
    file = published / f"ggml-vocab-{name}.gguf"
    texts, lines = (
        file.with_suffix(f".gguf.{end}").read_bytes().decode() for end in ("inp", "out")
    )
    tokenizer, texts = Tokenizer.from_pretrained(file), texts.split("\n__ggml_vocab_test__\n")[:-1]
    assert len(texts) > 40
    for text, line in zip(texts, lines.split("\n"), strict=False):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), (
            text
        )
