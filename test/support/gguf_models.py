"""Writes transformers' decoders as llama.cpp's converter does, under the gguf package's names."""

import re

import gguf
import numpy as np
import torch
from support.quant import gguf_blocks, write_gguf

NAMES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def _tensors(model, architecture, block):
    config = model.config
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for seed, (name, weight) in enumerate(model.named_parameters()):
        data, quantized = weight.numpy(), block if "proj" in name and weight.ndim > 1 else None
        if quantized:
            data, values = gguf_blocks(block, *weight.flatten(0, -2).shape, seed)
            weight.copy_(torch.tensor(values).reshape(weight.shape))
            data = data.reshape(*weight.shape[:-1], -1)
        if "gemma" in architecture and "norm" in name:
            data = data + 1
        if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
            pairs = data.reshape(
                -1, 2, config.hidden_size // config.num_attention_heads // 2, *data.shape[1:]
            )
            data = pairs.swapaxes(1, 2).reshape(data.shape)
        if match := re.fullmatch(r"model.layers.(\d+).mlp.experts.(\w+)_proj", name):
            words = match[2].split("_")
            parts = zip(words, np.split(data, len(words), 1), strict=True)
            tensors |= {
                f"blk.{match[1]}.ffn_{word}_exps.weight": (quantized, part) for word, part in parts
            }
        else:
            tensors[names.get_name(name, (".weight", ".bias"))] = quantized, data
    return tensors


def save_as_gguf(model, path, block=None, parts=1):
    """With a `block` type, the model's projections become random blocks of it."""
    config = model.config
    architecture = NAMES.get(config.model_type, config.model_type)
    tensors, rope = _tensors(model, architecture, block), config.rope_parameters
    writer = gguf.GGUFWriter(
        path, architecture, split_max_tensors=-(-len(tensors) // parts) * (parts > 1)
    )
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_vocab_size(config.vocab_size)
    if "full_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "longrope":
        for word in ("short", "long"):
            tensors[f"rope_factors_{word}.weight"] = None, np.float32(rope[f"{word}_factor"])
    optional = {
        "original_max_position_embeddings": writer.add_rope_scaling_orig_ctx_len,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for name, add in optional.items():
        if value := rope.get(name) or getattr(config, name, None):
            add(value)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(
            name, np.ascontiguousarray(data), raw_dtype=kind and gguf.GGMLQuantizationType[kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_as_gguf(path, model, block=None, extra=(), metadata=()):
    config, tensors, kind = model.config, dict(extra), model.config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for seed, (name, weight) in enumerate(model.state_dict().items()):
        data = weight.numpy()
        if block and weight.ndim == 2:
            data, expected = gguf_blocks("Q6_K" if "embed" in name else block, *weight.shape, seed)
            weight.copy_(torch.tensor(expected))
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            data = (
                data.reshape(-1, 2, config.head_dim // 2, data.shape[1])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        stored = ("Q6_K" if "embed" in name else block, data) if data.dtype == np.uint8 else data
        tensors[names.get_name(name, (".weight", ".bias"))] = stored
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    keys = {f"{kind}.{key}": value for key, value in keys.items()} | dict(metadata)
    return write_gguf(path, tensors, keys, kind)
