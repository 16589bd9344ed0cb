"""Selects the skeleton and the configuration that write a kernel.

A skeleton is a module. Its `configurations(kernel, target)` lists all that are valid for a kernel,
and its `render` writes any of them. Which is likely to be fastest is decided here.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from minigrad.codegen import scan, sort
from minigrad.codegen.cpu import attention as cpu_attention
from minigrad.codegen.cpu import dot as cpu_dot
from minigrad.codegen.cpu import rows as cpu_rows
from minigrad.codegen.cpu import tiled_attention
from minigrad.codegen.cpu import vector as cpu_vector
from minigrad.codegen.cuda import rows as cuda_rows
from minigrad.codegen.cuda import squares, thin_dot
from minigrad.codegen.cuda import vector as cuda_vector
from minigrad.codegen.extents import live_rows
from minigrad.codegen.hopper import backward, forward, wide_backward
from minigrad.codegen.hopper import dot as hopper_dot
from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton import attention as triton_attention
from minigrad.codegen.triton import dot as triton_dot
from minigrad.helpers import ceil_div, next_power_of_two, round_up
from minigrad.ir.attention import kernel_of
from minigrad.ir.node import accumulator
from minigrad.ir.ops import Op
from minigrad.schedule import tiles
from minigrad.schedule.dot_times import fastest_tile
from minigrad.schedule.kernel import Kernel, usual_depth
from minigrad.schedule.lines import SIDE_BY_SIDE
from minigrad.schedule.packed import dot_of

_WARP = 32
# Below, adding up the lanes costs more than packing. Above, the left operand leaves the cache.
_STREAMED_DEPTHS = range(128, 1 << 15)
_MOST_STREAMED_ROWS = 24  # with more, packing the right operand pays


def _gpu_rows(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    rows, packs, width = cuda_rows.extents(kernel)
    chunks = kernel.stages_of(Op.CHUNK)
    run, enough = chunks[0].arg[1] if chunks else rows, next_power_of_two(packs)
    if kernel.stages_of(Op.REDUCE):
        # Fewer threads to a row spend less on reducing, if there are rows enough to fill the GPU.
        plenty = rows >= 8 * target.processors and len(kernel.parameters) * width <= 128
        steps = 1 if rows < target.processors or len(chunks) > 3 else 4 if plenty else 2
        steps = min(steps * max(4 // width, 1), cuda_rows.MOST_STEPS)
        across = next_power_of_two(ceil_div(packs, steps))
        across = min(max(across, min(enough, 8)), 512 if chunks else 1024)
        across = min(across, 256) if plenty and packs > 1024 and not chunks else across
        down = min(max(128 // across, 2 if chunks and across < 512 else 1), next_power_of_two(run))
        return cuda_rows.Block(across, max(down, _WARP // across))
    if chunks:
        # Threads go down the rows only as far as it takes to make enough of them.
        busy = ceil_div(rows, 2) if kernel.live else rows
        wanted = 1024 * target.processors // (ceil_div(busy, run) * packs)
        down = min(next_power_of_two(wanted), max(next_power_of_two(run) // 4, 1), 64)
        return cuda_rows.Block(max(min(enough, 256 // down), _WARP // down), down)
    if rows > 1:  # a square of elements, so that both orders use whole cache lines
        return squares.SQUARES if squares.SQUARES in options else cuda_rows.Block(8, 32)
    across = min(max(enough, _WARP), 128 if packs < 1 << 16 else 256)
    return cuda_rows.Block(across, 1, 1 if width >= 4 or packs < 1 << 18 else 4)


def _gpu_vector(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    groups, _, threads, steps = cuda_vector.extents(kernel)
    matrices, rows = len(kernel.stages_of(Op.REDUCE)), kernel.size // (kernel.columns or 1)
    # Packed rows are short, so it takes many of them to repay a block's work on the vector.
    if cuda_vector.element_bytes(kernel) <= 1:
        doubled = matrices * steps == 1 and threads <= 256 and groups % 2 == 0
        return cuda_vector.Share(pairs=1 + doubled, turns=None)
    # Otherwise many short blocks are best, which the GPU spreads evenly by itself.
    light = matrices * rows <= 4 * groups and threads <= 512
    return cuda_vector.Share(pairs=1, turns=1 + (light and groups >= 2 * target.processors))


def _gpu_dot(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    dot = dot_of(kernel.stages_of(Op.MATMUL)[0], copies)
    if tiles.is_thin(dot._replace(direct=thin_dot.Strip(8) in options), target):
        return thin_dot.Strip(round_up(dot.shape[1], 8))
    kinds = (tiles.HopperTile, tiles.TritonTile)
    own = next(
        filter(None, ([each for each in options if isinstance(each, kind)] for kind in kinds))
    )
    if isinstance(own[0], tiles.HopperTile):
        dot = hopper_dot.as_fetched(dot, kernel) or dot
    # If the rows are counted at run time, a tile must suit any number of them, and not only
    # the round ones that fill its waves.
    (batch, rows, columns, _), depth = dot.shape, usual_depth(kernel.stages_of(Op.MATMUL)[0])
    counts = [ceil_div(rows * n, 128) for n in range(35, 128, 6)] if live_rows(kernel) else [rows]
    dots = [dot._replace(shape=(batch, count, columns, depth)) for count in counts]
    return fastest_tile(own, dots, target)


def _gpu_attention(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    batches, held, looped = triton_attention.extents(kernel)
    few = held <= 32 and batches * ceil_div(held, 16) <= 2 * target.processors
    if few and looped >= 128 and triton_attention.DECODING in options:
        return triton_attention.DECODING  # few blocks, so large ones
    held, looped = (max(next_power_of_two(each), 16) for each in (held, looped))
    for own in (
        forward.Forward(128 if looped > 64 else 64),
        forward.Forward(96 if looped > 64 else 64),
        forward.Forward(64),
        backward.Backward(),
        wide_backward.WideBackward(),
    ):
        if own in options and held > 32:
            return own
    options = [each for each in options if isinstance(each, triton_attention.Blocking)]
    fitting = [each for each in options if each.held <= held and each.step <= min(looped, 64)]
    return max(fitting, key=lambda each: (each.held, each.step))


def _gpu_scan(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    (line,) = kernel.stages
    packs = line.arg[2] // scan.pack_width(line)
    return scan.Team(1 if line.shape[2] >= SIDE_BY_SIDE or packs < 3 else 4 if packs < 24 else 32)


def _gpu_sort(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    return min(options, key=lambda team: team.threads)


def _cpu_rows(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    # Compilers interleave the stores of only a few columns.
    columns = kernel.columns or 1
    stores_rows = any(node.size == kernel.size for node in kernel.outputs)
    short = columns <= (4 if stores_rows else 15) and kernel.size >= 16 * columns
    return cpu_rows.Rows(unrolled=short and cpu_rows.Rows(unrolled=True) in options)


def _cpu_dot(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    (dot,) = kernel.stages_of(Op.MATMUL)
    (_, rows, columns), left = dot.shape, dot.sources[0]
    if streamed := [each.height for each in options if isinstance(each, cpu_dot.Streamed)]:
        if rows <= _MOST_STREAMED_ROWS and left.shape[2] in _STREAMED_DEPTHS:
            return cpu_dot.Streamed(ceil_div(rows, ceil_div(rows, max(streamed))))
    lanes = target.vector_bytes // accumulator(left.dtype).itemsize
    tallest = max(each.height for each in options if isinstance(each, cpu_dot.Packed))
    return cpu_dot.Packed(min(tallest, next_power_of_two(rows)), _cpu_vectors(columns, lanes))


def _cpu_vectors(columns: int, lanes: int) -> int:
    """Three vectors take fewer loads for each product, unless they waste more at the edge."""
    return min((1, 2, 3), key=lambda n: round_up(columns, n * lanes) * (1 + 0.25 / n**2))


def _cpu_attention(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    rows, lanes = tiled_attention.held_rows(kernel), target.vector_bytes // 4
    if rows <= lanes // 2 and cpu_attention.OneQuery() in options:
        return cpu_attention.OneQuery()
    return tiled_attention.Panel(_cpu_vectors(rows, lanes))


def _only(kernel: Kernel, options: list[Any], target: Target, copies: int) -> Any:
    (option,) = options
    return option


class _Family(NamedTuple):
    skeletons: list[ModuleType]
    fastest: Callable[[Kernel, list[Any], Target, int], Any] = _only


_FAMILIES = {
    ("cpu", "rows"): _Family([cpu_rows], _cpu_rows),
    ("cpu", "vector"): _Family([cpu_vector]),
    ("cpu", "matmul"): _Family([cpu_dot], _cpu_dot),
    ("cpu", "attention"): _Family([cpu_attention, tiled_attention], _cpu_attention),
    ("cpu", "scan"): _Family([scan]),
    ("cpu", "sort"): _Family([sort]),
    ("cuda", "rows"): _Family([cuda_rows, squares], _gpu_rows),
    ("cuda", "vector"): _Family([cuda_vector], _gpu_vector),
    ("cuda", "matmul"): _Family([hopper_dot, triton_dot, thin_dot], _gpu_dot),
    ("cuda", "attention"): _Family(
        [forward, backward, wide_backward, triton_attention], _gpu_attention
    ),
    ("cuda", "scan"): _Family([scan], _gpu_scan),
    ("cuda", "sort"): _Family([sort], _gpu_sort),
}


def kernel_name(kernel: Kernel) -> str:
    """What it does and its sizes. It holds no text of the user's."""
    kind, sizes = kernel.skeleton, [kernel.size]
    if kind == "call":
        kind = kernel.stages[0].arg.name
    elif kind == "matmul":
        dot = kernel.stages_of(Op.MATMUL)[0]
        kind, sizes = "dot", [*dot.shape[dot.shape[0] == 1 :], dot_of(dot).shape[3]]
    elif kind == "attention":
        first = kernel.stages[0]
        part = {"query": "_queries", "key": "_keys", "output": ""}[kernel_of(first)]
        kind, sizes = kind + part, [*first.sources[3].shape, first.sources[0].shape[-1]]
    elif kind == "vector":
        sizes = [kernel.size // (kernel.columns or 1), kernel.columns or 1]
    elif kind == "rows":
        names = {Op.REDUCE: "rows", Op.CHUNK: "columns", Op.SCATTER: "scatter"}
        kind = "_".join(name for op, name in names.items() if kernel.stages_of(op)) or "map"
        sizes = [kernel.size // kernel.columns, kernel.columns] if kernel.columns else sizes
    return f"{kind}_{'x'.join(map(str, sizes))}"


def render(kernel: Kernel, target: Target, copies: int = 1) -> Program | None:
    """None for work that is not generated: copies, most calls, and all on the NumPy device."""
    if kernel.skeleton == "call":
        return kernel.stages[0].arg.program
    if not (family := _FAMILIES.get((target.kind, kernel.skeleton))):
        return None
    offers = {
        configuration: skeleton
        for skeleton in family.skeletons
        for configuration in skeleton.configurations(kernel, target)
    }
    options, name = list(offers), kernel_name(kernel)
    preferred = family.fastest(kernel, options, target, copies)
    chosen = target.choose(name, options, preferred)
    name += f"_times{copies}" * (copies > 1)
    return offers[chosen].render(kernel, chosen, name, target, copies)
