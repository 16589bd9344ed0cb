"""Decoding from a cache: batches, stopping, streaming, teacher forcing and sampling."""

import copy
import gc
import weakref

import numpy as np
import pytest
from support.llama import (
    assert_close,
    edit_json,
    random_ids,
    reference_greedy,
    reference_logits,
    reference_model,
)

from extra.generation import decoder
from extra.generation.generate import _idle
from extra.models.llama import LlamaForCausalLM
from minigrad import Device, GlobalCounters, Tensor, nn

PROMPT = random_ids(9).tolist()
SHORTER = random_ids(4, seed=1).tolist()


@pytest.fixture(scope="module")
def reference():
    return reference_model()


@pytest.fixture
def folder(tmp_path, reference):
    reference.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def model(folder):
    return LlamaForCausalLM.from_pretrained(folder)


def test_greedy_tokens_over_repeated_calls(model, reference):
    for prompt in (PROMPT, SHORTER, PROMPT[:1], PROMPT[2:], PROMPT):
        output = model.generate(Tensor([prompt]), max_new_tokens=20, temperature=0)
        assert output.tolist() == [reference_greedy(reference, prompt, 20)]
    assert model.generate(PROMPT, 0).tolist() == [PROMPT]


def test_a_prompt_in_several_chunks_up_to_the_last_position(model, reference, monkeypatch):
    monkeypatch.setattr(decoder, "_CPU_TOKENS", (16,))
    model.config.max_position_embeddings = 256
    prompt = random_ids(251)
    assert model.generate(prompt).tolist() == [reference_greedy(reference, prompt, 6)]


def test_unequal_prompts(model, reference):
    expected = [reference_greedy(reference, PROMPT, 8), [0] * 5]
    expected[1] += reference_greedy(reference, SHORTER, 8)
    assert model.generate([PROMPT, SHORTER], 8).tolist() == expected
    ids, mask = np.array(expected)[:, :9], np.arange(9) >= np.array([[0], [5]])
    assert model.generate(Tensor(ids), 8, attention_mask=Tensor(mask)).tolist() == expected


def test_rows_end_separately(model):
    free = model.generate([PROMPT, SHORTER], 40).numpy()[:, 9:]
    stops = [free[0, 2], free[1, 6]]
    ends = np.isin(free, stops).argmax(1) + 1
    assert ends[0] != ends[1]
    model.config.pad_token_id = 95
    expected = np.where(np.arange(40) < ends[:, None], free, 95)[:, : ends.max()]
    output = model.generate([PROMPT, SHORTER], 40, eos_token_id=stops)
    np.testing.assert_array_equal(output.numpy()[:, 9:], expected)
    steps = list(model.stream([PROMPT, SHORTER], 40, eos_token_id=stops))
    for row, end in enumerate(ends):
        assert [step[row] for step in steps] == [*free[row, :end], *[None] * (ends.max() - end)]


def test_an_end_between_two_looks_cuts_tokens_and_scores(model):
    teacher = np.ones((1, 120), int)
    for place in (80, 81, 82):
        teacher[0, :place], teacher[0, place] = 1, 9
        output = model.generate(
            [1] * 9, teacher_outputs=teacher, eos_token_id=9, output_scores=True
        )
        assert output.sequences.tolist() == teacher[:, : place + 1].tolist()
        assert len(output.scores) == place + 1 - 9


def test_generation_config_adds_end_tokens(folder, reference):
    free = reference_greedy(reference, PROMPT, 4)
    edit_json(folder / "config.json", eos_token_id=1)
    edit_json(folder / "generation_config.json", eos_token_id=[1, free[-1]])
    model = LlamaForCausalLM.from_pretrained(folder)
    assert model.generate(PROMPT, 30).tolist() == [free[: free.index(free[-1], 9) + 1]]
    assert model.generate(PROMPT, 30, eos_token_id=[]).shape == (1, 39)


def test_teacher_forcing_and_scores(model, reference):
    teacher = np.array([PROMPT + random_ids(6, seed=2).tolist()])
    sequences, scores = model.generate(PROMPT, 9, teacher_outputs=teacher, output_scores=True)
    assert sequences.tolist() == [reference_greedy(reference, teacher, 3)]
    assert_close(
        Tensor.stack(*scores, dim=1), reference_logits(reference, sequences.numpy())[:, 8:-1]
    )


def test_without_end_tokens_the_host_waits_for_the_first_and_the_last_two(model, monkeypatch):
    model.generate(PROMPT, 4)
    read, reads = Tensor._read, []
    monkeypatch.setattr(Tensor, "_read", lambda *given: reads.append(given) or read(*given))
    model.generate(PROMPT, 30)
    assert len(reads) == 3


def test_streams_of_one_model_do_not_disturb_each_other(model, reference):
    next(model.stream(PROMPT, 5))  # dropped early
    both = list(zip(model.stream(PROMPT, 6), model.stream(SHORTER, 6), strict=True))
    for row, prompt in enumerate((PROMPT, SHORTER)):
        assert prompt + [step[row][0] for step in both] == reference_greedy(reference, prompt, 6)


