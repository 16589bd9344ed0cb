"""Collectives between real MPI processes. Functions named `rank_*` run on each of them."""

import os
import signal
import sys

import numpy as np
import pytest
from support.ranks import on_ranks

from minigrad import Device, Tensor, TinyJit, distributed, dtypes, nn
from minigrad.distributed import collectives
from minigrad.nn.training import Trainer


def values(rank):
    return np.arange(6, dtype=np.float32).reshape(2, 3) + 10 * rank


def check_values(group):
    every, own = [values(rank) for rank in range(group.size)], Tensor(values(group.rank))
    for dtype in (dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.int16, dtypes.int64):
        total = group.all_reduce(Tensor(values(group.rank), dtype=dtype))
        assert total.dtype is dtype and total.tolist() == sum(every).tolist()
    assert group.all_gather(own).tolist() == np.concatenate(every).tolist()
    assert group.all_gather(own.T, -1).tolist() == np.concatenate(every).T.tolist()
    assert group.all_gather(Tensor(group.rank)).tolist() == list(range(group.size))
    assert group.broadcast(own > 12, group.size - 1).tolist() == (every[-1] > 12).tolist()
    assert group.all_gather(Tensor.empty(2, 0)).numpy().shape == (2 * group.size, 0)
    mixed = [own, own[0].int(), Tensor.empty(0), own.T, Tensor(1.0), own]
    sums = [each.tolist() for each in group.all_reduce_many(mixed, bucket_bytes=52)]
    total = sum(every)
    assert sums == [x.tolist() for x in (total, total[0], total[:0], total.T)] + [
        group.size,
        total.tolist(),
    ]
    long = [np.tile(each, (1, group.size)) * np.arange(3 * group.size) for each in every]
    mine, part = Tensor(long[group.rank]), np.split(sum(long), group.size, 1)[group.rank]
    assert group.reduce_scatter(mine.half(), -1).tolist() == part.tolist()
    parts = group.reduce_scatter_many([mine.T, mine[1], mine[0].int()])
    assert [x.tolist() for x in parts] == [x.tolist() for x in (part.T, part[1], part[0])]
    wholes = [x.tolist() for x in group.all_gather_many([own, Tensor(group.rank * 1.0)])]
    assert wholes == [np.concatenate(every).tolist(), list(range(group.size))]
    with pytest.raises(ValueError, match="ranks do not divide"):
        group.reduce_scatter(Tensor(1.0) if group.size == 1 else Tensor.ones(7))
    with pytest.raises(ValueError, match="no rank 9"):
        group.broadcast(own, 9)
    with pytest.raises(TypeError, match="cannot add up"):
        group.all_reduce(own > 0)


def check_gradients(group):
    """Rank r's loss weighs everything by r + 1."""
    weights = sum(range(1, group.size + 1))
    x = Tensor(values(group.rank), requires_grad=True)
    for collective, expected in (
        (group.all_reduce, weights),
        (lambda x: group.all_gather(x, 1), weights),
        (lambda x: group.reduce_scatter(x.repeat(1, group.size), 1), weights),
        (group.broadcast, weights * (group.rank == 0)),
    ):
        x.grad, loss = None, (collective(x * x) * (group.rank + 1)).sum()
        if group.rank == 0:
            loss.item()  # the backward pass must not run the forward collective again
        loss.backward()
        assert x.grad.tolist() == (2 * values(group.rank) * expected).tolist()


def check_replays(group):
    state = Tensor.zeros(2, 3).contiguous().realize()

    @TinyJit
    def step(x):
        group.all_reduce(x * 3)  # never used
        total = group.all_reduce(x)
        state.assign(state + group.broadcast(total + 1))
        return total, group.all_reduce_many([x, x + 1])[1]

    results = []
    for number in range(5):
        group.all_reduce(Tensor([1]))  # written before the replay, so it runs before it
        if number == 3 and group.rank == 0:
            step.reset()  # one rank runs plainly while the others replay
        results.append(step(Tensor(values(group.rank) + number)))
    totals = [sum(values(rank) + number for rank in range(group.size)) for number in range(5)]
    for (first, second), total in zip(results, totals, strict=True):
        assert (first.tolist(), second.tolist()) == (total.tolist(), (total + group.size).tolist())
    assert state.tolist() == (sum(totals) + 5).tolist()


