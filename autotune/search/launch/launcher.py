"""Starting the target, one launch at a time, and putting the user's files back after each."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from autotune.model.settings import Settings
from autotune.search.guard.journal import Journal, new_journal_dir
from autotune.search.launch.launch import Launch, Watch
from autotune.search.launch.target import Target


class Launcher:
    def __init__(self, target: Target, start_method: str | None, watch: Watch) -> None:
        self.target = target
        self.watch = watch
        self.launches = 0
        self.current: Launch | None = None
        self.not_restored: list[str] = []
        self.log = Path(tempfile.mkdtemp(prefix="autotune-"), "output.log")
        folder = new_journal_dir() if target.is_command else None
        self._journal = Journal(folder) if folder else None
        self.briefing = replace(target.briefing, start_method=start_method, journal=str(folder) if folder else None)

    def start(self, settings: Settings | None = None, batches_of_the_last: int = 0) -> Launch:
        self.end()
        self.launches += 1
        read_before = self.briefing.batches_read_before + batches_of_the_last
        self.briefing = replace(self.briefing, warm_up_with=settings, batches_read_before=read_before)
        folder, target = self.log.with_name(f"launch-{self.launches}"), self.target
        self.current = Launch(target.command, target.environment(), self.briefing, folder, self.log, self.watch)
        return self.current

    def end(self) -> str:
        """Returns the last of what the launch printed by itself."""
        launch, self.current = self.current, None
        if launch is None:
            return ""
        try:
            return launch.output()
        finally:
            launch.end()
            if self._journal:
                self.not_restored += self._journal.restore()
            shutil.rmtree(launch.mailbox.folder, ignore_errors=True)

    def has_output(self) -> bool:
        return self.log.exists() and self.log.stat().st_size > 0

    def close(self) -> None:
        self.end()
        if self._journal and not self.not_restored:
            self._journal.discard()
        if not self.has_output():
            shutil.rmtree(self.log.parent, ignore_errors=True)
