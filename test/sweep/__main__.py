"""Runs the sweep on every core, and prints a command that repeats each failure.

PYTHONPATH=test python -m sweep [--seed SEED] [--cases COUNT] [NUMBER...]
"""

import argparse
import multiprocessing
import sys
import time
from collections import Counter, deque
from multiprocessing.connection import wait

from minigrad.helpers import usable_cores

from .worker import work

_LONGEST_CASE = 240  # seconds; a kernel that takes longer is taken to hang


def _results(numbers, options):
    """Each case's number, seconds, family, description and problem. A process that dies or hangs
    is replaced."""
    context, waiting, busy = multiprocessing.get_context("spawn"), deque(numbers), {}

    def give(pipe=None, process=None):
        if waiting and not pipe:
            pipe, other_end = context.Pipe()
            process = context.Process(target=work, args=(other_end, options))
            process.start()
            other_end.close()
        if waiting:
            busy[pipe] = process, waiting[0], time.monotonic()
            pipe.send(waiting.popleft())
        elif process:
            process.terminate()

    try:
        for _ in range(options.jobs):
            give()
        while busy:
            ready = wait(list(busy), 5)
            for pipe, (process, number, start) in list(busy.items()):
                if pipe not in ready and time.monotonic() - start < _LONGEST_CASE:
                    continue
                del busy[pipe]
                try:
                    *result, usable = pipe.recv() if pipe in ready else ("?", "", "it hangs", False)
                except (EOFError, ConnectionError):
                    *result, usable = "?", "", "its process died", False
                yield number, time.monotonic() - start, *result
                if usable:
                    give(pipe, process)
                else:
                    process.kill()
                    give()
    finally:
        for process, _, _ in busy.values():
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="only these cases, with tracebacks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--family", action="append", help="only cases of this kind, such as dot")
    parser.add_argument("--jobs", type=int, default=min(usable_cores(), 16))
    parser.add_argument("--small", action="store_true", help="tiny sizes, which need no GPU")
    parser.add_argument("--unguarded", action="store_true", help="for compute-sanitizer")
    parser.add_argument("--verbose", action="store_true", help="a line for each case")
    options, start = parser.parse_args(), time.monotonic()
    counts, seconds, failures = Counter(), Counter(), 0
    for number, took, family, description, problem in _results(
        options.numbers or range(options.cases), options
    ):
        if family:
            counts[family] += 1
            seconds[family] += took
        if problem:
            failures += 1
            words = f"{number}" + " --small" * options.small
            repeat = f'make test-gpu SEED={options.seed} ARGS="{words}"'
            print(f"{repeat}  # {family} {description}: {problem}", flush=True)
        elif family and (options.verbose or options.numbers):
            print(f"{number}: {family} {description}: right, {took:.1f} s", flush=True)
    kinds = ", ".join(f"{n} {family} ({seconds[family]:.0f} s)" for family, n in counts.items())
    print(f"seed {options.seed}: {kinds}")
    took = time.monotonic() - start
    print(f"{counts.total() - failures} right, {failures} wrong in {took:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
