"""Passing a descriptor over a connection.

In new Pythons, multiprocessing's own way waits for an answer, which a worker's reading thread would take.
"""

import contextlib
import socket
import sys
from collections.abc import Iterator
from typing import Any


def send_descriptor(connection: Any, descriptor: int) -> None:
    assert sys.platform != "win32"
    with _as_socket(connection) as channel:
        socket.send_fds(channel, [b"d"], [descriptor])


def receive_descriptor(connection: Any) -> int:
    assert sys.platform != "win32"
    with _as_socket(connection) as channel:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not message:
        raise EOFError
    if not descriptors:
        raise RuntimeError("received 0 items of ancdata")  # torch's words for having no descriptor left
    return descriptors[0]


@contextlib.contextmanager
def _as_socket(connection: Any) -> Iterator[socket.socket]:
    assert sys.platform != "win32"
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
        yield channel
