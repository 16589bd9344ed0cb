"""Requests that come and go: whatever the engine does with one, its reply is the same."""

import numpy as np
import pytest
import torch
from support.llama import random_ids, reference_greedy, reference_logits, reference_model

from extra.generation import Engine, Sampling, decoder
from extra.generation.speculation import continuation
from extra.models.llama import LlamaForCausalLM
from minigrad import Context, Device, Tensor
from minigrad.engine import plan

KINDS = {
    "full": ("llama", {}),
    "sliding": ("mistral", {"sliding_window": 7}),
    "both": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
}
SMALL = {"max_requests": 4, "context": 64, "page_size": 4}


def pair(folder, kind="full", **settings):
    theirs = reference_model(KINDS[kind][0], **KINDS[kind][1], **settings)
    theirs.save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder), theirs


@pytest.fixture
def interpreted(monkeypatch):
    """NumPy compiles nothing, and puts NaN where nothing should look. Like a GPU, it is given the
    next step before the host sees the results of the last."""
    monkeypatch.setattr(decoder, "_CPU_TOKENS", (16,))
    with Context(DEV="NUMPY", CPU=0, CUDA=0):
        backend = Device["NUMPY"]
        monkeypatch.setattr(backend, "read_ahead", lambda *a: (backend.read(*a[:2]), a[2]()))
        yield


def finish(engine, *requests):
    while engine.busy:
        engine.step()
    assert engine.pages.usage == 0 and not engine.pages.tables.any()
    return [each.tokens.tolist() for each in requests]


@pytest.mark.parametrize("kind, draft", [("full", None), ("sliding", "prompt"), ("both", None)])
def test_a_crowd_in_a_small_cache(tmp_path, interpreted, kind, draft):
    (ours, theirs), random = pair(tmp_path, kind), np.random.default_rng(0)
    engine = Engine(ours, **SMALL, cache_tokens=64, draft=draft)
    shared, requests = random_ids(20).tolist(), []
    for number in range(12):
        prompt = shared[: random.integers(21)] + random_ids(1 + number, seed=number).tolist() * 2
        requests.append(engine.submit(prompt, int(random.integers(1, 20))))
        for _ in range(random.integers(4)):
            engine.step()
        if number % 5 == 4:
            engine.cancel(requests[-2])
    for tokens, request in zip(finish(engine, *requests), requests, strict=True):
        wanted = reference_greedy(theirs, tokens[: request.prompt_length], 20)
        assert tokens == wanted[: len(tokens)]
        assert len(tokens) == request.limit or request.finish == "cancelled"
    assert engine.counts["cached_tokens"] and (engine.counts["preemptions"] or kind == "sliding")


@pytest.mark.parametrize("kind", ["full", "both"])
def test_a_chat_reads_only_its_new_tokens(tmp_path, interpreted, kind):
    (ours, theirs), text = pair(tmp_path, kind), []
    engine = Engine(ours, **SMALL)
    for turn in range(5):
        asked, before = text + random_ids(6, seed=turn).tolist(), engine.counts["tokens_read"]
        (text,) = finish(engine, engine.submit(asked, 5))
        assert text == reference_greedy(theirs, asked, 5)
        assert engine.counts["tokens_read"] - before == 6 + bool(turn)  # and the reply's last


def test_a_window_frees_its_pages(tmp_path, interpreted):
    engine = Engine(pair(tmp_path, "sliding")[0], max_requests=1, context=512, page_size=4)
    request, held = engine.submit(random_ids(70), 30), []
    while engine.step() or engine.busy:
        held.append(np.count_nonzero(engine.pages.tables))
    assert request.finish == "length" and max(held) == 6 and max(held[-25:]) == 3
    assert engine.decoder.state.caches[0].keys.shape[0] <= 10


@pytest.mark.parametrize("draft", ["prompt", "same", pytest.param("other", marks=pytest.mark.slow)])
def test_drafts_do_not_change_a_sampled_reply(tmp_path, interpreted, draft):
    ours, _ = pair(tmp_path / "model")
    helper = {"same": ours, "other": pair(tmp_path / "other", seed=1)[0]}.get(draft, draft)
    biased = dict.fromkeys((3, 4), 9.0)
    samplings = [
        Sampling(0.8, 20, 0.9, 1, logit_bias=biased, logprobs=2),
        Sampling(1.0, seed=2, frequency_penalty=0.1, repetition_penalty=1.1, logit_bias=biased),
    ]
    replies = []
    for engine in (Engine(ours, **SMALL), Engine(ours, **SMALL, draft=helper, draft_tokens=3)):
        requests = [engine.submit(random_ids(5), 18, each) for each in samplings]
        replies.append((finish(engine, *requests), [x.value for x in requests[0].logprobs]))
    assert replies[0][0] == replies[1][0]
    np.testing.assert_allclose(replies[0][1], replies[1][1], atol=1e-4)
    drafted, accepted = (engine.counts[f"{name}_tokens"] for name in ("drafted", "accepted"))
    assert accepted == drafted if draft == "same" else 0 < accepted < drafted


