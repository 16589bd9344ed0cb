"""Small Llama-like models from transformers, and the files that they can be saved as."""

import json

import numpy as np
import sentencepiece
import torch
import transformers

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
META_NAMES = {
    "model.embed_tokens": ("tok_embeddings", 1),
    "model.norm": ("norm", None),
    "lm_head": ("output", 0),
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
    "post_attention_layernorm": ("ffn_norm", None),
    "input_layernorm": ("attention_norm", None),
}


def reference_model(kind="llama", seed=0, **settings):
    """Every weight, norms and biases included, is random and large enough to matter."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **settings})
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # in some releases the default leaves the cap out
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=1 if "embed" in name else 1.5 / weight.shape[-1] ** 0.5)
    return model


def random_ids(*shape, seed=0, vocab_size=SMALL["vocab_size"]):
    return np.random.default_rng(seed).integers(0, vocab_size, shape)


def reference_logits(model, ids):
    return model(torch.as_tensor(ids).long()).logits.float().numpy()


def reference_greedy(model, prompt, count):
    ids = torch.as_tensor(prompt).long().reshape(1, -1)
    mask = torch.ones_like(ids)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return output[0].tolist()


def assert_close(actual, expected, relative=1e-4):
    """Within `relative` of the largest expected value."""
    actual = actual.numpy() if hasattr(actual, "numpy") else actual
    np.testing.assert_allclose(actual, expected, rtol=0, atol=relative * np.abs(expected).max())


def edit_json(path, **changes):
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**settings, **changes}))


def meta_name(name):
    """Meta's name for one of transformers' weights, and the axis along which it is sharded."""
    module = next(each for each in META_NAMES if name.endswith(f"{each}.weight"))
    return name.replace(module, META_NAMES[module][0]).removeprefix("model."), META_NAMES[module][1]


def save_as_meta(model, folder, shards=1, embedding_axis=1, **params):
    config, files = model.config, [{} for _ in range(shards)]
    size = config.head_dim
    for name, weight in model.state_dict().items():
        name, axis = meta_name(name)
        if name.endswith(("wq.weight", "wk.weight")):
            rows = torch.arange(len(weight))  # Meta's row 2i + r is row i + r * size / 2
            weight = weight[rows // size * size + rows % size // 2 + rows % 2 * (size // 2)]
        axis = embedding_axis if name.startswith("tok_") else axis
        parts = [weight] * shards if axis is None else weight.chunk(shards, axis)
        for file, part in zip(files, parts, strict=True):
            file[name] = part.clone()
    folder.mkdir(exist_ok=True)
    for number, file in enumerate(files):
        torch.save({**file, "rope.freqs": torch.ones(2)}, folder / f"consolidated.{number:02}.pth")
    described = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "multiple_of": 32,
        "vocab_size": -1,
    }
    edit_json(folder / "params.json", **{**described, **params})
    return folder


def train_sentencepiece(folder, vocab_size=300, **options):
    """Writes a tokenizer.model with Llama's settings: byte fallback, and spaces left alone."""
    lines = ["the quick brown fox jumps over the lazy dog", "then the other dog saw the fox"] * 20
    with open(folder / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    return folder
