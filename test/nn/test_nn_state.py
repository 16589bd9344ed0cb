"""State dicts and safetensors files."""

import collections
import copy
import dataclasses
import json
import os
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch

from minigrad import GlobalCounters, Tensor, TinyJit, dtypes, nn
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.safetensors_file import read_safetensors
from minigrad.nn.state import get_state_dict, safe_load, safe_load_metadata, safe_save


def load(model, state, **settings):
    return nn.state.load_state_dict(model, state, verbose=False, **settings)


def test_paths_through_containers_slots_and_cycles():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        held: Tensor

    layer = nn.Linear(2, 2)
    layer.parts = [{"a": Tensor(1), "up": layer}, collections.namedtuple("P", "x")(Tensor(2))]
    layer.slotted, layer.library, layer.step = Slotted(layer.weight), np, TinyJit(layer)
    names = ["weight", "bias", "parts.0.a", "parts.1.x", "slotted.held"]
    assert list(get_state_dict(layer, "m.")) == [f"m.{name}" for name in names]


@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize("from_file", [False, True])
def test_loading_does_not_alias(tmp_path, in_use, from_file):
    state = {"w": Tensor([1.0, 2.0])}
    if from_file:
        safe_save(state, tmp_path / "w")
        state = safe_load(tmp_path / "w")
    first, second = ({"w": Tensor([0.0, 0.0]) if in_use else Tensor.zeros(2)} for _ in range(2))
    load(first, state)
    load(second, state)
    first["w"].assign([5.0, 5.0]).realize()
    assert second["w"].tolist() == state["w"].tolist() == [1, 2]
    state["w"].assign([7.0, 7.0]).realize()
    assert second["w"].tolist() == [1, 2]


def test_a_captured_step_sees_loaded_weights_of_any_dtype():
    model = {"w": Tensor([1.0, 2.0])}
    step = TinyJit(lambda x: x * model["w"])
    for dtype in (dtypes.float32, dtypes.float32, dtypes.float16):
        for value in (3.0, 4.0, 5.0):
            load(model, {"w": Tensor([value, 1.0], dtype=dtype)})
            assert step(Tensor([2.0, 2.0])).tolist() == [2 * value, 2]


def test_jitted_layers_and_deques_are_looked_into():
    model = {"body": TinyJit(nn.Linear(2, 2, False)), "rest": collections.deque([Tensor([1.0])])}
    for _ in range(3):
        model["body"](Tensor.ones(2))
    assert list(get_state_dict(model)) == ["body.fxn.weight", "rest.0"]


def test_a_model_can_swap_its_own_tensors():
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    load(model, {"a": model["b"], "b": model["a"]})
    assert (model["a"].item(), model["b"].item()) == (2, 1)


@pytest.mark.parametrize(
    "second, error", [({}, KeyError), ({"b": Tensor.ones(3)}, ValueError), ({"b": 1}, TypeError)]
)
def test_an_error_changes_nothing(second, error):
    model, state = {"a": Tensor([1.0]), "b": Tensor([2.0])}, {"a": Tensor([9.0]), **second}
    with pytest.raises(error, match=r"\bb\b"):
        load(model, state, consume=True)
    assert model["a"].item() == 1 and "a" in state


def test_a_path_or_a_model_is_no_state_dict(tmp_path):
    with pytest.raises(TypeError, match="got a str.*safe_load"):
        load(nn.Linear(1, 1), "model.safetensors", strict=False)
    with pytest.raises(TypeError, match="got a Linear.*get_state_dict"):
        safe_save(nn.Linear(1, 1), tmp_path / "model.safetensors")


def test_tied_names_strict_and_consume():
    shared = Tensor.zeros(1)
    model, state = {"a": shared, "b": shared, "c": Tensor([3.0])}, {"b": Tensor([1.0]), "z": 0}
    assert len(load(model, state, strict=False, consume=True)) == 1
    assert (model["a"].item(), model["c"].item(), list(state)) == (1, 3, ["z"])
    load(model, {"a": Tensor([2.0]), "c": Tensor([4.0])})
    assert model["b"].item() == 2


class Tied:
    def __init__(self):
        self.views = []  # found before their base
        self.weight = Tensor.randn(4, 2)
        self.views += [self.weight.T, self.weight.chunk(2)[1]]


