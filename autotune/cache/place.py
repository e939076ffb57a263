"""Where stores lie, and their removal. This file is also the janitor's program, so it imports nothing of ours.

Each process that uses a folder holds a shared lock on its job's mark in it. Whoever finds no mark held removes the
folder: the last process as it exits, or else its job's janitor, or else the next run. A janitor ends with its own job.
"""

import contextlib
import functools
import io
import multiprocessing.util
import operator
import os
import re
import select
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

OFF_VARIABLE, DIRECTORY_VARIABLE = "AUTOTUNE_NO_CACHE", "AUTOTUNE_CACHE_DIR"
FORMAT = 1
# An audit event: this process is about to use the files in this folder, which are ours.
USE_EVENT = "autotune.store"
_LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}
_USUAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_MOST_RESERVE_BYTES = 20e9
_POLL_SECONDS = 0.1
_TRIES = 5


def shared_folder(*, may_use_ram: bool) -> Path:
    """Return the folder that all of this user's processes on the node share. Raise OSError if there can be none."""
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return lasting_folder(directory)
    folder = _root(may_use_ram) / f"node-{FORMAT}"
    if not (folder.exists() and _is_starting()):
        _hold(folder, os.getpid(), _command())
    return folder


def roots() -> list[str]:
    """Return every folder in which this process may keep a store. Nothing of the user's is in them."""
    places = filter(None, [*_places(), os.environ.get(DIRECTORY_VARIABLE)])
    return [str(_root_in(os.path.realpath(one))) for one in places]


def may_be_filled() -> bool:
    """Return whether an earlier run, or another process of this command, may have kept something."""
    marks = (_root_in(place) / f"node-{FORMAT}" / f"job-{_command()}" for place in _places())
    return bool(os.environ.get(DIRECTORY_VARIABLE)) or any(map(os.path.exists, marks))


def own_folder() -> Path:
    """Return a folder that lasts as long as this process."""
    folder = _root(may_use_ram=True) / f"own-{os.getpid()}"
    _hold(folder, os.getpid(), os.getpid())
    return folder


def lasting_folder(directory: str) -> Path:
    os.makedirs(directory, exist_ok=True)
    folder = _made_private(_root_in(directory)) / f"format-{FORMAT}"
    folder.mkdir(exist_ok=True)
    return folder


def sweep() -> None:
    """Remove what killed runs have left."""
    for root in map(_root_in, _places()):
        with contextlib.suppress(OSError):
            _check_private(root)
            for folder in [*root.glob("node-*"), *root.glob("own-*")]:
                with contextlib.suppress(OSError):
                    _remove_if_unused(folder)


def free_and_reserve(folder: str) -> tuple[float, float]:
    """Return the bytes that its disk has free, and those that must stay so."""
    try:
        total, _, free = shutil.disk_usage(folder)
    except OSError:
        return 0, 0
    return free, min(total / 10, _MOST_RESERVE_BYTES)


def file_system_of(path: str | Path) -> str | None:
    """Return its type, which only Linux tells."""
    if sys.platform != "linux":
        return None
    mounts = Path("/proc/self/mounts").read_text(errors="replace")
    real, kind, longest = Path(path).resolve(), "unknown", ""
    for escaped, name in re.findall(r"^\S+ (\S+) (\S+) ", mounts, re.MULTILINE):
        point = escaped.replace(r"\040", " ")
        if real.is_relative_to(point) and len(point) >= len(longest):
            kind, longest = name, point
    return kind


def _command() -> int:
    return int(os.environ.get("AUTOTUNE_COMMAND", os.getpid()))


def _is_starting() -> bool:
    """Whether a worker is still importing what its parent has, and so may start nothing."""
    process = multiprocessing.current_process()
    return process.name == "autotune" or hasattr(process, "_inheriting")


def _places() -> list[str]:
    named = filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    return [os.path.abspath(one) for one in dict.fromkeys([*named, *_USUAL_PLACES]) if os.path.isdir(one)]


def _root(may_use_ram: bool) -> Path:
    kinds = {place: file_system_of(place) for place in _places()}
    usable = [place for place, kind in kinds.items() if kind is None or kind in _LOCAL_DISKS]
    if may_use_ram:
        usable += [place for place, kind in kinds.items() if kind == "tmpfs"]
    usable.sort(key=lambda place: operator.le(*free_and_reserve(place)))  # those without room last
    failure = OSError("no temporary folder is on a local disk")
    for place in usable:
        try:
            return _made_private(_root_in(place))
        except OSError as error:
            failure = error
    raise failure


