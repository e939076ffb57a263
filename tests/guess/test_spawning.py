"""A dataset that does not survive a fork gets spawned workers."""

import contextlib
import functools
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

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


STAGED = """
import multiprocessing, os, pathlib, sys, torch, autotune

STAGE = int(pathlib.Path("stage").read_text()) if os.path.exists("stage") else 0

class Staged:
    def __len__(self): return 12
    def __getitem__(self, index): return STAGE, os.getpid() * ('counting' in sys.argv)

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Staged(), None, num_workers=1, multiprocessing_context="spawn")
    profile = autotune.Profile(pipeline={"num_workers": 1, "persistent_workers": True})
    loader, pids = autotune.wrap(loader, profile), set()
    for epoch in range(4):
        stages, workers = zip(*loader)
        print(*set(stages), end=" ")
        pids |= set(workers)
        if epoch != 1:
            pathlib.Path("stage").write_text(str(epoch + 1))
    print(len(pids))
"""


def printed_by_staged(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.check_output([sys.executable, "staged.py", *arguments], cwd=folder, env=environment, text=True)


def test_spawned_stand_ins_give_way_where_the_scripts_import_reads_a_file_that_changes(tmp_path):
    script = STAGED.replace("autotune.wrap(loader, profile)", "autotune.wrap(loader)").replace(
        "    for epoch in range(4):",
        "    from tests.guess.forcing import forced, workers\n"
        "    outcome = (forcing := forced(workers(2))).__enter__()\n"
        "    for epoch in range(2):",
    )
    (tmp_path / "staged.py").write_text(script.replace("len(pids)", "outcome.guessed > 0, *outcome.kinds"))
    assert printed_by_staged(tmp_path) == "0 1 True import_reads_changing_file\n"


def test_a_spawned_worker_stays_only_while_the_files_that_its_import_read_do(tmp_path):
    (tmp_path / "staged.py").write_text(STAGED)
    assert printed_by_staged(tmp_path, "counting") == "0 1 1 3 3\n"
