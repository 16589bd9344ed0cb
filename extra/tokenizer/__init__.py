"""Text to token ids and back."""

from .tokenizer import TOKENIZER_FILES, Tokenizer

__all__ = ["TOKENIZER_FILES", "Tokenizer"]
