"""Times a training step of ResNet-50, written as a user would, on images of [batch, 3, side, side].

    PEER=torch python benchmarks/resnet_train.py

Settings: BS (64), SIDE (224), CNT (timed calls, 10), DEFAULT_FLOAT (BFLOAT16; one type or several),
ALLOW_TF32, PEER, PROFILE. The peer has its channels last.
"""

from __future__ import annotations

from collections.abc import Callable

import whole_step
import workloads

from minigrad import Tensor, nn


class Normed:
    """A convolution and its batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Bottleneck:
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.narrow, self.mix = Normed(inputs, width, 1), Normed(width, width, 3, stride)
        self.widen = Normed(width, 4 * width, 1)
        self.shortcut = Normed(inputs, 4 * width, 1, stride) if inputs != 4 * width else None

    def __call__(self, x: Tensor) -> Tensor:
        branch = self.widen(self.mix(self.narrow(x).relu()).relu())
        return (branch + (self.shortcut(x) if self.shortcut else x)).relu()


class ResNet:
    def __init__(self, blocks: list[tuple[int, int, int]]) -> None:
        self.stem, self.blocks = Normed(3, blocks[0][0], 7, 2), [Bottleneck(*b) for b in blocks]
        self.head = nn.Linear(4 * blocks[-1][1], workloads.CLASSES)

    def __call__(self, images: Tensor) -> Tensor:
        x = self.stem(images).relu().max_pool2d(3, 2, padding=1)
        return self.head(x.sequential(self.blocks).mean((2, 3)))


def build(dtype: str) -> Callable[..., Tensor]:
    model = ResNet(workloads.resnet_blocks())
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), lr=0.01, momentum=0.9)
    trainer = nn.training.Trainer(optimizer, dtype=dtype)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        scores = model(images.cast(dtype)).float()
        return trainer.step(scores.sparse_categorical_crossentropy(labels))

    return step


if __name__ == "__main__":
    workloads.run_main(lambda: whole_step.report("resnet_train", build, workloads.resnet_batch))
