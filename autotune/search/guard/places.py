"""Resolving paths, and the places where nothing of the user's lives."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from autotune.cache.place import USE_EVENT
from autotune.cache.place import roots as store_roots

_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_METRICS_CACHE",
    "HF_EVALUATE_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_HOME",
    "TRITON_CACHE_DIR",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
)
_LOADING_CODE = "torch.utils.data._utils.fetch"
_CACHING_CODE = (
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
    "evaluate",
    "datasets.load",
    "datasets.builder",
    "datasets.arrow_dataset",
    "transformers.dynamic_module_utils",
    "torch.hub",
    "torch._inductor",
    "torch._dynamo",
    "torch._functorch",
    "torch.utils.cpp_extension",
    "triton",
    "matplotlib.font_manager",
    "numba",
)
_HOME_CACHES = (".triton", ".nv", ".cupy", ".matplotlib", ".config/matplotlib", ".clearml", ".cometml-runs")
_XDG_CACHES = ("autotune", "huggingface", "torch", "torch_extensions", "triton", "matplotlib", "fontconfig", "wandb")
_PROGRAM_FOLDER_VARIABLES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "APPDATA", "LOCALAPPDATA")


class Scope(NamedTuple):
    """What a search's guard is told. Paths are resolved."""

    watched: Sequence[str] = ()  # the working folder, and what the command names
    allowed: Sequence[str] = ()
    is_witnessed: bool = False  # the kernel shows every change
    keeps_additions: bool = False  # outside `watched`, where a build function may prepare its data once

    def lets_add_to(self, path: str) -> bool:
        return self.keeps_additions and not is_inside(path, self.watched)


def resolve(path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str | None:
    """Return the real, absolute path, or None for a stream or a device. `follow` concerns the last part only."""
    if isinstance(path, int):
        return _path_of_descriptor(path)
    name = os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        name = os.path.join(_path_of_descriptor(dir_fd) or "", name)
    if name in ("/dev/stdout", "/dev/stderr", os.devnull) or name.startswith("\\\\.\\") or "\0" in name:
        return None
    folder, last = os.path.split(name.rstrip("/" + os.sep) or name)
    if last in ("", ".", "..") or (follow and (sys.platform != "linux" or os.path.islink(os.path.join(folder, last)))):
        return os.path.realpath(name)
    return os.path.join(_real_folder(folder or os.curdir), last)


def _real_folder(folder: str) -> str:
    """Return its real path. Linux tells it in three calls, where `realpath` takes one for each part."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it may not exist yet
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            try:
                return os.readlink(f"/proc/self/fd/{descriptor}")
            finally:
                os.close(descriptor)
    return os.path.realpath(folder)


def _path_of_descriptor(descriptor: int) -> str | None:
    path = ""
    try:
        if sys.platform == "linux":
            path = os.readlink(f"/proc/self/fd/{descriptor}")
        elif sys.platform == "darwin":
            import fcntl

            path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    except OSError:
        return None
    if not os.path.isabs(path):  # a pipe or a socket
        return None
    return path


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def is_folder(path: str) -> bool:
    """Return whether it is a folder, and no link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def tree(top: str) -> list[str]:
    """Return the path and all below it, each folder before its contents."""
    return [top, *(os.path.join(parent, name) for parent, folders, files in os.walk(top) for name in folders + files)]


def is_inside(path: str, folders: Iterable[str]) -> bool:
    return (os.path.normcase(path) + os.sep).startswith(_prefixes(*folders))


@functools.lru_cache(8)  # small, or it would pass for memory that loading keeps
def _prefixes(*folders: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.normcase(folder), "") for folder in folders)


def lineage(path: str) -> Iterator[str]:
    """Yield the path and each folder above it, short of the root."""
    while path != (parent := os.path.dirname(path)):
        yield path
        path = parent


def paths_named_by(words: Iterable[str]) -> list[str]:
    """Return the paths, made or not, in words such as `--out=DIR`, `trainer.dir=DIR` and a line for the shell."""
    parts = [part for word in words for part in (word, word.partition("=")[2], *re.split(r"[\s=,;'\"<>|&]+", word))]
    paths = [os.path.expanduser(part) for part in parts if part]
    named = [path for path in paths if os.path.exists(path) or (os.path.isabs(path) and " " not in path)]
    return [path for path in dict.fromkeys(map(os.path.realpath, named)) if path != os.path.dirname(path)]


