"""Every configuration of every skeleton is forced at small, ragged sizes.

The compiler prefers most of them only at sizes that no quick test has. A case here is run once for
each option of the decisions that it names, and the last test fails if full-size work is offered an
option that no case is.
"""

import dataclasses
import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import pytest
from support.emulator import A100, H100, Emulator, targeting, unfilled
from sweep import operations
from sweep.families import SHARES
from sweep.trial import Trial

from minigrad import Context, Device, Tensor, Variable
from minigrad.engine.realize import Schedule
from minigrad.ir.interpreter import evaluate
from minigrad.ir.ops import Op
from minigrad.quant.api import to_config

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest element


class Case(NamedTuple):
    device: str
    decisions: str  # a pattern for their names
    function: object
    sizes: tuple
    dtype: str
    every: int  # only so many-th options are run
    settings: dict
    form: object  # of its indexed dots, whatever else is tried


CASES = {}


def case(device, decisions, *sizes, dtype="float16", every=1, form=None, **settings):
    def register(function):
        name = "-".join(map(str, (device, function.__name__, *sizes, dtype, *settings.values())))
        CASES[name] = Case(device, decisions, function, sizes, dtype, every, settings, form)
        return function

    return register


def with_gradients(new, output, *inputs):
    return [output, *output.gradient(*inputs, gradient=new(*output.shape))]


# 320 and 192 columns: the pieces of a tile's epilogue divide them, and the tile does not.
@case("GPU", "dot", 136, 320, 72, "nt")
@case("GPU", "dot", 300, 24, 72, "nt", every=4)
@case("GPU", "dot", 136, 192, 200, "tn", dtype="bfloat16", every=3)
@case("GPU", "dot", 200, 328, 40, "tn", every=8)
@case("GPU", "dot", 131, 77, 267, "nn")
@case("GPU", "dot", 5, 77, 1096, "nt", every=7)
@case("GPU", "dot", 11, 40, 1152, "nt", dtype="bfloat16", every=7)
@case("GPU", "dot", 72, 96, 136, "nt", dtype="float32")
@case("GPU", "dot", 136, 320, 36, "nt", dtype="float32", every=6, ALLOW_TF32=1)
@case("GPU", "seats", 200, 328, 72, "nt")
@case("GPU", "split K", 19, 24, 768 * 3, "nt")
@case("GPU", "split K", 19, 24, 5992, "nn")
@case("GPU", "split K", 24, 40, 1357, "tn", dtype="bfloat16")
@case("CPU", "dot", 13, 53, 149, "nt", dtype="float32")
@case("CPU", "dot", 37, 48, 401, "tn")
def dot(new, rows, columns, depth, layout):
    x = new(rows, depth) if layout[0] == "n" else new(depth, rows).T
    weight = new(depth, columns) if layout[1] == "n" else new(columns, depth).T
    return [x @ weight + new(columns) * new(rows, columns)]


@case("GPU", "dot", 136, 200, 72, 8, every=5)
@case("GPU", "dot", 40, 72, 136, 16, dtype="bfloat16", every=7)
def sum_of_dots(new, rows, columns, depth, rank):
    """One kernel, whose terms differ in depth and in how their operands lie."""
    large = new(rows, depth) @ new(columns, depth).T + new(columns)
    return [large + new(rows, rank) @ new(rank, columns) + new(24, rows).T @ new(columns, 24).T]


@case("GPU", "dot", 5, 40, 384, every=9)
def few_rows(new, rows, columns, depth):
    """Of a run-time number, with their heads joined as after attention, for a batch of matrices."""
    used = Variable("rows", 1, rows + 2).bind(rows)
    x = new(depth // 96, rows + 2, 96)[:, :used].transpose(0, 1).reshape(-1, depth)
    return [x @ new(2, columns, depth).transpose(1, 2) + new(columns)]


@case("GPU", "dot", 70, 40, 24, dtype="float32")
def broadcast_operands(new, rows, columns, depth):
    """A batch, of operands that are broadcast along it."""
    ramp = Tensor.arange(depth).cast(new(1).dtype) / 16 + 1
    return [ramp.expand(3, rows, depth) @ ramp[:, None].expand(3, depth, columns) * new(columns)]


@case("GPU", "dot", 2, 9, 16, False, every=6)
@case("GPU", "dot", 3, 7, 24, True, dtype="bfloat16", every=4)
def windows(new, batch, side, channels, transposed):
    """A convolution's operand, and that of its weight's gradient: in runs, but no matrix."""
    padded = new(batch, side, side + 1, channels).pad((0, 0, 1, 1, 1, 1))
    lines = (
        padded.unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3).reshape(-1, 9 * channels)
    )
    return [new(lines.shape[0], 72).T @ lines if transposed else lines @ new(72, 9 * channels).T]