def check_laziness(group):
    first, second = (group.all_reduce(Tensor([float(n)])) for n in (1, 2))
    doubled, tripled = first * 2, first * 3
    del first
    if group.rank == 0:
        assert (doubled.item(), tripled.item()) == (2 * group.size, 3 * group.size)
    assert second.item() == 2 * group.size
    x = Tensor([1.0]).realize()
    before = group.all_reduce(x)
    x.assign(x + 5).realize()
    assert before.item() == group.size
    # Fusing the work before the first collective with that after the second would be a cycle.
    y = Tensor([1.0, 2.0]).exp()
    early, late = group.all_reduce(y.contiguous()), y + group.all_reduce(Tensor([0.0, 0.0]))
    np.testing.assert_allclose((early - late * group.size).numpy(), 0, atol=1e-5)
    group.barrier()


def rank_everything():
    group = distributed.init()
    for check in (check_values, check_gradients, check_replays, check_laziness):
        check(group)
    unused = group.all_reduce(
        Tensor([2.0]).sqrt().contiguous().cumsum().square().contiguous() * 1.5
    )
    if group.rank == 0:  # the others end without a look at it
        print(group.size, round(unused.item()))


@pytest.mark.parametrize("ranks", [1, 3])
def test_values_gradients_replays_and_results_that_go_unused(ranks):
    assert on_ranks(ranks, rank_everything, DEV="CPU").stdout == f"{ranks} {3 * ranks}\n"


def rank_fails(how):
    if how == "raises early" and "1" in map(os.getenv, ("PMI_RANK", "OMPI_COMM_WORLD_RANK")):
        raise KeyError("the cause")
    group = distributed.init()
    group.barrier()
    if group.rank == 1:
        if how == "raises":
            raise KeyError("the cause")
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exits":
            sys.exit("the cause")
    group.all_reduce(Tensor([1.0] * (1 + group.rank))).realize()
    print("unreachable")


@pytest.mark.parametrize(
    "how, expected",
    [
        ("raises", ["rank 1 ends the job: KeyError: 'the cause'"]),
        ("raises early", ["KeyError: 'the cause'", "before distributed.init()"]),
        ("exits", ["the cause", "rank 1 has ended"]),
        ("dies", []),
        ("disagrees", ["all_reduce of float32[1]", "all_reduce of float32[2]"]),
    ],
)
def test_one_failing_rank_ends_the_job(how, expected):
    result = on_ranks(2, rank_fails, how, check=False, DEV="NUMPY")
    assert result.returncode and "unreachable" not in result.stdout
    assert "timeout" not in result.stdout.lower()
    assert all(text in result.stderr for text in expected), result.stderr


@Tensor.train()
def rank_trains(checkpoint):
    group = distributed.init()
    Tensor.manual_seed(group.rank)
    layer = nn.Linear(4, 4)
    trainer = Trainer(nn.optim.Adam(nn.state.get_parameters(layer), 0.1), group=group)
    step = TinyJit(lambda x: trainer.step(layer(x).dropout(0.5).square().mean()))
    x = Tensor(np.ones((8, 4), np.float32))
    step(x)
    trainer.save(checkpoint)
    losses = [step(x).item() for _ in range(3)]
    trainer.load(checkpoint)
    assert [step(x).item() for _ in range(3)] == losses
    first, second = group.all_gather(layer.weight.reshape(1, -1)).tolist()
    assert first == second
    first, second = group.all_gather(Tensor.ones(1, 64).dropout(0.5)).tolist()
    assert first != second


def test_ranks_train_the_same_weights_with_their_own_dropout_and_resume(tmp_path):
    on_ranks(2, rank_trains, tmp_path / "checkpoint.safetensors", DEV="NUMPY")


