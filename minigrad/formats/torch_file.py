"""PyTorch's .pth and .bin files, read without PyTorch.

The pickle inside is interpreted here, not by `pickle`: nothing is imported or called on the file's
behalf, and the only objects that it can build are plain containers, numbers and views of its own
bytes.
"""

from __future__ import annotations

import functools
import math
import mmap
import os
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from minigrad.dtype import numpy_dtype
from minigrad.formats.lazy_array import CheckpointError, LazyArray, OpenFile, stored_array

MAX_INSTRUCTIONS = 2_000_000  # about 40,000 tensors
MAX_AXES = 32
MAX_EXPANDED_ELEMENTS = 1 << 24  # for a view that has more elements than its storage

_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_STORAGE_TYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}
_DTYPES = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
    **{f"torch.uint{bits}": f"uint{bits}" for bits in (16, 32, 64)},
    "torch.storage.UntypedStorage": "uint8",
    "torch.float8_e4m3fn": "float8_e4m3fn",
    "torch.float8_e5m2": "float8_e5m2",
}
_FUNCTIONS = (
    "collections.OrderedDict",
    "torch.Size",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    "torch._utils._rebuild_parameter",
    # NumPy's scalars, such as a best score beside the weights.
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
    "_codecs.encode",
)
_SCALAR_TYPES = frozenset("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = frozenset(
    """BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE SHORT_BINUNICODE BINSTRING SHORT_BINSTRING
    BINBYTES SHORT_BINBYTES""".split()
)


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass
class _ScalarType:
    code: str
    byte_order: str = "="


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


