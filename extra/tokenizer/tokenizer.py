"""Text to token ids and back, for whichever files a model's tokenizer comes in."""

from __future__ import annotations

import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.helpers import atomic_write, round_up

from ..loading.hub import Source, resolve
from ..loading.registry import require_known
from ..loading.weights import find_gguf
from ..text_files import decode_json, read_json
from . import batches
from .chat import TEMPLATE, Chats, checked_text, read_templates
from .long_text import encode_in_windows
from .settings import (
    ADDED,
    CONFIG,
    NAMES,
    check_settings,
    kind_of,
    named_tokens,
    read_settings,
    spelling_of,
)
from .text_stream import TextStream

# The first one present is used.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json")
_BESIDE = (NAMES, CONFIG, ADDED, TEMPLATE)
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", *_BESIDE)
_ENDS_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>")
_NO_LIMIT = 10**20  # transformers writes more than this where there is none


def _role(role: str, settable: bool = False) -> list[Any]:
    """Properties for the spelling and the id of the token with this role, or None."""

    def spelling(self: Tokenizer) -> str | None:
        return self.names.get(role)

    def number(self: Tokenizer) -> int | None:
        return self._engine.token_to_id(self.names.get(role, ""))

    def choose(self: Tokenizer, token: str | int) -> None:
        name = token if isinstance(token, str | None) else self._engine.id_to_token(token)
        if self._engine.token_to_id(name or "") is None:
            raise ValueError(f"{role} must be a token of the vocabulary, not {token!r}")
        self.names[role] = name

    return [property(each, choose if settable else None) for each in (spelling, number)]


