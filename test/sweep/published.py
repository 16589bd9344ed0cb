"""The sizes of published models."""

from typing import NamedTuple


class Sizes(NamedTuple):
    model_type: str | None  # transformers' name, where whole models are tried
    width: int
    inner: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    settings: tuple = ()  # others of transformers', as pairs


_WINDOW = (("sliding_window", 512), ("layer_types", ["sliding_attention", "full_attention"]))
# Few experts, for memory's sake, and every token takes them all: where rounding decides between
# two experts, no tolerance would hold. Both ways of multiplying still run.
_QWEN_EXPERTS = (("num_experts", 8), ("num_experts_per_tok", 8), ("norm_topk_prob", True))
_MIXTRAL_EXPERTS = (("num_local_experts", 2), ("num_experts_per_tok", 2))
DECODERS = {
    "SmolLM2-135M": Sizes("llama", 576, 1536, 9, 3, 64, 49152),
    "SmolLM2-360M": Sizes("llama", 960, 2560, 15, 5, 64, 49152),
    "TinyLlama-1.1B": Sizes("llama", 2048, 5632, 32, 4, 64, 32000),
    "OpenLLaMA-3B": Sizes("llama", 3200, 8640, 32, 32, 100, 32000),
    "Llama-3.2-1B": Sizes("llama", 2048, 8192, 32, 8, 64, 128256),
    "Llama-3.2-3B": Sizes("llama", 3072, 8192, 24, 8, 128, 128256),
    "Llama-2-7B": Sizes("llama", 4096, 11008, 32, 32, 128, 32000),
    "Llama-2-13B": Sizes(None, 5120, 13824, 40, 40, 128, 32000),
    "Mistral-7B": Sizes("mistral", 4096, 14336, 32, 8, 128, 32768),
    "Qwen2-0.5B": Sizes("qwen2", 896, 4864, 14, 2, 64, 151936),
    "Qwen2-1.5B": Sizes("qwen2", 1536, 8960, 12, 2, 128, 151936),
    "Qwen2-7B": Sizes(None, 3584, 18944, 28, 4, 128, 152064),
    "Qwen3-0.6B": Sizes("qwen3", 1024, 3072, 16, 8, 128, 151936),
    "Qwen3-30B-A3B": Sizes("qwen3_moe", 2048, 768, 32, 4, 128, 151936, _QWEN_EXPERTS),
    "Mixtral-8x7B, half as wide inside": Sizes(
        "mixtral", 4096, 7168, 32, 8, 128, 32000, _MIXTRAL_EXPERTS
    ),
    "SmolLM3-3B": Sizes("smollm3", 2048, 11008, 16, 4, 128, 128256, (("no_rope_layers", [1, 0]),)),
    "Gemma-2-2B": Sizes("gemma2", 2304, 9216, 8, 4, 256, 256000, _WINDOW),
    "Gemma-3-1B": Sizes("gemma3_text", 1152, 6912, 4, 1, 256, 262144, _WINDOW),
    "Phi-2": Sizes(None, 2560, 10240, 32, 32, 80, 51200),
    "Phi-3-mini": Sizes("phi3", 3072, 8192, 32, 32, 96, 32064),
    "Falcon-7B": Sizes(None, 4544, 18176, 71, 1, 64, 65024),
    "GPT-2": Sizes(None, 768, 3072, 12, 12, 64, 50257),
    "GPT-2-XL": Sizes(None, 1600, 6400, 25, 25, 64, 50257),
}
ENCODERS = {
    "MiniLM": Sizes("bert", 384, 1536, 12, 12, 32, 30522),
    "TinyBERT": Sizes("bert", 312, 1200, 12, 12, 26, 30522),
    "BERT-base": Sizes("bert", 768, 3072, 12, 12, 64, 30522),
    "BERT-base-cased": Sizes("bert", 768, 3072, 12, 12, 64, 28996),
    "BERT-large": Sizes("bert", 1024, 4096, 16, 16, 64, 30522),
    "RoBERTa": Sizes("roberta", 768, 3072, 12, 12, 64, 50265),
    "XLM-R": Sizes("xlm-roberta", 768, 3072, 12, 12, 64, 250002),
    "DistilBERT": Sizes("distilbert", 768, 3072, 12, 12, 64, 30522),
    "Whisper-large": Sizes(None, 1280, 5120, 20, 20, 64, 51866),
    "SigLIP-400M": Sizes(None, 1152, 4304, 16, 16, 72, 32000),
}
MODELS = DECODERS | ENCODERS

# Channels in and out, image side, filter side, stride, groups: ResNet, VGG, MobileNet, ViT, U-Net.
CONVOLUTIONS = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (256, 64, 56, 1, 1, 1),
    (64, 256, 56, 1, 1, 1),
    (128, 128, 56, 3, 2, 1),
    (256, 512, 56, 1, 2, 1),
    (256, 256, 14, 3, 1, 1),
    (2048, 512, 7, 1, 1, 1),
    (512, 512, 7, 3, 1, 1),
    (128, 128, 28, 3, 1, 32),
    (144, 144, 56, 3, 1, 144),
    (96, 576, 14, 1, 1, 1),
    (3, 768, 224, 16, 16, 1),
    (320, 320, 32, 3, 1, 1),
    (1, 32, 28, 5, 1, 1),
]
