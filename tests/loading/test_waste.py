"""Native threads and the garbage collector inside workers."""

import ctypes
import gc
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader

from autotune.guess.evidence import Evidence
from autotune.loading.state import LoaderState
from autotune.tuning.settings import Settings
from autotune.tuning.worker_lines import stock_worker_advice
from tests.datasets import Numbers
from tests.loading.feeding import epoch

FREE = Settings(stock=False).updated(num_workers=1, prefetch_factor=1)
CAPPED = FREE.updated(cap_native_threads=True)
BLAS = ThreadpoolController().select(user_api="blas")
NUMPYS = next((one for one in BLAS.lib_controllers if "numpy" in one.filepath), BLAS.lib_controllers[0])
getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))


@pytest.fixture(autouse=True)
def three_threads_each(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    with BLAS.limit(limits=3):
        yield
    cv2.setNumThreads(before)


def threads(_=None):
    return [NUMPYS.get_num_threads(), cv2.getNumThreads(), getenv(b"TOKENIZERS_PARALLELISM").decode()]


@pytest.mark.parametrize("has_threadpoolctl", [True, False])
def test_the_cap_goes_on_and_off_in_a_running_worker_and_never_reaches_the_trainer(monkeypatch, has_threadpoolctl):
    if not has_threadpoolctl:
        monkeypatch.setitem(sys.modules, "threadpoolctl", None)
    state = LoaderState()
    seen = list(epoch(DataLoader(Numbers(), collate_fn=threads), FREE, state, {3: CAPPED, 8: FREE}))
    assert [seen[0], seen[6], seen[-1], threads()] == [[3, 3, "true"], [1, 1, "false"], [3, 3, "true"], [3, 3, "true"]]
    assert state.counters.worker_starts == 1


def test_the_advice_for_a_stock_loader_does_what_our_workers_do():
    advice = stock_worker_advice(cap_native_threads=True, full_collections_per_batch=1)

    def init(_):
        for line in advice:
            exec(line.partition("worker_init_fn: ")[2])

    def report(_):
        return [*threads(), gc.get_freeze_count() > frozen]

    frozen = gc.get_freeze_count()
    assert next(iter(DataLoader([0], num_workers=1, worker_init_fn=init, collate_fn=report))) == [1, 1, "false", True]
    assert stock_worker_advice(cap_native_threads=False, full_collections_per_batch=0) == []


def test_a_worker_counts_its_full_collections_which_pass_over_what_it_inherited():
    class Cycle:
        def __init__(self):
            self.itself = self

    def collect(_):
        gc.collect()
        return garbage() is not None

    state, frozen = LoaderState(), gc.get_freeze_count()
    gc.disable()
    try:
        garbage = weakref.ref(Cycle())
        assert list(epoch(DataLoader(Numbers(4), num_workers=1, collate_fn=collect), state=state)) == [True] * 4
    finally:
        gc.enable()
    assert (state.counters.full_collections, gc.get_freeze_count()) == (4, frozen)


def test_time_that_a_workers_other_threads_spend_on_a_core_is_counted_apart():
    def spin():
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    def in_a_thread(_):
        (thread := threading.Thread(target=spin)).start()
        thread.join()

    def native_share(collate):
        list(epoch(DataLoader(Numbers(3), num_workers=1, collate_fn=collate), state=(state := LoaderState())))
        return state.counters.native_seconds / state.counters.load_cpu_seconds

    assert native_share(lambda _: spin()) < 0.1 < 0.5 < native_share(in_a_thread)
    pythons = ThreadPoolExecutor(1)  # its thread stays, as does the one of torch's hand-over
    assert native_share(lambda _: pythons.submit(spin).result()) < 0.1


def off_when_capped(error, kind):
    return lambda _: {"x": kind([1 + error * (threads()[0] == 1), 2]), "home": os.environ.get("HOME")}


def rehearsed(collate, workers, settings=CAPPED):
    findings, evidence = [], Evidence()
    loader = DataLoader(Numbers(8), num_workers=workers, collate_fn=collate)
    batches = list(epoch(loader, settings, LoaderState(on_setback=findings.append), evidence=evidence))
    return [one.kind for one in findings], evidence.has_rounded, batches


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_a_cap_may_change_the_last_bits_and_no_more(kind, workers):
    assert rehearsed(off_when_capped(1e-6, kind), workers)[:2] == ([], True)
    findings, _, batches = rehearsed(off_when_capped(0.01, kind), workers)
    assert (findings, {float(batch["x"][0]) for batch in batches}) == (["cap_changes_batches"], {1})


def test_a_small_difference_that_is_not_the_caps_doing_is_still_found():
    trainer = os.getpid()
    findings = rehearsed(lambda _: torch.tensor([1 + 1e-6 * (os.getpid() != trainer)]), 0, FREE)[0]
    assert findings == ["differs_from_own_way"]
