"""The benchmarks run, and the layers that they time have PyTorch's gradients."""

import importlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.bert import ROOT, relative_error, torch_device
from support.data import shared_file

from minigrad import Context, Device, Tensor, nn

workloads, bert_layers, gpt2_train, torch_models = map(
    importlib.import_module, ("workloads", "bert_layers", "gpt2_train", "torch_models")
)
LAYERS = list(workloads.LAYER_COUNTS)
SMALL = {"BS": "1", "SEQ_LEN": "32", "CNT": "3"}


def torch_results(layer, inputs, upstream, dtype):
    layer = layer.to(torch_device(), dtype)
    layer.zero_grad()
    inputs = [x.to(torch_device(), dtype if x.is_floating_point() else x.dtype) for x in inputs]
    hidden = inputs[0] = inputs[0].detach().requires_grad_(inputs[0].is_floating_point())
    output = layer(*inputs)
    output.backward(upstream.to(output))
    found = {name: param.grad.clone() for name, param in layer.named_parameters()}
    return {**found, "output": output, **({"input": hidden.grad} if hidden.requires_grad else {})}


def check_gradients(name, dtype):
    """Both sides get the same rounded values, and are judged against a wider type."""
    torch.manual_seed(0)
    narrow = getattr(torch, dtype)
    theirs = torch_models.build_layer(name, 0.0)
    for param in theirs.parameters():
        param.data = (param.data + torch.randn_like(param) * 0.02).to(narrow)
    shapes = workloads.layer_inputs(name)
    inputs = [
        torch.randint(limit, shape) if limit else torch.randn(shape).to(narrow)
        for shape, limit in shapes
    ]

    def tensor(x):
        return Tensor(x.detach().float().numpy(), dtype=dtype if x.is_floating_point() else "int32")

    with Context(DEFAULT_FLOAT=dtype):
        layer, our_inputs = bert_layers.build_layer(name, 0.0), [tensor(x) for x in inputs]
        weights = {key: tensor(param) for key, param in theirs.named_parameters()}
        nn.state.load_state_dict(layer, weights, verbose=False)
        wanted = nn.state.get_state_dict(layer)
        if not shapes[0][1]:
            wanted["input"] = our_inputs[0]
        for each in wanted.values():
            each.requires_grad = True
        output = layer(*our_inputs)
        upstream = torch.randn(output.shape).to(narrow)
        output.backward(tensor(upstream))
        ours = {"output": output, **{key: each.grad for key, each in wanted.items()}}
        Tensor.realize(*ours.values())
    plain = torch_results(theirs, inputs, upstream, narrow)
    wide = torch.float64 if dtype == "float32" else torch.float32
    exact = torch_results(theirs, inputs, upstream, wide)
    assert ours.keys() == exact.keys()
    for key, value in ours.items():
        assert value.dtype.name == dtype
        if key == "key.bias":  # zero but for rounding, so its size is what can be judged
            sizes = [np.linalg.norm(ours[each].numpy()) for each in (key, "query.bias")]
            assert sizes[0] < 32 * torch.finfo(narrow).eps * sizes[1]
        else:
            allowed = 2 * relative_error(plain[key], exact[key]) + torch.finfo(narrow).eps / 4
            if dtype == "float32":  # the order of a long sum alone can cost more than that
                allowed = max(allowed, 2e-6)
            assert relative_error(value, exact[key]) <= allowed, key


@pytest.mark.parametrize("name", LAYERS)
def test_layer_gradients(name, monkeypatch):
    monkeypatch.setenv("BS", "2")
    monkeypatch.setenv("SEQ_LEN", "19")
    check_gradients(name, "bfloat16" if name == "embedding" else "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_gradients_at_the_benchmark_shapes(name, dtype, monkeypatch):
    monkeypatch.setenv("BS", "16")
    monkeypatch.setenv("SEQ_LEN", "512")
    check_gradients(name, dtype)


def test_gpt2_and_its_peer_are_the_same_model():
    sizes = dict(layers=1, dropout=0.0, size=32, heads=2, vocabulary=41, positions=12)
    model, theirs = gpt2_train.GPT2(**sizes), torch_models.GPT2(**sizes)
    params = {
        re.sub(r"parts\.[02]\.", "", name).replace("parts.1", "blocks.0"): param
        for name, param in theirs.named_parameters()
    }
    weights = {name: Tensor(p.detach().numpy()) for name, p in params.items()}
    for weight in nn.state.load_state_dict(model, weights, verbose=False):
        weight.requires_grad = True
    ids, following = np.random.default_rng(0).integers(41, size=(2, 3, 11))
    loss = model(Tensor(ids)).sparse_categorical_crossentropy(Tensor(following)).backward()
    grads = {name: weight.grad for name, weight in nn.state.get_state_dict(model).items()}
    loss.realize(*grads.values())
    (expected := theirs(torch.tensor(ids), torch.tensor(following))).backward()
    assert relative_error(loss, expected) < 1e-5
    for name, param in params.items():
        assert relative_error(grads[name], param.grad) < 1e-4, name


def run(script, *arguments, **settings):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **settings}
    command = [sys.executable, str(script), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def run_reference(tmp_path, **settings):
    source = shared_file("reference/bert_layer_benchmark.py").read_text()
    (script := tmp_path / "benchmark.py").write_text(source.replace("tinygrad", "minigrad"))
    finished = run(script, **settings)
    print(finished.stdout)
    assert finished.returncode == 0, finished.stderr
    assert "Ran 5 tests" in finished.stderr
    assert float(re.search(r"estimated step tm: .*, (\S+) kernels", finished.stdout)[1]) > 96


def test_reference_benchmark_on_the_cpu(tmp_path):
    run_reference(tmp_path, DEV="CPU", **SMALL)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["FLOAT32", "HALF", "BFLOAT16"])
def test_reference_benchmark_at_its_defaults(tmp_path, dtype):
    run_reference(tmp_path, DEV="CUDA", DEFAULT_FLOAT=dtype)


def test_layer_benchmark_counts_the_work_of_one_step(monkeypatch):
    for name, value in {**SMALL, "JITCNT": "3"}.items():
        monkeypatch.setenv(name, value)
    products = 2 * (2 * 32 * 1024 * 1024)  # forward, and the weight's gradient
    assert products < bert_layers.measure("attention_output").operations < 1.5 * products


@pytest.mark.parametrize("setting", [{"BS": "0"}, {"PEER": "jax"}, {"DEFAULT_FLOAT": "HALF,INT"}])
def test_a_bad_setting_is_one_line(setting, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bert_layers.py"])
    monkeypatch.setenv(*next(iter(setting.items())))
    with pytest.raises(SystemExit, match=next(iter(setting))):
        workloads.run_main(bert_layers.main)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["bert_layers", "bert_train", "gpt2_train"])
def test_benchmarks_print_ratios_to_the_peer(script):
    settings = {**SMALL, "LAYERS": "1", "PEER": "torch", "DEV": Device.DEFAULT}
    finished = run(ROOT / "benchmarks" / f"{script}.py", **settings)
    assert finished.returncode == 0, finished.stderr
    assert "ratio" in finished.stdout and "nan" not in finished.stdout
