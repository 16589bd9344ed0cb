"""Diagonals and matrix factorizations, over the last two axes.

An iteration keeps its step in a tensor, so all of its steps run the same few kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from minigrad.dtype import dtypes
from minigrad.engine.cell import active
from minigrad.ir import composite
from minigrad.ir.node import Node, positions
from minigrad.ir.ops import Op
from minigrad.tensor.checks import OperandError, integers, to_axis
from minigrad.tensor.functions import wide_float
from minigrad.tensor.operands import Topic

Matrix = Any  # a Tensor of float32 or float64


def _stored(x: Matrix) -> Matrix:
    return x.contiguous().contiguous_backward()


def _identity(like: Matrix, rows: int, columns: int) -> Matrix:
    eye = like.eye(rows, columns, dtype=like.dtype, device=like.device)
    return eye.expand(*like.shape[:-2], rows, columns)


def _magnitude(x: Matrix) -> Matrix:
    """A divisor that keeps the squares of the elements from overflowing or vanishing."""
    largest = x.detach().abs().max((-2, -1), keepdim=True)
    return (largest > 0).where(largest, 1)


def _reflected(x: Matrix, normal: Matrix) -> Matrix:
    return x - normal * (normal * x).sum(-2, keepdim=True)


def _householder(x: Matrix, width: int, keep: Callable[[Matrix], Matrix]) -> tuple[Matrix, Matrix]:
    """The first `width` columns of Q, and R. `keep` puts each step's results in memory."""
    rows, columns = x.shape[-2:]
    row = x.arange(rows, device=x.device)[:, None]
    step, normals = keep(x.full((1,), 0, x.device)), []
    for _ in range(min(rows, columns)):
        column = (row >= step).where(x[..., step], 0)
        column = column / _magnitude(column)
        square = column.square().sum(-2, keepdim=True)
        length, head = (square > 0).where(square, 1).sqrt(), column[..., step, :]
        normal = (row == step).where(column + (head < 0).where(-length, length), column)
        normal = (square > 0).where(normal * (length * (length + head.abs())).rsqrt(), 0)
        normals.append(keep(normal))
        x, step = keep(_reflected(x, normals[-1])), keep(step + 1)
    q = keep(_identity(x, rows, width))
    for normal in reversed(normals):
        q = keep(_reflected(q, normal))
    return q, x.triu()


def _rotated(lines: Matrix, length: int) -> Matrix:
    """Makes the first `length` elements of each line orthogonal to those of its partner, which is
    half of the lines away."""
    first, second = lines.chunk(2, -2)
    a, b = first[..., :length], second[..., :length]
    cross, gap = (a * b).sum(-1, keepdim=True), (b * b - a * a).sum(-1, keepdim=True) / 2
    reach = gap.abs() + (gap * gap + cross * cross).sqrt()
    tangent = (reach > 0).where((gap < 0).where(-cross, cross) / reach, 0).clamp(-1, 1)
    cosine = (tangent * tangent + 1).rsqrt()
    return ((first - tangent * second) * cosine).cat((second + tangent * first) * cosine, dim=-2)


def _are_orthogonal(lines: Matrix) -> bool:
    precision = 2.0 ** -dtypes.finfo(lines.dtype)[1]
    products = lines @ lines.transpose(-2, -1)
    lengths = products.diagonal(0, -2, -1).sqrt()[..., None] + precision
    return not (products.triu(1).abs() > 4 * precision * lengths * lengths.mT).any().item()


def _jacobi(x: Matrix) -> tuple[Matrix, Matrix]:
    """For a matrix that is not wide: an orthogonal V for which `x @ V` has orthogonal columns, and
    that product. Both are transposed."""
    rows, columns = x.shape[-2:]
    half = (columns + 1) // 2
    lines = x.mT.cat(_identity(x, columns, columns), dim=-1)
    lines = lines.pad((0, 0, 0, columns % 2)).realize()
    # A tournament: all but line 0 move one seat round the table, until each has met every other.
    seats = [*range(1, half), *range(2 * half - 1, half - 1, -1)]
    moves = dict(zip(seats, seats[1:] + seats[:1], strict=True))
    order = type(x)([moves.get(seat, 0) for seat in range(2 * half)], x.device)
    for _ in range(8 + 2 * columns.bit_length()):
        for _ in seats:
            lines = _rotated(lines, rows)[..., order, :].realize()
        if not active.recording and _are_orthogonal(lines[..., :rows]):  # a replay cannot stop
            break
    lines = lines[..., :columns, :]
    lines = lines * lines[..., rows:].square().sum(-1, keepdim=True).rsqrt()  # rounding drifts
    return lines[..., rows:], lines[..., :rows]


def _singular(x: Matrix, width: int) -> tuple[Matrix, Matrix, Matrix]:
    """`width` columns of U, S as a row, and V."""
    scale = _magnitude(x)
    right, left = _jacobi(x / scale)
    values, order = left.square().sum(-1, keepdim=True).sqrt().sort(-2, descending=True)
    right, left = (each.gather(-2, order.expand(each.shape)).mT for each in (right, left))
    # Dividing by the values would not give orthogonal columns where they are near zero.
    u, r = _householder(left.contiguous().realize(), width, lambda each: each.realize())
    flipped = (r.diagonal(0, -2, -1) < 0).pad((0, width - x.shape[-1]))[..., None, :]
    return flipped.where(-u, u), values.mT * scale, right


