"""Quantizes a model and saves it in a new folder, or as a GGUF file."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import time
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minigrad import Tensor
from minigrad.atomic import partial, remove_leftovers
from minigrad.formats.gguf_blocks import WRITTEN
from minigrad.ir.packed import ZEROS
from minigrad.quant import (
    GPTQConfig,
    HqqConfig,
    RoundingConfig,
    TunedConfig,
    compute_error,
    merge_lora,
    quantize_,
)
from minigrad.quant.formats import GPTQ_BITS
from minigrad.quant.layers import HEAD, Config, blamed_on, chosen_layers, is_named
from minigrad.quant.rounding import GridConfig

from ..calibration import written_windows
from ..export import gguf
from ..loading.checkpoint import EXPORTS, open_checkpoint, save_checkpoint
from ..loading.outlines import outlines_of
from ..models.llama import LlamaForCausalLM
from ..perplexity import split_windows
from ..text_files import read_text
from ..token_ids import host_ids
from ..tokenizer import Tokenizer
from . import options

# The options that only some methods take. One that is not given is left to the method's default.
_CALIBRATED = ("zero", "clip", "act_order", "fit_float", "block_size", "damping", "calibration")
_OWN_OPTIONS = {
    "rtn": ("zero", "axis", "clip", "gguf_type"),
    "hqq": ("axis", "quant_zero", "quant_scale"),
    "gptq": (*_CALIBRATED, "gguf_type", "generated", "static_groups"),
    "tuned": (*_CALIBRATED, "gguf_type", "generated", "block_steps", "distil_steps"),
}
_CONFIGS = {"rtn": RoundingConfig, "hqq": HqqConfig, "gptq": GPTQConfig, "tuned": TunedConfig}
_GGUF_TYPES = {4: "Q4_K", 5: "Q5_K", 8: "Q8_0"}


class _Noted(Action):
    """For an option whose default gives way to what GGUF needs."""

    def __call__(self, parser: Any, namespace: Namespace, value: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, value)
        namespace.given = {*namespace.given, self.dest}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser, quant=False)
    add, switch = parser.add_argument, BooleanOptionalAction
    add("out", metavar="OUT", help="a folder that is empty or does not exist yet, or NAME.gguf")
    add("--method", choices=_OWN_OPTIONS, help="default: gptq with --calibration, else rtn")
    parser.set_defaults(given=())
    noted, forms = functools.partial(add, action=_Noted), ("minigrad", *EXPORTS, "gguf")
    noted("--bits", type=float, default=4, help="1 to 6, or 8; tuned: also 3.5 etc. (default: 4)")
    noted("--group-size", type=int, default=64, metavar="N", help="-1 is a whole row (default: 64)")
    noted("--format", choices=forms, default="minigrad", help="default: minigrad, or gguf by OUT")
    add(
        "--gguf-type", type=str.upper, choices=WRITTEN, help="default: Q4_K, Q5_K or Q8_0 by --bits"
    )
    add("--skip-modules", nargs="*", metavar="NAME", help="layers left in float (default: lm_head)")
    add("--embeddings", action="store_true", help="quantize the embeddings too")
    add("--zero", choices=ZEROS, help="the kind of zero point (default: integer; tuned: float)")
    add("--axis", type=int, choices=(0, 1), help="rtn, hqq: of the groups (defaults: 1, 0)")
    add("--clip", action=switch, help="search for each group's range (default: yes, but for rtn)")
    add("--quant-zero", action=switch, help="hqq: store zeros in 8 bits (default: no)")
    add("--quant-scale", action=switch, help="hqq: store scales in 8 bits (default: no)")
    add = parser.add_argument_group("gptq and tuned").add_argument
    add("--calibration", metavar="FILE", help="text like that which the model will see")
    add("--samples", type=int, default=32, metavar="N", help="windows of it (default: 32)")
    add("--seq-len", type=int, default=512, metavar="N", help="their tokens (default: 512)")
    text = "more windows, which the model writes (default: 0; tuned: 1.5 times --samples)"
    add("--generated", type=int, metavar="N", help=text)
    add("--act-order", action=switch, help="most active inputs first (default: yes)")
    add("--static-groups", action=switch, help="gptq: store the columns in their own order")
    add("--fit-float", action=switch, help="aim at the float model's outputs (default: yes)")
    add("--block-size", type=int, metavar="N", help="columns in a block (default: 128)")
    add("--damping", type=float, help="share of the mean diagonal (default: 0.01)")
    for name, what in (("block", "for each block"), ("distil", "for the whole model")):
        text = f"tuned: steps {what} (default: {getattr(TunedConfig, f'{name}_steps')})"
        add(f"--{name}-steps", type=int, metavar="N", help=text)


def _for_format(arguments: Namespace, method: str, bits: float) -> dict[str, Any]:
    """The defaults that the format needs. Options that it rules out are refused."""
    form = arguments.format
    if form == "gguf":
        grouped = "group_size" in arguments.given or arguments.axis == 0
        if method == "hqq" or arguments.zero or grouped:
            raise ValueError(
                "--format gguf has types with groups and zeros of their own, which rules out hqq, "
                "--group-size, --zero and --axis 0"
            )
        kind = arguments.gguf_type or _GGUF_TYPES.get(int(bits))
        if not kind or ("bits" in arguments.given and bits != WRITTEN[kind].dtype.bits):
            raise ValueError(f"{arguments.gguf_type or '--format gguf'} cannot have {bits} bits")
        return {"gguf_type": kind}
    if form == "minigrad":
        return {"quant_zero": False} if method == "hqq" else {}
    if form == "gptq" and bits not in GPTQ_BITS:
        raise ValueError(f"--format gptq holds 2, 3, 4 or 8 bits, not {bits}")
    if method == "hqq" or arguments.zero == "float" or arguments.axis == 0 or arguments.embeddings:
        raise ValueError(
            f"--format {form} holds only linear layers, with groups on axis 1 and zeros that are "
            "not floats, which rules out hqq, --zero float, --axis 0 and --embeddings"
        )
    in_order = form == "compressed-tensors" and method == "gptq"
    return {"zero": "integer"} | ({"static_groups": True} if in_order else {})


def _config(arguments: Namespace) -> Config:
    method = arguments.method or ("gptq" if arguments.calibration else "rtn")
    named = arguments.out.lower().endswith(".gguf") or arguments.gguf_type
    if named and "format" not in arguments.given:
        arguments.format = "gguf"
    if arguments.gguf_type and arguments.format != "gguf":
        raise ValueError(f"--gguf-type is not an option of --format {arguments.format}")
    bits = float(arguments.bits)
    if not bits.is_integer() and method != "tuned":
        raise ValueError(f"--bits {bits} is no whole number, which needs --method tuned")
    bits = int(bits) if bits.is_integer() else bits
    settings = _for_format(arguments, method, bits) | {"skip_modules": arguments.skip_modules}
    for name in {name for names in _OWN_OPTIONS.values() for name in names}:
        if (value := getattr(arguments, name)) is not None:
            if name not in _OWN_OPTIONS[method]:
                raise ValueError(
                    f"--{name.replace('_', '-')} is not an option of --method {method}"
                )
            settings[name] = value
    if "calibration" in _OWN_OPTIONS[method] and not arguments.calibration:
        raise ValueError(f"--method {method} needs calibration text: add --calibration FILE")
    written = arguments.samples * 3 // 2 if method == "tuned" else 0
    arguments.generated = settings.pop("generated", written)
    if arguments.generated < 0 <= arguments.samples:
        raise ValueError(f"--generated must be 0 or more, not {arguments.generated}")
    size = None if arguments.group_size == -1 else arguments.group_size
    return _CONFIGS[method](bits, size, embeddings=arguments.embeddings, **settings)


def _home(out: Path) -> Path:
    """Where unfinished work goes."""
    # A mount point cannot be replaced, and a shell would be left in the folder that was.
    return out if os.path.ismount(out) or (out.exists() and out.samefile(".")) else out.parent


@contextlib.contextmanager
def _scratch_for(out: Path) -> Iterator[Path]:
    with partial(out, _home(out), is_folder=True) as (scratch, _):
        yield scratch


def _publish(scratch: Path, out: Path) -> None:
    if scratch.parent != out:
        os.replace(scratch, out)
        return
    # Until it has a config.json, the folder is not a model.
    for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
        os.replace(file, out / file.name)


def _windows(arguments: Namespace, model: LlamaForCausalLM, tokenizer: Tokenizer) -> np.ndarray:
    ids = tokenizer.encode(read_text(arguments.calibration), add_special_tokens=False)
    try:
        if arguments.seq_len > (context := model.config.context):
            raise ValueError(f"--seq-len {arguments.seq_len} is beyond the context of {context}")
        windows = split_windows(ids, arguments.seq_len, arguments.samples)
    except ValueError as error:
        raise ValueError(f"the calibration text {arguments.calibration}: {error}") from None
    return host_ids("the calibration text", windows, model.config.vocab_size)


def _check_format(form: str, model: LlamaForCausalLM, tokenizer: Any, config: Config) -> None:
    """Refuses now what could not be written after the work."""
    if not isinstance(config, GridConfig):
        return
    planned = {}
    for name, layer in chosen_layers(model, config).items():
        with blamed_on(name):
            planned[id(layer.weight)] = config.dtype_for(layer.weight)
    if form == "gguf":
        gguf.contents(model, tokenizer, model.dtype)
    elif form in EXPORTS:
        EXPORTS[form].settings_for(outlines_of(model, planned))
    if form == "gptq" and (config.zero != "symmetric" or config.bits not in (4, 8)):
        print(
            "note: vLLM reads --format gptq only with --zero symmetric and 4 or 8 bits",
            file=sys.stderr,
        )


def _tables_left(arguments: Namespace, model: LlamaForCausalLM) -> list[str]:
    """As is usual in GGUF, the embeddings and the head get 8 bits, unless they are skipped."""
    tables = {"model.embed_tokens": model.model.embed_tokens.weight, HEAD: model.lm_head.weight}
    skipped = arguments.skip_modules or ()
    kept = {id(each) for name, each in tables.items() if any(is_named(name, s) for s in skipped)}
    left = [n for n, each in tables.items() if each.dtype is model.dtype and id(each) not in kept]
    return left if arguments.format == "gguf" else []


def _quantize(arguments: Namespace, model: LlamaForCausalLM, config: Config) -> list[Any]:
    """Each layer's name, shape, bytes and error."""
    from tqdm import tqdm

    rows, total = [], len(chosen_layers(model, config))
    interval, own_bars = 0.1 if sys.stderr.isatty() else 10, isinstance(config, TunedConfig)
    with tqdm(total=total, unit="layer", mininterval=interval, disable=own_bars) as bar:

        def report(name: str, weight: Tensor, result: Tensor) -> None:
            rows.append((name, result.shape, result.nbytes(), compute_error(weight, result)))
            bar.update(bar.n < total)

        try:
            quantize_(model, config, report=report)
            if tables := _tables_left(arguments, model):
                eight = RoundingConfig(gguf_type="Q8_0")
                quantize_(model, eight, lambda _, name: name in tables, report=report)
        except ValueError:
            bar.leave = False
            raise
    return rows


