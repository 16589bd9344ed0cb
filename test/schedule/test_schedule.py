"""What is fused, what is stored, and schedules that are run by hand."""

import numpy as np
import pytest

from minigrad import Context, Device, GlobalCounters, Tensor, TinyJit
from minigrad.engine.realize import Schedule, run_schedule
from minigrad.schedule.outline import StaleValueError


@pytest.fixture(params=["CPU", "GPU"])
def device(request):
    with Context(DEV="CPU" if request.param == "CPU" else request.getfixturevalue("gpu")):
        yield Device.DEFAULT


def stored(*shape, dtype="float32"):
    return Tensor(np.ones(shape), dtype=dtype)


def planned(*tensors):
    """Nothing is compiled or run."""
    return Schedule([tensor._cell for tensor in tensors])


def kinds(*tensors):
    return [step.name.split("_")[0] for step in planned(*tensors)]


def test_an_elementwise_chain_over_views_is_one_kernel(device):
    result = (stored(8, 6).T[1:] * stored(8) + 1).relu().pad((1, 1)).cast("half")
    assert kinds(result) == ["map"]
    with Context(FUSE=0):
        assert len(kinds(result)) >= 4


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("function", [Tensor.softmax, Tensor.log_softmax, Tensor.layernorm])
def test_a_row_function_and_its_gradient_are_one_kernel_each(device, function, dtype):
    x = stored(512, 768, dtype=dtype)
    assert kinds(function(x)) == ["rows"]
    (gradient,) = function(x).gradient(x, gradient=stored(512, 768, dtype=dtype))
    assert kinds(gradient) == ["rows"]


def test_a_norms_parameter_gradients_come_from_the_same_pass(device):
    x, weight, bias, upstream = stored(4096, 256), stored(256), stored(256), stored(4096, 256)
    steps = planned(*(x.layernorm() * weight + bias).gradient(x, weight, bias, gradient=upstream))
    assert sum(step.nbytes for step in steps) < 3.2 * x.nbytes()


def test_a_dot_takes_its_epilogue(device):
    x, weight, bias = (stored(*shape, dtype="half") for shape in ((256, 128), (512, 128), (512,)))
    schedule = planned((x @ weight.T + bias).gelu() + stored(256, 512, dtype="half"))
    assert [step.name for step in schedule] == ["dot_256x512x128"] and not schedule.plan.arenas


def test_a_sum_over_a_broadcast_product_is_a_dot(device):
    assert kinds((stored(64, 1, 48) * stored(1, 80, 48)).sum(-1)) == ["dot"]


@pytest.mark.parametrize("written_out", [False, True])
def test_no_score_matrix_is_stored_on_a_gpu(gpu, written_out):
    with Context(DEV=gpu), Tensor.train():
        query, key, value = inputs = [stored(2, 4, 1024, 32, dtype="half") for _ in range(3)]
        mask = stored(2, 1, 1, 1024, dtype="half")
        if written_out:
            output = (query @ key.transpose(2, 3) / 8 + mask).softmax().dropout(0.1) @ value
        else:
            output = query.scaled_dot_product_attention(key, value, mask, dropout_p=0.1)
        gradients = output.gradient(*inputs, gradient=stored(*output.shape, dtype="half"))
        schedule = planned(output, *gradients)
    assert sum(step.name.startswith("attention") for step in schedule) == 2  # one for each pass
    sums = 4 * query.numel()  # the backward pass adds up the queries' gradient in float32
    assert schedule.plan.arenas[gpu] - sums < 2 * 4 * 1024 * 1024 // 8


def test_writing_a_slice_costs_the_slice(device):
    cache = stored(1000, 64)
    cache[7:9] = stored(2, 64) * 2
    assert sum(step.nbytes for step in planned(cache)) <= 4 * 2 * 64 * 4


def test_temporaries_share_memory(device):
    x = stored(256, 256)
    for _ in range(20):
        x = (x.T + 1).contiguous()
    assert planned(x).plan.arenas[device] <= 2 * x.nbytes()


def test_a_schedule_can_be_run_again():
    count = Tensor([0])
    schedule, values = Tensor.schedule_with_vars(count.assign(count + 1))
    run_schedule(schedule, values)
    reader = count * 10
    GlobalCounters.reset()
    run_schedule(schedule), run_schedule(schedule)
    assert GlobalCounters.kernel_count == 3  # one is the reader's
    assert (count.item(), reader.item()) == (3, 10)


def test_a_schedule_that_other_work_needed_early_still_runs_once():
    count = Tensor([0])
    schedule = count.assign(count + 1).schedule()
    assert (count * 2).item() == 2
    run_schedule(schedule)
    assert count.item() == 1


def test_schedules_are_replayed():
    count = Tensor([0])

    @TinyJit
    def step():
        schedule = count.assign(count + 1).schedule()
        scaled = late * 2
        for _ in range(3):
            run_schedule(schedule)
        return scaled

    late = Tensor([1]) + 1
    assert [step().item() for _ in range(4)] == [4] * 4 and count.item() == 12


def test_assigns_that_read_each_other():
    first, second = Tensor([1, 2]), Tensor([3, 4])
    old = first + 0
    first.assign(second.flip(0))
    second.assign(old.flip(0))
    Tensor.realize(first, second)
    assert (first.tolist(), second.tolist()) == ([4, 3], [2, 1])


def test_backward_after_an_overwrite_raises_at_once():
    weight, x = Tensor([1.0], requires_grad=True), Tensor([2.0])
    loss = (weight * weight * x).sum()
    x.assign(Tensor([5.0])).realize()
    with pytest.raises(StaleValueError, match="overwritten"):
        loss.backward()
    assert weight.grad is None and weight.assign(weight + 1).item() == 2


def test_a_view_keeps_its_parameters_gradient_after_a_write():
    weight = Tensor([1.0, 2.0]).reshape(1, 2).requires_grad_()
    view = weight.T[::-1]
    view[0] = 5
    (view * view).sum().backward()
    assert weight.grad.tolist() == [[2, 10]]


def test_a_replaced_parameter_has_no_history():
    weight = Tensor([3.0], requires_grad=True)
    weight.replace(weight * 2)
    (weight * weight).sum().backward()
    assert weight.grad.item() == 12
