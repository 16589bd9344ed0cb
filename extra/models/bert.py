"""BERT (Devlin et al., 2018) and its heads. The same classes hold every other encoder.

Attribute paths are Hugging Face's.
"""

from __future__ import annotations

import warnings
from typing import Any, ClassVar, Self

from minigrad import Tensor, dtypes
from minigrad.distributed.placement import DeviceMap, Limits
from minigrad.dtype import DType, DTypeLike, to_dtype
from minigrad.formats.lazy_array import LazyArray
from minigrad.nn.state import get_state_dict
from minigrad.quant import load_adapter, quantize_

from ..loading.adapters import AdapterSource, locate
from ..loading.checkpoint import Checkpoint, load_weights, open_checkpoint
from ..loading.hub import POOLING_FILES, Source
from ..token_ids import IGNORED, device_ids
from ..tokenizer import TOKENIZER_FILES
from .bert_config import BertConfig
from .bert_layers import (  # noqa: F401 (programs import them from here)
    BertAttention,
    BertEmbeddings,
    BertEncoder,
    BertHeads,
    BertIntermediate,
    BertLayer,
    BertOutput,
    BertPooler,
    BertSelfAttention,
)
from .layers import apply_there, linear, widened
from .packing import checked_positions, together
from .pretrained import Pretrained, home_device

__all__ = [
    "Bert",
    "BertConfig",
    "BertForMaskedLM",
    "BertForPretraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
]


class PretrainedBert(Pretrained):
    """What the encoder and its heads share: construction from settings, loading and saving."""

    architecture: ClassVar[str]  # the class that transformers loads a saved BERT as
    config: BertConfig

    def __init__(self, config: BertConfig | None = None, **settings: Any) -> None:
        if config is not None and not isinstance(config, BertConfig):
            raise TypeError(f"{type(self).__name__}: give settings by keyword, not as {config!r}")
        self.config = (config or BertConfig()).changed(settings)
        self._build(self.config)

    def _build(self, config: BertConfig) -> None:
        encoder = Bert(config)
        encoder.pooler = None
        setattr(self, config.prefix, encoder)

    @property
    def base_model(self) -> Bert:
        """The encoder, whatever this architecture calls it."""
        return getattr(self, self.config.prefix)

    @property
    def dtype(self) -> DType:
        return self.base_model.embeddings.LayerNorm.weight.dtype

    def _optional(self, name: str) -> bool:
        """Heads and the pooler are."""
        bare = name.removeprefix(f"{self.config.prefix}.")
        return not bare.startswith(("embeddings.", f"{self.config.stack}."))

    def _arrays(self, checkpoint: Checkpoint) -> dict[str, LazyArray]:
        """Other heads' weights are left out, and so are the layers that a setting has cut off."""
        config, arrays = self.config, {}
        own = {name.removeprefix(f"{config.prefix}."): name for name in get_state_dict(self)}
        shortened = config.num_hidden_layers < checkpoint.config.num_hidden_layers
        for name, array in checkpoint.weights.items():
            if name in own or not (self._optional(name) or shortened):
                arrays[own.get(name, name)] = array
        return arrays

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        *,
        revision: str | None = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        quant: Any = None,
        device_map: DeviceMap = None,
        max_memory: Limits = None,
        adapter: AdapterSource = None,
        **settings: Any,
    ) -> Self:
        """Loads a Hugging Face name, a folder or a weights file. `settings` override config.json.

        A head that the checkpoint lacks starts at random, with a warning that names its weights.
        `adapter` is peft's, by default the one in the model's folder. With False there is none.
        """
        wanted = dtypes.default_float if dtype is None else to_dtype(dtype)
        if wanted not in dtypes.floats:
            raise TypeError(f"from_pretrained: dtype must be a float type, got {wanted}")
        path, adapter_path, *origin = locate(source, BertConfig, revision, adapter)
        checkpoint, device = open_checkpoint(path, BertConfig), home_device(device, device_map)

        def build(config: BertConfig) -> Any:
            model = cls(config)
            model._adapt(checkpoint)
            return model

        config = checkpoint.config.changed(settings)
        model, arrays = cls._prepare(
            checkpoint, config, build, wanted, device, quant, device_map, max_memory
        )
        fresh = load_weights(model, arrays, model._optional)
        if quant is not None:
            quantize_(model, quant)
        if adapter_path:
            brought, state = set(map(id, load_adapter(model, adapter_path))), get_state_dict(model)
            fresh = [name for name in fresh if id(state[name]) not in brought]
        if fresh:
            warnings.warn(
                f"{path} lacks {', '.join(fresh)}: they start untrained, so train them before use",
                stacklevel=2,
            )
        model.name_or_path, model.revision = origin
        return model

    def gradient_checkpointing_enable(self) -> None:
        """From now on a backward pass keeps each layer's input, and computes the rest again."""
        getattr(self.base_model, self.config.stack).gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        getattr(self.base_model, self.config.stack).gradient_checkpointing = False

    def _adapt(self, checkpoint: Checkpoint) -> None:
        """Fits the model to a checkpoint before its weights are loaded."""
        # The heads that label tokens and sequences may have the same name and shape.
        stored = str(self.config.others.get("architectures"))
        for theirs, ours in (("Token", "Sequence"), ("Sequence", "Token")):
            if f"For{theirs}Classification" in stored and f"For{ours}" in self.architecture:
                labels = f"labels {theirs.lower()}s, not {ours.lower()}s"
                warnings.warn(
                    f"the checkpoint's classifier {labels}: train it before use", stacklevel=5
                )

    def stored_settings(self) -> dict[str, Any]:
        name = self.config.title + self.architecture.removeprefix("Bert")
        return {**self.config.to_dict(), "architectures": [name]}

    def carried_files(self) -> dict[str, bytes]:
        return self._from_origin(TOKENIZER_FILES)


