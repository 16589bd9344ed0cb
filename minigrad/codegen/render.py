"""Picks the skeleton that writes a kernel for a device."""

from __future__ import annotations

from minigrad.codegen import scan
from minigrad.codegen.cpu import attention as cpu_attention
from minigrad.codegen.cpu import dot as cpu_dot
from minigrad.codegen.cpu import rows as cpu_rows
from minigrad.codegen.cpu import vector as cpu_vector
from minigrad.codegen.cuda import rows as cuda_rows
from minigrad.codegen.cuda import thin_dot as cuda_thin_dot
from minigrad.codegen.cuda import vector as cuda_vector
from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton import attention as triton_attention
from minigrad.codegen.triton import dot as triton_dot
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.packed import FUSED, is_thin, unpacking_of

_SKELETONS = {
    ("cpu", "rows"): cpu_rows.render_rows,
    ("cpu", "vector"): cpu_vector.render_vector,
    ("cpu", "matmul"): cpu_dot.render_dot,
    ("cpu", "attention"): cpu_attention.render_attention,
    ("cpu", "scan"): scan.render_scan,
    ("cuda", "rows"): cuda_rows.render_rows,
    ("cuda", "vector"): cuda_vector.render_vector,
    ("cuda", "matmul"): triton_dot.render_dot,
    ("cuda", "attention"): triton_attention.render_attention,
    ("cuda", "scan"): scan.render_scan,
}


def kernel_name(kernel: Kernel) -> str:
    """What it does and its sizes. It holds no text of the user's."""
    kind, sizes = kernel.skeleton, [kernel.size]
    if kind == "call":
        kind = kernel.stages[0].arg.name
    elif kind == "matmul":
        dot = kernel.stages_of(Op.MATMUL)[0]
        kind, sizes = "dot", [*dot.shape[dot.shape[0] == 1 :], dot.sources[0].shape[2]]
    elif kind == "attention":
        first = kernel.stages[0]
        part = {"query": "_queries", "key": "_keys", "value": "_keys"}.get(first.arg.part, "")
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
    skeleton = _SKELETONS.get((target.kind, kernel.skeleton))
    if skeleton is triton_dot.render_dot:
        left, right = kernel.stages_of(Op.MATMUL)[0].sources
        _, rows, depth = left.shape
        if unpacking_of(right) == FUSED and is_thin(rows, depth, left.dtype, target):
            skeleton = cuda_thin_dot.render_thin_dot
    name = kernel_name(kernel) + f"_times{copies}" * (copies > 1)
    return skeleton(kernel, name, target, copies) if skeleton else None
