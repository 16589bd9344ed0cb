"""The user's API, one topic a file. Each topic's class extends the one before it."""

from minigrad.tensor.autograd import Autograd


class Tensor(Autograd):
    """A lazy array. Operations build a graph, which runs when a value is needed."""
