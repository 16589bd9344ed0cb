"""What a random program should give: minigrad's semantics, run eagerly in float64 PyTorch.

Nothing here comes from minigrad. Inputs are small multiples of 1/2, so most results are exact and
must be equal. For the others, runs with added noise measure how far rounding can move them.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-22, "float64": 2**-50}
INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


class Rejected(Exception):
    """The program has no single right answer, as when it compares two rounded values."""


def require(condition):
    if not condition:
        raise Rejected


def numbers(seed, shape, dtype, limit=None):
    rng = np.random.default_rng(seed)
    if limit is not None:
        return rng.integers(-limit, limit, shape) if limit else np.zeros(shape, int)
    low = -4 if dtype[0] in "if" or dtype == "bfloat16" else 0
    values = rng.integers(low, 2 if dtype == "bool" else 5, shape)
    return np.asarray(values / 2 if dtype in EPSILON else values)


class World:
    """One run of a program."""

    def __init__(self, noise=None):
        self.noise, self.cells, self.leaves = noise, [], []
        self.may_be_stale = False  # a backward pass came after a write, and so may refuse

    def jitter(self, x, dtype):
        if self.noise is None or not x.numel():
            return x
        size = EPSILON[dtype] * max(_largest(x), 0.25)  # formulas such as 1 + tanh(x) cancel
        return x + size * torch.tensor(self.noise.uniform(-1, 1, x.shape) + self.noise.normal() / 2)

    def data(self, seed, shape, dtype, limit=None, requires_grad=None):
        value = torch.tensor(numbers(seed, shape, dtype, limit), dtype=torch.float64)
        result = Reference(Cell(self, value, dtype, True))
        if requires_grad:
            result.cell.versions.append(result.cell.value.requires_grad_())
            result.cell.owner = result
            self.leaves.append(result)
        return result

    def full(self, shape, value, dtype):
        return Reference(Cell(self, torch.full(shape, float(value)).double(), dtype, True))

    def arange(self, size):
        return Reference(Cell(self, torch.arange(size).double(), "int32", True))

    def end_call(self):
        """No gradient flows out of a jitted call."""
        for cell in self.cells:
            cell.value = cell.value if cell.owner else cell.value.detach()


class Cell:
    def __init__(self, world, value, dtype, exact):
        require(value.numel() <= 400_000 and value.ndim <= 5)
        self.world, self.value, self.dtype, self.exact = world, value, dtype, exact
        self.owner, self.versions = None, []
        world.cells.append(self)


def _largest(x):
    return float(x.detach().abs().max()) if x.numel() else 0.0


def _unary(function, exact=True, kink=False, floats=False):
    def method(self):
        require(self.dtype in EPSILON if floats else self.dtype != "bool")
        return self._result(function, exact=exact, kink=kink)

    return method


def _binary(function, dtypes=(*EPSILON, *INTEGERS), **options):
    def method(self, other):
        require(self.dtype in dtypes)
        if not isinstance(other, Reference):
            require(self.dtype in EPSILON or (self.dtype != "bool" and isinstance(other, int)))
            other = self.world.full((), other, self.dtype)
        require(other.dtype == self.dtype)
        return self._result(function, other, **options)

    return method


def _reduction(function, empty=True, **options):
    def method(self, axis, keepdim=False):
        require(empty or self.index.size)
        return self._result(lambda x: function(x, axis, keepdim), **options)

    return method


def _bitwise(function):
    return _binary(lambda x, y: function(x.long(), y.long()), ("bool", *INTEGERS))


def _comparison(function):
    return _binary(function, ("bool", *EPSILON, *INTEGERS), dtype="bool", jump=True)


class Reference:
    """A cell, and the place in it of each element."""

    __hash__ = object.__hash__

    def __init__(self, cell, index=None, detached=False):
        whole = np.arange(cell.value.numel()).reshape(cell.value.shape)
        self.cell, self.index = cell, whole if index is None else np.asarray(index)
        require(self.index.size <= 400_000 and self.index.ndim <= 5)
        self.detached, self.grad = detached, None
        self.world, self.dtype, self.shape = cell.world, cell.dtype, self.index.shape

    @property
    def value(self):
        value = self.cell.value.reshape(-1)[torch.tensor(self.index.ravel().copy())]
        return (value.detach() if self.detached else value).reshape(self.shape)

    def _result(self, function, *others, dtype=None, exact=True, kink=False, jump=False, **options):
        """A `jump` in the value or a `kink` in the slope needs operands that are known exactly."""
        dtype, operands = dtype or self.dtype, [each.value for each in (self, *others)]
        known = all(each.cell.exact for each in (self, *others))
        require(known or not (jump or (kink and any(x.requires_grad for x in operands))))
        value = function(*operands).double().clone()
        require(_largest(value) <= (2**13 if dtype in EPSILON else 2**40))
        if dtype not in EPSILON:
            value = value.detach().ne(0).double() if dtype == "bool" else value.detach().trunc()
            if dtype != "bool":
                value = torch.tensor(value.long().numpy().astype(dtype).astype(np.float64))
            require(_largest(value) <= 2**40)
            return Reference(Cell(self.world, value, dtype, True))
        rounded = value.detach().to(getattr(torch, dtype)).double()
        exact = exact and known and bool((value * 16 % 1 == 0).all())
        exact = exact and (options.get("rounds", True) or bool((rounded == value).all()))
        if options.get("sums"):
            exact = exact and _largest(function(*(x.abs() for x in operands))) < 2**15
        value = value + (rounded - value.detach()) if exact else self.world.jitter(value, dtype)
        if value.requires_grad:
            value.register_hook(lambda gradient: self._passing(gradient, dtype))
        return Reference(Cell(self.world, value, dtype, exact))

    def _passing(self, gradient, dtype):
        if gradient is not None:
            require(_largest(gradient) <= 2**12)
            return self.world.jitter(gradient, dtype)

    def _view(self, index):
        return Reference(self.cell, index, self.detached)

    def reshape(self, shape):
        return self._view(self.index.reshape(shape))

    def permute(self, order):
        return self._view(self.index.transpose(order))

    def transpose(self, first, second):
        return self._view(self.index.swapaxes(first, second))

    def expand(self, shape):
        return self._view(np.broadcast_to(self.index, shape))

    def unfold(self, axis, size, step):
        windows = np.lib.stride_tricks.sliding_window_view(self.index, size, axis)
        return self._view(windows[(slice(None),) * axis + (slice(None, None, step),)])

    def detach(self):
        return Reference(self.cell, self.index, True)

    def _places(self, key):
        key = key if isinstance(key, tuple) else (key,)
        fancy = any(isinstance(each, Reference) for each in key)
        key = [each.value.long().numpy() if isinstance(each, Reference) else each for each in key]
        return np.asarray(self.index[tuple(key)]), fancy

    def __getitem__(self, key):
        places, fancy = self._places(key)
        return self._view(places).contiguous() if fancy else self._view(places)

    def __setitem__(self, key, value):
        places, fancy = self._places(key)
        if not isinstance(value, Reference):
            value = self.world.full((), value, self.dtype)
        self._write(places, value, self.index if fancy else places)

    def assign(self, value):
        self._write(self.index, value, self.index)

    def _write(self, places, source, view):
        cell, values = self.cell, source.value.broadcast_to(places.shape).reshape(-1)
        require(source.dtype == self.dtype and np.unique(view).size == view.size)
        require(cell.owner or not self.detached or not cell.value.requires_grad)
        require(cell.owner or not self.detached or not values.requires_grad)
        kept, last = np.unique(places.ravel()[::-1], return_index=True)
        flat = cell.value.reshape(-1).index_put((torch.tensor(kept),), values.flip(0)[last])
        cell.value, cell.exact = flat.reshape(cell.value.shape), cell.exact and source.cell.exact
        self.world.may_be_stale = True
        if cell.owner:
            cell.value = cell.value.detach().requires_grad_()
            cell.versions.append(cell.value)

    def __iadd__(self, other):
        self.assign(self + other)
        return self

    def realize(self, *others):
        return self

    def contiguous(self):
        return self._result(lambda x: x)

    contiguous_backward = contiguous

    def cast(self, dtype):
        if dtype == self.dtype:
            return self
        return self._result(lambda x: x, dtype=dtype, jump=dtype not in EPSILON)._checked(self)

    def _checked(self, source):
        """A negative float has no agreed unsigned value."""
        unsigned = self.dtype[0] == "u" and source.dtype in EPSILON
        require(not unsigned or bool((source.value >= 0).all()))
        return self

    def flip(self, axis):
        return self._result(lambda x: x.flip(axis))

    def pad(self, widths, value):
        return self._result(lambda x: F.pad(x, widths, value=value))

    def cat(self, *others, dim):
        require(
            all(each.dtype == self.dtype and each.index.ndim == len(self.shape) for each in others)
        )
        return self._result(lambda *pieces: torch.cat(pieces, dim), *others)

    def tril(self, diagonal):
        return self._result(lambda x: x.tril(diagonal))

    def where(self, chosen, otherwise):
        require(self.dtype == "bool" and chosen.dtype == otherwise.dtype)
        return chosen._result(lambda x, y, test: torch.where(test != 0, x, y), otherwise, self)

    neg, abs = _unary(torch.neg), _unary(torch.abs, kink=True)
    relu = _unary(torch.relu, kink=True, floats=True)
    tanh, sigmoid, sin, exp = (
        _unary(each, exact=False, floats=True)
        for each in (torch.tanh, torch.sigmoid, torch.sin, torch.exp)
    )
    gelu = _unary(lambda x: F.gelu(x, approximate="tanh"), exact=False, floats=True)

    def floor(self):
        require(self.dtype in EPSILON)
        return self._result(torch.floor, jump=True)

    __add__, __sub__ = _binary(torch.add), _binary(torch.sub)
    __mul__ = _binary(torch.mul, rounds=False)  # a product that is summed may skip its rounding
    __truediv__ = _binary(torch.div, EPSILON, exact=False)
    __floordiv__ = _binary(lambda x, y: torch.div(x, y, rounding_mode="floor"), INTEGERS)
    __mod__ = _binary(torch.remainder, INTEGERS)
    maximum, minimum = _binary(torch.maximum, kink=True), _binary(torch.minimum, kink=True)
    __and__, __or__ = _bitwise(torch.bitwise_and), _bitwise(torch.bitwise_or)
    __xor__ = _bitwise(torch.bitwise_xor)
    __lt__, __ge__, __eq__ = _comparison(torch.lt), _comparison(torch.ge), _comparison(torch.eq)

    max, min = (_reduction(each, empty=False, kink=True) for each in (torch.amax, torch.amin))
    argmax = _reduction(torch.argmax, empty=False, dtype="int32", jump=True)
    any = _reduction(lambda x, axis, keep: x.ne(0).sum(axis, keep), dtype="bool", jump=True)

    def _total(self):
        small = self.dtype in ("bool", "int8", "uint8", "int16", "uint16")
        return "u" * (self.dtype[0] == "u") + "int32" if small else self.dtype

    def sum(self, axis=None, keepdim=False):
        return self._result(lambda x: x.sum(axis, keepdim), dtype=self._total(), sums=True)

    def mean(self, axis, keepdim):
        require(self.dtype in EPSILON)
        return self._result(lambda x: x.mean(axis, keepdim), exact=False)

    def prod(self, axis, keepdim):
        require(self.shape[axis] <= 5 and self.dtype != "bool")
        return self._result(lambda x: x.prod(axis, keepdim), exact=False, kink=True)

    def cumsum(self, axis):
        return self._result(lambda x: x.cumsum(axis), dtype=self._total(), sums=True)

    def cummax(self, axis):
        return self._result(lambda x: x.cummax(axis)[0], kink=True)

    def _smooth(self, function, *others):
        require(all(each.index.size for each in (self, *others)) and self.dtype in EPSILON)
        require(all(_largest(each.value) <= 16 for each in (self, *others)))
        return self._result(function, *others, exact=False)

    def softmax(self, axis):
        return self._smooth(lambda x: x.softmax(axis))

    def log_softmax(self, axis):
        return self._smooth(lambda x: x.log_softmax(axis))

    def layernorm(self, axis, eps):
        def normal(x):
            centered = x - x.mean(axis, True)
            return centered / (centered.square().mean(axis, True) + eps).sqrt()

        return self._smooth(normal)

    def __matmul__(self, other):
        require(other.dtype == self.dtype != "bool")
        return self._result(torch.matmul, other, sums=True)

    def conv2d(self, weight, **options):
        require(self.index.size and weight.dtype == self.dtype in EPSILON)
        return self._result(lambda x, w: F.conv2d(x, w, **options), weight, sums=True)

    def scaled_dot_product_attention(self, key, value, attn_mask=None, is_causal=False):
        def attend(q, k, v, mask=None):
            scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
            require(_largest(scores) <= 24)
            allowed = torch.ones(scores.shape[-2:]).tril(0 if is_causal else 1 << 30) != 0
            if mask is not None and attn_mask.dtype == "bool":
                allowed = mask != 0
            elif mask is not None:
                scores = scores + mask
            masked = torch.where(allowed, self.world.jitter(scores, self.dtype), -1e9)
            shifted = masked - masked.amax(-1, keepdim=True).detach() if masked.numel() else masked
            # Fused attention finds this one's gradient from the output, so it is rounded apart.
            total = shifted.logsumexp(-1, keepdim=True)
            weights = (shifted - total).exp()
            for each in (each for each in (scores, total, weights) if each.requires_grad):
                each.register_hook(lambda gradient: self._passing(gradient, self.dtype))
            return self.world.jitter(weights * allowed, self.dtype) @ v

        require(key.dtype == value.dtype == self.dtype)
        return self._smooth(attend, key, value, *[attn_mask] * (attn_mask is not None))

    def _along(self, axis, index):
        size = self.shape[axis]
        require(bool(((-size <= index.value) & (index.value < size)).all()))
        return index.value.long() % max(size, 1)

    def gather(self, axis, index):
        return self._result(lambda x: x.gather(axis, self._along(axis, index)))

    def scatter_reduce(self, axis, index, source, how):
        require(source.dtype == self.dtype != "bool")
        return self._result(
            lambda x, y: x.scatter_reduce(axis, self._along(axis, index), y, how),
            source,
            kink=how != "sum",
            sums=True,
        )

    def backward(self):
        require(self.value.requires_grad)
        for cell in [cell for cell in self.world.cells if cell.owner]:
            found = torch.autograd.grad(self.value, cell.versions, None, True, allow_unused=True)
            if found := [each for each in found if each is not None]:
                gradient = self._passing(sum(found), cell.dtype)
                total = Reference(Cell(self.world, gradient, cell.dtype, False))
                if cell.owner.grad is None:
                    cell.owner.grad = total
                else:
                    cell.owner.grad += total