def loaded(dtype):
    load(model := Tied(), {name: t.cast(dtype) for name, t in get_state_dict(Tied()).items()})
    return model


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    "make", [Tied, lambda: loaded("float32"), lambda: loaded("half"), lambda: copy.deepcopy(Tied())]
)
def test_tied_views_stay_tied_and_train(make, dtype):
    model = make()
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), 0.25)
    trainer = nn.training.Trainer(optimizer, dtype=dtype, loss_scale=False)
    start = model.weight.numpy()
    step = TinyJit(lambda: trainer.step(model.views[0].sum() + model.views[1].sum()))
    with Tensor.train():
        for _ in range(4):
            step()
    weight = model.weight.numpy()
    np.testing.assert_allclose(start - weight, [[1, 1], [1, 1], [2, 2], [2, 2]], atol=0.04)
    assert [view.tolist() for view in model.views] == [weight.T.tolist(), weight[2:].tolist()]


def test_ties_survive_partial_and_inexact_loads_and_a_copy_with_the_optimizer():
    def is_tied(model):
        model.weight.assign(model.weight + 1)
        return model.views[0].tolist() == model.weight.T.tolist()

    load(model := Tied(), {"weight": Tensor.randn(4, 2)}, strict=False)
    assert is_tied(model)
    optimizer = nn.optim.SGD(nn.state.get_parameters(model))
    load(
        model,
        {name: t.detach() + Tensor.rand(1) / 1e4 for name, t in get_state_dict(model).items()},
    )
    assert is_tied(model)
    model, optimizer = copy.deepcopy((model, optimizer))
    nn.training.Trainer(optimizer, dtype="bfloat16")
    assert is_tied(model)


def test_a_view_that_was_saved_apart_from_its_base_keeps_its_own_values():
    model = Tied()
    state = {name: Tensor.randn(*t.shape) for name, t in get_state_dict(model).items()}
    load(model, state)
    assert all(t.tolist() == state[name].tolist() for name, t in get_state_dict(model).items())


def test_loading_from_a_file_is_lazy_and_makes_no_copy(tmp_path):
    safe_save({"w": np.ones(1000, np.float32)}, tmp_path / "w")
    GlobalCounters.reset()
    before, state, model = GlobalCounters.mem_used, safe_load(tmp_path / "w"), [Tensor.zeros(1000)]
    assert GlobalCounters.mem_used <= before
    load(model, {"0": state["w"]})
    assert GlobalCounters.kernel_count == 0 and GlobalCounters.mem_used <= before + 4000
    assert model[0].tolist() == [1] * 1000


def test_files_agree_with_the_safetensors_library(tmp_path):
    kinds = [kind for kind in dtypes.all if not kind.is_fp8]
    theirs = {d.name: torch.arange(3).to(getattr(torch, d.name)) for d in kinds}
    theirs.update({"scalar é": torch.tensor(torch.inf), "empty": torch.zeros(0, 3)})
    safetensors.torch.save_file(theirs, path := tmp_path / "file")
    safe_save(safe_load(path), path, {"text": "a", "number": 3})  # over the file being read
    again = safetensors.torch.load_file(path)
    assert {k: (v.dtype, v.shape, v.tolist()) for k, v in again.items()} == {
        k: (v.dtype, v.shape, v.tolist()) for k, v in theirs.items()
    }
    raw, start, header = safe_load_metadata(path)
    assert header["__metadata__"] == {"text": "a", "number": "3"}
    assert start % 8 == 0 and raw.shape == (path.stat().st_size,)


