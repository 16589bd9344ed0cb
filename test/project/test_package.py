"""The shape of the package: which way imports point, what importing costs, and installing it."""

import ast
import graphlib
import os
import re
import runpy
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from support.handwritten import python

from extra import cli
from minigrad import Device
from minigrad.runtime.cuda.versions import TRITONS

ROOT = Path(__file__).parents[2]
# Each may import only those after it.
LAYERS = """
    extra minigrad.extra minigrad minigrad.distributed minigrad.quant minigrad.profiling minigrad.nn
    minigrad.formats minigrad.custom minigrad.tensor minigrad.jit
    minigrad.engine minigrad.device
    minigrad.runtime minigrad.codegen minigrad.schedule minigrad.ir minigrad.dtype minigrad.helpers
    minigrad.compat minigrad.downloads minigrad.atomic minigrad.walk minigrad.moved
""".split()
# Even within extra/, whose imports are relative: `extra` may be the user's own package.
FORBIDDEN = set("torch tinygrad transformers test support benchmarks examples extra".split())
HEAVY = "cuda gguf huggingface_hub jinja2 ml_dtypes mpi4py pycuda tokenizers torch tqdm triton"
SLOW = "concurrent.futures hashlib json logging tarfile tempfile zipfile"  # of the standard library


def layer(module):
    parts = module.split(".")
    return ".".join(parts[: 1 if parts[0] == "extra" else 2])


def imports(path):
    """Every module named anywhere in the file, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level:
            assert path.is_relative_to(ROOT / "extra"), f"{path}: write imports in full"
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if layer(name) in LAYERS else node.module


def test_imports_point_one_way():
    wrong = []
    for path in (*ROOT.glob("minigrad/**/*.py"), *ROOT.glob("extra/**/*.py")):
        own = layer(
            ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        )
        assert own in LAYERS, f"give {own} a place in LAYERS"
        above = LAYERS[: LAYERS.index(own)]
        wrong += [
            f"{path.relative_to(ROOT)} imports {name}"
            for name in imports(path)
            if layer(name) in above or name.partition(".")[0] in FORBIDDEN
        ]
    assert not wrong


def test_no_module_imports_itself_through_others():
    """Imports inside functions and those for type checking count too."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("minigrad/**/*.py")
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(path)}
        for module, path in files.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the cycle


def test_the_version_and_the_bounds_agree_with_the_package(capsys, monkeypatch):
    declared = {}
    monkeypatch.setattr("setuptools.setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"minigrad {declared['version']}\n"
    without_cuda_13 = [release for release, first in TRITONS.items() if not first]
    for extra, releases in (("cuda", list(TRITONS)), ("cuda12", without_cuda_13)):
        bounds = f"triton>=3.{releases[0][1]},<3.{releases[-1][1] + 1}"
        assert bounds in declared["extras_require"][extra]


def test_other_systems_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="Linux and macOS, not win32"):
        runpy.run_path(str(ROOT / "minigrad/__init__.py"))


def test_importing_leaves_slow_modules_until_they_are_used():
    python(f"""
        import sys
        import numpy
        before = set(sys.modules)
        from minigrad import Tensor, TinyJit, nn
        early = (sys.modules.keys() - before) & {set(f"{HEAVY} {SLOW}".split())}
        assert not early, early
        assert "state" in dir(nn) and nn.state.safe_load and nn.training.Trainer
    """)


def test_importing_takes_at_most_twice_as_long_as_numpy(tmp_path):
    script = """
        import sys, time
        sys.dont_write_bytecode = False
        start = time.thread_time()  # unlike the clock, this ignores other processes
        import numpy
        middle = time.thread_time()
        from minigrad import Tensor, TinyJit, nn
        print((time.thread_time() - start) / (middle - start))
    """
    # Both times come from one process, as a shared machine's speed changes from one to the next.
    # The first run writes the bytecode.
    ratios = [float(python(script, PYTHONPYCACHEPREFIX=str(tmp_path)).stdout) for _ in range(10)]
    assert statistics.median(ratios[1:]) <= 2


def test_the_first_kernels_can_be_compiled_while_python_exits(tmp_path):
    script = """
        import atexit
        from minigrad import Tensor
        atexit.register(lambda: print((Tensor([1.0, 2.0]) + 1).contiguous().sum().item()))
    """
    assert python(script, MINIGRAD_CACHE=str(tmp_path), DEV="CPU").stdout == "5.0\n"


def test_info_names_what_is_there_and_what_is_missing(capsys, monkeypatch, tmp_path):
    cpu = Device["CPU"]
    (tmp_path / "entry").write_bytes(bytes(2048))
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    # Earlier tests may have put the emulator in the GPU's place.
    monkeypatch.setattr(Device, "openers", type(Device)().openers)
    monkeypatch.setattr(Device, "opened", {"CPU": cpu})
    assert cli.main(["info"]) == 0
    lines = {line[:15].strip(): line[15:] for line in capsys.readouterr().out.splitlines()}
    assert lines["cache"] == f"{tmp_path}: 1 files, 2.00 KiB" and "threads" in lines["CPU"]
    assert lines["C compiler"].startswith("missing") and "apt install gcc" in lines["C compiler"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_a_fresh_environment_gets_a_working_package(how, tmp_path):
    def run(*command):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    if how == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    run(sys.executable, "-m", "venv", "venv")
    fresh, source = tmp_path / "venv/bin/python", f"git+{ROOT.absolute().as_uri()}"
    if how == "wheel":  # from a copy, since building leaves folders behind
        skipped = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
        copy = shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)
        run(fresh, "-m", "pip", "wheel", "--no-deps", "-w", "dist", copy)
        (source,) = (tmp_path / "dist").glob("minigrad-*.whl")
    run(fresh, "-m", "pip", "install", "--no-compile", source)

    installed = next((tmp_path / "venv").glob("lib/*/site-packages"))
    kept = [p for p in ROOT.glob("minigrad/**/*.*") if p.suffix not in (".py", ".pyc")]
    assert ROOT / "minigrad/py.typed" in kept and not (installed / "torch").exists()
    assert how == "git" or all((installed / path.relative_to(ROOT)).is_file() for path in kept)
    assert "default device" in run(tmp_path / "venv/bin/minigrad", "info")
    script = """if True:
        from extra.models import bert, llama
        sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        print(bert.Bert(**sizes)([[1, 2]]).numpy().shape)
        print(llama.LlamaForCausalLM(llama.LlamaConfig(**sizes)).generate([1, 2], 3).shape)
    """
    assert run(fresh, "-c", script) == "(1, 2, 8)\n(1, 5)\n"


def test_peers_import_transformers_through_the_one_module_that_hides_our_kernels():
    direct = re.compile(r"^\s*(import|from) transformers", re.M)
    found = [path.name for path in ROOT.glob("benchmarks/*.py") if direct.search(path.read_text())]
    assert found == ["peer_imports.py"]
