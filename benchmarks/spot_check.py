"""Checks a benchmark's values at its own sizes, so that no time is reported for a wrong result.

The first time that each kernel runs, a sample of what it stores is worked out again in NumPy from
what it read, element by element. The sample has the first and last rows and columns.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad import TinyJit, dtypes
from minigrad.engine import execute
from minigrad.engine.execute import Step, operands, read_node
from minigrad.helpers import ALLOW_TF32
from minigrad.ir import attention, interpreter
from minigrad.ir.node import Node, identity_of, inverse
from minigrad.ir.ops import ELEMENTWISE, MARKERS, Op
from minigrad.schedule.kernel import Kernel

_ROWS, _COLUMNS = 8, 32
_MOVES = (Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.PAD, Op.WINDOW, Op.TAKE, Op.GATHER)


class WrongValues(ArithmeticError):
    pass


def _flat(coordinates: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """Along an axis of one element any coordinate will do, as in a broadcast."""
    return np.ravel_multi_index(tuple(coordinates), tuple(shape), mode="clip")


def _coordinates(index: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """NumPy 2.4 unravels a column of more than 8,192 indices wrongly, so they go in flat."""
    return [each.reshape(index.shape) for each in np.unravel_index(index.reshape(-1), shape)]


def _places(scatter: Node, known: dict[Node, np.ndarray]) -> np.ndarray:
    """The flat index that each value goes to, or -1."""
    at = interpreter.evaluate(scatter.sources[2:], known)
    inside = [(0 <= each) & (each < n) for each, n in zip(at, scatter.shape, strict=True)]
    return np.where(np.logical_and.reduce(inside), _flat(at, scatter.shape), -1).reshape(-1)


class _Sampler:
    """Values of nodes at some flat indices. With `noise`, the inputs are rounded another way."""

    def __init__(self, known: dict[Node, np.ndarray], noise: np.random.Generator | None) -> None:
        self.known, self.noise = known, noise
        self.masks: dict[Node, Node] = {}
        self.found: dict[tuple[Node, int], tuple[np.ndarray, np.ndarray]] = {}

    def at(self, node: Node, index: np.ndarray) -> np.ndarray:
        if (key := (node, id(index))) not in self.found:  # the index is kept, and so is its id
            self.found[key] = index, self._compute(node, index)
        return self.found[key][1]

    def _rounded(self, node: Node, values: np.ndarray) -> np.ndarray:
        if not (self.noise and node.dtype.is_float):
            return values
        change = self.noise.uniform(-4, 4, values.shape) * _precision(node)
        return (values.astype(np.float64) * (1 + change)).astype(values.dtype)

    def _compute(self, node: Node, index: np.ndarray) -> np.ndarray:
        op, sources = node.op, node.sources
        if node in self.known:
            return self._rounded(node, self.known[node].reshape(-1)[index])
        if op is Op.BITCAST:  # which shows a float's last bit, as in a sort's keys
            values = self._rounded(sources[0], self.at(sources[0], index))
            return interpreter.elementwise(op, node.dtype, values)
        if op is Op.CONSTANT:
            return np.full(index.shape, node.arg, node.dtype.numpy)
        if op in ELEMENTWISE:
            return interpreter.elementwise(op, node.dtype, *(self.at(s, index) for s in sources))
        if op in MARKERS or op is Op.RESHAPE:
            return self.at(sources[0], index)
        if op is Op.EXTENT:
            at = _coordinates(index, node.shape)
            used = at[node.arg.axis] < self.at(sources[1], at[0] * bool(sources[1].shape))
            values = self.at(sources[0], index)
            return np.where(used, values, np.zeros((), values.dtype)) if node.arg.zeros else values
        if op is Op.ATTENTION:
            # The plain form would search a run-time mask for stale values, which takes too long.
            mask = Node(Op.BUFFER, dtypes.bool, sources[3].shape, device=node.device)
            self.masks[mask] = sources[3]
            return self.at(attention.plain(node.replace(*sources[:3], mask, *sources[4:])), index)
        if node in self.masks:
            return self.at(self.masks[node], index)
        if op is Op.SCATTER:
            return self._scattered(node, index)
        if op in (Op.REDUCE, Op.CHUNK, Op.DOT, Op.MATMUL):
            distinct, places = np.unique(index, return_inverse=True)
            return self._total(node, distinct)[places].reshape(index.shape)
        if op in _MOVES and sources[0].shape:
            return self._moved(node, index)
        return interpreter.evaluate([node], self.known)[0].reshape(-1)[index]

    def _moved(self, node: Node, index: np.ndarray) -> np.ndarray:
        source, at = node.sources[0], _coordinates(index, node.shape or (1,))
        if node.op is Op.PERMUTE:
            at = [at[axis] for axis in inverse(node.arg)]
        elif node.op is Op.SLICE:
            at = [start + each * step for each, (start, step) in zip(at, node.arg, strict=True)]
        elif node.op is Op.PAD:
            at = [each - before for each, before in zip(at, node.arg, strict=True)]
        elif node.op is Op.WINDOW:
            (axis, stride, dilation), place = node.arg, at.pop()
            at[axis] = at[axis] * stride + place * dilation
        elif node.op is Op.TAKE:
            at[0] = self.at(node.sources[1], at[0])
        elif node.op is Op.GATHER:
            at = [self.at(each, index).astype(np.int64) for each in node.sources[1:]]
        values = self.at(source, _flat(at, source.shape))
        if node.op in (Op.PAD, Op.GATHER):
            inside = [(0 <= each) & (each < n) for each, n in zip(at, source.shape, strict=True)]
            return np.where(np.logical_and.reduce(inside), values, np.zeros((), values.dtype))
        return values

    def _scattered(self, node: Node, index: np.ndarray) -> np.ndarray:
        """Works out only the values that land on `index`, and scatters them over those elements."""
        places, distinct = _places(node, self.known), np.unique(index)
        (hits,) = np.isin(places, distinct).nonzero()
        arrays = (
            self.at(node.sources[0], distinct),
            self.at(node.sources[1], hits) if hits.size else np.zeros(0, node.dtype.numpy),
            np.searchsorted(distinct, places[hits]),
        )
        kinds = (node.dtype, node.dtype, dtypes.int64)
        stand_ins = {
            Node(Op.BUFFER, kind, each.shape, device=node.device): each
            for kind, each in zip(kinds, arrays, strict=True)
        }
        small = Node(Op.SCATTER, node.dtype, distinct.shape, tuple(stand_ins), node.arg)
        return interpreter.evaluate([small], stand_ins)[0][np.searchsorted(distinct, index)]

    def _lines(self, node: Node, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Many sums share a line, which is worked out once."""
        distinct, which = np.unique(starts.reshape(-1), return_inverse=True)
        return self.at(node, distinct[:, None] + offsets)[which]

    def _total(self, node: Node, index: np.ndarray) -> np.ndarray:
        """Each element's terms lie along a new last axis."""
        at, first = [each[:, None] for each in _coordinates(index, node.shape)], node.sources[0]
        if node.op is Op.CHUNK:
            rows = at[0] * node.arg[1] + np.arange(node.arg[1])
            terms = self.at(first, _flat([rows, at[1]], first.shape))
            present = rows < first.shape[0]
        elif node.op is Op.MATMUL:
            starts = (
                (source, _flat([at[0], line, 0], source.shape))
                for source, line in zip(node.sources, itertools.cycle(at[1:]))
            )
            parts = [self._lines(each, start, np.arange(each.shape[2])) for each, start in starts]
            factors = [np.concatenate(parts[side::2], 1) for side in (0, 1)]
        else:
            axes = node.arg[1] if node.op is Op.REDUCE else node.arg
            sizes = [max(source.shape[axis] for source in node.sources) for axis in axes]
            steps = dict(zip(axes, np.indices(sizes).reshape(len(sizes), -1), strict=True))
            along = [steps.get(axis, 0) for axis in range(len(at))]
            factors = [
                self._lines(each, _flat(at, each.shape), _flat(along, each.shape))
                for each in node.sources
            ]
            terms, present = factors[0], np.True_
        if node.op in (Op.DOT, Op.MATMUL):
            left, right = (each.astype(np.float64) for each in factors)
            terms = np.where(left == 0, 0, left * right)  # a hidden key's value may be stale
            return interpreter.cast(terms.sum(1), node.dtype)
        terms = np.where(
            present, terms, np.array(identity_of(node.arg[0], node.dtype), terms.dtype)
        )
        whole = Node(Op.BUFFER, node.dtype, terms.shape, device=node.device)
        return interpreter.evaluate([whole.reduce(node.arg[0], [1])], {whole: terms})[0][:, 0]


