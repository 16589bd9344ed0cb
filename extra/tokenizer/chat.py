"""A conversation as a model reads it. What its messages say is never a special token."""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..loading.registry import require_known
from ..text_files import decode_text
from . import chat_template
from .batches import Batch

TEMPLATE = "chat_template.jinja"
# transformers takes these itself, so a template would pass over them in silence.
_NOT_FOR_TEMPLATES = {"padding", "truncation", "max_length", "return_assistant_tokens_mask"}
Messages = Sequence[Mapping[str, Any]]


def read_templates(
    files: Mapping[str, bytes], settings: Mapping[str, Any], origin: Path
) -> dict[str, str]:
    """By name. Files outrank the settings."""
    given = settings.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    found = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
    for name in (name for name in files if name.endswith(".jinja")):
        found["default" if name == TEMPLATE else Path(name).stem] = decode_text(
            files[name], str(origin / name)
        )
    return {str(name): text for name, text in found.items() if text and isinstance(text, str)}


class Chats:
    """Tokenizer's methods for conversations."""

    names: dict[str, str]
    special_ids: dict[str, int]
    chat_template: str | None
    _engine: Any
    _templates: dict[str, str]

    def _encode(self, engine: Any, text: str, add_special_tokens: bool) -> list[int]:
        raise NotImplementedError

    def _choose_customary(self, named: str | None) -> None:
        """The format for a chat with a model that brings no template."""
        self.customary_template = chat_template.LLAMA_2 if named == "llama2" else None
        if "<|start_header_id|>" in self.special_ids:
            usual = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
            self.names, self.customary_template = usual | self.names, chat_template.LLAMA_3

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation, by default ready for the model's turn."""
        _check_messages("encode_chat", messages)
        return self.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, return_dict=False
        )

    def apply_chat_template(
        self,
        conversation: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        return_tensors: str | None = None,
        **keywords: Any,
    ) -> Any:
        """A conversation's text, or its ids and mask. The template also sees the `keywords`."""
        _check_messages("apply_chat_template", conversation)
        if not all(isinstance(tool, Mapping) for tool in tools or ()):
            raise TypeError(
                f"apply_chat_template: give each tool as its JSON schema: {tools!r:.80}"
            )
        for name in keywords.keys() & _NOT_FOR_TEMPLATES:
            raise TypeError(f"apply_chat_template: {name}= is not supported")
        require_known("return_tensors", return_tensors or "np", ("np",))
        if continue_final_message and add_generation_prompt:
            raise ValueError("give continue_final_message or add_generation_prompt, not both")
        special, mark = self._special, f"\ue000{os.urandom(8).hex()}\ue000"

        def disguise(text: str) -> str:
            """Breaks up special tokens' spellings while the template runs."""
            return special.sub(lambda found: found[0][0] + mark + found[0][1:], checked_text(text))

        given = {"messages": conversation, "tools": tools, "documents": documents}
        variables = {**self.names, **keywords, **_map_strings(disguise if tokenize else str, given)}
        variables["add_generation_prompt"] = add_generation_prompt
        text = _render(self._template(chat_template, tools), variables, continue_final_message)
        if not tokenize:
            return text
        ids = self.encode_template_text(text, mark)
        batch = Batch(input_ids=ids, attention_mask=[1] * len(ids))
        if return_tensors:
            batch.update({name: np.array([row], np.int64) for name, row in batch.items()})
        return batch if return_dict else batch["input_ids"]

    def encode_template_text(self, text: str, mark: str = "") -> list[int]:
        """Here a spelling is always its special token, unless a `mark` breaks it up."""
        if not (mark and mark in text or self._engine.encode_special_tokens):
            return self._encode(self._engine, text, False)
        engine, stand_ins, originals = self._without_special_tokens
        text = self._special.sub(lambda found: stand_ins[found[0]], text).replace(mark, "")
        return [originals.get(each, each) for each in self._encode(engine, text, False)]

    def _template(self, chosen: str | None, tools: Any) -> str:
        if chosen is None and tools is not None:
            chosen = self._templates.get("tool_use")
        named = {**self._templates, "default": self.chat_template or self.customary_template}
        if (template := named.get(chosen or "default", chosen)) is None:
            raise ValueError("the model has no chat template")
        return template

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @functools.cached_property
    def _without_special_tokens(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """An engine to which special tokens are text, but which knows a secret stand-in for each.

        The text around a stand-in is encoded just as it would be around its original.
        """
        from tokenizers import AddedToken

        engine, secret = copy.deepcopy(self._engine), os.urandom(8).hex()
        engine.encode_special_tokens = True
        stand_ins = {name: f"<{secret}:{number}>" for name, number in self.special_ids.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        engine.add_tokens(
            [
                AddedToken(
                    stand_ins[token.content], **{flag: getattr(token, flag) for flag in flags}
                )
                for token in engine.get_added_tokens_decoder().values()
                if token.special
            ]
        )
        originals = {engine.token_to_id(stand_ins[name]): i for name, i in self.special_ids.items()}
        return engine, stand_ins, originals


def _render(template: str, variables: dict[str, Any], unfinished: bool) -> str:
    """An `unfinished` conversation is cut off where its last message's text ends."""
    if not unfinished:
        return chat_template.render(template, **variables)
    last, end = variables["messages"][-1], os.urandom(8).hex()
    if not isinstance(last.get("content"), str):
        raise ValueError("continue_final_message needs a last message whose content is text")
    last["content"] += f"{end} "
    text, found, rest = chat_template.render(template, **variables).partition(end)
    if not found:
        raise ValueError("continue_final_message: the template leaves out the last message")
    return text if rest.startswith(" ") else text.rstrip()  # the template trims its messages


def _check_messages(name: str, messages: Any) -> None:
    if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        form = '[{"role": "user", "content": "..."}, ...]'
        raise ValueError(f"{name}: expected {form}, not {messages!r:.80}")
    for message in messages:  # only the model's own turns may call tools in place of speaking
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"{name}: the message {message!r:.80} has no content")


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            _map_strings(function, key): _map_strings(function, item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"encode: expected text, not a {type(text).__name__}")
    if stray := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"encode: the text is not valid Unicode at character {stray.start()}")
    return text
