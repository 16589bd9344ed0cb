"""Triton sources in Triton's interpreter, corrected where it differs from a GPU.

Every change to Triton lasts for one launch, so the rest of the process sees the real package.
"""

import builtins
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import linecache
import math
import re
import sys
import types

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import cuda as cuda_extras
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from minigrad.runtime.cuda.compiler import triton_pointer_type
from minigrad.runtime.errors import DeviceError

_stock_numpy_type = interpreter._get_np_dtype


def _numpy_type(triton_type):
    """Triton's interpreter keeps bfloat16 as integers, and then does arithmetic on those."""
    return _scalar_numpy_type(triton_type.scalar.name)


@functools.cache
def _scalar_numpy_type(name):
    if name.startswith("pointer"):
        return np.dtype(np.uint64)
    return np.dtype(ml_dtypes.bfloat16) if name == "bf16" else _stock_numpy_type(tl.dtype(name))


def _handle(data, triton_type):
    return TensorHandle(np.asarray(data).astype(_numpy_type(triton_type)), triton_type.scalar)


def _bits(data, shape):
    return np.ascontiguousarray(np.broadcast_to(data, shape)).view(f"u{data.itemsize}")


class _Builder:
    """Methods that replace the interpreter's. Those ending in `*_` ignore hints about caches."""

    def check_access(self, pointers, mask, verb):
        size = _numpy_type(pointers.get_element_ty()).itemsize
        mask = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        active = pointers.data[mask]
        starts, ends = self.ranges.T
        home = np.searchsorted(starts, active, "right") - 1
        outside = (home < 0) | (active > ends[home] - np.uint64(size))
        for problem, wrong in (("an out-of-bounds", outside), ("a misaligned", active % size != 0)):
            if wrong.any():
                offsets = [int(active[wrong][0]) - address for address in self.addresses]
                offset = min(offsets, key=abs)
                raise DeviceError(
                    f"{problem} {verb} at byte {offset} of pointer {offsets.index(offset)}"
                )
        return mask

    def create_masked_load(self, pointers, mask, other, *_, **__):
        element = pointers.get_element_ty()
        kind = _numpy_type(element)
        mask = self.check_access(pointers, mask, "read")
        undefined = np.full(kind.itemsize, 0xFF, np.uint8).view(kind)
        fill = _bits(undefined if other is None else other.data, mask.shape)
        loaded = interpreter._interpreter.load(pointers.data, mask, fill, fill.dtype)
        return TensorHandle(loaded.view(kind), element)

    def create_masked_store(self, pointers, value, mask, *_):
        mask = self.check_access(pointers, mask, "write")
        interpreter._interpreter.store(pointers.data, _bits(value.data, mask.shape), mask)

    def create_atomic_rmw(self, operation, pointers, value, mask, *rest):
        self.check_access(pointers, mask, "atomic")
        return _stock_atomic_rmw(self, operation, pointers, value, mask, *rest)

    def get_bf16(self, value):
        return _handle([value], tl.bfloat16)

    def cast_impl(self, source, target, *_):
        data, kind = source.data, _numpy_type(target)
        if source.dtype.is_floating() and kind.kind in "iu":  # a GPU saturates, and NaN becomes 0
            data, limits = np.nan_to_num(data.astype(np.float64)), np.iinfo(kind)
            inside = np.maximum(data, limits.min).astype(kind)
            data = np.where(data >= limits.max, kind.type(limits.max), inside)
        return _handle(data, target)

    create_fp_to_fp = cast_impl

    def binary_op(self, left, right, operation):
        result = operation(left.data, right.data)
        return (
            TensorHandle(result, tl.int1) if result.dtype == bool else _handle(result, left.dtype)
        )

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_fma(self, x, y, z):
        return _handle(x.data.astype(np.float64) * y.data.astype(np.float64) + z.data, z.dtype)

    def create_dot(self, left, right, total, precision, *_):
        operands = [each.data for each in (left, right)]
        if left.dtype == tl.float32 and precision.name == "TF32":  # 10 bits of the mantissa count
            operands = [(each.view(np.int32) & -0x2000).view(np.float32) for each in operands]
        wide = np.promote_types(total.data.dtype, np.float32 if left.dtype.is_floating() else bool)
        return _handle(
            np.matmul(*(each.astype(wide) for each in operands)) + total.data, total.dtype
        )


_stock_atomic_rmw = InterpreterBuilder.create_atomic_rmw


def _erf(x):
    return np.frompyfunc(math.erf, 1, 1)(x).astype(np.float64)


_LIBDEVICE = {
    name: getattr(np, name)
    for name in """abs ceil floor trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos
    tan sinh cosh tanh fmod copysign hypot isnan isinf signbit""".split()
} | {
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},
    "erf": _erf,
    "erfc": lambda x: np.frompyfunc(math.erfc, 1, 1)(x).astype(np.float64),
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "nearbyint": np.rint,
    "fma": lambda x, y, z: x * y + z,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "rcp_rn": np.reciprocal,
    "fast_dividef": np.divide,
    **{f"fast_{name}f": getattr(np, name) for name in "exp log log2 sin cos tanh".split()},
}
_INSTRUCTIONS = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "div": np.divide}


def _elementwise(function, *arguments):
    """`function` in float64, rounded to the type of the first argument."""
    tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in arguments]
    result = function(*(each.handle.data.astype(np.float64) for each in tensors))
    scalar = tl.int1 if result.dtype == bool else tensors[0].dtype
    is_block = any(each.type.is_block() for each in tensors)
    result_type = tl.block_type(scalar, list(result.shape)) if is_block else scalar
    return tl.tensor(_handle(result, scalar), result_type)


