"""Where stores lie, and their removal. This file is also the janitor's program, so it imports nothing of ours.

Each process that uses a folder holds a shared lock on it. Whoever gets that lock alone removes the folder: the last
process as it exits, or else the janitor, or else the next run.
"""

import contextlib
import functools
import io
import multiprocessing.util
import operator
import os
import re
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

if sys.platform != "win32":
    import fcntl

OFF_VARIABLE, DIRECTORY_VARIABLE = "AUTOTUNE_NO_CACHE", "AUTOTUNE_CACHE_DIR"
FORMAT = 1
# The sandbox and the file guard let these through: a folder of ours, or a file of ours in it.
_OUR_PATH = re.compile(
    r"[/\\]autotune-cache-\d+([/\\](shared|process|format)-\d+([/\\](lock|janitor-\d+|\w+\.(entries|index)))?)?$"
)
_LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}
_USUAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_MOST_RESERVE_BYTES = 20e9
_POLL_SECONDS = 0.1
_TRIES = 5


def shared_folder(*, may_use_ram: bool) -> Path:
    """Return the folder that all of this user's processes on the node share. Raise OSError if there can be none."""
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return lasting_folder(directory)
    folder = _root(may_use_ram) / f"shared-{FORMAT}"
    if not (folder.exists() and _is_starting()):
        _hold(folder, os.getpid(), _command())
    return folder


def may_be_filled() -> bool:
    """Return whether an earlier run, or another process of this command, may have kept something."""
    marks = (_root_in(place) / f"shared-{FORMAT}" / f"janitor-{_command()}" for place in _places())
    return bool(os.environ.get(DIRECTORY_VARIABLE)) or any(map(os.path.exists, marks))


def own_folder() -> Path:
    """Return a folder that lasts as long as this process."""
    folder = _root(may_use_ram=True) / f"process-{os.getpid()}"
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
            for folder in [*root.glob("shared-*"), *root.glob("process-*")]:
                with contextlib.suppress(OSError), _lock_of(folder) as lock:
                    _remove_if_alone(folder, lock)


def free_and_reserve(folder: str) -> tuple[float, float]:
    """Return the bytes that its disk has free, and those that must stay so."""
    try:
        total, _, free = shutil.disk_usage(folder)
    except OSError:
        return 0, 0
    return free, min(total / 10, _MOST_RESERVE_BYTES)


def is_of_a_store(path: str) -> bool:
    return _OUR_PATH.search(path) is not None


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


def _lock_of(folder: Path) -> io.FileIO:
    return io.FileIO(os.open(folder / "lock", os.O_RDONLY | os.O_CREAT, 0o600))


@functools.cache
def _hold(folder: Path, _pid: int, command: int) -> None:
    """Use the folder until this process ends. It stays while `command` runs, for the later processes of a sweep."""
    if "AUTOTUNE_LIVE" not in os.environ:  # `autotune run` has
        sweep()
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):  # its last user is removing it
            _made_private(folder.parent)
            folder.mkdir(exist_ok=True)
            lock = _lock_of(folder)
            if sys.platform != "win32":
                fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_nlink:
                # Unlike atexit, this also runs in a rank that multiprocessing has started.
                multiprocessing.util.Finalize(None, _let_go, (folder, lock, command), exitpriority=-1)
                _start_janitor(folder, command)
                return
            lock.close()
    raise OSError(f"{folder} keeps being removed")


def _let_go(folder: Path, lock: io.FileIO, command: int) -> None:
    with contextlib.suppress(OSError), lock:
        if command == os.getpid() or sys.platform == "win32":
            _remove_if_alone(folder, lock)


def _remove_if_alone(folder: Path, lock: io.FileIO, *, waits: bool = False) -> None:
    """Raise OSError if it is in use."""
    if sys.platform == "win32":
        lock.close()
        os.remove(folder / "lock")  # which fails while anyone has it open
    else:
        fcntl.flock(lock, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(lock.fileno()).st_nlink:  # a folder of that name is a newer one
            return
    for file in sorted(folder.iterdir(), key=lambda one: one.name == "lock"):
        file.unlink(missing_ok=True)
    folder.rmdir()
    folder.parent.rmdir()


def _start_janitor(folder: Path, command: int) -> None:
    """Through a shell, so that it is no child of the job. A search sweeps up after its own launches."""
    if sys.platform == "win32" or "AUTOTUNE_LAUNCH" in os.environ:
        return
    with contextlib.suppress(OSError):
        (folder / f"janitor-{command}").touch(exist_ok=False)
        words = ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-I", "-S", "-B", __file__, str(folder)]
        if command != os.getpid():  # which has no lock of its own
            words.append(str(command))
        nowhere = subprocess.DEVNULL
        subprocess.run(words, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)


def _be_janitor(folder: Path, commands: list[int]) -> None:
    assert sys.platform != "win32"
    with _lock_of(folder) as lock:
        for command in commands:
            fcntl.flock(lock, fcntl.LOCK_SH)
            with contextlib.suppress(OSError):
                while True:
                    os.kill(command, 0)
                    time.sleep(_POLL_SECONDS)
        try:  # one janitor is enough to wait for the jobs that go on
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return
        _remove_if_alone(folder, lock, waits=True)


if __name__ == "__main__":
    _be_janitor(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
