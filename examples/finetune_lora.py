"""Trains LoRA adapters on a text file, through a model whose weights stay in 4 bits.

    python examples/finetune_lora.py TEXT_FILE [--model NAME] [--save adapters.safetensors]

The end of the text is held out, and its loss is printed before and after. `load_adapter` reads
the saved file. `minigrad finetune` does more, and this shows the loop.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

from extra.models.llama import LlamaForCausalLM
from extra.perplexity import split_windows, window_losses
from extra.text_files import read_text
from extra.tokenizer import Tokenizer
from minigrad import Tensor, TinyJit, nn
from minigrad.quant import QuantizedDType, add_lora, lora_state_dict, quantize_


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", metavar="TEXT_FILE")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, folder or file")
    add("--quant", default="rtn4:g64", help="for a model that is not quantized already")
    add("--rank", type=int, default=8)
    add("--steps", type=int, default=30)
    add("--batch-size", type=int, default=2)
    add("--seq-len", type=int, default=128)
    add("--held-out", type=int, default=8, help="windows")
    add("--lr", type=float, default=1e-3)
    add("--save", type=Path, metavar="FILE", help="where to write the adapters")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch_size, arguments.held_out) < 1:
        parser.error("--steps, --batch-size and --held-out must be at least 1")
    if arguments.save and (arguments.save.is_dir() or not arguments.save.parent.is_dir()):
        parser.error(f"--save {arguments.save} must name a file in a folder that exists")
    return arguments


def main(arguments: argparse.Namespace) -> None:
    text, batch, held = read_text(arguments.text), arguments.batch_size, arguments.held_out
    ids = Tokenizer.from_pretrained(arguments.model).encode(text, add_special_tokens=False)
    split_windows(ids, arguments.seq_len, held + batch)  # says so if the text is too short
    windows = split_windows(ids, arguments.seq_len)
    training, held_out = windows[:-held], windows[-held:]

    Tensor.manual_seed(0)
    model = LlamaForCausalLM.from_pretrained(arguments.model)
    if not any(isinstance(each.dtype, QuantizedDType) for each in nn.state.get_parameters(model)):
        quantize_(model, arguments.quant)
    optimizer = nn.optim.AdamW(add_lora(model, arguments.rank), arguments.lr, weight_decay=0.0)
    trainer = nn.training.Trainer(
        optimizer, max_grad_norm=1.0, loss_scale=model.dtype.name == "float16"
    )

    @TinyJit
    @Tensor.train()
    def step(ids: Tensor) -> Tensor:
        return trainer.step(model.loss(ids))

    print(f"held-out loss before: {np.mean(window_losses(model, held_out, model.device)):.4f}")
    random = np.random.default_rng(0)
    for number in range(arguments.steps):
        loss = step(Tensor(random.choice(training, batch, replace=False), model.device)).item()
        if not np.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {number + 1}; try a lower --lr")
        print(f"step {number + 1}: loss {loss:.4f}", file=sys.stderr)
    if arguments.save:
        nn.state.safe_save(lora_state_dict(model), arguments.save)
    print(f"held-out loss after: {np.mean(window_losses(model, held_out, model.device)):.4f}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        sys.exit(f"finetune_lora: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
