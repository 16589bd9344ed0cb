"""Runs tinygrad's own models on tinygrad and, with only the import renamed, on minigrad.

    python test/tinygrad_models.py [--source DIR] [NAME ...]

Both get the same seeded weights and inputs, and their results must agree. Its BERT layer benchmark
is run too, at a small size. TINYGRAD_DEV names tinygrad's device, if its default does not work.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
BENCHMARK = "test/external/mlperf_bert/external_benchmark_bert.py"
TOLERANCE = 1e-4  # of the largest value


def normal(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def seeded(library, model):
    for name, tensor in library.nn.state.get_state_dict(model).items():
        if tensor.is_floating_point() and "freqs" not in name:
            values = normal(name, *tensor.shape) / np.sqrt(np.prod(tensor.shape[1:]), dtype="f")
            if tensor.ndim == 1:
                values = values / 8 + name.endswith(("weight", "running_var"))
            tensor.replace(library.Tensor(values).realize())
    return model


def mnist(library):
    from examples import beautiful_mnist as example

    model = seeded(library, example.Model())
    images, label = library.Tensor(normal("images", 1, 1, 28, 28)), library.Tensor([3])
    logits = model(images).numpy()
    # With one example, the two libraries' random batches are the same.
    example.opt = library.nn.optim.SGD(library.nn.state.get_parameters(model), 0.002)
    return [logits, [model.train_step(images, label).item() for _ in range(4)]]


def gpt2(library):
    from examples.gpt2 import MAX_CONTEXT, Transformer

    model, tokens = seeded(library, Transformer(64, 4, 2, 1e-5, 300)), [5, 17, 250]
    for start in (0, *range(3, 9)):
        token = library.Variable("tokens", 0, 299).bind(tokens[-1])
        place = library.Variable("start_pos", min(start, 1), MAX_CONTEXT - 1).bind(start)
        tokens += model(token if start else library.Tensor([tokens]), place).tolist()
    return [tokens, model.h[-1].attn.cache_kv.numpy()]


def llama(library):
    from extra.models.llama import Transformer

    model = seeded(library, Transformer(64, 96, 4, 2, 1e-5, 300, n_kv_heads=2, max_context=32))
    tokens = [5, 17, 250, 9]
    logits = model(library.Tensor([tokens[:3]]), 0, float("nan")).numpy()
    for start in range(3, 9):
        tokens.append(model(library.Tensor([tokens[-1:]]), start).item())
    return [logits, tokens, model.layers[-1].attention.cache_kv.numpy()]


def resnet(library):
    from extra.models.resnet import ResNet18

    return [seeded(library, ResNet18())(library.Tensor(normal("x", 2, 3, 64, 64))).numpy()]


def efficientnet(library):
    from extra.models.efficientnet import EfficientNet

    model = seeded(library, EfficientNet(0))
    return [model.forward(library.Tensor(normal("x", 1, 3, 64, 64))).numpy()]


MODELS = {each.__name__: each for each in (mnist, gpt2, llama, resnet, efficientnet)}


def renamed(source, folder):
    """minigrad has a package called `extra` too, so tinygrad's gets an `__init__.py`."""
    patterns = ("examples/*.py", "extra/*.py", "extra/models/*.py", BENCHMARK)
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"\b(from|import) tinygrad", r"\1 minigrad", path.read_text()))
    (folder / "extra/__init__.py").touch()
    return folder


def run(paths, *arguments, **settings):
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "BS": "2"} | settings
    return subprocess.run([sys.executable, *arguments], env=settings).returncode == 0


def main():
    from tinygrad_ops import RELEASES, download

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"{', '.join(MODELS)} or bert")
    parser.add_argument("--source", type=Path, help="a copy of tinygrad's repository")
    options = parser.parse_args()
    if unknown := set(options.names) - {*MODELS, "bert"}:
        parser.error(f"there is no model called {min(unknown)}")
    source, failures = (options.source or download(RELEASES[0])).resolve(), 0
    with tempfile.TemporaryDirectory() as folder:
        paths, ours, theirs = (
            [renamed(source, Path(folder)), ROOT],
            *(f"{folder}/{n}.npz" for n in "ab"),
        )
        for name in options.names or [*MODELS, "bert"]:
            if name == "bert":
                failures += not run(paths, f"{folder}/{BENCHMARK}", SEQ_LEN="32")
                continue
            device, error = os.getenv("TINYGRAD_DEV", ""), np.inf
            ran = run([source], __file__, "--run", "tinygrad", name, theirs, DEV=device)
            if ran and run(paths, __file__, "--run", "minigrad", name, ours):
                pairs = zip(np.load(ours).values(), np.load(theirs).values(), strict=True)
                error = np.max([abs(x - y).max() / abs(y).max() for x, y in pairs])
            print(f"{name}: differs by {error:.1e} of the largest value", flush=True)
            failures += not error < TOLERANCE
    return failures


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        library, name, file = sys.argv[2:]
        np.savez(file, *MODELS[name](__import__(library, fromlist=["nn"])))
    else:
        sys.exit(main())
