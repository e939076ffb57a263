import os
import sys

import pytest
import torch

from autotune.search.workloads import generated


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def trial_process(monkeypatch, tmp_path, cache_folder):
    """Building a workload takes over its process; give that back afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder))
    monkeypatch.setattr(generated, "_IMAGES", 16)
    for name in ("PYTHONDONTWRITEBYTECODE", "TOKENIZERS_PARALLELISM"):
        monkeypatch.setenv(name, "")  # so that monkeypatch restores it even if it was unset
        del os.environ[name]
    threads, modules = torch.get_num_threads(), set(sys.modules)
    yield
    torch.set_num_threads(threads)
    for name in set(sys.modules) - modules:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
