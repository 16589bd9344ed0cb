"""Replacing files, being killed while writing them, and keeping them open."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest
from support.handwritten import python
from support.llama import reference_model

from extra.cli import main
from minigrad.helpers import atomic_write
from minigrad.nn.state import safe_load, safe_save

ONE = {"x": np.ones(1, np.float32)}


def killed_while_saving(script, folder):
    killer = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", killer + script], cwd=folder, env=environment)
    assert result.returncode == -signal.SIGKILL


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode(mode, tmp_path):
    safe_save(ONE, path := tmp_path / "model")
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    with atomic_write(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode  # before it holds anything
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_killed_save_leaves_nothing_once_repeated(tmp_path):
    for _ in range(2):
        killed_while_saving("from minigrad import nn; nn.state.safe_save({}, 'model')", tmp_path)
        assert len(os.listdir(tmp_path)) == 1
    safe_save(ONE, tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]


def test_a_live_writer_is_left_alone(tmp_path):
    with atomic_write(path := tmp_path / "model") as file:
        safe_save(ONE, path)
        assert safe_load(path)["x"].item() == 1
        file.write(b"later")
    assert path.read_bytes() == b"later" and os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("target", [".", "new"])
def test_a_killed_quantize_can_be_repeated(target, tmp_path, monkeypatch):
    reference_model(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("DEV", "NUMPY")  # which saves no kernels
    words = ["quantize", "../model", target, "--group-size", "32"]
    killed_while_saving(f"from extra.cli import main; main({words})", home)
    assert list(home.rglob("*.partial"))
    assert main(words) == 0
    assert (home / target / "config.json").is_file() and not list(home.rglob("*.partial"))


def test_kept_tensors_do_not_use_up_the_descriptors(tmp_path):
    script = f"""
        import resource
        import numpy as np
        from minigrad.nn.state import safe_load, safe_save

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        paths = [f"{tmp_path}/{{number}}" for number in range(100)]
        for number, path in enumerate(paths):
            safe_save({{"x": np.full(2, number), "y": np.zeros(2)}}, path)
        lazy = [safe_load(paths[1])["x"] for _ in range(1500)]
        kept = [safe_load(path)["x"].realize() for path in paths]
        assert [each.numpy()[0] for each in kept + lazy] == [*range(100)] + [1] * 1500
    """
    python(script, DEV="CPU")
