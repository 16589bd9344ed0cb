"""Generating tokens from a decoder."""

from .generate import DEFAULT_NEW_TOKENS, GenerationOutput, Generative, Job

__all__ = ["DEFAULT_NEW_TOKENS", "GenerationOutput", "Generative", "Job"]
