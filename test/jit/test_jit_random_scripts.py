"""Random training scripts change arguments, settings and state between calls. Jitted, each gives
what it gives plainly, or warns that it has stopped checking something."""

import argparse
import random
import warnings

import numpy as np
import pytest

from minigrad import Context, Tensor, TinyJit, nn
from minigrad.helpers import getenv


class Model:
    gain = None

    def __init__(self):
        self.layers, self.norm = [nn.Linear(3, 3), nn.Linear(3, 3, bias=False)], nn.LayerNorm(3)
        self.dropout, self.activation, self.steps = 0.0, Tensor.tanh, 0
        self.average = Tensor.zeros(3).contiguous().requires_grad_(False)

    def __call__(self, x):
        for layer in self.layers:
            x = self.activation(layer(x)).dropout(self.dropout)
        self.average.assign(self.average * 0.5 + x.detach().mean(0))
        self.last = x.detach() * 1
        return self.norm(x) * self.gain + x


def script(seed, jit):
    """Everything that the script observed, and how often the loss's Python ran."""
    dice, seen, kept = random.Random(seed), [], []
    Tensor.manual_seed(seed)
    Model.gain, model = Tensor([1.0]), Model()
    kind = dice.choice([nn.optim.SGD, nn.optim.Adam, nn.optim.LAMB])
    optimizer = kind(nn.state.get_parameters(model), 0.05)
    trainer = nn.training.Trainer(optimizer, max_grad_norm=1.0) if dice.random() < 0.4 else None
    options, scale, rows, calls = argparse.Namespace(shift=0.0, powers=[2]), 1.0, 2, 0

    def loss_of(x, options):
        nonlocal calls
        calls += 1
        return ((model(x) - options.shift) ** options.powers[0]).mean() * scale

    def train(batch, options):
        if trainer:
            return trainer.step(loss_of(batch["x"], options))
        loss = loss_of(batch["x"], options).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    state = [model, optimizer, trainer] if dice.random() < 0.3 else None
    train = jit(train, state=state)
    accumulate = jit(lambda batch, options: loss_of(batch["x"], options).backward())
    evaluate = jit(Tensor.test()(lambda batch, options: model(batch["x"]) * scale))

    def change():
        nonlocal scale, rows
        number, layer = dice.choice([0.1, 0.2, 0.5]), dice.choice(model.layers)
        match dice.randrange(17):
            case 0:
                scale = number
            case 1:
                rows = dice.choice([2, 3])
            case 2:
                options.shift = number
            case 3:
                options.powers[0] = dice.choice([2, 4])
            case 4:
                optimizer.lr = number / 10
            case 5:
                setattr(optimizer, "momentum" if kind is nn.optim.SGD else "b1", number)
            case 6:
                setattr(*((trainer, "max_grad_norm") if trainer else (optimizer, "wd")), number)
            case 7:
                model.norm.eps, model.dropout = number, number / 2
            case 8:
                model.activation = dice.choice([Tensor.tanh, Tensor.sigmoid, lambda x: x * number])
            case 9:
                kept.append(Model.gain)
                Model.gain = Tensor([number])
            case 10:
                layer.weight.assign(layer.weight.detach() * number)
            case 11:
                layer.weight.replace(Tensor.randn(3, 3))
            case 12:
                layer.weight.requires_grad = not layer.weight.requires_grad
            case 13:
                model.layers.reverse()
            case 14:
                model.layers.append(nn.Linear(3, 3))
            case 15:
                kept.extend([layer.weight.detach() * 1, model.average + 1])
            case 16:
                Tensor.manual_seed(dice.randrange(2))

    with Tensor.train():
        for _ in range(14):
            function = dice.choice([train, train, train, accumulate, evaluate])
            for _ in range(dice.choice([1, 3, 4])):
                x = Tensor.randn(rows + 1, 3)[1:] if dice.random() < 0.1 else Tensor.randn(rows, 3)
                seen += [function({"x": x}, options).numpy(), model.last.numpy()]
                model.steps += 1
                if dice.random() < 0.3:
                    change()
            if (gradient := model.norm.weight.grad) is not None:
                seen.append(gradient.numpy())
    seen += [each.numpy() for each in (*kept, *nn.state.get_parameters([model, optimizer]))]
    return seen, calls


@pytest.mark.parametrize("seed", range(getenv("SCRIPTS", 6)))
def test_jitted_as_plain(seed):
    with Context(DEV="NUMPY"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain, calls = script(seed, lambda function, state=None: function)
        jitted, fewer_calls = script(seed, TinyJit)
    assert fewer_calls < calls
    if not any("stops checking" in str(each.message) for each in caught):
        for found, expected in zip(jitted, plain, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
