"""Import paths of earlier releases. Each gives the very module that took its place."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "minigrad.codegen.cpu_attention": "minigrad.codegen.cpu.attention",
    "minigrad.codegen.cpu_dot": "minigrad.codegen.cpu.dot",
    "minigrad.codegen.cpu_lanes": "minigrad.codegen.cpu.lanes",
    "minigrad.codegen.cpu_printer": "minigrad.codegen.cpu.printer",
    "minigrad.codegen.cpu_rows": "minigrad.codegen.cpu.rows",
    "minigrad.codegen.cpu_vector": "minigrad.codegen.cpu.vector",
    "minigrad.codegen.cuda_loads": "minigrad.codegen.cuda.loads",
    "minigrad.codegen.cuda_printer": "minigrad.codegen.cuda.printer",
    "minigrad.codegen.cuda_rows": "minigrad.codegen.cuda.rows",
    "minigrad.codegen.cuda_thin_dot": "minigrad.codegen.cuda.thin_dot",
    "minigrad.codegen.cuda_vector": "minigrad.codegen.cuda.vector",
    "minigrad.codegen.triton_attention": "minigrad.codegen.triton.attention",
    "minigrad.codegen.triton_dot": "minigrad.codegen.triton.dot",
    "minigrad.codegen.triton_printer": "minigrad.codegen.triton.printer",
    "minigrad.codegen.triton_unpack": "minigrad.codegen.triton.unpack",
    "minigrad.nn.gguf_file": "minigrad.formats.gguf_file",
    "minigrad.nn.lazy_array": "minigrad.formats.lazy_array",
    "minigrad.nn.packed_array": "minigrad.formats.packed_array",
    "minigrad.nn.safetensors_file": "minigrad.formats.safetensors_file",
    "minigrad.nn.torch_file": "minigrad.formats.torch_file",
    "minigrad.runtime.c_compiler": "minigrad.runtime.cpu.compiler",
    "minigrad.runtime.cuda_compiler": "minigrad.runtime.cuda.compiler",
    "minigrad.runtime.cuda_driver": "minigrad.runtime.cuda.driver",
    "minigrad.runtime.pycuda_driver": "minigrad.runtime.cuda.pycuda_driver",
}


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.append(_Importer())
