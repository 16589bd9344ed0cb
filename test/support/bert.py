"""Real models and text for BERT's tests, and the scripts that they exercise."""

import sys
from pathlib import Path

import numpy as np
from support.data import shared_file

from extra.text_files import read_text

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples")]

MINILM, BASE = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
TINY = dict(
    hidden_size=24,
    intermediate_size=40,
    num_attention_heads=3,
    num_hidden_layers=2,
    vocab_size=53,
    max_position_embeddings=16,
    initializer_range=0.3,
)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def masked_batches(folder, count, size, length):
    """(ids, mask, positions, words) from WikiText, with the last row of each batch padded."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = read_text(shared_file("data/wikitext2-valid.txt"))[: count * size * length * 8]
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    random, rows, batches = np.random.default_rng(0), np.arange(size)[:, None], []
    for ids in tokens[: count * size * length].reshape(count, size, length):
        mask = np.ones_like(ids)
        ids[:, 0], ids[-1, -5:], mask[-1, -5:] = tokenizer.token_to_id("[CLS]"), 0, 0
        chosen = [1 + random.choice(length - 6, length // 6, replace=False) for _ in range(size)]
        places = np.array(chosen, np.int32)
        words = ids[rows, places]
        ids[rows, places] = tokenizer.token_to_id("[MASK]")
        batches.append((ids, mask, places, words))
    return batches


def as_array(value):
    if hasattr(value, "is_cuda"):
        value = value.detach().cpu().double()
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, np.float64)


def relative_error(ours, theirs):
    ours, theirs = as_array(ours), as_array(theirs)
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-300)


def torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


class TorchLamb:
    """LAMB as You et al. (2020) define it, in PyTorch."""

    def __init__(self, params, lr, weight_decay=0.0):
        self.params, self.lr, self.decay, self.count = list(params), lr, weight_decay, 0
        self.moments = [[param.detach() * 0, param.detach() * 0] for param in self.params]

    def zero_grad(self):
        for param in self.params:
            param.grad = None

    def step(self):
        self.count += 1
        for param, (mean, square) in zip(self.params, self.moments, strict=True):
            if param.grad is not None:
                mean.lerp_(param.grad, 0.1)
                square.lerp_(param.grad**2, 0.001)
                spread = (square / (1 - 0.999**self.count)).sqrt_().add_(1e-6)
                update = (mean / (1 - 0.9**self.count)).div_(spread)
                update.add_(param.data, alpha=self.decay)
                size, length = (x.square().sum().sqrt().item() for x in (param.data, update))
                param.data.sub_(update, alpha=self.lr * (size / length if size and length else 1))
