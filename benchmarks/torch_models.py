"""The benchmarks' models and LAMB in PyTorch. Parameters have the same paths as minigrad's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import HEADS, HIDDEN, INTERMEDIATE, POSITIONS, VOCABULARY


def _norm() -> nn.LayerNorm:
    return nn.LayerNorm(HIDDEN, eps=1e-12)


class Embeddings(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, HIDDEN)
        self.position_embeddings = nn.Embedding(POSITIONS, HIDDEN)
        self.token_type_embeddings = nn.Embedding(2, HIDDEN)
        self.LayerNorm, self.dropout = _norm(), dropout
        for table in (self.word_embeddings, self.position_embeddings, self.token_type_embeddings):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        places = self.position_embeddings.weight[: ids.shape[1]]
        summed = self.word_embeddings(ids) + self.token_type_embeddings(segments) + places
        return F.dropout(self.LayerNorm(summed), self.dropout)


class SelfAttention(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(HIDDEN, HIDDEN) for _ in range(3))
        self.dropout = dropout

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        heads = [
            project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask, dropout_p=self.dropout)
        return mixed.transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs: int, dropout: float) -> None:
        super().__init__()
        self.dense, self.LayerNorm, self.dropout = nn.Linear(inputs, HIDDEN), _norm(), dropout

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(F.dropout(self.dense(x), self.dropout) + residual)


class Intermediate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense = nn.Linear(HIDDEN, INTERMEDIATE)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.dense(x))


def build_layer(name: str, dropout: float) -> nn.Module:
    return {
        "embedding": lambda: Embeddings(dropout),
        "attention_self": lambda: SelfAttention(dropout),
        "attention_output": lambda: Output(HIDDEN, dropout),
        "intermediate": Intermediate,
        "output": lambda: Output(INTERMEDIATE, dropout),
    }[name]()


class BertBlock(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attend, self.attended = SelfAttention(dropout), Output(HIDDEN, dropout)
        self.intermediate, self.output = Intermediate(), Output(INTERMEDIATE, dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.attended(self.attend(x, mask), x)
        return self.output(self.intermediate(x), x)


class BertLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.transform, self.norm = nn.Linear(HIDDEN, HIDDEN), _norm()
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))
        self.pooler, self.follows = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, 2)

    def forward(
        self, x: Tensor, table: Tensor, places: Tensor, words: Tensor, follows: Tensor
    ) -> Tensor:
        chosen = x.gather(1, places[..., None].expand(-1, -1, HIDDEN))
        logits = F.linear(self.norm(F.gelu(self.transform(chosen))), table, self.bias)
        pairs = F.cross_entropy(self.follows(self.pooler(x[:, 0]).tanh()), follows)
        return F.cross_entropy(logits.flatten(0, 1), words.flatten()) + pairs


class Bert(nn.Module):
    def __init__(self, layers: int, dropout: float) -> None:
        super().__init__()
        blocks = (BertBlock(dropout) for _ in range(layers))
        self.parts = nn.ModuleList([Embeddings(dropout), *blocks, BertLoss()])

    def forward(self, ids: Tensor, mask: Tensor, segments: Tensor, *labels: Tensor) -> Tensor:
        embeddings, *blocks, loss = self.parts
        x = embeddings(ids, segments)
        # Made additive once, in the type that attention runs in, rather than in every block.
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        bias = torch.where(mask[:, None, None] == 0, -math.inf, 0.0).to(dtype)
        for block in blocks:
            x = block(x, bias)
        return loss(x, embeddings.word_embeddings.weight, *labels)


class GPT2Embeddings(nn.Module):
    def __init__(self, size: int, vocabulary: int, positions: int, dropout: float) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, size), nn.Embedding(positions, size)
        self.dropout = dropout
        for table in (self.words, self.places):
            nn.init.xavier_uniform_(table.weight)

    def forward(self, ids: Tensor) -> Tensor:
        places = self.places(torch.arange(ids.shape[1], device=ids.device))
        return F.dropout(self.words(ids) + places, self.dropout)


class GPT2Block(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        super().__init__()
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
        future = torch.ones(length, length, device=x.device).tril() == 0
        weights = F.dropout(scores.masked_fill(future, -math.inf).softmax(-1), self.dropout)
        return self.project((weights @ value).transpose(1, 2).reshape(batch, length, size))

    def forward(self, x: Tensor) -> Tensor:
        x = x + F.dropout(self.attend(self.norm1(x)), self.dropout)
        widened = F.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + F.dropout(self.down(widened), self.dropout)


class GPT2Loss(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, table: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(self.norm(x), table).flatten(0, 1), following.flatten())


class GPT2(nn.Module):
    def __init__(
        self, layers: int, dropout: float, size: int, heads: int, vocabulary: int, positions: int
    ) -> None:
        super().__init__()
        embeddings = GPT2Embeddings(size, vocabulary, positions, dropout)
        blocks = (GPT2Block(size, heads, dropout) for _ in range(layers))
        self.parts = nn.ModuleList([embeddings, *blocks, GPT2Loss(size)])

    def forward(self, ids: Tensor, following: Tensor) -> Tensor:
        embeddings, *blocks, loss = self.parts
        x = embeddings(ids)
        for block in blocks:
            x = block(x)
        return loss(x, embeddings.words.weight, following)


def _lamb(
    entries: list[tuple[Tensor, Tensor, Tensor, Tensor]], step: Tensor, lr: Tensor, decay: float
) -> None:
    first, second = 1 / (1 - 0.9**step), 1 / (1 - 0.999**step)
    for param, grad, mean, square in entries:
        weight, grad = param.float(), grad.float()
        mean.mul_(0.9).add_(grad, alpha=0.1)
        square.mul_(0.999).add_(grad * grad, alpha=0.001)
        update = mean * first / ((square * second).sqrt() + 1e-6)
        if decay:
            update = update + decay * weight
        size, length = weight.norm(), update.norm()
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
        param.copy_(weight - lr * trust * update)


class Normed(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.mix = Normed(inputs, width, 1), Normed(width, width, 3, stride)
        self.widen = Normed(width, 4 * width, 1)
        self.shortcut = Normed(inputs, 4 * width, 1, stride) if inputs != 4 * width else None

    def forward(self, x: Tensor) -> Tensor:
        branch = self.widen(self.mix(self.narrow(x).relu()).relu())
        return (branch + (self.shortcut(x) if self.shortcut else x)).relu()


class ResNet(nn.Module):
    def __init__(self, blocks: Sequence[tuple[int, int, int]], classes: int) -> None:
        super().__init__()
        self.stem = Normed(3, blocks[0][0], 7, 2)
        self.blocks = nn.Sequential(*(Bottleneck(*block) for block in blocks))
        self.head = nn.Linear(4 * blocks[-1][1], classes)

    @property
    def parts(self) -> list[nn.Module]:
        return [self]

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(images).relu(), 3, 2, padding=1)
        return F.cross_entropy(self.head(self.blocks(x).mean((2, 3))).float(), labels)


class Lamb:
    """LAMB with float32 state. Each group is one call, so equal groups share compiled code."""

    def __init__(
        self, groups: Sequence[Sequence[Tensor]], lr: float, decay: float, compiled: bool
    ) -> None:
        self.groups, self.decay = groups, decay
        self.update = torch.compile(_lamb, dynamic=False) if compiled else _lamb
        device = groups[0][0].device
        self.count, self.lr = torch.zeros((), device=device), torch.tensor(lr, device=device)
        self.state = {
            param: [torch.zeros_like(param, dtype=torch.float32) for _ in range(2)]
            for group in groups
            for param in group
        }

    @torch.no_grad()
    def step(self) -> None:
        self.count += 1
        for group in self.groups:
            entries = [(p.detach(), p.grad, *self.state[p]) for p in group if p.grad is not None]
            self.update(entries, self.count, self.lr, self.decay)