def write(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype="U8", shape=(2,), span=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


def test_unaligned_data_float8_and_slices(tmp_path):
    header = {"a": entry("F8_E4M3", (1,), (0, 1)), "b": entry("F32", (2, 2), (1, 17))}
    path = write(tmp_path / "f", header, b"\x3c" + np.float32([1, 2, 3, 4]).tobytes())
    assert {k: v.tolist() for k, v in safe_load(path).items()} == {
        "a": [1.5],
        "b": [[1, 2], [3, 4]],
    }
    assert read_safetensors(path)["b"][:, 1].tensor(dtypes.half).tolist() == [2, 4]


@pytest.mark.parametrize(
    "header, size, complaint",
    [
        ({"a": entry()}, 1, "cut short"),
        ({"a": entry()}, 3, "left over"),
        ({"a": entry(span=(1, 3))}, 3, "gap"),
        ({"a": entry(), "b": entry(span=(1, 3))}, 3, "overlaps"),
        ({"a": entry(dtype="F4")}, 2, "F4"),
        ({"a": entry(shape=(3,))}, 2, "3 bytes"),
        ({"a": entry(shape=(-1, -2))}, 2, "shape"),
        ({"a": entry(shape=(True, 2.0))}, 2, "shape"),
        ({"a": entry(shape=(1,) * 99 + (2,))}, 2, "32 sizes"),
        ({"a": entry(shape=(0, 2**63), span=(0, 0))}, 0, "large"),
        ({"a": entry(span=(2,))}, 2, "data_offsets"),
        ({"a": None}, 0, "not an object"),
        ({"__metadata__": {"a": 1}}, 0, "strings"),
        (b'{"a": 1, "a": 1}', 0, "twice"),
        (b"[]", 0, "JSON object"),
        (b'{"a":' + b"[" * 100_000, 0, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_refused(tmp_path, header, size, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        safe_load(write(tmp_path / "f", header, bytes(size)))


def test_other_kinds_of_file_are_refused(tmp_path):
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "huge").write_bytes(b"\xff" * 8)
    os.mkfifo(tmp_path / "pipe")
    for name, complaint in (("lfs", "git lfs"), ("huge", "limit"), ("pipe", "regular")):
        with pytest.raises(CheckpointError, match=complaint):
            safe_load(tmp_path / name)


def test_fuzzed_files_load_or_give_a_clear_error(tmp_path):
    path, random, loaded = tmp_path / "f", np.random.default_rng(0), 0
    safe_save({"a": np.ones((2, 3), np.float16), "b": np.array(True)}, path, {"k": "v"})
    good, pieces = path.read_bytes(), [*(bytes([b]) for b in b'0129-.e,:[]{}"\\\0\xff'), b"9" * 30]
    for _ in range(1500):
        at, piece = random.integers(len(good)), pieces[random.integers(len(pieces))]
        damaged = good[:at] + piece + good[at + random.choice([0, 1, 1, 5, 999]) :]
        if at >= 8 and random.random() < 0.7:  # keep the length right, to get past the first check
            length = int.from_bytes(good[:8], "little") + len(damaged) - len(good)
            damaged = max(length, 0).to_bytes(8, "little") + damaged[8:]
        path.write_bytes(damaged)
        try:
            assert sum(array.read().nbytes for array in read_safetensors(path).values()) <= 43
            loaded += 1
        except CheckpointError as error:
            assert str(path) in str(error)
    assert 0 < loaded < 750


def test_a_file_that_shrinks_after_opening_is_an_error(tmp_path):
    safe_save({"a": np.ones(10_000, np.float32)}, path := tmp_path / "f")
    tensor = safe_load(path)["a"]
    os.truncate(path, 100)
    with pytest.raises(CheckpointError, match="changed"):
        tensor.numpy()


def test_a_failed_save_keeps_the_old_file(tmp_path):
    safe_save({"a": Tensor([1])}, path := tmp_path / "f")
    with pytest.raises(ZeroDivisionError):
        safe_save({"a": Tensor([2]), "b": LazyArray(np.dtype("u1"), (1,), lambda: 1 / 0)}, path)
    assert safe_load(path)["a"].tolist() == [1] and os.listdir(tmp_path) == ["f"]


def test_readers_take_a_files_bytes(tmp_path):
    weights = {"w": torch.arange(3.0)}
    safetensors.torch.save_file(weights, tmp_path / "safe")
    torch.save(weights, tmp_path / "pickled")
    with tarfile.open(tmp_path / "both.tar", "w") as archive:
        for name in ("safe", "pickled"):
            archive.add(tmp_path / name, name)
    files = nn.state.tar_extract(tmp_path / "both.tar")
    assert safe_load(files["safe"])["w"].tolist() == [0, 1, 2]
    assert nn.state.torch_load(files["pickled"])["w"].tolist() == [0, 1, 2]
    with pytest.raises(CheckpointError, match="as a tar archive"):
        nn.state.tar_extract(Tensor((tmp_path / "both.tar").read_bytes()[:1600]))


def test_a_damaged_archive_is_read_or_refused():
    member, generator, refused = tarfile.TarInfo("a"), np.random.default_rng(0), 0
    for size in (5, -512, 2**60):
        member.size = size
        for member.type in (b"0", b"1", b"5", b"L", b"S", b"x", b"g"):
            header = member.tobuf(tarfile.GNU_FORMAT)
            data = tarfile.TarInfo("b").tobuf() + header + generator.bytes(512) + bytes(1024)
            try:
                files = nn.state.tar_extract(Tensor(data))
            except CheckpointError:
                refused += 1
            else:
                assert all(each.numel() <= 5 for each in files.values())
    assert refused >= 2
