"""RoBERTa and XLM-RoBERTa: BERT whose positions are counted past the padding, and other heads."""

from __future__ import annotations

import dataclasses
from typing import Any

from minigrad import Tensor, dtypes, nn

from ..loading.registry import register
from .bert_config import BertConfig
from .bert_layers import BertEmbeddings
from .layers import apply_there, frozen_at, linear


class RobertaEmbeddings(BertEmbeddings):
    def positions(self, input_ids: Tensor) -> Tensor:
        padding = self.first_position - 1  # its id is its position too
        real = (input_ids != padding).cast(dtypes.int32)
        places = real.cumsum(-1) * real + padding
        return frozen_at(padding, places, self.position_embeddings(places))


class RobertaLMHead:
    def __init__(self, config: BertConfig, word_embeddings: Tensor) -> None:
        self.dense = linear(config, config.hidden_size, config.hidden_size)
        self.layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.decoder = linear(config, config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.decoder.weight = word_embeddings
        self.bias = Tensor.zeros(config.vocab_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden = self.layer_norm(apply_there(self.dense, hidden).gelu(approximate="none"))
        logits = apply_there(self.decoder, hidden)
        return logits + self.bias.to(logits.device)


class RobertaClassificationHead:
    def __init__(self, config: BertConfig) -> None:
        self.dense = linear(config, config.hidden_size, config.hidden_size)
        self.out_proj = linear(config, config.hidden_size, config.num_labels)


@register
@dataclasses.dataclass(frozen=True)
class RobertaConfig(BertConfig):
    model_type: str = "roberta"

    title = "Roberta"
    prefix = "roberta"
    word_head = "lm_head"
    silent = {**BertConfig.silent, "vocab_size": 50265, "pad_token_id": 1}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.pad_token_id < self.max_position_embeddings - 1:
            raise ValueError(f"RoBERTa: pad_token_id {self.pad_token_id} leaves no positions")

    @property
    def pad_token_id(self) -> int:
        return 1 if (given := self.others.get("pad_token_id")) is None else given

    @property
    def context(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def make_embeddings(self) -> BertEmbeddings:
        return RobertaEmbeddings(self)

    def add_word_head(self, model: Any, word_embeddings: Tensor) -> None:
        model.lm_head = RobertaLMHead(self, word_embeddings)

    def score_words(self, model: Any, hidden: Tensor) -> Tensor:
        return model.lm_head(hidden)

    def add_sequence_head(self, model: Any) -> None:
        model.classifier = RobertaClassificationHead(self)

    def score_sequences(self, model: Any, hidden: Tensor) -> Tensor:
        pooled = apply_there(model.classifier.dense, hidden[:, 0].dropout(model.dropout)).tanh()
        return model.classifier.out_proj(pooled.dropout(model.dropout))


@register
@dataclasses.dataclass(frozen=True)
class XLMRobertaConfig(RobertaConfig):
    model_type: str = "xlm-roberta"

    title = "XLMRoberta"
    silent = {**BertConfig.silent, "pad_token_id": 1}
