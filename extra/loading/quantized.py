"""Other projects' quantized checkpoints: their settings, and their layers as packed weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.packed_array import VERSION, PackedArray
from minigrad.quant.formats import GPTQ_BITS, GPTQ_FORMATS, awq_array, gptq_array
from minigrad.quant.layers import check_choice, check_count

from ..text_files import read_json
from . import bitsandbytes, compressed

# transformers refuses settings without a quant_method, and only warns of one that it does not know.
OWN_SETTINGS = {"format": "minigrad", "version": VERSION}
_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_OLD_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}


def read_settings(folder: Path, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """How the checkpoint is quantized, if in another project's format. `config` is config.json."""
    files = (folder / name for name in ("quantize_config.json", "quant_config.json"))
    file = next(filter(Path.is_file, files), None)
    given = read_json(file) if file else config.get("quantization_config")
    if given is None:
        return None
    try:
        if not isinstance(given, dict):
            raise ValueError(f"quantization_config must be an object, not {given!r}")
        return _checked({_OLD_NAMES.get(key, key): value for key, value in given.items()})
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise CheckpointError(f"{file or folder / 'config.json'}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _checked(given: dict[str, Any]) -> dict[str, Any] | None:
    method = str(given.get("quant_method") or ("awq" if "zero_point" in given else "gptq")).lower()
    check_choice("quant_method", method, (*_METHODS, "minigrad"))
    if "minigrad" in (method, given.get("format")):
        return None  # the weights file describes itself
    return _METHODS[method].checked({**given, "quant_method": method})


def _checked_gptq(given: dict[str, Any]) -> dict[str, Any]:
    """Or AWQ."""
    method = given["quant_method"]
    check_choice("bits", given.get("bits"), GPTQ_BITS if method == "gptq" else (4,))
    if given.get("group_size") not in (None, -1):
        check_count("group_size", given["group_size"])
    if method == "awq":
        version = given.get("version") or given.get("format") or "gemm"
        check_choice("version", str(version).lower(), ("gemm",))
        return given
    form = given.get("checkpoint_format") or given.get("format") or "gptq"
    form = "marlin" if given.get("is_marlin_format") else form
    check_choice("checkpoint_format", form, GPTQ_FORMATS[:2])
    meta = given.get("meta")
    writer = re.search(
        r"gptqmodel:(\d+)\.(\d+)", str(isinstance(meta, dict) and meta.get("quantizer"))
    )
    if form == "gptq" and writer and (int(writer[1]), int(writer[2])) >= (0, 9):
        form = "gptqmodel"
    return {**given, "checkpoint_format": form}


def base_name(settings: Mapping[str, Any] | None) -> str | None:
    """What the weights file may be called, apart from the standard names."""
    if settings is None or "bits" not in settings:
        return None
    usual = f"gptq_model-{settings['bits']}bit-{settings.get('group_size', -1)}g"
    return str(settings.get("model_file_base_name") or usual)


def _for_module(settings: Mapping[str, Any], module: str) -> Mapping[str, Any]:
    """With the first of GPTQModel's `dynamic` rules that applies."""
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
            if pattern.startswith("-:"):
                raise ValueError(f"the config's dynamic rule {pattern!r} says it is not quantized")
            return {**settings, **changes}
    return settings


def _gptq_layer(
    module: str, settings: Mapping[str, Any], given: dict[str, LazyArray]
) -> PackedArray:
    """Or AWQ."""
    settings = _for_module(settings, module)
    parts = {key: given.pop(key) for key in _PARTS if key in given}
    size, awq = settings.get("group_size"), settings["quant_method"] == "awq"
    for name in ("scales",) + ("qzeros",) * (not awq or settings.get("zero_point", True)):
        if name not in parts:
            raise ValueError(f"the checkpoint has no {name} for it")
    (words, _), (groups, _) = parts["qweight"].shape, parts["scales"].shape
    if awq:
        if size not in (None, -1) and groups * size != words or size == -1 != -groups:
            raise ValueError(f"{groups} groups of {words} inputs contradict group_size {size}")
        if "g_idx" in parts:
            raise ValueError("it has a g_idx, which AWQ has no place for")
        return awq_array(parts["qweight"], parts.get("qzeros"), parts["scales"], f"{module}.")
    if settings.get("desc_act") and "g_idx" not in parts and groups > 1:
        if not settings.get("static_groups"):
            raise ValueError("the config says desc_act, but the checkpoint has no g_idx for it")
    bits, form = settings["bits"], settings["checkpoint_format"]
    return gptq_array(
        **parts,
        bits=bits,
        group_size=size,
        checkpoint_format=form,
        symmetric=settings.get("sym", True),
        prefix=f"{module}.",
    )


class _Method(NamedTuple):
    checked: Callable[[dict[str, Any]], dict[str, Any]]
    layer: Callable[[str, Mapping[str, Any], dict[str, LazyArray]], PackedArray]
    mark: str  # the tensor that every quantized layer has
    parts: tuple[str, ...]


_METHODS = {
    **dict.fromkeys(("gptq", "awq"), _Method(_checked_gptq, _gptq_layer, "qweight", _PARTS)),
    "compressed-tensors": _Method(
        compressed.checked, compressed.layer, "weight_scale", compressed.PARTS
    ),
    "fp8": _Method(
        compressed.checked_fp8, compressed.fp8_layer, "weight_scale_inv", compressed.FP8_PARTS
    ),
    "bitsandbytes": _Method(
        bitsandbytes.checked, bitsandbytes.layer, "weight.absmax", bitsandbytes.PARTS
    ),
}


def join_layers(
    weights: Mapping[str, LazyArray], settings: Mapping[str, Any] | None
) -> dict[str, LazyArray]:
    """The weights, with each quantized layer's tensors as one `weight`."""
    joined = dict(weights)
    if settings is None:
        marks = tuple(f".{method.mark}" for method in _METHODS.values())
        for name in (name for name in weights if name.endswith(marks)):
            raise CheckpointError(
                f"the checkpoint has {name}, but no quantize_config.json or "
                "quantization_config to say how it is packed"
            )
        return joined
    described = settings["quant_method"]
    method = _METHODS[described]
    modules = [n.removesuffix(f".{method.mark}") for n in weights if n.endswith(f".{method.mark}")]
    if not modules:
        raise CheckpointError(f"the config says {described}, but no tensor is a {method.mark}")
    described += f", {settings['bits']} bits" if "bits" in settings else ""
    for module in modules:
        names = {key: f"{module}.{key}" for key in ("weight", *method.parts)}
        parts = {key: joined.pop(name) for key, name in names.items() if name in joined}
        try:
            joined[f"{module}.weight"] = method.layer(module, settings, parts)
            for key in parts:
                raise ValueError(f"it has a {key}, for which the config has no place")
        except (ValueError, TypeError, AttributeError, LookupError, re.error) as error:
            raise CheckpointError(
                f"{module} does not fit its config ({described}): {_reason(error)}"
            ) from None
    for name, array in joined.items():
        if "float8" in array.dtype.name:
            raise CheckpointError(f"{name} is {array.dtype}, but has no {method.mark} beside it")
    return joined
