"""Starting Python in a fork of the server. As a script, it is the `autotune` command with its launches made so."""

import contextlib
import json
import os
import runpy
import select
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

from autotune.hook_environment import hooked_environment

ADDRESS_VARIABLE = "TESTS_FORK_SERVER"


@contextlib.contextmanager
def serving(*modules, **variables):
    """Yields the address. Its environment has the hook, since a search looks at that of each Python."""
    environment = hooked_environment(os.environ) | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"} | variables
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).with_name("server.py"), f"{folder}/socket", *modules]
        with subprocess.Popen(command, env=environment, cwd=folder, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline()
                yield f"{folder}/socket"
            finally:
                server.kill()


class Forked:
    """As much of `Popen` as a launch uses."""

    def __init__(self, command, env, *, stdin=0, stdout=1, stderr=2, cwd=".", address=None, start_new_session=True):
        assert command[0] == sys.executable
        with contextlib.ExitStack() as ours, socket.socket(socket.AF_UNIX) as connection:
            if stdin == subprocess.PIPE:
                stdin, writing = os.pipe()
                self.stdin = os.fdopen(writing, "wb")
                ours.callback(os.close, stdin)
            output = stdout if isinstance(stdout, int) else stdout.fileno()
            connection.connect(address or os.environ[ADDRESS_VARIABLE])
            socket.send_fds(connection, [b"s"], [stdin, output, output if stderr == subprocess.STDOUT else stderr])
            connection.sendall(json.dumps([command[1:], dict(env), os.path.abspath(cwd)]).encode() + b"\n")
            self._answers = connection.makefile("rb", buffering=0)
        self.pid, self._code = int(self._answers.readline()), None
        self._asking = threading.RLock()

    def poll(self):
        with self._asking:
            return self.wait() if self._answers.closed or select.select([self._answers], [], [], 0)[0] else None

    def wait(self):
        with self._asking:
            if self._code is None:
                self._code = int(self._answers.readline())
                self._answers.close()
            return self._code


SUBPROCESS = SimpleNamespace(**vars(subprocess) | {"Popen": Forked})

if __name__ == "__main__":
    from autotune.search.launch import launch

    launch.subprocess = SUBPROCESS
    os.execve = lambda _, command, environment: sys.exit(Forked(command, environment).wait())
    runpy.run_module("autotune", run_name="__main__", alter_sys=True)
