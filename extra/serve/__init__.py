"""An HTTP server with OpenAI's API. It needs the packages of the `serve` extra."""

from .app import Server, listen
from .completions import Completions
from .embeddings import Embeddings

__all__ = ["Completions", "Embeddings", "Server", "listen"]
