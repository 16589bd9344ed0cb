"""A small model for the profiler's tests, written as a user would write it."""

import numpy as np

from minigrad import Tensor, TinyJit, nn


class Block:
    def __init__(self):
        self.inner, self.output = nn.Linear(32, 64), nn.Linear(64, 32)

    def __call__(self, x):
        return x + self.output(self.inner(x).relu())


class Encoder:
    def __init__(self):
        self.layer = [Block(), Block()]

    def __call__(self, x):
        return x.sequential(self.layer)


class Model:
    def __init__(self):
        self.encoder = Encoder()

    def __call__(self, x):
        return self.encoder(x)


def batch(seed):
    return Tensor(np.random.default_rng(seed).normal(size=(16, 32)).astype(np.float32))


def trainer():
    Tensor.manual_seed(0)
    model = Model()
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), lr=0.01)
    Tensor.realize(*optimizer.params)

    @TinyJit
    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        loss = model(x).dropout(0.1).square().mean().backward()
        return loss.realize(*optimizer.schedule_step())

    return step


def layers_of(section):
    return {row["name"]: row for row in section["layers"]}