class _Interpreter:
    """Runs one file's pickles. Each tensor becomes `wrap` of a lazy array."""

    def __init__(self, file: OpenFile, wrap: Callable[[LazyArray], Any]) -> None:
        self.file, self.wrap = file, wrap
        self.storages: dict[str, _Storage] = {}
        self.starts: dict[str, int] = {}  # of the storages in the file, filled in afterwards
        self.arrays: dict[tuple[Any, ...], LazyArray] = {}
        self.instructions = 0

    def run(self, source: Any) -> Any:
        stack: list[Any] = []
        marks: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(source):
            name = opcode.name
            self.instructions += 1
            if self.instructions > MAX_INSTRUCTIONS:
                raise ValueError(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")
            if name in _LITERALS:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name == "MARK":
                marks.append(stack)
                stack = []
            elif name in _TUPLE_LENGTHS:
                stack.append(tuple(_pop(stack, _TUPLE_LENGTHS[name])))
            elif name in ("EMPTY_LIST", "EMPTY_DICT"):
                stack.append([] if name == "EMPTY_LIST" else {})
            elif name == "TUPLE":
                items, stack = stack, marks.pop()
                stack.append(tuple(items))
            elif name in ("APPENDS", "SETITEMS"):
                items, stack = stack, marks.pop()
                _fill(stack[-1], items, pairs=name == "SETITEMS")
            elif name in ("APPEND", "SETITEM"):
                items = _pop(stack, 1 if name == "APPEND" else 2)
                _fill(stack[-1], items, pairs=name == "SETITEM")
            elif name == "GLOBAL":
                stack.append(_allowed(*str(argument).split(" ", 1)))
            elif name == "STACK_GLOBAL":
                stack.append(_allowed(*_pop(stack, 2)))
            elif name == "BINPERSID":
                stack.append(self._storage(stack.pop()))
            elif name == "REDUCE":
                stack.append(self._call(*_pop(stack, 2)))
            elif name == "BUILD" and type(stack[-2]) is dict:
                stack.pop()  # a state dict's `_metadata`
            elif name == "BUILD" and type(stack[-2]) is _ScalarType:
                state = stack.pop()
                stack[-1].byte_order = ">" if state[1] == ">" else "<"
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"its pickle uses {name}, which no file of tensors needs")
        return stack.pop()

    def _storage(self, identity: Any) -> _Storage:
        match identity:
            case ("storage", _Global(kind), str(key), _, count, *rest) if (
                kind in _DTYPES and _is_count(count) and rest in ([], [None])
            ):
                storage = _Storage(key, numpy_dtype(_DTYPES[kind]), count)
                if self.storages.setdefault(key, storage).nbytes != storage.nbytes:
                    raise ValueError(f"storage {key[:40]!r} is given two sizes")
                return storage
        raise ValueError("a storage is described wrongly")

    def _call(self, function: Any, arguments: Any) -> Any:
        name = function.name.rpartition(".")[2] if isinstance(function, _Global) else "data"
        if type(arguments) is tuple:
            match name, arguments[:8]:
                case "OrderedDict", ():
                    return {}
                case "OrderedDict", (list(pairs),):  # as Python 2 wrote it
                    self.instructions += len(pairs)
                    result: dict[Any, Any] = {}
                    for key, value in pairs:
                        _fill(result, [key, value], pairs=True)
                    return result
                case "Size", (tuple(sizes),):
                    return sizes
                case "_rebuild_parameter", (tensor, _, _):
                    return tensor
                case "_rebuild_tensor_v2", (_Storage() as storage, offset, shape, strides, *rest):
                    return self._tensor(storage, storage.dtype, rest[2:], offset, shape, strides)
                case "_rebuild_tensor_v3", (_Storage() as storage, *rest) if len(rest) >= 6:
                    if isinstance(kind := rest[5], _Global):
                        dtype = numpy_dtype(_DTYPES[kind.name])
                        return self._tensor(storage, dtype, rest[6:], *rest[:3])
                case "encode", (str(text), "latin1") if len(text) <= 16:  # a scalar's bytes
                    return text.encode("latin1")
                case "dtype", (str(code), _, _) if code in _SCALAR_TYPES:
                    return _ScalarType(code)
                case "scalar", (_ScalarType(code, order), bytes(data)):
                    if len(data) == np.dtype(code).itemsize:
                        return np.frombuffer(data, order + code)[0]
        raise ValueError(f"its pickle calls {name} wrongly")

    def _tensor(self, storage: _Storage, dtype: np.dtype, flags: list[Any], *view: Any) -> Any:
        self.instructions += 16  # so that the limit also bounds the number of tensors
        offset, shape, strides = view
        sound = type(shape) is type(strides) is tuple and len(shape) == len(strides) <= MAX_AXES
        if not sound or not all(map(_is_count, (offset, *shape, *strides))):
            raise ValueError("a tensor's offset, shape or strides are invalid")
        held, size = storage.nbytes // dtype.itemsize, math.prod(shape)
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        too_large = math.prod(filter(None, shape)) > max(held, MAX_EXPANDED_ELEMENTS)
        if too_large or (size and last >= held):
            raise ValueError(f"a tensor of shape {shape} does not fit its {held}-element storage")

        def fetch(start: int, count: int) -> np.ndarray:
            return self.file.bytes(self.starts[storage.key] + start, count)

        item = dtype.itemsize
        steps = tuple(stride * item * (n > 1) for n, stride in zip(shape, strides, strict=True))
        array = stored_array(fetch, offset * item, dtype, shape, steps)
        if negated := _is_negated(*flags):
            array = LazyArray(dtype, shape, functools.partial(_negative, array))
        # Tied weights become one array, so that nobody need read them to see that they are equal.
        return self.wrap(self.arrays.setdefault((storage.key, dtype, negated, *view), array))


def _is_negated(flags: Any = None) -> bool:
    """PyTorch can keep a negation as a flag. Conjugation, the other flag, leaves reals alone."""
    if flags is not None and (type(flags) is not dict or flags.keys() - {"neg", "conj"}):
        raise ValueError("a tensor has flags other than neg and conj")
    return bool(flags and flags.get("neg"))


def _negative(array: LazyArray) -> np.ndarray:
    return np.asarray(np.negative(array.read()))


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _fill(container: Any, items: list[Any], pairs: bool) -> None:
    if not pairs and type(container) is list:
        container.extend(items)
        return
    if not pairs or type(container) is not dict:
        raise ValueError("its pickle adds items to something that cannot hold them")
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Nested tuples and huge integers can be made to take for ever to hash.
        key = key.item() if isinstance(key, np.generic) else key
        if not (isinstance(key, str | float | None) or (isinstance(key, int) and abs(key) < 2**64)):
            raise ValueError(f"a dictionary key is a {type(key).__name__}, not a string or number")
        container[key] = value


