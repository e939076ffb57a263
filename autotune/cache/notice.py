"""Telling forked workers at once that their cache is on. With its tickets, the news would be a whole queue late."""

import contextlib
import io
import mmap
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from autotune.cache.parts import Terms
from autotune.dataset.contents import Opaque


def new_notice() -> "Notice | None":
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # a Python that was built for an old kernel
            return Notice()
    return None


class Notice(Opaque):
    """A page that the trainer shares with its forks. Its first byte says that the terms after it hold."""

    def __init__(self) -> None:
        assert sys.platform == "linux"
        with io.FileIO(os.memfd_create("autotune-notice"), "r+") as file:
            file.truncate(2 * mmap.PAGESIZE)  # room for the longest path
            self._page = mmap.mmap(file.fileno(), 0)
        self._writer = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a worker that is not forked goes by its tickets

    def post(self, terms: Terms) -> None:
        """The first terms with a store are written once, so that nobody reads them half changed."""
        if terms.store and not self._page[1]:
            pickled = ForkingPickler.dumps(terms)
            self._page[1 : 1 + len(pickled)] = pickled
        self._page[0] = terms.store is not None

    @property
    def is_for_this_process(self) -> bool:
        return self._writer != os.getpid()

    def read(self) -> Terms | None:
        if self._page[0]:
            with contextlib.suppress(Exception):  # a processor may show the first byte before the others
                terms: Terms = pickle.loads(self._page[1:])
                return terms
        return None
