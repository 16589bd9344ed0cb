"""Times the generation engine and the server, and checks their replies.

    PEER=torch python benchmarks/serve.py [WORK ...]

  long      128 requests of 32 + 2,048 tokens
  mixed     256 requests, with prompts and replies uniform from 100 to 1,024 tokens
  http      the same, streamed from the server to clients in another process
  single    one request, beside `model.generate`
  checking  a step that checks four drafted tokens, beside a plain one
  copying   with real weights, speculation on a reply that copies its prompt, and with wrong drafts

By default all but the last run. Settings: MODEL (8B), LAYERS, QUANT, DEFAULT_FLOAT, TEMPERATURE,
TOP_K, TOP_P, BANDWIDTH and CNT as for llama.py; TFLOPS (the device's limit, by default an H100's);
REQUESTS and SCALE (of the lengths); CACHE_TOKENS; PEER and PEER_SECONDS.
"""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import serve_cases  # isort: skip (it sets the default model)
import llama
import llama_cases
import numpy as np
import workloads
from serve_cases import Requests
from spot_check import WrongValues

from extra.generation import Engine, Request, Sampling, complete
from extra.generation.speculation import is_due
from extra.models.llama import LlamaForCausalLM
from extra.tokenizer import Tokenizer
from minigrad import Context, Device, Tensor, getenv, nn
from minigrad.helpers import SettingError, round_up

WORKS = ("long", "mixed", "http", "single", "checking", "copying")
_H100_TFLOPS = 989.0
_PASSAGE = (
    "The harbour lies at the mouth of a slow brown river, behind a wall that was built from the "
    "stones of an older one. Boats leave before dawn and come back at noon with mackerel, crab and "
    "the odd lost buoy. In winter the wind turns east, the nets are mended in a shed behind the "
    "chapel, and the keeper of the light writes down the name of every ship that passes the point."
)


def sampling() -> Sampling:
    return Sampling(getenv("TEMPERATURE", 0.0), getenv("TOP_K", 0), getenv("TOP_P", 1.0), seed=0)


def least_seconds(model: LlamaForCausalLM, requests: Requests) -> float:
    """Each step reads the weights, each token its keys, and prompts take the tensor cores' time."""
    if not (bandwidth := llama.peak_bandwidth()):
        return 0.0
    layers = nn.state.get_parameters(model.model.layers)
    weights = sum(each.nbytes() for each in (*layers, model.lm_head.weight))
    position = (
        2 * len(model.model.layers) * int(np.prod(model.cache_heads())) * model.dtype.itemsize
    )
    positions = sum((count - 1) * (len(prompt) + count / 2) for prompt, count in requests)
    moved = (max(count for _, count in requests) - 1) * weights + positions * position
    operations = 2 * sum(each.numel() for each in layers) * sum(len(each) for each, _ in requests)
    return moved / bandwidth + operations / getenv("TFLOPS", _H100_TFLOPS) / 1e12


def report(model: LlamaForCausalLM, label: str, requests: Requests, seconds: float) -> None:
    least, tokens = least_seconds(model, requests), sum(count for _, count in requests)
    share = f", {least / seconds:.0%} of the limit" if least else ""
    print(f"{label}: {tokens / seconds:.1f} tok/s in {seconds:.2f} s{share}", flush=True)


