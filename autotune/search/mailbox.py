"""Messages between the supervisor and one launch, as files in a private folder.

Files need no port, outlive a crashed sender, and work the same on every system.
"""

import os
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autotune.findings.finding import Finding
from autotune.tuning.settings import Settings

FOLDER_VARIABLE = "AUTOTUNE_LAUNCH"
POLL_SECONDS = 0.004
# The training script may run on another Python than ours.
PICKLE_PROTOCOL = 4
_WINDOWS_RETRIES = 500


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """What a launch is to do. The supervisor leaves it in the folder beforehand."""

    model: str | None = None
    data: str | None = None
    pickled_build: bytes | None = None
    import_path: tuple[str, ...] = ()
    journal: str | None = None
    loader: str | None = None
    start_method: str | None = None
    batches_read_before: int = 0  # by earlier launches, and so in the page cache
    warm_up_with: Settings | None = None
    needs_backward: bool = False  # a pass without any has turned out to come before the training
    whole_epochs: bool = False  # finish a stream's epoch before its settings change
    focus: str | None = None  # the id of a further loader to search
    hurries: bool = False  # end the other loaders' epochs early, to get to that one
    settled: tuple[tuple[str, Settings], ...] = ()  # the answers so far, by loader id


@dataclass(frozen=True)
class CheckOrder:
    """Rehearse `settings`, and compare their data with that of `reference`."""

    settings: Settings
    reference: Settings


@dataclass(frozen=True)
class RestOrder:
    """Stop the workers, and say how long that took."""


@dataclass(frozen=True)
class SurveyOrder:
    """Look at the job's other loaders."""


@dataclass(frozen=True)
class FinishOrder:
    """For the other nodes: the search is over."""

    profile: dict[str, Any] | None
    error: str | None = None


@dataclass(frozen=True)
class Ending:
    """Why a launch cannot go on."""

    kind: Literal["stopped", "finished", "failed", "refused", "hung", "memory", "trains_later"]
    text: str = ""
    delivered: int = 0
    finding: Finding | None = None  # where the supervisor itself saw the cause


class Mailbox:
    """The folder of one launch. Each message is a file that appears whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, name: str, message: Any = None) -> None:
        draft = self.folder / f".{os.getpid()}-{threading.get_ident()}"
        draft.write_bytes(pickle.dumps(message, PICKLE_PROTOCOL))
        patiently(draft.replace, self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def get(self, name: str) -> Any:
        return pickle.loads(patiently((self.folder / name).read_bytes))

    def all(self, prefix: str) -> list[Any]:
        return [self.get(name) for name in sorted(os.listdir(self.folder)) if name.startswith(prefix)]

    def wait(self, name: str) -> Any:
        while not self.has(name):
            time.sleep(POLL_SECONDS)
        return self.get(name)


def patiently(action: Callable[..., Any], *arguments: Any) -> Any:
    """Retry on Windows, which refuses a file for the moment in which another process reads, links or removes it."""
    if os.name == "nt":
        for _ in range(_WINDOWS_RETRIES):
            try:
                return action(*arguments)
            except PermissionError:
                time.sleep(POLL_SECONDS)
    return action(*arguments)
