"""Trains a small convolutional network to tell noisy discs, rings, squares and crosses apart."""

from __future__ import annotations

import argparse

import numpy as np

from minigrad import Tensor, TinyJit, nn

SIZE, CLASSES = 16, 4


def pictures(random: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
    """Images [count, 1, SIZE, SIZE] of one shape each, of any place and size, and labels."""
    labels = random.integers(CLASSES, size=count)
    row, column = random.uniform(6, SIZE - 7, (2, count, 1, 1))
    radius = random.uniform(3.5, 6, (count, 1, 1))
    down, across = abs(np.arange(SIZE)[:, None] - row), abs(np.arange(SIZE) - column)
    distance, box = np.hypot(down, across), np.maximum(down, across)
    shapes = [
        distance < radius,
        (distance < radius) & (distance > radius - 1.5),
        (box < radius) & (box > radius - 1.5),
        (box < radius) & (np.minimum(down, across) < 1),
    ]
    images = np.choose(labels[:, None, None], shapes) + random.normal(0, 0.3, (count, SIZE, SIZE))
    return Tensor(images[:, None], dtype="float32"), Tensor(labels, dtype="int32")


class Classifier:
    def __init__(self) -> None:
        self.conv1, self.norm1 = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm(8)
        self.conv2, self.norm2 = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm(16)
        self.head = nn.Linear(16 * (SIZE // 4) ** 2, CLASSES)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.norm1(self.conv1(x)).relu().max_pool2d()
        x = self.norm2(self.conv2(x)).relu().max_pool2d()
        return self.head(x.flatten(1).dropout(0.1))


def train(steps: int) -> float:
    """Returns the accuracy on pictures that the model has not seen."""
    Tensor.manual_seed(0)
    random, model = np.random.default_rng(0), Classifier()
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=3e-3)

    @TinyJit
    @Tensor.train()
    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(images).sparse_categorical_crossentropy(labels).backward()
        return loss.realize(*optimizer.schedule_step())

    for number in range(1, steps + 1):
        loss = step(*pictures(random, 64))
        if number % 25 == 0:
            print(f"step {number}: loss {loss.item():.4f}")
    images, labels = pictures(random, 512)
    return (model(images).argmax(-1) == labels).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    print(f"accuracy: {train(parser.parse_args().steps):.1%}")