def check(model: LlamaForCausalLM, requests: Requests, replies: list[list[int]], size: int) -> None:
    """In one pass over a whole text, with no cache, each greedy token must be about the best."""
    if [len(each) for each in replies] != [count for _, count in requests]:
        raise WrongValues("a reply has the wrong length")
    for row in {0, len(replies) // 2, len(replies) - 1} if not sampling().is_random else ():
        (prompt, count), ids = requests[row], np.zeros((1, size + 1), np.int32)
        ids[0, : len(prompt) + count] = prompt + replies[row]
        logits = model(ids[:, :-1])[0].float()
        own = logits.gather(1, Tensor(ids[:, 1:].T, logits.device))[:, 0]
        behind = ((logits.max(1) - own) / logits.std(1)).numpy()[len(prompt) - 1 :][:count]
        if not (worst := behind.max()) < 0.5:
            raise WrongValues(f"request {row} has a token {worst:.1f} deviations below the best")


def run(engine: Engine, requests: Requests) -> tuple[float, list[list[int]]]:
    start = time.perf_counter()
    added = [engine.submit(prompt, count, sampling(), ()) for prompt, count in requests]
    while engine.busy:
        engine.step()
    return time.perf_counter() - start, [each.reply for each in added]


def run_over_http(engine: Engine, requests: Requests) -> tuple[float, list[list[int]]]:
    """Each token is spelled as its id, so the texts can be checked."""
    import tokenizers

    from extra import serve

    words = {str(number): number for number in range(engine.model.config.vocab_size)}
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")).to_str().encode()
    tokenizer = Tokenizer({"tokenizer.json": vocabulary}, Path())
    server = serve.Server(serve.Completions("model", engine, tokenizer, sampling()))
    command, found = [sys.executable, Path(__file__).with_name("serve_client.py")], []

    def ask(port: int) -> None:
        try:
            given = json.dumps([port, requests])
            found.extend(json.loads(subprocess.check_output(command, input=given, text=True)))
        finally:
            server.stop()

    with serve.listen("127.0.0.1", 0) as listener:
        server.run(listener, threading.Thread(target=ask, args=listener.getsockname()[1:]).start)
    if not found:
        raise WrongValues("the clients failed")
    return found[0], [list(map(int, text.split())) for text in found[1]]


def fastest(*runs: Callable[[], float]) -> list[float]:
    """The least seconds of each. They take turns, so that a busy machine slows them alike."""
    with workloads.timing():
        times = [[each() for each in runs] for _ in range(llama_cases.repeats())]
    return np.min(times, 0).tolist()


def step_seconds(engine: Engine, prompt: list[int], steps: int) -> float:
    """Of a lone request's steps, once as many are queued ahead as will be at the end."""
    request, each = engine.submit(prompt, None, sampling(), ()), engine.counts
    while len(request.reply) < 2:
        engine.step()
    before, start = each["steps"], time.perf_counter()
    for _ in range(steps):
        engine.step()
    seconds = (time.perf_counter() - start) / (each["steps"] - before)
    engine.cancel(request)
    engine.step()
    return seconds


def single(engine: Engine) -> None:
    model, case = engine.model, llama_cases.Case(1, 125, 50)
    prompt = llama.random_prompts(model, 1, case.prompt)[0].tolist()
    (seconds,) = fastest(functools.partial(step_seconds, engine, prompt, case.steps))
    report(model, "single", [(prompt[:1], case.steps)], seconds * case.steps)
    plain = llama.measure_decoding(model, case)["seconds"]
    print(f"  model.generate {1 / plain:.1f} tok/s: {plain / seconds:.3f} of that", flush=True)


class Guesser:
    """Its drafts are wrong. An `insistent` one is asked in every step all the same."""

    def __init__(self, insistent: bool, runs_ahead: bool = False) -> None:
        self.insistent, self.runs_ahead = insistent, runs_ahead

    def is_hopeful(self, request: Request) -> bool:
        return self.insistent or is_due(request)

    def draft(self, requests: list[Request], counts: list[int]) -> list[list[int]]:
        return [[3] * count for count in counts]


def checking(engine: Engine) -> None:
    """The device looks up drafts in the prompt, but a model's have to come from the host."""
    for length in sorted({100, min(1000, engine.context - 260)}):
        prompt = llama.random_prompts(engine.model, 1, length)[0].tolist()

        def timed(drafter: Guesser | None, prompt: list[int] = prompt) -> float:
            engine.drafter = drafter
            return step_seconds(engine, prompt, 30)

        drafters = None, Guesser(True, runs_ahead=True), Guesser(True)
        plain, *others = fastest(*(functools.partial(timed, each) for each in drafters))
        checked, waited = (f"{each * 1e3:.2f} ms, or {each / plain:.3f}" for each in others)
        print(f"checking, after {length} tokens: {checked} of a plain step's {plain * 1e3:.2f} ms")
        print(f"  with drafts from the host {waited}", flush=True)
    engine.drafter = None


def copying(model: LlamaForCausalLM) -> None:
    tokenizer = Tokenizer.from_pretrained(llama_cases.model_name())
    engines = [Engine(model, max_requests=1, context=512, draft=x) for x in (None, "prompt")]
    tasks = {
        "copying": (f"{_PASSAGE}\n\nOnce more, word for word:\n\n{_PASSAGE[:24]}", sampling()),
        "always wrong": ("Some thoughts on harbours:", Sampling(1.0, seed=0)),
    }
    drafters = engines[1].drafter, Guesser(False)
    for (label, (prompt, settings)), drafter in zip(tasks.items(), drafters, strict=True):
        replies, engines[1].drafter = set(), drafter

        def timed(engine: Engine, prompt: str = prompt, settings: Sampling = settings) -> float:
            start = time.perf_counter()
            (reply,) = complete(engine, tokenizer, [prompt], 80, settings)
            replies.add(tuple(reply.tokens))  # noqa: B023
            return (time.perf_counter() - start) / reply.count

        for engine in engines * 2:  # which also caches the prompt
            timed(engine)
        engines[1].counts.clear()
        plain, drafted = fastest(*(functools.partial(timed, each) for each in engines))
        if len(replies) > 1 and model.dtype.itemsize > 2:
            raise WrongValues("speculation has changed the reply")
        right, guessed = (engines[1].counts[f"{name}_tokens"] for name in ("accepted", "drafted"))
        rates = f"{1 / drafted:.1f} tok/s; plain {1 / plain:.1f}: {plain / drafted:.2f} times"
        print(f"{label}: {rates}, with {right} of {guessed} drafted tokens right", flush=True)


def run_peer(works: list[str], dtype: str) -> dict[str, dict[str, float]]:
    device = "cuda" if Device.DEFAULT.startswith("CUDA") else "cpu"
    command = [sys.executable, str(Path(__file__).with_name("serve_peer.py")), device, dtype]
    return {row["work"]: row for row in workloads.peer_rows([*command, *works])} if works else {}


def unreplayed(engine: Engine) -> int:
    """The calls that have run a step's Python, which alone can compile."""
    steps = engine.decoder.captured.values()
    return sum(step.cnt - sum(each.replays for each in step.captures) for step in steps)


def serve_all(model: LlamaForCausalLM, works: list[str], peer: dict[str, dict[str, float]]) -> None:
    loads = {
        work: serve_cases.requests(work, model.config.vocab_size, seed)
        for seed, work in enumerate(WORKS[:3])
    }
    longest = max(len(prompt) + count for each in loads.values() for prompt, count in each)
    engine = Engine(
        model,
        max_requests=max(map(len, loads.values())),
        context=round_up(longest, 4096 if Device.DEFAULT.startswith("CUDA") else 512),
        cache_tokens=getenv("CACHE_TOKENS", 0) or None,
        draft="prompt" if "checking" in works else None,
    )
    start = time.perf_counter()
    engine.warm_up()
    print(f"warm-up: {time.perf_counter() - start:.1f} s", flush=True)
    engine.drafter, calls, times = None, unreplayed(engine), {}
    for work in works:
        if work not in loads:
            {"single": single, "checking": checking}[work](engine)
            continue
        with workloads.timing():
            times[work], replies = (run_over_http if work == "http" else run)(engine, loads[work])
        report(model, work, loads[work], times[work])
        if work == "http" and "mixed" in times:
            print(f"  {times['mixed'] / times[work]:.1%} of the rate without HTTP")
        if row := peer.get(work):
            part = "" if row["whole"] else f" in its first {row['seconds']:.0f} s"
            print(f"  transformers {row['tokens'] / row['seconds']:.1f} tok/s{part}")
        with Tensor.test():
            check(model, loads[work], replies, round_up(longest, 64))
    print(f"after warm-up: {unreplayed(engine) - calls} steps that were not replays,", end=" ")
    print(f"{engine.counts['preemptions']} preemptions")


def main() -> bool:
    works = sys.argv[1:] or list(WORKS[:-1])
    for work in set(works) - set(WORKS):
        raise SettingError(f"there is no work {work!r}, only {', '.join(WORKS)}")
    if "copying" in works and llama_cases.model_name().upper() in llama_cases.SIZES:
        raise SettingError("copying needs real weights: set MODEL to a name or a folder")
    dtype = workloads.float_types("BFLOAT16" if Device.DEFAULT.startswith("CUDA") else "FLOAT32")[0]
    compared = [work for work in works if work in WORKS[:2] and workloads.wants_peer()]
    peer = run_peer(compared, dtype)
    with Context(DEFAULT_FLOAT="FLOAT32"):
        model = llama.load(dtype, getenv("QUANT", ""))
        if others := [work for work in works if work != "copying"]:
            serve_all(model, others, peer)
        if "copying" in works:
            copying(model)
    return len(peer) == len(compared)


if __name__ == "__main__":
    workloads.run_main(main)
