"""BERT's layers, with Hugging Face's attribute paths. Other encoders use most of them."""

from __future__ import annotations

from typing import Any

from minigrad import Tensor, checkpoint, nn

from .activations import ACTIVATIONS
from .attention import attend, split_heads
from .encoder_config import EncoderConfig
from .layers import apply_there, embedding, first_rows, frozen_at, linear


class BertEmbeddings:
    def __init__(self, config: EncoderConfig) -> None:
        self.word_embeddings = embedding(config, config.vocab_size)
        self.position_embeddings = embedding(config, config.max_position_embeddings)
        self.token_type_embeddings: Any = embedding(config, config.type_vocab_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob
        self.pad_token_id = config.pad_token_id
        self.first_position = config.max_position_embeddings - config.context

    def positions(self, input_ids: Tensor) -> Tensor:
        """The embeddings of the tokens' places."""
        return first_rows(self.position_embeddings, input_ids.shape[-1])

    def from_zero(self, position_ids: Tensor) -> Tensor:
        """For a model whose own count starts later, positions may be given either way."""
        if not self.first_position:
            return position_ids
        return position_ids - (position_ids.min() > 0) * self.first_position

    def __call__(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """`position_ids` count from 0."""
        limit = self.position_embeddings.vocab_sz - self.first_position
        if position_ids is None and (length := input_ids.shape[-1]) > limit:
            raise ValueError(f"BERT: the input has {length} tokens; the limit is {limit}")
        summed = frozen_at(self.pad_token_id, input_ids, self.word_embeddings(input_ids))
        if types := self.token_type_embeddings:
            kinds = first_rows(types, 1)[0] if token_type_ids is None else types(token_type_ids)
            summed = summed + kinds
        if position_ids is None:
            places = self.positions(input_ids)
        else:
            places = self.position_embeddings(position_ids + self.first_position)
        return self.LayerNorm(summed + places).dropout(self.dropout)


class BertSelfAttention:
    def __init__(self, config: EncoderConfig) -> None:
        size = config.hidden_size
        self.query, self.key, self.value = (linear(config, size, size) for _ in range(3))
        self.num_attention_heads = config.num_attention_heads
        self.dropout = config.attention_probs_dropout_prob

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The mask broadcasts to [batch, heads, length, length]: floats to add, or True to keep."""
        size = hidden_states.shape[-1] // self.num_attention_heads
        query, key, value = (
            split_heads(project(hidden_states), size)
            for project in (self.query, self.key, self.value)
        )
        return attend(query, key, value, attention_mask, self.dropout)


class BertOutput:
    """The end of the attention block, and of the feed-forward block."""

    def __init__(self, config: EncoderConfig, inputs: int) -> None:
        self.dense = linear(config, inputs, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob

    def __call__(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(hidden_states).dropout(self.dropout) + residual)


class BertAttention:
    def __init__(self, config: EncoderConfig) -> None:
        self.self = BertSelfAttention(config)
        self.output = BertOutput(config, config.hidden_size)

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.output(self.self(hidden_states, attention_mask), hidden_states)


class BertIntermediate:
    def __init__(self, config: EncoderConfig) -> None:
        self.dense = linear(config, config.hidden_size, config.intermediate_size)
        self.activation = config.hidden_act

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](self.dense(hidden_states))


class BertLayer:
    def __init__(self, config: EncoderConfig) -> None:
        self.attention = BertAttention(config)
        self.intermediate = BertIntermediate(config)
        self.output = BertOutput(config, config.intermediate_size)

    @property
    def device(self) -> str:
        return self.output.dense.weight.device

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        attended = self.attention(hidden_states, attention_mask)
        return self.output(self.intermediate(attended), attended)


class BertEncoder:
    gradient_checkpointing = False

    def __init__(self, config: Any) -> None:
        self.layer = [config.make_layer() for _ in range(config.num_hidden_layers)]

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        for layer in self.layer:
            device = getattr(layer, "device", hidden_states.device)  # a layer may have been wrapped
            attention_mask = None if attention_mask is None else attention_mask.to(device)
            call = checkpoint(layer) if self.gradient_checkpointing else layer
            hidden_states = call(hidden_states.to(device), attention_mask)
        return hidden_states


class BertPooler:
    def __init__(self, config: EncoderConfig) -> None:
        self.dense = linear(config, config.hidden_size, config.hidden_size)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return apply_there(self.dense, hidden_states[:, 0]).tanh()


class BertPredictionTransform:
    def __init__(self, config: EncoderConfig) -> None:
        self.dense = linear(config, config.hidden_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.activation = config.hidden_act

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.LayerNorm(ACTIVATIONS[self.activation](apply_there(self.dense, hidden_states)))


class BertPredictions:
    """Scores each word of the vocabulary."""

    def __init__(self, config: EncoderConfig, word_embeddings: Tensor) -> None:
        self.transform = BertPredictionTransform(config)
        self.decoder = linear(config, config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.decoder.weight = word_embeddings
        self.bias = Tensor.zeros(config.vocab_size)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        logits = apply_there(self.decoder, self.transform(hidden_states))
        return logits + self.bias.to(logits.device)


class BertHeads:
    """The masked-word head, and for pretraining the next-sentence one."""

    def __init__(self, config: EncoderConfig, word_embeddings: Tensor) -> None:
        self.predictions = BertPredictions(config, word_embeddings)
        self.seq_relationship: Any = None
