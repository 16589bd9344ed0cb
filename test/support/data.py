"""Files and models from outside the project. A test that cannot have one is skipped."""

import functools
import os
from pathlib import Path

import pytest

from extra.loading.hub import resolve


def shared_file(name):
    folder = os.environ.get("MINIGRAD_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"needs {name} in the folder that MINIGRAD_TEST_DATA names")
    return Path(folder, name).absolute()


@functools.cache
def model_folder(name, weights=True):
    """The copy under MINIGRAD_TEST_DATA/models if there is one, and otherwise a download."""
    folder = os.environ.get("MINIGRAD_TEST_DATA")
    if folder and (copy := Path(folder, "models", name.split("/")[-1])).is_dir():
        return copy.absolute()
    if folder and Path(folder, "models").is_dir():
        pytest.skip(f"{folder}/models, which stands in for the network, lacks {name}")
    try:
        return resolve(name, weights=weights)
    except FileNotFoundError as error:
        pytest.skip(f"cannot download {name}: {error}")
