"""Diagonals and factorizations, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from support.against_torch import check

from minigrad import Context, Tensor, TinyJit
from minigrad.tensor import OperandError

random = np.random.default_rng(0)
AWKWARD = {
    "batched": random.standard_normal((2, 3, 7, 4)),
    "wide": random.standard_normal((3, 8)),
    "one column": random.standard_normal((5, 1)),
    "rank two": random.standard_normal((9, 2)) @ random.standard_normal((2, 6)),
    "zeros": np.zeros((3, 3)),
    "equal values": np.eye(5)[::-1],
    "huge": random.standard_normal((4, 4)) * 1e30,
    "tiny": random.standard_normal((4, 4)) * 1e-30,
    "graded": 1 / (np.arange(12) + np.arange(12)[:, None] + 1),
    "empty": np.zeros((0, 3)),
}


@pytest.fixture
def interpreted():
    with Context(DEV="NUMPY"):
        yield


def check_factors(x, dtype, tolerance):
    def close(found, wanted, size=1.0):
        np.testing.assert_allclose(found, np.broadcast_to(wanted, found.shape), 0, tolerance * size)

    size, count, (rows, columns) = abs(x).max(initial=0), min(x.shape[-2:]), x.shape[-2:]
    q, r = (each.numpy().astype("d") for each in Tensor(x, dtype=dtype).qr())
    close(q @ r, x, size), close(q.mT @ q, np.eye(rows))
    assert not np.tril(r, -1).any()
    u, s, vt = (each.numpy().astype("d") for each in Tensor(x, dtype=dtype).svd())
    close(u.mT @ u, np.eye(rows)), close(vt @ vt.mT, np.eye(columns))
    close(s, np.linalg.svd(x, compute_uv=False), size * count)
    close(u[..., :count] * s[..., None, :] @ vt[..., :count, :], x, size)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_matrices(interpreted, name):
    check_factors(AWKWARD[name], "float32", 3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-13)])
def test_a_larger_matrix_with_compiled_kernels(dtype, tolerance):
    check_factors(random.standard_normal((70, 45)), dtype, tolerance)


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 4), (3, 3)])
def test_gradients_of_what_signs_do_not_change(interpreted, shape):
    def singular(svd):
        return lambda x: (lambda u, s, vt: (u * u, s, vt * vt))(*svd(x, full_matrices=False))

    def triangular(qr):
        count = min(shape[-2:])
        return lambda x: (lambda q, r: (q[..., :count] ** 2, r[..., :count, :] ** 2))(*qr(x))

    x = random.standard_normal(shape)
    check([x], singular(Tensor.svd), singular(torch.linalg.svd), tolerance=1e-9)
    check([x], triangular(Tensor.qr), triangular(torch.linalg.qr), tolerance=1e-9)


def test_the_second_derivative_of_singular_values(interpreted):
    def ours(x):
        return x.svd()[1].sum().gradient(x)[0]

    def theirs(x):
        return torch.autograd.grad(torch.linalg.svdvals(x).sum(), x, create_graph=True)[0]

    check([random.standard_normal((4, 3))], ours, theirs, tolerance=1e-9)


def test_a_replay_converges_on_other_values(interpreted):
    values = TinyJit(lambda x: x.svd()[1])
    for x in (np.eye(4), np.eye(4), np.eye(4), random.standard_normal((4, 4))):
        np.testing.assert_allclose(values(Tensor(x)).numpy(), np.linalg.svd(x)[1], 1e-12)
    assert values.captures


def test_diagonals():
    check([(4,)], lambda x: x.diag())
    check([(3, 2, 5)], lambda x: [x.diagonal(k, 2, 0) for k in (-6, -3, 0, 1, 3)])
    x = Tensor.zeros(2, 3)
    x.diagonal(1).assign(Tensor([1.0, 2.0]))
    assert x.tolist() == [[0, 1, 0], [0, 0, 2]]


@pytest.mark.parametrize("shape", [(2, 3, 6), (6, 3)])
def test_newton_schulz_is_a_polynomial_of_the_singular_values(interpreted, shape):
    u, s, vt = np.linalg.svd(x := random.standard_normal(shape), full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True)
    for _ in range(3):
        s = 2 * s - 1.5 * s**3 + 0.5 * s**5
    found = Tensor(x).newton_schulz(3, (2, -1.5, 0.5), eps=0).numpy()
    np.testing.assert_allclose(found, u * s[..., None, :] @ vt, 0, 1e-12)


def test_wrong_ranks_are_named():
    for name in ("qr", "svd", "diagonal"):
        with pytest.raises(OperandError, match=f"{name}: .* two axes"):
            getattr(Tensor.ones(3), name)()
    with pytest.raises(OperandError, match="not a vector"):
        Tensor.ones(3, 3).diag()
