"""DistilBERT: BERT without token types or a pooler, under other names."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np

from minigrad import Tensor, nn

from ..loading.registry import register
from .activations import ACTIVATIONS
from .attention import attend, split_heads
from .bert_config import BertConfig
from .bert_layers import BertEmbeddings
from .layers import apply_there, linear


class DistilBertAttention:
    def __init__(self, config: BertConfig) -> None:
        size = config.hidden_size
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = (
            linear(config, size, size) for _ in range(4)
        )
        self.head_dim = size // config.num_attention_heads
        self.dropout = config.attention_probs_dropout_prob

    def __call__(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        layers = (self.q_lin, self.k_lin, self.v_lin)
        query, key, value = (split_heads(layer(hidden), self.head_dim) for layer in layers)
        return self.out_lin(attend(query, key, value, mask, self.dropout))


class DistilBertFFN:
    def __init__(self, config: BertConfig) -> None:
        self.lin1 = linear(config, config.hidden_size, config.intermediate_size)
        self.lin2 = linear(config, config.intermediate_size, config.hidden_size)
        self.activation, self.dropout = config.hidden_act, config.hidden_dropout_prob

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.lin2(ACTIVATIONS[self.activation](self.lin1(hidden))).dropout(self.dropout)


class DistilBertLayer:
    def __init__(self, config: BertConfig) -> None:
        self.attention = DistilBertAttention(config)
        self.sa_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.ffn = DistilBertFFN(config)
        self.output_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    @property
    def device(self) -> str:
        return self.ffn.lin1.weight.device

    def __call__(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = self.sa_layer_norm(self.attention(hidden, mask) + hidden)
        return self.output_layer_norm(self.ffn(hidden) + hidden)


@register
@dataclasses.dataclass(frozen=True)
class DistilBertConfig(BertConfig):
    model_type: str = "distilbert"
    qa_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    sinusoidal_pos_embds: bool = False  # how new position embeddings start

    title = "DistilBert"
    prefix = "distilbert"
    stack = "transformer"
    spellings = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    silent = {"dim": 768, "hidden_dim": 3072, "n_heads": 12, "n_layers": 6, "pad_token_id": 0}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_norm_eps != BertConfig.layer_norm_eps:
            raise ValueError(f"DistilBERT has no layer_norm_eps but 1e-12: {self.layer_norm_eps}")

    def make_embeddings(self) -> BertEmbeddings:
        embeddings = BertEmbeddings(self)
        embeddings.token_type_embeddings = None
        if self.sinusoidal_pos_embds:
            places, columns = np.ogrid[: self.max_position_embeddings, : self.hidden_size]
            angles = (
                places * 1e-4 ** (columns // 2 * 2 / self.hidden_size) + columns % 2 * np.pi / 2
            )
            table = embeddings.position_embeddings
            table.weight = Tensor(np.sin(angles), dtype=table.weight.dtype)
        return embeddings

    def make_layer(self) -> DistilBertLayer:
        return DistilBertLayer(self)

    def make_pooler(self) -> None:
        return None

    def head_dropout(self, head: str) -> float:
        own = {"sequences": self.seq_classif_dropout, "answers": self.qa_dropout}
        return own.get(head, self.hidden_dropout_prob)

    def add_word_head(self, model: Any, word_embeddings: Tensor) -> None:
        model.vocab_transform = linear(self, self.hidden_size, self.hidden_size)
        model.vocab_layer_norm = nn.LayerNorm(self.hidden_size, self.layer_norm_eps)
        model.vocab_projector = linear(self, self.hidden_size, self.vocab_size)
        if self.tie_word_embeddings:
            model.vocab_projector.weight = word_embeddings

    def score_words(self, model: Any, hidden: Tensor) -> Tensor:
        hidden = ACTIVATIONS[self.hidden_act](apply_there(model.vocab_transform, hidden))
        # A tied weight stays with the embeddings, and its bias may not.
        last = copy.copy(model.vocab_projector)
        last.bias = last.bias.to(last.weight.device)
        return apply_there(last, apply_there(model.vocab_layer_norm, hidden))

    def add_sequence_head(self, model: Any) -> None:
        model.pre_classifier = linear(self, self.hidden_size, self.hidden_size)
        model.classifier = linear(self, self.hidden_size, self.num_labels)

    def score_sequences(self, model: Any, hidden: Tensor) -> Tensor:
        pooled = apply_there(model.pre_classifier, hidden[:, 0]).relu()
        return apply_there(model.classifier, pooled.dropout(model.dropout))
