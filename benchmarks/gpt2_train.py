"""Times a training step of GPT-2-small, written as a user would, with attention spelled out.

    PEER=torch python benchmarks/gpt2_train.py

Settings: BS (8), SEQ_LEN (1024), LAYERS (12), CNT (timed calls, 10), DISABLE_DROPOUT,
DEFAULT_FLOAT (BFLOAT16; one type or several), ALLOW_TF32, PEER.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import whole_step
import workloads

from minigrad import Tensor, nn


class Block:
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(size), nn.LayerNorm(size)
        self.qkv, self.project = nn.Linear(size, 3 * size), nn.Linear(size, size)
        self.up, self.down = nn.Linear(size, 4 * size), nn.Linear(4 * size, size)

    def attend(self, x: Tensor) -> Tensor:
        batch, length, size = x.shape
        query, key, value = (
            part.reshape(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(x).chunk(3, dim=-1)
        )
        scores = query @ key.transpose(-2, -1) / math.sqrt(size // self.heads)
        future = Tensor.ones(length, length).tril() == 0
        weights = scores.masked_fill(future, -math.inf).softmax(-1).dropout(self.dropout)
        return self.project((weights @ value).transpose(1, 2).reshape(batch, length, size))

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.norm1(x)).dropout(self.dropout)
        return x + self.down(self.up(self.norm2(x)).gelu()).dropout(self.dropout)


class GPT2:
    def __init__(
        self, layers: int, dropout: float, size: int, heads: int, vocabulary: int, positions: int
    ) -> None:
        self.words, self.places = nn.Embedding(vocabulary, size), nn.Embedding(positions, size)
        self.blocks = [Block(size, heads, dropout) for _ in range(layers)]
        self.norm, self.dropout = nn.LayerNorm(size), dropout

    def __call__(self, ids: Tensor) -> Tensor:
        x = (self.words(ids) + self.places(Tensor.arange(ids.shape[1]))).dropout(self.dropout)
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ self.words.weight.T


def build(dtype: str) -> Callable[..., Tensor]:
    model = GPT2(workloads.count("LAYERS", 12), workloads.dropout(), **workloads.GPT2)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=1e-4)
    trainer = nn.training.Trainer(optimizer, dtype=dtype)

    def step(ids: Tensor, following: Tensor) -> Tensor:
        return trainer.step(model(ids).float().sparse_categorical_crossentropy(following))

    return step


if __name__ == "__main__":
    workloads.run_main(lambda: whole_step.report("gpt2_train", build, workloads.gpt2_batch))
