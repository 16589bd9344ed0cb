"""Finding checkpoints, and reading text however it was saved. The Hub is a local server."""

import codecs
import json

import numpy as np
import pytest
from support.hub import NAME, Hub
from support.quant import write_gguf

from extra.loading.hub import resolve
from extra.loading.weights import read_weights
from extra.models.bert import Bert
from extra.models.llama import LlamaForCausalLM
from extra.text_files import read_json, read_text
from extra.tokenizer import Tokenizer
from minigrad.nn.state import safe_save

WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("text", ["достопримечательности Петербурга\n" * 9, "a\nb\n", "a", ""])
def test_encodings_that_are_hard_to_tell_apart(tmp_path, encoding, text):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "f") == text


def test_a_stray_zero_does_not_make_text_wide(tmp_path):
    (tmp_path / "f").write_text(text := "one two three four five \0six")
    assert len(text) % 2 == 0 and read_text(tmp_path / "f") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *WIDE])
def test_text_in_any_encoding(tmp_path, encoding):
    (tmp_path / "f").write_bytes('{"é":\r\n"你好 😀"}\r'.encode(encoding))
    assert read_text(tmp_path / "f") == '{"é":\n"你好 😀"}\n'
    assert read_json(tmp_path / "f") == {"é": "你好 😀"}


@pytest.mark.parametrize(
    "data, complaint",
    [(b"caf\xe9", "utf-8"), (codecs.BOM_UTF8 + b"{", "valid JSON"), (b"[]", "JSON object")],
)
def test_unreadable_text_names_the_file(tmp_path, data, complaint):
    (tmp_path / "notes").write_bytes(data)
    with pytest.raises(ValueError, match=f"notes.*{complaint}"):
        read_json(tmp_path / "notes")


@pytest.fixture(scope="module")
def server():
    with Hub() as hub:
        yield hub


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    server.reset(monkeypatch, tmp_path / "cache")
    return server


def test_an_adapter_comes_with_its_config(hub):
    files = ["adapter_config.json", "adapter_model.bin", "adapter_model.safetensors"]
    hub.commit(dict.fromkeys(files, "{}"))
    resolve(NAME)
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}


def test_only_one_copy_of_the_weights_is_fetched(hub):
    beside = "pytorch_model.bin onnx/config.json run.py adapter_model.safetensors".split()
    hub.commit(dict.fromkeys(["config.json", "model.safetensors", *beside], "{}"))
    resolve(NAME, weights=False)
    assert hub.fetched == {"config.json"}
    assert (resolve(NAME) / "model.safetensors").is_file()
    assert hub.fetched == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    "weights, beside",
    [("pytorch_model.bin", "adapter_model.safetensors"), ("q4.gguf", "training_args.bin")],
)
def test_what_trainers_leave_does_not_hide_the_weights(hub, weights, beside):
    hub.commit({weights: "1", beside: "2"})
    assert [each.name for each in resolve(NAME).iterdir()] == [weights]


@pytest.mark.parametrize(
    "model, files, cause",
    [
        (Bert, {"config.json": {"model_type": "gpt2"}}, "gpt2"),
        (LlamaForCausalLM, {"config.json": {"model_type": "gpt2"}}, "gpt2"),
        (LlamaForCausalLM, {"config.json": {"rope_scaling": {"type": "spiral"}}}, "spiral"),
        (Bert, {"config.json": {"quantization_config": {"quant_method": "eetq"}}}, "eetq"),
        (LlamaForCausalLM, {"config.json": {}, "quantize_config.json": {"bits": 5}}, "bits=5"),
    ],
)
def test_what_is_unsupported_is_refused_before_its_weights_are_fetched(hub, model, files, cause):
    hub.commit(
        {"model.safetensors": "1"} | {name: json.dumps(each) for name, each in files.items()}
    )
    with pytest.raises(ValueError, match=f"{NAME}: .*{cause}"):
        model.from_pretrained(NAME)
    assert hub.fetched == files.keys()


