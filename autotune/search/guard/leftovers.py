"""Telling of what a killed search left, and clearing away what is old."""

import contextlib
import shutil
import time
from pathlib import Path

from autotune.search.guard.journal import ATTIC_DAYS, LISTED_AT_MOST
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.locks import is_in_use, one_at_a_time
from autotune.search.guard.records import Record
from autotune.search.guard.undo import is_as_recorded
from autotune.state import state_folder

_IDLE_JOURNAL_SECONDS = 86_400  # locks do not always cross a shared home folder, so a young journal may be in use


def leftover_journals() -> list[str]:
    """Return a sentence for each killed search that left changes. Restore nothing: it may hold newer work."""
    for folder in state_folder().glob("undone/*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > ATTIC_DAYS * 86_400:
                shutil.rmtree(folder)
    sentences = []
    for folder in sorted(state_folder().glob("journals/*")):
        with contextlib.suppress(OSError), one_at_a_time(folder.parent):
            idle_seconds = time.time() - folder.stat().st_mtime  # read first: taking the lock may renew it
            if not folder.is_dir() or is_in_use(folder):
                continue
            records = sorted(Ledger(str(folder)).records(), key=lambda record: (not record.existed, record.path))
            if steps := list(filter(None, map(_step_to_undo, records))):
                sentences.append(_describe_leftover(folder, steps))
            elif (folder / "snapshot").is_dir():
                sentences.append(
                    f"An earlier search ended before it could check your files. Spares from before it are in {folder}: "
                    "delete that once you miss nothing."
                )
            elif idle_seconds > _IDLE_JOURNAL_SECONDS:
                shutil.rmtree(folder)
    return sentences


def _step_to_undo(record: Record) -> str | None:
    if record.kind == "temporary" or is_as_recorded(record):
        return None
    if not record.existed:
        return f"delete {record.path}"
    if record.kind == "link":
        return f"link {record.path} to {record.destination}"
    if record.kind == "folder":
        return f"make the folder {record.path}"
    if record.backup:
        return f"copy {record.backup} over {record.path}"
    return f"cut {record.path} to its first {record.size_bytes} bytes"


def _describe_leftover(folder: Path, steps: list[str]) -> str:
    listed = "; ".join(steps[:LISTED_AT_MOST])
    if len(steps) > LISTED_AT_MOST:
        (folder / "steps.txt").write_text("\n".join(steps) + "\n", encoding="utf-8", errors="backslashreplace")
        listed += f"; and {len(steps) - LISTED_AT_MOST} more steps in {folder / 'steps.txt'}"
    return (
        f"An earlier search ended before it could put your files back. Where they hold no newer work: {listed}. "
        f"Then delete {folder}."
    )
