"""Compares a program with and without TinyJit."""

import numpy as np

from minigrad import Tensor, TinyJit


def counted(function):
    """The jitted function, and a list that grows each time its Python runs."""
    runs = []
    return TinyJit(lambda *args, **kwargs: (runs.append(0), function(*args, **kwargs))[1]), runs


def same_jitted(program):
    """Runs `program(jit)` with and without TinyJit, and returns what both gave."""
    results = []
    for jit in (lambda function: function, TinyJit):
        Tensor.manual_seed(0)
        with Tensor.train():
            results.append([each.numpy() for each in program(jit)])
    for plain, jitted in zip(*results, strict=True):
        np.testing.assert_allclose(jitted, plain, rtol=1e-5, atol=1e-6)
    return results[0]