def called_from(*packages: str) -> bool:
    """Return whether one of these modules, or a module below one, is on this thread's stack."""
    prefixes = tuple(package + "." for package in packages)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            return True
        frame = frame.f_back
    return False


def is_loading() -> bool:
    """Return whether this thread is loading a sample."""
    return called_from(_LOADING_CODE)


def temp_folders() -> frozenset[str]:
    return _real_paths(*map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp", "/dev/shm")


@functools.lru_cache
def _real_paths(*folders: str | None) -> frozenset[str]:
    return frozenset(os.path.realpath(folder) for folder in folders if folder)


def moved_caches() -> list[str]:
    # Read each time: scripts and libraries set these variables as they start.
    return [os.path.realpath(os.path.expanduser(os.environ[name])) for name in _CACHE_VARIABLES if os.environ.get(name)]


def default_caches() -> list[str]:
    home = os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    folders = [os.path.join(home, name) for name in _HOME_CACHES] + [os.path.join(cache, name) for name in _XDG_CACHES]
    return [os.path.realpath(folder) for folder in folders]


class Places:
    """Tells the user's places from those of autotune, of libraries and of the system."""

    def __init__(self, scope: Scope, own_folders: Iterable[str | os.PathLike[str]]) -> None:
        self.watched = list(scope.watched) or [os.getcwd()]
        self._own = list(map(os.path.realpath, own_folders))
        self.unguarded = [*self._own, *scope.allowed]
        self._stores = store_roots()
        # A project kept inside a library's cache is still the user's.
        self._caches = [folder for folder in default_caches() if not is_inside(self.watched[0], [folder])]

    def is_free(self, path: str) -> bool:
        """Return whether a launch may write there without a record."""
        if is_inside(path, self.unguarded) or "__pycache__" in path.split(os.sep) or f"{os.sep}torchinductor_" in path:
            return True
        if is_inside(path, self._stores):
            return True
        if path.startswith("/dev/shm/"):
            # Shared memory is anonymous files at the top; people also keep datasets and outputs there.
            return os.path.basename(path).startswith(("torch_", "psm_", "pym-", "sem.", "nccl-"))
        # `git diff` refreshes the index, and an old one put back would unstage what the user added meanwhile.
        if path.endswith((f".git{os.sep}index", f".git{os.sep}index.lock")):
            return True
        return path.startswith(("/dev/", "/proc/", "/sys/")) or is_inside(path, self._caches)

    def announce_own(self) -> None:
        """Tell a guesser's sandbox, which would refuse the guard its records and its word to the supervisor."""
        for folder in self._own:
            sys.audit(USE_EVENT, folder)

    def leads_to_free(self, folder: str) -> bool:
        return any(is_inside(free, [folder]) for free in (*self.unguarded, *self._caches, *moved_caches()))

    def cache_being_filled(self, path: str) -> list[str]:
        """Return the parts of a moved cache that a library is writing. The rest may be a general scratch disk."""
        if called_from("autotune.cache"):  # the script has moved its temp folder
            return [root for root in store_roots() if is_inside(path, [root])]
        if not called_from(*_CACHING_CODE):
            return []
        roots = [root for root in moved_caches() if is_inside(path, [root])]
        if not roots:
            return []
        root = max(roots, key=len)
        part = os.path.join(root, path[len(root) + 1 :].split(os.sep)[0])
        if path == root or any(is_inside(watched, [part]) for watched in self.watched):
            return [path]
        return [part, os.path.join(root, "xet")]  # where the Hub's downloader works, all in native code

    def is_for_programs(self, path: str) -> bool:
        """Return whether libraries keep caches and settings there, and nothing that the user named is closer."""
        home = os.path.realpath(os.path.expanduser("~"))
        named = filter(None, map(os.environ.get, _PROGRAM_FOLDER_VARIABLES))
        folders = {*map(os.path.realpath, named), *moved_caches(), os.path.join(home, "Library")}
        for folder in lineage(path):
            if folder in self.watched:
                return False
            if folder in folders or (os.path.dirname(folder) == home and os.path.basename(folder).startswith(".")):
                return True
        return False
