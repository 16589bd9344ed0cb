"""Each kind of vocabulary as a `tokenizers.Tokenizer`, which then runs them all."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

GPT_2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_2_SPLIT = LLAMA_3_SPLIT.replace("{1,3}", "")
SPACE = "▁"  # as sentencepiece spells it
# Byte-level vocabularies spell the unprintable bytes with the characters from 256 on.
_HIDDEN = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_SPELLING = {byte: 256 + place for place, byte in enumerate(_HIDDEN)}
# 256 special tokens follow the tiktoken file's own; those not named here are reserved.
_LLAMA_3_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
# The kinds of piece, as sentencepiece and GGUF both number them.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def split_by_case(upper: str, lower: str, digits: str, suffix: str = "") -> str:
    """The rule of Tekken and GPT-4o: a word ends where lower case turns to upper."""
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}{suffix}" for a, b in ("*+", "+*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


def splitter(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def frame(tokenizer: Any, single: Sequence[str | None], second: Sequence[str | None]) -> None:
    """Sets the tokens around a text, and around the second of a pair. None stands for the text."""
    # Their spellings could be read as the template's own syntax, so they go by number.
    spellings = list(dict.fromkeys(filter(None, [*single, *second])))
    ids = [tokenizer.token_to_id(each) for each in spellings]
    if None in ids:
        raise ValueError(f"it lacks {spellings[ids.index(None)]}")

    def pieces(parts: Sequence[str | None], text: str, kind: int) -> list[str]:
        return [f"{f'token{spellings.index(each)}' if each else text}:{kind}" for each in parts]

    tokenizer.post_processor = processors.TemplateProcessing(
        single=pieces(single, "$A", 0),
        pair=pieces(single, "$A", 0) + pieces(second, "$B", 1),
        special_tokens=[
            {"id": f"token{place}", "ids": [ids[place]], "tokens": [each]}
            for place, each in enumerate(spellings)
        ],
    )


def start_and_end(tokenizer: Any, start: str | None, end: str | None) -> None:
    around = [start] * bool(start) + [None] + [end] * bool(end)
    frame(tokenizer, around, around)


def numbered(tokens: Sequence[str]) -> dict[str, int]:
    """A spelling that comes again keeps its first id. The later id gets one that no text has."""
    vocabulary: dict[str, int] = {}
    for number, token in enumerate(tokens):
        vocabulary[f"\0{number}\0" if token in vocabulary else token] = number
    return vocabulary


def merges_by_rank(ranks: Mapping[str, float], parts: Any) -> list[tuple[str, str]]:
    """For a vocabulary that joins whichever neighbours in `parts` make the token of lowest rank.

    Among equals the leftmost pair goes first, which is the one whose left part has grown longest.
    """
    merges = [
        (rank, -cut, cut - len(token), token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in parts and token[cut:] in parts
    ]
    return [each[-2:] for each in sorted(merges)]


def byte_level(
    vocabulary: dict[str, int], merges: list[Any], splits: Sequence[str], whole_words: bool = False
) -> Any:
    """GPT-2's kind of tokenizer. With `whole_words`, a word in the vocabulary is never split."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(splitter, splits), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def spelled_bytes(piece: str) -> bytes:
    """Of a byte-level vocabulary's token."""
    return bytes(_HIDDEN[code - 256] if code > 255 else code for code in map(ord, piece))


def from_tiktoken(contents: bytes) -> Any:
    """Llama 3's tokenizer.model."""
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING): int(rank)
        for token, rank in (line.split() for line in contents.splitlines() if line)
    }
    single = "".join(map(chr, range(256))).translate(_SPELLING)
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(single):
        raise ValueError("some ranks or bytes are missing")
    tokenizer = byte_level(ranks, merges_by_rank(ranks, ranks), [LLAMA_3_SPLIT], whole_words=True)
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    special = [f"<|{_LLAMA_3_SPECIAL.get(i) or next(reserved)}|>" for i in range(256)]
    tokenizer.add_special_tokens(special)
    start_and_end(tokenizer, special[0], None)
    return tokenizer


