"""Quantizes a model and saves it in a new folder."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigrad import Tensor
from minigrad.atomic import partial, remove_leftovers
from minigrad.ir.packed import ZEROS
from minigrad.quant import (
    GPTQConfig,
    HqqConfig,
    RoundingConfig,
    compute_error,
    merge_lora,
    quantize_,
)
from minigrad.quant.formats import GPTQ_BITS
from minigrad.quant.layers import Config, chosen_layers

from ..loading.checkpoint import open_checkpoint, save_checkpoint
from ..models.llama import LlamaForCausalLM
from ..perplexity import split_windows
from ..text_files import read_text
from ..token_ids import host_ids
from ..tokenizer import Tokenizer
from . import options

# The options that only some methods take. One that is not given is left to the method's default.
_OWN_OPTIONS = {
    "rtn": ("zero", "axis", "clip"),
    "hqq": ("axis", "quant_zero", "quant_scale"),
    "gptq": ("zero", "clip", "act_order", "fit_float", "block_size", "damping", "calibration"),
}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser, quant=False)
    add, switch = parser.add_argument, BooleanOptionalAction
    add("out", metavar="OUT", help="a folder that is empty or does not exist yet")
    add("--method", choices=_OWN_OPTIONS, help="default: gptq with --calibration, else rtn")
    add("--bits", type=int, default=4, help="1 to 6, or 8 (default: 4)")
    add("--group-size", type=int, default=64, metavar="N", help="-1 is a whole row (default: 64)")
    add("--format", choices=("minigrad", "gptq"), default="minigrad", help="of the files written")
    add("--skip-modules", nargs="*", metavar="NAME", help="layers left in float (default: lm_head)")
    add("--embeddings", action="store_true", help="quantize the embeddings too")
    add("--zero", choices=ZEROS, help="rtn, gptq: the kind of zero point (default: integer)")
    add("--axis", type=int, choices=(0, 1), help="rtn, hqq: of the groups (defaults: 1, 0)")
    add("--clip", action=switch, help="rtn, gptq: search for each group's range (gptq's default)")
    add("--quant-zero", action=switch, help="hqq: store zeros in 8 bits (default: no)")
    add("--quant-scale", action=switch, help="hqq: store scales in 8 bits (default: no)")
    add("--calibration", metavar="FILE", help="gptq: text like that which the model will see")
    add("--samples", type=int, default=32, metavar="N", help="gptq: windows of it (default: 32)")
    add("--seq-len", type=int, default=512, metavar="N", help="gptq: their tokens (default: 512)")
    add("--act-order", action=switch, help="gptq: most active inputs first (default: yes)")
    add("--fit-float", action=switch, help="gptq: aim at the float model's outputs (default: yes)")
    add("--block-size", type=int, metavar="N", help="gptq: columns in a block (default: 128)")
    add("--damping", type=float, help="gptq: share of the mean diagonal (default: 0.01)")


def _config(arguments: Namespace) -> Config:
    method = arguments.method or ("gptq" if arguments.calibration else "rtn")
    settings: dict[str, Any] = {"skip_modules": arguments.skip_modules}
    for name in {name for names in _OWN_OPTIONS.values() for name in names}:
        if (value := getattr(arguments, name)) is not None:
            if name not in _OWN_OPTIONS[method]:
                raise ValueError(
                    f"--{name.replace('_', '-')} is not an option of --method {method}"
                )
            settings[name] = value
    if method == "gptq" and not arguments.calibration:
        raise ValueError("--method gptq needs calibration text: add --calibration FILE")
    if arguments.format == "gptq":
        plain = arguments.zero != "float" and arguments.axis != 0 and not arguments.embeddings
        if arguments.bits not in GPTQ_BITS:
            raise ValueError(f"--format gptq holds 2, 3, 4 or 8 bits, not {arguments.bits}")
        if method == "hqq" or not plain:
            raise ValueError(
                "--format gptq holds only linear layers, with groups on axis 1 and zeros that are "
                "not floats, which rules out hqq, --zero float, --axis 0 and --embeddings"
            )
    size = None if arguments.group_size == -1 else arguments.group_size
    kind: Any = {"rtn": RoundingConfig, "hqq": HqqConfig, "gptq": GPTQConfig}[method]
    settings = {"quant_zero": False, **settings} if method == "hqq" else settings
    return kind(arguments.bits, size, embeddings=arguments.embeddings, **settings)


@contextlib.contextmanager
def _scratch_for(out: Path) -> Iterator[Path]:
    # A mount point cannot be replaced, and a shell would be left in the folder that was.
    stays = os.path.ismount(out) or (out.exists() and out.samefile("."))
    with partial(out, out if stays else out.parent, is_folder=True) as (scratch, _):
        yield scratch


def _publish(scratch: Path, out: Path) -> None:
    if scratch.parent != out:
        os.replace(scratch, out)
        return
    # Until it has a config.json, the folder is not a model.
    for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
        os.replace(file, out / file.name)


def _windows(arguments: Namespace, model: LlamaForCausalLM, tokenizer: Tokenizer) -> list[Any]:
    ids = tokenizer.encode(read_text(arguments.calibration), add_special_tokens=False)
    try:
        if arguments.seq_len > (context := model.config.context):
            raise ValueError(f"--seq-len {arguments.seq_len} is beyond the context of {context}")
        windows = split_windows(ids, arguments.seq_len, arguments.samples)
    except ValueError as error:
        raise ValueError(f"the calibration text {arguments.calibration}: {error}") from None
    return list(host_ids("the calibration text", windows, model.config.vocab_size)[:, None])


def run(arguments: Namespace) -> None:
    from tqdm import tqdm

    config, out = _config(arguments), Path(arguments.out).expanduser().resolve()
    for folder in (out, out.parent):
        remove_leftovers(folder, out.name)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{arguments.out} already exists and is not an empty folder")
    source, adapter, *_ = found = options.find(arguments)
    model = LlamaForCausalLM.from_pretrained(source, dtype=arguments.dtype, adapter=adapter)
    if adapter:
        merge_lora(model, dequantize=True)
    try:
        tokenizer = options.load_tokenizer(found)
    except FileNotFoundError:
        if isinstance(config, GPTQConfig):
            raise
        tokenizer = None
    if isinstance(config, GPTQConfig) and tokenizer:
        config.calibration = _windows(arguments, model, tokenizer)
    layers, rows, start = chosen_layers(model, config).values(), [], time.perf_counter()
    table = model.model.embed_tokens.weight
    if arguments.format == "gptq" and any(layer.weight is table for layer in layers):
        raise ValueError(
            "--format gptq has no quantized embeddings, and lm_head shares their weight; "
            "add lm_head to --skip-modules"
        )
    with _scratch_for(out):
        pass  # a place that cannot be written is found out before the work, not after it

    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(total=len(layers), unit="layer", mininterval=interval) as bar:

        def report(name: str, weight: Tensor, result: Tensor) -> None:
            rows.append((name, result.shape, result.nbytes(), compute_error(weight, result)))
            bar.update()

        try:
            quantize_(model, config, report=report)
        except ValueError:
            bar.leave = False
            raise
    with _scratch_for(out) as scratch:
        save_checkpoint(
            model, scratch, arguments.format, None if adapter else open_checkpoint(source)
        )
        if tokenizer:
            tokenizer.save_pretrained(scratch)
        _publish(scratch, out)

    width = max(len(name) for name, *_ in rows)
    print(f"{'layer':{width}}  {'shape':>13}  {'bits':>5}  {'weight error':>12}")
    for name, (outputs, inputs), nbytes, decibels in rows:
        shape, bits = f"{outputs}x{inputs}", 8 * nbytes / (outputs * inputs)
        print(f"{name:{width}}  {shape:>13}  {bits:5.2f}  {10 ** (-decibels / 20):12.2%}")
    size = sum(file.stat().st_size for file in out.iterdir())
    print(f"wrote {arguments.out}: {size / 1e6:.1f} MB, in {time.perf_counter() - start:.0f} s")