class Bert(PretrainedBert):
    """The encoder. `model.pooler(hidden_states)` gives a vector for each sequence."""

    architecture = "BertModel"

    def _build(self, config: BertConfig) -> None:
        self.embeddings = config.make_embeddings()
        setattr(self, config.stack, BertEncoder(config))
        self.pooler = config.make_pooler()

    @property
    def base_model(self) -> Bert:
        return self

    def _adapt(self, checkpoint: Checkpoint) -> None:
        if not any(name.startswith("pooler.") for name in checkpoint.weights):
            self.pooler = None

    def carried_files(self) -> dict[str, bytes]:
        return self._from_origin((*TOKENIZER_FILES, *POOLING_FILES))

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        *,
        position_ids: Any = None,
    ) -> Tensor:
        """The last hidden states. Each input is [batch, length]; the mask is 0 at padding.

        A row may hold several sequences, each with `position_ids` that start at 0.
        """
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
        encoder = getattr(self, self.config.stack)
        if position_ids is None:
            return encoder(self.embeddings(input_ids, token_type_ids), attention_mask)
        given = checked_positions(position_ids, input_ids, self.config.max_position_embeddings)
        positions = self.embeddings.from_zero(given)
        allowed = together(device_ids("position_ids", positions, self.config.context, device, -1))
        allowed = allowed if attention_mask is None else allowed & attention_mask
        return encoder(self.embeddings(input_ids, token_type_ids, positions), allowed)


def _cross_entropy(name: str, logits: Tensor, labels: Any) -> Tensor:
    labels = device_ids(name, labels, logits.shape[-1], logits.device, also=IGNORED)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"BERT: {name} is {labels!r}, but the logits are {logits!r}")
    return widened(logits).sparse_categorical_crossentropy(labels, ignore_index=IGNORED)


def _at_positions(hidden: Tensor, positions: Any) -> Tensor:
    if positions is None:
        return hidden
    batch, length, size = hidden.shape
    places = device_ids("masked_lm_positions", positions, length, hidden.device)
    if places.ndim != 2 or places.shape[0] != batch:
        raise ValueError(f"BERT: masked_lm_positions must be [{batch}, n], got {places!r}")
    return hidden.gather(1, places.unsqueeze(-1).expand(*places.shape, size))


def _sequences(hidden: Tensor, starts: Any) -> Tensor:
    """With a row for each sequence, which begins with its first token."""
    if starts is None:
        return hidden
    places = device_ids("starts", starts, hidden.shape[0] * hidden.shape[1], hidden.device)
    if places.ndim != 1:
        raise ValueError(f"BERT: starts must have one axis, got {places!r}")
    return hidden.flatten(0, 1)[places].unsqueeze(1)


