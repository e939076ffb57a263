"""Stopping a guess before it changes a file, signals a process or talks to a server, and noting the files it reads."""

import contextlib
import errno
import functools
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from autotune import patches
from autotune.cache.place import USE_EVENT
from autotune.guess.sandbox.judge import Account, Judge, Rules
from autotune.guess.sandbox.monitor import Address, Channel
from autotune.imports import when_imported
from autotune.seccomp import Action, Call

Listener = Callable[[str, tuple[Any, ...]], None]

# Python's audit events, with how many of their first arguments are paths.
_ON_FILES: dict[str, tuple[Action, int]] = {
    "os.remove": ("remove", 1),
    "os.rmdir": ("remove", 1),
    "os.mkdir": ("mkdir", 1),
    "os.rename": ("rename", 2),
    "os.link": ("link", 2),
    "os.symlink": ("link", 2),
    "os.truncate": ("truncate", 1),
    "os.chmod": ("chmod", 1),
    "os.utime": ("date", 1),
}
_STARTS_A_PROGRAM = frozenset(("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.startfile"))
_NEVER = {
    "os.kill": "signals a process",
    "os.killpg": "signals a process",
    "os.fork": "starts a process",
    "os.exec": "starts a program",
    "os.chown": "changes a file's owner",
}
_WEB_CLIENTS = ("http.client", "urllib3.connection", "urllib3.util.connection")
# These raise no audit event for a request, so they count only where `follow_aiohttp` has been called.
_AIOHTTP = ("aiohttp.connector", "aiohappyeyeballs.impl")
_SAFE_REQUESTS = (b"GET ", b"HEAD ", b"CONNECT ")


class _Listening(threading.local):
    """Who hears of Python's audit events: one for this thread, or else one for the process."""

    listener: Listener | None = None


_listening = _Listening()


@functools.cache
def _add_hook() -> None:
    listening = _listening  # the hook outlives this module's globals

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (listener := listening.listener) is not None:
            listener(event, arguments)

    sys.addaudithook(hook)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """In this thread."""
    _add_hook()
    earlier, _listening.listener = _listening.listener, listener
    try:
        yield
    finally:
        _listening.listener = earlier


def listen_in_all_threads(listener: Listener | None) -> None:
    _add_hook()
    _Listening.listener = listener and staticmethod(listener)
    vars(_listening).clear()


def call_for(event: str, arguments: tuple[Any, ...]) -> Call | None:
    """Return the call on a file that an audit event stands for, if any."""
    action: Action
    if event == "open":
        action, count, flags = "open", 1, arguments[2]
    elif event in ("os.listdir", "os.scandir"):
        action, count, flags = "open", 1, getattr(os, "O_DIRECTORY", 0)
    elif event in _ON_FILES:
        (action, count), flags = _ON_FILES[event], 0
    else:
        return None
    if any(isinstance(path, int) for path in arguments[:count]):
        return None
    return Call(action, [os.path.abspath(os.fsdecode(path or os.curdir)) for path in arguments[:count]], flags)


class CallGuard:
    """One guesser's. Without a monitor, only the calls that Python itself makes are seen."""

    def __init__(self, monitor: Address | None) -> None:
        self._channel: Channel | None = None
        self._web_clients: tuple[str, ...] = _WEB_CLIENTS
        if monitor:
            with contextlib.suppress(OSError):
                self._channel = Channel(monitor)

    def start(self, rules: Rules) -> None:
        self._judge = Judge(rules)
        if self._channel:
            self._channel.ask(rules)

    def follow_aiohttp(self) -> None:
        """In a worker. fsspec reads through it, from S3 and Google's storage too."""

        def check(_session: Any, method: str, *_: Any, **options: Any) -> None:
            if method.upper() not in ("GET", "HEAD") or "Upgrade" in (options.get("headers") or ()):
                self.refuse("sends something to a server")
            self._allow_connections()

        when_imported("aiohttp.client", lambda module: patches.precede(module.ClientSession, "_request", check))
        self._web_clients += _AIOHTTP

    def end_batch(self, *, rests: bool = False) -> Account:
        own = self._judge.end_batch()
        if self._channel is None:
            return own
        account = self._channel.ask("rest" if rests else "end")
        account.refused = own.refused or account.refused
        return account

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == USE_EVENT:
            self._allow_store(os.path.join(os.path.abspath(arguments[0]), ""))
        if what := self._trace_left_by(event, arguments):
            self.refuse(what)
        if self._channel is None and (call := call_for(event, arguments)) and (error := self._judge.error_for(call)):
            raise OSError(error, os.strerror(error), call.paths[-1])

    def _allow_store(self, folder: str) -> None:
        if folder in self._judge.store_folders:
            return
        self._judge.store_folders += (folder,)
        if self._channel:
            with _asking:
                self._channel.ask(self._judge.store_folders)

    def refuse(self, what: str) -> None:
        """The error may be caught, so the batch is marked too."""
        self._judge.refuse(what)
        raise PermissionError(errno.EPERM, f"a batch that is loaded ahead may not do this: it {what}")

    def _trace_left_by(self, event: str, arguments: tuple[Any, ...]) -> str | None:
        if event == "open":
            is_update = isinstance(arguments[0], str | bytes | os.PathLike) and arguments[1] in ("r+", "rb+", "r+b")
            if not is_update:
                return None
            return f"writes to {os.fsdecode(arguments[0])}"
        if event in _STARTS_A_PROGRAM:
            if self._channel:
                return None
            return "starts a program"
        if event == "socket.__new__" and arguments[1] in (socket.AF_INET, socket.AF_INET6):
            return self._unless_for_the_web()
        if event == "socket.connect" and not isinstance(arguments[1], tuple):
            return "talks to another process"
        if event == "http.client.send" and not bytes(arguments[1][:8]).startswith(_SAFE_REQUESTS):
            return "sends something to a server"
        return _NEVER.get(event)

    def _unless_for_the_web(self) -> str | None:
        """Only HTTP says which requests change nothing."""
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if modules.isdisjoint(self._web_clients):
            return "opens a network connection"
        self._allow_connections()
        return None

    def _allow_connections(self) -> None:
        if self._channel:
            with _asking:
                self._channel.ask("connect")


_asking = threading.Lock()  # a dataset's own threads may connect at once
