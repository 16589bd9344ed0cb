"""Each layer's output and gradients against PyTorch's."""

import math

import numpy as np
import pytest
import torch
from support.bert import relative_error

from minigrad import GlobalCounters, Tensor, dtypes, nn

T = torch.nn
RANDOM = np.random.default_rng(0)


def paired(ours, theirs):
    """Gives both layers the same random parameters."""
    for param in theirs.parameters():
        param.data = torch.randn_like(param)
    weights = {name: Tensor(value.numpy()) for name, value in theirs.state_dict().items()}
    nn.state.load_state_dict(ours, weights, verbose=False)
    return ours, theirs


def check(ours, theirs, shape, call=lambda layer, x: layer(x)):
    values = RANDOM.normal(1, 2, shape).astype(np.float32)
    x, torch_x = Tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)
    state = nn.state.get_state_dict(ours)
    pairs = [(state[name].requires_grad_(), param) for name, param in theirs.named_parameters()]
    output, expected = call(ours, x), call(theirs, torch_x)
    upstream = torch.randn_like(expected)
    wanted, torch_wanted = zip((x, torch_x), *pairs, strict=True)
    grads = output.gradient(*wanted, gradient=Tensor(upstream.numpy()))
    output.realize(*grads)
    expected_grads = torch.autograd.grad(expected, torch_wanted, upstream)
    for got, right in zip([output, *grads], [expected, *expected_grads], strict=True):
        assert relative_error(got, right) < 1e-5