class Tokenizer(Chats):
    """Made by `from_pretrained`. `files` has contents by name, and `origin` is for messages.

    `model` is the config.json beside them, whose type stands in for a missing tokenizer class.
    """

    def __init__(
        self, files: Mapping[str, bytes], origin: Path, model: Mapping[str, Any] | None = None
    ) -> None:
        from .engines import build

        self._files, given = files, read_settings(files, origin)
        name = next(each for each in _VOCABULARIES if each in files)
        try:
            check_settings(given)
            self._kind = kind_of(given, model or {}, name)
            self._engine, self._settings = build(files, name, self._kind, given)
            self._adopt(self._settings)
        except (ImportError, Warning):
            raise
        except Exception as error:  # the libraries raise plain Exceptions
            reason = str(error)[:500]
            raise ValueError(f"cannot read the tokenizer {origin / name}: {reason}") from None
        self._templates = read_templates(files, given, origin)
        self.chat_template = self._templates.get("default")
        self._choose_customary(self._settings.get("customary_template"))
        self._as_read = self._editable()

    def _adopt(self, settings: Mapping[str, Any]) -> None:
        # Of special tokens, by role: {"eos_token": "</s>", ...}
        self.names = {role: spelling_of(token) for role, token in named_tokens(settings).items()}
        added = self._engine.get_added_tokens_decoder()
        self.special_ids = {token.content: i for i, token in sorted(added.items()) if token.special}
        self.vocab_size = max(self._engine.get_vocab().values()) + 1
        limit = settings.get("model_max_length", settings.get("max_len"))
        self.model_max_length = int(limit) if limit and limit < _NO_LIMIT else None
        self.padding_side = settings.get("padding_side", "right")
        self.truncation_side = settings.get("truncation_side", "right")
        self.model_input_names = list(settings.get("model_input_names", ["attention_mask"]))

    def _editable(self) -> dict[str, Any]:
        names = ("padding_side", "truncation_side", "model_max_length", "split_special_tokens")
        return {name: getattr(self, name) for name in names} | self.names

    @staticmethod
    def from_pretrained(source: Source, *, revision: str | None = None) -> Tokenizer:
        """The tokenizer of a Hugging Face name, a folder, or a file in that folder."""
        from .gguf import gguf_tokenizer_files

        path = resolve(source, weights=False, revision=revision)
        if (gguf := find_gguf(path)) and (embedded := gguf_tokenizer_files(gguf)):
            return Tokenizer(embedded, gguf)
        folder = path if path.is_dir() else path.parent
        named = [name for name in _VOCABULARIES if path.name.endswith(name)]
        named = named or ["tokenizer.model"] * (path.suffix == ".model")
        candidates = [(name, path) for name in named] + [(n, folder / n) for n in _VOCABULARIES]
        if (folder / "params.json").is_file():  # Meta keeps one tokenizer beside 7B/, 13B/, ...
            candidates.append(("tokenizer.model", folder.resolve().parent / "tokenizer.model"))
        paths = dict([each for each in candidates if each[1].is_file()][:1])
        if not paths:
            raise FileNotFoundError(
                f"{source} has no tokenizer.json, tokenizer.model or vocab.txt, nor vocab.json"
            )
        others = folder.glob("additional_chat_templates/*.jinja")
        paths |= {each.relative_to(folder).as_posix(): each for each in others}
        paths |= {name: folder / name for name in _BESIDE if (folder / name).is_file()}
        if "vocab.json" in paths:
            paths["merges.txt"] = folder / "merges.txt"
        model = read_json(file) if (file := folder / "config.json").is_file() else None
        return Tokenizer({name: each.read_bytes() for name, each in paths.items()}, folder, model)

    def save_pretrained(self, folder: Source) -> None:
        """Writes the files that this tokenizer was read from, with what has been changed since."""
        target, files = Path(folder).expanduser(), dict(self._files)
        if self.chat_template != self._templates.get("default"):
            files[TEMPLATE] = (self.chat_template or "").encode()
        edits = {
            name: value
            for name, value in self._editable().items()
            if value != self._as_read.get(name)
        }
        if self._kind not in (None, "plain") and not self._settings.get("tokenizer_class"):
            edits["tokenizer_class"] = f"{self._kind}Tokenizer"  # config.json may not come along
        for name in (CONFIG, NAMES):
            stored = decode_json(files.get(name, b"{}"), name)
            if own := {key: edits[key] for key in edits if name == CONFIG or key in stored}:
                files[name] = json.dumps(stored | own, indent=2).encode()
        # Another tokenizer's files would outrank these, or mix with them. They are not ours to
        # delete, so the folder is refused.
        outranked = itertools.dropwhile(lambda name: name not in files, _VOCABULARIES)
        harmless = {*files, *outranked, "merges.txt"}
        for name in TOKENIZER_FILES:
            if name not in harmless and (target / name).exists():
                raise FileExistsError(f"save_pretrained: {target / name} is another tokenizer's")
        for name, contents in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target / name) as file:
                file.write(contents)

    bos_token, bos_token_id = _role("bos_token")
    eos_token, eos_token_id = _role("eos_token")
    unk_token, unk_token_id = _role("unk_token")
    sep_token, sep_token_id = _role("sep_token")
    cls_token, cls_token_id = _role("cls_token")
    mask_token, mask_token_id = _role("mask_token")
    pad_token, pad_token_id = _role("pad_token", settable=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of an engine forgets whether special tokens are text to it."""
        vars(self).update(state)
        vars(self).pop("_without_special_tokens", None)
        self._engine.encode_special_tokens = bool(self._settings.get("split_special_tokens"))

    @property
    def split_special_tokens(self) -> bool:
        """Whether a special token's spelling is encoded as plain text."""
        return self._engine.encode_special_tokens

    @split_special_tokens.setter
    def split_special_tokens(self, split: bool) -> None:
        self._engine.encode_special_tokens = split
        self._settings = {**self._settings, "split_special_tokens": split}

    def get_vocab(self) -> dict[str, int]:
        return self._engine.get_vocab()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text or a turn."""
        names = {self.eos_token, *_ENDS_OF_TURN, *self._settings.get("stop_tokens", ())}
        return sorted(token for name, token in self.special_ids.items() if name in names)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, in which a special token's spelling stands for that token."""
        return self._encode(self._engine, checked_text(text), add_special_tokens)

    def _encode(self, engine: Any, text: str, add_special_tokens: bool) -> list[int]:
        def encode(part: str, framed: bool) -> Any:
            return _encodings(engine.encode, part, add_special_tokens=framed)

        return encode_in_windows(
            encode, text, add_special_tokens, self.vocab_size + len(self.special_ids)
        )

    def __call__(
        self,
        text: Any,
        text_pair: Any = None,
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        is_split_into_words: bool = False,
        return_tensors: str | None = None,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_offsets_mapping: bool = False,
        return_special_tokens_mask: bool = False,
    ) -> batches.Batch:
        """Encodes a text or a list of them, alone or in pairs. The keywords are transformers'."""
        if truncation is None:
            truncation = max_length is not None and not padding
        padding = "longest" if padding is True else padding or "do_not_pad"
        strategy = "longest_first" if truncation is True else truncation or "do_not_truncate"
        require_known("padding", padding, batches.PADDINGS)
        require_known("truncation", strategy, batches.TRUNCATIONS)
        require_known("padding_side", side := padding_side or self.padding_side, ("left", "right"))
        require_known("truncation_side", self.truncation_side, ("left", "right"))
        require_known("return_tensors", return_tensors or "np", ("np",))
        for name, value in (("max_length", max_length), ("pad_to_multiple_of", pad_to_multiple_of)):
            if value is not None and not (
                isinstance(value, int | np.integer) and 0 < value < 2**31
            ):
                raise ValueError(f"{name} must be a positive whole number, not {value!r}")
        limit = max_length or self.model_max_length
        single, inputs = _inputs(text, text_pair, is_split_into_words)
        options = {"add_special_tokens": add_special_tokens, "is_pretokenized": is_split_into_words}
        rows = list(map(batches.row_of, _encodings(self._engine.encode_batch, inputs, **options)))
        if limit and strategy != "do_not_truncate":
            rows = [batches.truncated(row, limit, strategy, self.truncation_side) for row in rows]
        if padding != "do_not_pad":
            if self.pad_token_id is None:
                raise ValueError(
                    "padding needs a pad token: set tokenizer.pad_token, as to its eos_token"
                )
            if padding == "max_length" and not limit:
                raise ValueError(
                    "padding='max_length' needs a max_length: this tokenizer states none"
                )
            longest = max((len(row["input_ids"]) for row in rows), default=0)
            length = round_up(
                limit if limit and padding == "max_length" else longest, pad_to_multiple_of or 1
            )
            rows = [batches.padded(row, length, self.pad_token_id, side) for row in rows]
        wanted = {
            "input_ids": True,
            "token_type_ids": return_token_type_ids,
            "attention_mask": return_attention_mask,
            "special_tokens_mask": return_special_tokens_mask,
            "offset_mapping": return_offsets_mapping,
        }
        if return_tensors and len({len(row["input_ids"]) for row in rows}) > 1:
            raise ValueError("rows of unequal lengths make no array: give padding= and truncation=")
        batch = batches.Batch()
        batch.rows = rows
        for name, given in wanted.items():
            if given or (given is None and name in self.model_input_names):
                column = [row[name] for row in rows]
                if return_tensors:
                    batch[name] = np.array(column, np.int64)
                else:
                    batch[name] = column[0] if single else column
        return batch

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Those that only pad a model's vocabulary have none."""
        text = self._text(list(self._known(ids, skip_special_tokens)))
        tidy = "clean_up_tokenization_spaces"
        # As in transformers, BPE needs to be told twice, since it keeps the spaces as they were.
        insists = self._settings.get(f"{tidy}_for_bpe_even_though_it_will_corrupt_output")
        if self._settings.get(tidy) and (insists or type(self._engine.model).__name__ != "BPE"):
            text = re.sub(r" (?=[.?!,])", "", text).replace(" ' ", "'")
            return re.sub(r" (?=n't|'m|'s|'ve|'re)", "", text)
        return text

    def batch_decode(self, rows: Any, skip_special_tokens: bool = True) -> list[str]:
        rows = rows.tolist() if hasattr(rows, "tolist") else rows
        return [self.decode(row, skip_special_tokens) for row in rows]

    def stream(
        self, ids: Iterable[int], after: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. It continues the ids `after`."""
        stream = self.text_stream(after, skip_special_tokens)
        for token in self._known(ids, False):
            if text := stream.add(token):
                yield text
        if text := stream.finish():
            yield text

    def text_stream(
        self, after: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> TextStream:
        """The same for ids that are handed over one at a time."""
        hidden = set(self.special_ids.values() if skip_special_tokens else ())
        return TextStream(self._text, list(self._known(after, skip_special_tokens)), hidden)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        from .vocabularies import spelled_bytes

        if (piece := self._engine.id_to_token(token)) is None:
            return b""
        # Some decoders drop the space that begins a text.
        text = self._text([token, token])[len(self._text([token])) :]
        if "\ufffd" not in self._text([token]) or "\ufffd" in piece:
            return text.encode()
        if byte := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(byte[1])
        return spelled_bytes(piece)

    def _text(self, ids: list[int]) -> str:
        return self._engine.decode(ids, skip_special_tokens=False) if ids else ""

    def _known(self, ids: Any, skip_special_tokens: bool) -> Iterator[int]:
        special = set(self.special_ids.values() if skip_special_tokens else ())
        for each in ids.tolist() if hasattr(ids, "tolist") else ids:
            try:
                token = operator.index(each)
            except TypeError:
                raise TypeError(
                    f"decode: expected one row of ids, but it holds {each!r:.40}"
                ) from None
            if 0 <= token < self.vocab_size and token not in special:
                yield token


def _encodings(encode: Any, given: Any, **options: bool) -> Any:
    try:
        return encode(given, **options)
    except Exception as error:  # the library raises plain Exceptions
        raise ValueError(f"encode: the tokenizer cannot take this text: {error}") from None


def _inputs(text: Any, pair: Any, words: bool) -> tuple[bool, list[Any]]:
    """Whether there is just one input, and each of them: a text or a tuple of two."""

    def is_one(value: Any) -> bool:
        listed = isinstance(value, list | tuple)
        return not listed or (words and all(isinstance(each, str) for each in value))

    def checked(value: Any) -> Any:
        return (
            list(map(checked_text, value))
            if words and not isinstance(value, str)
            else checked_text(value)
        )

    text, pair = (each.tolist() if isinstance(each, np.ndarray) else each for each in (text, pair))
    single = is_one(text)
    items = [text] if single else list(text)
    if pair is not None:
        if is_one(pair) != single or len(seconds := [pair] if single else pair) != len(items):
            raise ValueError(f"text_pair must match text, which has {len(items)}: {pair!r:.60}")
        items = list(zip(items, seconds, strict=True))
    for item in items:
        if not is_one(item) and len(item) != 2:
            raise ValueError(f"expected a text or a pair of them, not {item!r:.60}")
    return single, [checked(item) if is_one(item) else tuple(map(checked, item)) for item in items]