@case("GPU", "dot", 24, 72, every=9)
def varying_depth(new, columns, length):
    """Only the warps that copy need one of its two run-time lengths."""
    rows, used = Variable("rows", 0, 3).bind(2), Variable("used", 0, length).bind(length - 21)
    x, y = (new(3, length, columns)[:rows, :used].reshape(-1, columns) for _ in range(2))
    return [x.T @ y]


@case("GPU", "dot", 67, 136, 256, "int4", QUANT_KERNEL="fused")
@case("GPU", "dot", 40, 72, 192, "rtn5:g32", dtype="bfloat16", every=5, QUANT_KERNEL="fused")
@case("GPU", "dot", 9, 72, 160, "rtn3:g32", dtype="bfloat16", QUANT_KERNEL="fused")
@case("GPU", "dot", 19, 40, 128, "int8", dtype="float32", QUANT_KERNEL="fused")
@case("GPU", "dot", 200, 200, 656, "fp8", dtype="bfloat16", every=5)
@case("GPU", "dot", 150, 136, 656, "fp8:g128:inputs=group", every=7)
@case("GPU", "split K", 19, 24, 768, "fp8:g128:inputs=group")
@case("GPU", "unpacking", 3, 24, 256, "int4")
@case("GPU", "split K", 35, 24, 768, "rtn4:g32", QUANT_KERNEL="fused")
@case("GPU", "vector", 1, 44, 1056, "rtn4:g32")
@case("GPU", "vector", 1, 120, 160, "rtn4:g24:axis=0")
@case("CPU", "unpacking", 3, 24, 256, "int4", dtype="float32")
def quantized(new, rows, columns, depth, spec):
    with Context(DEV="NUMPY"):
        weight = to_config(spec).quantize(new(columns, depth)).realize()
    return [new(rows, depth) @ weight.to(Device.DEFAULT).realize().T + new(columns)]


@case("GPU", "indexed", 75, 5, 72, 136)
@case("GPU", "dot", 300, 3, 72, 136, dtype="bfloat16", every=9, form=64)
@case("GPU", "dot", 75, 5, 40, 24, dtype="float32", every=4, form=16)
@case("CPU", "indexed", 75, 5, 21, 37, dtype="float32")
def indexed(new, rows, count, columns, depth):
    """The last matrix is never chosen, and some ids are out of range."""
    x, stack = new(rows, 1, depth), new(count, columns, depth)
    ids = Tensor(np.random.default_rng(0).integers(0, count - 1, rows) + 9 * (np.arange(rows) < 2))
    return with_gradients(new, x @ stack[ids].transpose(1, 2), x, stack)


@case("GPU", "indexed", 37, 72, 128, "int4")
@case("GPU", "indexed", 3, 40, 96, "rtn3:g32", dtype="bfloat16", every=3)
@case("GPU", "vector", 1, 44, 256, "rtn4:g32")
@case("CPU", "indexed", 37, 24, 64, "rtn4:g32", dtype="float32", every=2)
def indexed_quantized(new, tokens, columns, depth, spec):
    with Context(DEV="NUMPY"):
        weight = to_config(spec).quantize(new(5 * columns, depth)).realize()
    stack = weight.to(Device.DEFAULT).realize().reshape(5, columns, depth)
    ids = Tensor(np.random.default_rng(0).integers(0, 5, (tokens, 2)))
    return [new(tokens, 1, 1, depth) @ stack[ids].transpose(2, 3)]


@case("GPU", "sparse rows", 131, 24)
def embedding_gradient(new, rows, width):
    """Some ids are repeated, and some are out of range."""
    table, ids = new(rows, width), Tensor([[5, 130, 5, 0, 131], [7, 5, 0, -200, 64]])
    return with_gradients(new, table[ids], table)[1:]


@case("GPU", "vector", 268, 520)
@case("GPU", "vector", 131, 77, dtype="float32")
@case("CPU", "vector", 131, 77, dtype="float32")
def matrix_vector(new, rows, columns):
    return [(new(1, columns).layernorm() @ new(rows, columns).T).silu() + new(rows)]


