"""What the tests of quantization share: data, and NumPy versions of the formats."""

import numpy as np
import pytest

from minigrad import Context, Device, Tensor, dtypes, nn

BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()


@pytest.fixture
def uncompiled():
    """For tests of algorithms and files, whose time on a CPU would all go to the C compiler."""
    with Context(DEV="NUMPY" if Device.DEFAULT == "CPU" else Device.DEFAULT):
        yield


@pytest.fixture
def on_the_host(monkeypatch):
    """For exact FP8 references. A GPU's sums are short, and move the next layer's rounding."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with Context(DEV="NUMPY"):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def values(weight):
    return weight.dequantize(dtypes.float32).numpy()


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = weight if isinstance(weight, Tensor) else Tensor(weight)
    return layer


def bit_stream(codes, bits):
    """Each column as int32 words, lowest bit first."""
    spelled = (codes.T[:, :, None] >> np.arange(bits)) & 1
    packed = np.packbits(spelled.reshape(len(spelled), -1).astype(np.uint8), 1, bitorder="little")
    return np.ascontiguousarray(packed.view(np.int32).T)


def gptq_layer(outputs, inputs, bits=4, size=32, shuffled=False, version=1, seed=0, zeros=None):
    """A random layer's tensors, and the weight that they stand for."""
    random, count = np.random.default_rng(seed), -(-inputs // size)
    codes = random.integers(0, 1 << bits, (inputs, outputs))
    drawn = random.integers(1, 1 << bits, (count, outputs))
    zeros = drawn if zeros is None else np.resize(zeros, drawn.shape)
    scales = (random.uniform(1, 3, (count, outputs)) / inputs**0.5 / 2**bits).astype(np.float16)
    groups = np.arange(inputs, dtype=np.int32) // size
    groups = random.permutation(groups) if shuffled else groups
    tensors = {
        "qweight": bit_stream(codes, bits),
        "qzeros": np.ascontiguousarray(bit_stream(zeros.T - (version == 1), bits).T),
        "scales": scales,
        "g_idx": groups,
    }
    return tensors, (scales[groups] * (codes - zeros[groups])).T.astype(np.float32)


def awq_layer(outputs, inputs, size=32, seed=0):
    random, count = np.random.default_rng(seed), inputs // size
    codes, zeros = (random.integers(0, 16, (rows, outputs)) for rows in (inputs, count))
    scales = (random.uniform(1, 3, (count, outputs)) / inputs**0.5 / 16).astype(np.float16)

    def words(matrix):
        mixed = matrix.reshape(len(matrix), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]]
        return np.ascontiguousarray(bit_stream(mixed.reshape(matrix.shape).T, 4).T)

    weight = scales.repeat(size, 0) * (codes - zeros.repeat(size, 0))
    tensors = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales}
    return tensors, weight.T.astype(np.float32)


def gguf_blocks(name, outputs, inputs, seed=0):
    """Random bytes of a block type, with half-precision fields of a sensible size."""
    import gguf

    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (outputs * inputs // weights, nbytes), np.uint8)
    halves = {"Q2_K": [40, 41], "Q3_K": [54], "Q6_K": [104]}.get(name, [0, 1])
    halves = [0] if name.endswith("_0") or name.startswith("I") else halves
    size = (
        2.0 ** -(int(name[1]) if name[0] == "Q" else 8) / inputs**0.5 / (32 if weights > 32 else 1)
    )
    if name == "MXFP4":
        blocks[:, 0] = random.integers(119, 123, len(blocks))
    else:
        blocks.view(np.float16)[:, halves] = random.uniform(
            size, 2 * size, (len(blocks), len(halves))
        )
    blocks = blocks.reshape(outputs, -1)
    return blocks, gguf.dequantize(blocks, kind)


def write_gguf(path, tensors, metadata=(), architecture="llama"):
    """`tensors` are arrays, or pairs of a block type's name and its bytes."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
