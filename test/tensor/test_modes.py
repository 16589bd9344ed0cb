"""`Tensor.training` and `Tensor.no_grad` among threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import Tensor, nn
from minigrad.engine.modes import ModeBlock


def seen():
    return Tensor.training, Tensor.no_grad


def elsewhere(function=seen):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def worker_inside(block):
    """Gives a function that runs its argument in a thread that stays inside `block`."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block.__enter__).result()
        yield lambda function=seen: pool.submit(function).result()
        pool.submit(block.__exit__, None, None, None).result()
        assert pool.submit(seen).result() == seen()


def gradient():
    x = Tensor([3.0], requires_grad=True)
    (x * x).sum().backward()
    return x.grad.item()


def test_a_workers_block_is_its_own():
    with worker_inside(Tensor.test()) as first, worker_inside(Tensor.train()) as second:
        assert (first(), second()) == ((False, True), (True, False))
        assert seen() == elsewhere() == (False, False)
        assert gradient() == second(gradient) == 6
        first(lambda: setattr(Tensor, "training", True))
        assert first() == (True, True) and seen() == (False, False)


def test_the_main_thread_and_assignments_set_the_default():
    with Tensor.train():
        assert elsewhere() == (True, False)
        assert elsewhere(Tensor.test()(seen)) == (True, True)
    with mock.patch.object(Tensor, "no_grad", True):
        assert elsewhere() == (False, True) and Tensor([1]).no_grad
    elsewhere(lambda: setattr(Tensor, "training", True))
    assert seen() == (True, False)
    Tensor.training = False
    assert elsewhere() == (False, False)


def test_a_worker_trains_while_the_main_thread_evaluates():
    with worker_inside(Tensor.train()) as early, Tensor.test():
        assert early(gradient) == elsewhere(Tensor.train()(gradient)) == 6


def test_library_blocks_affect_no_other_thread():
    with ModeBlock(no_grad=True), Tensor.train():
        assert seen() == (True, True) and elsewhere() == (False, False)
    assert seen() == (False, False)


@pytest.mark.parametrize("first_out", [0, 1])
def test_threads_share_one_decorated_function(first_out):
    inside, leave = threading.Barrier(3), [threading.Event(), threading.Event()]

    @Tensor.test()
    def wait(event):
        inside.wait()
        event.wait()
        return seen()

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(lambda e=event: (wait(e), seen())) for event in leave]
        inside.wait()
        for index in (first_out, 1 - first_out):
            leave[index].set()
            assert calls[index].result() == ((False, True), (False, False))
    assert seen() == (False, False)


@pytest.mark.parametrize("generating", ["main", "worker"])
def test_one_thread_generates_while_another_trains(generating, monkeypatch):
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))
    weight, done = Tensor([0.0]), threading.Event()
    optimizer = nn.optim.SGD([weight], 1.0)
    expected = model.generate([1, 2], 8).tolist()
    monkeypatch.setattr(Tensor, "training", True)

    def generate():
        try:
            assert all(model.generate([1, 2], 8).tolist() == expected for _ in range(20))
        finally:
            done.set()

    def train():
        steps = 0
        while not done.is_set() or not steps:
            optimizer.zero_grad()
            (weight * 2).sum().backward()
            optimizer.step()
            steps += 1
        assert weight.item() == -2 * steps

    here, there = (generate, train) if generating == "main" else (train, generate)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(there)
        here()
        other.result()
    assert seen() == (True, False)
