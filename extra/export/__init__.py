"""Writing a model with its tokenizer as one GGUF file."""