def _allowed(module: Any, name: Any) -> _Global:
    full = module[:80] + "." + name[:80]
    if full not in _DTYPES and full not in _FUNCTIONS:
        raise ValueError(
            f"its pickle names {full!r}; only tensors and plain containers are read, as anything "
            "else could run code"
        )
    return _Global(full)


def _read_zip(data: mmap.mmap, interpreter: _Interpreter) -> Any:
    try:
        entries = zipfile.ZipFile(cast(Any, data)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ValueError("its zip directory is missing or damaged; is it truncated?") from None
    members = {}
    for entry in entries:
        name = entry.filename.partition("/")[2]
        if name == "constants.pkl":
            raise ValueError("it is a TorchScript program, not a file of tensors")
        if name not in ("data.pkl", "byteorder") and not name.startswith("data/"):
            continue
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {name!r} is compressed, which PyTorch never does")
        # The local header's extra field, which aligns the data, differs from the directory's.
        signature, *lengths = struct.unpack_from("<4s22xHH", data, entry.header_offset)
        start = entry.header_offset + 30 + sum(lengths)
        if signature != b"PK\3\4" or entry.header_offset < 0 or start + entry.file_size > len(data):
            raise ValueError(f"its member {name!r} is damaged or truncated")
        members[name] = slice(start, start + entry.file_size)
    if "data.pkl" not in members:
        raise ValueError("it is a zip file without data.pkl")
    if "byteorder" in members and data[members["byteorder"]] != b"little":
        raise ValueError("it is not little-endian")
    result = interpreter.run(data[members["data.pkl"]])
    for key, storage in interpreter.storages.items():
        span = members.get(f"data/{key}")
        if span and span.stop - span.start >= storage.nbytes:
            interpreter.starts[key] = span.start
    return result


def _read_legacy(data: mmap.mmap, interpreter: _Interpreter) -> Any:
    """The format before PyTorch 1.6: five pickles, then each storage behind its length."""
    if data[0] != 0x80:
        pointer = data[:23] == b"version https://git-lfs"
        raise ValueError("it is a Git LFS pointer" if pointer else "it is no zip file or pickle")
    for expected in (_LEGACY_MAGIC, _LEGACY_VERSION):
        if interpreter.run(data) != expected:
            raise ValueError("it is a pickle that torch.save did not write")
    _, result, keys = (interpreter.run(data) for _ in range(3))
    position = data.tell()
    for key in keys:
        storage = interpreter.storages[key if type(key) is str else ""]
        start, position = position + 8, position + 8 + storage.nbytes
        if position > len(data) or data[start - 8 : start] != storage.count.to_bytes(8, "little"):
            break
        interpreter.starts[key] = start
    return result


def _load(path: str | os.PathLike[str], wrap: Callable[[LazyArray], Any]) -> Any:
    interpreter = _Interpreter(OpenFile(path), wrap)
    try:
        if not interpreter.file.size:
            raise ValueError("it is empty")
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            result = (_read_zip if data[:2] == b"PK" else _read_legacy)(data, interpreter)
        for key in interpreter.storages.keys() - interpreter.starts.keys():
            raise ValueError(f"storage {key[:40]!r} is missing or truncated")
        return result
    except ValueError as error:
        cause = str(error)[:300]
    except (LookupError, TypeError, OverflowError, struct.error):
        cause = "it is damaged or truncated"
    raise CheckpointError(f"cannot read the PyTorch file {os.fspath(path)}: {cause}")


def torch_load(fn: str | os.PathLike[str]) -> Any:
    """What `torch.save` was given, usually a dict. Each tensor is read when it is first used."""
    return _load(fn, LazyArray.tensor)


def read_torch(path: str | os.PathLike[str]) -> dict[str, LazyArray]:
    """The tensors of a saved state dict, or of the one that a training checkpoint holds."""
    saved = _load(path, lambda array: array)
    for each in (saved, saved.get("state_dict"), saved.get("model")) if type(saved) is dict else ():
        items = each.items() if type(each) is dict else ()
        if found := {k: v for k, v in items if type(k) is str and isinstance(v, LazyArray)}:
            return found
    raise CheckpointError(f"{os.fspath(path)} does not hold a dictionary of named tensors")
