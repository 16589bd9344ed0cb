"""`extra` and `minigrad.extra` give the same modules, and only the first can be shadowed."""

import importlib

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
            __import__(module.name)
        assert "extra" not in sys.modules and "minigrad.extra.models.bert" in sys.modules
        from extra.models import mine
    """)
