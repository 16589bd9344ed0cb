"""What minigrad and its peer must agree on: settings, shapes, data and the way of timing."""

from __future__ import annotations

import contextlib
import gc
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from spot_check import WrongValues

from minigrad import Context, Device, dtypes, getenv
from minigrad.helpers import SettingError

HIDDEN, INTERMEDIATE, HEADS, VOCABULARY, POSITIONS = 1024, 4096, 16, 30522, 512  # BERT-large
BERT_BASE: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
}
GPT2 = {"size": 768, "heads": 12, "vocabulary": 50257, "positions": 1024}  # GPT-2-small
CLASSES = 1000  # ImageNet's
LAYER_COUNTS = {
    "embedding": 1,
    **dict.fromkeys(("attention_self", "attention_output", "intermediate", "output"), 24),
}


def count(name: str, default: int, limit: int = sys.maxsize) -> int:
    value = getenv(name, default)
    if not 1 <= value <= limit:
        bound = f"from 1 to {limit}" if limit < sys.maxsize else "at least 1"
        raise SettingError(f"{name}={value}: must be {bound}")
    return value


def bert_shape() -> tuple[int, int]:
    return count("BS", 16), count("SEQ_LEN", 512, POSITIONS)


def gpt2_shape() -> tuple[int, int]:
    return count("BS", 8), count("SEQ_LEN", 1024, GPT2["positions"])


class ExpertSizes(NamedTuple):
    tokens: int
    experts: int
    chosen: int
    size: int
    width: int


def expert_sizes() -> ExpertSizes:
    tokens, experts = count("TOKENS", 8192), count("EXPERTS", 128)
    chosen = count("CHOSEN", min(8, experts), experts)
    return ExpertSizes(tokens, experts, chosen, count("SIZE", 2048), count("WIDTH", 768))


def dropout() -> float:
    return 0.0 if getenv("DISABLE_DROPOUT") else 0.1


def float_types(default: str) -> list[str]:
    """The names of the types that DEFAULT_FLOAT lists, such as `HALF,BFLOAT16`."""
    names = []
    for word in re.findall(r"[^\s,]+", getenv("DEFAULT_FLOAT", default)):
        with Context(DEFAULT_FLOAT=word):
            names.append(dtypes.default_float.name)
    return names


def layer_inputs(layer: str) -> list[tuple[tuple[int, ...], int | None]]:
    """Each input's shape, and for ids their limit. The others are drawn from a normal."""
    batch, length = bert_shape()
    hidden, residual = ((batch, length, HIDDEN), None), ((batch, length, 1), None)
    inputs: dict[str, list[tuple[tuple[int, ...], int | None]]] = {
        "embedding": [((batch, length), VOCABULARY), ((batch, length), 2)],
        "attention_self": [hidden, ((batch, 1, 1, length), None)],
        "attention_output": [hidden, residual],
        "intermediate": [hidden],
        "output": [((batch, length, INTERMEDIATE), None), residual],
    }
    return inputs[layer]