def _differentiable(x: Node, *factors: Node) -> list[Node]:
    return [composite.composite("svd", each, [x, *factors], i) for i, each in enumerate(factors)]


@composite.gradient_of("svd")
def _svd_gradient(gradient: Node, output: Node, x: Node, *factors_and_part: Any) -> list[Any]:
    *factors, part = factors_and_part
    (u, s, v), count = _differentiable(x, *factors), x.shape[-1]
    u = u.slice_axis(len(u.shape) - 1, range(count))  # as in PyTorch, further columns have none
    gradient = gradient.slice_axis(len(u.shape) - 1, range(count))
    if part == 1:
        return [(u * gradient).matmul(v.swap()), None, None, None]
    diagonal = positions((count, 1), 0, x.device).equals(positions((count,), 0, x.device))
    along = (v if part else u).swap().matmul(gradient)
    turn = (along - along.swap()) / diagonal.where(1, s * s - s.swap() * s.swap())
    left = u.matmul(turn * (s.swap() if part else s))
    if not part and x.shape[-2] > count:
        left = left + (gradient - u.matmul(along)) / s
    return [left.matmul(v.swap()), None, None, None]


class LinearAlgebra(Topic):
    transpose: Callable[..., Self]

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        self._check_matrix("mT")
        return self.transpose(-2, -1)

    def _check_matrix(self, operation: str) -> None:
        if self.ndim < 2:
            raise OperandError(f"{operation}: {self!r} needs at least two axes")

    def _matrix(self, operation: str) -> tuple[Matrix, Callable[[Matrix], Any]]:
        """This tensor in float32 or float64, and what gives a result its dtype."""
        self._check_matrix(operation)
        node, dtype = wide_float(self.node)
        return self._computed(node), lambda result: result.cast(dtype)

    def diag(self) -> Self:
        """The square matrix that has this vector as its diagonal."""
        if self.ndim != 1:
            raise OperandError(f"diag: {self!r} is not a vector; to read a diagonal, use diagonal")
        row, column = (positions(self.shape * 2, axis, self.device) for axis in (0, 1))
        return self._computed(row.equals(column).where(self.node, 0))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A view of the elements `[i, i + offset]` of two axes, as the last axis."""
        self._check_matrix("diagonal")
        axes = [to_axis("diagonal", dim, self.ndim) for dim in (dim1, dim2)]
        if axes[0] == axes[1]:
            raise OperandError(f"diagonal: {dim1} and {dim2} are the same axis of {self!r}")
        x = self.node.permute([axis for axis in range(self.ndim) if axis not in axes] + axes)
        (offset,), (rows, columns) = integers("diagonal", [offset]), map(int, x.shape[-2:])
        count = min(rows + min(offset, 0), columns - max(offset, 0))
        places = range(max(offset, -offset * columns), rows * columns, columns + 1)
        x = x.reshape((*x.shape[:-2], rows * columns))
        return self._viewed(x.slice_axis(self.ndim - 2, places[:count] if count > 0 else range(0)))

    def qr(self) -> tuple[Self, Self]:
        """A square, orthogonal Q and an upper triangular R whose product is this matrix."""
        x, rounded = self._matrix("qr")
        q, r = _householder(x, x.shape[-2], _stored)
        return rounded(q), rounded(r)

    def svd(self, full_matrices: bool = True) -> tuple[Self, Self, Self]:
        """U, the singular values from the largest down, and the transpose of V.

        They are computed at once. Without `full_matrices`, U and V have a column for each value.
        """
        x, rounded = self._matrix("svd")
        x = x.mT if (wide := x.shape[-2] < x.shape[-1]) else x
        rows, count = map(int, x.shape[-2:])
        width = rows if full_matrices else count
        if x.numel():
            found = _singular(x.detach(), width)
        else:
            found = _identity(x, rows, width), _identity(x, 1, count), _identity(x, count, count)
        source = self.node.cast(x.dtype)  # `x` has been stored, and may have lost its history
        nodes = _differentiable(
            source.swap() if wide else source, *(each.node.mark(Op.DETACH) for each in found)
        )
        u, s, v = (self._computed(node) for node in nodes)
        u, v = (v, u) if wide else (u, v)
        return (
            rounded(u),
            rounded(self._computed(s.node.reshape(s.shape[:-2] + (count,)))),
            rounded(v.mT),
        )

    def newton_schulz(self, steps: int, params: Sequence[float], eps: float = 1e-7) -> Self:
        """Scales this matrix to a norm of 1. Each step then replaces every singular value s with
        `params[0] * s + params[1] * s**3 + ...`, which can bring them all near 1."""
        x, rounded = self._matrix("newton_schulz")
        if not params:
            raise OperandError("newton_schulz: params needs at least one coefficient")
        x = rounded(x / (x.square().sum((-2, -1), keepdim=True).sqrt() + eps))
        x = x.mT if (tall := self.shape[-2] > self.shape[-1]) else x
        for _ in range(steps):
            power = gram = x @ x.mT
            higher = None
            for coefficient in params[1:]:
                higher = power * coefficient if higher is None else higher + power * coefficient
                power = power @ gram
            x = x * params[0] if higher is None else x * params[0] + higher @ x
        return x.mT if tall else x
