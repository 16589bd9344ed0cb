"""Quantizers, other projects' packed layouts, and adapters. See docs/quantization.md."""

from minigrad.ir.packed import QuantizedDType
from minigrad.quant.adapter_files import load_adapter, save_adapter
from minigrad.quant.api import quantize_
from minigrad.quant.floats import FP8Config, MXFP4Config, NF4Config
from minigrad.quant.formats import from_awq, from_gptq, to_gptq
from minigrad.quant.gptq import GPTQConfig, Int4WeightOnlyGPTQQuantizer
from minigrad.quant.hqq import HqqConfig
from minigrad.quant.layers import compute_error
from minigrad.quant.lora import add_lora, lora_state_dict, merge_lora
from minigrad.quant.recorder import MultiTensor, MultiTensorInputRecorder
from minigrad.quant.rounding import Int4WeightOnlyConfig, Int8WeightOnlyConfig, RoundingConfig
from minigrad.quant.tuned import TunedConfig

__all__ = [
    "FP8Config",
    "GPTQConfig",
    "HqqConfig",
    "Int4WeightOnlyConfig",
    "Int4WeightOnlyGPTQQuantizer",
    "Int8WeightOnlyConfig",
    "MXFP4Config",
    "MultiTensor",
    "MultiTensorInputRecorder",
    "NF4Config",
    "QuantizedDType",
    "RoundingConfig",
    "TunedConfig",
    "add_lora",
    "compute_error",
    "from_awq",
    "from_gptq",
    "load_adapter",
    "lora_state_dict",
    "merge_lora",
    "quantize_",
    "save_adapter",
    "to_gptq",
]
