"""Deciding, just before a change, between letting it be, recording how to undo it, and stopping the launch.

Every path here is already resolved. The journal's folder is free, so the policy's own writes need no special case.
"""

import os
import stat
from collections.abc import Callable
from typing import NoReturn

from autotune.search.guard import names
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.names import Purpose
from autotune.search.guard.places import LOADING_CODE, Places, called_from, is_inside, status_of, temp_folders
from autotune.search.guard.scratch import HookScratch

SMALL_TEXT_BYTES = 1_000_000
LARGEST_COPY_BYTES = 64_000_000  # copied once a launch, in about the time of a slow step
# These name their folders after runs and metrics, such as "accuracy_top5".
_LOGGING_CODE = ("torch.utils.tensorboard", "tensorboard", "tensorboardX")


class Policy:
    def __init__(self, ledger: Ledger, places: Places, stop: Callable[[str], NoReturn]) -> None:
        self.ledger = ledger
        self._places = places
        self.stop = stop
        self._drafts: set[str] = set()
        self.scratch = HookScratch(ledger)

    def is_free(self, path: str) -> bool:
        return self._is_cache_or_allowed(path) or self.ledger.is_temporary(path)

    def is_users(self, path: str) -> bool:
        """Whether something is there that this launch did not make."""
        status = status_of(path)
        return status is not None and not self.is_free(path) and not self._is_own(path, status)

    def will_be_folder(self, path: str) -> bool:
        """In `mkdir out && touch out/x`, the folder is recorded but not there yet."""
        if os.path.lexists(path):
            return os.path.isdir(path)
        record = self.ledger.find(path)
        return record is not None and record.kind == "new folder"

    def temporary(self, path: str) -> None:
        """`tempfile` has picked this name. Elsewhere than in the temp folder it is a draft of a real file."""
        if os.path.lexists(path) or self.is_free(path):
            return
        if os.path.dirname(path) in temp_folders():
            self.ledger.note_new(path, "temporary")
        elif names.is_anonymous(path):
            self._drafts.add(os.path.splitext(path)[0])

    def write(self, path: str, *, appending: bool = False, creating: bool = True) -> None:
        if self._is_cache_or_allowed(path):
            return
        # The file is looked at before its record: a rank that has just made it has recorded that first.
        status = status_of(path)
        if status is None and not (creating and self.will_be_folder(os.path.dirname(path))):
            return  # the call is about to fail by itself
        if status is not None and not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return  # a folder, device or pipe
        if self.ledger.is_temporary(path):
            return
        self.scratch.count_if_loading(path)
        if status is None or self._is_own(path, status):
            self._check_new_file(path, appending)
            self.ledger.note_new(path, "new file")
        elif appending and self.ledger.scope.lets_add_to(path):
            return
        elif not (self._is_expendable(path, appending) and self._preserve(path, status, appending)):
            self.stop(f"{'append to' if appending else 'overwrite'} {path}")

    def save(self, path: str, *, holds_model: bool) -> None:
        """A serialiser that is mostly used for weights is about to write."""
        if is_inside(path, self._places.unguarded) or self.ledger.is_temporary(path):
            return
        if not holds_model and self._is_cache_or_allowed(path):
            return
        # Before training there is no progress to save: a launcher is handing its model to the ranks.
        is_passing = (self._is_draft(path) or self._is_programs(path)) and not (holds_model and self._is_training())
        is_cache = not (holds_model or self._is_training())
        if not (is_passing or is_cache) or self.is_users(path):
            self.stop(f"save {path}")
        self.write(path)

    def make_folder(self, path: str) -> None:
        if os.path.isdir(os.path.dirname(path)):
            self.make_folders(path)

    def make_folders(self, path: str) -> None:
        if os.path.lexists(path) or path == os.path.dirname(path) or self.is_free(path):
            return
        if self._places.leads_to_free(path):
            return
        self.make_folders(os.path.dirname(path))
        is_passing = self._is_draft(path) or self._places.is_for_programs(path) or called_from(*_LOGGING_CODE)
        is_checkpoint = names.is_checkpoint_folder(path, training=self._is_training() and not is_passing)
        if is_checkpoint and not self.ledger.scope.lets_add_to(path):
            self.stop(f"create {path}")
        self.ledger.note_new(path, "new folder")

    def remove(self, path: str, verb: str = "delete") -> None:
        status = status_of(path)
        if status is None or self.is_free(path):
            return
        if self._is_own(path, status):
            if not stat.S_ISDIR(status.st_mode):
                self.ledger.note_removal(path, status)
        elif not (
            (names.is_plainly_a_log(path) or self._is_programs_own(path)) and self._preserve(path, status, False)
        ):
            self.stop(f"{verb} {path}")

    def remove_tree(self, path: str, verb: str = "delete") -> None:
        """Judged as a whole, so that a stop never leaves a folder half emptied."""
        if not self.is_free(path) and any(map(self.is_users, [path, *below(path)])):
            self.stop(f"{verb} {path}")

    def rename(self, source: str, target: str) -> None:
        status = status_of(source)
        if status is None or source == target:
            return
        if stat.S_ISDIR(status.st_mode):
            self.remove_tree(source, "move")
            self.receive_folder(source, target)
        else:
            self.write(target)
            self.remove(source, "move")

    def hard_link(self, source: str, target: str) -> None:
        # A write through the new name would reach the user's file.
        if self.is_users(source):
            self.stop(f"make a hard link to {source}")
        self.write(target)

    def change_metadata(self, path: str, *, restorable: bool = True) -> None:
        status = status_of(path)
        if status is None or not self.is_users(path):
            return
        if not (restorable and self._is_expendable(path, False) and self._preserve(path, status, appending=False)):
            self.stop(f"change the attributes of {path}")

    def receive_folder(self, source: str, target: str) -> None:
        """`target` is about to get the contents of `source` in one go."""
        if self.is_free(target):
            return
        is_save = self._is_training() and not self._places.is_for_programs(target)
        if is_save or self.is_users(target) or names.is_checkpoint_folder(target, training=False):
            self.stop(f"save {target}")
        self.ledger.note_new(target, "new folder")
        for path in below(source):
            arrival = target + path[len(source) :]
            if os.path.isdir(path) and not os.path.islink(path):
                if names.is_checkpoint_folder(arrival, training=False):
                    self.stop(f"create {arrival}")
                self.ledger.note_new(arrival, "new folder")
            else:
                self._check_new_file(arrival, appending=False)
                self.ledger.note_new(arrival, "new file")

    def _check_new_file(self, path: str, appending: bool) -> None:
        purpose = names.purpose_of_file(path, appending=appending)
        if purpose in (Purpose.LOG, Purpose.PICTURE) or self._is_draft(path) or _is_temp_folder_probe(path):
            return
        if self._is_programs(path) or self.ledger.scope.lets_add_to(path):
            return
        if names.says_checkpoint(path) or self._is_training():
            self.stop(f"save {path}")

    def _is_expendable(self, path: str, appending: bool) -> bool:
        purpose = names.purpose_of_file(path, appending=appending)
        is_config = purpose is Purpose.TEXT and not self._is_training()
        return purpose is Purpose.LOG or is_config or self._is_programs_own(path)

    def _is_cache_or_allowed(self, path: str) -> bool:
        if self._places.is_free(path):
            return True
        parts = self._places.cache_being_filled(path)
        for part in parts:
            self.ledger.note_cache(part)
        return bool(parts)

    def _is_draft(self, path: str) -> bool:
        """Named by `tempfile`, or after such a name."""
        return os.path.splitext(path)[0] in self._drafts

    def _is_programs(self, path: str) -> bool:
        """A library's cache or settings. People keep checkpoints under ~/.cache too, so it is still undone."""
        return self._places.is_for_programs(path) and not (self._is_training() and names.says_checkpoint(path))

    def _is_programs_own(self, path: str) -> bool:
        """What exists already gets less benefit of the doubt."""
        return self._places.is_for_programs(path) and names.purpose_of_file(path) is not Purpose.CHECKPOINT

    def _preserve(self, path: str, status: os.stat_result, appending: bool) -> bool:
        """Make sure that the file can be put back; False if it is not the kind that may be."""
        record = self.ledger.find(path)
        if record is not None:
            return record.kind == "backed up" or (record.kind == "appended" and appending)
        if not stat.S_ISREG(status.st_mode):
            return False
        is_log = names.is_plainly_a_log(path)
        # Small files are copied even for an append, since `file.truncate()` raises no audit event.
        copy = status.st_size <= (LARGEST_COPY_BYTES if is_log else SMALL_TEXT_BYTES)
        if not copy and not appending:
            return False
        try:
            with open(path, "rb") as file:
                if b"\0" in file.read(4096) and not is_log and not self._is_programs_own(path):
                    return False
            self.ledger.note_existing(path, "backed up" if copy else "appended")
        except FileNotFoundError:  # another rank has backed it up and removed it
            if self.ledger.find(path) is None:
                raise
        return True

    def _is_own(self, path: str, status: os.stat_result) -> bool:
        self.ledger.ask_for_late_records()
        record = self.ledger.find(path)
        return record is not None and not record.existed and not self.ledger.was_replaced_by_another(path, status)

    def _is_training(self) -> bool:
        # What a dataset writes while it loads a sample is a cache, as at start-up.
        return self.ledger.training and not called_from(LOADING_CODE)


def below(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]


def _is_temp_folder_probe(path: str) -> bool:
    """`tempfile` finds its folder by writing a file there."""
    return os.path.dirname(path) in temp_folders() and called_from("tempfile")
