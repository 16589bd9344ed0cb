"""Measures a model's perplexity on a text file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from statistics import fmean

from ..models.llama import LlamaForCausalLM
from ..perplexity import compare, perplexity, split_windows, window_losses, word_perplexity
from ..text_files import read_text
from ..token_ids import host_ids
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_parallel_argument(parser)
    add = parser.add_argument
    add("file", metavar="FILE")
    add("--seq-len", type=int, default=512, metavar="N", help="tokens in a window (default: 512)")
    add("--windows", type=int, metavar="N", help="how many to measure (default: all)")
    add("--skip", type=int, default=0, metavar="N", help="windows to pass over first")
    add("--reference", metavar="MODEL", help="also measure how far predictions are from its own")


def _reference(
    arguments: Namespace, model: LlamaForCausalLM, text: str, ids: list[int]
) -> LlamaForCausalLM:
    """It is loaded as it is stored, on the model's devices and in its type."""
    own = dict.fromkeys(("revision", "adapter", "quant")) | {"dtype": model.dtype.name}
    reference, tokenizer = options.load(
        Namespace(**vars(arguments) | own | {"model": arguments.reference})
    )
    if tokenizer.encode(text, add_special_tokens=False) != ids:
        raise ValueError(f"--reference {arguments.reference} cuts the text into other tokens")
    if arguments.seq_len > (context := reference.config.context):
        raise ValueError(f"--seq-len is {arguments.seq_len}; the reference's context is {context}")
    return reference


def run(arguments: Namespace) -> None:
    text = read_text(arguments.file)
    model, tokenizer = options.load(arguments)
    if arguments.seq_len > (context := model.config.context):
        raise ValueError(f"--seq-len is {arguments.seq_len}; the model's context is {context}")
    ids = tokenizer.encode(text, add_special_tokens=False)
    windows = split_windows(ids, arguments.seq_len, arguments.windows, arguments.skip)
    windows = host_ids("the tokenized text", windows, model.config.vocab_size)
    lines = [f"windows: {len(windows)} of {arguments.seq_len} tokens"]
    if arguments.reference is None:
        losses = window_losses(model, windows, model.device, progress=True)
    else:
        reference = _reference(arguments, model, text, ids)
        losses, theirs, divergences, agreements = compare(
            model, reference, windows, model.device, progress=True
        )
        lines.append(f"reference's perplexity: {perplexity(theirs):.3f}")
        lines.append(f"KL divergence: {max(fmean(divergences), 0):.5f}")
        lines.append(f"top-1 agreement: {fmean(agreements):.2%}")
    result, by_word = perplexity(losses), word_perplexity(losses, windows, tokenizer.decode)
    print(*lines, f"per word: {by_word:.3f}", f"perplexity: {result:.3f}", sep="\n")
