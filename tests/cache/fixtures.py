import contextlib
import time

import pytest

from autotune.cache import functions, parts, place
from autotune.cache.caches import Cache
from autotune.cache.estimate import take_left
from autotune.cache.parts import Terms
from autotune.cache.store import private_store
from autotune.units import GB


@pytest.fixture(autouse=True)
def no_checks_and_no_clock(monkeypatch):
    monkeypatch.setattr(parts, "HITS_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(parts, "_LEAST_CALLS_A_HIT", 0)


@pytest.fixture
def own_place(monkeypatch, tmp_path):
    """The node's store is this test's alone, and has no janitor."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(place, "_places", lambda: [str(folder)])
    monkeypatch.setattr(place, "_start_janitor", lambda *_: None)
    functions._node_store.cache_clear()
    yield folder
    functions._node_store.cache_clear()


def settle():
    """A file is kept only once the file system's clock has ticked."""
    time.sleep(0.03)


class Loading:
    """Runs code as part of a batch, under a cache that nobody asked for."""

    def __init__(self):
        self.cache = Cache(Terms(private_store(GB)))
        self.hits = 0

    @contextlib.contextmanager
    def batch(self):
        with self.cache.serving(1):
            yield
        self.hits = take_left().hits

    def __call__(self, action, *arguments):
        with self.batch():
            return action(*arguments)
