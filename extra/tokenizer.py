"""Text to token ids and back: sentencepiece, tokenizer.json and Llama 3's tiktoken file."""

from __future__ import annotations

import base64
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from extra import chat_template, hub
from extra.checkpoint import find_gguf
from minigrad.helpers import atomic_write

_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE_FILE = "chat_template.jinja"
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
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
_ENDS_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>")


class Tokenizer(ABC):
    """What the formats share. `Tokenizer.from_pretrained` picks the one that a model has."""

    vocab_size: int
    special_ids: dict[str, int]
    bos_token: str | None = None
    eos_token: str | None = None
    chat_template: str | None = None
    customary_template: str | None = None  # for a chat with a model that brings no template
    _files: Mapping[str, Path | bytes] = {}  # that it was read from, by their standard names

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]:
        """Ids in which even the spelling of a special token is ordinary text."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @staticmethod
    def from_pretrained(source: str | os.PathLike[str]) -> Tokenizer:
        """The tokenizer of a Hugging Face name, a folder, or a file in that folder."""
        from extra.gguf_tokenizer import read_gguf_tokenizer

        path = hub.resolve(source, weights=False)
        if (gguf := find_gguf(path)) and (embedded := read_gguf_tokenizer(gguf)):
            return embedded
        folder = path if path.is_dir() else path.parent
        settings: dict[str, Any] = {}
        for name in _SETTINGS_FILES:
            if (folder / name).is_file():
                settings |= hub.read_json(folder / name)
        candidates = [path] if path.name.endswith(("tokenizer.json", ".model")) else []
        candidates += [folder / "tokenizer.json", folder / "tokenizer.model"]
        if (folder / "params.json").is_file():  # Meta keeps one tokenizer beside 7B/, 13B/, ...
            candidates.append(folder.resolve().parent / "tokenizer.model")
        file = next((each for each in candidates if each.is_file()), None)
        if file is None:
            raise FileNotFoundError(f"{source} has no tokenizer.json or tokenizer.model")
        tokenizer = _read(file, settings)
        tokenizer.bos_token = _spelling(settings.get("bos_token")) or tokenizer.bos_token
        tokenizer.eos_token = _spelling(settings.get("eos_token")) or tokenizer.eos_token
        tokenizer.chat_template = _template(folder, settings)
        beside = {name: folder / name for name in (*_SETTINGS_FILES, _TEMPLATE_FILE)}
        tokenizer._files = {f"tokenizer{file.suffix}": file, **beside}
        return tokenizer

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Copies the files that this tokenizer was read from into `folder`."""
        if not self._files:
            raise ValueError("save_pretrained: this tokenizer has no files of its own to copy")
        target = Path(folder).expanduser()
        target.mkdir(parents=True, exist_ok=True)
        for name, source in self._files.items():
            if isinstance(source, bytes) or source.is_file():
                with atomic_write(target / name) as file:
                    file.write(source if isinstance(source, bytes) else source.read_bytes())

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text or a turn."""
        names = {self.eos_token, *_ENDS_OF_TURN}
        return sorted(token for name, token in self.special_ids.items() if name in names)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, in which a special token's spelling stands for that token."""
        return self._encode(_checked(text), add_special_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens or the ids that pad a model's vocabulary."""
        return self._decode(list(self._ordinary(ids)))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. It continues the ids `after`."""
        # A token's text depends on what precedes it, so each is decoded behind some shown ones.
        shown, waiting = list(self._ordinary(after)), []
        for token in self._ordinary(ids):
            waiting.append(token)
            text = self._continuation(shown, waiting)
            if text and not text.endswith("\ufffd"):
                yield text
                shown, waiting = waiting if self._decode(waiting) else shown + waiting, []
        if text := self._continuation(shown, waiting):
            yield text

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> list[int]:
        """The ids of a conversation. A special token spelled out in a message stays text."""
        template = self.chat_template or self.customary_template
        if template is None:
            raise ValueError("the model has no chat template")
        mark = f"\ue000{os.urandom(8).hex()}\ue000"  # breaks up such spellings while rendering

        def disguise(text: str) -> str:
            parts = self._split(_checked(text))
            parts[1::2] = [part[0] + mark + part[1:] for part in parts[1::2]]
            return "".join(parts)

        text = chat_template.render(
            template,
            messages=[{**each, "content": disguise(each["content"])} for each in messages],
            add_generation_prompt=add_generation_prompt,
            bos_token=self.bos_token or "",
            eos_token=self.eos_token or "",
            tools=None,
            documents=None,
        )
        if mark not in text:
            return self.encode(text, add_special_tokens=False)
        return self._encode_parts([part.replace(mark, "") for part in self._split(text)])

    def _split(self, text: str) -> list[str]:
        """Ordinary text and special tokens by turns."""
        names = sorted(filter(None, self.special_ids), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]

    def _encode_parts(self, parts: list[str]) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(parts):
            ids += [self.special_ids[part]] if place % 2 else self._encode_plain(part)
        return ids

    def _ordinary(self, ids: Iterable[int]) -> Iterator[int]:
        special = set(self.special_ids.values())
        return (int(each) for each in ids if 0 <= each < self.vocab_size and each not in special)

    def _continuation(self, shown: list[int], new: list[int]) -> str:
        before, both = self._decode(shown), self._decode(shown + new)
        return both[len(before) :] if both.startswith(before) else self._decode(new)


class SentencePieceTokenizer(Tokenizer):
    """`model` is the contents of a tokenizer.model; `added` names special tokens beyond it."""

    def __init__(
        self, model: bytes, add_bos: bool = True, added: Mapping[str, int] | None = None
    ) -> None:
        from sentencepiece import SentencePieceProcessor

        self._pieces = pieces = SentencePieceProcessor()
        pieces.LoadFromSerializedProto(model)
        self.vocab_size, self._add_bos = pieces.GetPieceSize(), add_bos
        special = [i for i in range(self.vocab_size) if pieces.IsControl(i) or pieces.IsUnknown(i)]
        self.special_ids = {pieces.IdToPiece(i): i for i in special} | dict(added or {})
        self.bos_token, self.eos_token = (
            pieces.IdToPiece(i) if i >= 0 else None for i in (pieces.bos_id(), pieces.eos_id())
        )
        self.customary_template = chat_template.LLAMA_2

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        bos = self.special_ids.get(self.bos_token or "")
        start = [bos] if add_special_tokens and self._add_bos and bos is not None else []
        return start + self._encode_parts(self._split(text))

    def _encode_plain(self, text: str) -> list[int]:
        return self._pieces.EncodeAsIds(text)

    def _decode(self, ids: list[int]) -> str:
        return self._pieces.DecodeIds(ids) if ids else ""


class JsonTokenizer(Tokenizer):
    """Wraps a `tokenizers.Tokenizer`."""

    def __init__(self, engine: Any) -> None:
        engine.no_truncation()
        engine.no_padding()
        self._engine, self.vocab_size = engine, engine.get_vocab_size()
        added = engine.get_added_tokens_decoder()
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        if "<|start_header_id|>" in self.special_ids:
            self.bos_token, self.eos_token = "<|begin_of_text|>", "<|end_of_text|>"
            self.customary_template = chat_template.LLAMA_3

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._engine.encode(text, add_special_tokens=add_special_tokens).ids

    def _encode_plain(self, text: str) -> list[int]:
        self._engine.encode_special_tokens = True
        try:
            return self._encode(text, add_special_tokens=False)
        finally:
            self._engine.encode_special_tokens = False

    def _decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids)


def byte_level_bpe(
    vocabulary: dict[str, int],
    merges: list[tuple[str, str]],
    split: str,
    special: Sequence[str],
    bos: str | None = None,
    whole_words: bool = False,
) -> JsonTokenizer:
    """GPT-2's kind of tokenizer. With `whole_words`, a word in the vocabulary is never split."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, processors

    engine = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    words = pre_tokenizers.Split(tokenizers.Regex(split), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    engine.decoder = decoders.ByteLevel()
    engine.add_special_tokens(list(special))
    if bos is not None:
        start = [(bos, engine.token_to_id(bos))]
        engine.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=start)
    return JsonTokenizer(engine)


def _from_tiktoken(contents: bytes) -> JsonTokenizer:
    # Byte-level vocabularies spell the unprintable bytes with the characters from 256 on.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    spelling = {byte: 256 + place for place, byte in enumerate(hidden)}
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
        for token, rank in (line.split() for line in contents.splitlines() if line)
    }
    single = "".join(map(chr, range(256))).translate(spelling)
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(single):
        raise ValueError("some ranks or bytes are missing")
    # tiktoken joins whichever neighbours make the token of lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    special = [f"<|{_LLAMA_3_SPECIAL.get(i) or next(reserved)}|>" for i in range(256)]
    return byte_level_bpe(ranks, merges, LLAMA_3_SPLIT, special, special[0], whole_words=True)