@pytest.mark.parametrize("end", [1, 2, 4, 7])
def test_a_stream_that_runs_ahead_gives_no_extra_token(model, monkeypatch, end):
    free = model.generate(PROMPT, 8).tolist()[0][len(PROMPT) :]
    backend, ahead = Device[model.device], []
    plain = backend.read_ahead

    def read_ahead(address, into, queue_more):
        plain(address, into, lambda: None)
        ahead.append(queue_more())

    monkeypatch.setattr(backend, "read_ahead", read_ahead)
    streamed = [token for (token,) in model.stream(PROMPT, 8, eos_token_id=free[end])]
    assert streamed == free[: free.index(free[end]) + 1]
    assert len(ahead) == len(streamed)


def test_a_wrapped_layer_reads_its_python_values_anew_for_each_call(model):
    inner, direction, seen = model.model.layers[0].mlp, Tensor.arange(32).sin(), []
    model.model.layers[0].mlp = lambda x: inner(x) + strength * direction
    for strength in (0.0, 50.0, -50.0):  # noqa: B007
        assert (tokens := model.generate(PROMPT, 6).tolist()) not in seen
        assert tokens == model.generate(PROMPT, 6, graph=False).tolist()
        seen.append(tokens)


def test_a_plain_model_keeps_its_captured_steps(model):
    model.generate(PROMPT, 4, eos_token_id={94, 95})
    first = _idle[model]
    model.generate(PROMPT, 4)
    assert _idle[model] is first


def test_changes_to_a_model_reach_its_captured_steps(model):
    original, twin = model.generate(PROMPT, 6).tolist(), copy.deepcopy(model)
    layers = model.model.layers
    changes = [
        lambda: model.lm_head.weight.assign(-model.lm_head.weight),
        lambda: model.lm_head.weight.replace(model.lm_head.weight.flip(0).contiguous()),
        lambda: setattr(model.lm_head, "weight", Tensor(random_ids(96, 32) / 96.0 - 0.5).float()),
        lambda: setattr(layers[0].input_layernorm, "eps", 100.0),
        layers.reverse,
    ]
    seen = [original]
    for change in changes:
        change()
        seen.append(model.generate(PROMPT, 6).tolist())
        assert seen[-2] != seen[-1] == model.generate(PROMPT, 6, graph=False).tolist()
    assert twin.generate(PROMPT, 6).tolist() == original


def test_a_model_takes_its_caches_with_it(folder):
    LlamaForCausalLM.from_pretrained(folder).generate(PROMPT, 6)
    gc.collect()
    before, model = GlobalCounters.mem_used, LlamaForCausalLM.from_pretrained(folder)
    names = set(nn.state.get_state_dict(model))
    model.generate(PROMPT, 6)
    assert set(nn.state.get_state_dict(model)) == names
    model.release_cache()
    weights = sum(weight.nbytes() for weight in nn.state.get_parameters(model))
    assert GlobalCounters.mem_used - before == weights
    model.generate(PROMPT, 6)
    alive = weakref.ref(model)
    del model
    assert alive() is None and GlobalCounters.mem_used == before


def test_an_overflow_is_an_error_and_leaves_no_trace(model, reference):
    weight = model.model.layers[0].self_attn.v_proj.weight
    sound = weight.numpy()
    weight.assign(float("nan"))
    with pytest.raises(FloatingPointError, match="not finite"):
        model.generate(PROMPT, 30)
    weight.assign(Tensor(sound))
    assert model.generate(PROMPT, 6).tolist() == [reference_greedy(reference, PROMPT, 6)]


def test_seeds(model):
    def draw(**options):
        return model.generate([PROMPT, PROMPT], 12, 1.5, top_k=40, top_p=0.99, **options).tolist()

    first = draw(seed=1)
    assert first == draw(seed=1) == draw(seed=1, graph=False) != draw(seed=2)
    assert first[0] != first[1]
    Tensor.manual_seed(5)
    unseeded = [draw(), draw()]
    Tensor.manual_seed(5)
    assert draw() == unseeded[0] != unseeded[1]


def test_each_step_draws_afresh(model):
    model.lm_head.weight.assign(0)
    counts = np.bincount(model.generate(PROMPT, 240, 1.0, seed=0).numpy()[0, 9:] // 24)
    assert len(counts) == 4 and np.abs(counts - 60).max() < 30


@pytest.mark.parametrize(
    "ids, options, cause",
    [
        ([], {}, "the prompt is empty"),
        ([[]], {}, "the prompt is empty"),
        ([[1], []], {}, "one of the prompts is empty"),
        ([[1, 2]], {"attention_mask": [[0, 0]]}, "the prompt is empty"),
        ([[1, 2]], {"attention_mask": [[1, 0]]}, "pad prompts on the left"),
        ([1] * 513, {}, "513 tokens; the model's context is 512"),
        ([1] * 500, {"max_new_tokens": 20}, "context of 512; there is room for 13"),
        ([96], {}, "holds 96"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"logit_bias": {96: 1}}, "logit_bias holds 96"),
        ([1, 2], {"teacher_outputs": [[1]]}, "teacher_outputs"),
    ],
)
def test_bad_requests(model, ids, options, cause):
    with pytest.raises(ValueError, match=cause):
        model.generate(ids, **options)
