"""The benchmarks of images, sorts and scans run, and time the same work as their peers."""

import importlib

import numpy as np
import pytest
import torch
from support.bert import relative_error

from minigrad import Context, Tensor, nn
from minigrad.tensor import convolution, spatial

operations, resnet_train, torch_models, workloads = map(
    importlib.import_module, ("operations", "resnet_train", "torch_models", "workloads")
)


def test_the_blocks_are_resnet_50s():
    with torch.device("meta"):
        model = torch_models.ResNet(workloads.resnet_blocks(), workloads.CLASSES)
    assert sum(param.numel() for param in model.parameters()) == 25_557_032


@pytest.mark.parametrize("channels_last", [False, True])
def test_resnet_and_its_peer_are_the_same_model(channels_last, monkeypatch):
    for module in (convolution, spatial):
        monkeypatch.setattr(module, "on_gpu", lambda x: channels_last)
    blocks, random = [(8, 8, 1), (32, 8, 1), (32, 16, 2)], np.random.default_rng(0)
    images, labels = random.standard_normal((4, 3, 38, 38), "f"), random.integers(9, size=4)
    theirs = torch_models.ResNet(blocks, workloads.CLASSES)
    (expected := theirs(torch.tensor(images), torch.tensor(labels))).backward()
    with Context(DEV="NUMPY"), Tensor.train():
        state = nn.state.get_state_dict(model := resnet_train.ResNet(blocks))
        for name, param in theirs.named_parameters():
            state[name].replace(Tensor(param.detach().numpy())).requires_grad = True
        loss = model(Tensor(images)).sparse_categorical_crossentropy(Tensor(labels)).backward()
        loss.realize(*(state[name].grad for name, _ in theirs.named_parameters()))
    assert relative_error(loss, expected) < 1e-5
    for name, param in theirs.named_parameters():
        assert relative_error(state[name].grad, param.grad) < 1e-3, name
    for name, running in theirs.named_buffers():
        np.testing.assert_allclose(state[name].numpy(), running.numpy(), 1e-4, 1e-6, err_msg=name)


@pytest.mark.slow
def test_operations_are_printed_beside_the_peers(monkeypatch, capsys):
    for name, value in dict(SHRINK="16", CNT="1", PEER="torch", ONLY="x1000|max pool").items():
        monkeypatch.setenv(name, value)
    with Context(DEV="CPU"):
        assert operations.main()
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 2 and all(float(row.split()[-1]) > 0 for row in rows)