def _read(file: Path, settings: dict[str, Any]) -> Tokenizer:
    contents = file.read_bytes()
    try:
        if file.suffix == ".json":
            import tokenizers

            return JsonTokenizer(tokenizers.Tokenizer.from_str(contents.decode("utf-8-sig")))
        if re.match(rb"[\w+/]+=* \d+\r?\n", contents):
            return _from_tiktoken(contents)
        added = settings.get("added_tokens_decoder", {}).items()
        special = {token["content"]: int(i) for i, token in added if token.get("special")}
        return SentencePieceTokenizer(contents, settings.get("add_bos_token", True), special)
    except ImportError:
        raise
    except Exception as error:  # the libraries raise plain Exceptions
        raise ValueError(f"cannot read the tokenizer {file}: {str(error)[:200]}") from None


def _spelling(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / _TEMPLATE_FILE).is_file():
        return hub.read_text(folder / _TEMPLATE_FILE)
    template = settings.get("chat_template")
    for each in template if isinstance(template, list) else ():
        if isinstance(each, dict) and each.get("name") == "default":
            template = each.get("template")
    return template if isinstance(template, str) else None


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"encode: expected text, not a {type(text).__name__}")
    if stray := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"encode: the text is not valid Unicode at character {stray.start()}")
    return text
