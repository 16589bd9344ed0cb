"""Streams a chat model's answer, then continues two prompts of unequal length at once."""

import argparse
import sys

from extra.models.llama import LlamaForCausalLM
from extra.tokenizer import Tokenizer


def main(source: str) -> None:
    model = LlamaForCausalLM.from_pretrained(source)
    tokenizer = Tokenizer.from_pretrained(source)

    question = tokenizer.encode_chat([{"role": "user", "content": "Why is the sky blue?"}])
    steps = model.stream(question, max_new_tokens=48, temperature=0.7, top_p=0.9, seed=0)
    for text in tokenizer.stream(token for (token,) in steps if token is not None):
        print(text, end="", flush=True)
    print("\n")

    prompts = ["The capital of France is", "Once upon a time, in a small village, there lived"]
    sequences = model.generate([tokenizer.encode(text) for text in prompts], max_new_tokens=16)
    for row in sequences.tolist():
        print(tokenizer.decode(row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        main(parser.parse_args().model)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        sys.exit(f"llama: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