def bert_batch(seed: int) -> list[np.ndarray]:
    """Ids, padding mask, segments, masked positions, their words and next-sentence labels."""
    (batch, length), random = bert_shape(), np.random.default_rng(seed)
    masked = max(length * 76 // 512, 1)
    lengths = random.integers(max(length // 2, masked), length + 1, (batch, 1))
    mask = np.arange(length) < lengths
    arrays = (
        random.integers(1, VOCABULARY, (batch, length)) * mask,
        mask,
        (np.arange(length) >= lengths // 2) & mask,
        np.stack([np.sort(random.choice(n, masked, replace=False)) for n in lengths[:, 0]]),
        random.integers(1, VOCABULARY, (batch, masked)),
        random.integers(0, 2, batch),
    )
    return [array.astype(np.int32) for array in arrays]


def padded_batch(
    lengths: np.ndarray, random: np.random.Generator, longest: int = 0
) -> list[np.ndarray]:
    """Ids, their mask, and one of two labels for each row."""
    mask = np.arange(longest or lengths.max()) < lengths[:, None]
    arrays = (
        random.integers(1, VOCABULARY, mask.shape) * mask,
        mask,
        random.integers(0, 2, len(mask)),
    )
    return [array.astype(np.int32) for array in arrays]


def finetune_batches(longest: Sequence[int] = ()) -> list[list[np.ndarray]]:
    """Each is padded to its `longest` row, by default of 20 to 128 tokens."""
    random, size = np.random.default_rng(0), count("BS", 32)
    ends = longest or random.integers(20, 129, count("STEPS", 60)).tolist()
    return [padded_batch(random.integers(20, end + 1, size), random, end) for end in ends]


def gpt2_batch(seed: int) -> list[np.ndarray]:
    """Ids, and the ids that follow them."""
    (batch, length), random = gpt2_shape(), np.random.default_rng(seed)
    ids = random.integers(0, GPT2["vocabulary"], (batch, length + 1), np.int32)
    return [ids[:, :-1].copy(), ids[:, 1:].copy()]


def resnet_blocks() -> list[tuple[int, int, int]]:
    """The inputs, width and stride of each of ResNet-50's blocks."""
    widths = [64 << stage for stage, blocks in enumerate((3, 4, 6, 3)) for _ in range(blocks)]
    pairs = zip([16, *widths], widths, strict=False)
    return [(4 * before, width, 1 + (width == 2 * before)) for before, width in pairs]


def resnet_batch(seed: int) -> list[np.ndarray]:
    """Images and their labels."""
    batch, side, random = count("BS", 64), count("SIDE", 224), np.random.default_rng(seed)
    images = random.standard_normal((batch, 3, side, side), np.float32)
    return [images, random.integers(0, CLASSES, batch, np.int32)]


@contextlib.contextmanager
def timing() -> Iterator[None]:
    """Surrounds timed runs. What earlier work left behind is not collected at their expense."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@timing()
def best_time(
    prepare: Callable[[int], Any], run: Callable[[Any], Any], synchronize: Callable[[], None]
) -> float:
    """The least wall-clock seconds of CNT calls, each on fresh inputs and each waited for."""
    times = []
    for number in range(count("CNT", 10)):
        inputs = prepare(number)
        synchronize()
        start = time.perf_counter()
        run(inputs)
        synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def wants_peer() -> bool:
    if (peer := getenv("PEER", "")) not in ("", "torch"):
        raise SettingError(f"PEER={peer!r}: the only peer is torch")
    return bool(peer)


def peer_rows(command: Sequence[str]) -> list[dict[str, Any]]:
    """The lines of JSON that a peer prints. Each is shown at once, as the next may take minutes."""
    print("timing the peer, which compiles first", file=sys.stderr)
    rows = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith('{"'):
                rows.append(json.loads(line))
                print(f"peer: {line}", end="", file=sys.stderr)
    if process.returncode:
        print(f"the peer stopped early, with status {process.returncode}", file=sys.stderr)
    return rows


def run_peer(works: Sequence[str], types: Sequence[str]) -> dict[tuple[str, str], dict[str, float]]:
    """PyTorch's figures by work and type, from a process of its own with the same settings."""
    script = Path(__file__).with_name("torch_peer.py")
    device = "cuda" if Device.DEFAULT.startswith("CUDA") else "cpu"
    command = [sys.executable, str(script), "--device", device, "--types", ",".join(types), *works]
    return {(row["work"], row["type"]): row for row in peer_rows(command)}


def run_main(main: Callable[[], bool]) -> None:
    """Runs a benchmark, which says whether it measured everything that was asked for."""
    try:
        sys.exit(0 if main() else 1)
    except (SettingError, WrongValues) as error:
        sys.exit(f"error: {error}")
