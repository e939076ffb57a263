"""Deciding, just before a change, between letting it be, recording how to undo it, and stopping the launch."""

import os
import stat
from collections.abc import Callable
from typing import NoReturn

from autotune.search.guard.calls import Call, creates_only
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.places import Places, is_folder, is_inside, status_of, tree
from autotune.search.guard.rules import Rules, Verb


class Judge:
    """Takes each call apart into new paths and changes to the user's, and lets none go on that it cannot undo.

    Its `rules` may stop more. The journal's folder is free, so the judge's own writes need no special case.
    """

    def __init__(self, ledger: Ledger, places: Places, rules: Rules, stop: Callable[[str], NoReturn]) -> None:
        self._stop = stop
        self._ledger = ledger
        self._places = places
        self._rules = rules

    def stop(self, action: str) -> NoReturn:
        self._places.announce_own()
        self._stop(action)

    def check(self, call: Call) -> None:
        """Return only if the call may go on."""
        self._places.announce_own()
        try:
            self._check(call)
        except OSError as error:  # the script might catch it, and carry on without its log
            self.stop(f"change {call.path}, which could not be backed up ({error})")

    def is_free(self, path: str) -> bool:
        if self._ledger.has_in_memory(path):  # it was found not to be free a moment ago
            return False
        return self._is_cache_or_allowed(path) or self._ledger.is_temporary(path)

    def is_users(self, path: str) -> bool:
        """Return whether something is there that this launch did not make."""
        status = status_of(path)
        return status is not None and not self.is_free(path) and not self._ledger.is_own(path, status)

    def will_be_folder(self, path: str) -> bool:
        """Return whether it is a folder, or is recorded as one, as `out` is in `mkdir out && touch out/x`."""
        if os.path.isdir(path):
            return True
        record = self._ledger.find(path)
        return record is not None and record.kind == "new folder" and not os.path.lexists(path)

    def _check(self, call: Call) -> None:
        path = call.path
        match call.action:
            case "open":
                self._open(path, call.flags)
            case "truncate" if os.path.isfile(path):
                self._change(path, "overwrite")
            case "mkdir" if os.path.isdir(os.path.dirname(path)):
                self._make_folders(path)
            case "mkdir with parents":
                self._make_folders(path)
            case "remove":
                self._remove(path, "delete")
            case "remove tree":
                self._remove_tree(path, "delete")
            case "rename" if call.source != path and os.path.lexists(call.source):
                self._rename(call.source, path)
            case "copy":
                self._copy(call.source, path)
            case "link":
                self._change(call.source, "make a hard link to")  # a write through the new name would reach it
                self._receive_file(path)
            case "chmod" if (status := status_of(path)) and stat.S_IMODE(status.st_mode) != stat.S_IMODE(call.mode):
                self._change(path, "change the attributes of")
            case "date" if os.path.isfile(path):  # a folder's time changes with every file made in it
                self._change(path, "change the attributes of")
            case "chown":
                self._refuse_for_good(path)
            case "set attribute" if self._ledger.find(path) is None:  # `shutil.copy2` sets those of what it overwrote
                self._refuse_for_good(path)
            case "temporary" if not os.path.lexists(path) and not self.is_free(path):
                self._ledger.note_temporary(path)
            case "save data" | "save model":
                self._save(path, holds_model=call.action == "save model")

    def _open(self, path: str, flags: int) -> None:
        # The file is looked at before its record: a rank that has just made it has recorded that first.
        status = status_of(path)
        if status is None and not (flags & os.O_CREAT and self.will_be_folder(os.path.dirname(path))):
            return  # the call is about to fail by itself
        if status is not None and (creates_only(flags) or not stat.S_ISREG(status.st_mode)):
            return  # likewise, or it is a device or a pipe
        if self.is_free(path):
            return
        verb = _verb_of_open(flags)
        if status is None or self._ledger.is_own(path, status):
            self._add_file(path, appending=verb == "append to")
        else:
            self._protect(path, status, verb)

    def _save(self, path: str, *, holds_model: bool) -> None:
        if is_inside(path, self._places.unguarded) or self._ledger.is_temporary(path):
            return
        if not holds_model and self._is_cache_or_allowed(path):
            return
        if not self._rules.allows_save(path, holds_model=holds_model) or self.is_users(path):
            self.stop(f"save {path}")
        self._check(Call("open", path))

    def _make_folders(self, path: str) -> None:
        parent = os.path.dirname(path)
        if os.path.lexists(path) or path == parent or self.is_free(path) or self._places.leads_to_free(path):
            return
        self._make_folders(parent)
        self._add_folder(path)

    def _remove(self, path: str, verb: Verb) -> None:
        status = status_of(path)
        if status is None or self.is_free(path):
            return
        if not self._ledger.is_own(path, status):
            self._protect(path, status, verb)
        if not stat.S_ISDIR(status.st_mode):
            self._ledger.note_removal(path, status)

    def _remove_tree(self, path: str, verb: Verb) -> None:
        """Judge it as a whole, so that a stop never leaves a folder half emptied."""
        if not self.is_free(path) and any(map(self.is_users, tree(path))):
            self.stop(f"{verb} {path}")

    def _rename(self, source: str, target: str) -> None:
        if not is_folder(source):
            self._receive_file(target)
            self._remove(source, "move")
            return
        self._remove_tree(source, "move")
        self._receive_folder(source, target)
        if not self.is_free(source):
            for path in tree(source):
                self._remove(path, "move")

    def _copy(self, source: str, target: str) -> None:
        if os.path.isdir(source):
            self._receive_folder(source, target)
        else:
            self._check(Call("open", os.path.realpath(target)))

    def _receive_file(self, path: str) -> None:
        """Judge a file that takes this name, in place of whatever has it."""
        if self.is_free(path) or is_folder(path):
            return
        if self.is_users(path):
            self._remove(path, "overwrite")
        else:
            self._add_file(path)

    def _receive_folder(self, source: str, target: str) -> None:
        if self.is_free(target):
            return
        if not self._rules.allows_whole_folder(target):
            self.stop(f"save {target}")
        for path in tree(source):
            arrival = target + path[len(source) :]
            if path != source and not is_folder(path):
                self._receive_file(arrival)
            elif not self.is_free(arrival):
                self._change(arrival, "overwrite")
                self._add_folder(arrival)

    def _add_file(self, path: str, *, appending: bool = False) -> None:
        if not self._rules.allows_new_file(path, appending=appending):
            self.stop(f"save {path}")
        self._ledger.note_new(path, "new file")

    def _add_folder(self, path: str) -> None:
        if not self._rules.allows_new_folder(path):
            self.stop(f"create {path}")
        self._ledger.note_new(path, "new folder")

    def _change(self, path: str, verb: Verb) -> None:
        if self.is_users(path) and (status := status_of(path)):
            self._protect(path, status, verb)

    def _refuse_for_good(self, path: str) -> None:
        """Judge a change of which no record can be kept."""
        if self.is_users(path):
            self.stop(f"change the attributes of {path}")

    def _protect(self, path: str, status: os.stat_result, verb: Verb) -> None:
        """Return only once this path of the user's can be put back."""
        appending = verb == "append to"
        if appending and self._ledger.scope.lets_add_to(path):
            return
        if not (self._rules.allows_change(path, verb) and self._preserve(path, status, appending=appending)):
            self.stop(f"{verb} {path}")

    def _preserve(self, path: str, status: os.stat_result, *, appending: bool) -> bool:
        if self._ledger.find(path) is None:
            try:
                return self._back_up(path, status, appending=appending)
            except FileNotFoundError:  # another rank may have backed it up and removed it
                if self._ledger.find(path) is None:
                    raise
        record = self._ledger.find(path)
        if record is None or not record.existed:
            return False  # the launch's own file has made way for someone else's
        return appending or record.kind != "appended"

    def _back_up(self, path: str, status: os.stat_result, *, appending: bool) -> bool:
        if not self._rules.allows_backup(path, status):
            return False
        if stat.S_ISDIR(status.st_mode):
            self._ledger.note_existing(path, "folder")
        elif stat.S_ISLNK(status.st_mode):
            self._ledger.note_existing(path, "link")
        elif not stat.S_ISREG(status.st_mode):
            pass  # a pipe or a socket holds nothing
        elif self._rules.claim_room_for_copy(path, status.st_size):
            self._ledger.note_existing(path, "backed up")  # for an append too, since `file.truncate()` is not seen
        elif appending:
            self._ledger.note_existing(path, "appended")
        else:
            return False
        return True

    def _is_cache_or_allowed(self, path: str) -> bool:
        return self._places.is_free(path) or self._rules.is_cache(path)


def _verb_of_open(flags: int) -> Verb:
    if flags & os.O_TRUNC:
        return "overwrite"
    if flags & os.O_APPEND:
        return "append to"
    return "write to"
