"""Runs random programs on minigrad and compares them with PyTorch.

    python test/fuzz.py CPU 3000 --first 0 --jobs 8

The device is NUMPY, CPU or CUDA, or H100 or A100 for the emulated GPU. A failure is printed as the
shortest program that still shows it. The mode "lengths" gives some axes a run-time length, which
is 0, 1 and the capacity among others, with NaN past it.
"""

import argparse
import collections
import dataclasses
import functools
import multiprocessing
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
from support import emulator
from support.length_programs import generate_with_lengths
from support.programs import INVALID, generate
from support.reference import EPSILON, Rejected, World, numbers

from minigrad import Context, Tensor, TinyJit, Variable
from minigrad.schedule.outline import StaleValueError

MODES = ("fused", "unfused", "jitted", "lengths")
_JITTED = ("jitted", "lengths")
Expected = collections.namedtuple("Expected", "values dtype exact")


def _execute(text, mode, scope, read, leaves):
    """Everything that the program peeked at, and then what it kept, with the leaves' gradients."""
    seen, kept = [], []
    peek = (lambda x: None) if mode in _JITTED else (lambda x: seen.append(read(x)))
    exec(text, {**scope, "peek": peek, "keep": lambda *tensors: kept.extend(tensors)})
    kept += [x * 0 if x.grad is None else x.grad for x in leaves]
    if kept and len(text) % 3:
        kept[0].realize(*kept)
    return seen + [read(x) for x in kept]


def _prefix(shape):
    if any(size < 0 for size in shape):
        raise Rejected
    return tuple(map(slice, shape))


def _cut(x, shape):
    """The start of each axis, with NaN in the rest."""
    for axis, (size, whole) in enumerate(zip(shape, x.shape, strict=True)):
        inside = (Tensor.arange(whole) < size).reshape(whole, *[1] * (x.ndim - axis - 1))
        x = inside.where(x, np.nan) if x.dtype.is_float else x
    return x.contiguous()[_prefix(shape)]


def on_reference(text, mode, noise=None):
    world = World(noise)

    def jit(function):
        return lambda *arguments: (function(*arguments), world.end_call())[0]

    def read(x):
        return Expected(x.value.detach().numpy(), x.dtype, x.cell.exact)

    scope = {name: getattr(world, name) for name in ("data", "full", "arange")}
    scope.update(position=int, jit=jit if mode in _JITTED else lambda function: function)
    scope.update(length=lambda n, capacity: n, cut=lambda x, shape: x[_prefix(shape)])
    return _execute(text, mode, scope, read, world.leaves), world


def on_minigrad(text, mode):
    leaves = []

    def data(seed, shape, dtype, limit=None, requires_grad=None):
        result = Tensor(numbers(seed, shape, dtype, limit), None, dtype, requires_grad)
        leaves.extend([result] * bool(requires_grad))
        return result

    scope = {
        "data": data,
        "full": lambda shape, value, dtype: Tensor.full(shape, value, dtype=dtype),
        "arange": Tensor.arange,
        "position": Variable("p", 0, 2).bind,
        "length": lambda n, capacity: Variable("n", 0, capacity).bind(n),
        "cut": _cut,
        "jit": TinyJit if mode in _JITTED else lambda function: function,
    }
    # However short they are, a GPU replay's first kernels start before its checks.
    with Context(FUSE=int(mode != "unfused")):
        return _execute(
            text, mode, scope, lambda x: (x.numpy().astype(float), x.dtype.name), leaves
        )


def _difference(text, mode, found, wanted):
    if len(found) != len(wanted):
        return f"count: {len(found)} results and gradients, not {len(wanted)}"
    noisy = []
    for place, ((values, dtype), expected) in enumerate(zip(found, wanted, strict=True)):
        if (values.shape, dtype) != (expected.values.shape, expected.dtype):
            return f"type: result {place} is {dtype}{values.shape}, not {expected}"
        error = np.abs(values - expected.values).max(initial=0)
        allowed = 0 if expected.exact else 4 * EPSILON[dtype] * np.abs(values).max(initial=0)
        if error > allowed and not expected.exact:
            generators = map(np.random.default_rng, range(4))
            noisy = noisy or [on_reference(text, mode, each)[0] for each in generators]
            allowed += 4 * max(np.abs(run[place].values - expected.values).max() for run in noisy)
        if not error <= allowed < np.inf:
            with np.printoptions(threshold=24, edgeitems=2, precision=4):
                return f"value: result {place} is off by {error}\n{values}\nnot\n{expected.values}"
    return None


def failure(program, mode):
    """The program's text and what went wrong, or None."""
    for text in program.texts(mode):
        try:
            wanted, world = on_reference(text, mode)
        except INVALID:
            continue
        try:
            problem = _difference(text, mode, on_minigrad(text, mode), wanted)
        except Exception as error:
            excused = isinstance(error, StaleValueError) and world.may_be_stale
            problem = not excused and f"{type(error).__name__}:\n{traceback.format_exc(-4)[-1500:]}"
        return (text, problem) if problem else None
    return None


def shrunk(program, mode):
    """Drops parts of a failing program for as long as it fails in the same way."""
    best, earlier = failure(program, mode), None
    while best is not earlier:
        earlier = best
        for part in ("between", "results", "body", "setup"):
            for place in reversed(range(len(getattr(program, part)))):
                lines = getattr(program, part)
                smaller = dataclasses.replace(program, **{part: lines[:place] + lines[place + 1 :]})
                found = failure(smaller, mode)
                if found and found[1].split(":")[0] == best[1].split(":")[0]:
                    program, best = smaller, found
    return best


def check(seed, modes=MODES, large=False):
    """A report of the first mode in which this seed's program fails, or None."""
    plain = functools.cache(generate)
    for mode in modes:
        program = (generate_with_lengths if mode == "lengths" else plain)(seed, large)
        if found := failure(program, mode):
            return "seed {}, {}:\n{}\n{}\n".format(seed, mode, *shrunk(program, mode) or found)
    return None


def _start(device):
    torch.set_num_threads(1)
    if device in ("H100", "A100"):
        emulator.install(getattr(emulator, device), default=True)
    else:
        Context(DEV=device).__enter__()


def _task(task):
    return check(*task)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device")
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rotate", action="store_true", help="run each program in one mode only")
    parser.add_argument("--large", action="store_true", help="only programs of large tensors")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this long")
    parser.add_argument("--failures", type=int, default=10, help="stop after this many")
    options = parser.parse_args()
    modes, start = options.modes, time.monotonic()
    seeds = range(options.first, options.first + options.count)
    chosen = [[mode] for mode in modes] if options.rotate else [modes]
    tasks = [(seed, chosen[seed % len(chosen)], options.large) for seed in seeds]
    if options.jobs > 1:
        pool = multiprocessing.get_context("spawn").Pool(options.jobs, _start, [options.device])
        reports = pool.imap_unordered(_task, tasks)
    else:
        _start(options.device)
        reports = map(_task, tasks)
    done = failed = 0
    for report in reports:
        done, failed = done + 1, failed + bool(report)
        if report:
            print(report, flush=True)
        if done % 100 == 0:
            print(f"{done} programs, {failed} failed", file=sys.stderr, flush=True)
        if failed >= options.failures or time.monotonic() - start > options.seconds:
            break
    if options.jobs > 1:
        pool.terminate()
    print(f"{options.device}: {done} programs, {failed} failed, {time.monotonic() - start:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
