"""`extra` and `minigrad.extra` give the same modules, and only the first can be shadowed."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest
from support.handwritten import python


@pytest.mark.parametrize("name", ["models.llama", "tokenizer", "loading.hub", "hub", "sampling"])
def test_both_paths_give_one_module(name):
    first, second = (importlib.import_module(f"{p}.{name}") for p in ("extra", "minigrad.extra"))
    assert first is second


def test_a_module_that_does_not_exist_is_named():
    with pytest.raises(ModuleNotFoundError, match="'extra.nothing'"):
        importlib.import_module("extra.nothing")


def test_a_project_keeps_its_own_extra(tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/__init__.py").touch()
    (tmp_path / "extra/models.py").write_text("mine = True")
    python(f"""
        import pkgutil, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import minigrad.extra
        for module in pkgutil.walk_packages(minigrad.extra.__path__, "minigrad.extra."):
            if module.name != "minigrad.extra.harness":  # it needs lm-eval
                __import__(module.name)
        assert "extra" not in sys.modules and "minigrad.extra.models.bert" in sys.modules
        from extra.models import mine
    """)


@pytest.mark.parametrize("depth", [2, 3])
def test_neither_packages_nor_modules_import_each_other_in_a_circle(depth):
    root, graph = Path(__file__).parents[2], {}
    for path in root.glob("extra/**/*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        own = tuple(part for part in parts if part != "__init__")[:depth]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                for module in [node.module] if node.module else [each.name for each in node.names]:
                    other = (*parts[: -node.level], *module.split("."))[:depth]
                    graph.setdefault(own, set()).update({other} - {own})
    assert ("extra", "loading", "hub")[:depth] in graph
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the cycle
