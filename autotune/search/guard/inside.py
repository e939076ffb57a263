"""The guard as each Python process of a searched command sees it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from autotune.search.guard import audit, savers, stores
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.places import Places
from autotune.search.guard.policy import Policy

_policy: Policy | None = None


def install(journal_dir: Path, session_dir: Path, stop: Callable[[str], NoReturn]) -> None:
    """Guard this process and its forks for good. `stop` is told what was about to happen, and must not return."""
    global _policy
    if _policy is not None:
        return
    os.makedirs(journal_dir, exist_ok=True)
    ledger = Ledger(os.path.realpath(journal_dir))
    _policy = Policy(ledger, Places(ledger.scope, [journal_dir.parent, session_dir]), stop)
    for watcher in (audit, savers, stores):
        watcher.watch(_policy)


def training_began() -> None:
    """From now on, in every process of this launch, a new file is taken for a checkpoint unless it is a log."""
    if _policy is not None:
        _policy.ledger.set_training(True)
