"""The `minigrad` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

# Modules of extra.commands. The first line of each one's docstring is its help.
COMMANDS = ("generate", "chat", "serve", "finetune", "perplexity", "quantize", "info")
# What bad input, bad files or a lacking machine raise. Anything else is a bug, and shows as one.
_EXPECTED = (ValueError, OSError, MemoryError, FloatingPointError, ImportError, RuntimeError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if re.match("unrecognized arguments: [^-]", message):
            message += "; text with spaces needs quotes"
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="minigrad", description="Runs language models.")
    version = importlib.import_module("minigrad").__version__
    parser.add_argument("--version", action="version", version=f"minigrad {version}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f".commands.{name}", __package__)
        summary = (module.__doc__ or name).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # the shell closed it
            setattr(sys, name, open(os.devnull, mode))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes in any script
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they show even when cached
    try:
        arguments = _parser().parse_args(argv)
        if any(vars(arguments).get(name) for name in ("tensor_parallel", "data_parallel")):
            # Before anything can fail: the others would wait for ever for a rank that never joins.
            importlib.import_module("minigrad.distributed").init()
        arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has left; Python must not flush to it at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _EXPECTED as error:
        if os.environ.get("DEBUG", "").lstrip("0").isdigit():  # helpers may not have imported
            raise
        sys.stderr.write(f"minigrad: {_describe(error)}\n")  # whole, among other ranks' lines
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
