"""Turning the interpreter's audit events into calls for the judge."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from autotune.search.guard.calls import CREATE_ONLY, WRITING, Action, Call, follows_links
from autotune.search.guard.commands import check_changes
from autotune.search.guard.judge import Judge
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.places import resolve, temp_folders
from autotune.search.guard.rules import ScriptRules
from autotune.search.guard.uploads import is_upload

_TWO_PATHS = ("os.rename", "os.link", "os.symlink", "_winapi.CopyFile2")
# About what it takes the witness to answer a call that the kernel holds.
HELD_SECONDS = 0.0003


class Cost(threading.local):
    """The time that guarding has added to this thread's changes to files."""

    seconds: float = 0


def watch(judge: Judge, ledger: Ledger, rules: ScriptRules, cost: Cost) -> None:
    handlers = _Events(judge, ledger, rules).handlers()
    held_seconds = HELD_SECONDS * ledger.scope.is_witnessed

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Every read and every `id()` passes here: they cost one look-up and at most one mask.
        if event not in handlers or (event == "open" and not arguments[2] & WRITING):
            return
        if ledger.is_own_file(arguments[0]) and (event not in _TWO_PATHS or ledger.is_own_file(arguments[1])):
            return
        began = time.thread_time()
        handlers[event](*arguments)
        cost.seconds += time.thread_time() - began + held_seconds

    sys.addaudithook(hook)
    if os.open in os.supports_dir_fd:
        _resolve_opens_relative_to_descriptors()


def _resolve_opens_relative_to_descriptors() -> None:
    """Give each write its full path, since the "open" event leaves `dir_fd` out."""
    original = os.open

    @functools.wraps(original)
    def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if dir_fd is not None and flags & WRITING and (folder := resolve(dir_fd)):
            path = os.path.join(folder, os.fsdecode(path))
        return original(path, flags, mode, dir_fd=dir_fd)

    os.open = open_descriptor
    os.supports_dir_fd.add(open_descriptor)


class _Events:
    """The audit events that can change a file. Each handler takes its event's arguments."""

    def __init__(self, judge: Judge, ledger: Ledger, rules: ScriptRules) -> None:
        self._judge = judge
        self._ledger = ledger
        self._rules = rules

    def handlers(self) -> dict[str, Callable[..., None]]:
        check, entry = self._check, functools.partial(resolve, follow=False)
        return {
            "open": self._open,
            "os.truncate": lambda file, _length: check("truncate", resolve(file)),
            "os.mkdir": lambda name, _mode, dir_fd: check("mkdir", entry(name, dir_fd)),
            "os.remove": lambda name, dir_fd: check("remove", entry(name, dir_fd)),
            "os.rmdir": lambda name, dir_fd: check("remove", entry(name, dir_fd)),
            "shutil.rmtree": lambda name, dir_fd=None: check("remove tree", entry(name, dir_fd)),
            "os.rename": lambda old, new, old_fd, new_fd: check("rename", entry(new, new_fd), entry(old, old_fd)),
            "os.link": self._link,
            "os.symlink": lambda _to, name, dir_fd: check("open", entry(name, dir_fd), flags=CREATE_ONLY),
            "os.chmod": lambda file, mode, dir_fd: check("chmod", resolve(file, dir_fd), mode=mode),
            "os.utime": self._utime,
            "os.chown": lambda file, _user, _group, dir_fd: check("chown", resolve(file, dir_fd)),
            "os.chflags": lambda file, *_: check("set attribute", resolve(file)),
            "os.setxattr": lambda file, *_: check("set attribute", resolve(file)),
            "os.removexattr": lambda file, *_: check("set attribute", resolve(file)),
            "_winapi.CopyFile2": lambda _old, new, _flags: check("open", resolve(new)),
            "tempfile.mkstemp": self._temporary,
            "tempfile.mkdtemp": self._temporary,
            "os.system": lambda line: self._run(os.fsdecode(line)),
            "subprocess.Popen": lambda _program, command, cwd, _environment: self._run(command, cwd),
            "os.posix_spawn": lambda _program, command, _environment: self._run(command),
            "os.exec": lambda _program, command, _environment: self._run(command),
        }

    def _check(self, action: Action, path: str | None, source: str | None = "", **numbers: int) -> None:
        if path is not None and source is not None:
            self._judge.check(Call(action, path, source, **numbers))

    def _open(self, file: Any, _mode: str | None, flags: int) -> None:
        if not isinstance(file, int):  # a descriptor was judged when it was opened
            self._check("open", resolve(file, follow=follows_links(flags)), flags=flags)

    def _link(self, old: Any, new: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        if (path := resolve(new, new_dir_fd, follow=False)) and not os.path.lexists(path):
            self._check("link", path, resolve(old, old_dir_fd))

    def _utime(self, file: Any, _times: Any, _ns: Any, dir_fd: int) -> None:
        if dir_fd < 0 and not isinstance(file, int):
            # `Path.touch` tries this call on every new name. Raising its error here spares the kernel a hold.
            os.lstat(file)
        self._check("date", resolve(file, dir_fd))

    def _temporary(self, name: Any) -> None:
        path = resolve(name, follow=False)
        if path and os.path.dirname(path) in temp_folders():
            self._check("temporary", path)
        elif path:
            self._rules.note_draft(path)

    def _run(self, command: Any, cwd: Any = None) -> None:
        line = command
        if not isinstance(command, str):
            command = [os.fsdecode(word) for word in command]
            line = " ".join(command)
        if is_upload(command):
            self._judge.stop(f"run `{line}`")
        if not self._ledger.scope.is_witnessed:  # what a program does is then seen, which beats reading its line
            check_changes(self._judge, command, os.fsdecode(cwd or os.getcwd()))
