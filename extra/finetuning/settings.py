"""The options of `minigrad finetune`: their defaults, and which may change on resuming."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any

LORA_ONLY = ("rank", "alpha", "dropout", "targets")
# Those that decide what a step computes. The others can change when a run is resumed.
_FIXED = (
    *LORA_ONLY,
    *"full quant dtype seq_len batch_size packing held_out seed".split(),
    *"optimizer lr weight_decay max_grad_norm warmup schedule".split(),
)
_FREE = (
    *"steps epochs micro_batch checkpointing shard_state save_every eval_every merge".split(),
    *"adapter revision eval_data chat_template device_map max_memory".split(),
)
_DEFAULTS = {"packing": True, "held_out": 0.05, "seed": 0, "optimizer": "adamw", "full": False}
_DEFAULTS |= {"weight_decay": 0.0, "max_grad_norm": 1.0, "warmup": 0.03, "schedule": "cosine"}
_DEFAULTS |= {"save_every": 100}


def _within(kind: Callable[[str], Any], low: float, below: float = math.inf) -> Any:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < below:
            limit = f" and below {below}" if below < math.inf else ""
            raise ArgumentTypeError(f"{text} is not at least {low}{limit}")
        return value

    return number


def add_arguments(parser: ArgumentParser) -> None:
    """One that is not given is None, so that a resumed run can keep its own."""
    count: dict[str, Any] = {"type": _within(int, 1, 2**31), "metavar": "N"}
    size: dict[str, Any] = {"type": _within(float, 0), "metavar": "X"}
    share: dict[str, Any] = {"type": _within(float, 0, 1), "metavar": "SHARE"}
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add = parser.add_argument_group("what is trained").add_argument
    add("--full", **switch, help="all weights, in place of LoRA adapters")
    add("--rank", **count, help="of the adapters (default: 16)")
    add("--alpha", **size, help="default: twice the rank")
    add("--dropout", **share, help="on the adapters' inputs (default: 0)")
    add("--targets", nargs="+", metavar="NAME", help="default: every linear layer but lm_head")
    add("--merge", **switch, help="write a whole model, with the adapters merged into it")
    add = parser.add_argument_group("data").add_argument
    length = _within(int, 2, 2**31)
    add("--seq-len", type=length, metavar="N", help="tokens in a row (default: 1024)")
    add("--packing", action=BooleanOptionalAction, help="several examples in a row (default: yes)")
    add("--held-out", **share, help="of the examples, up to 500 (default: 0.05)")
    add("--eval-data", metavar="FILE", help="held-out examples, in place of a share of DATA")
    add("--chat-template", metavar="FILE", help="Jinja, in place of the model's own")
    add = parser.add_argument_group("steps").add_argument
    add("--epochs", **size, help="default: 3")
    add("--steps", **count, help="in place of --epochs")
    add("--batch-size", **count, help="rows in a step, on all ranks together (default: 4 a rank)")
    add("--optimizer", choices=("adamw", "muon"), help="default: adamw")
    add("--lr", **size, help="default: 2e-4, or 2e-5 with --full")
    add("--schedule", choices=("cosine", "linear", "constant"), help="default: cosine")
    add("--warmup", **share, help="of the steps (default: 0.03)")
    add("--weight-decay", **size, help="on matrices (default: 0)")
    add("--max-grad-norm", **size, help="0 is no clipping (default: 1)")
    add("--seed", type=_within(int, 0, 2**63), metavar="N", help="default: 0")
    add = parser.add_argument_group("memory").add_argument
    add("--micro-batch", **count, help="rows that a device takes at a time (default: all of its)")
    add("--checkpointing", action=BooleanOptionalAction, help="compute activations again")
    add("--shard-state", action=BooleanOptionalAction, help="over the ranks (default: if --full)")
    add = parser.add_argument_group("checkpoints").add_argument
    add("--save-every", **count, help="steps (default: 100)")
    add("--eval-every", **count, help="steps between held-out losses (default: as --save-every)")
    add("--resume", action="store_true", help="go on from OUT's checkpoint, with its options")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse(arguments: Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise ValueError(f"{flag(name)} does not go with {reason}")


def inherit(arguments: Namespace, earlier: dict[str, Any]) -> None:
    """Fills in what an earlier run had, and then the defaults that need no model."""
    if arguments.steps:
        refuse(arguments, ("epochs",), "--steps")
    if arguments.eval_data and not earlier:
        refuse(arguments, ("held_out",), "--eval-data")
    new_length = arguments.steps or arguments.epochs is not None
    for name in (*_FIXED, *_FREE):
        if getattr(arguments, name) is None and not (new_length and name in ("steps", "epochs")):
            setattr(arguments, name, earlier.get(name, _DEFAULTS.get(name)))
    if arguments.full:
        refuse(arguments, (*LORA_ONLY, "merge", "quant"), "--full")
    if arguments.lr is None:
        arguments.lr = 2e-5 if arguments.full else 2e-4


def recorded(arguments: Namespace, earlier: dict[str, Any], **inputs: str) -> dict[str, Any]:
    """What a later run must know. `inputs` tell the model and the data from others."""
    settings = {name: getattr(arguments, name) for name in (*_FIXED, *_FREE)}
    for name in _FIXED if earlier else ():
        if settings[name] != earlier.get(name):
            was = "not given" if earlier.get(name) is None else earlier[name]
            raise ValueError(f"cannot resume with {flag(name)} {settings[name]}: it was {was}")
    for name, mark in inputs.items() if earlier else ():
        if mark != earlier.get(name):
            raise ValueError(f"cannot resume with other {name} than the run had")
    return settings | inputs
