"""Measures a model's perplexity on a text file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..perplexity import perplexity, split_windows, window_losses, word_perplexity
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


def run(arguments: Namespace) -> None:
    text = read_text(arguments.file)
    model, tokenizer = options.load(arguments)
    if arguments.seq_len > (context := model.config.context):
        raise ValueError(f"--seq-len is {arguments.seq_len}; the model's context is {context}")
    ids = tokenizer.encode(text, add_special_tokens=False)
    windows = split_windows(ids, arguments.seq_len, arguments.windows, arguments.skip)
    windows = host_ids("the tokenized text", windows, model.config.vocab_size)
    losses = window_losses(model, windows, model.device, progress=True)
    result, by_word = perplexity(losses), word_perplexity(losses, windows, tokenizer.decode)
    print(f"windows: {len(windows)} of {arguments.seq_len} tokens")
    print(f"per word: {by_word:.3f}")
    print(f"perplexity: {result:.3f}")
