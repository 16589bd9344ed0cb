"""Encoders on lists of text: sentence embeddings, and reranking.

Both read the settings that sentence-transformers saves with a model.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from minigrad import Tensor, TinyJit
from minigrad.engine.modes import ModeBlock

from .loading.hub import Source, resolve
from .loading.registry import require_known
from .models.bert import Bert, BertForSequenceClassification
from .models.checks import require_positive
from .text_files import read_json
from .token_ids import host_ids
from .tokenizer import Tokenizer

__all__ = ["Embedder", "Reranker"]


def _mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights).sum(1) / weights.sum(1).maximum(1e-9)


def _places(real: Tensor) -> Tensor:
    """Each real token's place, from 1."""
    return real * Tensor.arange(1, real.shape[1] + 1, device=real.device).reshape(1, -1, 1)


# From hidden states [batch, length, size] and ones at the real tokens [batch, length, 1].
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, real: hidden[:, 0],
    "max": lambda hidden, real: (real > 0).where(hidden, -1e9).max(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda hidden, real: _mean(hidden, real) * real.sum(1).sqrt(),
    "weightedmean": lambda hidden, real: _mean(hidden, _places(real)),
    "lasttoken": lambda hidden, real: _mean(hidden, _places(real) == _places(real).max(1, True)),
}
_OLD_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_OLD_NAMES |= {"weightedmean": "weightedmean_tokens"}
_SCORES: dict[str, Any] = {
    "Identity": lambda logits: logits,
    "Sigmoid": Tensor.sigmoid,
    "Tanh": Tensor.tanh,
}


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _modules(folder: Path, *allowed: str) -> dict[str, Path]:
    """The folder of each of the model's stages, by its class."""
    if not (file := folder / "modules.json").is_file():
        return {}
    try:
        stages = [
            (m["type"].rpartition(".")[2], folder / m["path"])
            for m in json.loads(file.read_bytes())
        ]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{file} is not a list of modules: {error!r}") from None
    for name, _ in stages:
        require_known("module", name, allowed)
    if [name for name, _ in stages] != list(allowed[: len(stages)]) or stages[:1] != [
        ("Transformer", folder)
    ]:
        raise ValueError(
            f"{file}: only {', '.join(allowed)} is supported, with the model at the top"
        )
    return dict(stages)


def _texts(name: str, texts: Any) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    for text in listed:
        if not isinstance(text, str):
            raise TypeError(f"{name}: expected texts, not a {type(text).__name__}")
    return listed


