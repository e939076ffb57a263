"""Runs Python command lines in forks of a process that has imported torch, which is most of a short launch.

Usage: python server.py SOCKET MODULE...
"""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from importlib import import_module
from types import SimpleNamespace

from autotune.hook.start import start
from autotune.hook_environment import COMMAND_VARIABLE


def interpret(words):
    """As `python WORDS...` would, with the hook. Never returns."""
    code = 0
    try:
        sys.orig_argv, sys.argv = [sys.executable, *words], [words[0], *words[1 + (words[0] == "-c") :]]
        sys.path[0] = "" if words[0] == "-c" else os.path.dirname(os.path.abspath(words[0]))
        start()
        if words[0] == "-c":
            exec(words[1], vars(sys.modules["__main__"]).copy())
        else:
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


def fork(run):
    if not (pid := os.fork()):
        run()
    return SimpleNamespace(pid=pid, wait=lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def fork_the_reapers_command():
    """It must descend from the reaper, for the kernel's filter."""

    def popen(command, stdin):
        def run():
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            interpret(command[1:])

        subprocess.Popen = real
        return fork(run)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    real, subprocess.Popen = subprocess.Popen, popen


def become(streams, words, environment, folder):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment | ({COMMAND_VARIABLE: str(os.getpid())} if COMMAND_VARIABLE in environment else {}))
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if any(word.endswith("reaper.py") for word in words):
        fork_the_reapers_command()
    interpret(words)


def answer(connection):
    """Tell the pid, and then the exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection, connection.makefile("rw") as lines:
        order = json.loads(lines.readline())
        child = fork(lambda: (lines.close(), connection.close(), become(streams, *order)))
        for descriptor in streams:
            os.close(descriptor)
        print(child.pid, file=lines, flush=True)
        print(child.wait(), file=lines, flush=True)


def main(address, *modules):
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("listening", flush=True)
    for name in modules:
        import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                try:
                    listener.close()
                    answer(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
