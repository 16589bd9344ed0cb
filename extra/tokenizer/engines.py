"""Builds the `tokenizers.Tokenizer` that a vocabulary and its settings describe."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from ..text_files import decode_text
from . import vocabularies
from .settings import DEFAULTS, added_tokens, listed_tokens, named_tokens, spelling_of

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_CLEANING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TEKKEN = vocabularies.split_by_case(
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"\p{N}"
)


def build(
    files: Mapping[str, bytes], name: str, kind: str | None, given: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The tokenizer of the vocabulary `name`, and the settings with all that they leave unsaid."""
    engine, kind, implied = _read(files, name, kind, given)
    for setting, stated in (("padding", engine.padding), ("truncation", engine.truncation)):
        implied |= {f"{setting}_side": stated["direction"]} if stated else {}
    engine.no_padding()
    engine.no_truncation()
    usual = {
        key: value
        for key, value in (DEFAULTS[kind] | implied).items()
        if not key.endswith("_token") or value is True or engine.token_to_id(value) is not None
    }
    settings = usual | dict(given)
    _set_spacing(engine, kind, settings)
    _add_tokens(engine, settings)
    names = {role: spelling_of(token) for role, token in named_tokens(settings).items()}
    _set_frame(engine, kind, settings, names, name == "tokenizer.json")
    engine.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return engine, settings


def _read(
    files: Mapping[str, bytes], name: str, kind: str | None, settings: Mapping[str, Any]
) -> tuple[Any, str, dict[str, Any]]:
    """The bare tokenizer, its kind, and the settings that its file implies."""
    contents = files[name]

    def suits(*kinds: str) -> str:
        if kind not in (None, *kinds):
            raise ValueError(f"{settings.get('tokenizer_class', kind)} needs a tokenizer.json")
        return kind or kinds[0]

    if name == "tokenizer.json":
        engine = Tokenizer.from_str(contents.decode(json.detect_encoding(contents)))
        if kind == "Llama" and isinstance(engine.decoder, decoders.ByteLevel):
            kind = "plain"  # many byte-level vocabularies name Llama's class
        return (
            engine,
            kind or "plain",
            {"pad_token": engine.padding["pad_token"]} if engine.padding else {},
        )
    if name == "vocab.txt":
        words = decode_text(contents, "it").removesuffix("\n").split("\n")
        cased = kind is None and any(word[:1].isupper() for word in words)
        engine = vocabularies.from_word_pieces(
            words, spelling_of(settings.get("unk_token", "[UNK]"))
        )
        return engine, suits("Bert"), {"do_lower_case": not cased}
    if name == "vocab.json":
        kind, lines = (
            suits("GPT2", "Qwen2", "Roberta"),
            decode_text(files["merges.txt"], "merges.txt"),
        )
        merges = [
            tuple(line.split(" ")) for line in re.sub("^#version.*", "", lines).split("\n") if line
        ]
        qwen = kind == "Qwen2"
        engine = vocabularies.byte_level(
            json.loads(contents), merges, [vocabularies.QWEN_2_SPLIT] * qwen
        )
        if qwen:
            engine.normalizer = normalizers.NFC()
        return engine, kind, {}
    if re.match(rb"[\w+/]+=* \d+\r?\n", contents):
        suits("plain", "Llama")
        return vocabularies.from_tiktoken(contents), "plain", {}
    spellings = {number: spelling_of(token) for number, token in added_tokens(settings).items()}
    engine, roles = vocabularies.from_sentencepiece(contents, spellings, own_symbols=not settings)
    implied: dict[str, Any] = {**roles, "customary_template": "llama2"}
    if kind is None:  # Meta's own files
        implied["add_bos_token"] = True
    spaced = settings.keys() & {"legacy", "add_prefix_space"}
    return (
        engine,
        "Llama" if spaced and kind != "Gemma" else suits("plain", "Llama", "Gemma"),
        implied,
    )


def _steps(component: Any) -> Iterator[Any]:
    """A part of a tokenizer, or the members of a sequence of them."""
    if type(component).__name__ == "Sequence":
        yield from component
    elif component is not None:
        yield component


