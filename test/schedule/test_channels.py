"""Convolutions with their channels last, as a GPU has them, and the work that follows them."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.against_torch import check

from minigrad import Context, Tensor, TinyJit, Variable, nn
from minigrad.ir.ops import Op
from minigrad.tensor import convolution, spatial


@pytest.fixture
def interpreted(monkeypatch):
    """A GPU's forms in NumPy, which has no kernels to compile."""
    for module in (convolution, spatial):
        monkeypatch.setattr(module, "on_gpu", lambda x: True)
    with Context(DEV="NUMPY"):
        yield


def drawn(seed):
    pick = random.Random(seed).choice
    rank = pick([1, 2, 2, 2, 3])
    groups, inputs, outputs = pick(
        [(1, 3, 5), (1, 4, 8), (1, 1, 2), (2, 3, 2), (8, 1, 1), (3, 1, 2)]
    )
    kernel, stride, dilation, padding = (
        [pick(options) for _ in range(rank)]
        for options in ([1, 2, 3, 4, 5], [1, 1, 2, 3, 4], [1, 1, 1, 2], [0, 0, 1, 2, 3])
    )
    lengths = [(k - 1) * d + pick([1, 2, 4, 7]) for k, d in zip(kernel, dilation, strict=True)]
    options = dict(groups=groups, stride=stride, dilation=dilation, padding=padding)
    return rank, (2, groups * inputs, *lengths), (groups * outputs, inputs, *kernel), options


