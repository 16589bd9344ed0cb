"""Import paths of earlier releases, each of which gives the very module that took its place, and
those that only tinygrad has."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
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
    "minigrad.codegen.render": "minigrad.codegen.select",
    "minigrad.codegen.triton_attention": "minigrad.codegen.triton.attention",
    "minigrad.codegen.triton_dot": "minigrad.codegen.triton.dot",
    "minigrad.codegen.triton_printer": "minigrad.codegen.triton.printer",
    "minigrad.codegen.triton_unpack": "minigrad.codegen.triton.unpack",
    "minigrad.engine.scalars": "minigrad.ir.symbol",
    "minigrad.extra.chat_template": "minigrad.extra.tokenizer.chat_template",
    "minigrad.extra.checkpoint": "minigrad.extra.loading.weights",
    "minigrad.extra.decoder": "minigrad.extra.generation.decoder",
    "minigrad.extra.gguf_tokenizer": "minigrad.extra.tokenizer.gguf",
    "minigrad.extra.hub": "minigrad.extra.loading.hub",
    "minigrad.extra.models.llama_checkpoint": "minigrad.extra.loading.checkpoint",
    "minigrad.extra.models.bert_checkpoint": "minigrad.extra.models.bert",
    "minigrad.extra.models.llama_config": "minigrad.extra.models.llama",
    "minigrad.extra.models.llama_parallel": "minigrad.extra.models.parallel",
    "minigrad.extra.models.llama_gguf": "minigrad.extra.loading.gguf",
    "minigrad.extra.models.llama_meta": "minigrad.extra.loading.meta",
    "minigrad.extra.quantized_checkpoint": "minigrad.extra.loading.quantized",
    "minigrad.extra.sampling": "minigrad.extra.generation.sampling",
    "minigrad.extra.tokenizer_engines": "minigrad.extra.tokenizer.engines",
    "minigrad.extra.tokenizer_formats": "minigrad.extra.tokenizer.vocabularies",
    "minigrad.engine.arguments": "minigrad.jit.signature",
    "minigrad.engine.call": "minigrad.jit.signature",
    "minigrad.engine.capture": "minigrad.jit.capture",
    "minigrad.engine.jit": "minigrad.jit",
    "minigrad.engine.layout": "minigrad.jit.guards",
    "minigrad.engine.outcome": "minigrad.jit.results",
    "minigrad.engine.recording": "minigrad.jit.recording",
    "minigrad.engine.replay": "minigrad.jit.replay",
    "minigrad.engine.routes": "minigrad.jit.state",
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
# Each of these modules holds only the given names, which it takes from other modules.
_GATHERED: dict[str, dict[str, str]] = {
    "minigrad.llm": {},
    "minigrad.llm.gguf": {"gguf_load": "minigrad.nn.state"},
    "minigrad.uop": {},
    "minigrad.uop.ops": {"UOp": "minigrad"},
}
ALIASES: dict[str, str] = {}  # top-level packages whose modules are all another package's


def _target(name: str) -> str | None:
    package, dot, inside = name.partition(".")
    if dot and package in ALIASES:
        target = f"{ALIASES[package]}.{inside}"
        return target if importlib.util.find_spec(target) else None
    return MOVED.get(name)


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _GATHERED:
            return ModuleSpec(name, self, is_package=not _GATHERED[name])  # type: ignore[arg-type]
        found = _target(name)
        return ModuleSpec(name, self, loader_state=found) if found else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        if target := module.__spec__.loader_state:
            sys.modules[module.__name__] = importlib.import_module(target)
        for name, home in _GATHERED.get(module.__name__, {}).items():
            setattr(module, name, getattr(importlib.import_module(home), name))

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        spec: Any = importlib.util.find_spec(_target(name) or name)
        return spec.loader.get_code(spec.name)


sys.meta_path.insert(0, _Importer())  # first, or an alias's files would be imported a second time
