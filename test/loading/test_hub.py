"""Finding checkpoints, and reading text however it was saved. The Hub is a stand-in here."""

import codecs
import json
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

from extra.loading.hub import resolve
from extra.loading.weights import read_weights
from extra.models.bert import Bert
from extra.models.llama import LlamaForCausalLM
from extra.text_files import read_json, read_text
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
    [(b"caf\xe9", "UTF-8"), (codecs.BOM_UTF8 + b"{", "valid JSON"), (b"[]", "JSON object")],
)
def test_unreadable_text_names_the_file(tmp_path, data, complaint):
    (tmp_path / "notes").write_bytes(data)
    with pytest.raises(ValueError, match=f"notes.*{complaint}"):
        read_json(tmp_path / "notes")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `hub.files` unless it is None, and notes what is fetched into the cache."""

    class Hub:
        files, fetched = [], None

    def model_info(name, timeout):
        if Hub.files is None:
            raise ConnectionError("no network\nand more")
        return SimpleNamespace(
            sha="new", siblings=[SimpleNamespace(rfilename=f) for f in Hub.files]
        )

    def snapshot_download(name, allow_patterns=None, local_files_only=False):
        if not local_files_only:
            Hub.fetched = allow_patterns
            for file in allow_patterns:
                (tmp_path / file).parent.mkdir(exist_ok=True)
                (tmp_path / file).touch()
        elif Hub.fetched is None:
            raise LookupError(name)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return Hub


def test_only_one_copy_of_the_weights_is_fetched(hub, tmp_path):
    hub.files = "config.json pytorch_model.bin model.safetensors onnx/config.json run.py".split()
    assert resolve("owner/model") == tmp_path
    assert hub.fetched == ["config.json", "model.safetensors"]
    resolve("owner/model", weights=False)
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize("model", [Bert, LlamaForCausalLM])
def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path, model):
    hub.files = ["config.json", "model.safetensors"]
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="owner/model: .*gpt2"):
        model.from_pretrained("owner/model")
    assert hub.fetched == ["config.json"]
    resolve("owner/model", check=len)
    assert hub.fetched == hub.files


def test_one_of_several_files_is_named(hub, tmp_path):
    hub.files = ["q4.gguf", "q8.gguf"]
    with pytest.raises(ValueError, match="q4.gguf, q8.gguf"):
        resolve("owner/model")
    assert resolve("owner/model/q8.gguf") == tmp_path / "q8.gguf"
    assert hub.fetched == ["q8.gguf"]


def test_offline_uses_the_cache_or_says_why_not(hub, tmp_path):
    hub.files = None
    with pytest.raises(FileNotFoundError, match="owner/model.*no network$"):
        resolve("owner/model")
    hub.fetched = []
    assert resolve("owner/model") == tmp_path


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