def test_a_lone_request_is_drafted_for_on_the_device(tmp_path, interpreted):
    ours, _ = pair(tmp_path, "sliding", num_hidden_layers=1)
    sampling = Sampling(0.8, seed=1, frequency_penalty=0.05, logit_bias={3: 9, 4: 7}, logprobs=0)
    replies = []
    for engine in (Engine(ours, **SMALL), Engine(ours, **SMALL, draft="prompt", draft_tokens=3)):
        request = engine.submit(random_ids(5), 36, sampling)
        replies.append((finish(engine, request), [x.value for x in request.logprobs]))
    assert replies[0][0] == replies[1][0]
    np.testing.assert_allclose(replies[0][1], replies[1][1], atol=1e-4)
    assert engine.decoder.captured[decoder._follow].cnt > 3
    assert 0 < engine.counts["accepted_tokens"] < engine.counts["drafted_tokens"]


@pytest.mark.parametrize(
    "text, draft",
    [
        ([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3], [4, 5, 6, 9]),  # the longest match
        ([1, 2, 5, 0, 1, 2, 6, 7, 8, 1, 2], [6, 7, 8, 1]),  # the latest of those
        ([1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([2, 7, 7, 7, 7, 5, 2, 6, 8, 9, 2], [6, 8, 9, 2]),  # what precedes the text is no match
    ],
)
def test_the_devices_draft(interpreted, text, draft):
    tokens, position = Tensor([9, *text, 0, 0]), Tensor(len(text) - 1)
    assert continuation(tokens, position + 1, position, 16, 4).tolist() == draft


def test_drafts_that_never_help_become_rare(tmp_path, interpreted):
    ours, other = (pair(tmp_path / str(seed), seed=seed)[0] for seed in range(2))
    engine = Engine(ours, max_requests=1, context=128, draft=other, draft_tokens=1)
    finish(engine, engine.submit([1], 100))
    assert 0 < engine.counts["drafted_tokens"] <= 5


def test_an_overflow_fails_only_its_own_request(tmp_path, interpreted):
    ours, theirs = pair(tmp_path)
    table = ours.model.embed_tokens.weight
    table[95] = float("nan")
    engine, prompts = Engine(ours, **SMALL), [[1, 2, 3, 4, 5], [1, 2, 3, 4, 95, 6], [7, 8, 9]]
    for _ in range(2):  # the second time, in pages that hold NaN
        requests = [engine.submit(each, 4) for each in prompts]
        found = finish(engine, *requests)
        assert [each.finish for each in requests] == ["length", "overflow", "length"]
        assert found[::2] == [reference_greedy(theirs, each, 4) for each in prompts[::2]]


def test_after_warming_up_nothing_compiles(tmp_path):
    ours, theirs = pair(tmp_path, num_hidden_layers=1, num_attention_heads=2)
    engine = Engine(ours, max_requests=3, context=64, page_size=4, draft="prompt")
    engine.warm_up()
    captures = [list(each.captures) for each in engine.decoder.captured.values()]
    kernels = set(plan._kernels.entries)
    samplings = [Sampling(logprobs=3), Sampling(1.0, 5, seed=0), Sampling(presence_penalty=1)]
    requests = []
    for number, length in enumerate((1, 40, 9, 2, 23)):
        prompt = (random_ids(4, seed=number).tolist() * 10)[:length]
        requests.append(engine.submit(prompt, 12, samplings[number % 3]))
        engine.step()
    found, lone = (
        finish(engine, *requests),
        engine.submit([5] * 9, 30, Sampling(logit_bias={5: 99})),
    )
    while engine.busy:
        engine.step(2)  # the second is drafted for on the device
    assert lone.reply == [5] * 30
    assert found[0] == reference_greedy(theirs, found[0][:1], 12)
    wanted = torch.tensor(reference_logits(theirs, [found[3]])[0, 1:-1]).log_softmax(-1)
    for step, reported, token in zip(wanted, requests[3].logprobs, found[3][2:], strict=True):
        assert reported.value == pytest.approx(step[token].item(), abs=1e-4)
        assert [each for each, _ in reported.likeliest] == step.topk(3).indices.tolist()
    assert set(plan._kernels.entries) == kernels
    for function, before in zip(engine.decoder.captured.values(), captures, strict=True):
        assert set(function.captures) == set(before)
        assert function.cnt == sum(2 + each.replays for each in before)


@pytest.mark.slow
def test_on_a_gpu(tmp_path, gpu, monkeypatch):
    """Heads of 16 and a chunk of 48 take Hopper's attention, and 512 positions split the keys."""
    monkeypatch.setattr(decoder, "_GPU_TOKENS", (48,))
    theirs = reference_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    theirs.save_pretrained(tmp_path)
    ours = LlamaForCausalLM.from_pretrained(tmp_path, dtype="float16", device=gpu)
    engine = Engine(ours, max_requests=2, context=512, cache_tokens=512, page_size=16)
    requests = [engine.submit(random_ids(n, seed=n), 3) for n in (20, 135)]
    for tokens, request in zip(finish(engine, *requests), requests, strict=True):
        logits = reference_logits(theirs, [tokens])[0, request.prompt_length - 1 : -1]
        assert (logits.max(1) - logits[range(3), request.reply] < 0.02).all()


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"context": 513}, "context must be a whole number from 2 to 512"),
        ({"context": 64, "cache_tokens": 32}, "cache_tokens"),
        ({"max_requests": 0}, "max_requests"),
        ({"draft": "small"}, "draft must be 'prompt' or a model"),
    ],
)
def test_bad_settings_of_an_engine(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        Engine(pair(tmp_path)[0], **options)
