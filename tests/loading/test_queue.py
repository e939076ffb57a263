import gc
import multiprocessing
import subprocess
import sys
import threading
import time
import traceback

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune import wrap
from tests.datasets import Augmented, Numbers, Sharded, assert_same, pipeline, seed_everything

KINDS = {
    "alone": pipeline(collation_queue_size=2),
    "with workers": pipeline(2, collation_queue_size=2, persistent_workers=True),
    "with threads": pipeline(2, collation_queue_size=1, worker_kind="thread"),
}
every_kind = pytest.mark.parametrize("profile", KINDS.values(), ids=KINDS)


def ours():
    return {thread for thread in threading.enumerate() if thread.name.startswith("autotune")}


def test_it_loads_ahead_while_the_trainer_is_away_and_no_further_than_its_size():
    def note(index):
        loaded.append(index)
        if index == 2:
            two_ahead.set()
        return index

    class Noting(IterableDataset):
        def __iter__(self):
            return map(note, range(12))

    loaded, two_ahead = [], threading.Event()
    batches = iter(wrap(DataLoader(Noting(), None), KINDS["alone"]))
    assert next(batches) == 0
    assert two_ahead.wait(30)
    del batches
    assert loaded == [0, 1, 2]


@every_kind
def test_an_error_arrives_at_its_batch_with_its_traceback_and_the_epoch_can_go_on(profile):
    class Broken(Numbers):
        def __getitem__(self, index):
            return 1 // (index - 3) * 0 + index

    batches = iter(wrap(DataLoader(Broken(6), None), profile))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "in __getitem__" in "".join(traceback.format_exception(caught.value))
    assert list(batches) == [4, 5]
    assert list(batches) == []


@every_kind
def test_breaking_out_leaves_the_next_epoch_whole_and_nothing_running(profile):
    gc.collect()
    threads, children = ours(), set(multiprocessing.active_children())
    loader = wrap(DataLoader(Numbers(40), None), profile)
    for _ in range(3):
        assert next(iter(loader)) == 0
    assert list(loader) == list(range(40))
    del loader
    assert ours() <= threads
    assert set(multiprocessing.active_children()) <= children


def test_the_queue_keeps_its_thread_between_epochs_and_two_iterators_get_one_each():
    class Naming(Numbers):
        def __getitem__(self, index):
            return [threading.current_thread()]

    loader = wrap(DataLoader(Naming(6), None), KINDS["alone"])
    assert len({thread for _ in range(3) for [thread] in loader} - {threading.main_thread()}) == 1
    assert [first is second for [first], [second] in zip(loader, loader, strict=True)] == [False] * 6


def test_a_stream_is_read_once_and_in_order():
    loader = wrap(DataLoader(Sharded(10), 4), KINDS["alone"])
    for _ in range(2):
        assert torch.cat([values[:, 0] for values, _ in loader]).tolist() == list(range(10))


def test_thread_workers_keep_the_order_when_later_batches_finish_first():
    class Reversed(Numbers):
        def __getitem__(self, index):
            time.sleep(0.02 * (2 - index % 3))
            return index, threading.current_thread().name

    indices, threads = zip(*wrap(DataLoader(Reversed(), None), pipeline(3, worker_kind="thread")), strict=True)
    assert (indices, threads[-1]) == (tuple(range(12)), "autotune-worker")


@pytest.mark.parametrize(("kind", "instead"), [("alone", "no workers"), ("with threads", "2 pooled workers")])
def test_loading_that_draws_stays_out_of_threads_and_a_seeded_run_repeats(kind, instead):
    def run():
        seed_everything()
        with pytest.warns(UserWarning, match=f"{instead}.* instead: loading draws"):
            return list(wrap(DataLoader(Augmented(), None), KINDS[kind]))

    assert_same(run(), run())


def test_thread_workers_leave_torchs_thread_count_alone_for_everyone_else():
    before, seen = torch.get_num_threads(), []
    list(wrap(DataLoader(Numbers(), 4), KINDS["with threads"]))
    later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert seen == [before] == [torch.get_num_threads()]


def test_the_interpreter_exits_cleanly_in_the_middle_of_an_epoch():
    code = f"""import torch, autotune
loader = torch.utils.data.DataLoader(torch.rand(5000, 300), 50)
held = [iter(autotune.wrap(loader, autotune.Profile(pipeline=one))) for one in {[p.pipeline for p in KINDS.values()]}]
print([len(next(batches)) for batches in held])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[50, 50, 50]\n", "")
