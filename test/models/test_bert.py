"""BERT against transformers, and the checkpoints that it loads, saves and refuses."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.bert import BASE, MINILM, TINY, relative_error
from support.data import model_folder

from extra.models import bert
from extra.models.activations import ACTIVATIONS
from minigrad import Device, GlobalCounters, Tensor, TinyJit, dtypes, nn

IDS = np.array([[1, 7, 52, 9, 4, 30, 2], [1, 11, 3, 2, 0, 0, 0]])
INPUTS = dict(input_ids=IDS, attention_mask=(IDS > 0) * 1, token_type_ids=(IDS > 8) * 1)
CLASSES = {
    "Bert": ["last_hidden_state"],
    "BertForPretraining": ["prediction_logits", "seq_relationship_logits"],
    "BertForQuestionAnswering": ["start_logits", "end_logits"],
    "BertForSequenceClassification": ["logits"],
}


def torch_outputs(model, fields, inputs=INPUTS):
    with torch.no_grad():
        output = model.eval()(**{name: torch.tensor(value) for name, value in inputs.items()})
    return [output[field] for field in fields]


def assert_same(model, expected):
    outputs = model(**{name: Tensor(value) for name, value in INPUTS.items()})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    Tensor.realize(*outputs)
    for ours, theirs in zip(outputs, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-5


def saved_by_transformers(folder, name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, getattr(bert, name).architecture)
    model = kind(transformers.BertConfig(**TINY, **settings))
    for param in model.parameters():  # biases and norms would otherwise be zeros and ones
        param.data += torch.randn_like(param) * 0.1
    model.save_pretrained(folder)
    return torch_outputs(model, CLASSES[name])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, saved_by_transformers(folder, "BertForPretraining")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


def rewrite(folder, change):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}), encoding="utf-16")


def padded(folder, sentences):
    return dict(transformers.AutoTokenizer.from_pretrained(folder)(sentences, padding=True))


def test_minilm_matches_transformers_on_a_padded_batch():
    folder = model_folder(MINILM)
    inputs = padded(
        folder, ["A compiler that one person can read from end to end.", "Hi.", "A b c"]
    )
    theirs = transformers.BertModel.from_pretrained(folder, dtype=torch.float32)
    hidden, pooled = torch_outputs(theirs, ["last_hidden_state", "pooler_output"], inputs)
    model = bert.Bert.from_pretrained(folder)
    ours = model(**inputs).realize()
    assert relative_error(ours, hidden) < 1e-4
    assert relative_error(model.pooler(ours), pooled) < 1e-4


def test_bert_base_predicts_the_same_masked_words():
    folder = model_folder(BASE)
    inputs = padded(folder, ["The capital of France is [MASK].", "I drink [MASK]."])
    theirs = transformers.BertForPreTraining.from_pretrained(folder, dtype=torch.float32)
    expected = torch_outputs(theirs, CLASSES["BertForPretraining"], inputs)
    words, follows = bert.BertForPretraining.from_pretrained(folder)(**inputs)
    words.realize(follows)
    assert relative_error(words, expected[0]) < 1e-4
    assert relative_error(follows, expected[1]) < 1e-4
    masked = np.array(inputs["input_ids"]) == 103
    best = words.numpy()[masked].argsort()[:, -5:]
    assert best.tolist() == expected[0].numpy()[masked].argsort()[:, -5:].tolist()
    assert best[0, -1] == 3000  # "paris"


@pytest.mark.parametrize(
    "name, settings",
    [
        ("Bert", {}),
        ("BertForPretraining", {}),
        ("BertForPretraining", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
        ("BertForQuestionAnswering", {}),
        ("BertForSequenceClassification", {"id2label": {0: "low", 1: "middle", 2: "high"}}),
    ],
)
def test_each_class_loads_and_saves_what_transformers_does(name, settings, tmp_path):
    expected = saved_by_transformers(tmp_path, name, **settings)
    model = getattr(bert, name).from_pretrained(tmp_path)
    assert_same(model, expected)
    model.save_pretrained(tmp_path)
    kind = getattr(transformers, model.architecture)
    again, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert again.config.id2label == settings.get("id2label", again.config.id2label)
    for ours, theirs in zip(torch_outputs(again, CLASSES[name]), expected, strict=True):
        assert torch.equal(ours, theirs)


def test_old_spellings_and_omitted_tied_weights(folder, original):
    def age(weights):
        weights["bert.embeddings.position_ids"] = torch.arange(16)[None]
        weights.pop("cls.predictions.decoder.bias", None)
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
            for name, weight in weights.items()
        }

    rewrite(folder, age)
    assert_same(bert.BertForPretraining.from_pretrained(folder), original[1])


def test_tied_weights_under_their_other_names(folder, original):
    others = {
        "bert.embeddings.word_embeddings.weight": "cls.predictions.decoder.weight",
        "cls.predictions.bias": "cls.predictions.decoder.bias",
    }
    rewrite(folder, lambda weights: {others.get(k, k): v for k, v in weights.items()})
    assert_same(bert.BertForPretraining.from_pretrained(folder), original[1])


def test_a_decoder_that_was_trained_apart_outranks_the_flag(tmp_path):
    expected = saved_by_transformers(tmp_path, "BertForPretraining", tie_word_embeddings=False)
    configure(tmp_path, tie_word_embeddings=True)
    assert_same(bert.BertForPretraining.from_pretrained(tmp_path), expected)


def test_a_tied_decoder_that_is_stored_twice_stays_tied(folder):
    words, decoder = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
    rewrite(folder, lambda weights: {**weights, decoder: weights[words].clone()})
    weights = nn.state.get_state_dict(bert.BertForPretraining.from_pretrained(folder))
    assert weights[decoder] is weights[words]


def test_a_head_that_labels_tokens_is_announced(tmp_path):
    theirs = transformers.BertForTokenClassification(transformers.BertConfig(**TINY))
    theirs.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="pooler"), pytest.warns(match="labels tokens"):
        bert.BertForSequenceClassification.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    x = np.linspace(-6, 6, 101, dtype=np.float32)
    expected = transformers.activations.ACT2FN[name](torch.tensor(x))
    np.testing.assert_allclose(ACTIVATIONS[name](Tensor(x)).numpy(), expected, atol=2e-6)


def test_pickled_shards_and_a_named_file(folder, original):
    assert_same(bert.BertForPretraining.from_pretrained(folder / "model.safetensors"), original[1])
    weights = load_file(folder / "model.safetensors")
    places = {name: f"part{number % 2}.bin" for number, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({k: v.clone() for k, v in weights.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(bert.BertForPretraining.from_pretrained(folder), original[1])


def test_a_memory_limit_spills_the_later_layers(folder):
    whole = bert.Bert.from_pretrained(folder, device="NUMPY")
    first = nn.state.get_parameters([whole.embeddings, whole.encoder.layer[0]])
    limit = sum(weight.nbytes() for weight in first)
    model = bert.Bert.from_pretrained(folder, max_memory={"NUMPY:1": limit, "NUMPY": "1GB"})
    assert [x.output.dense.weight.device for x in model.encoder.layer[:2]] == ["NUMPY:1", "NUMPY"]
    assert model([[1, 2, 3]]).tolist() == whole([[1, 2, 3]]).tolist()


def test_half_precision_and_device_map(folder, original):
    places = {"": Device.DEFAULT, "bert.encoder.layer.1": "NUMPY", "cls": "NUMPY"}
    model = bert.BertForPretraining.from_pretrained(folder, dtype="float16", device_map=places)
    assert model.bert.encoder.layer[1].output.dense.weight.device == "NUMPY"
    words, _ = model(**INPUTS)
    assert words.dtype is dtypes.float16
    assert relative_error(words, original[1][0]) < 1e-2
    with pytest.raises(ValueError, match="no module 'decoder'"):
        bert.Bert.from_pretrained(folder, device_map={"decoder": "CPU"})


def test_a_new_head_is_announced(folder):
    with pytest.warns(UserWarning, match="classifier.bias, classifier.weight"):
        model = bert.BertForSequenceClassification.from_pretrained(folder, num_labels=5)
    assert model(IDS).shape == (2, 5)


def test_a_missing_encoder_weight_is_an_error(folder):
    gone = "bert.encoder.layer.1.output.dense.bias"
    rewrite(folder, lambda weights: {k: v for k, v in weights.items() if k != gone})
    with pytest.raises(ValueError, match=gone):
        bert.BertForPretraining.from_pretrained(folder)


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"model_type": "albert"}, "albert"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "mish"}, "mish"),
        ({"num_hidden_layers": 1}, "layer.1"),
        ({"num_hidden_layers": 10**9}, "too few"),
        ({"num_attention_heads": 5}, "5 attention heads"),
        ({"hidden_size": "24"}, "hidden_size"),
        ({"layer_norm_eps": None}, "layer_norm_eps"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"vocab_size": 54}, "word_embeddings"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(folder, settings, complaint):
    configure(folder, **settings)
    with pytest.raises(ValueError, match=complaint):
        bert.Bert.from_pretrained(folder)


def test_the_padding_row_is_not_trained(tmp_path):
    saved_by_transformers(tmp_path, "Bert")
    ours, theirs = (kind.from_pretrained(tmp_path) for kind in (bert.Bert, transformers.BertModel))
    table = ours.embeddings.word_embeddings.weight.requires_grad_()
    ours(IDS)[..., 0].sum().backward()
    theirs(torch.tensor(IDS)).last_hidden_state[..., 0].sum().backward()
    assert relative_error(table.grad, theirs.embeddings.word_embeddings.weight.grad) < 1e-4


def test_a_model_that_left_its_config_behind_is_not_saved(tmp_path):
    model = bert.BertForSequenceClassification(**TINY)
    model.classifier = nn.Linear(TINY["hidden_size"], 5)
    with pytest.raises(ValueError, match=r"classifier.weight is \[5, 24\] .* \[2, 24\] by its"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.config = dataclasses.replace(model.config, num_labels=5)
    draws = []
    for between in (lambda: None, lambda: model.save_pretrained(tmp_path)):
        Tensor.manual_seed(0)
        between()
        draws.append(Tensor.rand(2).tolist())
    assert draws[0] == draws[1] and type(model).from_pretrained(tmp_path)(IDS).shape == (2, 5)


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="num_hidden_layers"):
        bert.Bert(num_hiden_layers=2)


@pytest.mark.parametrize(
    "inputs, complaint",
    [
        ({"input_ids": [[1] * 17]}, "17 tokens"),
        ({"input_ids": [[1, 53]]}, "53"),
        ({"input_ids": [[1, -1]]}, "-1"),
        ({"input_ids": [[1.5]]}, "1.5"),
        ({"input_ids": [1, 2]}, "batch, length"),
        ({"input_ids": [[1, 2]], "token_type_ids": [[0, 2]]}, "token_type_ids"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 1, 1]]}, "attention_mask"),
    ],
)
@pytest.mark.parametrize("wrap", [list, Tensor])
def test_bad_inputs_are_refused(inputs, complaint, wrap):
    with pytest.raises(ValueError, match=complaint):
        bert.Bert(**TINY)(**{name: wrap(value) for name, value in inputs.items()})


def test_a_jitted_model_reads_each_batch(folder):
    model = bert.Bert.from_pretrained(folder)
    jitted = TinyJit(lambda ids: model(ids))
    for shift in range(4):
        ids = (IDS + shift) % 53
        assert relative_error(jitted(Tensor(ids)), model(ids)) < 1e-6


def test_the_default_is_bert_large_and_takes_no_memory():
    before = GlobalCounters.mem_used
    tensors = {id(t): t for t in nn.state.get_parameters(bert.BertForPretraining())}
    assert GlobalCounters.mem_used <= before
    assert sum(tensor.numel() for tensor in tensors.values()) == 336_226_108
