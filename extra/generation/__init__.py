"""Generating tokens from a decoder."""

from .engine import Engine
from .generate import GenerationOutput, Generative, Job
from .request import DEFAULT_NEW_TOKENS, Request
from .sampling import Sampling
from .text import Reply, complete

__all__ = [
    "DEFAULT_NEW_TOKENS",
    "Engine",
    "GenerationOutput",
    "Generative",
    "Job",
    "Reply",
    "Request",
    "Sampling",
    "complete",
]
