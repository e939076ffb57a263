"""Turning the interpreter's audit events into questions for the policy."""

import functools
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from autotune.search.guard.commands import check_command, check_uploads
from autotune.search.guard.places import resolve
from autotune.search.guard.policy import Policy

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_TWO_PATHS = ("os.rename", "os.link", "os.symlink", "_winapi.CopyFile2")


def watch(policy: Policy) -> None:
    events, is_ours = _Events(policy), policy.ledger.is_own_file
    handlers: dict[str, Callable[..., None]] = {
        "open": events.open,
        "os.truncate": events.truncate,
        "os.mkdir": events.mkdir,
        "os.remove": events.remove,
        "os.rmdir": events.remove,
        "shutil.rmtree": events.remove_tree,
        "os.rename": events.rename,
        "os.link": events.link,
        "os.symlink": events.symlink,
        "os.chmod": events.chmod,
        "os.utime": events.utime,
        "os.chown": events.chown,
        "os.chflags": events.set_attribute,
        "os.setxattr": events.set_attribute,
        "os.removexattr": events.set_attribute,
        "_winapi.CopyFile2": events.copy,
        "tempfile.mkstemp": events.temporary,
        "tempfile.mkdtemp": events.temporary,
        "os.system": events.system,
        "subprocess.Popen": events.popen,
        "os.posix_spawn": events.execute,
        "os.exec": events.execute,
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Every read and every `id()` passes here: they cost one look-up and at most one mask.
        if event not in handlers or (event == "open" and not arguments[2] & _WRITING):
            return
        if is_ours(arguments[0]) and (event not in _TWO_PATHS or is_ours(arguments[1])):
            return
        if policy.scratch.takes(event, arguments):
            return
        try:
            handlers[event](*arguments)
        except OSError as error:
            # The script might catch an error and carry on without its log.
            path = resolve(arguments[0]) if isinstance(arguments[0], str | bytes | os.PathLike) else arguments[0]
            policy.stop(f"change {path}, which could not be backed up ({error})")

    sys.addaudithook(hook)
    if os.open in os.supports_dir_fd:
        _resolve_opens_relative_to_descriptors()


def _resolve_opens_relative_to_descriptors() -> None:
    """The "open" event leaves `dir_fd` out, so a write is given its full path instead."""
    original = os.open

    @functools.wraps(original)
    def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if dir_fd is not None and flags & _WRITING and (folder := resolve(dir_fd)):
            path = os.path.join(folder, os.fsdecode(path))
        return original(path, flags, mode, dir_fd=dir_fd)

    os.open = open_descriptor
    os.supports_dir_fd.add(open_descriptor)


class _Events:
    """One method an event, taking that event's arguments."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def open(self, file: Any, _mode: str | None, flags: int) -> None:
        # A descriptor was judged when it was opened.
        if isinstance(file, int) or (flags & os.O_EXCL and os.path.lexists(file)):
            return
        if path := resolve(file):
            appending = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
            self._policy.write(path, appending=appending, creating=bool(flags & os.O_CREAT))

    def truncate(self, file: Any, _length: int) -> None:
        if (path := resolve(file)) and self._policy.is_users(path):
            self._policy.write(path, creating=False)

    def copy(self, _source: Any, target: Any, _flags: int) -> None:
        if path := resolve(target):
            self._policy.write(path)

    def mkdir(self, folder: Any, _mode: int, dir_fd: int) -> None:
        if path := resolve(folder, dir_fd, follow=False):
            self._policy.make_folder(path)

    def remove(self, file: Any, dir_fd: int) -> None:
        if path := resolve(file, dir_fd, follow=False):
            self._policy.remove(path)

    def remove_tree(self, folder: Any, dir_fd: int | None = None) -> None:
        if path := resolve(folder, dir_fd, follow=False):
            self._policy.remove_tree(path)

    def rename(self, old: Any, new: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        source, target = resolve(old, old_dir_fd, follow=False), resolve(new, new_dir_fd, follow=False)
        if source and target:
            self._policy.rename(source, target)

    def link(self, old: Any, new: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        source, target = resolve(old, old_dir_fd), resolve(new, new_dir_fd, follow=False)
        if source and target and not os.path.lexists(target):
            self._policy.hard_link(source, target)

    def symlink(self, _destination: Any, link: Any, dir_fd: int) -> None:
        if (path := resolve(link, dir_fd, follow=False)) and not os.path.lexists(path):
            self._policy.write(path)

    def chmod(self, file: Any, mode: int, dir_fd: int) -> None:
        path = resolve(file, dir_fd)
        if path and os.path.exists(path) and stat.S_IMODE(os.stat(path).st_mode) != stat.S_IMODE(mode):
            self._policy.change_metadata(path)

    def utime(self, file: Any, _times: Any, _ns: Any, dir_fd: int) -> None:
        # A folder's time changes with every file made in it, so it is not kept.
        if (path := resolve(file, dir_fd)) and not os.path.isdir(path):
            self._policy.change_metadata(path)

    def chown(self, file: Any, _user: int, _group: int, dir_fd: int) -> None:
        if path := resolve(file, dir_fd):
            self._policy.change_metadata(path, restorable=False)

    def set_attribute(self, file: Any, *_details: Any) -> None:
        # `shutil.copy2` sets these on the config or log that it has just overwritten.
        if (path := resolve(file)) and self._policy.ledger.find(path) is None:
            self._policy.change_metadata(path, restorable=False)

    def temporary(self, name: Any) -> None:
        if path := resolve(name, follow=False):
            self._policy.temporary(path)

    def system(self, command: Any) -> None:
        self.popen(None, os.fsdecode(command), None, None)

    def popen(self, _executable: Any, arguments: Any, cwd: Any, _environment: Any) -> None:
        if self._policy.ledger.scope.is_witnessed:  # what a program does is then seen, which beats reading its line
            check_uploads(self._policy, arguments)
            return
        command = arguments if isinstance(arguments, str) else [os.fsdecode(argument) for argument in arguments]
        check_command(self._policy, command, os.fsdecode(cwd or os.getcwd()))

    def execute(self, executable: Any, arguments: Any, environment: Any) -> None:
        self.popen(executable, arguments, None, environment)
