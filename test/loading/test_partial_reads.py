"""A part of a stored matrix keeps its values, and only its bytes are read."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from support.gguf_models import llama_as_gguf
from support.llama import edit_json, reference_model, save_as_meta
from support.quant import (  # noqa: F401
    BLOCK_TYPES,
    awq_layer,
    gguf_blocks,
    gptq_layer,
    normal,
    uncompiled,
    values,
    write_gguf,
)
from test_llama_checkpoint import save_as_bin

from extra.loading.arrays import separate_pairs
from extra.loading.quantized import join_layers
from extra.models.llama import LlamaForCausalLM
from minigrad import Tensor, distributed
from minigrad.formats import lazy_array
from minigrad.formats.gguf_file import read_gguf
from minigrad.formats.lazy_array import CheckpointError, OpenFile
from minigrad.formats.safetensors_file import read_safetensors, safe_save
from minigrad.formats.torch_file import read_torch
from minigrad.nn.state import get_state_dict
from minigrad.quant import FP8Config, HqqConfig, NF4Config, RoundingConfig, from_gptq

pytestmark = pytest.mark.usefixtures("uncompiled")
load = LlamaForCausalLM.from_pretrained


@pytest.fixture
def bytes_read(monkeypatch):
    """Counts the bytes, past the headers, that arrays have been laid over since it last did.

    Files are mapped, so a mapping counts whole unless all that is kept of it is a strided view.
    """
    spans, mapping, view = [], OpenFile.bytes, lazy_array._view

    def mapped(file, start, count):
        if start > 8:
            spans.append((file, start, (count,), (1,)))
        return mapping(file, start, count)

    def viewed(*arguments):
        array = view(*arguments)
        spans[-1] = (*spans[-1][:2], (*array.shape, array.itemsize), (*array.strides, 1))
        return array

    def count():
        seen = defaultdict(lambda: np.zeros(file.size, bool))
        for file, start, shape, strides in spans:
            np.ndarray(shape, bool, seen[file.path], start, strides)[...] = True
        spans.clear()
        return sum(int(each.sum()) for each in seen.values())

    monkeypatch.setattr(OpenFile, "bytes", mapped)
    monkeypatch.setattr(lazy_array, "_view", viewed)
    return count


def check_run(array, whole, axis, start, stop):
    part = array.run(axis, range(start, stop)).tensor("float32")
    np.testing.assert_array_equal(values(part), whole.take(range(start, stop), axis))
    return part


def words(start, stop, bits):
    return -(-stop * bits // 32) - start * bits // 32


def stored_layer(folder, tensors, **settings):
    safe_save({f"layer.{name}": each for name, each in tensors.items()}, folder / "w.safetensors")
    return join_layers(read_safetensors(folder / "w.safetensors"), settings)["layer.weight"]


def stored_gptq(folder, tensors, bits, size, form="gptq"):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": form}
    return stored_layer(folder, tensors, **settings)


@pytest.mark.parametrize("form", ["gptq", "gptq_v2", "gptqmodel"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_is_cut_through_its_words(bits, form, tmp_path, bytes_read):
    borrows = form == "gptqmodel" and bits != 3
    version, zeros = (1, None) if form != "gptq_v2" and not borrows else (2, [3, 0, 1, 2, 0])
    tensors, whole = gptq_layer(64, 96, bits, 10, version=version, zeros=zeros)
    if borrows:
        tensors["qzeros"] = tensors["qzeros"] - np.int32(0xFFFFFFFF // (2**bits - 1))
    array = stored_gptq(tmp_path, tensors, bits, 10, form)
    assert bytes_read() == tensors["g_idx"].nbytes
    for start, stop in ((0, 11), (11, 22), (21, 64)):
        check_run(array, whole, 0, start, stop)
        rows = stop - start
        assert bytes_read() == rows * (12 * bits + 20) + 10 * 4 * words(start, stop, bits)
    for start, stop in ((0, 10), (10, 50), (50, 90), (90, 96)):
        check_run(array, whole, 1, start, stop)
        groups = -(-(stop - start) // 10)
        assert bytes_read() == 64 * 4 * words(start, stop, bits) + groups * (128 + 8 * bits)
    with pytest.raises(ValueError, match="row groups of size 10 cannot be cut to columns 0 to 47"):
        array.run(1, range(48))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_act_order_is_cut_only_between_rows(bits, tmp_path, bytes_read):
    tensors, whole = gptq_layer(64, 96, bits, 40, shuffled=True)
    array = stored_gptq(tmp_path, tensors, bits, 40)
    check_run(array, whole, 0, 13, 35)
    assert bytes_read() == 96 * 4 + 22 * (12 * bits + 6) + 3 * 4 * words(13, 35, bits)
    with pytest.raises(ValueError, match="act-order groups"):
        array.run(1, range(40))
    safe_save({"w": from_gptq(**tensors, bits=bits)}, tmp_path / "own.safetensors")
    check_run(read_safetensors(tmp_path / "own.safetensors")["w"], whole, 0, 13, 35)


def test_a_group_that_is_a_whole_row_is_cut_anywhere(tmp_path):
    tensors, whole = gptq_layer(32, 96, 3, 96)
    del tensors["g_idx"]
    array = stored_gptq(tmp_path, tensors, 3, -1)
    check_run(array, whole, 1, 7, 43)
    check_run(array.run(1, range(7, 43)).run(0, range(5, 9)), whole[5:9, 7:43], 1, 3, 20)


def test_bad_scales_are_named_by_whoever_reads_them(tmp_path):
    tensors, whole = gptq_layer(32, 64)
    tensors["scales"][0, 20] = np.inf
    array = stored_gptq(tmp_path, tensors, 4, 32)
    check_run(array, whole, 0, 0, 16)
    with pytest.raises(CheckpointError, match="layer.scales must be finite"):
        array.run(0, range(16, 32)).tensor()


def test_awq_is_cut_through_its_words(tmp_path, bytes_read):
    tensors, whole = awq_layer(32, 96, 12)
    array = stored_layer(tmp_path, tensors, quant_method="awq", bits=4, group_size=12)
    for start, stop in ((0, 3), (3, 18), (16, 32)):
        check_run(array, whole, 0, start, stop)
        assert bytes_read() == (96 + 8) * 4 * words(start, stop, 4) + 8 * 2 * (stop - start)
    check_run(array, whole, 1, 12, 60)
    assert bytes_read() == 48 * 16 + 4 * (16 + 64)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_gguf_is_cut_through_its_blocks(name, tmp_path, bytes_read):
    blocks, _ = gguf_blocks(name, 6, 768)
    entry = read_gguf(write_gguf(tmp_path / "a.gguf", {"w": (name, blocks)}))[1]["w"]
    array, size = entry.array(), entry.block.weights
    whole, shared = array.read(), 4 * len(entry.block.levels)
    nbytes = array.tensor().nbytes() - shared
    assert bytes_read() == blocks.nbytes
    assert check_run(array, whole, 0, 1, 4).nbytes() == nbytes // 2 + shared
    assert bytes_read() == blocks.nbytes // 2
    for start, stop in ((256, 768), (384, 768), (0, 384), (96, 288), (288, 320)):
        part = check_run(array, whole, 1, start, stop)
        assert bytes_read() == 6 * entry.block.nbytes * (-(-stop // size) - start // size)
        room = 1.3 if name == "Q2_K" else 1.2  # a cut block's two steps are repeated
        assert part.nbytes() - shared < room * nbytes * (stop - start) / 768
    with pytest.raises(ValueError, match="cannot be cut to columns 8 to 63"):
        array.run(1, range(8, 64))


def stored(folder, config, *shape):
    whole = config.quantize(Tensor(normal(*shape))).realize()
    safe_save({"w": whole}, folder / "w.safetensors")
    return read_safetensors(folder / "w.safetensors")["w"], values(whole)


@pytest.mark.parametrize(
    "config",
    [
        RoundingConfig(5, 16),
        RoundingConfig(8, None, "symmetric"),
        RoundingConfig(2, 8, axis=0),
        HqqConfig(group_size=16, quant_scale=True),
        HqqConfig(3, 16, axis=1, offload_meta=True),
        NF4Config(16),
        FP8Config(),
    ],
)
def test_our_own_format_is_cut_with_its_tables(config, tmp_path):
    array, whole = stored(tmp_path, config, 64, 96)
    for axis, start, stop in ((0, 0, 32), (0, 48, 64), (1, 0, 48), (1, 48, 96), (1, 32, 64)):
        check_run(array, whole, axis, start, stop)


def test_groups_that_cross_rows_are_cut_only_between_them(tmp_path):
    array, whole = stored(tmp_path, HqqConfig(group_size=16, axis=1), 8, 24)
    check_run(array, whole, 0, 4, 8)
    for axis, kept in ((1, range(12)), (0, range(3))):
        with pytest.raises(ValueError, match="flat groups of size 16 cannot be cut"):
            array.run(axis, kept)
    array, _ = stored(tmp_path, HqqConfig(group_size=8), 32, 24)
    with pytest.raises(ValueError, match="strided groups of size 8 cannot be cut to rows 2 to 5"):
        array.run(0, range(2, 6))


def test_views_and_paired_rows_of_a_torch_file(tmp_path, bytes_read):
    whole = torch.tensor(normal(9, 16))[2:].T
    torch.save({"w": whole}, tmp_path / "w.pth")
    array = read_torch(tmp_path / "w.pth")["w"]
    part = array.run(1, range(2, 5)).run(0, range(3, 9))
    np.testing.assert_array_equal(part.read(), whole[3:9, 2:5])
    assert bytes_read() == 4 * 3 * 6
    part = separate_pairs(array, 4).run(1, range(2, 5)).run(0, range(5, 9))
    np.testing.assert_array_equal(part.read(), whole[[6, 5, 7, 8], 2:5])
    assert bytes_read() == 4 * 3 * 8
    with pytest.raises(IndexError, match="not a run along axis 1"):
        array.run(1, range(5, 8))


def small(**settings):
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4}
    return reference_model(**{**shape, "num_hidden_layers": 1, "vocab_size": 128, **settings})


def save_packed(folder, make, **settings):
    model, tensors = small(), {}
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config={"group_size": 32, **settings})
    for seed, (name, weight) in enumerate(model.state_dict().items()):
        parts = make(*weight.shape, seed)[0] if "proj" in name else {"weight": weight.numpy()}
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    safe_save(tensors, folder / "model.safetensors")


def save_own(folder):
    small().save_pretrained(folder)
    load(folder, quant="rtn5:g32").save_pretrained(folder)


LAYOUTS = {
    "safetensors": lambda folder: small().save_pretrained(folder, max_shard_size="100KB"),
    "bin": lambda folder: save_as_bin(small(), folder, 3),
    "tied bin": lambda folder: save_as_bin(small(tie_word_embeddings=True), folder, 1),
    "meta": lambda folder: save_as_meta(small(), folder, 1, hidden_dim=128),
    "meta shards": lambda folder: save_as_meta(small(), folder, 2, hidden_dim=128),
    "llama 3 shards": lambda folder: save_as_meta(small(), folder, 4, 0, hidden_dim=128),
    "minigrad": save_own,
    "gptq": lambda folder: save_packed(
        folder, lambda n, k, seed: gptq_layer(n, k, 2, seed=seed), bits=2
    ),
    "act-order": lambda folder: save_packed(
        folder, lambda n, k, seed: gptq_layer(n, k, shuffled=True, seed=seed), bits=4
    ),
    "awq": lambda folder: save_packed(
        folder, lambda n, k, seed: awq_layer(n, k, seed=seed), bits=4, quant_method="awq"
    ),
    "float gguf": lambda folder: llama_as_gguf(folder / "m.gguf", small()),
    "gguf": lambda folder: llama_as_gguf(folder / "m.gguf", small(hidden_size=256), "Q5_1"),
}


def weights_of(folder, group=None):
    state = get_state_dict(load(folder, dtype="float32", group=group))
    return {name: weight.numpy() for name, weight in state.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_reads_its_share_of_a_checkpoint_and_no_more(layout, tmp_path, bytes_read):
    LAYOUTS[layout](tmp_path)
    bytes_read()
    whole, total = weights_of(tmp_path), bytes_read()
    repeated = sum(weight.nbytes for weight in whole.values() if weight.ndim == 1)
    repeated += 7 * 128 * 4 * (layout in ("gptq", "act-order"))  # each g_idx
    for ranks in (2, 4):
        shards = []
        for rank in range(ranks):
            shards.append(weights_of(tmp_path, distributed.Group(rank, ranks, "CPU", "mpi")))
            assert bytes_read() == repeated + (total - repeated) / ranks
        for name, weight in whole.items():
            parts = [shard[name] for shard in shards]
            joined = (
                np.concatenate(parts, int(len(parts[0]) == len(weight)))
                if weight.ndim == 2
                else parts[-1]
            )
            np.testing.assert_array_equal(joined, weight, name)


def test_groups_that_straddle_ranks_are_refused_before_any_weight_is_read(tmp_path, bytes_read):
    llama_as_gguf(tmp_path / "m.gguf", small(hidden_size=256, intermediate_size=96), "Q4_0")
    for rank in range(2):
        with pytest.raises(ValueError, match="down_proj: the group size 32 does not divide the 48"):
            load(tmp_path, group=distributed.Group(rank, 2, "CPU", "mpi"))
    assert bytes_read() == 0
