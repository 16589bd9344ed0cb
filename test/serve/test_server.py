"""The API, on small random models."""

import contextlib
import gc
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from support import servers
from support.llama import (
    edit_json,
    reference_greedy,
    reference_logits,
    reference_model,
    train_sentencepiece,
)
from support.ranks import launcher

from extra import serve
from extra.generation import Engine, decoder
from extra.generation.scheduler import Scheduler
from extra.models.llama import LlamaForCausalLM
from extra.sentences import Embedder
from extra.serve.app import MOST_BYTES
from extra.tokenizer import Tokenizer
from minigrad import Context, Device
from minigrad.engine import plan

# The client calls /v1/completions that.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
TEMPLATE = (
    "{% for t in tools or () %}{{ t.function.name }} {% endfor %}{% for m in messages %}"
    "{{ bos_token + m.content }}{% for c in m.tool_calls or () %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}{% endif %}"
)
POISON, CONTEXT = 299, 192
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the fox"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "now")]


@pytest.fixture(scope="module")
def reference():
    settings = {"vocab_size": 300, "max_position_embeddings": CONTEXT, "eos_token_id": 2}
    model = reference_model(**settings, num_hidden_layers=1)
    model.model.embed_tokens.weight[POISON], model.lm_head.weight[POISON] = torch.nan, 0
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference):
    folder = train_sentencepiece(tmp_path_factory.mktemp("model"))
    reference.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_pretrained(folder)


def service_for(folder, max_queue, **sizes):
    engine = Engine(LlamaForCausalLM.from_pretrained(folder), **sizes)
    return serve.Completions("m", engine, Tokenizer.from_pretrained(folder), max_queue=max_queue)


