"""The thread pools of native libraries, each of which takes every core in every worker."""

import contextlib
import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

_TOKENIZERS = "TOKENIZERS_PARALLELISM"
# Modules that link to a BLAS. Looking a symbol up in one also searches what it links to.
_BLAS_USERS = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath", "scipy.linalg._fblas")
_BLAS_CALLS = (
    *(
        (f"{prefix}openblas_get_num_threads{suffix}", f"{prefix}openblas_set_num_threads{suffix}")
        for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_"))
    ),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)

_Undo = Callable[[], object]


class ThreadCap:
    """For a worker process. It can go on and off between two batches, so trying it restarts nothing."""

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


def _cap_tokenizers() -> Iterator[_Undo]:
    before = os.environ.get(_TOKENIZERS)
    os.putenv(_TOKENIZERS, "false")  # a change to `os.environ` would look like the dataset's doing
    yield partial(os.unsetenv, _TOKENIZERS) if before is None else partial(os.putenv, _TOKENIZERS, before)


def _cap_opencv() -> Iterator[_Undo]:
    if (cv2 := sys.modules.get("cv2")) and (before := cv2.getNumThreads()) > 1:
        cv2.setNumThreads(0)  # 1 would wait for the pool's threads, which a fork does not have
        yield partial(cv2.setNumThreads, before)


def _cap_blas_and_openmp() -> Iterator[_Undo]:
    for get, put in _pools():
        if (before := get()) > 1:
            put(1)
            yield partial(put, before)


def _pools() -> Iterator[tuple[Callable[[], int], Callable[[int], object]]]:
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # the job's Python need not be ours
        for file in {getattr(sys.modules.get(name), "__file__", None) or "" for name in _BLAS_USERS}:
            library = ctypes.CDLL(file) if file and not file.endswith(".py") else None
            yield from (
                (getattr(library, get), getattr(library, put)) for get, put in _BLAS_CALLS if hasattr(library, get)
            )
    else:
        yield from ((one.get_num_threads, one.set_num_threads) for one in ThreadpoolController().lib_controllers)
