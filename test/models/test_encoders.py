"""Every encoder with every head against transformers, on small random weights and on real ones."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.bert import NO_DROPOUT, TINY, relative_error
from support.data import model_folder
from support.llama import assert_close, edit_json
from support.quant import uncompiled  # noqa: F401

from extra.models import bert
from extra.sentences import Embedder, Reranker
from extra.tokenizer import Tokenizer
from minigrad import Tensor, dtypes, nn

interpreted = pytest.mark.usefixtures("uncompiled")
IDS = np.array([[1, 7, 52, 9, 4, 30, 2], [3, 1, 11, 5, 2, 3, 3]])
MASK = (IDS != 3) * 1
DISTILLED = dict(dim=24, hidden_dim=40, n_heads=3, n_layers=2, vocab_size=53, activation="relu")
KINDS = {
    "bert": TINY | NO_DROPOUT,
    "roberta": TINY | {"type_vocab_size": 1, "hidden_act": "relu", "layer_norm_eps": 1e-3},
    "xlm-roberta": TINY | {"tie_word_embeddings": False},
    "distilbert": DISTILLED | {"max_position_embeddings": 9, "initializer_range": 0.3},
}
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("bert", "xlm-roberta")]
HEADS = {
    "Bert": "AutoModel",
    "BertForMaskedLM": "AutoModelForMaskedLM",
    "BertForQuestionAnswering": "AutoModelForQuestionAnswering",
    "BertForSequenceClassification": "AutoModelForSequenceClassification",
    "BertForTokenClassification": "AutoModelForTokenClassification",
}


def saved(folder, kind, head, **settings):
    config = transformers.AutoConfig.for_model(kind, **KINDS[kind] | settings, pad_token_id=3)
    model = getattr(transformers, HEADS[head]).from_config(config).eval()
    for weight in model.parameters():  # biases and norms would otherwise be zeros and ones
        weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    return model


def output_of(model):
    return model(torch.tensor(IDS), torch.tensor(MASK))[0]


def first(output):
    return output[0] if isinstance(output, tuple) else output


@interpreted
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", ["roberta", "distilbert", *SLOW])
def test_outputs_gradients_and_saving(tmp_path, kind, head):
    theirs, ours = saved(tmp_path, kind, head), getattr(bert, head).from_pretrained(tmp_path)
    weights = nn.state.get_state_dict(ours)
    for weight in weights.values():
        weight.requires_grad = True
    found, expected = first(ours(IDS, MASK)), output_of(theirs)
    for each in (found, expected):
        each.sin().sum().backward()
    found.realize(*(each.grad for each in weights.values() if each.grad is not None))
    assert_close(found, expected.detach().numpy())
    for name, weight in theirs.named_parameters():
        if weight.grad is not None:
            name = name.replace("decoder.bias", "bias")  # an untied head's has two names
            np.testing.assert_allclose(
                weights[name].grad.numpy(), weight.grad, atol=1e-4 * max(weight.grad.abs().max(), 1)
            )
    ours.save_pretrained(tmp_path / "saved")
    again, report = type(theirs).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values()) and torch.equal(output_of(again), expected)
    assert again.config.architectures == [type(theirs).__name__]


@interpreted
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_encoder_is_saved_packed(tmp_path, kind):
    theirs, load = saved(tmp_path, kind, "BertForMaskedLM"), bert.BertForMaskedLM.from_pretrained
    ours = load(tmp_path, quant="rtn4:g8")
    ours.save_pretrained(tmp_path / "packed")
    again = load(tmp_path / "packed")
    assert any(each.dtype not in dtypes.all for each in nn.state.get_parameters(again))
    assert again(IDS, MASK).tolist() == ours(IDS, MASK).tolist()
    again.save_pretrained(tmp_path / "floats", format="float")
    expected = output_of(type(theirs).from_pretrained(tmp_path / "floats"))
    assert_close(ours(IDS, MASK), expected.detach().numpy())


@interpreted
def test_settings_in_either_spelling_and_limits(tmp_path):
    theirs = saved(tmp_path, "distilbert", "Bert", sinusoidal_pos_embds=True)
    for name in ("n_layers", "num_hidden_layers"):
        assert len(bert.Bert.from_pretrained(tmp_path, **{name: 1}).transformer.layer) == 1
    new = bert.Bert(**theirs.config.to_dict()).embeddings.position_embeddings.weight
    assert_close(
        new, type(theirs)(theirs.config).embeddings.position_embeddings.weight.detach().numpy()
    )
    with pytest.raises(ValueError, match="15 tokens; the limit is 14"):
        bert.Bert(model_type="roberta", **TINY)([[5] * 15])
    with pytest.raises(ValueError, match="use BertForMaskedLM"):
        bert.BertForPretraining.from_pretrained(tmp_path)


TEXTS = ["the fox", "", "the dog saw the Fox and the other fox " * 3, "dog", "a dog and a fox"]


def with_tokenizer(folder, head, **settings):
    theirs = saved(folder, "bert", head, **settings)
    (folder / "vocab.txt").write_text("\n".join("[UNK] [CLS] [SEP] [PAD] the fox dog a".split()))
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    return theirs.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def add_modules(folder, *names):
    paths = ["", *(f"{number}_{name}" for number, name in enumerate(names, 1))]
    types = [f"sentence_transformers.models.{name}" for name in ("Transformer", *names)]
    listed = [{"type": kind, "path": path} for kind, path in zip(types, paths, strict=True)]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)


@interpreted
def test_embeddings_follow_the_checkpoints_own_settings(tmp_path):
    theirs, tokenizer = with_tokenizer(tmp_path, "Bert")

    def states(text, limit):
        return theirs(**tokenizer(text, max_length=limit, return_tensors="pt"))[0][0].numpy()

    plain = Embedder.from_pretrained(tmp_path)
    assert_close(
        plain.encode(TEXTS, batch_size=2), np.stack([states(t, 16).mean(0) for t in TEXTS])
    )
    assert plain.encode("fox").shape == (24,) and plain.encode([]).shape == (0, 24)

    add_modules(tmp_path, "Pooling", "Normalize")
    modes = "cls_token max_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken".split()
    edit_json(
        tmp_path / "1_Pooling/config.json", **{f"pooling_mode_{mode}": True for mode in modes}
    )
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=9, do_lower_case=True)
    edit_json(tmp_path / "config_sentence_transformers.json", prompts={"query": "a "})
    Embedder.from_pretrained(tmp_path).model.save_pretrained(tmp_path / "saved")
    found = Embedder.from_pretrained(tmp_path / "saved").encode(TEXTS, prompt_name="query")
    for vector, text in zip(found, TEXTS, strict=True):
        rows = states(f"a {text.lower()}", 9)
        weighted = np.average(rows, 0, np.arange(len(rows)) + 1)
        joined = np.hstack(
            [rows[0], rows.max(0), rows.sum(0) / len(rows) ** 0.5, weighted, rows[-1]]
        )
        assert_close(vector, joined / np.linalg.norm(joined))

    add_modules(tmp_path, "Pooling", "Dense")
    with pytest.raises(ValueError, match="module 'Dense'"):
        Embedder.from_pretrained(tmp_path)
    with pytest.raises(TypeError, match="expected texts"):
        plain.encode([1])


@interpreted
def test_reranking(tmp_path):
    theirs, tokenizer = with_tokenizer(tmp_path, "BertForSequenceClassification", num_labels=1)
    pairs = tokenizer(
        ["the fox"] * 5, TEXTS, padding=True, truncation=True, max_length=16, return_tensors="pt"
    )
    expected, ours = (
        theirs(**pairs).logits[:, 0].sigmoid().numpy(),
        Reranker.from_pretrained(tmp_path),
    )
    with Tensor.train():
        assert_close(ours.score("the fox", TEXTS, batch_size=2), expected)
    assert [place for place, _ in ours.rank("the fox", TEXTS, 3)] == (-expected).argsort()[
        :3
    ].tolist()


REAL_TEXTS = [
    "Ada Lovelace lived in London; it wasn't <mask> at all.",
    "Très bien !",
    "日本語 text",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, head",
    [
        ("FacebookAI/roberta-base", "BertForMaskedLM"),
        ("FacebookAI/xlm-roberta-base", "BertForMaskedLM"),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "BertForSequenceClassification",
        ),
        ("dslim/bert-base-NER", "BertForTokenClassification"),
    ],
)
def test_real_weights_from_raw_text(name, head):
    folder = model_folder(name)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        REAL_TEXTS, padding=True, return_tensors="pt"
    )
    theirs = getattr(transformers, HEADS[head]).from_pretrained(folder).requires_grad_(False)
    ours, real = getattr(bert, head).from_pretrained(folder), batch.attention_mask.numpy() > 0
    found = ours(**Tokenizer.from_pretrained(folder)(REAL_TEXTS, padding=True)).numpy()
    expected = theirs(**batch).logits.numpy()
    kept = real if found.ndim == 3 else ...
    assert_close(found[kept], expected[kept])
    assert ours.config.labels == list(theirs.config.id2label.values())


@pytest.mark.slow
def test_real_embeddings():
    folder, texts = model_folder("intfloat/e5-small-v2"), [f"query: {text}" for text in REAL_TEXTS]
    tokenizer, theirs = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    means = torch.cat([theirs(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts])
    found = Embedder.from_pretrained(folder).encode(texts)
    assert relative_error(found, torch.nn.functional.normalize(means)) < 1e-4


@pytest.mark.slow
def test_a_real_reranker():
    folder, query = model_folder("cross-encoder/ms-marco-MiniLM-L6-v2"), "Where did Ada live?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = theirs(**tokenizer([query] * 3, REAL_TEXTS, padding=True, return_tensors="pt")).logits
    ours = Reranker.from_pretrained(folder)
    assert relative_error(ours.score(query, REAL_TEXTS), logits[:, 0]) < 1e-4
    assert ours.rank(query, REAL_TEXTS, 1)[0][0] == 0
