"""The loop of a run: steps, held-out losses, checkpoints and progress."""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
import time
from argparse import Namespace

from minigrad import Tensor, dtypes
from minigrad.distributed import Group
from minigrad.nn import optim
from minigrad.nn.training import Trainer, warmup_cosine, warmup_linear

from ..models.llama import LlamaForCausalLM
from .folder import RunFolder
from .metrics import Metrics
from .rows import Batches, token_count
from .steps import Steps


def _optimizer(
    model: LlamaForCausalLM, params: list[Tensor], settings: Namespace
) -> optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    matrices = [each for each in params if each.ndim > 1]
    members: list[optim.Optimizer] = []
    if settings.optimizer == "muon":
        ends = {id(model.model.embed_tokens.weight), id(model.lm_head.weight)}
        hidden = [each for each in matrices if id(each) not in ends]
        matrices = [each for each in matrices if id(each) in ends]
        members.append(optim.Muon(hidden, lr, weight_decay=decay, adjust_lr_fn="match_rms_adamw"))
    vectors = [each for each in params if each.ndim < 2]
    for tensors, own in ((matrices, decay), (vectors, 0.0)):
        members += [optim.AdamW(tensors, lr, weight_decay=own)] if tensors else []
    return optim.OptimizerGroup(*members)


def make_trainer(
    model: LlamaForCausalLM,
    params: list[Tensor],
    settings: Namespace,
    steps: int,
    group: Group | None,
) -> Trainer:
    schedule = warmup_cosine if settings.schedule == "cosine" else warmup_linear
    final = 1.0 if settings.schedule == "constant" else 0.0
    sharded = settings.full if settings.shard_state is None else settings.shard_state
    return Trainer(
        _optimizer(model, params, settings),
        max_grad_norm=settings.max_grad_norm or None,
        schedule=schedule(int(settings.warmup * steps), steps, final),
        loss_scale=model.dtype is dtypes.float16,
        group=group,
        model=model,
        shard_state=bool(group and sharded),
    )


def _figures(trainer: Trainer, loss: float, speed: float) -> dict[str, float]:
    figures = {"train/loss": loss, "train/learning_rate": trainer.rates[0].item()}
    if trainer.max_grad_norm or trainer.loss_scale:
        figures["train/grad_norm"] = trainer.grad_norm.item()
    return figures | {"train/tokens_per_second": speed}


def train(
    model: LlamaForCausalLM,
    trainer: Trainer,
    data: tuple[Batches, Batches],
    total: int,
    settings: Namespace,
    folder: RunFolder,
) -> None:
    """Goes from the folder's checkpoint, if it has one, to the step `total`."""
    from tqdm import tqdm

    (batches, held_out), speaks = data, not trainer.group or trainer.group.rank == 0
    done = trainer.load(folder.checkpoint)["step"] if folder.checkpoint.is_file() else 0
    if done > total:
        raise ValueError(f"{folder.name} is at step {done} already, which is past {total}")
    steps, speeds, shown = Steps(model, trainer, settings.micro_batch), [], {}
    with contextlib.ExitStack() as stack:
        metrics = Metrics(folder.metrics, done + 1 if done else 0) if speaks else None
        if metrics:
            stack.callback(metrics.close)

        def measure(step: int, logged: bool = True) -> None:
            if held_out.rows:
                shown["held-out"] = f"{(loss := steps.mean_loss(held_out)):.4f}"
                if metrics and logged:
                    metrics.add(step, {"held_out/loss": loss})

        if done:
            print(f"resumed at step {done}")
        measure(done, logged=not done)
        if shown:
            print(f"held-out loss at step {done}: {shown['held-out']}", flush=True)
        interval = 0.1 if sys.stderr.isatty() else 10
        bar = tqdm(total=total, initial=done, unit="step", mininterval=interval, disable=not speaks)
        stack.enter_context(bar)
        for step in range(done + 1, total + 1):
            rows, start = batches.at(step - 1), time.perf_counter()
            loss = steps.train(batches, rows)
            speeds.append(token_count(rows) / (time.perf_counter() - start))
            figures = _figures(trainer, loss, speeds[-1])
            norm = 0.0 if trainer.loss_scale else figures.get("train/grad_norm", 0.0)
            if not math.isfinite(loss + norm):
                raise FloatingPointError(
                    f"the loss or its gradient is not finite at step {step}; try a lower --lr, or "
                    "--dtype bfloat16 in place of float16"
                )
            if metrics:
                metrics.add(step, figures)
            if step % (settings.eval_every or settings.save_every) == 0 or step == total:
                measure(step)
            if step % settings.save_every == 0 or step == total:
                trainer.save(folder.checkpoint, {"step": step})
            shown |= {"loss": f"{loss:.4f}", "tokens/s": f"{speeds[-1]:.0f}"}
            bar.set_postfix(shown, refresh=False)
            bar.update()
    if speeds:
        print(f"training loss at step {total}: {shown['loss']}")
        print(f"tokens a second: {statistics.median(speeds):.0f}")
        if held_out.rows:
            print(f"held-out loss at step {total}: {shown['held-out']}")
