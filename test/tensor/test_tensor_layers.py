"""Products, convolution, pooling, attention and losses, against PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.against_torch import check

from minigrad import GlobalCounters, Tensor
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op


def ops(tensor):
    return {node.op for node in toposort([tensor.node])}


@pytest.mark.parametrize(
    "shapes", [[(3,), (3,)], [(3,), (2, 3, 4)], [(2, 4, 3), (3,)], [(2, 1, 4, 3), (5, 3, 2)]]
)
def test_matmul(shapes):
    check(shapes, lambda x, y: x @ y)


def test_a_strided_transposed_convolution_multiplies_no_inserted_zeros():
    x, weight = Tensor.randn(1, 32, 8, 8).realize(), Tensor.randn(32, 4, 16, 16).realize()
    before = GlobalCounters.global_ops
    x.conv_transpose2d(weight, stride=8).realize()
    assert 0 < GlobalCounters.global_ops - before < 2 * (2 * 8 * 8 * weight.numel())


def test_a_kernel_whose_small_array_gcc_12_misaligns():
    shapes = (2, 16, 6, 6), (16, 16, 2, 3), (16,)
    x, *parameters = (Tensor(np.ones(shape, np.uint8)) for shape in shapes)
    options = dict(stride=(2, 1), dilation=(2, 1), padding=(3, 2))
    expected = F.conv_transpose2d(*map(torch.ones, shapes), **options)
    assert x.conv_transpose2d(*parameters, **options).tolist() == expected.tolist()


def test_matmul_accumulates_in_the_dtype_asked_for():
    x, half = Tensor([100, 100], dtype="int8"), Tensor([300, 300], dtype="half")
    assert (x.dot(x, "int32").item(), half.dot(half, "float32").item()) == (20000, 180000)


@pytest.mark.parametrize(
    "formula, shapes",
    [
        ("bqhd,bkhd->bhqk", [(2, 3, 2, 4), (2, 5, 2, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ia,ab,bj,c->ji", [(2, 3), (3, 4), (4, 2), (3,)]),
        ("iij,j->i", [(3, 3, 2), (1,)]),
    ],
)
def test_einsum(formula, shapes):
    check(shapes, lambda *x: Tensor.einsum(formula, *x), lambda *x: torch.einsum(formula, *x))


@pytest.mark.parametrize(
    "name, reference, shapes, options",
    [
        ("conv2d", F.conv1d, [(2, 3, 7), (4, 3, 3), (4,)], dict(padding=2, dilation=2)),
        (
            "conv2d",
            F.conv2d,
            [(2, 4, 6, 5), (6, 2, 3, 2)],
            dict(groups=2, stride=(2, 1), padding=(1, 0)),
        ),
        (
            "conv_transpose2d",
            F.conv_transpose2d,
            [(1, 4, 3, 3), (4, 3, 3, 2), (6,)],
            dict(groups=2, stride=2, padding=(1, 2), output_padding=1),
        ),
        ("conv_transpose2d", F.conv_transpose1d, [(2, 3, 4), (3, 2, 3)], dict(dilation=2)),
        ("conv_transpose2d", F.conv_transpose1d, [(2, 3, 4), (3, 2, 2)], dict(stride=3)),
        ("conv_transpose2d", F.conv_transpose1d, [(2, 3, 4), (3, 2, 17)], dict(stride=2)),
        (
            "conv_transpose2d",
            F.conv_transpose2d,
            [(2, 3, 3, 4), (3, 2, 5, 3)],
            dict(stride=(3, 2), dilation=(1, 2), padding=(2, 0), output_padding=(2, 1)),
        ),
        (
            "avg_pool2d",
            F.avg_pool2d,
            [(2, 6, 7)],
            dict(kernel_size=3, stride=2, padding=1, ceil_mode=True),
        ),
        (
            "avg_pool2d",
            F.avg_pool2d,
            [(2, 5, 5)],
            dict(kernel_size=3, padding=1, count_include_pad=False),
        ),
    ],
)
def test_windows(name, reference, shapes, options):
    check(
        shapes, lambda *x: getattr(Tensor, name)(*x, **options), lambda *x: reference(*x, **options)
    )


def test_max_pool_sends_the_gradient_to_the_first_maximum():
    x = np.random.default_rng(0).integers(-3, 0, (1, 2, 6, 7)).astype("f")
    options = dict(kernel_size=3, stride=2, padding=1, ceil_mode=True, return_indices=True)
    check([x], lambda x: x.max_pool2d(**options), lambda x: F.max_pool2d(x, **options))
    check(
        [(1, 2, 4, 4)],
        lambda x: Tensor.max_unpool2d(*x.max_pool2d(return_indices=True)),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    )


def test_interpolate():
    size = (7, 3)
    check(
        [(1, 2, 4, 5)],
        lambda x: [
            *(x.interpolate(size, align_corners=corners) for corners in (False, True)),
            x.interpolate(size, "nearest-exact"),
        ],
        lambda x: [
            *(F.interpolate(x, size, mode="bilinear", align_corners=c) for c in (False, True)),
            F.interpolate(x, size, mode="nearest-exact"),
        ],
    )


def test_norms():
    check([(2, 3, 4)], lambda x: x.layernorm((1, 2)), lambda x: F.layer_norm(x, (3, 4)))
    check(
        [(2, 3, 4), *[(3,)] * 4],
        lambda x, *terms: x.batchnorm(*terms),
        lambda x, w, b, mean, scale: (x - mean[:, None]) * (scale * w)[:, None] + b[:, None],
    )


@pytest.mark.parametrize(
    "heads, mask, options",
    [
        (2, None, dict(is_causal=True, enable_gqa=True, scale=0.3)),
        (4, (2, 1, 1, 5), {}),
        (4, [[True, False, True, True, False]] * 2 + [[False] * 5], {}),
    ],
)
def test_attention(heads, mask, options):
    inputs = [(2, 4, 3, 8), (2, heads, 5, 8), (2, heads, 5, 6), *([mask] if mask else [])]
    check(
        inputs,
        lambda *x: Tensor.scaled_dot_product_attention(*x, **options),
        lambda *x: F.scaled_dot_product_attention(*x, **options),
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_written_out_is_recognised(dtype):
    x, mask = Tensor.ones(2, 4, 3, dtype=dtype), Tensor.ones(4, 4, dtype="bool").triu(1)
    with Tensor.train():
        scores = (x @ x.transpose(1, 2) / math.sqrt(3)).masked_fill(mask, -math.inf)
        assert Op.ATTENTION in ops(scores.softmax().dropout(0.1) @ x)


@pytest.mark.parametrize("written_out", [False, True])
def test_attention_with_a_soft_cap(written_out):
    def spelled(query, key, value, bias):
        return ((query @ key.transpose(1, 2) * 0.7 / 1.5).tanh() * 1.5 + bias).softmax(-1) @ value

    def fused(*inputs):
        return Tensor.scaled_dot_product_attention(*inputs, scale=0.7, softcap=1.5)

    shapes, ours = [(2, 3, 8), (2, 5, 8), (2, 5, 6), (3, 5)], spelled if written_out else fused
    check(shapes, ours, spelled)
    inputs = [Tensor.ones(shape) for shape in shapes]
    assert Op.ATTENTION in ops(ours(*inputs))
    with pytest.raises(ValueError, match="softcap must be positive and finite, not 0"):
        Tensor.scaled_dot_product_attention(*inputs, softcap=0)


def test_class_losses():
    check(
        [(2, 3, 5), [[1, 4, 2], [-100, 0, 2]]],
        lambda x, y: (
            x.sparse_categorical_crossentropy(y, -100, label_smoothing=0.2),
            x.transpose(1, 2).cross_entropy(y, "none"),
        ),
        lambda x, y: (
            F.cross_entropy(x.transpose(1, 2), y, label_smoothing=0.2),
            F.cross_entropy(x.transpose(1, 2), y, reduction="none"),
        ),
    )
    check(
        [(4, 3), [0, 2, 1, 2]],
        lambda x, y: (
            x.nll_loss(y, Tensor([1.0, 2, 3]), 1),
            x.cross_entropy(x.sigmoid(), "sum", 0.1),
        ),
        lambda x, y: (
            F.nll_loss(x, y, torch.tensor([1.0, 2, 3]), ignore_index=1),
            F.cross_entropy(x, x.sigmoid(), reduction="sum", label_smoothing=0.1),
        ),
    )
    check([[[0.0, -math.inf, 1]], [2]], Tensor.cross_entropy, F.cross_entropy)
    check([[2, 0]], Tensor.one_hot, F.one_hot)


def test_the_gradient_of_cross_entropy_is_not_a_scatter():
    logits = Tensor.ones(4, 9, dtype="half", requires_grad=True)
    logits.sparse_categorical_crossentropy(Tensor([1, 2, 3, 4])).backward()
    assert Op.SCATTER not in ops(logits.grad)


def test_binary_losses():
    targets = Tensor([0.0, 1, 0.3, 1]), torch.tensor([0.0, 1, 0.3, 1])
    check(
        [[0.0, 1, 0.6, 0.01]],
        lambda x: x.binary_crossentropy(targets[0]),
        lambda x: F.binary_cross_entropy(x, targets[1]),
    )
    check(
        [[0.0, 200, -3, -200], [0.0, 1, 0.3, 1]],
        lambda x, y: x.binary_crossentropy_logits(y, "none"),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    )
