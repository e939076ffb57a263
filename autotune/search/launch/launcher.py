"""Starting the target, one launch at a time, and putting the user's files back after each."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune import seccomp
from autotune.search.guard import signals
from autotune.search.guard.journal import Journal
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.locks import new_journal_dir
from autotune.search.guard.places import Scope
from autotune.search.launch.diagnose_start import how_to_allow
from autotune.search.launch.launch import Launch, Watch
from autotune.search.launch.target import Target
from autotune.tuning.settings import Settings


class Launcher:
    """The launches of one search. Each is undone before the next starts."""

    def __init__(
        self, target: Target, start_method: str | None, watch: Watch, say: Callable[[str], None] = lambda _: None
    ) -> None:
        self.target = target
        self.watch = watch
        self.launches = 0
        self.current: Launch | None = None
        self._say = say
        self._stops: dict[str, str] = {}
        self._untold: list[str] = []
        self._is_closed = False
        folder = new_journal_dir()
        watched = list(dict.fromkeys([os.getcwd(), *target.named_paths]))
        scope = Scope(watched, target.allowed_paths, seccomp.is_available(), keeps_additions=not target.is_command)
        self.ledger = Ledger(str(folder))
        self.ledger.set_scope(scope)
        self._journal = Journal(folder)
        self.log = Path(tempfile.mkdtemp(prefix="autotune-"), "output.log")
        self.briefing = replace(target.briefing, start_method=start_method, journal=str(folder))

    def start(self, settings: Settings | None = None, batches_of_the_last: int = 0) -> Launch:
        self.end()
        self._tell()
        self._journal.prepare()
        self.launches += 1
        read_before = self.briefing.batches_read_before + batches_of_the_last
        self.briefing = replace(self.briefing, warm_up_with=settings, batches_read_before=read_before)
        folder, target = self.log.with_name(f"launch-{self.launches}"), self.target
        with signals.held():  # a launch that we lost hold of would never be undone
            self.current = Launch(target.command, target.environment(), self.briefing, folder, self.log, self.watch)
        return self.current

    def end(self) -> str:
        """End and undo the launch, and return the last of what it printed by itself."""
        with signals.held():
            launch, self.current = self.current, None
            if launch is None:
                return ""
            try:
                self._note_stop(launch)
                return launch.output()
            finally:
                launch.end()
                self._untold += self._journal.restore()
                shutil.rmtree(launch.mailbox.folder, ignore_errors=True)

    def has_output(self) -> bool:
        return self.log.exists() and self.log.stat().st_size > 0

    def close(self, error: str = "") -> None:
        """End the search, and say how the files are. A stop that `error` is about is not told twice."""
        with signals.held(interrupt_after=False):  # the search is over, and its result stands
            if self._is_closed:
                return
            self._is_closed = True
            self.end()
            told = [sentence for action, sentence in self._stops.items() if action in error]
            self._untold = [sentence for sentence in self._untold if sentence not in told]
            if self.launches:
                self._untold.append(self._journal.summary())
            self._journal.discard()
            if not self.has_output():
                shutil.rmtree(self.log.parent, ignore_errors=True)
            self._tell()

    def _note_stop(self, launch: Launch) -> None:
        if not launch.mailbox.folder.exists():
            return
        endings = launch.mailbox.all("ending-")
        if endings and endings[0].kind == "stopped" and (action := endings[0].text) not in self._stops:
            sentence = f"stopped launch {self.launches}, which was about to {action}. {how_to_allow(action)}"
            self._stops[action] = sentence
            self._untold.append(sentence)

    def _tell(self) -> None:
        with contextlib.suppress(OSError, SystemExit):  # a closed terminal or pipe must not cost the profile
            while self._untold:
                self._say(self._untold.pop(0))
