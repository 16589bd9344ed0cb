"""OpenAI's own client against `minigrad serve`, with real weights."""

import numpy as np
import openai
import pytest
import transformers
from support import servers
from support.data import model_folder

from extra.sentences import Embedder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTING = "Repeat: one two three four five six, one two three four five six, one two three"
STORY = "Once upon a time, in a small town by a slow brown river, far from any road or rail, "
QUESTIONS = [COUNTING, STORY + "there lived an old baker who"]  # together they outgrow the cache


def chat(text):
    return [{"role": "user", "content": text}]


def test_a_greedy_reply_is_the_same_however_it_is_made():
    folder, options = model_folder(NAME), ("--max-requests", 2, "--draft", "prompt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    prompts = [tokenizer(each, return_tensors="pt") for each in QUESTIONS]
    rows = (model.generate(**x, max_new_tokens=40)[0, x.input_ids.shape[1] :] for x in prompts)
    wanted = tokenizer.batch_decode(list(rows), skip_special_tokens=True)
    sizes = ("--context", 96, "--cache-tokens", 96, "--dtype", "float32", "--name", "smol")
    with servers.in_a_process(folder, *options, *sizes, key="secret") as remote:
        client, settings = remote.client, {"model": "smol", "max_tokens": 40}
        assert [each.id for each in client.models.list()] == ["smol"]
        together = client.completions.create(prompt=QUESTIONS, **settings)
        assert [each.text for each in together.choices] == wanted
        counts = remote.metrics()
        assert counts["preemptions_total"] and counts["accepted_tokens_total"]
        alone = client.completions.create(prompt=COUNTING, **settings)
        assert alone.choices[0].text == wanted[0]
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.completions.create(prompt=COUNTING, **settings, **options)
        assert "".join(each.choices[0].text for each in chunks) == wanted[0] and len(chunks) > 3
        assert last.usage.prompt_tokens_details.cached_tokens >= 16

        messages, seen = [{"role": "system", "content": "Be brief."}], 0
        for turn in ("Hi", "Why?", "How?", "When?", "Who?"):
            messages += chat(turn)
            reply = client.chat.completions.create(messages=messages, model="smol", max_tokens=2)
            assert reply.usage.prompt_tokens_details.cached_tokens >= seen - 1  # its last token
            messages, seen = [*messages, reply.choices[0].message], reply.usage.total_tokens
        messages = [{"role": x["role"], "content": x["content"]} for x in map(dict, messages[:-1])]
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**ids, max_new_tokens=2)[0, -2:]
        assert reply.choices[0].message.content == tokenizer.decode(new)
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            tools = [{"type": "function", "function": {"name": "now"}}]
            client.chat.completions.create(messages=chat("Hi"), model="smol", tools=tools)


@pytest.mark.slow
def test_embeddings():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A fine film", "Dull " * 40, "Hm"] * 7
    wanted = Embedder.from_pretrained(folder := model_folder(name)).encode(texts)
    with servers.in_a_process(folder, "--name", "mini") as remote:
        found = remote.client.embeddings.create(input=texts, model="mini")
    np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-5)