def _set_spacing(engine: Any, kind: str, settings: Mapping[str, Any]) -> None:
    """The settings that say how text is cleaned and cut into words."""
    space = settings.get("add_prefix_space")
    if kind == "Llama":
        scheme = "never" if space is False else "always" if settings.get("legacy") else "first"
        kept = [
            s
            for s in _steps(engine.normalizer)
            if not isinstance(s, normalizers.Prepend | normalizers.Replace)
        ]
        engine.normalizer = normalizers.Sequence(kept)
        engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        engine.decoder = vocabularies.pieces_decoder(space is not False)
    elif kind == "Bert" and isinstance(engine.normalizer, normalizers.BertNormalizer):
        for name in settings.keys() & _BERT_CLEANING.keys():
            if settings[name] is not None or name == "strip_accents":
                setattr(engine.normalizer, _BERT_CLEANING[name], settings[name])
    elif kind in ("GPT2", "Qwen2", "Roberta", "XLMRoberta") and space is not None:
        for step in (*_steps(engine.pre_tokenizer), engine.decoder):
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = bool(space)
            elif isinstance(step, pre_tokenizers.Metaspace | decoders.Metaspace):
                step.prepend_scheme = "always" if space else "never"
    if settings.get("fix_mistral_regex") and engine.get_vocab_size() > 100_000:
        last = list(_steps(engine.pre_tokenizer))[-1]
        engine.pre_tokenizer = pre_tokenizers.Sequence([vocabularies.splitter(_TEKKEN), last])


def _add_tokens(engine: Any, settings: Mapping[str, Any]) -> None:
    """The settings may add tokens, change how they are matched, and make them special."""
    present = {
        token.content: {flag: getattr(token, flag) for flag in _FLAGS}
        for token in engine.get_added_tokens_decoder().values()
    }
    wanted = {spelling_of(token): token for token in added_tokens(settings).values()}
    wanted = {name: present.get(name, {}) | token for name, token in wanted.items()}
    named = list(named_tokens(settings).values())
    for token in (*named, *listed_tokens(settings)):
        name, own = spelling_of(token), token if isinstance(token, dict) else {}
        stated = own | present.get(name, {}) | wanted.get(name, {})
        # A list leaves a token that is declared ordinary as it is: transformers lists "\n" there.
        wanted[name] = stated | {"special": token in named or stated.get("special", True)}
    # A normalized token would be looked for behind the space that starts every run.
    prefixed = any(isinstance(step, normalizers.Prepend) for step in _steps(engine.normalizer))
    tokens = []
    for name, token in wanted.items():
        usual = {"normalized": not token.get("special") and not prefixed}
        flags = usual | {flag: token[flag] for flag in _FLAGS if flag in token}
        if flags != present.get(name):
            tokens.append(AddedToken(name, **flags))
    engine.add_tokens(tokens)


def _set_frame(
    engine: Any, kind: str, settings: Mapping[str, Any], names: Mapping[str, str], whole: bool
) -> None:
    """The tokens around a text. A `whole` tokenizer.json has its own, whatever the switches say."""
    first, last = names.get("cls_token"), names.get("sep_token")
    if kind in ("Bert", "Roberta") and first and last:
        if kind == "Bert":
            vocabularies.frame(engine, [first, None, last], [None, last])
        else:
            sep, cls = ((name, engine.token_to_id(name)) for name in (last, first))
            trim, space = settings.get("trim_offsets", True), settings.get("add_prefix_space")
            engine.post_processor = processors.RobertaProcessing(sep, cls, bool(trim), bool(space))
    elif kind in ("Bert", "Roberta") and not whole:
        raise ValueError(f"it lacks {DEFAULTS[kind]['sep_token' if first else 'cls_token']}")
    elif not whole and (engine.post_processor is None or "add_bos_token" in settings):
        start, end = (
            names.get(role) if settings.get(f"add_{role}") else None
            for role in ("bos_token", "eos_token")
        )
        vocabularies.start_and_end(engine, start, end)
