"""The innermost loop of dots and of attention: a block of sums that stays in registers."""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen.c_printer import c_type
from minigrad.dtype import DType
from minigrad.schedule.target import Target

# Left alone, GCC loads `b` again for each row, and a caller's values take up registers.
_MULTIPLY = """__attribute__((noinline))
static void {name}(const {T} *a, const {T} *from, {T} *c, i64 depth, int first) {{
    typedef {T} Vector __attribute__((vector_size({vector_bytes})));
    const Vector *b = (const Vector *)from;
    Vector sums[{height}][{vectors}];
#pragma GCC unroll 32
    for (int n = 0; n < {height} * {vectors}; n++) {{
        sums[n / {vectors}][n % {vectors}] = (Vector){{0}};
        __builtin_prefetch((Vector *)(c + n / {vectors} * {wide}) + n % {vectors}, 1);
    }}
#pragma GCC unroll 4
    for (i64 k = 0; k < depth; k++) {{
        Vector held[{vectors}];
#pragma GCC unroll 3
        for (int j = 0; j < {vectors}; j++) {{
            Vector loaded = b[k * {vectors} + j];
            IN_REGISTER(loaded);
            held[j] = loaded;
        }}
#pragma GCC unroll 32
        for (int n = 0; n < {height} * {vectors}; n++) {{
            int i = n / {vectors}, j = n % {vectors};
            const {T} *left = a + i * {row_stride} + k * {k_stride};
            sums[i][j] = {product};
        }}
    }}
#pragma GCC unroll 32
    for (int n = 0; n < {height} * {vectors}; n++) {{
        Vector *to = (Vector *)(c + n / {vectors} * {wide}) + n % {vectors};
        *to = sums[n / {vectors}][n % {vectors}] + (first ? (Vector){{0}} : *to);
    }}
}}
"""


@dataclass(frozen=True)
class Packed:
    height: int  # the rows, and the vectors of columns, whose sums are in registers
    vectors: int


def tallest(target: Target) -> int:
    """The most rows of three vectors that fit in the registers."""
    return 8 if target.vector_bytes == 64 else 4


def multiply(
    name: str,
    block: Packed,
    dtype: DType,
    strides: tuple[int, int],
    wide: int,
    target: Target,
    pairs: bool = False,
) -> str:
    """A C function that adds `a` times the panel `b` to `c`, or with `first` replaces `c`.

    `strides` are `a`'s, between rows and along K. The rows of `c` are `wide` apart. With
    `pairs`, each element of the operands is two bfloat16s.
    """
    return _MULTIPLY.format(
        name=name,
        T=c_type(dtype),
        vector_bytes=target.vector_bytes,
        row_stride=strides[0],
        k_stride=strides[1],
        wide=wide,
        product="add_pairs(sums[i][j], left, held[j])" if pairs else "sums[i][j] + *left * held[j]",
        **vars(block),
    )