@pytest.mark.parametrize("seed", range(60))
def test_a_convolution_and_its_gradients(interpreted, seed):
    rank, image, weight, options = drawn(seed)
    theirs = getattr(F, f"conv{rank}d")
    check(
        [image, weight, weight[:1]],
        lambda *x: Tensor.conv2d(*x, **options),
        lambda *x: theirs(*x, **options),
        tolerance=3e-4,
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_transposed_convolution_and_its_gradients(interpreted, seed):
    rank, image, weight, options = drawn(seed)
    options["output_padding"] = [seed % stride for stride in options["stride"]]
    options["padding"] = [
        min(p, (k - 1) // 2) for p, k in zip(options["padding"], weight[2:], strict=True)
    ]
    theirs = getattr(F, f"conv_transpose{rank}d")
    check(
        [(2, weight[0], *image[2:]), weight],
        lambda *x: Tensor.conv_transpose2d(*x, **options),
        lambda *x: theirs(*x, **options),
        tolerance=3e-4,
    )


def test_a_weights_gradient_over_many_pixels_of_an_odd_count(interpreted):
    functions = (lambda x, weight, f=f: f(x, weight) / 64 for f in (Tensor.conv2d, F.conv2d))
    check([(3, 2, 23, 25), (4, 2, 3, 3)], *functions, tolerance=3e-4)


def test_a_second_derivative(interpreted):
    def theirs(x, weight):
        total = F.conv2d(x, weight, stride=2, padding=1).sin().sum()
        return torch.autograd.grad(total, [x, weight], create_graph=True)

    check(
        [(2, 3, 5, 6), (4, 3, 3, 3)],
        lambda x, weight: x.conv2d(weight, stride=2, padding=1).sin().sum().gradient(x, weight),
        theirs,
        tolerance=3e-4,
    )


def _batch_norm(x):
    with Tensor.train():
        return nn.BatchNorm(x.shape[1])(x)


FOLLOWING = {
    "batch_norm": (_batch_norm, lambda x: F.batch_norm(x, None, None, training=True)),
    "group_norm": (lambda x: nn.GroupNorm(2, 8)(x), lambda x: F.group_norm(x, 2)),
    "instance_norm": (lambda x: x.layernorm((2, 3)), F.instance_norm),
    "max_pool": (lambda x: x.max_pool2d(3, 2, 1, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg_pool": (lambda x: x.avg_pool2d(4, 3), lambda x: F.avg_pool2d(x, 4, 3)),
    "upsample": (
        lambda x: x.interpolate((38, 34), "nearest"),
        lambda x: F.interpolate(x, (38, 34)),
    ),
    "cat": (
        lambda x: x[:, 5:].cat(x[:, :5] * 2, dim=1),
        lambda x: torch.cat([x[:, 5:], x[:, :5] * 2], 1),
    ),
    "shuffle": (lambda x: x.reshape(2, 2, 4, 19, 17).transpose(1, 2).reshape(x.shape).sin(),) * 2,
    "mixed": (lambda x: x.reshape(2, 4, -1).softmax(2).reshape(x.shape) * 99 + x,) * 2,
    "linear": (
        lambda x: x.interpolate((25, 11)),
        lambda x: F.interpolate(x, (25, 11), mode="bilinear"),
    ),
    "softmax": (lambda x: x.softmax(1),) * 2,
    "excite": (lambda x: x * (x * x).mean((2, 3), keepdim=True).sigmoid(),) * 2,
    "transposed": (lambda x: x.transpose(2, 3).flip(2)[:, :, ::2].contiguous(),) * 2,
    "tokens": (lambda x: x.flatten(2).transpose(1, 2).tanh().transpose(1, 2).reshape(x.shape),) * 2,
}


@pytest.mark.parametrize("name", FOLLOWING)
def test_between_two_convolutions(interpreted, name):
    def spelled(convolve, between):
        return lambda x, first, second: convolve(between(convolve(x, first) / 4), second) / 4

    functions = map(spelled, (Tensor.conv2d, F.conv2d), FOLLOWING[name])
    check([(2, 3, 20, 18), (8, 3, 2, 2), (4, 8, 1, 2)], *functions, tolerance=1e-3)


def test_a_variance_far_from_zero_keeps_its_digits(interpreted):
    x = np.random.default_rng(0).normal(3000, 0.1, (4, 8, 10, 10)).astype(np.float32)
    same = Tensor(x).conv2d(Tensor.eye(8).reshape(8, 8, 1, 1))
    np.testing.assert_allclose(
        same.var((0, 2, 3)).numpy(), x.astype("d").var((0, 2, 3), ddof=1), 1e-5
    )


@pytest.mark.parametrize("axis", [0, 2, 3])
def test_a_size_that_is_known_at_run_time(interpreted, axis):
    x, weight = Tensor.randn(12, 3, 12, 12).realize(), Tensor.randn(8, 3, 3, 3).realize()

    def slopes(x, size):
        x = x[(slice(None),) * axis + (slice(size),)]
        y = x.conv2d(weight, stride=2, padding=1).layernorm((0, 2, 3)).max_pool2d(2, 1)
        return [each.realize() for each in (y, *y.square().sum().gradient(x, weight))]

    jitted = TinyJit(slopes)
    for size in (8, 9, 12, 7):
        found = jitted(x, Variable("size", 4, 12).bind(size))
        for each, wanted in zip(found, slopes(x, size), strict=True):
            np.testing.assert_allclose(each.numpy(), wanted.numpy(), 1e-3, 1e-3)


def _block(x, first, second, convolve, norm, pool):
    x = pool(norm(convolve(x, first, padding=1)).relu())
    return norm(convolve(x, second, stride=2, padding=1)).mean((0, 2))


def _ours(*x):
    return _block(*x, Tensor.conv2d, _batch_norm, FOLLOWING["max_pool"][0])


def test_on_a_gpu(gpu):
    with Context(DEV=gpu):
        check(
            [(2, 3, 13, 12), (8, 3, 3, 3), (8, 8, 3, 3)],
            _ours,
            lambda *x: _block(*x, F.conv2d, FOLLOWING["batch_norm"][1], FOLLOWING["max_pool"][1]),
            tolerance=1e-3,
        )


def test_depthwise_sums_and_pooling_of_a_users_images_on_a_gpu(gpu):
    def spelled(convolve, pool):
        return lambda x, weight: convolve(pool(x, 3, 2, padding=1), weight, stride=2, groups=8)

    with Context(DEV=gpu):
        ours, theirs = spelled(Tensor.conv2d, Tensor.max_pool2d), spelled(F.conv2d, F.max_pool2d)
        check([(3, 8, 43, 45), (8, 1, 3, 3)], ours, theirs, tolerance=3e-4)


def test_images_are_loaded_in_packs_and_a_norm_reads_them_once(gpu):
    with Context(DEV=gpu):
        shapes = (8, 16, 32, 32), (32, 16, 3, 3), (64, 32, 3, 3)
        inputs = [Tensor(np.ones(shape, np.float16)).realize() for shape in shapes]
        result = _ours(*inputs)
        steps = result.schedule(*result.square().sum().gradient(*inputs[1:]))
    kernels = [(step.kernels[0], step.program.source) for step in steps]
    image, scalar_loads = 8 * 32 * 32 * 32, 0
    for kernel, source in kernels:
        for place, node in enumerate(kernel.inputs):
            scalar_loads += node.size >= image // 4 and f" in{place}[" in source
    assert scalar_loads == 1  # where the user's image is copied
    sums = [kernel for kernel, _ in kernels if kernel.size == image and kernel.stages_of(Op.CHUNK)]
    assert [len(kernel.stages_of(Op.CHUNK)) for kernel in sums] == [2, 2]  # forward and backward