@case("GPU", "attention", 71, 139, 24)
@case("GPU", "attention_queries", 39, 71, 24)
@case("GPU", "attention", 48, 48, 32, dtype="float32")
@case("GPU", "backward kernels", 133, 290, 80)
@case("GPU", "attention", 40, 107, 136)
@case("CPU", "attention", 71, 139, 24, dtype="float32")
def attention(new, queries, keys, depth):
    inputs = [new(2, length, depth) for length in (queries, keys, keys)]
    return with_gradients(new, Tensor.scaled_dot_product_attention(*inputs), *inputs)


@case("GPU", "attention", 70, 139, 24, 24, every=3)
@case("GPU", "backward kernels", 133, 150, 200, 136, dtype="bfloat16")
@case("GPU", "backward kernels", 70, 139, 256, 64)
@case("GPU", "backward kernels", 139, 133, 72, 168)
@case("CPU", "attention", 3, 70, 16, 16, dtype="float32")
def capped_attention(new, queries, keys, depth, width):
    inputs = [new(2, queries, depth), new(2, keys, depth), new(2, keys, width)]
    with Tensor.train():
        mixed = Tensor.scaled_dot_product_attention(*inputs, None, 0.1, True, softcap=1.5)
    return with_gradients(new, mixed, *inputs)


@case("GPU", "attention", 277, 16, dtype="bfloat16")
@case("CPU", "attention", 277, 16, dtype="bfloat16", every=8)
def windowed_attention(new, length, depth):
    inputs, places = [new(1, length, depth) for _ in range(3)], Tensor.arange(length)
    seen = (places <= places[:, None]) & (places > places[:, None] - 140)
    mask = seen.where(new(length), -math.inf)
    with Tensor.train():
        return with_gradients(new, Tensor.scaled_dot_product_attention(*inputs, mask, 0.1), *inputs)


@case("GPU", "split keys", 15 * 128 + 43)
@case("CPU", "attention", 77, dtype="float32")
def decoding(new, length):
    seen = Tensor.arange(length) <= Variable("position", 0, length - 1).bind(length - 20)
    cache = new(1, 2, length, 16)
    return [new(1, 4, 1, 16).scaled_dot_product_attention(cache, cache, seen, enable_gqa=True)]


@case("GPU", "map", 37, 51)
@case("GPU", "map", 40, 328, dtype="float32")
@case("CPU", "map", 37, 51)
def elementwise(new, rows, columns):
    return [new(rows, columns) * new(columns) + new(columns, rows).T, new(rows * columns).exp()]


@case("GPU", "map", 136, 200, "fp8e4m3", every=6)
@case("GPU", "map", 132, 44, "float32", dtype="float32", every=6)
def transposes(new, rows, columns, stored):
    turned = new(3, columns, rows).cast(stored).contiguous().transpose(1, 2).float()
    return [(turned * new(columns) + new(rows, 1)).cast(new(1).dtype)]


@case("GPU", "rows", 67, 50 * 4, dtype="float32")
@case("CPU", "rows", 67, 7, dtype="float32")
def softmax(new, rows, columns):
    return [new(rows, columns).softmax()]


@case("GPU", "rows", 3, 7000, dtype="float32", every=20)
def long_quotients(new, rows, columns):
    """A thread of 256 holds so much of its row that it divides without a branch."""
    quotients = new(rows, columns) / (new(rows, columns).abs() + 0.5)
    return [quotients / quotients.abs().max(1, keepdim=True)]


@case("GPU", "rows_columns", 301, 56)
@case("CPU", "rows_columns", 301, 56)
def norm_gradient(new, rows, columns):
    x = new(rows, columns)
    centred = x - x.mean(1, keepdim=True)
    return [centred, (centred * x).float().sum(0)]


@case("GPU", "columns", 77, 38)
@case("CPU", "columns", 77, 38)
def column_sums(new, rows, columns):
    return [new(rows, columns).float().sum(0)]


@case("GPU", "scan", 67, 35, 1)
@case("GPU", "scan", 2, 4104 + 2048, 1, dtype="bfloat16")
@case("GPU", "scan", 2, 301, 17, dtype="float32")
@case("CPU", "scan", 67, 35, 1)
def scan(new, outer, length, inner):
    return [new(outer, length, inner).cumsum(1)]


