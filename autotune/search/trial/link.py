"""The meter's line to the supervisor. Rank 0 holds it, and passes orders on through torch's store."""

import contextlib
import os
import pickle
import sys
import threading
import time
from typing import Any, NoReturn

from autotune.search.mailbox import PICKLE_PROTOCOL, POLL_SECONDS, Ending, FinishOrder
from autotune.search.trial import watchdog

# Ranks reach the same batch within a step of each other; one that is later than this does not load at all.
_JOIN_SECONDS = 5.0

_store: Any = None


def end_launch(ending: Ending) -> NoReturn:
    """Record why, then hold still until we are killed: raising or exiting would run the script's `finally`."""
    mailbox, leader_knows = watchdog.launch_mailbox(), False
    if _store is not None:
        with contextlib.suppress(RuntimeError):
            _store.set("ending", pickle.dumps(ending, PICKLE_PROTOCOL))
            leader_knows = True
    # Another node ends only after the leading one, which would otherwise take that for a crash.
    if not (leader_knows and mailbox.has("follower")):
        with contextlib.suppress(OSError):
            mailbox.put(f"ending-{time.time_ns()}-{os.getpid()}", ending)
    watchdog.ensure_running()
    while True:
        with contextlib.suppress(BaseException):  # torch raises from a signal handler when a worker dies
            threading.Event().wait(60)


class Link:
    """One rank's end of the line. The store is outside the process group, so waiting disturbs no collective."""

    def __init__(self, step_seconds: float) -> None:
        global _store
        self._mailbox = watchdog.launch_mailbox()
        self._turn = 0
        self.rank, self.ranks, self.ranks_on_node = 0, 1, 1
        self._others: list[int] = []
        distributed: Any = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self.spans_nodes = False
        if self.ranks > 1:
            _store = distributed.PrefixStore("autotune", distributed.distributed_c10d._get_default_store())
            self._join(_JOIN_SECONDS + 2 * step_seconds)
            watchdog.ensure_running(self._watch_other_nodes)

    def _join(self, seconds: float) -> None:
        if self.rank:
            self._send(f"joined-{self.rank}", str(self._mailbox.folder))
            if self._receive("leader") != str(self._mailbox.folder):
                self._mailbox.put("follower")
            return
        deadline = time.monotonic() + seconds
        keys = {rank: f"joined-{rank}" for rank in range(1, self.ranks)}
        while not _store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._others = [rank for rank, key in keys.items() if _store.check([key])]
        folders = [self._receive(keys[rank]) for rank in self._others]
        self.spans_nodes = any(folder != str(self._mailbox.folder) for folder in folders)
        self.ranks_on_node = 1 + folders.count(str(self._mailbox.folder))
        self._send("leader", str(self._mailbox.folder))

    def gather(self, reply: Any) -> list[Any]:
        """Hand in this rank's reply. On rank 0, return that of every rank that loads."""
        if self.rank:
            self._send(f"reply-{self._turn}-{self.rank}", reply)
            return [reply]
        return [reply, *(self._receive(f"reply-{self._turn}-{rank}") for rank in self._others)]

    def exchange(self, reply: Any) -> Any:
        """Hand in rank 0's reply, and get the next order."""
        if self.rank:
            order = self._receive(f"order-{self._turn}")
            if isinstance(order, FinishOrder):
                self._mailbox.put("final", order)
        else:
            self._mailbox.put(f"reply-{self._turn}", reply)
            order = self._mailbox.wait(f"order-{self._turn}")
            if self._others:
                self._send(f"order-{self._turn}", order)
        self._turn += 1
        return order

    def _send(self, key: str, message: Any) -> None:
        _store.set(key, pickle.dumps(message, PICKLE_PROTOCOL))

    def _receive(self, key: str) -> Any:
        try:
            while not _store.check([key]):  # a blocking get would lock the store against other threads
                time.sleep(POLL_SECONDS)
            return pickle.loads(_store.get(key))
        except RuntimeError as error:
            end_launch(Ending("failed", f"RuntimeError: lost the other ranks ({error})"))

    def _watch_other_nodes(self) -> None:
        try:
            if self.spans_nodes and _store.check(["ending"]):
                self._mailbox.put("ending-on-another-node", pickle.loads(_store.get("ending")))
            elif self._mailbox.has("follower"):
                _store.check(["ending"])
        except RuntimeError:
            self._mailbox.put("ending-of-the-leader", Ending("finished"))
