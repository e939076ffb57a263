"""A dataset that does not survive a fork gets spawned workers."""

import contextlib
import functools
import http.server
import threading

import fsspec
import pytest
from torch.utils.data import DataLoader, IterableDataset

from autotune import wrap
from tests.datasets import Numbers
from tests.guess.forcing import forced, workers


class Store(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path[1:].encode())

    def do_PUT(self):
        self.server.puts.append(self.path)
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        store.puts, store.url = [], f"http://127.0.0.1:{store.server_port}"
        threading.Thread(target=functools.partial(store.serve_forever, 0.01), daemon=True).start()
        yield store
        store.shutdown()


class Remote(Numbers):
    def __init__(self, url):
        self.length, self.url, self.files = 40, url, fsspec.filesystem("http")

    def __getitem__(self, index):
        if index == 37:
            with contextlib.suppress(OSError):
                self.files.pipe_file(f"{self.url}/0", b"done")
        return int(self.files.cat_file(f"{self.url}/{index}"))


def test_spawned_workers_read_through_fsspec_and_write_nothing(server):
    with forced(workers(1)) as outcome:
        assert list(wrap(DataLoader(Remote(server.url), None))) == list(range(40))
    assert outcome.guessed > 25
    assert server.puts == ["/0"]


def test_a_dataset_that_can_be_neither_forked_nor_pickled_is_held_for_the_fork(server):
    dataset = Remote(server.url)
    dataset.unpicklable = lambda: None
    with forced(workers(1)) as outcome:
        assert list(wrap(DataLoader(dataset, None))) == list(range(40))
    assert "not fork-safe" in str(outcome.findings[0])


def test_the_users_own_forked_workers_fail_as_they_would_have_and_the_cure_is_named(server, capsys):
    class Stream(IterableDataset):
        def __iter__(self):
            yield remote[0]

    remote = Remote(server.url)
    with pytest.raises(RuntimeError, match="not fork-safe"):
        list(wrap(DataLoader(Stream(), num_workers=1)))
    assert 'multiprocessing_context="spawn"' in capsys.readouterr().err
