"""lm-eval's tasks give what they give on its own wrapper of transformers."""

import json

import pytest
from support.llama import edit_json, reference_model, train_sentencepiece
from support.quant import uncompiled  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("uncompiled")]
lm_eval = pytest.importorskip("lm_eval")
DOCUMENTS = [
    {"text": "the quick brown", "choices": ["fox", "lazy dog", "other dog saw"], "label": 0},
    {"text": "", "choices": ["then", "over the", "a"], "label": 1},
    {"text": "the dog jumps over the fox " * 12, "choices": ["then", "the", "saw"], "label": 2},
]
TASKS = {
    "multiple_choice": {"doc_to_target": "label", "doc_to_choice": "choices"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "a {{text}}"},
    "generate_until": {
        "doc_to_text": "so {{text}}",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = train_sentencepiece(tmp_path_factory.mktemp("model"))
    model = reference_model(vocab_size=300, max_position_embeddings=32, eos_token_id=2)
    model.lm_head.weight[:259] = 0  # single bytes are no text
    model.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    (folder / "data.json").write_text(json.dumps(DOCUMENTS))
    return folder


def responses(name, kind, folder, **settings):
    files = {"data_files": {"test": str(folder / "data.json")}, "cache_dir": str(folder / "cache")}
    task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": files}
    task |= {"test_split": "test", "doc_to_text": "text"} | TASKS[kind]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        name,
        {"pretrained": str(folder)},
        [task],
        task_manager=manager,
        bootstrap_iters=0,
        **settings,
    )
    found = [each for sample in results["samples"][kind] for each in sample["filtered_resps"]]
    return [part for each in found for part in (each if isinstance(each, tuple) else [each])]


@pytest.mark.parametrize("kind", TASKS)
def test_the_same_responses_as_transformers(kind, folder, monkeypatch):
    import lm_eval.tasks  # noqa: F401

    import extra.harness  # noqa: F401

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    ours = responses("minigrad", kind, folder, batch_size=2)
    theirs = responses("hf", kind, folder, device="cpu")
    if kind == "generate_until":  # transformers decodes a reply alone, which drops its first space
        assert [each.lstrip() for each in ours] == [each.lstrip() for each in theirs] != [""] * 3
    else:
        assert ours == pytest.approx(theirs, 1e-4)


def test_settings_that_would_be_ignored_are_refused(folder):
    from lm_eval.api.instance import Instance

    from extra.harness import MinigradLM

    request = Instance("generate_until", {}, ("the", {"num_beams": 4}), 0)
    with pytest.raises(ValueError, match="'num_beams' is not supported"):
        MinigradLM(str(folder), quant="int8").generate_until([request])
    with pytest.raises(ValueError, match="batch_size must be .* not 'auto'"):
        MinigradLM(str(folder), batch_size="auto")
