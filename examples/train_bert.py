"""Trains a BERT to fill in masked words.

    python examples/train_bert.py                    # a few steps on built-in text
    python examples/train_bert.py book.txt --steps 2000 --dtype bfloat16 --out run
    python examples/train_bert.py book.txt --steps 4000 --dtype bfloat16 --out run --resume
    python examples/train_bert.py book.txt --lines --pack    # a line a sequence, with no padding
    mpiexec -n 2 python examples/train_bert.py       # each rank takes --batch-size windows

With --out, Ctrl-C finishes the step and saves. A resumed run takes exactly the steps that an
unbroken one would have. The trained model is left in OUT, where `from_pretrained` can load it.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from extra.models.bert import IGNORED, BertForPretraining
from extra.models.packing import first_tokens, pack
from extra.text_files import read_text
from extra.tokenizer import Tokenizer
from minigrad import Device, Tensor, TinyJit, distributed, nn
from minigrad.nn.training import Trainer, warmup_linear

TEXT = """
The lighthouse stands on a rock at the mouth of the harbour. Every evening the keeper climbs the
stairs, cleans the glass and lights the lamp. The beam turns slowly over the water, and the fishing
boats follow it home. In winter the waves are so high that no boat can reach the rock for weeks, so
the keeper stores bread, oil and dry wood in the autumn. He writes the weather in a book three times
a day. When the fog comes in, the lamp is of little use, and he rings a heavy bell until morning.
The people of the town say that they sleep better when they can hear it. In spring the birds return
to the rock and build their nests under the windows. The keeper counts the eggs, mends the roof and
paints the tower white again. In summer the children row out to see the lamp, and he tells them
about the ships that he has watched go by. None of those ships has ever struck the rock.
"""
# The settings that a resumed run must share with the one that it continues.
COURSE = ("batch_size", "seq_len", "accumulate", "lr", "warmup", "decay_steps", "optimizer", "seed")


class Batches:
    """Masked windows of a text. A batch depends only on its number, so resuming needs no state."""

    def __init__(
        self,
        text: str,
        tokenizer: Tokenizer,
        options: argparse.Namespace,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        ends, mask = tokenizer.encode(""), tokenizer.names.get("mask_token", "[MASK]")
        if len(ends) != 2 or mask not in tokenizer.special_ids:
            raise ValueError("the tokenizer lacks a token like [CLS], [SEP] or [MASK]")
        (self.first, self.last), self.mask = ends, tokenizer.special_ids[mask]
        lines, pieces = text.splitlines(), [np.empty(0, np.int32)]
        together = 1 if options.lines else 1000  # an encoding is far larger than its ids
        for start in range(0, len(lines), together):
            chunk = " ".join(lines[start : start + together])
            pieces.append(np.array(tokenizer.encode(chunk, add_special_tokens=False), np.int32))
        self.tokens, self.span = np.concatenate(pieces), options.seq_len - 2
        if not len(self.tokens):
            raise ValueError("the text has no words to train on")
        cuts = (
            np.cumsum([len(piece) for piece in pieces]) if options.lines else [0, len(self.tokens)]
        )
        starts = [at for run in itertools.pairwise(cuts) for at in range(*run, self.span)]
        self.edges, self.pack = [*starts, len(self.tokens)], options.pack
        self.vocabulary, self.windows = tokenizer.vocab_size, len(starts)
        self.size, self.seed, self.ranks = options.batch_size * ranks, options.seed, ranks
        self.own = slice(rank * options.batch_size, (rank + 1) * options.batch_size)
        self.epoch, self.order = -1, np.empty(0, int)

    def _window(self, number: int) -> np.ndarray:
        epoch, place = divmod(number, self.windows)
        if epoch != self.epoch:
            shuffler = np.random.default_rng([self.seed, 0, epoch])
            self.epoch, self.order = epoch, shuffler.permutation(self.windows)
        return self.tokens[self.edges[self.order[place]] : self.edges[self.order[place] + 1]]

    def __getitem__(self, number: int) -> list[Tensor]:
        """This rank's ids, padding mask, masked positions, their words, and its loss's weight.

        15% of the words are chosen. A packed batch is one row, with positions in place of the mask.
        """
        random, most = np.random.default_rng([self.seed, 1, number]), max(self.span * 15 // 100, 1)
        ids, present = np.zeros((2, self.size, self.span + 2), np.int32)
        places = np.zeros((self.size, most), np.int32)
        labels = np.full_like(places, IGNORED)
        for row in range(self.size):
            words = self._window(number * self.size + row)
            ids[row, : len(words) + 2] = [self.first, *words, self.last]
            present[row, : len(words) + 2] = 1
            chosen = 1 + random.choice(len(words), max(len(words) * 15 // 100, 1), replace=False)
            places[row, : len(chosen)], labels[row, : len(chosen)] = chosen, ids[row, chosen]
            # Of those, 80% become [MASK], 10% become any word, and 10% stay as they are.
            fate = random.random(len(chosen))
            others = random.integers(self.vocabulary, size=len(chosen))
            shown = np.where(fate < 0.9, others, ids[row, chosen])
            ids[row, chosen] = np.where(fate < 0.8, self.mask, shown)
        weight = (labels[self.own] != IGNORED).sum() * self.ranks / (labels != IGNORED).sum()
        ids, present, places, labels = (array[self.own] for array in (ids, present, places, labels))
        parts = [ids, present, places, labels]
        if self.pack:
            ids, positions = pack(present, ids)
            places, scored = places + first_tokens(positions)[:, None], labels != IGNORED
            parts = [ids, positions, places[scored][None], labels[scored][None]]
        return [Tensor(array) for array in (*parts, np.float32(weight))]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file; by default a built-in paragraph")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    add("--steps", type=int, default=12, help="the step to stop at (%(default)s)")
    add("--batch-size", type=int, default=4, help="windows in a batch (%(default)s)")
    add("--seq-len", type=int, default=48, help="tokens in a window (%(default)s)")
    add("--lines", action="store_true", help="no window reaches from one line into the next")
    add("--pack", action="store_true", help="join a batch's windows into one row, without padding")
    add("--accumulate", type=int, default=1, help="batches in a step (%(default)s)")
    add("--optimizer", choices=("adamw", "lamb"), default="adamw")
    add("--lr", type=float, default=3e-4, help="the highest learning rate (%(default)s)")
    add("--warmup", type=int, default=2, help="steps over which the rate rises (%(default)s)")
    add("--decay-steps", type=int, help="the step at which the rate has fallen to 0 (never)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--seed", type=int, default=0)
    add("--out", type=Path, help="a folder for the checkpoint and the trained model")
    add("--save-every", type=int, default=500, help="steps between checkpoints (%(default)s)")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    options = parser.parse_args(arguments)
    lowest = dict(steps=1, batch_size=1, seq_len=3, accumulate=1, save_every=1, warmup=0, seed=0)
    for name, least in lowest.items():
        if getattr(options, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if options.resume and not options.out:
        parser.error("--resume needs --out")
    return options


def build_trainer(
    model: BertForPretraining, options: argparse.Namespace, group: distributed.Group | None
) -> Trainer:
    kind = nn.optim.LAMB if options.optimizer == "lamb" else nn.optim.AdamW
    optimizer = kind(nn.state.get_parameters(model), lr=options.lr, weight_decay=0.01)
    if options.decay_steps is None:
        schedule = warmup_linear(options.warmup, options.warmup, final=1.0)
    else:
        schedule = warmup_linear(options.warmup, options.decay_steps)
    return Trainer(
        optimizer,
        dtype=options.dtype,
        max_grad_norm=1.0,
        schedule=schedule,
        group=group,
        model=model,
    )


def resume(trainer: Trainer, checkpoint: Path, course: dict[str, Any]) -> int:
    notes = trainer.load(checkpoint)
    if not isinstance(notes, dict) or notes.get("version") != 1:
        raise ValueError(f"{checkpoint} was not written by this version of the example")
    for name, value in course.items():
        if notes.get(name) != value:
            raise ValueError(f"{checkpoint} was made with {name} {notes.get(name)}, not {value}")
    return notes["step"]


@Tensor.train()
def train(options: argparse.Namespace, stop: threading.Event) -> None:
    group = distributed.init() if distributed.launched() else None
    rank, ranks = (group.rank, group.size) if group else (0, 1)
    checkpoint = options.out and options.out / "checkpoint.safetensors"
    if checkpoint and checkpoint.exists() != options.resume:
        advice = "does not exist" if options.resume else "exists; add --resume, or change --out"
        raise ValueError(f"{checkpoint} {advice}")
    text = read_text(options.text) if options.text else TEXT
    Tensor.manual_seed(options.seed)
    with warnings.catch_warnings(record=True) as untrained:
        model = BertForPretraining.from_pretrained(options.model, dtype="float32")
    batches = Batches(text, Tokenizer.from_pretrained(options.model), options, rank, ranks)
    if batches.vocabulary > (words := model.config.vocab_size):
        raise ValueError(f"the tokenizer has {batches.vocabulary} tokens, and the model {words}")
    if options.seq_len > (limit := model.config.max_position_embeddings):
        raise ValueError(f"--seq-len is {options.seq_len}, and the model's limit is {limit}")
    trainer = build_trainer(model, options, group)
    course = {name: getattr(options, name) for name in COURSE}
    course["batch_size"] *= ranks
    course.update(version=1, text=hashlib.sha256(batches.tokens.data).hexdigest()[:16])
    course["lines"] = options.lines or None  # as a checkpoint that does not say has it
    done = resume(trainer, checkpoint, course) if options.resume else 0
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    if untrained and not options.resume and not rank:
        print("note: the model lacks some heads, which start untrained", file=sys.stderr)

    @TinyJit
    def step(parts: list[list[Tensor]]) -> Tensor:
        name = "position_ids" if options.pack else "attention_mask"
        losses = [
            model.loss(*model(ids, masked_lm_positions=places, **{name: layout}), labels) * weight
            for ids, layout, places, labels, weight in parts
        ]
        return trainer.step(*losses)

    def stopped() -> bool:
        """Ctrl-C reaches the ranks at different moments, and they must stop at the same step."""
        if not group:
            return stop.is_set()
        return bool(group.all_reduce(Tensor([int(stop.is_set())], "CPU")).item())

    signal.signal(signal.SIGINT, lambda *_: stop.set())
    shown = {"desc": Device.DEFAULT, "unit": "step", "disable": rank > 0}
    with tqdm(total=options.steps, initial=done, **shown) as bar:
        while done < options.steps and not stopped():
            first = done * options.accumulate
            loss = step([batches[first + part] for part in range(options.accumulate)]).item()
            if not np.isfinite(loss):
                raise ValueError(f"the loss is {loss} at step {done + 1}; try a lower --lr")
            done += 1
            bar.update()
            if not rank:
                bar.write(f"step {done}: loss {loss:.4f}")
            if checkpoint and done % options.save_every == 0:
                trainer.save(checkpoint, {**course, "step": done})
    if checkpoint:
        trainer.save(checkpoint, {**course, "step": done})
    if checkpoint and not rank:
        model.save_pretrained(options.out)
        print(f"saved step {done} in {options.out}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    stop, handler = threading.Event(), signal.getsignal(signal.SIGINT)
    try:
        train(parse(arguments), stop)
    except (OSError, ValueError, MemoryError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        stop.set()
    finally:
        signal.signal(signal.SIGINT, handler)
    return 130 if stop.is_set() else 0


if __name__ == "__main__":
    sys.exit(main())