def from_word_pieces(words: Sequence[str], unknown: str) -> Any:
    """BERT's vocab.txt."""
    if unknown not in words:
        raise ValueError(f"it lacks {unknown}")
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def pieces_decoder(prefix_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix_space)


def from_pieces(
    tokens: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    prefix_space: bool,
    unigram: bool = False,
    cleaning: Sequence[Any] = (),
) -> Any:
    """sentencepiece's kind of tokenizer. With `prefix_space`, every run of text starts with one."""
    pieces = list(zip(vocabulary := numbered(tokens), scores, kinds, strict=True))
    unknown = kinds.index(UNKNOWN) if UNKNOWN in kinds else None
    if unigram:
        model: Any = models.Unigram([each[:2] for each in pieces], unknown, BYTE in kinds)
    else:
        ranks = {token: -score for token, score, kind in pieces if kind in (NORMAL, USER_DEFINED)}
        named: Any = {} if unknown is None else {"unk_token": tokens[unknown]}
        merges = merges_by_rank(ranks, ranks)
        model = models.BPE(vocabulary, merges, fuse_unk=True, byte_fallback=BYTE in kinds, **named)
    tokenizer = Tokenizer(model)
    spaces = [normalizers.Prepend(SPACE)] * prefix_space + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence([*cleaning, *spaces])
    tokenizer.decoder = pieces_decoder(prefix_space)
    tokenizer.add_special_tokens([token for token, _, kind in pieces if kind in (UNKNOWN, CONTROL)])
    return tokenizer


def from_sentencepiece(
    contents: bytes, spellings: Mapping[int, str], own_symbols: bool
) -> tuple[Any, dict[str, str]]:
    """A tokenizer.model, and the roles of its special tokens. `spellings` renames or adds ids.

    With `own_symbols`, user-defined pieces are found within a run of text, as sentencepiece finds
    them. Otherwise they end the run, like any added token.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(contents)
    training, spec = proto.trainer_spec, proto.normalizer_spec
    tokens, kinds = [each.piece for each in proto.pieces], [each.type for each in proto.pieces]
    if UNKNOWN not in kinds:
        raise ValueError("it has no piece for unknown text")
    if training.model_type not in (training.UNIGRAM, training.BPE):
        raise ValueError(
            f"its model_type {training.ModelType.Name(training.model_type)} is not supported"
        )
    if training.treat_whitespace_as_suffix:
        raise ValueError("treat_whitespace_as_suffix is not supported")
    roles = {"bos_token": training.bos_piece, "eos_token": training.eos_piece}
    roles = {role: piece for role, piece in roles.items() if piece in tokens}
    scores, known = [each.score for each in proto.pieces], set(tokens)
    for number, spelling in spellings.items():
        if spelling not in known and 0 <= number < 2 * len(known) + len(spellings):
            tokens += [f"\0{unused}\0" for unused in range(len(tokens), number + 1)]
            tokens[number] = spelling
    scores += [0] * (len(tokens) - len(scores))
    kinds += [UNUSED] * (len(tokens) - len(kinds))
    cleaning: list[Any] = []
    if spec.precompiled_charsmap:
        cleaning.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    unigram = training.model_type == training.UNIGRAM
    tokenizer = from_pieces(tokens, scores, kinds, spec.add_dummy_prefix, unigram, cleaning)
    symbols = [token for token, kind in zip(tokens, kinds, strict=True) if kind == USER_DEFINED]
    if symbols and own_symbols:
        longest_first = sorted(symbols, key=len, reverse=True)
        tokenizer.pre_tokenizer = splitter("|".join(map(re.escape, longest_first)))
        if not unigram:
            tokenizer.model.ignore_merges = True
    else:
        tokenizer.add_tokens([AddedToken(each, normalized=False) for each in symbols])
    return tokenizer, roles
