"""Writes random programs as Python text, which runs on minigrad and on the reference alike."""

import contextlib
import math
import random
from dataclasses import dataclass, field

from .reference import EPSILON, INTEGERS, Rejected, World

DTYPES = [*["float32"] * 8, *["float16", "bfloat16"] * 2, "float64", "int32", "bool", *INTEGERS]
SMALL = [*[1, 2, 3, 4, 4, 5, 7, 8, 8, 16] * 3, 0, 17, 33]
# These reach reductions in two levels, column chunks, long scans, many tiles and split K.
LARGE = [
    *[(70001,), (2, 40000), (3, 9001), (2, 20480), (600, 24), (1100, 8), (257, 130), (64, 1024)],
    *[(320, 96), (130, 72), (2, 300, 16), (3, 70, 40), (2, 2, 130, 16), (16, 2048), (40, 1536)],
    *[(2048, 32), (33, 4100), (1, 2, 600, 8), (200, 64), (128, 128), (5, 300), (2, 3, 12, 12)],
    *[(1, 128), (1, 1, 200), (256,), (1, 77), (4, 256), (1, 2, 1, 64)],  # and matrix-vector kernels
]
# How NumPy, PyTorch and Python refuse a line that makes no sense.
INVALID = (Rejected, ArithmeticError, AttributeError, LookupError, NameError, RuntimeError)
INVALID += (TypeError, ValueError)


@dataclass
class Program:
    """`step` is called once, or several times under TinyJit with `between` run after each."""

    setup: list = field(default_factory=list)
    arguments: dict = field(default_factory=dict)
    body: list = field(default_factory=list)
    results: list = field(default_factory=list)
    between: list = field(default_factory=list)

    def texts(self, mode):
        """With fewer calls each time, in case the reference rejects a later one."""
        return map(self.text, (4, 3, 2, 1) if mode == "jitted" else (1,))

    def text(self, turns):
        state = [line.split(" ")[0] for line in self.setup]
        return "\n".join(
            [
                *self.setup,
                "@jit",
                f"def step({', '.join([*self.arguments, 'p'])}):",
                *(f"    {line}" for line in self.body),
                f"    return [{', '.join(self.results)}]",
                f"for turn in range({turns}):",
                *(f"    {name} = {source}" for name, source in self.arguments.items()),
                f"    r = step({', '.join([*self.arguments, 'position(turn * 2 % 3)'])})",
                *(f"    {line}" for line in self.between),
                f"    keep({', '.join(['*r', *self.arguments])})",
                f"keep({', '.join(state)})",
            ]
        )


