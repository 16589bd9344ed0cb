"""Made-up conversations, and what transformers and peft do with them."""

import json

import numpy as np
import torch

ANIMALS = "fox dog crow otter heron moth".split()
COLOURS = "brown lazy quick other grey red".split()


def conversations(count, seed=0):
    random = np.random.default_rng(seed)

    def exchange():
        animal, number = random.integers(len(ANIMALS)), random.integers(2, 9)
        question = f"What are the {number} {ANIMALS[animal]}s like?"
        answer = f"Arr, all {number} be {COLOURS[animal]}{', matey' * random.integers(3)}!"
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    return [sum((exchange() for _ in range(random.integers(1, 3))), []) for _ in range(count)]


def write_chats(path, chats):
    lines = [json.dumps({"messages": each}, ensure_ascii=False) + "\n" for each in chats]
    path.write_text("".join(lines), encoding="utf-8")
    return path


def their_loss(model, examples):
    """Each example has a padded row to itself."""
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(x).long() for x in part], True, filler)
        for part, filler in zip(zip(*examples, strict=True), (0, -100), strict=True)
    )
    return model(ids, labels=labels).loss


def their_losses(model, batches, steps, lr):
    """With AdamW at a constant rate, and gradients clipped to 1."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, lr, weight_decay=0.0), []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := their_loss(model, sum(batches.at(step), []))).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def logged(out, tag="train/loss"):
    """What TensorBoard shows for a run, by step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "training/metrics")).Reload().Scalars(tag)
    assert len({each.step for each in events}) == len(events)
    return {each.step: each.value for each in events}
