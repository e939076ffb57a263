import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from autotune.imports import when_imported


@pytest.fixture
def name(tmp_path, monkeypatch, request):
    name = f"module_of_{request.node.name}"
    (tmp_path / f"{name}.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield name
    sys.modules.pop(name, None)


def test_callbacks_run_in_order_after_the_import_and_not_on_a_probe(name):
    seen = []
    when_imported(name, lambda module: seen.append(module.value))
    when_imported(name, lambda module: seen.append(module.value + 1))
    assert importlib.util.find_spec(name).loader.get_source(name) == "value = 7"
    assert seen == []
    module = importlib.import_module(name)
    assert seen == [7, 8]
    assert type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_callback_runs_at_once_for_an_imported_module():
    seen = []
    when_imported("sys", seen.append)
    assert seen == [sys]


def test_a_failed_import_keeps_the_callback_for_the_next_try(name, tmp_path):
    seen = []
    when_imported(name, lambda module: seen.append(module.value))
    (tmp_path / f"{name}.py").write_text("raise ImportError")
    with pytest.raises(ImportError):
        importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text("value = 9")
    importlib.import_module(name)
    assert seen == [9]