@pytest.mark.parametrize(
    "name, arguments, settings, shape",
    [
        ("Linear", (5, 3), {}, (2, 4, 5)),
        ("Linear", (5, 3), {"bias": False}, (5,)),
        ("Conv1d", (2, 4, 3), {"stride": 2, "padding": 1}, (2, 2, 9)),
        (
            "Conv2d",
            (4, 2, (2, 3)),
            {"padding": "same", "dilation": (1, 2), "groups": 2},
            (1, 4, 5, 6),
        ),
        ("ConvTranspose1d", (2, 3, 3), {"stride": 2, "output_padding": 1}, (2, 2, 4)),
        ("ConvTranspose2d", (4, 6, 2), {"padding": 1, "groups": 2}, (1, 4, 3, 4)),
        ("LayerNorm", ((3, 5),), {}, (2, 3, 5)),
        ("LayerNorm", (5,), {"elementwise_affine": False}, (3, 5)),
        ("RMSNorm", (7,), {"eps": 1e-6}, (3, 7)),
        ("GroupNorm", (2, 6), {}, (2, 6, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layer(name, arguments, settings, shape):
    layers = (getattr(library, name)(*arguments, **settings) for library in (nn, T))
    check(*paired(*layers), shape)


def test_instance_norm():
    check(*paired(nn.InstanceNorm(3), T.InstanceNorm2d(3, affine=True)), (2, 3, 4, 2))


def test_layer_norm_2d():
    def call(layer, x):
        if isinstance(layer, T.LayerNorm):
            return layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return layer(x)

    check(*paired(nn.LayerNorm2d(5), T.LayerNorm(5)), (2, 5, 2, 3), call)


def test_lstm_cell_over_two_steps():
    check(*paired(nn.LSTMCell(3, 4), T.LSTMCell(3, 4)), (2, 3), lambda f, x: f(x, f(x))[0])


def test_batch_norm_trains_then_uses_its_running_statistics():
    ours, theirs = paired(nn.BatchNorm(3, momentum=0.3), T.BatchNorm2d(3, momentum=0.3))
    with Tensor.train():
        for _ in range(2):
            check(ours, theirs, (4, 3, 2, 2))
    assert ours.num_batches_tracked.item() == 2
    assert relative_error(ours.running_var, theirs.running_var) < 1e-6
    check(ours, theirs.eval(), (4, 3, 2, 2))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_half_norms_round_once_and_do_not_overflow(name):
    ours, theirs = getattr(nn, name)(64, eps=1e-12), getattr(T, name)(64, eps=1e-12).double()
    for key, param in theirs.named_parameters():
        param.data = torch.randn(64).half().double()
        getattr(ours, key).replace(Tensor(param.detach().half().numpy()))
    values = RANDOM.normal(0, 3000, (4, 64)).astype(np.float16)
    values[0] = 0
    output, expected = ours(Tensor(values)), theirs(torch.tensor(values).double()).detach()
    assert output.dtype is dtypes.float16
    np.testing.assert_allclose(output.numpy(), expected, rtol=2**-11 * 1.01, atol=1e-6)


def test_embedding_adds_the_gradients_of_repeated_ids():
    ours, theirs = paired(nn.Embedding(6, 4), T.Embedding(6, 4))
    ids, upstream = [[1, 5, 1], [0, 1, 5]], torch.randn(2, 3, 4)
    ours.weight.requires_grad = True
    output, expected = ours(Tensor(ids)), theirs(torch.tensor(ids))
    output.backward(Tensor(upstream.numpy()))
    expected.backward(upstream)
    assert output.tolist() == expected.tolist()
    assert relative_error(ours.weight.grad, theirs.weight.grad) < 1e-6


@pytest.mark.parametrize(
    "ids, dtype",
    [
        ([2, 0.5, -1, 3, math.nan, math.inf, -0.5], "float16"),
        ([2, -1, 3, 2**32 + 1, -(2**32)], "int64"),
        ([2, 255], "uint8"),
    ],
)
def test_a_bad_id_gives_a_zero_row(ids, dtype):
    layer = nn.Embedding(3, 2)
    layer.weight = Tensor([[1.0, 2], [3, 4], [5, 6]])
    assert layer(Tensor(ids, dtype=dtype)).tolist() == [[5, 6]] + [[0, 0]] * (len(ids) - 1)


def test_a_lookup_costs_only_its_rows():
    layer, ids = nn.Embedding(100_000, 8), Tensor([3, 99_999])
    layer.weight.realize()
    GlobalCounters.reset()
    layer(ids).realize()
    assert 0 < GlobalCounters.global_mem < 1000


@pytest.mark.parametrize(
    "attempt, complaint",
    [
        (lambda: nn.LayerNorm(4)(Tensor.ones(4, 3)), r"LayerNorm.*\[4, 3\].*\[4\]"),
        (lambda: nn.RMSNorm(4)(Tensor.ones(2, 1)), "RMSNorm"),
        (lambda: nn.BatchNorm(4)(Tensor.ones(2, 3, 2)), r"BatchNorm.*\[batch, 4"),
        (Tensor.train()(lambda: nn.BatchNorm(4)(Tensor.ones(1, 4))), "more than one value"),
        (lambda: nn.GroupNorm(3, 4), "3 groups"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "2 groups"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "stride"),
        (lambda: nn.Conv1d(3, 4, 3, padding="some"), "some"),
    ],
)
def test_misuse_is_named(attempt, complaint):
    with pytest.raises(ValueError, match=complaint):
        attempt()


def test_an_array_in_place_of_a_tensor_is_named():
    layers = [nn.Linear(2, 2), nn.Conv1d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1), nn.LSTMCell(2, 2)]
    layers += [kind(2) for kind in (nn.LayerNorm2d, nn.RMSNorm, nn.InstanceNorm, nn.BatchNorm)]
    for layer in layers:
        with pytest.raises(TypeError, match=f"{type(layer).__name__}: .* not a numpy.ndarray"):
            layer(np.ones((2, 2)))


def test_batch_norm_gives_its_statistics():
    layer, x = nn.BatchNorm(2), Tensor([[1.0, 2.0], [3.0, 8.0]])
    with Tensor.train():
        assert [each.tolist() for each in layer.calc_stats(x)] == [[2, 5], [1, 9]]
    assert [each.tolist() for each in layer.calc_stats(x)] == [[0, 0], [1, 1]]