def _inline_assembly(asm, constraints, args, dtype, is_pure, pack):
    """Knows the approximate float32 functions, taken as exact, and waits between kernels."""
    if "griddepcontrol" in asm or asm.startswith("prefetch."):
        return tl.full((), 0, dtype)
    if asm == "cvt.rn.bf16x2.f32 $0, $2, $1;":
        return args[0].to(tl.bfloat16)
    if match := re.fullmatch(r"\s*(\w+)\.approx(\.ftz)?\.f32 \$0, \$1(, \$2)?;\s*", asm):
        return _elementwise((_LIBDEVICE | _INSTRUCTIONS)[match[1]], *args)
    raise NotImplementedError(f"the emulator cannot run the inline assembly {asm!r}")


def _loop(*bounds, step=None, **hints):
    """A compiled loop counts with a tensor, which wraps and divides unlike a Python integer."""
    bounds = [int(each.__index__()) for each in (*bounds, *([] if step is None else [step]))]
    kind = tl.int32 if all(abs(each) < 2**31 for each in bounds) else tl.int64
    return (tl.tensor(_handle([count], kind), kind) for count in builtins.range(*bounds))


def _multiple_of(tensor, multiples):
    """A false hint makes a GPU's results wrong. It speaks of the start of each contiguous run."""
    if not isinstance(tensor, tl.tensor):
        return tensor
    data = tensor.handle.data.astype(np.int64)
    step = _numpy_type(tensor.dtype.element_ty).itemsize if tensor.dtype.is_ptr() else 1
    multiples = multiples if isinstance(multiples, list | tuple | tl.tuple) else [multiples]
    for axis, multiple in enumerate(multiples):
        starts = np.diff(data, axis=axis, prepend=np.take(data, [0], axis)) != step
        if (data[starts] % multiple.__index__()).any():
            raise DeviceError(f"tl.multiple_of(..., {multiple}) is false")
    return tensor


def _tree_reduce(self, inputs):
    """The interpreter calls a custom combiner once for each element; this halves whole blocks."""
    shape, axis = inputs[0].handle.data.shape, self.axis
    blocks = [each.handle.data for each in inputs]
    blocks = [each.ravel() if axis is None else np.moveaxis(each, axis, 0) for each in blocks]
    while len(blocks[0]) > 1:
        halves = [
            self.to_tensor(block[parity::2], each.dtype)
            for parity in (0, 1)
            for block, each in zip(blocks, inputs, strict=True)
        ]
        combined = self.combine_fn(*halves)
        combined = [combined] if isinstance(combined, tl.tensor) else combined
        blocks = [each.handle.data for each in combined]
    reduced = np.zeros(shape, bool).any(axis, keepdims=bool(self.keep_dims)).shape
    return [
        self.to_tensor(block.reshape(reduced), each.dtype)
        for block, each in zip(blocks, inputs, strict=True)
    ]


@functools.cache
def _rewritten(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _patches():
    yield interpreter, "_get_np_dtype", _numpy_type
    yield interpreter.ReduceOps, "generic_reduce", _tree_reduce
    for name, method in vars(_Builder).items():
        if callable(method):
            yield InterpreterBuilder, name, method
    builder = interpreter.interpreter_builder
    yield builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    yield JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k)
    yield (
        JITFunction,
        "__get__",
        lambda self, it, _: self if it is None else types.MethodType(self, it),
    )
    yield tl.tensor, "__index__", lambda self: int(self.handle.data.item())
    yield tl, "range", _loop
    yield tl, "multiple_of", _multiple_of
    yield tl, "inline_asm_elementwise", _inline_assembly
    for name in ("gdc_wait", "gdc_launch_dependents"):
        yield cuda_extras, name, lambda: None
    for module, name in itertools.product((libdevice, cuda_extras.libdevice), _LIBDEVICE):
        yield module, name, functools.partial(_elementwise, _LIBDEVICE[name])


@contextlib.contextmanager
def _interpreting():
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        for patch in _patches():
            scope.set_attr(*patch)
        with np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()


@functools.cache
def _module(source):
    name = f"triton_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = f"{name}.py"  # triton.jit and tracebacks find the text in `linecache`
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    sys.modules[name] = module = types.ModuleType(name)
    exec(compile(source, path, "exec"), vars(module))
    module.range = _loop
    return module


def run(program, addresses, ranges):
    if any(address % 16 for address in addresses):
        raise DeviceError(
            f"{program.name}: Triton kernels are compiled for 16-byte aligned pointers"
        )
    kernel = getattr(_module(program.source), program.name)
    builder = interpreter.interpreter_builder
    builder.addresses, builder.ranges = addresses, ranges
    builder.set_grid_dim(*program.grid)
    kinds = [tl.str_to_ty(triton_pointer_type(dtype), None) for dtype in program.parameters]
    with _interpreting():
        pointers = [
            tl.tensor(_handle([address], kind), kind)
            for address, kind in zip(addresses, kinds, strict=True)
        ]
        for z, y, x in itertools.product(*map(range, reversed(program.grid))):
            builder.set_grid_idx(x, y, z)
            try:
                kernel(*pointers)
            except DeviceError as error:
                raise DeviceError(f"{program.name}: {error}, in block {x, y, z}") from error
