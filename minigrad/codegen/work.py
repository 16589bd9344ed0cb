"""What a kernel's stages do at one element. Every skeleton fills its holes from this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minigrad.ir.index import Expr, placeholder
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel, loop_size


class Result(NamedTuple):
    stage: Node
    value: Expr
    name: str  # the parameter that it is stored in; for a reduction, the variable that it ends in


class Scattered(NamedTuple):
    stage: Node
    value: Expr
    name: str
    place: Expr
    inside: Expr


def parameter_names(kernel: Kernel) -> list[str]:
    outputs = [f"out{place}" for place in range(len(kernel.outputs))]
    return outputs + [f"in{place}" for place in range(len(kernel.inputs))]


class Work:
    """`product` is the value of the kernel's dot, if it has one."""

    def __init__(
        self, kernel: Kernel, row: Expr, column: Expr, columns: int, product: Expr | None = None
    ) -> None:
        self.index = index = row * columns + column
        self.reductions: list[Result] = []
        self.chunks: list[Result] = []
        self.stores: list[Result] = []
        self.row_stores: list[Result] = []
        self.scatters: list[Scattered] = []
        self.row_scatters: list[Scattered] = []
        lowering = kernel.lowering()
        names = dict(zip(kernel.outputs, parameter_names(kernel), strict=False))
        for stage in kernel.stages:
            whole = loop_size(stage) == kernel.size and stage.op is not Op.REDUCE
            if stage.op is Op.CHUNK:
                self.chunks.append(
                    Result(stage, lowering.at(stage.sources[0], index), names[stage])
                )
                continue
            if stage.op is Op.SCATTER:
                value, place, inside = lowering.scattered(stage, index if whole else row)
                scattered = Scattered(stage, value, names[stage], place, inside)
                (self.scatters if whole else self.row_scatters).append(scattered)
                continue
            if stage.op is Op.REDUCE:
                name = f"total{len(self.reductions)}"
                self.reductions.append(Result(stage, lowering.at(stage.sources[0], index), name))
                value = placeholder(name, stage.dtype)
            elif stage.op is Op.MATMUL:
                assert product is not None
                value = product
            else:
                value = lowering.at(stage, index if whole else row)
            lowering.computed[stage] = value
            if stage in names:
                (self.stores if whole else self.row_stores).append(
                    Result(stage, value, names[stage])
                )

    def phases(self) -> list[list[int]]:
        """The reductions' places, in groups that each take one pass over the row."""
        phases: list[list[int]] = []
        phase_of: dict[str, int] = {}
        for place, (_, value, name) in enumerate(self.reductions):
            phase = phase_of[name] = max([phase_of.get(n, -1) for n in value.names], default=-1) + 1
            phases += [[]] * (phase == len(phases))
            phases[phase].append(place)
        return phases

    def last_pass(self) -> list[Expr]:
        """Everything that is computed at each element once the row's reductions are known."""
        return expressions([*self.stores, *self.chunks, *self.scatters])

    def per_row(self) -> list[Expr]:
        return expressions([*self.row_stores, *self.row_scatters])


def expressions(results: Sequence[Result | Scattered]) -> list[Expr]:
    return [part for result in results for part in result if isinstance(part, Expr)]
