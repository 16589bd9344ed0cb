"""transformers for the peers. It would take kernels.py here for its optional package `kernels`."""

import sys

sys.modules["kernels"] = None  # type: ignore[assignment]

import transformers  # noqa: E402

__all__ = ["transformers"]
