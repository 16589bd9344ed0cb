"""Dropout's masks: the same in both passes, and as good as independent."""

import numpy as np
import pytest

from minigrad import Context, Tensor, TinyJit


@pytest.fixture(autouse=True)
def training():
    Tensor.manual_seed(1)
    with Tensor.train():
        yield


@pytest.mark.parametrize("realize_first", [False, True])
def test_backward_uses_the_forward_mask(realize_first):
    @TinyJit
    def step(x):
        output = x.dropout(0.3)
        output = output.realize() if realize_first else output
        return output, *output.sum().gradient(x)

    steps = [step(Tensor(np.ones((9, 37), np.float32), requires_grad=True)) for _ in range(4)]
    for output, gradient in steps:
        np.testing.assert_array_equal(output.numpy(), gradient.numpy())
        assert set(np.unique(output.numpy())) == {0, np.float32(1 / 0.7)}
    assert len({output.numpy().tobytes() for output, _ in steps}) == 4


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_attention_uses_one_mask_in_both_passes(request, on_gpu, written_out):
    import torch

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, *shape), np.float32) for shape in ((70, 16), (40, 16))]
    arrays.append(np.tile(np.eye(40, dtype=np.float32), (2, 1, 1)))  # so the output shows the mask
    upstream = rng.standard_normal((2, 70, 40), np.float32)
    with Context(**({"DEV": request.getfixturevalue("gpu")} if on_gpu else {})):
        query, key, value = inputs = [Tensor(each, requires_grad=True) for each in arrays]
        if written_out:
            output = (query @ key.transpose(1, 2) / 4).softmax().dropout(0.25) @ value
        else:
            output = query.scaled_dot_product_attention(key, value, dropout_p=0.25)
        results = [output, *output.gradient(*inputs, gradient=Tensor(upstream))]
        Tensor.realize(*results)
    kept = torch.tensor(output.numpy() != 0)
    query, key, value = inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    wanted = ((query @ key.mT / 4).softmax(-1) * kept / 0.75) @ value
    assert abs(kept.float().mean() - 0.75) < 0.03
    gradients = torch.autograd.grad(wanted, inputs, torch.tensor(upstream))
    for result, expected in zip(results, [wanted, *gradients], strict=True):
        np.testing.assert_allclose(result.numpy(), expected.detach(), atol=2e-5, rtol=1e-4)


def standardized_masks(shape, p, count):
    """Masks of successive replays, as variables of mean 0 and variance 1."""
    draw = TinyJit(lambda: Tensor.ones(shape).dropout(p) == 0)
    masks = np.stack([draw().numpy() for _ in range(count)]).astype(np.float32)
    return (masks - p) / np.float32(np.sqrt(p * (1 - p)))


def assert_independent(products):
    """Overall, and in the spread of each row's total."""
    assert abs(products.mean(dtype=np.float64)) * np.sqrt(products.size) < 5
    totals = products.reshape(-1, products.shape[-1]).sum(-1) / np.sqrt(products.shape[-1])
    assert abs(np.mean(totals**2) - 1) < 6 * np.sqrt(2.2 / totals.size)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_are_unbiased_and_uncorrelated(p):
    masks = standardized_masks((1024, 512), p, 4)
    assert_independent(masks)
    assert_independent(masks.swapaxes(1, 2))
    assert_independent(masks[1:] * masks[:-1])
    for lag in (1, 2, 3, 4, 8, 16, 64, 256):
        along, down = masks[..., lag:] * masks[..., :-lag], masks[:, lag:] * masks[:, :-lag]
        assert_independent(along)
        assert_independent(down)
        # Rectangles, and four places in a row, expose a hash that is only pairwise independent.
        for four in (along[:, 1:] * along[:, :-1], along[..., 5:] * along[..., :-5]):
            assert abs(four.mean(dtype=np.float64)) * np.sqrt(four.size) < 6
    rows = masks.reshape(-1, 512)
    for pairs in (rows.T @ rows / np.sqrt(len(rows)), rows[:512] @ rows[:512].T / np.sqrt(512)):
        correlations = pairs[np.triu_indices(512, 1)]
        assert abs(correlations.var() - 1) < 0.05 and np.abs(correlations).max() < 7


@pytest.mark.parametrize("shape", [(1 << 19,), (1 << 19, 1), (1 << 17, 4)])
def test_masks_of_one_long_row_or_many_short_ones(shape):
    masks = standardized_masks(shape, 0.5, 3).reshape(3, -1, 512)
    assert_independent(masks)
    for lag in (1, 2, 3):
        assert_independent(masks[..., lag:] * masks[..., :-lag])
        assert_independent(masks[:, lag:] * masks[:, :-lag])


def test_one_key_gives_the_scores_no_gradient_at_all(gpu):
    query, key, value = (Tensor.randn(2, 2, 1, 64, dtype="float16", device=gpu) for _ in range(3))
    mixed = query.scaled_dot_product_attention(key, value, dropout_p=0.1)
    *unused, slope = (each.numpy() for each in mixed.sum().gradient(query, key, value))
    assert not np.any(unused)
    np.testing.assert_allclose(slope, (mixed.numpy() != 0) / 0.9, rtol=1e-3)
