"""Fine-tunes a model on text or conversations, with LoRA or in full."""

from __future__ import annotations

import contextlib
import hashlib
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from minigrad import Tensor, distributed, dtypes
from minigrad.nn.state import get_parameters
from minigrad.quant import add_lora, load_adapter, merge_lora, save_adapter
from minigrad.quant.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

from ..finetuning import settings
from ..finetuning.examples import Example, Record, read_records, to_examples
from ..finetuning.folder import RunFolder
from ..finetuning.rows import Batches, token_count
from ..finetuning.run import make_trainer, train
from ..loading.checkpoint import open_checkpoint
from ..models.llama import LlamaConfig, LlamaForCausalLM
from ..text_files import read_text
from ..token_ids import IGNORED
from ..tokenizer import Tokenizer
from . import options

_MOST_HELD_OUT = 500


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="text, or JSON Lines with text or messages")
    parser.add_argument("out", metavar="OUT", help="a folder that is empty or does not exist yet")
    settings.add_arguments(parser)
    parser.set_defaults(data_parallel=distributed.launched())


def _lines(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:5])) + ", ..." * (len(numbers) > 5)


def _examples(
    name: str, records: list[Record], tokenizer: Tokenizer, config: LlamaConfig, length: int
) -> list[Example]:
    from tqdm import tqdm

    if any(each.messages for each in records):
        if not (tokenizer.chat_template or tokenizer.customary_template):
            raise ValueError(f"{name} has messages, and the model no --chat-template for them")
    with tqdm(records, "tokenizing", leave=False, delay=2, disable=None) as bar:
        kept, cut, dropped = to_examples(name, bar, tokenizer, length, config.vocab_size)
    labelled = sum(int((each.labels != IGNORED).sum()) for each in kept)
    print(f"{name}: {len(kept)} examples, {token_count([kept])} tokens, {labelled} labelled")
    if cut:
        print(f"cut short at {length} tokens: {len(cut)} examples (lines {_lines(cut)})")
    if dropped:
        print(f"left out, with nothing to learn: {len(dropped)} (lines {_lines(dropped)})")
    return kept


def _split(examples: list[Example], plain: bool, arguments: Namespace) -> list[list[Example]]:
    """Those to train on and those held out, which for a plain text are its end."""
    total = len(examples)
    count = min(math.ceil(arguments.held_out * total), _MOST_HELD_OUT, total - 1)
    order = np.arange(total) if plain else np.random.default_rng(arguments.seed).permutation(total)
    return [[examples[i] for i in sorted(part)] for part in np.split(order, [total - count])]


def _digest(parts: list[list[Example]]) -> str:
    digest = hashlib.sha256()
    for example in (example for part in parts for example in part):
        digest.update(np.stack(example).tobytes())
    return digest.hexdigest()


def _trained(model: LlamaForCausalLM, adapter: Path | None, arguments: Namespace) -> list[Tensor]:
    Tensor.manual_seed(arguments.seed)
    if arguments.checkpointing:
        model.gradient_checkpointing_enable()
    if not arguments.full:
        if adapter:
            return load_adapter(model, adapter)
        rank, alpha, targets = arguments.rank, arguments.alpha, arguments.targets
        return add_lora(model, rank, alpha, targets, arguments.dropout)
    if adapter:
        load_adapter(model, adapter)
        merge_lora(model)
    params = list({id(each): each for each in get_parameters(model)}.values())
    if any(each.dtype not in dtypes.floats for each in params):
        raise ValueError(f"--full needs float weights, and {arguments.model} is quantized")
    return params


def _write(model: LlamaForCausalLM, tokenizer: Tokenizer, out: Path, arguments: Namespace) -> str:
    """Returns what it was."""
    tokenizer.save_pretrained(out)
    if arguments.merge:
        save_adapter(model, out / "adapter")
        merge_lora(model)
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0]):  # an earlier one would be added again
            (out / name).unlink(missing_ok=True)
    if arguments.full or arguments.merge:
        model.save_pretrained(out)
        return "model"
    save_adapter(model, out)
    return "adapter"


def run(arguments: Namespace) -> None:
    group = distributed.init() if arguments.data_parallel else None
    options.silence_other_ranks(group)
    folder = RunFolder(arguments.out)
    earlier, resumes = folder.earlier(arguments.resume), folder.checkpoint.is_file()
    settings.inherit(arguments, earlier)
    names = [arguments.data, *filter(None, [arguments.eval_data])]
    files = [read_records(name) for name in names]

    found = options.find(arguments)
    config, tokenizer = open_checkpoint(found.model).config, options.load_tokenizer(found)
    if arguments.chat_template:
        tokenizer.chat_template = read_text(arguments.chat_template)
    if found.adapter:
        settings.refuse(arguments, settings.LORA_ONLY, f"the adapter {found.adapter}")
    elif not arguments.full:
        arguments.rank, arguments.dropout = arguments.rank or 16, arguments.dropout or 0.0
    length = arguments.seq_len = arguments.seq_len or min(1024, config.context)
    if length > config.context:
        raise ValueError(f"--seq-len is {length}; the model's context is {config.context}")
    size = arguments.batch_size = arguments.batch_size or 4 * (group.size if group else 1)

    parts = [_examples(*each, tokenizer, config, length) for each in zip(names, files, strict=True)]
    if len(parts) == 1:
        parts = _split(parts[0], files[0][0].line is None, arguments)
    inputs = {"data": _digest(parts), "weights": Path(found.name).name}
    record = settings.recorded(arguments, earlier if resumes else {}, **inputs)
    batches, held = (Batches(x, length, size, arguments.packing, arguments.seed) for x in parts)
    epochs = 3 if arguments.epochs is None else arguments.epochs
    if not (total := arguments.steps or math.ceil(epochs * batches.per_epoch)):
        raise ValueError("--epochs must be above 0")
    print(f"{total} steps of {batches.size} x {batches.width} tokens; {len(parts[1])} held out")

    model = options.load_model(arguments, found, adapter=False)
    params = _trained(model, found.adapter, arguments)
    if group:
        group.barrier()  # every rank has seen the folder as it was
    writes = not group or group.rank == 0
    with folder.claimed(record) if writes else contextlib.nullcontext():
        try:
            trainer = make_trainer(model, params, arguments, total, group)
            train(model, trainer, (batches, held), total, arguments, folder)
        except MemoryError as error:
            raise MemoryError(f"{error}; try --checkpointing or --micro-batch 1") from None
        if writes:
            print(f"wrote the {_write(model, tokenizer, folder.path, arguments)} to {folder.name}")
