"""The thread pools of native libraries, each of which takes every core in every worker."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

# The job's Python need not have threadpoolctl, so the hook's environment says where ours is.
THREADPOOLCTL_VARIABLE = "AUTOTUNE_THREADPOOLCTL"
_TOKENIZERS = "TOKENIZERS_PARALLELISM"

_Undo = Callable[[], object]


class ThreadCap:
    """One thread for each library in a worker process. It goes on and off between batches, and restarts nothing."""

    def __init__(self) -> None:
        self._undo: list[_Undo] = []
        self._modules = 0  # as many as there were when it last went on

    def set(self, is_on: bool) -> None:
        if not is_on:
            self._modules = 0
            while self._undo:
                with contextlib.suppress(Exception):
                    self._undo.pop()()
        elif self._modules != len(sys.modules):  # a dataset may import its library at the first sample
            for cap in (_cap_tokenizers, _cap_opencv, _cap_blas_and_openmp):
                with contextlib.suppress(Exception):  # a library that won't be capped is merely slower
                    self._undo.extend(cap())
            self._modules = len(sys.modules)


def threadpoolctl_file() -> str:
    """Return the file of the threadpoolctl that was installed with autotune."""
    if file := os.environ.get(THREADPOOLCTL_VARIABLE):
        return file
    spec = importlib.util.find_spec("threadpoolctl")
    assert spec is not None, "autotune was installed without its dependencies"
    return str(spec.origin)


@functools.cache
def _threadpoolctl() -> ModuleType:
    """Return our copy. It gets a name of ours, so the job's imports find what they would without us."""
    spec = importlib.util.spec_from_file_location("autotune._threadpoolctl", threadpoolctl_file())
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    variables = set(os.environ)
    spec.loader.exec_module(module)
    for name in set(os.environ) - variables:  # it sets one for OpenMP, which would look like the dataset's doing
        del os.environ[name]
    if sys.platform == "linux":  # resolving each library's path takes a thousand calls, which a guesser's monitor holds
        vars(module)["_realpath"] = str
    return module


def _cap_tokenizers() -> Iterator[_Undo]:
    before = os.environ.get(_TOKENIZERS)
    os.putenv(_TOKENIZERS, "false")  # a change to `os.environ` would look like the dataset's doing
    if before is None:
        yield functools.partial(os.unsetenv, _TOKENIZERS)
    else:
        yield functools.partial(os.putenv, _TOKENIZERS, before)


def _cap_opencv() -> Iterator[_Undo]:
    if (cv2 := sys.modules.get("cv2")) and (before := cv2.getNumThreads()) > 1:
        cv2.setNumThreads(0)  # 1 would wait for the pool's threads, which a fork does not have
        yield functools.partial(cv2.setNumThreads, before)


def _cap_blas_and_openmp() -> Iterator[_Undo]:
    for pool in _threadpoolctl().ThreadpoolController().lib_controllers:
        if (before := pool.get_num_threads()) > 1:
            _set_threads(pool, 1)
            yield functools.partial(_set_threads, pool, before)


def _set_threads(pool: Any, count: int) -> None:
    """A fork has none of OpenBLAS's threads. Setting their count starts them, and each then spins for 0.1 s."""
    stop = None
    with contextlib.suppress(ValueError, AttributeError):  # another library
        if not ctypes.c_int.in_dll(pool.dynlib, "blas_server_avail").value:
            stop = pool.dynlib.blas_thread_shutdown_
    pool.set_num_threads(count)
    if stop:
        stop()
