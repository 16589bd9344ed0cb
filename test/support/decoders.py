"""A small model of each decoder architecture, with settings that few real ones have."""

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
WINDOW = {"sliding_window": 5, "use_sliding_window": True}
GEMMA = {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 9, "pad_token_id": 3}
ARCHITECTURES = {
    "qwen3": {"head_dim": 16, "attention_bias": True, "max_window_layers": 1, **WINDOW}
    | {"rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 8, **WINDOW},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64, "sliding_window": 7},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0, **GEMMA},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], **GEMMA}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
    | {"tie_word_embeddings": False, "hidden_activation": "gelu"},
    "phi3": {"num_attention_heads": 4, "sliding_window": 9, "pad_token_id": 3}
    | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12},
    "smollm3": {"no_rope_layer_interval": 2, "mlp_bias": True, "pad_token_id": None, **WINDOW},
}


def small_model(kind, **changes):
    import copy

    from support.llama import reference_model

    return reference_model(kind, **copy.deepcopy(ARCHITECTURES.get(kind, {}) | changes))
