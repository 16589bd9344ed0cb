"""Text to token ids and back, for whichever files a model's tokenizer comes in."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from minigrad.helpers import atomic_write

from ..loading.hub import Source, resolve
from ..loading.weights import find_gguf
from ..text_files import decode_json, decode_text
from . import chat_template
from .engines import Engine, JsonEngine, SentencePieceEngine, encode_parts, split_at
from .gguf import gguf_tokenizer_files
from .vocabularies import from_tiktoken, from_word_pieces

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.txt")  # the first one present is used
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
_ADDED, _TEMPLATE = "added_tokens.json", "chat_template.jinja"
TOKENIZER_FILES = (*_VOCABULARIES, *_SETTINGS, _ADDED, _TEMPLATE)
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_ENDS_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>")


class Tokenizer:
    """Made by `from_pretrained`. `files` has contents by name, and `origin` is for messages."""

    def __init__(self, files: Mapping[str, bytes], origin: Path) -> None:
        self._files = files
        settings = _settings(files, origin)
        self.names = _names(settings)  # of special tokens, by role: {"eos_token": "</s>", ...}
        name = next(each for each in _VOCABULARIES if each in files)
        try:
            self._engine = _engine(name, files[name], settings, self.names)
        except ImportError:
            raise
        except Exception as error:  # the libraries raise plain Exceptions
            reason = str(error)[:200]
            raise ValueError(f"cannot read the tokenizer {origin / name}: {reason}") from None
        self.vocab_size, self.special_ids = self._engine.vocab_size, self._engine.special_ids
        self.chat_template = _template(files, settings, origin)
        self.customary_template = None  # for a chat with a model that brings no template
        if isinstance(self._engine, SentencePieceEngine):
            self.names, self.customary_template = self._engine.names, chat_template.LLAMA_2
        elif "<|start_header_id|>" in self.special_ids:
            usual = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
            self.names, self.customary_template = usual | self.names, chat_template.LLAMA_3

    @staticmethod
    def from_pretrained(source: Source) -> Tokenizer:
        """The tokenizer of a Hugging Face name, a folder, or a file in that folder."""
        path = resolve(source, weights=False)
        if (gguf := find_gguf(path)) and (embedded := gguf_tokenizer_files(gguf)):
            return Tokenizer(embedded, gguf)
        folder = path if path.is_dir() else path.parent
        candidates = [path] if path.name.endswith((*_VOCABULARIES, ".model")) else []
        candidates += [folder / name for name in _VOCABULARIES]
        if (folder / "params.json").is_file():  # Meta keeps one tokenizer beside 7B/, 13B/, ...
            candidates.append(folder.resolve().parent / "tokenizer.model")
        file = next((each for each in candidates if each.is_file()), None)
        if file is None:
            raise FileNotFoundError(f"{source} has no tokenizer.json, tokenizer.model or vocab.txt")
        paths = {name: file for name in _VOCABULARIES if name.endswith(file.suffix)}
        paths |= {name: folder / name for name in (*_SETTINGS, _ADDED, _TEMPLATE)}
        return Tokenizer({name: p.read_bytes() for name, p in paths.items() if p.is_file()}, folder)

    def save_pretrained(self, folder: Source) -> None:
        """Writes the files that this tokenizer was read from, and its template if that changed."""
        target, files = Path(folder).expanduser(), dict(self._files)
        if self.chat_template != _template(files, _settings(files, target), target):
            files[_TEMPLATE] = (self.chat_template or "").encode()
        # Another tokenizer's files would outrank these, or mix with them. They are not ours to
        # delete, so the folder is refused.
        outranked = itertools.dropwhile(lambda name: name not in files, _VOCABULARIES)
        harmless = {*files, *outranked}
        for name in TOKENIZER_FILES:
            if name not in harmless and (target / name).exists():
                raise FileExistsError(f"save_pretrained: {target / name} is another tokenizer's")
        target.mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            with atomic_write(target / name) as file:
                file.write(contents)

    @property
    def bos_token(self) -> str | None:
        return self.names.get("bos_token")

    @property
    def eos_token(self) -> str | None:
        return self.names.get("eos_token")

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text or a turn."""
        names = {self.eos_token, *_ENDS_OF_TURN}
        return sorted(token for name, token in self.special_ids.items() if name in names)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, in which a special token's spelling stands for that token."""
        return self._engine.encode(_checked(text), add_special_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens or the ids that pad a model's vocabulary."""
        return self._engine.decode(list(self._ordinary(ids)))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. It continues the ids `after`."""
        # A token's text depends on what precedes it, so each is decoded behind some shown ones.
        shown, waiting = list(self._ordinary(after)), []
        for token in self._ordinary(ids):
            waiting.append(token)
            text = self._continuation(shown, waiting)
            if text and not text.endswith("\ufffd"):
                yield text
                shown, waiting = waiting if self._engine.decode(waiting) else shown + waiting, []
        if text := self._continuation(shown, waiting):
            yield text

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True
    ) -> list[int]:
        """The ids of a conversation. A special token spelled out in a message stays text."""
        template = self.chat_template or self.customary_template
        if template is None:
            raise ValueError("the model has no chat template")
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            form = '[{"role": "user", "content": "..."}, ...]'
            raise ValueError(f"encode_chat: expected {form}, not {messages!r:.80}")
        for message in messages:  # only the model's own turns may call tools in place of speaking
            if message.get("content") is None and not message.get("tool_calls"):
                raise ValueError(f"encode_chat: the message {message!r:.80} has no content")
        mark = f"\ue000{os.urandom(8).hex()}\ue000"  # breaks up such spellings while rendering

        def disguise(text: str) -> str:
            parts = split_at(self.special_ids, _checked(text))
            parts[1::2] = [part[0] + mark + part[1:] for part in parts[1::2]]
            return "".join(parts)

        text = chat_template.render(
            template,
            messages=_map_strings(disguise, list(messages)),
            add_generation_prompt=add_generation_prompt,
            tools=None,
            documents=None,
            **self.names,
        )
        if mark not in text:
            return self.encode(text, add_special_tokens=False)
        parts = [part.replace(mark, "") for part in split_at(self.special_ids, text)]
        return encode_parts(self._engine, parts)

    def _ordinary(self, ids: Any) -> Iterator[int]:
        special = set(self.special_ids.values())
        for each in ids.tolist() if hasattr(ids, "tolist") else ids:
            try:
                token = operator.index(each)
            except TypeError:
                raise TypeError(
                    f"decode: expected one row of ids, but it holds {each!r:.40}"
                ) from None
            if 0 <= token < self.vocab_size and token not in special:
                yield token

    def _continuation(self, shown: list[int], new: list[int]) -> str:
        before, both = self._engine.decode(shown), self._engine.decode(shown + new)
        return both[len(before) :] if both.startswith(before) else self._engine.decode(new)


def _settings(files: Mapping[str, bytes], origin: Path) -> dict[str, Any]:
    """The contents of tokenizer_config.json, with what older files keep elsewhere."""
    settings: dict[str, Any] = {}
    if _ADDED in files:
        added = decode_json(files[_ADDED], str(origin / _ADDED)).items()
        settings["added_tokens_decoder"] = {str(i): {"content": token} for token, i in added}
    for name in _SETTINGS:
        if name in files:
            settings |= decode_json(files[name], str(origin / name))
    return settings


def _names(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {role: settings.get(role) for role in _ROLES}
    names = {role: t.get("content") if isinstance(t, dict) else t for role, t in tokens.items()}
    return {role: name for role, name in names.items() if name and isinstance(name, str)}


def _engine(name: str, contents: bytes, settings: dict[str, Any], names: dict[str, str]) -> Engine:
    if name == "tokenizer.json":
        text = decode_text(contents, "it")
    elif name == "vocab.txt":
        text = from_word_pieces(decode_text(contents, "it"), settings, names)
    elif re.match(rb"[\w+/]+=* \d+\r?\n", contents):
        text = from_tiktoken(contents)
    else:
        return SentencePieceEngine(contents, settings, names)
    return JsonEngine(text, settings, names)


def _template(files: Mapping[str, bytes], settings: dict[str, Any], origin: Path) -> str | None:
    if _TEMPLATE in files:
        return decode_text(files[_TEMPLATE], str(origin / _TEMPLATE)) or None
    template = settings.get("chat_template")
    for each in template if isinstance(template, list) else ():
        if isinstance(each, dict) and each.get("name") == "default":
            template = each.get("template")
    return template if isinstance(template, str) else None


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"encode: expected text, not a {type(text).__name__}")
    if stray := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"encode: the text is not valid Unicode at character {stray.start()}")
    return text
