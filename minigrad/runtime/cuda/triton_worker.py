"""A process that compiles Triton sources: pickled requests in, pickled replies out.

It runs as a script and imports nothing from minigrad. Separate processes compile in parallel, which
Python threads do not, and keep Triton's global settings and its crashes away from the caller.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import pickle
import re
import select
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

_IDLE_SECONDS = 60  # a worker holds a lot of memory, so it leaves when there is nothing to do
_FED_BY_REGISTERS = re.compile(r"wgmma\.mma_async[^;]*\},\s*\{")
_LAST_WAIT = re.compile(r"(.*wgmma\.wait_group\.sync\.aligned )\d+", re.DOTALL)
_PAIRED = re.compile(r"\b(\w+\.[su]16)x2\s+(%\w+),\s*([^,;]+),\s*([^,;]+);")
_UNPAIRED = (
    r"{ .reg .b32 pair<2>; .reg .b16 half<4>; mov.b32 pair0, \3; mov.b32 pair1, \4; "
    r"mov.b32 {half0, half1}, pair0; mov.b32 {half2, half3}, pair1; "
    r"\1 half0, half0, half2; \1 half1, half1, half3; mov.b32 \2, {half0, half1}; }"
)


def finish_products(ptx: str) -> str:
    """Makes each block of code that feeds the tensor cores from registers wait for all of them.

    Triton leaves such products running into a loop's next turn, which overwrites their operands.
    The result is then wrong whenever the tensor cores fall behind.
    """
    blocks = re.split(r"(?=\$L__BB)", ptx)  # at labels, and at branches to them
    for place, block in enumerate(blocks):
        if (head := _LAST_WAIT.match(block)) and _FED_BY_REGISTERS.search(head[1]):
            blocks[place] = f"{head[1]}0{block[head.end() :]}"
    return "".join(blocks)


def unpair_integers(ptx: str) -> str:
    """Spells arithmetic on two 16-bit integers as two instructions.

    LLVM pairs any indices that it knows to be small, and CUDA 12's ptxas can then drop a constant
    operand. A convolution's mask lost its -1 that way.
    """
    return _PAIRED.sub(_UNPAIRED, ptx)


@functools.cache
def _amend_triton() -> None:
    import triton.runtime.cache
    from triton.backends.nvidia.compiler import CUDABackend

    # Triton's own cache lasts for one compile, so it need not hash its installation for the key.
    triton.runtime.cache.triton_key = str
    make_ptx = CUDABackend.make_ptx
    CUDABackend.make_ptx = lambda *arguments: unpair_integers(finish_products(make_ptx(*arguments)))


def compile_source(
    folder: str, name: str, source: str, types: list[str], capability: int, warps: int, stages: int
) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    os.environ["TRITON_CACHE_DIR"] = folder
    _amend_triton()

    path = Path(folder, "kernel.py")  # triton.jit reads a function's source from its file
    path.write_text(source, encoding="utf-8")
    specification = importlib.util.spec_from_file_location("kernel", path)
    assert specification is not None and specification.loader is not None
    sys.modules["kernel"] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    function = getattr(module, name)
    if len(function.arg_names) != len(types):
        raise TypeError(f"it takes {len(function.arg_names)} arguments, not {len(types)}")

    signature = dict(zip(function.arg_names, types, strict=True))
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(types))}
    with contextlib.redirect_stdout(io.StringIO()) as log:
        kernel = triton.compile(
            ASTSource(function, signature, attrs=aligned),
            GPUTarget("cuda", capability, 32),
            {"num_warps": warps, "num_stages": stages, "sanitize_overflow": False},
        )
    return {
        "image": kernel.asm["cubin"],
        "ptx": kernel.asm["ptx"],
        "log": log.getvalue(),
        "threads": 32 * kernel.metadata.num_warps,
        "dynamic_shared_bytes": kernel.metadata.shared,
        "global_scratch_bytes": kernel.metadata.global_scratch_size or 0,
    }


def describe(error: BaseException) -> str:
    cause = f"\n{describe(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {error}{cause}"


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    requests, replies = open(0, "rb"), open(os.dup(1), "wb")
    os.dup2(2, 1)  # nothing that the compiler prints may get among the replies
    while select.select([requests], [], [], _IDLE_SECONDS)[0] and requests.peek(1):
        request = pickle.load(requests)
        reply: dict[str, Any] | str
        try:
            with tempfile.TemporaryDirectory(prefix="minigrad-") as folder:
                reply = compile_source(folder, *request)
        except Exception as error:
            reply = describe(error)
        pickle.dump(reply, replies)
        replies.flush()
    os._exit(0)  # unloading the compiler is slow, and nothing is left to save


if __name__ == "__main__":
    serve()