class _OnText:
    """A model and its tokenizer. Longer texts are cut to `max_length` tokens."""

    def __init__(self, model: Any, tokenizer: Tokenizer, max_length: int | None) -> None:
        self.model, self.tokenizer, context = model, tokenizer, model.config.context
        self.max_length = min(max_length or tokenizer.model_max_length or context, context)
        self._step = TinyJit(self._compute)

    def _compute(self, ids: Tensor, mask: Tensor, types: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _run(self, inputs: list[Any], batch_size: int) -> np.ndarray:
        """A row for each text or pair. Those of like length share a batch, to spare padding."""
        require_positive("batch_size", batch_size)
        config, device = self.model.config, self.model.base_model.embeddings.LayerNorm.weight.device
        order = np.argsort([-len("".join(each)) for each in inputs], kind="stable")
        rows = []
        for start in range(0, len(order), batch_size):
            batch = self.tokenizer(
                [inputs[place] for place in order[start : start + batch_size]],
                padding=True,
                padding_side="right",
                truncation=True,
                max_length=self.max_length,
                return_attention_mask=True,
                return_token_type_ids=True,
            )
            ids = Tensor(host_ids("input_ids", batch.input_ids, config.vocab_size), device)
            mask, types = (
                Tensor(np.int32(batch[name]), device)
                for name in ("attention_mask", "token_type_ids")
            )
            typed = "token_type_ids" in self.tokenizer.model_input_names
            with ModeBlock(training=False, no_grad=True):
                rows.append(self._step(ids, mask, types if typed else None).numpy())
        return np.concatenate(rows)[np.argsort(order)]


class Embedder(_OnText):
    """One vector for each text. With several kinds of `pooling`, their vectors are joined."""

    def __init__(
        self,
        model: Bert,
        tokenizer: Tokenizer,
        pooling: str | Sequence[str] = "mean",
        normalize: bool = False,
        max_length: int | None = None,
    ) -> None:
        super().__init__(model, tokenizer, max_length)
        self.pooling = [pooling] if isinstance(pooling, str) else list(pooling)
        for name in self.pooling or [""]:
            require_known("pooling", name, POOLINGS)
        self.normalize, self.lower_case = normalize, False
        self.prompts: Mapping[str, str] = {}
        self.default_prompt_name: str | None = None
        self.size = model.config.hidden_size * len(self.pooling)  # of a vector

    @classmethod
    def from_pretrained(
        cls, source: Source, *, revision: str | None = None, **options: Any
    ) -> Self:
        """Pools as the checkpoint says, or else by the mean. `options` go to `Bert`."""
        path = resolve(source, weights=False, revision=revision)
        folder = path if path.is_dir() else path.parent
        modules = _modules(folder, "Transformer", "Pooling", "Normalize")
        pool = read_json(modules["Pooling"] / "config.json") if "Pooling" in modules else {}
        pooling = [n for n in POOLINGS if pool.get(f"pooling_mode_{_OLD_NAMES.get(n, n)}")]
        inputs = _optional_json(folder / "sentence_bert_config.json")
        about = _optional_json(folder / "config_sentence_transformers.json")
        if pool.get("include_prompt") is False:
            raise ValueError(
                f"{source}: pooling without the prompt (include_prompt) is not supported"
            )
        require_known(
            "transformer_task", inputs.get("transformer_task", task := "feature-extraction"), [task]
        )
        embedder = cls(
            Bert.from_pretrained(source, revision=revision, **options),
            Tokenizer.from_pretrained(path),
            pool.get("pooling_mode") or pooling or "mean",
            "Normalize" in modules,
            inputs.get("max_seq_length"),
        )
        embedder.lower_case = bool(inputs.get("do_lower_case"))
        embedder.prompts = about.get("prompts") or {}
        embedder.default_prompt_name = about.get("default_prompt_name")
        embedder.size = min(about.get("truncate_dim") or embedder.size, embedder.size)
        return embedder

    def _compute(self, ids: Tensor, mask: Tensor, types: Tensor | None) -> Tensor:
        hidden = self.model(ids, mask, types).float()
        real = mask.to(hidden.device).float().unsqueeze(-1)
        vectors = Tensor.cat(*(POOLINGS[name](hidden, real) for name in self.pooling), dim=1)
        return (vectors.normalize() if self.normalize else vectors)[:, : self.size]

    def inputs(self, texts: str | Sequence[str], prompt_name: str | None = None) -> list[str]:
        """The texts as the tokenizer gets them."""
        if name := prompt_name or self.default_prompt_name:
            require_known("prompt", name, self.prompts)
        inputs = [(self.prompts[name] if name else "") + text for text in _texts("encode", texts)]
        return [text.lower() for text in inputs] if self.lower_case else inputs

    def encode(
        self, texts: str | Sequence[str], *, prompt_name: str | None = None, batch_size: int = 32
    ) -> np.ndarray:
        """float32 [texts, size], or [size] for one text. A prompt goes before each text."""
        inputs = self.inputs(texts, prompt_name)
        vectors = self._run(inputs, batch_size) if inputs else np.zeros((0, self.size), np.float32)
        return vectors[0] if isinstance(texts, str) else vectors


class Reranker(_OnText):
    """Scores how well documents answer a query, with a model that reads the two together."""

    def __init__(
        self,
        model: BertForSequenceClassification,
        tokenizer: Tokenizer,
        activation: str = "Identity",
        max_length: int | None = None,
    ) -> None:
        super().__init__(model, tokenizer, max_length)
        if (count := model.config.num_labels) != 1:
            raise ValueError(f"a reranker gives one score, and this model has {count} labels")
        require_known("activation", activation, _SCORES)
        self.activation = activation

    @classmethod
    def from_pretrained(
        cls, source: Source, *, revision: str | None = None, **options: Any
    ) -> Self:
        """The checkpoint says what is applied to its logits, or else it is a sigmoid."""
        path = resolve(source, weights=False, revision=revision)
        folder = path if path.is_dir() else path.parent
        _modules(folder, "Transformer")
        model = BertForSequenceClassification.from_pretrained(source, revision=revision, **options)
        stated = (
            _optional_json(folder / "config_sentence_transformers.json").get("activation_fn")
            or (model.config.others.get("sentence_transformers") or {}).get("activation_fn")
            or model.config.others.get("sbert_ce_default_activation_function")
        )
        activation = str(stated or "Sigmoid").rpartition(".")[2]
        limit = _optional_json(folder / "sentence_bert_config.json").get("max_seq_length")
        return cls(model, Tokenizer.from_pretrained(path), activation, limit)

    def _compute(self, ids: Tensor, mask: Tensor, types: Tensor | None) -> Tensor:
        return _SCORES[self.activation](self.model(ids, mask, types)[:, 0].float())

    def score(self, query: str, documents: Sequence[str], *, batch_size: int = 32) -> np.ndarray:
        """float32 [documents]; higher is better."""
        pairs = [(*_texts("score", [query]), each) for each in _texts("score", documents)]
        return self._run(pairs, batch_size) if pairs else np.zeros(0, np.float32)

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        *,
        batch_size: int = 32,
    ) -> list[tuple[int, float]]:
        """The places of the best documents with their scores, the best first."""
        if top_k is not None:
            require_positive("top_k", top_k)
        scores = self.score(query, documents, batch_size=batch_size).tolist()
        return sorted(enumerate(scores), key=lambda item: -item[1])[:top_k]