class BertForMaskedLM(PretrainedBert):
    """Scores the words that could stand at each position."""

    architecture = "BertForMaskedLM"

    def _build(self, config: BertConfig) -> None:
        super()._build(config)
        config.add_word_head(self, self.base_model.embeddings.word_embeddings.weight)

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        masked_lm_positions: Any = None,
        *,
        position_ids: Any = None,
    ) -> Tensor:
        """Logits [batch, positions, vocabulary], at `masked_lm_positions` or else everywhere."""
        hidden = self.base_model(
            input_ids, attention_mask, token_type_ids, position_ids=position_ids
        )
        return self.config.score_words(self, _at_positions(hidden, masked_lm_positions))

    def loss(self, logits: Tensor, labels: Any) -> Tensor:
        """Mean cross-entropy of the words whose label is not -100."""
        return _cross_entropy("labels", logits, labels)


class BertForPretraining(PretrainedBert):
    """BERT with its masked-word and next-sentence heads."""

    architecture = "BertForPreTraining"

    def _build(self, config: BertConfig) -> None:
        if config.prefix != "bert":
            raise ValueError(f"{config.model_type} has no next-sentence head: use BertForMaskedLM")
        self.bert = Bert(config)
        self.cls = BertHeads(config, self.bert.embeddings.word_embeddings.weight)
        self.cls.seq_relationship = linear(config, config.hidden_size, 2)

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        masked_lm_positions: Any = None,
        *,
        position_ids: Any = None,
        starts: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Word logits [batch, positions, vocabulary] and next-sentence logits [batch, 2].

        Words are scored at `masked_lm_positions` [batch, positions], or else everywhere. With
        `starts`, from `first_tokens`, each packed sequence has next-sentence logits.
        """
        hidden = self.bert(input_ids, attention_mask, token_type_ids, position_ids=position_ids)
        chosen = _at_positions(hidden, masked_lm_positions)
        follows = apply_there(
            self.cls.seq_relationship, self.bert.pooler(_sequences(hidden, starts))
        )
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
        super()._build(config)
        self.qa_outputs = linear(config, config.hidden_size, 2)
        self.dropout = config.head_dropout("answers")

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        *,
        position_ids: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Logits of the answer's start and of its end, each [batch, length]."""
        hidden = self.base_model(
            input_ids, attention_mask, token_type_ids, position_ids=position_ids
        )
        logits = apply_there(self.qa_outputs, hidden.dropout(self.dropout))
        return logits[..., 0], logits[..., 1]


class BertForSequenceClassification(PretrainedBert):
    """Gives each sequence `num_labels` scores."""

    architecture = "BertForSequenceClassification"

    def _build(self, config: BertConfig) -> None:
        super()._build(config)
        config.add_sequence_head(self)
        self.dropout = config.head_dropout("sequences")

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        *,
        position_ids: Any = None,
        starts: Any = None,
    ) -> Tensor:
        """Logits [batch, num_labels], or with `starts` a row for each packed sequence."""
        hidden = self.base_model(
            input_ids, attention_mask, token_type_ids, position_ids=position_ids
        )
        return self.config.score_sequences(self, _sequences(hidden, starts))


class BertForTokenClassification(PretrainedBert):
    """Gives each token `num_labels` scores."""

    architecture = "BertForTokenClassification"

    def _build(self, config: BertConfig) -> None:
        super()._build(config)
        self.classifier = linear(config, config.hidden_size, config.num_labels)
        self.dropout = config.head_dropout("tokens")

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        *,
        position_ids: Any = None,
    ) -> Tensor:
        """Logits [batch, length, num_labels]."""
        hidden = self.base_model(
            input_ids, attention_mask, token_type_ids, position_ids=position_ids
        )
        return apply_there(self.classifier, hidden.dropout(self.dropout))

    def loss(self, logits: Tensor, labels: Any) -> Tensor:
        """Mean cross-entropy of the tokens whose label is not -100."""
        return _cross_entropy("labels", logits, labels)
