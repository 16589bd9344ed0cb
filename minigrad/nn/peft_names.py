"""What peft's files call the tensors of a model with adapters."""

from __future__ import annotations

PEFT_PREFIX = "base_model.model."
_LINEAR = {
    "lora_a": "lora_A.weight",
    "lora_b": "lora_B.weight",
    "lora_bias": "lora_B.bias",
    "lora_magnitude": "lora_magnitude_vector",
}
_EMBEDDING = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}


def peft_name(name: str, embedding: bool) -> str:
    """That of one of an adapter's own tensors."""
    path, dot, part = name.rpartition(".")
    return PEFT_PREFIX + path + dot + (_EMBEDDING if embedding else _LINEAR)[part]


def own_name(name: str) -> str:
    """The path in our model. A name that is not peft's stays as it is."""
    if not str(name).startswith(PEFT_PREFIX):
        return name
    name = name.removeprefix(PEFT_PREFIX).replace("_orig_mod.", "").replace(".base_layer.", ".")
    for ours, theirs in (*_LINEAR.items(), *_EMBEDDING.items()):
        if name.endswith(theirs):
            return name.removesuffix(theirs) + ours
    return name