@case("GPU", "sort", 7, 67)
@case("GPU", "sort", 2, 13100)
@case("CPU", "sort", 2, 13100)
def sort(new, rows, columns):
    """Of keys of its own, since `Tensor.sort` would count the ranks of so few."""
    keys = (new(rows, columns) * 1000).cast("int64")
    return [Tensor._computed(keys.node.mark(Op.SORT)).float().contiguous()]


def kind_of(decision):
    """Without its sizes. Skeletons offer a scatter what they would without it."""
    return re.sub(r"_\d.*", "", decision).replace("_scatter", "").replace("scatter", "map")


class Chooser:
    """Picks `forced` wherever a decision that fits the pattern offers it."""

    def __init__(self, pattern, forced=(), form=None):
        self.pattern, self.forced, self.form, self.offered = pattern, forced, form, {}

    def __call__(self, decision, options, preferred):
        if decision == "indexed" and self.form:
            return self.form
        if not re.fullmatch(rf"({self.pattern})(_queries|_keys)?", kind := kind_of(decision)):
            return preferred
        self.offered |= dict.fromkeys((kind, option) for option in options)
        return next((option for option in options if option in self.forced), preferred)


def build(case):
    random = np.random.default_rng(0)
    Tensor.manual_seed(0)
    return case.function(
        lambda *shape: Tensor(random.standard_normal(shape), dtype=case.dtype), *case.sizes
    )


def small_target(device):
    """With so few processors, blocks take several tiles or turns. A CPU has its widest vectors,
    which a compiler splits if it must."""
    return dataclasses.replace(Device[device].target, processors=2, vector_bytes=64)


def offered(case, device):
    chooser = Chooser(case.decisions, form=case.form)
    with targeting(device, dataclasses.replace(small_target(device), chooser=chooser)):
        with Context(**case.settings):
            Schedule([result._cell for result in build(case)])
    return list(chooser.offered)[:: case.every]


@pytest.mark.parametrize("name", CASES)
def test_every_option(name, request):
    case = CASES[name]
    device = request.getfixturevalue("gpu") if case.device == "GPU" else "CPU"
    options, wanted = dict.fromkeys(option for _, option in offered(case, device)), None
    assert options
    tolerance = TOLERANCE["float16" if case.settings.get("ALLOW_TF32") else case.dtype]
    for option in options:
        target = dataclasses.replace(
            small_target(device), chooser=Chooser(case.decisions, [option], case.form)
        )
        with targeting(device, target), Context(**case.settings):
            results = build(case)
            wanted = wanted or evaluate([result.node for result in results])
            Tensor.realize(*results)
        assert any(each == option for _, each in target.chooser.offered)
        for result, expected in zip(results, wanted, strict=True):
            expected = expected.astype(np.float64)
            bound = tolerance * np.abs(expected).max()
            np.testing.assert_allclose(result.numpy(), expected, 0, bound, err_msg=str(option))


class Scheduling(Trial):
    """A case of the sweep that is scheduled and not run."""

    def compare(self, ours, theirs, *specs, gradients=False):
        inputs = []
        for spec in specs:
            empty = unfilled(*spec.shape, dtype="int32" if spec.below else self.dtype)
            inputs.append(to_config(spec.quantized).quantize(empty) if spec.quantized else empty)
        with self.precise(self.precision), Tensor.train():
            result = ours(*inputs)
            targets = [
                each for each, spec in zip(inputs, specs, strict=True) if spec[2:] == (None,) * 2
            ]
            seed = unfilled(*result.shape, dtype=result.dtype)
            slopes = result.gradient(*targets, gradient=seed, materialize_grads=True)
            Schedule([each._cell for each in (result, *slopes * gradients)])


@pytest.mark.parametrize("kind", ["sm_90", "sm_80", "CPU"])
def test_full_size_work_is_offered_nothing_that_is_not_run_above(gpu, kind):
    if not isinstance(Device[gpu], Emulator):
        pytest.skip("the same on any machine")
    device, family = ("CPU", "CPU") if kind == "CPU" else (gpu, "GPU")
    run = {
        each for case in CASES.values() if case.device == family for each in offered(case, device)
    }
    target = {"sm_90": H100, "sm_80": A100}.get(kind, Device["CPU"].target)
    families = [each for each in SHARES if each.__module__ == operations.__name__]
    with targeting(device, dataclasses.replace(target, chooser=(chooser := Chooser(".*")))):
        for number, function in zip(range(72), itertools.cycle(families)):
            function(Scheduling(kind, number))
    assert len(chooser.offered) > 15
    assert [each for each in chooser.offered if each not in run] == []