class Writer:
    """Proposes lines, and keeps those that the reference can run."""

    def __init__(self, seed, large):
        self.random, self.world, self.program = random.Random(seed), World(), Program()
        self.choice, self.count = self.random.choice, 0
        self.large, self.dtype = self.chance(0.12) or large, self.choice(DTYPES)
        self.shape = self.choice(LARGE) if self.large else self.small_shape()
        self.scope = {name: getattr(self.world, name) for name in ("data", "full", "arange")}
        self.scope.update(p=0, turn=0, peek=lambda x: None)
        self.names, self.leaves = [], []

    def chance(self, probability):
        return self.random.random() < probability

    def small_shape(self):
        return tuple(self.choice(SMALL) for _ in range(self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4])))

    def data(self, shape, dtype, extra="", seed=""):
        return f"data({self.random.randrange(1000)}{seed}, {tuple(shape)}, {dtype!r}{extra})"

    def pick(self):
        """Mostly a recent tensor, so that chains grow."""
        return self.choice(self.names[-2:] if self.chance(0.6) else self.names)

    def like(self, shape, dtype, broadcast=False):
        """Text for a tensor of this shape: one that exists if it can be, and otherwise new data."""
        shape, options = tuple(shape), []
        if broadcast and self.chance(0.35):
            shape = tuple(1 if self.chance(0.5) else n for n in shape)[self.chance(0.3) :]
        for name in self.names:
            other = self.scope[name]
            cast = f".cast({dtype!r})" * (other.dtype != dtype)
            if other.shape == shape:
                options += [name + cast] * (1 if cast else 4)
            if len(shape) > 1 and other.shape == (*shape[:-2], shape[-1], shape[-2]):
                options.append(f"{name}.transpose(-1, -2){cast}")
            elif math.prod(other.shape) == math.prod(shape) and other.shape != shape:
                options.append(f"{name}.reshape({shape}){cast}")
        if options and self.chance(0.8):
            return self.choice(options)
        if self.chance(0.1):
            return f"full({shape}, {self.choice([0, 1])}, {dtype!r})"
        return self.data(shape, dtype)

    def key(self, shape):
        parts = []
        for size in shape[: self.random.randint(1, len(shape))]:
            start, stop = sorted(self.random.randint(0, size) for _ in range(2))
            options = [":", ":", f"{start}:", f":{stop}", f"{start}:{stop}", "::2", "::-1"]
            options += [f"{stop}:{start}:-2", "1::3", "None, :", str(start - 1)]
            if size > 2:
                options += ["p", f"p:p + {self.random.randint(1, size - 2)}"]
            parts.append(self.choice(options))
        return ", ".join(parts)

    def view(self, x, shape, dtype):
        axes = self.random.sample(range(len(shape)), len(shape))
        left, sizes = math.prod(shape), []
        while left > 1 and len(sizes) < 2 and self.chance(0.8):
            sizes.append(self.choice([n for n in range(1, 65) if left % n == 0]))
            left //= sizes[-1]
        wider = (*[2] * self.chance(0.4), *(self.choice([3, 8]) if n == 1 else n for n in shape))
        return self.choice(
            [
                lambda: f"{x}.reshape({(*sizes, left)})",
                lambda: f"{x}.permute({tuple(axes)})" if axes else x,
                lambda: f"{x}.expand({wider})",
                *[lambda: f"{x}[{self.key(shape)}]"] * 2,
                lambda: self.choice(
                    [f"{x}.unfold({axes[0]}, 2, {len(sizes) + 1})", f"{x}.detach()"]
                ),
            ]
        )()

    def movement(self, x, shape, dtype):
        axis = self.random.randrange(len(shape))
        widths = tuple(self.choice([0, 0, 1, 2, 3]) for _ in range(2 * (len(shape) - axis)))
        sizes = [self.choice([shape[axis], 1, 2, 0]) for _ in range(self.choice([1, 1, 2, 3]))]
        sizes *= 7 if self.chance(0.05) else 1
        pieces = [self.like((*shape[:axis], n, *shape[axis + 1 :]), dtype) for n in sizes]
        joined = f"{x}.cat({', '.join(pieces)}, dim={axis})"
        padded = f"{x}.pad({widths}, value={self.choice([0, 0, 1])})"
        triangle = f"{x}.tril({self.choice([0, -1, 'p'])})"
        return self.choice([f"{x}.flip({axis})", padded, padded, joined, joined, triangle])

    def unary(self, x, shape, dtype):
        names = "neg abs relu tanh sigmoid sin exp gelu floor contiguous contiguous_backward"
        if self.chance(0.3):
            return f"{x}.cast({self.choice(DTYPES)!r})"
        return f"{x}.{self.choice(names.split())}()"

    def binary(self, x, shape, dtype):
        y = self.like(shape, dtype, True) if self.chance(0.8) else self.choice([1, 2, 3, 0.5, "p"])
        forms = ["{} + {}", "{} - {}", "{} * {}"] * 3 + ["{} < {}", "{} >= {}", "{} == {}"]
        forms += ["{}.maximum({})", "{}.minimum({})"]
        forms += (
            ["{} / (({}).abs() + 1)"] if dtype in EPSILON else ["{} & {}", "{} | {}", "{} ^ {}"]
        )
        forms += ["{} // 3", "{} % 3"] * (dtype in INTEGERS)
        if self.chance(0.12):
            test = self.like(shape, "bool", True)
            test = f"(arange({shape[-1]}) < p + 1)" if shape and self.chance(0.3) else test
            return f"{test}.where({x}, {self.like(shape, dtype, True)})"
        return self.choice(forms).format(x, f"({y})" if isinstance(y, float) else y)

    def reduction(self, x, shape, dtype):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        axis, keep = self.choice([axes[0], -1]), self.chance(0.5)
        several = self.choice([axis, tuple(axes)])
        forms = [f"{name}({several}, {keep})" for name in "sum sum sum max min mean any".split()]
        forms += [f"argmax({axis}, {keep})", f"prod({axis}, {keep})", f"layernorm({several}, 0.5)"]
        forms += [f"{name}({axis})" for name in ("cumsum", "cummax", "softmax", "log_softmax")]
        if self.chance(0.15):
            return f"{x} - {x}.{self.choice(['sum', 'max'])}({several}, True)"
        return f"{x}.{self.choice(forms)}"

    def dot(self, x, shape, dtype):
        width = self.choice([1, 8, 16, 24, 45, 64, 136, 264] if self.large else SMALL)
        batch = self.choice([(), shape[:-2], tuple(self.choice([1, n]) for n in shape[:-2])])
        if len(shape) == 4 and self.chance(0.5):
            weight = self.like((self.choice([1, 3, 8]), shape[1], 2, self.choice([1, 3])), dtype)
            return (
                f"{x}.conv2d({weight}, stride={self.choice([1, 2])}, padding={self.choice([0, 1])})"
            )
        right, turned = (*batch, shape[-1], width), (*batch, width, shape[-1])
        return self.choice(
            [
                lambda: f"{x} @ {self.like(right, dtype)}",
                lambda: f"{x} @ {self.like(turned, dtype)}.transpose(-1, -2)",
                lambda: f"{x}.transpose(-1, -2) @ {self.like((*shape[:-1], width), dtype)}",
                lambda: f"{x} @ {self.like(shape[-1:], dtype)}",
                lambda: f"({x}[..., None] * {self.like(right[-2:], dtype)}).sum(-2)",
            ]
        )()

    def attention(self, x, shape, dtype):
        *batch, queries, depth = shape
        keys = self.choice([queries, queries, 1, 5, 24, *[70, 512] * (self.large or queries < 3)])
        if depth > 300 or queries * keys * math.prod(batch) > 100_000:
            raise Rejected
        batch = [1 if self.chance(0.15) else n for n in batch]
        key = self.like((*batch, keys, depth), dtype)
        value = self.like((*batch, keys, self.choice([depth, depth, 3, 16])), dtype)
        scores = (*shape[:-1], keys)
        bias = self.like(scores, dtype, True)
        if self.chance(0.3):
            return f"(({x} @ {key}.transpose(-1, -2)) * 0.25 + {bias}).softmax(-1) @ {value}"
        masks = [bias, self.like(scores, "bool", True), f"arange({keys}) < p + {keys // 2}"]
        masks.append(f"arange({keys}) >= arange({queries})[:, None] - p")
        mask = self.choice(["", ", is_causal=True", *(f", attn_mask={each}" for each in masks)])
        return f"{x}.scaled_dot_product_attention({key}, {value}{mask})"

    def indices(self, shape, size):
        return self.data(shape, self.choice(["int32", "int32", "int64"]), f", {size}")

    def indexed(self, x, shape, dtype):
        axis = self.random.randrange(len(shape))
        sizes = (*shape[:axis], self.choice([shape[axis], *SMALL]), *shape[axis + 1 :])
        index, how = self.indices(sizes, shape[axis]), self.choice(["sum", "sum", "amax"])
        return self.choice(
            [
                f"{x}.gather({axis}, {index})",
                f"{x}[{':, ' * axis}{self.indices(self.small_shape()[:2], shape[axis])}]",
                f"{x}.scatter_reduce({axis}, {index}, {self.like(sizes, dtype)}, {how!r})",
            ]
        )

    def write(self, x, shape, dtype):
        x = self.choice(self.names)
        shape, dtype = self.scope[x].shape, self.scope[x].dtype
        if not shape or self.chance(0.4):
            value = self.like(shape, dtype, True)
            forms = [value, f"{x} + {value}", f"{x}.flip(0) * 2", f"{x} - {x}.max(-1, True)"]
            return f"{x}.assign({self.choice(forms)})"
        key = self.key(shape) if self.chance(0.8) else self.indices((3,), shape[0])
        value = self.like(eval(f"{x}[{key}]", self.scope).shape, dtype, True)
        own = [f"{x}[{self.key(shape)}]", f"{x}[{key}].flip(0)", "1"]
        return f"{x}[{key}] {self.choice(['=', '=', '+='])} {self.choice([value] * 4 + own)}"

    def gradient(self, x, shape, dtype):
        if self.leaves and self.chance(0.2):
            leaf = self.choice(self.leaves)
            return self.choice(
                [f"{leaf}.grad = None", f"{leaf}.assign({leaf} - {leaf}.grad * 0.5)"]
            )
        return f"({x} * {self.data(shape, dtype)}).sum().backward()"

    def event(self, x, shape, dtype):
        other = self.choice(self.names)
        forms = [f"{other}.realize()", f"{x}.realize({other})", f"peek({other})"]
        return self.choice(forms + [f"del {other}"] * 3 * (other[0] == "t" and len(self.names) > 2))

    def add_line(self, lines, expressions, statements):
        for _ in range(20):
            kind, x = self.choice(expressions + statements), self.pick()
            with contextlib.suppress(*INVALID):
                line = kind(x, self.scope[x].shape, self.scope[x].dtype)
                name = f"t{self.count}"
                line = f"{name} = {line}" if kind in expressions else line
                exec(line, self.scope)
                self.count += 1
                self.names += [name] * (kind in expressions)
                self.names = [each for each in self.names if each in self.scope]
                return lines.append(line)

    def source(self, name, seed=""):
        shape = self.shape if self.chance(0.7) else self.small_shape()
        dtype = self.dtype if self.chance(0.8) else self.choice(DTYPES)
        leaf = dtype in EPSILON and self.chance(0.5)
        text = self.data(shape, dtype, ", requires_grad=True" * leaf, seed)
        if not leaf and self.chance(0.3):
            view = f"{self.data((3, *shape), dtype, seed=seed)}[{'turn % 3' if seed else 1}]"
            text = self.choice([view, f"full({shape}, 1, {dtype!r})", f"{text}.contiguous()"])
        self.scope[name] = eval(text, self.scope)
        self.names.append(name)
        self.leaves += [name] * leaf
        return text

    def begin(self):
        """Writes the function's first lines."""

    def written(self):
        program = self.program
        state = [f"s{i}" for i in range(self.random.randint(1, 2))]
        program.setup = [f"{name} = {self.source(name)}" for name in state]
        for name in [f"a{i}" for i in range(self.random.randint(0, 2))]:
            if self.chance(0.1):
                program.arguments[name] = self.choice(self.names)
                self.scope[name] = self.scope[program.arguments[name]]
                self.names.append(name)
            else:
                program.arguments[name] = self.source(name, " + turn")
        outer = list(self.names)
        self.begin()
        expressions = [self.view, self.binary, self.reduction] * 3 + [self.unary, self.dot] * 2
        expressions += [self.movement, self.indexed] * 2 + [self.attention] * 4
        statements = [self.write] * self.choice([0, 3, 8]) + [self.event] * self.choice([0, 4])
        for _ in range(self.random.randint(2, 6 if self.large else 12)):
            self.add_line(program.body, expressions, statements + [self.gradient])
        for _ in range(bool(self.leaves)):
            self.add_line(program.body, [], [self.gradient])
        program.results = self.names[-1:] + [name for name in self.names[:-1] if self.chance(0.25)]
        # TinyJit returns a view of its arguments or state as a copy, so take one in every mode.
        shared = [self.scope[name].cell for name in outer]
        if any(self.scope[name].cell in shared for name in program.results):
            program.between.append("r = [x.contiguous() for x in r]")
        self.names = outer
        for _ in range(self.choice([0, 0, 1, 2])):
            self.add_line(program.between, [self.binary, self.view], [self.write, self.event])
        program.between += [f"keep({name})" for name in self.names if name not in outer]
        return program


def generate(seed, large=False):
    while True:
        with contextlib.suppress(Rejected):
            return Writer(seed, large).written()
        seed += 1 << 40
