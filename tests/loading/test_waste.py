"""Native threads and the garbage collector inside workers."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import time
import venv
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader

from autotune.guess.evidence import Evidence
from autotune.hook_environment import hooked_environment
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


def test_the_cap_goes_on_and_off_in_a_running_worker_and_never_reaches_the_trainer():
    state = LoaderState()
    seen = list(epoch(DataLoader(Numbers(), collate_fn=threads), FREE, state, {3: CAPPED, 8: FREE}))
    assert [seen[0], seen[6], seen[-1], threads()] == [[3, 3, "true"], [1, 1, "false"], [3, 3, "true"], [3, 3, "true"]]
    assert state.counters.worker_starts == 1


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(NUMPYS.dynlib, "blas_thread_shutdown_"),
    reason="needs an OpenBLAS whose threads can be stopped, which NumPy 2.6's is not",
)
def test_the_cap_starts_no_thread_in_a_fork_and_sums_work_after_it():
    def count_and_multiply(_):
        return len(os.listdir("/proc/self/task")), (np.ones((300, 300)) @ np.ones((300, 300))).sum()

    loader = DataLoader(Numbers(), collate_fn=count_and_multiply)
    uncapped, *_ = epoch(loader, FREE, LoaderState())  # other libraries may start threads of their own in a fork
    capped = list(epoch(loader, CAPPED, LoaderState(), {4: FREE}))
    assert capped[0] == uncapped
    assert {total for _, total in capped} == {300**3}


# The library is loaded as NumPy would load it, so this Python needs no package at all.
CAPPING_JOB = """
import ctypes, importlib.util, os, sys
from autotune.loading.native_threads import ThreadCap
blas = ctypes.CDLL(sys.argv[1])
count, set_count = (getattr(blas, sys.argv[2].replace("get", verb)) for verb in ("get", "set"))
set_count(3)
environment = dict(os.environ)
ThreadCap().set(True)
its_own = importlib.util.find_spec("threadpoolctl") and __import__("threadpoolctl").__version__
print(count(), os.environ == environment, its_own, importlib.util.find_spec("yaml"))
"""


@pytest.mark.skipif(NUMPYS.internal_api != "openblas" or os.name == "nt", reason="calls OpenBLAS by its symbols")
@pytest.mark.parametrize("its_own", [None, "1.0"])
def test_another_python_is_capped_by_our_threadpoolctl_and_imports_only_its_own_packages(tmp_path, its_own):
    venv.create(tmp_path, symlinks=True)
    if its_own:
        [packages] = tmp_path.glob("lib/*/site-packages")
        (packages / "threadpoolctl.py").write_text(f"__version__ = {its_own!r}")
    names = (f"{prefix}openblas_get_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_"))
    symbol = next(name for name in names if hasattr(NUMPYS.dynlib, name))
    command = [tmp_path / "bin" / "python", "-c", CAPPING_JOB, NUMPYS.filepath, symbol]
    printed = subprocess.check_output(command, env=hooked_environment({}), cwd=tmp_path, text=True)
    assert printed == f"1 True {its_own} None\n"


def is_frozen(marker):
    """The count of frozen objects cannot tell: it falls whenever one of them is freed."""
    return not any(tracked is marker for tracked in gc.get_objects())


def test_the_advice_for_a_stock_loader_does_what_our_workers_do():
    advice = stock_worker_advice(cap_native_threads=True, full_collections_per_batch=1)

    def init(_):
        for line in advice:
            exec(line.partition("worker_init_fn: ")[2])

    def report(_):
        return [*threads(), is_frozen(marker)]

    marker = []
    assert next(iter(DataLoader([0], num_workers=1, worker_init_fn=init, collate_fn=report))) == [1, 1, "false", True]
    assert stock_worker_advice(cap_native_threads=False, full_collections_per_batch=0) == []


def test_a_worker_counts_its_full_collections_which_pass_over_what_it_inherited():
    class Cycle:
        def __init__(self):
            self.itself = self

    def collect(_):
        gc.collect()
        return garbage() is not None

    gc.disable()  # the tests' own callback freezes what survives a collection
    try:
        state, marker = LoaderState(), []
        garbage = weakref.ref(Cycle())
        assert list(epoch(DataLoader(Numbers(4), num_workers=1, collate_fn=collect), state=state)) == [True] * 4
        assert not is_frozen(marker)
    finally:
        gc.enable()
    assert state.counters.full_collections == 4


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
