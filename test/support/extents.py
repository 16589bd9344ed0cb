"""Functions of a run-time length, and their comparison with the plain function in NumPy."""

import numpy as np

from minigrad import Tensor, TinyJit, Variable, nn

WIDTH = 8


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def like(x, *shape, seed=1):
    return Tensor(normal(*shape, seed=seed) / shape[0] ** 0.5, x.device).cast(x.dtype)


def heads(x):
    batch, length, width = x.shape
    return x.reshape(batch, length, 2, width // 2).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], 2 * x.shape[3])


def attend(x, *args, **options):
    query, key, value = (heads(x @ like(x, *x.shape[2:] * 2, seed=seed)) for seed in range(3))
    return joined(query.scaled_dot_product_attention(key, value, *args, **options))


def by_hand(x):
    scores = heads(x) @ heads(x * 2).transpose(-1, -2) / 2
    hidden = Tensor.ones(scores.shape[-2:], device=x.device).triu(1) == 1
    return joined(scores.masked_fill(hidden, -np.inf).softmax() @ heads(x))


def labels(x):
    return (x[..., 0] > 0).int() + (x[..., 1] > 0).int()


def written(x, n):
    cache = Tensor.zeros(x.shape[0], 600, x.shape[2], dtype=x.dtype, device=x.device)
    cache[:, 3 : 3 + n] = x
    return cache * 2


def normed(x, layer):
    for tensor in nn.state.get_parameters(layer):
        tensor.to_(x.device)
    return layer(x)


# Each takes [batch, length, width] and the length. One capture serves every length from 0.
FROM_ZERO = {
    "elementwise": lambda x, n: (1 - x.half().cast(x.dtype)) * x + like(x, x.shape[2]),
    "the length as a number": lambda x, n: x * n + x.shape[1] // 2 - n % 3 + x.numel(),
    "sums": lambda x, n: x.sum(1) + x.sum((0, 1)) + x.sum(),
    "over other axes": lambda x, n: x.sum(0) + x.max(2).sum(0).unsqueeze(1),
    "products": lambda x, n: (x.tanh() / 8 + 1).prod(1),
    "linear": lambda x, n: (x @ like(x, x.shape[2], 24) + like(x, 24)).gelu(),
    "contracted": lambda x, n: x.transpose(1, 2) @ x.tanh(),
    "contracted with the batch": lambda x, n: Tensor.einsum("bli,blj->ij", x, x.sin()),
    "outer": lambda x, n: x @ x.transpose(1, 2),
    "merged": lambda x, n: (x.flatten(0, 1) @ like(x, x.shape[2], 4)).reshape(x.shape[0], n, 4),
    "regrouped": lambda x, n: x.reshape(n, x.shape[0], x.shape[2])[:, 0] * x[1],
    "flat": lambda x, n: x.flatten() * Tensor.arange(x.numel(), device=x.device).cos(),
    "layer norm": lambda x, n: x.layernorm() * like(x, x.shape[2]),
    "softmax along it": lambda x, n: x.softmax(1) + x.log_softmax(1),
    "running sums": lambda x, n: x.cumsum(1) + x.cummax(1),
    "reversed": lambda x, n: x.flip(1) * x,
    "padded": lambda x, n: x.pad((0, 0, 2, 3), value=1).sin(),
    "padded to a constant": lambda x, n: x.pad((0, 0, 0, 600 - n)).cos(),
    "joined": lambda x, n: x.cat(like(x, x.shape[0], 2, x.shape[2]), x * 2, dim=1).sin(),
    "stacked": lambda x, n: Tensor.stack(x, x.sin(), dim=1),
    "repeated": lambda x, n: x.repeat(1, 2, 1) * x.repeat_interleave(2, 1),
    "made": lambda x, n: x + Tensor.arange(n, device=x.device)[:, None] / 64 * x.ones_like(),
    "of a table": lambda x, n: x * like(x, 600, x.shape[2])[:n],
    "looked up": lambda x, n: x[:, (Tensor.arange(5, device=x.device) * 3 - 2)],
    "embedded": lambda x, n: like(x, 3, x.shape[2])[labels(x)] * x,
    "scattered": lambda x, n: x.scatter_reduce(1, labels(x)[..., None], x.sin(), "sum"),
    "written": written,
    "dropout": lambda x, n: x.dropout(0.3) + x.transpose(1, 2).dropout(0.5).transpose(1, 2),
    "random": lambda x, n: x * x.rand_like() + x.randn_like(),
    "loss": lambda x, n: x.sparse_categorical_crossentropy(labels(x), reduction="sum"),
    "attention": lambda x, n: attend(x),
    "causal attention with dropout": lambda x, n: attend(x, None, 0.25, is_causal=True),
    "masked attention": lambda x, n: attend(x, (x[..., 0] > -1)[:, None, None]),
    "padded queries": lambda x, n: Tensor.scaled_dot_product_attention(
        x.pad((0, 0, 0, 12 - n)), *[x.sum(1, keepdim=True) + like(x, 3, x.shape[2])] * 2
    ),
    "attention to others": lambda x, n: like(x, 3, x.shape[2]).scaled_dot_product_attention(x, x),
}
# These need an element or a few, and one capture serves every length from 2.
FROM_TWO = {
    "means": lambda x, n: x.mean(1) + x.var(1) + x.mean(),
    "extremes": lambda x, n: x.max(1) + x.min(1) + x.argmax(1) + x.logsumexp(1),
    "ends": lambda x, n: x[:, -1] * x[:, 0] + x[:, -2:].sum(1),
    "shifted": lambda x, n: x[:, 1:] * x[:, :-1],
    "reflected": lambda x, n: x.pad((0, 0, 1, 1), "reflect") * x.pad((0, 0, 2, 0), "circular"),
    "replicated": lambda x, n: x.pad((0, 0, 1, 3), "replicate").sin(),
    "strided": lambda x, n: x[:, ::2].sin(),
    "second half": lambda x, n: x[:, n // 2 :].sin(),
    "inferred": lambda x, n: x.reshape(-1, x.shape[2]).T.reshape(2, -1, n).sin(),
    "next token": lambda x, n: (
        x[:, :-1].reshape(-1, x.shape[2]).cross_entropy(labels(x)[:, 1:].flatten())
    ),
    "attention by hand": lambda x, n: by_hand(x),
    "convolution": lambda x, n: x.transpose(1, 2).conv2d(like(x, 4, x.shape[2], 3), padding=1),
    "pooling": lambda x, n: x.transpose(1, 2).max_pool2d((2,)),
    "batch norm": lambda x, n: normed(x.transpose(1, 2), nn.BatchNorm(x.shape[2])),
}
# These need the number, so each length gets a capture.
NUMBERED = {
    "counted": lambda x, n: x.sum() * len(x[0]),
    "a root": lambda x, n: x / (n + 1) ** 0.5,
    "a loop": lambda x, n: sum((x[:, at] * at for at in range(n)), x.sum()),
    "sorted": lambda x, n: x.sort(1)[0],
    "rolled": lambda x, n: x.roll(1, 1),
    "in NumPy": lambda x, n: x * Tensor(np.sqrt(np.arange(n) + n, dtype="f"), x.device)[:, None],
    "squeezed": lambda x, n: x.squeeze().sum(1) * int(n),
}


def with_gradient(function, x, n):
    result = function(x, n)
    return result, (result.float() * result.float().tanh().detach()).sum().gradient(x)[0]


def compare(function, lengths, batch=2, width=WIDTH, device=None, dtype="float32", tolerance=2e-5):
    """Checks values and gradients at each length. Returns how many calls ran the Python."""
    calls, capacity = [], max(lengths)

    @TinyJit
    def jitted(whole, n):
        calls.append(None)
        return with_gradient(function, whole[:, :n], n)

    for length in lengths:
        data = normal(batch, capacity, width, seed=length)
        data[:, length:] = np.nan
        with Tensor.train():
            Tensor.manual_seed(length)
            wanted = with_gradient(function, Tensor(data[:, :length], "NUMPY", dtype), length)
            Tensor.manual_seed(length)
            found = jitted(Tensor(data, device, dtype), Variable("n", 0, capacity).bind(length))
        for one, other in zip(found, wanted, strict=True):
            assert one.shape == other.shape and {*map(type, one.shape)} <= {int}
            expected = other.numpy()
            limit = tolerance * max(np.abs(expected).max(initial=0), 1)
            np.testing.assert_allclose(one.numpy(), expected, rtol=0, atol=limit, equal_nan=False)
    return len(calls)