def _root_in(place: str) -> Path:
    if sys.platform == "win32":  # its temporary folder is the user's own
        return Path(place, "autotune-cache-0")
    return Path(place, f"autotune-cache-{os.geteuid()}")


def _made_private(root: Path) -> Path:
    sys.audit(USE_EVENT, str(root))
    with contextlib.suppress(FileExistsError):
        root.mkdir(0o700)
    _check_private(root)
    return root


def _check_private(root: Path) -> None:
    """Entries are pickles, so whoever can write them can run code in the job."""
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise OSError(f"{root} is a link or a file, not a folder")
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise OSError(f"{root} is another user's, or open to others")


def _locked(path: Path, *, is_shared: bool = False, waits: bool = True) -> io.FileIO:
    """Return the file, open. On Windows that is the lock, as an open file cannot be removed."""
    file = io.FileIO(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
    if sys.platform == "win32":
        return file
    with contextlib.ExitStack() as on_error:
        on_error.enter_context(file)
        fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | (0 if waits else fcntl.LOCK_NB))
        if not os.fstat(file.fileno()).st_nlink:
            raise FileNotFoundError(f"{path} has been removed")
        on_error.pop_all()
    return file


@contextlib.contextmanager
def _undisturbed(folder: Path, *, waits: bool = True) -> Iterator[None]:
    """Around joining a folder, and around removing it."""
    if sys.platform == "win32":
        yield
        return
    with _locked(folder / "lock", waits=waits) as lock:
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # another thread may have forked meanwhile


@functools.cache
def _hold(folder: Path, _pid: int, command: int) -> None:
    """Use the folder until this process ends. It stays while `command` runs, for the later processes of a sweep."""
    if "AUTOTUNE_LIVE" not in os.environ:  # `autotune run` has
        sweep()
    mark = folder / f"job-{command}"
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):  # its last user is removing it
            _made_private(folder.parent)
            folder.mkdir(exist_ok=True)
            with _undisturbed(folder):
                is_first, held = not mark.exists(), _locked(mark, is_shared=True)
            # Unlike atexit, this also runs in a rank that multiprocessing has started.
            multiprocessing.util.Finalize(None, _let_go, (folder, held, command), exitpriority=-1)
            if is_first:
                _start_janitor(mark, command)
            return
    raise OSError(f"{folder} keeps being removed")


def _let_go(folder: Path, held: io.FileIO, command: int) -> None:
    held.close()
    if command == os.getpid() or sys.platform == "win32":
        with contextlib.suppress(OSError):
            _remove_if_unused(folder)


def _remove_if_unused(folder: Path, *, waits: bool = False) -> None:
    """Raise OSError if it is in use."""
    with _undisturbed(folder, waits=waits):
        for mark in folder.glob("job-*"):
            _locked(mark, waits=False).close()
            mark.unlink()
        for file in sorted(folder.iterdir(), key=lambda one: one.name == "lock"):
            file.unlink(missing_ok=True)
        folder.rmdir()
    folder.parent.rmdir()


def _start_janitor(mark: Path, command: int) -> None:
    """Through a shell, so that it is no child of the job. A search sweeps up after its own launches."""
    if sys.platform == "win32" or "AUTOTUNE_LAUNCH" in os.environ:
        return
    words = ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-I", "-S", "-B", __file__, str(mark)]
    if command != os.getpid():  # which has no lock of its own
        words.append(str(command))
    nowhere = subprocess.DEVNULL
    with contextlib.suppress(OSError):
        subprocess.run(words, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)


def _be_janitor(mark: Path, commands: list[int]) -> None:
    for command in commands:
        with _locked(mark, is_shared=True):
            _wait_for(command)
    with contextlib.suppress(FileNotFoundError):  # the job has found its mark free, and removed it
        _locked(mark).close()  # once the job's workers have ended too
    _remove_if_unused(mark.parent, waits=True)


def _wait_for(pid: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # an old kernel, or a Python that was built for one
            select.select([os.pidfd_open(pid)], [], [])
            return
    with contextlib.suppress(OSError):
        while True:
            os.kill(pid, 0)
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    _be_janitor(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
