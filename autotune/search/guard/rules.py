"""Which of the changes that could be undone should stop a launch all the same, and how much is backed up."""

import os
import stat
from typing import Literal

from autotune.search.guard import names
from autotune.search.guard.ledger import LARGEST_COPY_BYTES, Ledger
from autotune.search.guard.names import Purpose
from autotune.search.guard.places import Places, called_from, is_folder, is_loading, temp_folders

Verb = Literal[
    "append to", "write to", "overwrite", "delete", "move", "make a hard link to", "change the attributes of"
]

_SMALL_BYTES = 1_000_000
# A launch that needs more backups than this is rewriting a dataset.
_MOST_BACKUPS, _MOST_BACKUP_BYTES = 2000, 1_000_000_000
# In one process. Fewer are an index or a lock file, made once.
_MANY_LOADING_WRITES = 16
# These name their folders after runs and metrics, such as "accuracy_top5".
_LOGGING_CODE = ("torch.utils.tensorboard", "tensorboard", "tensorboardX")


class Rules:
    """The rules for any program. With no stack to read, a compiler's scratch file looks like a save, so it goes on."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._copies = self._copied_bytes = 0

    def is_cache(self, path: str) -> bool:
        """Return whether it belongs to a library's cache that a variable has moved."""
        return self._ledger.is_in_a_cache(path)

    def allows_new_file(self, path: str, *, appending: bool) -> bool:
        return True

    def allows_new_folder(self, path: str) -> bool:
        return True

    def allows_whole_folder(self, path: str) -> bool:
        return True

    def allows_save(self, path: str, *, holds_model: bool) -> bool:
        return True

    def allows_change(self, path: str, verb: Verb) -> bool:
        # A checkpoint must be in its place even if autotune is killed.
        destroys = verb in ("overwrite", "delete", "move")
        return not destroys or is_folder(path) or names.purpose_of_file(path) is not Purpose.CHECKPOINT

    def allows_backup(self, path: str, status: os.stat_result) -> bool:
        return True

    def claim_room_for_copy(self, path: str, size_bytes: int) -> bool:
        if size_bytes > LARGEST_COPY_BYTES or self._copies >= _MOST_BACKUPS or self._copied_bytes >= _MOST_BACKUP_BYTES:
            return False
        self._copies += 1
        self._copied_bytes += size_bytes
        return True


class ScriptRules(Rules):
    """The rules inside a Python process, whose stack tells a save from a log or a cache. They stop much more."""

    def __init__(self, ledger: Ledger, places: Places) -> None:
        super().__init__(ledger)
        self._places = places
        self._drafts: set[str] = set()
        self._loading_writes = 0

    def note_draft(self, path: str) -> None:
        """Note a name that `tempfile` has picked beside the real file that it is to become."""
        if names.is_anonymous(path):
            self._drafts.add(os.path.splitext(path)[0])

    def is_cache(self, path: str) -> bool:
        parts = self._places.cache_being_filled(path)
        for part in parts:
            self._ledger.note_cache(part)
        return bool(parts)

    def allows_new_file(self, path: str, *, appending: bool) -> bool:
        self._count_if_loading(path)
        if not (self._is_training() or names.says_checkpoint(path)):
            return True
        if names.purpose_of_file(path, appending=appending) in (Purpose.LOG, Purpose.PICTURE):
            return True
        if self._is_draft(path) or _is_temp_folder_probe(path):
            return True
        return self._is_new_for_programs(path) or self._ledger.scope.lets_add_to(path)

    def allows_new_folder(self, path: str) -> bool:
        is_passing = self._is_draft(path) or self._places.is_for_programs(path) or called_from(*_LOGGING_CODE)
        is_checkpoint = names.is_checkpoint_folder(path, training=self._is_training() and not is_passing)
        return not is_checkpoint or self._ledger.scope.lets_add_to(path)

    def allows_whole_folder(self, path: str) -> bool:
        if names.is_checkpoint_folder(path, training=False):
            return False
        return not self._is_training() or self._places.is_for_programs(path)

    def allows_save(self, path: str, *, holds_model: bool) -> bool:
        is_training = self._is_training()
        if holds_model and is_training:
            return False
        if not holds_model and not is_training:
            return True  # a dataset's cache
        # Before training there is no progress to save: a launcher is handing its model to the ranks.
        return self._is_draft(path) or self._is_new_for_programs(path)

    def allows_change(self, path: str, verb: Verb) -> bool:
        self._count_if_loading(path)
        if verb == "make a hard link to":
            return False
        if verb in ("delete", "move"):
            return names.is_plainly_a_log(path) or self._is_programs_own(path)
        purpose = names.purpose_of_file(path, appending=verb == "append to")
        is_config = purpose is Purpose.TEXT and not self._is_training()
        is_plot = purpose is Purpose.PICTURE and verb == "overwrite" and self._is_training()
        return purpose is Purpose.LOG or is_config or is_plot or self._is_programs_own(path)

    def allows_backup(self, path: str, status: os.stat_result) -> bool:
        if not stat.S_ISREG(status.st_mode):
            return False
        is_picture = names.purpose_of_file(path) is Purpose.PICTURE
        if is_picture or names.is_plainly_a_log(path) or self._is_programs_own(path):
            return True
        with open(path, "rb") as file:
            return b"\0" not in file.read(4096)

    def claim_room_for_copy(self, path: str, size_bytes: int) -> bool:
        if names.is_plainly_a_log(path):
            return size_bytes <= LARGEST_COPY_BYTES
        return size_bytes <= _SMALL_BYTES

    def _count_if_loading(self, path: str) -> None:
        if self._loading_writes < _MANY_LOADING_WRITES and is_loading():
            self._loading_writes += 1
            if self._loading_writes == _MANY_LOADING_WRITES:
                self._ledger.note_loading_write(path)

    def _is_draft(self, path: str) -> bool:
        """Return whether `tempfile` named it, or it is named after such a name."""
        return os.path.splitext(path)[0] in self._drafts

    def _is_new_for_programs(self, path: str) -> bool:
        """Return whether it is a library's cache or settings. People keep checkpoints under ~/.cache too."""
        return self._places.is_for_programs(path) and not (self._is_training() and names.says_checkpoint(path))

    def _is_programs_own(self, path: str) -> bool:
        """Return the same of a file that exists, which gets less benefit of the doubt."""
        return self._places.is_for_programs(path) and names.purpose_of_file(path) is not Purpose.CHECKPOINT

    def _is_training(self) -> bool:
        # What a dataset writes while it loads a sample is a cache, as at start-up.
        return not is_loading() and self._ledger.training


def _is_temp_folder_probe(path: str) -> bool:
    """Return whether `tempfile` is writing this file to find its folder."""
    return os.path.dirname(path) in temp_folders() and called_from("tempfile")
