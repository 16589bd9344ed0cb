"""BERT (Devlin et al., 2018), with Hugging Face's attribute paths."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from minigrad import Tensor, nn

from ..token_ids import device_ids
from .activations import ACTIVATIONS
from .bert_checkpoint import PretrainedBert
from .bert_config import BertConfig

__all__ = [
    "Bert",
    "BertConfig",
    "BertForPretraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
]

IGNORED = -100  # the label of a position that the loss leaves out


def _linear(config: BertConfig, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight = Tensor.normal(outputs, inputs, std=config.initializer_range)
    layer.bias = Tensor.zeros(outputs) if bias else None
    return layer


def _embedding(config: BertConfig, rows: int) -> nn.Embedding:
    layer = nn.Embedding(rows, config.hidden_size)
    layer.weight = Tensor.normal(rows, config.hidden_size, std=config.initializer_range)
    return layer


class BertEmbeddings:
    def __init__(self, config: BertConfig) -> None:
        self.word_embeddings = _embedding(config, config.vocab_size)
        self.position_embeddings = _embedding(config, config.max_position_embeddings)
        self.token_type_embeddings = _embedding(config, config.type_vocab_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob
        self.pad_token_id = config.others.get("pad_token_id")

    def __call__(self, input_ids: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        length, places = input_ids.shape[-1], self.position_embeddings
        if length > places.vocab_sz:
            raise ValueError(f"BERT: the input has {length} tokens; the limit is {places.vocab_sz}")
        types = self.token_type_embeddings
        segments = types.weight[0] if token_type_ids is None else types(token_type_ids)
        words = self.word_embeddings(input_ids)
        if self.pad_token_id is not None and words.requires_grad:  # its row gets no gradient here
            words = (input_ids == self.pad_token_id).unsqueeze(-1).where(words.detach(), words)
        summed = words + segments + places.weight[:length]
        return self.LayerNorm(summed).dropout(self.dropout)


class BertSelfAttention:
    def __init__(self, config: BertConfig) -> None:
        size = config.hidden_size
        self.query, self.key, self.value = (_linear(config, size, size) for _ in range(3))
        self.num_attention_heads = config.num_attention_heads
        self.dropout = config.attention_probs_dropout_prob

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The mask broadcasts to [batch, heads, length, length]: floats to add, or True to keep."""
        batch, length, size = hidden_states.shape
        heads = (batch, length, self.num_attention_heads, size // self.num_attention_heads)
        query, key, value = (
            project(hidden_states).reshape(heads).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = query.scaled_dot_product_attention(key, value, attention_mask, self.dropout)
        return mixed.transpose(1, 2).reshape(batch, length, size)


class BertOutput:
    """The end of the attention block, and of the feed-forward block."""

    def __init__(self, config: BertConfig, inputs: int) -> None:
        self.dense = _linear(config, inputs, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob

    def __call__(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(hidden_states).dropout(self.dropout) + residual)


class BertAttention:
    def __init__(self, config: BertConfig) -> None:
        self.self = BertSelfAttention(config)
        self.output = BertOutput(config, config.hidden_size)

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.output(self.self(hidden_states, attention_mask), hidden_states)


class BertIntermediate:
    def __init__(self, config: BertConfig) -> None:
        self.dense = _linear(config, config.hidden_size, config.intermediate_size)
        self.activation = config.hidden_act

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](self.dense(hidden_states))


class BertLayer:
    def __init__(self, config: BertConfig) -> None:
        self.attention = BertAttention(config)
        self.intermediate = BertIntermediate(config)
        self.output = BertOutput(config, config.intermediate_size)

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        attended = self.attention(hidden_states, attention_mask)
        return self.output(self.intermediate(attended), attended)


class BertEncoder:
    def __init__(self, config: BertConfig) -> None:
        self.layer = [BertLayer(config) for _ in range(config.num_hidden_layers)]

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        for layer in self.layer:
            device = layer.output.dense.weight.device
            attention_mask = None if attention_mask is None else attention_mask.to(device)
            hidden_states = layer(hidden_states.to(device), attention_mask)
        return hidden_states


def _head(layer: nn.Linear, x: Tensor) -> Tensor:
    """Applies a layer that `device_map` may have put elsewhere."""
    return layer(x.to(layer.weight.device))


class BertPooler:
    def __init__(self, config: BertConfig) -> None:
        self.dense = _linear(config, config.hidden_size, config.hidden_size)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return _head(self.dense, hidden_states[:, 0]).tanh()


class Bert(PretrainedBert):
    """The encoder. `model.pooler(hidden_states)` gives a vector for each sequence."""

    architecture = "BertModel"

    def _build(self, config: BertConfig) -> None:
        self.embeddings, self.encoder = BertEmbeddings(config), BertEncoder(config)
        self.pooler: Any = BertPooler(config)

    def _adapt(self, stored: Mapping[str, Any]) -> None:
        if not any(name.startswith("pooler.") for name in stored):
            self.pooler = None

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> Tensor:
        """The last hidden states. Each input is [batch, length]; the mask is 0 at padding."""
        device = self.embeddings.word_embeddings.weight.device
        input_ids = device_ids("input_ids", input_ids, self.config.vocab_size, device)
        if input_ids.ndim != 2 or not input_ids.shape[1]:
            raise ValueError(f"BERT: input_ids must be [batch, length], got {input_ids!r}")
        if token_type_ids is not None:
            limit = self.config.type_vocab_size
            token_type_ids = device_ids("token_type_ids", token_type_ids, limit, device)
        if attention_mask is not None:
            attention_mask = device_ids("attention_mask", attention_mask, 2, device)
        for name, given in (("attention_mask", attention_mask), ("token_type_ids", token_type_ids)):
            if given is not None and given.shape not in (input_ids.shape, (1, input_ids.shape[1])):
                raise ValueError(f"BERT: {name} is {given!r}, but input_ids is {input_ids!r}")
        if attention_mask is not None:
            attention_mask = (attention_mask != 0).reshape(-1, 1, 1, input_ids.shape[1])
        return self.encoder(self.embeddings(input_ids, token_type_ids), attention_mask)


class BertPredictionTransform:
    def __init__(self, config: BertConfig) -> None:
        self.dense = _linear(config, config.hidden_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.activation = config.hidden_act

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.LayerNorm(ACTIVATIONS[self.activation](_head(self.dense, hidden_states)))


class BertPredictions:
    """Scores each word of the vocabulary."""

    def __init__(self, config: BertConfig, word_embeddings: Tensor) -> None:
        self.transform = BertPredictionTransform(config)
        self.decoder = _linear(config, config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.decoder.weight = word_embeddings
        self.bias = Tensor.zeros(config.vocab_size)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        weight = self.decoder.weight
        hidden_states = self.transform(hidden_states).to(weight.device)
        return hidden_states.linear(weight.T, self.bias.to(weight.device))


class BertPretrainingHeads:
    def __init__(self, config: BertConfig, word_embeddings: Tensor) -> None:
        self.predictions = BertPredictions(config, word_embeddings)
        self.seq_relationship = _linear(config, config.hidden_size, 2)


def _cross_entropy(name: str, logits: Tensor, labels: Any) -> Tensor:
    labels = device_ids(name, labels, logits.shape[-1], logits.device, also=IGNORED)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"BERT: {name} is {labels!r}, but the logits are {logits!r}")
    wide = logits.float() if logits.dtype.is_half else logits
    return wide.sparse_categorical_crossentropy(labels, ignore_index=IGNORED)


class BertForPretraining(PretrainedBert):
    """BERT with its masked-word and next-sentence heads."""

    architecture = "BertForPreTraining"

    def _build(self, config: BertConfig) -> None:
        self.bert = Bert(config)
        self.cls = BertPretrainingHeads(config, self.bert.embeddings.word_embeddings.weight)

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        masked_lm_positions: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Word logits [batch, positions, vocabulary] and next-sentence logits [batch, 2].

        Words are scored at `masked_lm_positions` [batch, positions], or else everywhere.
        """
        hidden = chosen = self.bert(input_ids, attention_mask, token_type_ids)
        if masked_lm_positions is not None:
            batch, length, size = hidden.shape
            places = device_ids("masked_lm_positions", masked_lm_positions, length, hidden.device)
            if places.ndim != 2 or places.shape[0] != batch:
                raise ValueError(f"BERT: masked_lm_positions must be [{batch}, n], got {places!r}")
            chosen = hidden.gather(1, places.unsqueeze(-1).expand(*places.shape, size))
        follows = _head(self.cls.seq_relationship, self.bert.pooler(hidden))
        return self.cls.predictions(chosen), follows

    def loss(
        self,
        prediction_logits: Tensor,
        seq_relationship_logits: Tensor,
        masked_lm_ids: Any,
        next_sentence_labels: Any = None,
    ) -> Tensor:
        """Mean cross-entropy of the words whose label is not -100, plus the next-sentence one."""
        total = _cross_entropy("masked_lm_ids", prediction_logits, masked_lm_ids)
        if next_sentence_labels is None:
            return total
        pairs = _cross_entropy(
            "next_sentence_labels", seq_relationship_logits, next_sentence_labels
        )
        return total + pairs.to(total.device)


class BertForQuestionAnswering(PretrainedBert):
    """Finds the span that answers a question."""

    architecture = "BertForQuestionAnswering"

    def _build(self, config: BertConfig) -> None:
        self.bert = Bert(config)
        self.bert.pooler = None
        self.qa_outputs = _linear(config, config.hidden_size, 2)

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Logits of the answer's start and of its end, each [batch, length]."""
        logits = _head(self.qa_outputs, self.bert(input_ids, attention_mask, token_type_ids))
        return logits[..., 0], logits[..., 1]


class BertForSequenceClassification(PretrainedBert):
    """Gives each sequence `num_labels` scores."""

    architecture = "BertForSequenceClassification"

    def _build(self, config: BertConfig) -> None:
        self.bert = Bert(config)
        self.classifier = _linear(config, config.hidden_size, config.num_labels)
        own = config.classifier_dropout
        self.dropout = config.hidden_dropout_prob if own is None else own

    def _adapt(self, stored: Mapping[str, Any]) -> None:
        # A head that labels tokens has the same name and shape as one that labels sequences.
        if "ForTokenClassification" in str(self.config.others.get("architectures")):
            warnings.warn(
                "the checkpoint's classifier labels tokens, not sequences: train it before use",
                stacklevel=3,
            )

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> Tensor:
        """Logits [batch, num_labels]."""
        pooled = self.bert.pooler(self.bert(input_ids, attention_mask, token_type_ids))
        return _head(self.classifier, pooled.dropout(self.dropout))
