"""A kernel that the user wrote, as an operation of the graph. See docs/interop.md."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.codegen.program import Program
from minigrad.dtype import DType, DTypeLike, to_dtype
from minigrad.helpers import ceil_div
from minigrad.ir.node import Node, constant
from minigrad.ir.ops import External, Op
from minigrad.tensor import Tensor
from minigrad.tensor.checks import to_shape

__all__ = ["CustomKernel"]

Constants = tuple[tuple[str, str], ...]  # names, and values as Python writes them
_C_TYPES = {"float32": "float", "float64": "double", "bool": "_Bool", "float16": "_Float16"}
_C_TYPES |= {"bfloat16": "uint16_t", "float8_e4m3fn": "uint8_t", "float8_e5m2": "uint8_t"}  # bits
_TRITON_IMPORTS = "import triton\nimport triton.language as tl\n"

# A launch cannot tell what a kernel expects, and wrong pointers would give wrong numbers quietly.
_CUDA_CHECK = """
namespace minigrad_check {{
template <class T, int bytes> constexpr bool fits = false;
template <class T, int bytes> constexpr bool fits<T *, bytes> = sizeof(T) == bytes;
template <int bytes> constexpr bool fits<void *, bytes> = true;
template <int bytes> constexpr bool fits<const void *, bytes> = true;
template <class F> constexpr bool takes = false;
template <{classes}> constexpr bool takes<void({names})> = {tests};
}}
static_assert(minigrad_check::takes<decltype({name})>, "{name} must take pointers to {kinds}");
"""


def _defines(constants: Constants) -> str:
    words = {"True": "1", "False": "0", "inf": "1.0 / 0.0", "-inf": "-1.0 / 0.0"}
    return "".join(f"#define {name} ({words.get(value, value)})\n" for name, value in constants)


def _c_source(name: str, text: str, types: Sequence[DType], constants: Constants) -> str:
    names = [_C_TYPES.get(dtype.name, f"{dtype.name}_t") for dtype in types]
    pointers = [f"({kind} *)minigrad_p[{place}]" for place, kind in enumerate(names)]
    return f"""#include <stdint.h>\n{_defines(constants)}#line 1\n{text}
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wint-conversion"
void {name}_entry(void **minigrad_p, long minigrad_from, long minigrad_to, char *minigrad_s) {{
    {name}({", ".join(pointers)}, minigrad_from, minigrad_to);
}}
"""


def _cuda_source(name: str, text: str, types: Sequence[DType], constants: Constants) -> str:
    names = [f"Pointer{place}" for place in range(len(types))]
    check = _CUDA_CHECK.format(
        name=name,
        names=", ".join(names),
        classes=", ".join(f"class {each}" for each in names),
        tests=" && ".join(f"fits<{n}, {t.itemsize}>" for n, t in zip(names, types, strict=True)),
        kinds=", ".join(dtype.name for dtype in types),
    )
    undefined = "".join(f"#undef {each}\n" for each, _ in constants)
    return f"{_defines(constants)}#line 1\n{text}\n{undefined}{check}"


def _triton_source(name: str, text: str, types: Sequence[DType], constants: Constants) -> str:
    pointers = [f"pointer{place}" for place in range(len(types))]
    values = {"inf": "float('inf')", "-inf": "-float('inf')"}
    arguments = ", ".join([*pointers, *(f"{n}={values.get(v, v)}" for n, v in constants)])
    entry = f"@triton.jit\ndef {name}_entry({', '.join(pointers)}):\n    {name}({arguments})\n"
    return f"{_TRITON_IMPORTS}{textwrap.dedent(text)}\n\n{entry}"


def _triton_text(function: Any) -> str:
    """A `triton.jit` function with the helpers, modules and constants that it names."""
    pieces, stack = {function.fn.__name__: function.src}, [function]
    header = []
    while stack:
        plain = stack.pop().fn
        cells = zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True)
        scope = plain.__globals__ | {name: cell.cell_contents for name, cell in cells}
        for name in (*plain.__code__.co_names, *plain.__code__.co_freevars):
            value: Any = scope.get(name)
            kind = type(value).__name__
            if kind == "module":
                header.append(f"import {value.__name__} as {name}")
            elif kind == "constexpr":
                header.append(f"{name} = tl.constexpr({value.value!r})")
            elif kind == "JITFunction" and name not in pieces:
                pieces[name] = value.src
                stack.append(value)
    return "\n".join([*sorted(set(header)), *(f"@triton.jit\n{text}" for text in pieces.values())])


@functools.lru_cache(1024)
def _program(
    name: str, language: Any, text: str, types: tuple[DType, ...], constants: Constants, *shape: Any
) -> Program:
    write = {"c": _c_source, "cuda": _cuda_source, "triton": _triton_source}[language]
    entry, (grid, threads, scratch_bytes) = name if language == "cuda" else f"{name}_entry", shape
    source, stages = write(name, text, types, constants), 3 if language == "triton" else 1
    return Program(entry, language, source, types, grid, threads, stages, scratch_bytes)


@dataclass(frozen=True)
class _Call(External):
    name: str = field()
    program: Program = field()
    rule: Callable[..., Any] | None = field(compare=False)

    def gradient(self, node: Node, gradient: Node) -> list[Node | None]:
        if self.rule is None:
            raise RuntimeError(f"{self.name} has no gradient: give CustomKernel one, or detach")
        found = self.rule(*(Tensor._computed(x) for x in (gradient, node, *node.sources)))
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(node.sources):
            raise ValueError(f"{self.name}: {len(found)} gradients for {len(node.sources)} inputs")
        nodes: list[Node | None] = []
        for each, source in zip(found, node.sources, strict=True):
            if each is not None and getattr(each, "shape", None) != source.shape:
                raise ValueError(f"{self.name}: the gradient {each!r} does not fit {source!r}")
            nodes.append(None if each is None else each.node.cast(source.dtype).to(source.device))
        return nodes


class CustomKernel:
    """The function `name`, in C for the CPU and in CUDA C or Triton for a GPU.

    It takes a pointer to the output, then one to each input; all are contiguous. In C the range of
    work items, `long begin, long end`, follows. `gradient(grad, output, *inputs)` returns a Tensor
    or None for each input.
    """

    def __init__(
        self,
        name: str,
        *,
        c: str | None = None,
        cuda: str | None = None,
        triton: Any = None,
        gradient: Callable[..., Any] | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ValueError(f"CustomKernel: {name!r} is not a function's name")
        if cuda and triton or not (c or cuda or triton):
            raise ValueError(
                f"CustomKernel: give {name} as c, or as one of cuda and triton, or both"
            )
        if triton is not None and not isinstance(triton, str):
            if not hasattr(triton, "src"):
                raise TypeError(
                    f"CustomKernel: triton takes text or a triton.jit function: {triton!r}"
                )
            triton = _triton_text(triton)
        self.name, self.gradient = name, gradient
        self._sources = {"CPU": ("c", c), "CUDA": ("cuda", cuda) if cuda else ("triton", triton)}

    def __call__(
        self,
        *inputs: Tensor,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        grid: int | Sequence[int] | None = None,
        threads: int = 128,
        shared_bytes: int = 0,
        constants: Mapping[str, bool | int | float] | None = None,
    ) -> Tensor:
        """The output, by default like the first input. The kernel must write all of it.

        `grid` counts blocks of `threads`, by default enough for a thread an element. On the CPU it
        counts work items, by default one an element.
        """
        if not inputs or not all(isinstance(each, Tensor) for each in inputs):
            raise TypeError(f"{self.name}: expected one or more Tensors; numbers go in `constants`")
        first = inputs[0]
        first._same_device(self.name, *inputs)
        language, text = self._sources.get(first.device.partition(":")[0], ("", None))
        if not text:
            raise RuntimeError(f"{self.name} has no source for the device of {first!r}")
        shape = tuple(map(int, first.shape if shape is None else to_shape(self.name, [shape])))
        dtype = to_dtype(dtype or first.dtype).unpacked
        unit = 32 if language == "triton" else 1
        if not 0 < threads <= 1024 or threads % unit or shared_bytes < 0:
            raise ValueError(f"{self.name}: cannot run {threads} threads with {shared_bytes} bytes")
        if not math.prod(shape):
            return Tensor._computed(constant(0, dtype, first.device, shape))
        if grid is None:
            grid = ceil_div(math.prod(shape), 1 if language == "c" else threads)
        sizes = (*map(int, to_shape(f"{self.name}'s grid", [grid])), 1, 1, 1)
        if len(sizes) > 6 or 0 in sizes:
            raise ValueError(f"{self.name}: the grid {grid} must be one to three positive sizes")
        launch = (
            ((math.prod(sizes), 1, 1), 1, 0)
            if language == "c"
            else (sizes[:3], threads, shared_bytes)
        )
        nodes = tuple(each.node for each in inputs)
        types = (dtype, *(node.dtype for node in nodes))
        program = _program(self.name, language, text, types, self._checked(constants), *launch)
        call = _Call(self.name, program, self.gradient)
        return Tensor._computed(Node(Op.CALL, dtype, shape, nodes, call))

    def _checked(self, constants: Mapping[str, Any] | None) -> Constants:
        written = []
        for name, value in (constants or {}).items():
            value = float(value) if isinstance(value, float | np.floating) else value
            number = isinstance(value, float) or hasattr(value, "__index__")
            if not (str(name).isidentifier() and number and value == value):
                raise ValueError(
                    f"{self.name}: a constant is a name and a number: {name}={value!r}"
                )
            written.append((name, repr(value if type(value) in (bool, float) else int(value))))
        return tuple(written)
