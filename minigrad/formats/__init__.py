"""Files of tensors: safetensors, GGUF and PyTorch's."""
