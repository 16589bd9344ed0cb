"""PyTorch's files: what torch.save writes is read back, and nothing else gets to run."""

import collections
import os
import pickle
import random
import struct
import subprocess
import sys
import time
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from minigrad import GlobalCounters, dtypes
from minigrad.formats import torch_file
from minigrad.formats.lazy_array import CheckpointError
from minigrad.formats.torch_file import read_torch
from minigrad.nn.state import torch_load

formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(path, value, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Rebuilds the archive with `change(name, contents)`; None drops a member."""
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in members.items():
            if contents is not None:
                archive.writestr(name, contents)
    return path


def with_pickle(path, pickled):
    save(path, {"a": torch.ones(4)})
    return rewrite(path, lambda name, old: pickled if name.endswith("data.pkl") else old)


def views():
    base = torch.arange(24.0).reshape(2, 3, 4)
    return collections.OrderedDict(
        whole=base,
        permuted=base.permute(2, 0, 1),
        strided=base[1, ::2, 1:],
        expanded=base[0, 0].expand(3, 4),
        scalar=base[1, 2, 3],
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(torch.ones(2)),
    )


@formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_views_of_shared_storages(tmp_path, zipped, protocol):
    saved = views()
    loaded = torch_load(save(tmp_path / "a.pt", saved, zipped, pickle_protocol=protocol))
    assert list(loaded) == list(saved)
    for name, tensor in saved.items():
        np.testing.assert_array_equal(loaded[name].numpy(), tensor.detach().numpy(), strict=True)


@formats
def test_every_dtype(tmp_path, zipped):
    kinds = [kind for kind in dtypes.all if zipped or kind.kind != "u" or kind.itemsize == 1]
    kinds = [kind for kind in kinds if not kind.is_fp8]  # see test_float8
    saved = {kind.name: torch.tensor([0, 1, 100]).to(getattr(torch, kind.name)) for kind in kinds}
    loaded = torch_load(save(tmp_path / "a.pt", saved, zipped))
    for kind in kinds:
        assert loaded[kind.name].dtype is kind
        assert loaded[kind.name].tolist() == saved[kind.name].tolist()


def test_float8(tmp_path):
    saved = {"a": torch.tensor([0.5, -3.0, 448.0]).to(torch.float8_e4m3fn)[1:]}
    assert torch_load(save(tmp_path / "a.pt", saved))["a"].tolist() == [-3.0, 448.0]


@formats
def test_a_training_checkpoint(tmp_path, zipped):
    layer = torch.nn.Linear(2, 3)
    others = {"epoch": 3, "rate": 0.5, "sizes": [torch.Size([2, 3]), (None, True, "é")], 7: 2**40}
    path = save(tmp_path / "a.pt", {"model": layer.state_dict(), **others}, zipped)
    loaded = torch_load(path)
    assert loaded.pop("model")["bias"].tolist() == layer.bias.tolist()
    assert loaded == others
    np.testing.assert_array_equal(read_torch(path)["weight"][1:], layer.weight.detach()[1:])


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_numpy_scalars_and_the_negation_flag(tmp_path, zipped, protocol):
    x = torch.tensor([2.0, -3.0])
    scores = [np.float64(0.25), np.float32(-1.5), np.float16(3), np.int64(-7), np.uint8(200)]
    saved = {"x": x, "neg": x._neg_view(), "scores": [*scores, np.True_], np.int64(3): "key"}
    options = dict(pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    torch.save(saved, tmp_path / "a.pt", **options)
    loaded = torch_load(tmp_path / "a.pt")
    assert (loaded["x"].tolist(), loaded["neg"].tolist(), loaded[3]) == ([2, -3], [-2, 3], "key")
    assert repr(loaded["scores"]) == repr(saved["scores"])
    torch.save(np.datetime64("2020"), tmp_path / "b.pt", **options)
    with pytest.raises(CheckpointError, match="dtype"):
        torch_load(tmp_path / "b.pt")


def test_nothing_is_read_until_used(tmp_path):
    path, before = save(tmp_path / "a.pt", {"a": torch.ones(1 << 16)}), GlobalCounters.mem_used
    loaded = torch_load(path)
    assert GlobalCounters.mem_used <= before
    os.truncate(path, 1000)
    with pytest.raises(CheckpointError, match="changed after it was opened"):
        loaded["a"].numpy()


def test_pytorch_is_not_imported(tmp_path):
    code = (
        "import sys; from minigrad.nn.state import torch_load; "
        "print(torch_load(sys.argv[1])['a'].tolist(), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, save(tmp_path / "a.pt", {"a": torch.ones(1)})]
    root = Path(__file__).parents[2]
    assert subprocess.check_output(command, text=True, cwd=root).strip() == "[1.0] False"


@formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_foreign_global_is_refused_and_nothing_runs(tmp_path, zipped, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved = {"a": torch.ones(1), "b": MakesFolder()}
    with pytest.raises(CheckpointError, match=r"names '\w+\.mkdir'"):
        torch_load(save(tmp_path / "a.pt", saved, zipped, pickle_protocol=protocol))
    assert not (tmp_path / "ran").exists()


def described_view(offset, shape, strides, count=4):
    plain = pickle.dumps((offset, shape, strides), 2)[2:-1]
    assert plain[-3:-2] == pickle.TUPLE3
    return (
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n("
        b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuJ" + struct.pack("<i", count) + b"tQ"
    ) + plain[:-3] + b"\x89NtR."  # fmt: skip


def test_a_described_view_is_read(tmp_path):
    path = with_pickle(tmp_path / "a.pt", described_view(1, (2,), (2,)))
    assert torch_load(path).tolist() == [1, 1]


@pytest.mark.parametrize(
    "pickled, cause",
    [
        (described_view(1, (4,), (1,)), "does not fit"),
        (described_view(0, (2, 2), (3, 1)), "does not fit"),
        (described_view(0, (1 << 40,), (0,)), "does not fit"),
        (described_view(0, (0, 1 << 61, 8), (1, 1, 1)), "does not fit"),
        (described_view(3, (2,), (-1,)), "invalid"),
        (described_view(-1, (2,), (1,)), "invalid"),
        (described_view(0, (2, 2), (1,)), "invalid"),
        (described_view(0, (5,), (1,), count=5), "missing or truncated"),
        (b"\x80\x02(ios\nsystem\n.", "uses INST"),
        (b"\x80\x02\x82\x01.", "uses EXT1"),
        (b"\x80\x02}N" + b"2\x86" * 200 + b"Ns.", "uses DUP"),
        (b"\x80\x02}N" + b"q\x00h\x00\x86" * 200 + b"Ns.", "key is a tuple"),
        (b"\x80\x02X\xff\xff\xff\x7fabc.", "expected 2147483647 bytes"),
        (b"\x80\x02" + b"N" * 20_000 + b".", "more than 10,000 instructions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pickle(tmp_path, monkeypatch, pickled, cause):
    monkeypatch.setattr(torch_file, "MAX_INSTRUCTIONS", 10_000)
    with pytest.raises(CheckpointError, match=cause):
        torch_load(with_pickle(tmp_path / "a.pt", pickled))


def test_a_bad_archive(tmp_path):
    def fresh():
        return save(tmp_path / "a.pt", views())

    with pytest.raises(CheckpointError, match="compressed"):
        torch_load(rewrite(fresh(), lambda _, old: old, zipfile.ZIP_DEFLATED))
    with pytest.raises(CheckpointError, match="storage '0' is missing"):
        torch_load(rewrite(fresh(), lambda name, old: None if name.endswith("/0") else old))
    with pytest.raises(CheckpointError, match="little-endian"):
        torch_load(rewrite(fresh(), lambda name, old: b"big" if "byteorder" in name else old))
    with pytest.raises(CheckpointError, match="dictionary of named tensors"):
        read_torch(save(tmp_path / "a.pt", [torch.ones(1)]))


@formats
def test_every_truncation_is_refused(tmp_path, zipped):
    path = save(tmp_path / "a.pt", {"a": torch.ones(3), "b": torch.ones(2)}, zipped)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match="a.pt"):
            read_torch(path)


@formats
def test_damage_gives_arrays_or_one_line_quickly(tmp_path, zipped):
    path, chance = save(tmp_path / "a.pt", views(), zipped), random.Random(0)
    whole, outcomes = path.read_bytes(), collections.Counter()
    tracemalloc.start()
    try:
        for _ in range(int(os.environ.get("FUZZ_ROUNDS", 600))):
            data = bytearray(whole)
            for _ in range(chance.choice([1, 1, 2, 8])):
                at = chance.randrange(len(data))
                patch = chance.choice(
                    [chance.randbytes(1), b"\xff" * 4, b"\0", whole[at // 2 :][:6]]
                )
                data[at : at + chance.choice([len(patch)] * 4 + [0, 9])] = patch
            path.write_bytes(data)
            start = time.process_time()
            try:
                for array in read_torch(path).values():
                    assert np.array(array).shape == array.shape
                outcomes["read"] += 1
            except CheckpointError as error:
                assert "\n" not in str(error) and len(str(error)) < 600
                outcomes["refused"] += 1
            assert time.process_time() - start < 2
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    assert outcomes["read"] and outcomes["refused"]