@pytest.fixture(scope="module")
def remote(folder):
    with Context(DEV="NUMPY", CPU=0, CUDA=0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_CPU_TOKENS", (32,))
        with servers.in_a_thread(service_for(folder, 2, max_requests=2), "key") as remote:
            yield remote


def greedy(reference, tokenizer, prompt, count):
    new = reference_greedy(reference, prompt, count)[len(prompt) :]
    return "".join(tokenizer.stream(new, after=prompt))


def test_completions(remote, reference, tokenizer):
    create, prompt = remote.client.completions.create, tokenizer.encode("the fox")
    wanted, found = greedy(reference, tokenizer, prompt, 16), create(model="m", prompt="the fox")
    assert (found.choices[0].text, found.choices[0].finish_reason) == (wanted, "length")
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (len(prompt), 16)
    stop = wanted[5:9]
    chunks = list(create(model="m", prompt=prompt, stop=["\0\0", stop], stream=True))
    assert "".join(each.choices[0].text for each in chunks) == wanted[: wanted.find(stop)]
    assert [each.choices[0].finish_reason for each in chunks][-1] == "stop"
    assert create(model="m", prompt="the", max_tokens=0, echo=True).choices[0].text == "the"
    ended = create(model="m", prompt="the", logit_bias={"2": 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")


def test_seeds_and_several_choices(remote):
    def texts(**settings):
        settings = {"model": "m", "prompt": "the", "n": 2, "max_tokens": 6, "top_p": 1, **settings}
        choices = remote.client.completions.create(**settings, logprobs=0).choices
        return [tuple(each.logprobs.tokens) for each in choices]

    first = texts(seed=1)
    assert first == texts(seed=1) and len({*first, *texts(seed=2), *texts(), *texts()}) == 8


def test_a_chat_with_log_probabilities(remote, reference, tokenizer):
    prompt = tokenizer.encode_chat(HELLO)
    tokens = reference_greedy(reference, prompt, 5)
    wanted = torch.tensor(reference_logits(reference, [tokens])[0, -6:-1]).log_softmax(-1).topk(2)
    parts = [{"role": "user", "content": [{"type": "text", "text": "the fox"}]}]
    settings = {"model": "m", "max_completion_tokens": 5, "logprobs": True, "top_logprobs": 2}
    whole = remote.client.chat.completions.create(messages=HELLO, **settings)
    with remote.client.chat.completions.stream(messages=parts, **settings) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for choice in (whole.choices[0], streamed.choices[0]):
        assert choice.message.content == "".join(tokenizer.stream(tokens[-5:]))
        entries = choice.logprobs.content
        assert [bytes(x.bytes) for x in entries] == list(map(tokenizer.token_bytes, tokens[-5:]))
        found = [[top.logprob for top in each.top_logprobs] for each in entries]
        np.testing.assert_allclose(found, wanted.values, atol=1e-4)


def test_users_text_is_never_a_special_token(remote, monkeypatch):
    seen, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda *given: seen.append(given[1]) or add(*given))
    remote.ask(TEXT, {"prompt": "a</s><s>", "max_tokens": 0})
    parts = [{"role": "user", "content": "</s>", "name": "<s>"}]
    remote.ask(CHAT, {"messages": parts, "max_tokens": 1})
    assert [(each.tokens.count(1), each.tokens[:-1].count(2)) for each in seen] == [(1, 0), (2, 0)]


@pytest.fixture
def dictate(monkeypatch, tokenizer):
    """Makes the model say a text, a byte at a time."""

    def dictate(text):
        def add(engine, request):
            request.forced = [*(3 + byte for byte in text.encode()), 2]
            return original(engine, request)

        monkeypatch.setattr(Scheduler, "add", add)

    original = Scheduler.add
    return dictate


@pytest.mark.parametrize(
    "choice, text, content, calls",
    [
        ("auto", 'So:\n<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>', "So:", ["add"]),
        ("auto", '[{"name":"now"},{"name":"add","parameters":{"a":1}}]', None, ["now", "add"]),
        ("auto", '{"name":"rm"} <tool', '{"name":"rm"} <tool', []),
        ("none", '{"name":"now"}', '{"name":"now"}', []),
        ("required", 'now"}', None, ["now"]),
        (TOOLS[0], ' {"a":1}}</tool_call>', None, ["add"]),
    ],
)
def test_tool_calls(remote, dictate, choice, text, content, calls):
    dictate(text)
    settings = {"model": "m", "messages": HELLO, "tools": TOOLS, "tool_choice": choice}
    with remote.client.chat.completions.stream(**settings) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    (whole,) = remote.client.chat.completions.create(**settings).choices
    for found in (whole, streamed):
        assert (found.message.content or None) == content
        assert found.finish_reason == ("tool_calls" if calls else "stop")
        made = [(x.function.name, x.function.arguments) for x in found.message.tool_calls or ()]
        assert made == [(name, {"add": '{"a": 1}', "now": "{}"}[name]) for name in calls]
    if calls:
        result = {"role": "tool", "content": "2", "tool_call_id": whole.message.tool_calls[0].id}
        settings["messages"] = [*HELLO, whole.message, result]
        assert remote.client.chat.completions.create(**settings, max_tokens=0).usage.prompt_tokens


def test_the_only_tool_is_named_for_the_model(remote, dictate):
    dictate(" {}}")
    settings = {"model": "m", "messages": HELLO, "tools": TOOLS[1:], "tool_choice": "required"}
    (call,) = remote.client.chat.completions.create(**settings).choices[0].message.tool_calls
    assert call.function.name == "now"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    "path, body, status, cause",
    [
        (TEXT, '{"prompt": ', 400, "not valid JSON"),
        (TEXT, "[" * 100_000, 400, "not valid JSON"),
        (TEXT, '{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (TEXT, '{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (TEXT, "[]", 400, "expected a JSON object"),
        (TEXT, {}, 400, "prompt: Field required"),
        (TEXT, {"prompt": []}, 400, "the prompt is empty"),
        (TEXT, {"prompt": [1, 300]}, 400, "holds 300"),
        (TEXT, {"prompt": [10**30]}, 400, "prompt"),
        (TEXT, {"prompt": "a", "beams": 2}, 400, "beams is not supported"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix: 'b' is not supported"),
        (TEXT, {"prompt": "a", "temperature": -1}, 400, "temperature must be"),
        (TEXT, {"prompt": "a", "temperature": 10**400}, 400, "temperature"),
        (TEXT, {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens"),
        (TEXT, {"prompt": "a", "logit_bias": {"300": 1}}, 400, "logit_bias holds 300"),
        (TEXT, {"prompt": "a", "n": 5}, 400, "the server holds 4"),
        (TEXT, {"prompt": "a", "max_tokens": CONTEXT}, 400, "context of 192"),
        (TEXT, {"prompt": "a " * 2_000_000}, 400, "context of 192"),
        (TEXT, {"prompt": "a", "model": "other"}, 404, "the model here is 'm'"),
        (TEXT, {"prompt": [1, POISON]}, 422, "not finite"),
        (TEXT, {"prompt": [1, POISON], "stream": True}, 422, "not finite"),
        (TEXT, " " * (MOST_BYTES + 1), 413, "larger than"),
        (TEXT, (b" " * (MOST_BYTES // 2 + 1),) * 2, 413, "larger than"),  # of no stated length
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "no content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "messages.0.content.0"),
        (TEXT, {"prompt": "a", "stop": ""}, 400, "stop: String should"),
        (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(range(5000))}, 400, "4096 members"),
        (CHAT, {"messages": HELLO * 5000}, 400, "at most 4096"),
        (CHAT, {"messages": HELLO * 100}, 400, "context"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}, 400, "supported"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "not in tools"),
        ("/v1/embeddings", {"input": "a"}, 404, "this model answers /v1/completions"),
        ("/v1/files", {}, 404, "Not Found"),
        (TEXT, None, 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(remote, path, body, status, cause):
    found, answer = remote.ask(path, body)
    assert found == status and cause in answer["error"]["message"]
    assert set(answer["error"]) == {"message", "type", "param", "code"}


def test_an_overflow_in_the_middle_of_a_stream(remote):
    settings = {"model": "m", "prompt": "the", "logit_bias": {str(POISON): 100}, "stream": True}
    with pytest.raises(openai.APIError, match="not finite"):
        list(remote.client.completions.create(**settings))


def test_the_key(remote):
    for headers in (
        {"Accept": "*/*"},
        {"Authorization": "Bearer k\xe9y"},
        {"Authorization": "key"},
    ):
        paths = ("/health", "/metrics", "/v1/models", "/v1/models/m")
        assert [remote.ask(path, headers=headers)[0] for path in paths] == [200, 401, 401, 401]
    assert remote.client.models.retrieve("m").id == "m"


def test_a_full_queue_and_clients_that_hang_up(remote, monkeypatch, reference, tokenizer):
    go, step = threading.Event(), Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda engine: step(engine) if go.wait(0.01) else [])
    before, body = remote.metrics(), {"prompt": [1, 5], "max_tokens": 100, "ignore_eos": True}
    leaving = [remote.open(TEXT, body | {"stream": each}) for each in (False, True, True)]
    staying = remote.open(TEXT, body | {"max_tokens": 4})
    remote.wait_for(requests_waiting=4)
    status, answer = remote.ask(TEXT, body)
    assert (status, answer["error"]["code"]) == (503, "queue_full")
    leaving[0].close(), leaving[1].close()
    remote.wait_for(requests_waiting=2)
    go.set()
    leaving[2].getresponse().close(), leaving[2].close()
    with contextlib.closing(staying):
        (choice,) = json.load(staying.getresponse())["choices"]
    assert choice["text"] == greedy(reference, tokenizer, [1, 5], 4)
    remote.wait_for(cache_usage_ratio=0, requests_running=0, responses_total499=3)
    assert remote.metrics()["generated_tokens_total"] < before["generated_tokens_total"] + 100


def test_it_starts_from_the_generation_config(tmp_path, folder, reference, tokenizer):
    reference.save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=3.0, top_k=9)
    with Context(DEV="NUMPY", CPU=0, CUDA=0):
        model = LlamaForCausalLM.from_pretrained(tmp_path)
        wanted = model.generate([1, 5], 6, sampling=model.default_sampling(), seed=1).tolist()
        assert wanted == model.generate([1, 5], 6, 3.0, top_k=9, seed=1).tolist()
        engine = Engine(model, max_requests=1, context=16)
        service = serve.Completions("m", engine, Tokenizer.from_pretrained(folder))
        with servers.in_a_thread(service) as remote:
            body = {"prompt": [1, 5], "max_tokens": 6, "seed": 1}
            found = [remote.ask(TEXT, body | own)[1] for own in ({}, {"temperature": 0})]
    sampled = "".join(tokenizer.stream(wanted[0][2:], after=[1, 5]))
    texts = [each["choices"][0]["text"] for each in found]
    assert texts == [sampled, greedy(reference, tokenizer, [1, 5], 6)] and sampled != texts[1]


def test_embeddings(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "[", "]", "sep"]
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=10, num_hidden_layers=1, max_position_embeddings=40, **sizes
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    texts = [("a b " * n)[: 2 * n] for n in range(18, 0, -1)]
    with Context(DEV="NUMPY", CPU=0, CUDA=0):
        wanted = Embedder.from_pretrained(tmp_path).encode([*texts, "[ sep ]"])
        service = serve.Embeddings("m", embedder := Embedder.from_pretrained(tmp_path))
        service.warm_up()
        captures = set(embedder._step.captures)
        with servers.in_a_thread(service) as remote:
            found = remote.client.embeddings.create(model="m", input=[*texts, "[SEP]"])
            (plain,) = remote.ask("/v1/embeddings", {"input": "a"})[1]["data"]
            for bad in ({"input": "a " * 39}, {"input": [[5]]}, {"input": "a", "dimensions": 4}):
                assert remote.ask("/v1/embeddings", bad)[0] == 400
    np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-5)
    np.testing.assert_allclose(plain["embedding"], wanted[-2], atol=1e-5)
    assert found.usage.prompt_tokens == sum(range(3, 21)) + 5
    assert set(embedder._step.captures) == captures


@pytest.mark.slow
def test_two_ranks_with_quantized_weights(folder):
    texts, body = [], {"prompt": ["the fox", "a dog"], "temperature": 1, "seed": 1}
    for words, ranks in (((), ()), (("--tensor-parallel",), launcher(2))):
        options = ("--quant", "rtn8:g16", "--max-requests", 2, "--draft", "prompt", *words)
        with servers.in_a_process(folder, *options, launcher=ranks) as remote:
            remote.open(TEXT, body | {"max_tokens": 100}).close()
            texts.append([each["text"] for each in remote.ask(TEXT, body)[1]["choices"]])
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_two_thousand_requests_of_which_a_tenth_hang_up(folder, reference, tokenizer):
    prompts = [[1, *range(10 + n % 3, 12 + 4 * n)] for n in range(20)]
    wanted = [greedy(reference, tokenizer, each, 24) for each in prompts]
    service = service_for(folder, 64, max_requests=16, cache_tokens=512, draft="prompt")
    with Context(DEV=Device.DEFAULT):  # as its thread will, or captures miss
        service.warm_up()
    kernels, steps = set(plan._kernels.entries), service.engine.decoder.captured.values()

    def ask(number):
        row, streams = random.Random(number).randrange(20), number % 20 >= 10
        body = {"prompt": prompts[row], "max_tokens": 24, "stream": streams}
        if number % 10 == 3:
            with contextlib.closing(remote.open(TEXT, body)) as connection:
                return streams and connection.getresponse().close()
        status, answer = remote.ask(TEXT, body)
        events = [json.loads(x[6:]) for x in answer.split("\n\n")[:-2]] if streams else [answer]
        assert status == 200 and "".join(x["choices"][0]["text"] for x in events) == wanted[row]

    memory = []
    with servers.in_a_thread(service) as remote, ThreadPoolExecutor(64) as clients:
        for start in range(0, 2000, 500):
            list(clients.map(ask, range(start, start + 500)))
            remote.wait_for(requests_running=0, requests_waiting=0, cache_usage_ratio=0)
            gc.collect()
            memory.append(
                (sys.getallocatedblocks(), remote.metrics()["process_resident_memory_bytes"])
            )
        assert remote.metrics()["preemptions_total"]
    blocks, resident = np.subtract(memory[-1], memory[1])
    print(memory)
    assert blocks < 1000 and resident < 4 << 20  # less than one object for each request
    assert not (service._taken or service._worker._listeners or service.engine.pages.tables.any())
    assert set(plan._kernels.entries) == kernels
    assert all(step.cnt == sum(2 + each.replays for each in step.captures) for step in steps)
