"""Programs from a few hand-written lines. Their pointers are named a, b, c and so on."""

import os
import string
import subprocess
import sys
import textwrap

from minigrad.codegen.program import Program
from minigrad.dtype import dtypes
from minigrad.runtime.buffer import Buffer

_FLOATS = (dtypes.float32, dtypes.float32)
_C_TYPES = {dtypes.float32: "float", dtypes.int32: "int"}


def _declarations(types):
    named = zip(string.ascii_lowercase, types, strict=False)
    return [f"{_C_TYPES[dtype]} *{name}" for name, dtype in named]


def c(body, types=_FLOATS, grid=1, **options):
    """`body` runs for each work item `i`."""
    pointers = "".join(f"{each} = arguments[{n}];" for n, each in enumerate(_declarations(types)))
    source = f"""void kernel(void **arguments, long begin, long end, char *scratch) {{
        {pointers} for (long i = begin; i < end; i++) {{ {body} }} }}"""
    return Program("kernel", "c", source, tuple(types), (grid, 1, 1), **options)


def cuda(body, types=_FLOATS, grid=1, threads=1, prelude="", parameters=None, **options):
    head = f"__launch_bounds__({threads}) kernel({parameters or ', '.join(_declarations(types))})"
    source = f'{prelude} extern "C" __global__ void {head} {{\n{body}\n}}'
    return Program("kernel", "cuda", source, tuple(types), (grid, 1, 1), threads, **options)


def triton(body, types=_FLOATS, grid=1, prelude="", **options):
    lines = [
        "import triton",
        "import triton.language as tl",
        "from triton.language.extra import libdevice",
        prelude,
        "@triton.jit",
        f"def kernel({', '.join(string.ascii_lowercase[: len(types)])}):",
        textwrap.indent(textwrap.dedent(body).strip(), "    "),
    ]
    source = "\n".join(lines) + "\n"
    return Program("kernel", "triton", source, tuple(types), (grid, 1, 1), 128, **options)


def run(backend, program, *arrays):
    """The first array, after the program has run on copies of them all."""
    buffers = [Buffer.from_host(backend, array) for array in arrays]
    backend.launch(program, [buffer.address for buffer in buffers])
    return buffers[0].read(arrays[0].dtype, arrays[0].shape)


def python(script, **environment):
    """Runs a script in a fresh process, which must succeed, with no device chosen for it."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("DEV", "CPU", "CUDA")}
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result
