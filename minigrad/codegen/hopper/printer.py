"""CUDA C for Hopper: tensor maps, shared memory, and products of whole warpgroups."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.program import Program, Target, TensorMap
from minigrad.dtype import DType, dtypes
from minigrad.helpers import round_up
from minigrad.ir.index import Expr, literal
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

GROUP = 128  # threads that multiply together
LINE = 128  # bytes in each line of a tile in shared memory
LOG2_E = math.log2(math.e)

_TYPES = {dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "tf32"}
_TYPES |= {dtypes.fp8e4m3: "e4m3", dtypes.fp8e5m2: "e5m2"}


def kind_of(dtype: DType) -> str:
    """Its name in tiles.h."""
    return _TYPES[dtype].upper()


def _instruction(width: int, dtype: DType, other: DType, in_registers: bool) -> str:
    """`multiply` for 64 by `width` sums. No template can list so many registers."""
    count, name, shape = width // 2, _TYPES[dtype], f"m64n{width}k{32 // dtype.itemsize}"
    left = "{" + ", ".join(f"%{count + 4 + i}" for i in range(4)) + "}"
    flags = [f"%{count + 2}"] * (not in_registers) + [f"%{count + 3}"]
    operands = [
        "{" + ", ".join(f"%{i}" for i in range(count)) + "}",
        left if in_registers else f"%{count + 4}",
        f"%{count}, p, 1, 1",
        *flags * dtype.is_half,
    ]
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    first = ", ".join(f'"r"(a[{i}])' for i in range(4)) if in_registers else '"l"(a)'
    return (
        f"template <Kind, int flip_a, int flip_b> INLINE void multiply(f32 (&sums)[{count}], "
        f"{'const u32 *a' if in_registers else 'u64 a'}, u64 b, int add) {{\n"
        f'    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; "\n'
        f'        "wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{_TYPES[other]} '
        f'{", ".join(operands)}; }}"\n'
        f'        : {sums}\n        : "l"(b), "r"(add), "n"(flip_a), "n"(flip_b), {first});\n}}\n'
    )


class HopperPrinter(CUDAPrinter):
    headers = (*CUDAPrinter.headers, "hopper/primitives.h", "hopper/tiles.h")
    few_warps = True

    def __init__(self, kernel: Kernel, width: int, copies: int) -> None:
        super().__init__(kernel, width)
        self.copies, self.shared_bytes = copies, 0
        self.narrow = all(node.dtype.is_narrow for node in kernel.outputs)
        self.maps: list[TensorMap] = []
        self.instructions: dict[str, None] = {}
        self.channels: list[tuple[str, int, int]] = []
        self.globals, self.openings = "", list[str]()
        self.line(
            "extern __shared__ __align__(1024) char shared[];",
            "int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);",  # now known to be uniform
        )

    def operands(self, expr: Expr) -> tuple[Expr, ...]:
        return (power,) if (power := self._sigmoid_power(expr)) else super().operands(expr)

    def _sigmoid_power(self, expr: Expr) -> Expr | None:
        """The x of 1 / (exp(x) + 1), if all results are too short to show its last digits."""
        if expr.op is not Op.DIV or expr.dtype is not dtypes.float32 or not self.narrow:
            return None
        one, total = expr.sources
        if one is not literal(1.0, expr.dtype) or total.op is not Op.ADD:
            return None
        power, other = total.sources
        return power.sources[0] if power.op is Op.EXP and other is one else None

    def formula(self, expr: Expr) -> str:
        if power := self._sigmoid_power(expr):
            return f"rough_inverse(two_to({self(power)} * {self.real(LOG2_E)}) + 1)"
        return super().formula(expr)

    def reserve(self, name: str, nbytes: int, alignment: int = 1024, kind: str = "char") -> None:
        start = round_up(self.shared_bytes, alignment)
        self.line(f"{kind} *{name} = ({kind} *)(shared + {start});")
        self.shared_bytes = start + nbytes

    def barrier(self, name: str, arrivals: int) -> None:
        self.reserve(name, 8, 8, "u64")
        self.openings.append(f"make_barrier({name}, {arrivals});")

    def channel(
        self, name: str, stages: int, nbytes: int, takers: int, fillers: int = 1, room: int = 0
    ) -> None:
        """See tiles.h. It takes `room` bytes, if that is more than its stages do."""
        self.reserve(f"{name}_room", max(stages * nbytes, room))
        self.channels.append((name, stages, nbytes))
        self.openings.append(f"{name}.open({fillers}, {takers});")

    def open_channels(self) -> None:
        """Comes after all tiles are reserved, so that barriers do not break their alignment."""
        for name, stages, nbytes in self.channels:
            self.reserve(f"{name}_barriers", 16 * stages, 8, "u64")
            self.line(f"Channel<{stages}, {nbytes}> {name}({name}_room, {name}_barriers);")
        with self.block("if (threadIdx.x == 0)"):
            for place in range(len(self.maps)):
                self.line(f"EACH(i, {self.copies}) prefetch_map(maps.at[{place}][i]);")
            self.line(*self.openings, "publish();")
        if self.seats:
            self.take_seat()
        else:
            self.line("__syncthreads();", *["u32 copy = blockIdx.y;"] * (self.copies > 1))

    def take_seat(self) -> None:
        """Defines `seat`, among those of the block's copy."""
        table = f"(u64 *)table.at[{self.copies * len(self.parameters)}]"
        seats, each = table if self.copies > 1 else "seats", self.seats // self.copies
        self.reserve("seat_room", 4, 4, "u32")
        self.line(
            f"if (threadIdx.x == 32) *seat_room = take_seat({seats}, {self.seats});",
            "__syncthreads();",
            "u32 seat = __shfl_sync(~0u, *seat_room, 0);",
        )
        if self.copies > 1:
            self.line(
                f"u32 copy = seat / {each};",
                f"if (copy >= {self.copies}) return wait_for_previous();",
                f"seat %= {each};",
                *self.own_pointers("copy", self.copies),
            )

    def roles(
        self,
        warps: int,
        multiply: Callable[[], None],
        serve: Callable[[], None],
        lend: bool,
        kept: int = 40,
    ) -> None:
        """The first `warps` multiply. A warpgroup serves them, and may `lend` them all of its
        registers but those `kept`."""
        with self.block(f"if (warp < {warps})"):
            self.line(*[f"take_registers<{(504 - kept) // 2}>();"] * lend)
            multiply()
        with self.block("else"):
            self.line(*[f"give_registers<{kept}>();"] * lend)
            serve()

    def real(self, value: float) -> str:
        return self(literal(dtypes.float32.hold(value), dtypes.float32))

    def tensor_map(self, description: TensorMap) -> str:
        self.maps.append(description)
        return f"maps.at[{len(self.maps) - 1}][{'copy' if self.copies > 1 else 0}]"

    def multiply(
        self,
        width: int,
        dtype: DType,
        flips: tuple[bool, bool],
        registers: bool,
        second: DType | None = None,
    ) -> str:
        """The function that makes one such product. `flips` says which operands are transposed.
        In FP8, the `second` has a type of its own."""
        self.instructions[_instruction(width, dtype, second or dtype, registers)] = None
        kind = "_".join(kind_of(each) for each in (dtype, second) if each)
        return f"multiply<{kind}, {int(flips[0])}, {int(flips[1])}>"

    def frame(self, name: str, bounds: str, arguments: str) -> str:
        before = f"#ifdef __CUDA_ARCH__\n{''.join(self.instructions)}#endif\n{self.globals}"
        if self.maps:
            before += f"struct Maps {{ TensorMap at[{len(self.maps)}][{self.copies}]; }};\n"
            arguments = f"const __grid_constant__ Maps maps, {arguments}"
        return before + super().frame(name, f"{bounds}, 1", arguments)

    def launch(self, name: str, blocks: int, threads: int, target: Target) -> Program:
        written, count = len(self.kernel.outputs), len(self.kernel.parameters)

        def place(parameter: int, copy: int) -> int:
            if parameter < written:
                return copy * written + parameter
            return (self.copies - 1) * written + copy * (count - written) + parameter

        maps = [
            each._replace(parameter=place(each.parameter, copy))
            for each in self.maps
            for copy in range(self.copies)
        ]
        program = self.program(name, blocks, threads, self.copies, target)
        return dataclasses.replace(program, maps=tuple(maps), scratch_bytes=self.shared_bytes)
