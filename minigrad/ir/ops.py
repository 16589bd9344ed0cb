"""The operations of the graph, and the arguments that they carry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np


class Op(IntEnum):
    # Leaves.
    BUFFER = auto()  # stored data
    CONSTANT = auto()  # arg: the value of every element
    VARIABLE = auto()  # arg: Scalar, an integer that the host supplies for each run
    IOTA = auto()  # 0, 1, 2, ...

    # Elementwise. Operands have the node's shape. Narrow floats compute in float32 and round.
    CAST = auto()
    BITCAST = auto()
    NEG = auto()
    NOT = auto()
    ABS = auto()
    TRUNC = auto()
    FLOOR = auto()
    ROUND = auto()  # ties to even
    SQRT = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ERF = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # on integers: towards zero, and 0 when dividing by 0
    MOD = auto()  # the remainder of DIV, with the dividend's sign
    POW = auto()  # floats only
    MAX = auto()  # NaN wins
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # a count outside the type's width shifts every bit out
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    WHERE = auto()
    AFTER = auto()  # (x, a flag): x, for work that must not start before the flag is computed
    EITHER = auto()  # two ways to write one mask: by what each query loads, and each key

    # Views: they only say which element of their source is meant.
    RESHAPE = auto()
    PERMUTE = auto()  # arg: the source axis of each axis
    EXPAND = auto()
    SLICE = auto()  # arg: (start, step) for each axis
    PAD = auto()  # arg: how many zeros come first on each axis
    WINDOW = auto()  # arg: (axis, stride, dilation); the place within a window is a new last axis
    TAKE = auto()  # (table, int32 ids [n]): those of its first axis, or the nearest that exist
    # (x, an integer, or one for each place of the first axis); arg: Extent. Only that many places
    # of one axis hold x.
    EXTENT = auto()

    # Markers: the value of their first source.
    IDENTITY = auto()
    DETACH = auto()
    CONTIGUOUS = auto()  # is put in memory
    CONTIGUOUS_BACKWARD = auto()  # its gradient is put in memory
    CHANNELS_LAST = auto()  # see schedule/channels.py; arg: whether a dot needs it in that order
    SHORTCUT = auto()  # (fused, as written); arg: serials of the nodes that fusing bypassed
    UNPACKED = auto()  # a quantized matrix, which is best computed where it is used
    REORDERED = auto()  # (one with act-order, its UNPACKED columns as stored, their order)
    ROUNDS_INPUT = auto()  # (a quantized matrix, [a scale]); arg: see ir/packed.py's `inputs`
    COMPOSITE = auto()  # (result in plain ops, *inputs); arg: (name of a gradient rule, *settings)

    REDUCE = auto()  # arg: (ADD, MUL or MAX, axes); reduced axes stay, with size 1
    SCAN = auto()  # arg: (ADD, MUL or MAX, axis); inclusive
    SORT = auto()  # each row of an int64 matrix; arg: None, or only within runs of that length
    GATHER = auto()  # (table, an index for each of its axes); out of range reads 0
    SCATTER = auto()  # (base, values, an index for each axis); arg: ADD, MAX or None to overwrite
    DOT = auto()  # (left, right) of equal rank; arg: axes over which their product is summed
    GATHER_DOT = auto()  # see ir/indexed.py
    SCATTER_DOT = auto()
    ATTENTION = auto()  # see ir/attention.py
    COPY = auto()  # its source, on this node's device
    CALL = auto()  # arg: External

    # Made by the scheduler.
    CHUNK = auto()  # a [rows, columns] source; arg: (op, n); reduces each run of n rows to one
    MATMUL = auto()  # [B, M, K] and [B, N, K] give [B, M, N]; further pairs add their products

    # Only in scalar expressions: see ir/index.py.
    LOAD = auto()
    LINEAR = auto()
    DIGIT = auto()

    def __repr__(self) -> str:
        return self.name


ELEMENTWISE = frozenset(op for op in Op if Op.CAST <= op <= Op.EITHER)
VIEWS = frozenset(op for op in Op if Op.RESHAPE <= op <= Op.EXTENT)
MARKERS = frozenset(op for op in Op if Op.IDENTITY <= op <= Op.COMPOSITE)
SCHEDULED_MARKERS = frozenset({Op.CONTIGUOUS, Op.CHANNELS_LAST, Op.UNPACKED})  # it drops the others
ROUNDED = "rounded"  # the arg of an UNPACKED operand that is made of FP8 codes, and is no weight
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ})
FLOAT_ONLY = frozenset(op for op in Op if Op.TRUNC <= op <= Op.ERF) | {Op.POW}


@dataclass(frozen=True)
class Scalar:
    """A VARIABLE's range and value. Kernels depend on the range alone."""

    low: int
    high: int
    value: int = field(default=0, compare=False)
    origin: Any = field(default=None, compare=False)  # tells TinyJit how to get the next value


class Extent(NamedTuple):
    axis: int
    zeros: bool  # whether the rest of the axis is zeros. If not, it may hold anything


class Attention(NamedTuple):
    part: str  # "output", "largest", "log2_sum", or the gradient of "query", "key" or "value"
    scale: float  # of the scores
    keep_scale: float  # of the weights that dropout keeps
    empty: str  # "zero" or "nan": the output of a row with no key allowed
    squeeze: float = 0.0  # for a soft cap: if not 0, a product p is scaled as tanh(p * squeeze)
    order: tuple[int, ...] | None = None  # the scheduler may have the result stored permuted

    @property
    def slope_scale(self) -> float:
        """The constant factors of the products' gradient."""
        return self.scale * self.keep_scale * (self.squeeze or 1)


class External:
    """Work that the compiler does not generate: a collective, or a user's own kernel.

    Equal instances share a cached schedule. Like any node, it runs once its sources have.
    """

    name: str
    in_graph = False  # whether `launch` only queues device work, which a graph can record
    ordered = False  # whether it reads only its first source, and just waits for the others
    program: Any = None  # a kernel that takes the output and the inputs, in place of `launch`

    def launch(self, backend: Any, output: int, inputs: Sequence[int]) -> None:
        """Fills the contiguous output from the contiguous inputs, given their addresses."""
        backend.launch(self.program, [output, *inputs])

    def queued(self) -> None:
        """Is told of each run, even one that a graph makes without `launch`."""

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError(f"{self.name} cannot run in the NumPy interpreter")

    def gradient(self, node: Any, gradient: Any) -> Sequence[Any]:
        """A node, or None, for each source of `node`."""
        raise NotImplementedError(f"{self.name} has no gradient")