def _write(form: str, model: LlamaForCausalLM, tokenizer: Any, stored: Any, out: Path) -> None:
    """Weights that stay float are copied from the `stored` checkpoint, if there is one."""
    floats = stored and stored.saved_dtype()
    if _is_file(form, out):
        gguf.save_gguf(model, tokenizer, out, floats)
        return
    with _scratch_for(out) as scratch:
        if form == "gguf":
            gguf.save_gguf(model, tokenizer, scratch / "model.gguf", floats)
        else:
            save_checkpoint(model, scratch, form, stored)
            if tokenizer:
                tokenizer.save_pretrained(scratch)
        _publish(scratch, out)


def _is_file(form: str, out: Path) -> bool:
    return form == "gguf" and out.suffix.lower() == ".gguf"


def run(arguments: Namespace) -> None:
    config, out = _config(arguments), Path(arguments.out).expanduser().resolve()
    form, progress = arguments.format, _home(out) / f".{out.name[:64]}.progress"
    for folder in (out, out.parent):
        remove_leftovers(folder, out.name)
    if out.exists() and (_is_file(form, out) or not out.is_dir() or {*out.iterdir()} - {progress}):
        raise FileExistsError(f"{arguments.out} already exists and is not an empty folder")
    source, adapter, *_ = found = options.find(arguments)
    model = LlamaForCausalLM.from_pretrained(source, dtype=arguments.dtype, adapter=adapter)
    if adapter:
        merge_lora(model, dequantize=True)
    try:
        tokenizer = options.load_tokenizer(found)
    except FileNotFoundError:
        if isinstance(config, GPTQConfig) or form == "gguf":
            raise
        tokenizer = None
    if isinstance(config, GPTQConfig) and tokenizer:
        windows = _windows(arguments, model, tokenizer)
    _check_format(form, model, tokenizer, config)
    with _scratch_for(out):
        pass  # a place that cannot be written is found out before the work, not after it

    start = time.perf_counter()
    if isinstance(config, GPTQConfig):
        if progress.exists():
            print(f"going on from {progress}, as far as the settings are the same", file=sys.stderr)
        if count := arguments.generated:
            print(f"the model is writing {count} more windows of calibration", file=sys.stderr)
            windows = np.vstack([windows, written_windows(model, count, arguments.seq_len)])
        config.calibration, config.resume = list(windows[:, None]), progress
    if isinstance(config, TunedConfig):
        config.progress = True
    Tensor.manual_seed(0)  # the same command gives the same file
    rows = _quantize(arguments, model, config)
    _write(form, model, tokenizer, None if adapter else open_checkpoint(source), out)
    shutil.rmtree(progress, ignore_errors=True)

    width = max(len(name) for name, *_ in rows)
    print(f"{'layer':{width}}  {'shape':>13}  {'bits':>5}  {'weight error':>12}")
    for name, (outputs, inputs), nbytes, decibels in rows:
        shape, bits = f"{outputs}x{inputs}", 8 * nbytes / (outputs * inputs)
        print(f"{name:{width}}  {shape:>13}  {bits:5.2f}  {10 ** (-decibels / 20):12.2%}")
    size = sum(file.stat().st_size for file in (out.iterdir() if out.is_dir() else [out]))
    print(f"wrote {arguments.out}: {size / 1e6:.1f} MB, in {time.perf_counter() - start:.0f} s")