def test_one_of_several_files_is_named_and_its_parts_come_with_it(hub):
    parts = [f"q8-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.commit(dict.fromkeys(["q4.gguf", *parts], "1"))
    with pytest.raises(ValueError, match=f"q4.gguf, {parts[0]}$"):
        resolve(NAME)
    assert resolve(f"{NAME}/{parts[0]}").name == parts[0] and hub.fetched == set(parts)


def test_a_tokenizer_that_is_only_in_a_gguf_file(hub, tmp_path):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    file = write_gguf(tmp_path / "m.gguf", {}, {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    hub.commit({"m.gguf": file.read_bytes(), "config.json": "{}"})
    assert Tokenizer.from_pretrained(NAME).encode("aba") == [2, 0]


def weights_of(**options):
    return (resolve(NAME, **options) / "model.safetensors").read_text()


def test_revisions_online_and_offline(hub, tmp_path):
    first = hub.commit({"model.safetensors": "old"}, "v1")
    hub.commit({"model.safetensors": "new"})
    for hub.offline in (False, True):
        assert [weights_of(revision=each) for each in ("v1", None, first)] == ["old", "new", "old"]
        with pytest.raises(FileNotFoundError, match="could not be fetched"):
            resolve(NAME, revision="v2")
    with pytest.raises(ValueError, match="is a local path"):
        LlamaForCausalLM.from_pretrained(tmp_path, revision="v1")


def test_offline_without_the_weights_says_why(hub):
    hub.commit({"config.json": "{}", "model.safetensors": "1"})
    folder, hub.offline = resolve(NAME, weights=False), True
    assert resolve(NAME, weights=False) == folder
    with pytest.raises(FileNotFoundError, match=f"{NAME}.*offline"):
        resolve(NAME)


def test_an_update_that_fails_leaves_the_cached_copy_in_use(hub):
    hub.commit({"config.json": "{}", "model.safetensors": "old"})
    assert weights_of() == "old"
    hub.commit({"config.json": "{ }", "model.safetensors": "new"})
    hub.broken = {"model.safetensors"}
    assert (resolve(NAME, weights=False) / "config.json").read_text() == "{ }"
    with pytest.warns(UserWarning, match="could not be updated"):
        assert weights_of(check=str) == "old"
    hub.offline = True
    assert weights_of() == "old"
    hub.offline, hub.broken = False, set()
    assert weights_of() == "new"
    hub.offline = True
    assert weights_of() == "new"


@pytest.mark.parametrize("source", ["", "./gone", "/gone/model", "gone.safetensors", "a/../b"])
def test_a_missing_path_is_not_sent_to_the_hub(hub, source):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        resolve(source)


def test_a_lone_weights_file_loads_and_two_are_listed(tmp_path):
    with pytest.raises(FileNotFoundError, match="no weights file"):
        read_weights(tmp_path)
    (tmp_path / "training_args.bin").touch()
    safe_save({"w": np.ones(1)}, tmp_path / "x-4bit.act-order.safetensors")
    assert list(read_weights(tmp_path)) == ["w"]
    safe_save({"v": np.ones(1)}, tmp_path / "y.safetensors")
    with pytest.raises(ValueError, match="x-4bit.act-order.safetensors, y.safetensors"):
        read_weights(tmp_path)
    assert list(read_weights(tmp_path, "y")) == ["v"]


@pytest.mark.parametrize(
    "places, complaint",
    [
        ({"w": "../a.safetensors"}, "outside"),
        ({"w": "b.safetensors"}, "missing"),
        ({"v": "a.safetensors"}, "does not have"),
        (["w"], "weight_map"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, places, complaint):
    safe_save({"w": np.ones(1)}, tmp_path / "a.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises((ValueError, FileNotFoundError), match=complaint):
        read_weights(tmp_path)
