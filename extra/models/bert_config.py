"""BERT as an architecture, from which every other encoder says how it differs."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from minigrad import Tensor

from ..loading.registry import register
from .bert_layers import BertEmbeddings, BertHeads, BertLayer, BertPooler
from .encoder_config import EncoderConfig
from .layers import apply_there, linear


@register
@dataclasses.dataclass(frozen=True)
class BertConfig(EncoderConfig):
    """Hugging Face's settings, with BERT-large's values. Its methods make the parts of a model."""

    model_type: str = "bert"

    title = "Bert"
    prefix = "bert"
    word_head = "cls.predictions"
    stack: ClassVar[str] = "encoder"  # the attribute that holds the layers

    def make_embeddings(self) -> Any:
        return BertEmbeddings(self)

    def make_layer(self) -> Any:
        return BertLayer(self)

    def make_pooler(self) -> Any:
        return BertPooler(self)

    def head_dropout(self, head: str) -> float:
        """That before the head for "sequences", "tokens" or "answers"."""
        own = (
            self.hidden_dropout_prob if self.classifier_dropout is None else self.classifier_dropout
        )
        return 0.0 if head == "answers" else own

    def add_word_head(self, model: Any, word_embeddings: Tensor) -> None:
        model.cls = BertHeads(self, word_embeddings)

    def score_words(self, model: Any, hidden: Tensor) -> Tensor:
        return model.cls.predictions(hidden)

    def add_sequence_head(self, model: Any) -> None:
        model.base_model.pooler = self.make_pooler()
        model.classifier = linear(self, self.hidden_size, self.num_labels)

    def score_sequences(self, model: Any, hidden: Tensor) -> Tensor:
        return apply_there(model.classifier, model.base_model.pooler(hidden).dropout(model.dropout))
