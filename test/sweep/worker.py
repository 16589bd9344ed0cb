"""A process that runs cases. It alone imports PyTorch and opens the GPU."""

import gc
import os
import traceback


def work(pipe, options):
    """Answers each number with its family, its description, what is wrong, and whether this
    process can go on."""
    import torch
    from support import emulator

    from minigrad import Device

    from .families import family_of, turn_of
    from .guards import Guards
    from .trial import Trial

    torch.set_num_threads(1)
    if options.small and Device.DEFAULT != "CUDA":
        emulator.install(default=True)
    guards = None if options.unguarded else Guards(Device["CUDA"])
    while True:
        family = family_of(number := pipe.recv())
        trial = Trial(options.seed, number, options.small, turn_of(number))
        problem, usable = None, True
        if options.family and family.__name__ not in options.family:
            pipe.send((None, "", None, True))
            continue
        try:
            family(trial)
            guards and guards.check()
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            usable = isinstance(error, AssertionError)  # a GPU's fault ends its context
            if options.numbers:
                traceback.print_exc()
        pipe.send((family.__name__, trial.description, problem, usable))
        if not usable:
            os._exit(1)
        if torch.cuda.is_available() and torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()
            Device["CUDA"].allocator.trim()
