"""The process to which Linux shows a guess's calls on files before they happen, those of native code too.

It is a process of its own because native code may keep the GIL while its call is held.
"""

import contextlib
import ctypes
import os
import pickle
import re
import select
import socket
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from autotune import seccomp
from autotune.guess.sandbox.judge import Account, Judge, Rules

_SET_PTRACER = 0x59616D61
_PARENT_CHECK_SECONDS = 1.0
_MAIN = "import sys; sys.path.append(sys.argv[1]); from autotune.guess.sandbox.monitor import main; main()"
_THROUGH_PROC = re.compile(r"/proc/\d+/(cwd|fd/\d+)")


@dataclass(frozen=True)
class Address:
    """Where a monitor listens."""

    name: bytes
    pid: int


class Monitor:
    """The trainer's side. The process ends within a second of the trainer, and so can still tidy up after a guess."""

    def __init__(self) -> None:
        assert sys.platform == "linux"
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(name := b"\0autotune-" + os.urandom(12).hex().encode())
            server.listen(128)
            command = [sys.executable, "-I", "-S", "-B", "-c", _MAIN, str(Path(__file__).parents[3]), str(os.getpid())]
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, stdin=server.fileno(), cwd="/", start_new_session=True, **quiet)
        self.address = Address(name, self._process.pid)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None


class Channel:
    """A guesser's side. It binds the thread that makes it, and all that this thread starts, for good."""

    def __init__(self, address: Address) -> None:
        assert sys.platform == "linux"
        ctypes.CDLL(None).prctl(_SET_PTRACER, *map(ctypes.c_ulong, (address.pid, 0, 0, 0)))
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(None)
            link.connect(address.name)
            if not link.recv(1):
                raise PermissionError("the monitor may not read this process's calls")
            listener = seccomp.filter_this_thread(with_reads=True)
            socket.send_fds(link, [b"l"], [listener])
            os.close(listener)
            self._connection = Connection(link.detach())
        self._notices = select.poll()
        self._notices.register(self._connection, select.POLLIN)
        self._has_calls = False

    def ask(self, order: Rules | tuple[str, ...] | str) -> Account:
        """Rules start the judging, and "rest" ends it. "connect" allows sockets, and "end" ends a batch.

        A tuple has the folders of the cache's stores.
        """
        if order == "end" and not (self._has_calls or self._notices.poll(0)):
            return Account()
        self._connection.send(order)
        while not isinstance(account := pickle.loads(self._connection.recv_bytes()), Account):
            self._has_calls = True
        self._has_calls &= order != "end"
        return account


def main() -> None:
    """It is told its parent, which may have ended before this runs."""
    parent, server = int(sys.argv[2]), socket.socket(fileno=0)
    while os.getppid() == parent:
        if select.select([server], [], [], _PARENT_CHECK_SECONDS)[0]:
            threading.Thread(target=_serve, args=(server.accept()[0],), daemon=True).start()


def _serve(link: socket.socket) -> None:
    assert sys.platform == "linux"
    with link, contextlib.suppress(OSError, EOFError, IndexError):
        pid, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.geteuid():
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
            link.send(b"y")
            listener = socket.recv_fds(link, 1, 1)[1][0]
            with Connection(link.detach()) as connection, contextlib.closing(_Client(listener)) as client:
                client.serve(connection)


class _Client:
    """One guesser, as the monitor sees it."""

    def __init__(self, listener: int) -> None:
        self._listener = listener
        self._judge: Judge | None = None

    def serve(self, connection: Any) -> None:
        """A batch's first call is announced before it goes on, so one without any needs no round trip."""
        assert sys.platform == "linux"
        poll, is_announced = select.poll(), False
        for descriptor in (self._listener, connection.fileno()):
            poll.register(descriptor, select.POLLIN)
        while True:
            for descriptor, events in poll.poll():
                if descriptor != self._listener:
                    connection.send(self._obey(order := connection.recv()))
                    is_announced &= order != "end"
                elif events & select.POLLIN:
                    if not is_announced:
                        connection.send(None)
                        is_announced = True
                    seccomp.answer_one(self._listener, self._error_for, self._on_unreadable)
                else:
                    return

    def _obey(self, order: Rules | tuple[str, ...] | str) -> Account:
        judge = self._judge
        if isinstance(order, Rules):
            self._judge = Judge(order)
        elif judge and isinstance(order, tuple):
            judge.store_folders = order
        elif judge and order == "connect":
            judge.may_connect = True
        elif judge:
            self._judge = None if order == "rest" else judge
            return judge.end_batch()
        return Account()

    def _error_for(self, call: seccomp.Call) -> int:
        if self._judge is None:
            return 0
        return self._judge.error_for(call._replace(paths=list(map(_resolved, call.paths))))

    def _on_unreadable(self, _thread: int) -> None:
        if self._judge:
            self._judge.refuse("runs a program whose calls cannot be read")

    def close(self) -> None:
        if self._judge:
            self._judge.end_batch()
        os.close(self._listener)


def _resolved(path: str) -> str:
    if start := _THROUGH_PROC.match(path):
        with contextlib.suppress(OSError):
            path = os.readlink(start[0]) + path[start.end() :]
    if ".." in path:
        return path
    return os.path.normpath(path)