@Tensor.train()
def rank_has_its_own_head():
    group = distributed.init()

    def train(ranks, group):
        heads = [Tensor([1.0, 2.0]) for _ in range(3)]
        optimizer = nn.optim.AdamW(heads, 0.1, weight_decay=0.5)
        trainer = Trainer(optimizer, max_grad_norm=1.0, loss_scale=True, group=group)
        step = TinyJit(lambda used: trainer.step(*(heads[i].square().sum() for i in used)))
        # The last head has momentum when it falls out of use. Rank 1 replays before rank 0 does.
        plan = [[(0, 2), (1,)]] + [[(0,), (1,)]] * 3 + [[(1, 1, 0), (1,)]]
        losses = [step(sum((used[rank] for rank in ranks), ())) for used in plan]
        return [each.numpy() for each in (*losses, *heads, *optimizer.m, trainer.grad_norm)]

    for ours, alone in zip(train([group.rank], group), train([0, 1], None), strict=True):
        np.testing.assert_allclose(ours, alone, rtol=1e-5)


def test_ranks_may_differ_in_the_parameters_that_they_use_and_in_their_number_of_losses():
    on_ranks(2, rank_has_its_own_head, DEV="NUMPY")


def test_a_graph_records_calls_whose_buffers_move(gpu):
    from minigrad.distributed.buckets import in_buckets

    @TinyJit
    def double(x, y):
        nodes = in_buckets([x.node, y.node], lambda bucket: bucket * 2, 1 << 20)
        x.assign(x + 1)
        return [Tensor._computed(node) for node in nodes]

    pairs = [(Tensor([1.0 * n], gpu), Tensor([2.0, 3.0 * n], gpu)) for n in range(5)]
    results = [double(*pair) for pair in pairs]
    assert [[t.tolist() for t in each] for each in results] == [
        [[2 * n], [4, 6 * n]] for n in range(5)
    ]
    assert [x.item() for x, _ in pairs] == [1, 2, 3, 4, 5]
    assert len(double.captures[0].replay.segments) == 1 or not Device[gpu].records_calls


def rank_uses_nccl():
    group = distributed.init("nccl")
    for check in (check_values, check_gradients, check_replays, check_laziness):
        check(group)
    step = TinyJit(lambda x: group.all_gather(group.all_reduce(x) + 1) * 2)
    for number in range(5):
        result = step(Tensor([float(number)]))
        assert result.tolist() == [2 * (number * group.size + 1)] * group.size
    assert len(step.captures[0].replay.segments) == 1
    print(group.device)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_inside_one_graph(ranks):
    from minigrad.runtime.cuda.driver import gpu_count

    if gpu_count() < ranks:
        pytest.skip("needs two GPUs")
    assert len(set(on_ranks(ranks, rank_uses_nccl, DEV="CUDA").stdout.split())) == ranks


def check_pieces():
    group = distributed.init()
    collectives.MOST_BYTES = 16
    rows = np.arange(group.size * 11, dtype=np.float16).reshape(group.size, 11)
    own = Tensor(rows[group.rank])
    assert group.broadcast(own, 1).tolist() == rows[1].tolist()
    assert group.all_gather(own).tolist() == rows.flatten().tolist()
    assert group.all_reduce(own).tolist() == rows.sum(0).tolist()


def test_large_tensors_go_in_pieces():
    on_ranks(3, check_pieces)


def check_two_gibibytes():
    group, size = distributed.init(), (1 << 31) + 3
    own = Tensor(np.full(size, group.rank + 1, np.uint8))
    for call, ends in (group.broadcast, [1, 1]), (group.all_reduce, [3, 3]):
        assert call(own)[:: size - 1].tolist() == ends
    assert group.all_gather(own)[:: 2 * size - 1].tolist() == [1, 2]


@pytest.mark.slow
def test_two_gibibytes():
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 32 << 30:
        pytest.skip("needs 32 GiB of free memory")
    on_ranks(2, check_two_gibibytes)