def _precision(node: Node) -> float:
    if not node.dtype.is_float:
        return 0.0
    bits = 10 if ALLOW_TF32 and node.dtype is dtypes.float32 else dtypes.finfo(node.dtype)[1]
    return 2.0**-bits


def _sample(node: Node, random: np.random.Generator) -> np.ndarray:
    """Smaller where each element is a very long sum."""
    long = node.op is Op.MATMUL and node.sources[0].shape[2] > 4096
    shape, share = node.shape, 4 if long or (node.op is Op.CHUNK and node.arg[1] > 256) else 1
    columns = next((size for size in reversed(shape) if size > 1), 1)
    columns = shape[-1] if node.op is Op.ATTENTION else columns  # each row reads all the keys
    rows, across = (
        np.unique([0, size - 1, *random.integers(size, size=count // share)])
        for size, count in ((math.prod(shape) // columns, _ROWS), (columns, _COLUMNS))
    )
    return (rows[:, None] * columns + across).reshape(-1)


def _compare(
    name: str, kernel: Kernel, node: Node, known: dict[Node, np.ndarray], stored: np.ndarray
) -> None:
    random = np.random.default_rng(0)
    index, precision = _sample(node, random), max(map(_precision, kernel.body))
    if (live := kernel.live) and node.op is not Op.CHUNK:  # it need not store the others
        place = index * (kernel.size // node.size) % live.period
        if node.op is Op.ATTENTION:
            place = _coordinates(index, node.shape)[node.arg.order.index(len(node.shape) - 2)]
        index = index[place < int(known[live.extent]) * live.stride]
        if not index.size:
            return

    def worked_out(noise: np.random.Generator | None = None) -> np.ndarray:
        return _Sampler(known, noise).at(node, index).astype(np.float64)

    def largest(values: np.ndarray) -> float:
        return np.abs(values[np.isfinite(values)]).max(initial=0)

    found, wanted = stored.reshape(-1)[index].astype(np.float64), worked_out()
    allowed = max(4 * precision, 2.0**-17) * largest(wanted) * node.dtype.is_float
    if not np.allclose(found, wanted, 0, allowed, equal_nan=True):  # as where a sum cancels
        allowed += 4 * max(largest(worked_out(random) - wanted) for _ in range(3))
    if (wrong := ~np.isclose(found, wanted, 0, allowed, equal_nan=True)).any():
        place = [int(each) for each in np.unravel_index(index[wrong][0], node.shape)]
        raise WrongValues(
            f"{name} is wrong in {wrong.sum()} of {wrong.size} elements tried: at {place} it "
            f"stores {found[wrong][0]}, not {wanted[wrong][0]}"
        )


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Checks the kernels that run in this block, which is slow and is not to be timed."""
    seen = set()

    def observe(step: Step, pointers: Sequence[int], run: Callable[[], None]) -> None:
        if not step.program or step.program.source in seen:
            return run()
        seen.add(step.program.source)
        kernel = step.kernels[-1]  # of those that share the launch
        written = pointers[step.written - len(kernel.outputs) : step.written]
        known = operands(kernel, written, pointers[len(pointers) - len(kernel.inputs) :])
        run()
        for node, address in zip(kernel.outputs, written, strict=True):
            with np.errstate(all="ignore"):
                _compare(step.name, kernel, node, known, read_node(node, address))

    execute.observers.append(observe)
    try:
        yield
    finally:
        execute.observers.remove(observe)
    if not seen:
        raise WrongValues("no kernel ran, so there was nothing to check")


def check(step: TinyJit, *arguments: Any) -> None:
    """Forgets the captures of a function that has been timed, and checks one more call."""
    step.reset()
    with checked():
        step(*arguments)
