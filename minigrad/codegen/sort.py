"""The sort skeleton: one pass of a merge sort, in which a block or a CPU thread writes each tile.

The first pass sorts each tile by itself. A later one merges pairs of sorted runs: a search finds
the part of each run that belongs in the tile, so the work is even whatever the keys are.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen.c_printer import CPrinter
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.index import variable
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.lines import KEYS_A_THREAD, SORTED_RUN

_LAST = f"{dtypes.int64.max}LL"  # fills a tile past the end of its row
_EACH_KEY = f"#pragma unroll\nfor (int i = 0; i < {KEYS_A_THREAD}; i++)"


@dataclass(frozen=True)
class Team:
    threads: int  # that share a tile


def configurations(kernel: Kernel, target: Target) -> list[Team]:
    if target.kind != "cuda":
        return [Team(1)]
    longest = min(kernel.stages[0].shape[1], SORTED_RUN)
    return [Team(1 << n) for n in range(2, 9) if KEYS_A_THREAD << n >= longest]


class _Pass:
    def __init__(self, kernel: Kernel, out: CPrinter) -> None:
        (self.sort,), self.kernel, self.out = kernel.stages, kernel, out
        self.rows, self.size = self.sort.shape
        self.across = ceil_div(self.size, SORTED_RUN)
        self.tiles, self.merges = self.rows * self.across, self.sort.arg > SORTED_RUN

    def locate(self) -> None:
        """From `tile` to its `count` keys, which go `to` memory from `start` in their row."""
        out, size, run = self.out, self.size, self.sort.arg
        out.define("row", f"i64 row = tile / {self.across};")
        out.line(
            f"int start = tile % {self.across} * {SORTED_RUN};",
            f"int count = {size} - start < {SORTED_RUN} ? {size} - start : {SORTED_RUN};",
            f"i64 *to = out0 + row * {size} + start;",
        )
        if self.merges:
            out.line(
                f"int skipped = start % {run}LL, rest = {size} - (start - skipped);",
                f"int firsts = rest < {run // 2} ? rest : {run // 2};",
                f"int seconds = (rest < {run}LL ? rest : {run}LL) - firsts;",
                f"const i64 *first = in0 + row * {size} + start - skipped;",
                "const i64 *second = first + firsts;",
            )

    def key(self, column: str) -> str:
        self.out.define("column", f"int column = {column};")
        place = variable("row", self.rows), variable("column", self.size)
        return self.out(self.kernel.lowering().value(self.sort.sources[0], place))


def _on_cpu(kernel: Kernel, name: str) -> Program:
    out = CPUPrinter(kernel)
    work, out.scratch_bytes = _Pass(kernel, out), 16 * SORTED_RUN
    with out.block("for (i64 tile = begin; tile < end; tile++)"):
        work.locate()
        if work.merges:
            out.line(
                "int i = taken_from_first(first, firsts, second, seconds, skipped);",
                "int j = skipped - i;",
                "merge_runs(first + i, firsts - i, second + j, seconds - j, to, count);",
            )
        else:
            out.line("i64 *keys = (i64 *)scratch;")
            with out.block("for (int i = 0; i < count; i++)"):
                out.line(f"keys[i] = {work.key('start + i')};")
            out.line(f"sort_run(keys, keys + {SORTED_RUN}, to, count);")
    return out.program(name, work.tiles)


def _hold(out: CUDAPrinter) -> None:
    """Each thread's keys go to shared memory, in the order of the threads."""
    with out.block(_EACH_KEY):
        out.line(f"held[x * {KEYS_A_THREAD} + i] = keys[i];")
    out.line("__syncthreads();")


def _sort_tile(out: CUDAPrinter, work: _Pass, threads: int) -> None:
    with out.block(_EACH_KEY):
        out.line(f"int at = x + i * {threads};")
        key = work.key("start + (at < count ? at : 0)")
        out.line(f"keys[i] = at < count ? {key} : {_LAST};")
    out.line("sort_registers(keys);")
    with out.block(f"#pragma unroll 1\nfor (int done = 1; done < {threads}; done *= 2)"):
        _hold(out)
        out.line(
            f"int run = done * {KEYS_A_THREAD}, own = (x & 2 * done - 1) * {KEYS_A_THREAD};",
            f"merge_registers(held + x * {KEYS_A_THREAD} - own, run, 2 * run, own, keys);",
            "__syncthreads();",
        )


def _merge_tile(out: CUDAPrinter, threads: int) -> None:
    out.line("__shared__ int cuts[2];")
    with out.block("if (x < 64)"):
        out.line(
            "int cut = taken_by_warp(first, firsts, second, seconds, skipped + x / 32 * count);",
            "if (x % 32 == 0) cuts[x / 32] = cut;",
        )
    out.line("__syncthreads();", "int middle = cuts[1] - cuts[0];")
    out.line("first += cuts[0], second += skipped - cuts[0];")
    with out.block(_EACH_KEY):
        out.line(f"int at = x + i * {threads};")
        place = "at < middle ? first + at : second + (at - middle)"
        out.line(f"keys[i] = at < count ? *({place}) : {_LAST};")
    with out.block(_EACH_KEY):
        out.line(f"held[x + i * {threads}] = keys[i];")
    out.line("__syncthreads();")
    out.line(f"merge_registers(held, middle, {SORTED_RUN}, x * {KEYS_A_THREAD}, keys);")
    out.line("__syncthreads();")


def render(kernel: Kernel, team: Team, name: str, target: Target, copies: int) -> Program:
    if target.kind == "cpu":
        return _on_cpu(kernel, name)
    out, threads = CUDAPrinter(kernel), team.threads
    work, teams, span = _Pass(kernel, out), max(64 // threads, 1), threads * KEYS_A_THREAD
    out.line(
        "let_next_start();",
        "wait_for_previous();",
        f"__shared__ i64 shared[{teams * span + 1}];",
        f"int x = threadIdx.x % {threads}, y = threadIdx.x / {threads};",
        f"i64 keys[{KEYS_A_THREAD}], *held = shared + y * {span};",
        f"i64 wanted = (i64)blockIdx.x * {teams} + y;",
        f"i64 tile = wanted < {work.tiles} ? wanted : {work.tiles - 1};",
    )
    work.locate()
    if work.merges:
        _merge_tile(out, threads)
    else:
        _sort_tile(out, work, threads)
    _hold(out)
    with out.block(_EACH_KEY):
        out.line(f"int at = x + i * {threads};")
        out.line("if (tile == wanted && at < count) to[at] = held[at];")
    return out.program(name, ceil_div(work.tiles, teams), threads * teams, copies, target)
