"""Sampling on the device, against NumPy in float64."""

import numpy as np
import pytest

from extra.generation.sampling import Features, Sampling, choose, key_of, log_probabilities
from minigrad import Tensor, dtypes


def seats_of(samplings, words, tokens=(0,), prompt=1):
    rows = [each.words(key_of(0, n, words), prompt) for n, each in enumerate(samplings)]
    return Tensor(np.hstack([rows, np.tile(np.int32(tokens), (len(rows), 1))]))


def intended(logits, temperature, top_k, top_p, min_p):
    odds = np.exp((logits - logits.max()) / temperature)
    if top_k:
        odds[logits < np.sort(logits)[-min(top_k, len(logits))]] = 0
    if top_p:
        before = np.array([odds[logits > each].sum() for each in logits])
        odds[before >= top_p * odds.sum()] = 0
    odds[odds < min_p] = 0
    return odds / odds.sum()


SETTINGS = [
    (1.0, None, None, 0),
    (0.5, None, None, 0),
    (2.0, 3, None, 0),
    (2.0, 9, None, 0),
    (2.0, 500, None, 0),
    (1.0, None, 0.7, 0),
    (1.0, None, 1e-9, 0),
    (3.0, 8, 0.9, 0),
    (3.0, 3, 0.999, 0),
    (2.0, None, None, 0.3),
    (2.0, 9, 0.95, 0.2),
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_row_is_drawn_by_its_own_settings(dtype):
    step = 2.0 ** -dtypes.finfo(getattr(dtypes, dtype))[1]  # the third and fourth are neighbours
    logits = np.array([0.5, -1, 2.5, -np.inf, 1 + step, 0, -0.25, 1.5, 1, -3, -0.25, -2])
    samplings = [Sampling(*each[:3], min_p=each[3]) for each in SETTINGS] * 512
    seats = seats_of(samplings, len(logits))
    rows = Tensor(np.tile(logits, (len(samplings), 1)), dtype=dtype)
    places = (Tensor(np.full((len(samplings), 1), n, np.int32)) for n in range(40))
    draws = [choose(rows, seats, each, Features(False, True, True)).numpy() for each in places]
    for own, settings in zip(np.reshape(draws, (-1, len(SETTINGS))).T, SETTINGS, strict=True):
        expected = intended(logits, *settings)
        errors = np.abs(np.bincount(own, minlength=len(logits)) / len(own) - expected)
        assert (errors <= 4.5 * np.sqrt(expected * (1 - expected) / len(own))).all(), settings


def test_penalties_and_biases():
    random, rows, words = np.random.default_rng(0), 300, 9
    logits, tokens = random.normal(0, 1, (rows, words)), np.array([1, 1, 2, 3, 3, 3, 2, 4, 5])
    samplings = [
        Sampling(
            repetition_penalty=random.uniform(0.5, 3),
            frequency_penalty=random.uniform(-1, 1),
            presence_penalty=random.uniform(-1, 1),
            logit_bias={n % words: random.uniform(-2, 2), 0: -1},
        )
        for n in range(rows)
    ]
    place = Tensor(np.full((rows, 1), 8, np.int32))  # so the 5 is not yet part of the text
    seats = seats_of(samplings, words, tokens, prompt=3)
    found = choose(Tensor(logits, dtype="float32"), seats, place, Features(True)).numpy()
    counts, seen = np.bincount(tokens[3:8], minlength=words), np.isin(range(words), tokens[:8])
    for row, own in zip(logits, samplings, strict=True):
        row[list(own.logit_bias)] += list(own.logit_bias.values())
        row[seen] *= own.repetition_penalty ** -np.sign(row[seen])
        row -= counts * own.frequency_penalty + (counts > 0) * own.presence_penalty
    np.testing.assert_array_equal(found[:, 0], logits.argmax(1))


def test_log_probabilities_of_a_long_ragged_row():
    logits = np.random.default_rng(0).normal(0, 3, (3, 4001))
    logits[0, 130:150] += 30  # all in one group
    found = log_probabilities(Tensor(logits, dtype="float32"), Tensor([[5], [0], [4000]])).numpy()
    wanted = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_allclose(found[:, 0], wanted[range(3), [5, 0, 4000]], atol=1e-4)
    np.testing.assert_allclose(found[:, 1:21], -np.sort(-wanted)[:, :20], atol=1e-4)
    np.testing.assert_array_equal(found[:, 21:], np.argsort(-wanted)[:, :20])


def test_a_generation_config_means_what_it_does_to_transformers():
    read = Sampling.from_generation_config
    assert read({"temperature": 0.6, "repetition_penalty": 1.1}) == Sampling(repetition_penalty=1.1)
    assert read({"do_sample": True, "top_p": 0.9, "num_beams": 1}) == Sampling(1.0, 50, 0.9)
    with pytest.raises(ValueError, match="num_beams is not supported"):
        read({"num_beams": 4})


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", None),
        ("min_p", 1.5),
        ("repetition_penalty", 0),
        ("frequency_penalty", float("nan")),
        ("logit_bias", {3: 101}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", dict.fromkeys(range(301), 1)),
        ("logprobs", 21),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=name):
        Sampling(**{name: value})
