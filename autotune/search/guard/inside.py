"""The guard as each Python process of a searched command sees it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from autotune.search.guard import audit, savers, stores
from autotune.search.guard.judge import Judge
from autotune.search.guard.late import HookLedger
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.places import Places
from autotune.search.guard.rules import ScriptRules

cost = audit.Cost()
_ledger: Ledger | None = None


def install(journal_dir: Path, session_dir: Path, stop: Callable[[str], NoReturn]) -> None:
    """Guard this process and its forks for good. `stop` is told what was about to happen, and must not return."""
    global _ledger
    if _ledger is not None:
        return
    os.makedirs(journal_dir, exist_ok=True)
    _ledger = Ledger(os.path.realpath(journal_dir))
    if _ledger.scope.is_witnessed:
        _ledger = HookLedger(_ledger.folder)
    places = Places(_ledger.scope, [journal_dir.parent, session_dir])
    rules = ScriptRules(_ledger, places)
    judge = Judge(_ledger, places, rules, stop)
    audit.watch(judge, _ledger, rules, cost)
    savers.watch(judge)
    stores.watch(judge)


def training_began() -> None:
    """From now on, in every process of this launch, take a new file for a checkpoint unless it is a log."""
    if _ledger is not None:
        _ledger.set_training(True)
