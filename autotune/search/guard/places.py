"""Resolving paths, and the places where nothing of the user's lives."""

import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_HOME",
    "TRITON_CACHE_DIR",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
)
_CACHING_CODE = (
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
    "datasets.load",
    "datasets.builder",
    "datasets.arrow_dataset",
    "transformers.dynamic_module_utils",
    "torch.hub",
    "torch._inductor",
    "torch._dynamo.package",
    "torch.utils.cpp_extension",
    "triton",
    "matplotlib.font_manager",
    "numba",
)
_HOME_CACHES = (".triton", ".nv", ".cupy", ".matplotlib", ".config/matplotlib", ".clearml", ".cometml-runs")
_XDG_CACHES = ("huggingface", "torch", "torch_extensions", "triton", "matplotlib", "fontconfig", "wandb")


def resolve(path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str | None:
    """The real, absolute path; None for a descriptor that has none. `follow` concerns the last part only."""
    if isinstance(path, int):
        return _path_of_descriptor(path)
    name = os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        name = os.path.join(_path_of_descriptor(dir_fd) or "", name)
    if name in ("/dev/stdout", "/dev/stderr", os.devnull) or name.startswith("\\\\.\\") or "\0" in name:
        return None
    folder, last = os.path.split(name.rstrip("/" + os.sep) or name)
    if follow or last in ("", ".", ".."):
        return os.path.realpath(name)
    return os.path.join(os.path.realpath(folder), last)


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
    return path if os.path.isabs(path) else None


def is_inside(path: str, folders: Iterable[str]) -> bool:
    path = os.path.normcase(path) + os.sep
    return any(path.startswith(os.path.join(os.path.normcase(folder), "")) for folder in folders)


def called_from(*packages: str) -> bool:
    """Whether one of these modules, or a module below one, is on this thread's stack."""
    prefixes = tuple(package + "." for package in packages)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            return True
        frame = frame.f_back
    return False


def temp_folders() -> set[str]:
    named = [os.environ.get(variable) for variable in ("TMPDIR", "TEMP", "TMP")]
    return {os.path.realpath(folder) for folder in [*named, "/tmp", "/var/tmp", "/dev/shm"] if folder}


def moved_caches() -> list[str]:
    # Read each time: scripts and libraries set these variables as they start.
    return [os.path.realpath(os.path.expanduser(os.environ[name])) for name in _CACHE_VARIABLES if os.environ.get(name)]


def default_caches() -> list[str]:
    home = os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    folders = [os.path.join(home, name) for name in _HOME_CACHES] + [os.path.join(cache, name) for name in _XDG_CACHES]
    return [os.path.realpath(folder) for folder in folders]


class FreePlaces:
    """Where a launch may write without a record."""

    def __init__(self, own_folders: Iterable[str]) -> None:
        self.own_folders = [os.path.realpath(folder) for folder in own_folders]
        # A project kept inside a library's cache is still the user's.
        self.caches = [folder for folder in default_caches() if not is_inside(os.getcwd(), [folder])]

    def __contains__(self, path: str) -> bool:
        if is_inside(path, self.own_folders) or "__pycache__" in path.split(os.sep):
            return True
        if path.startswith("/dev/shm/"):
            # Shared memory is anonymous files at the top; people also keep datasets and outputs there.
            return os.path.basename(path).startswith(("torch_", "psm_", "pym-", "sem.", "nccl-"))
        if path.startswith(("/dev/", "/proc/", "/sys/")) or is_inside(path, self.caches):
            return True
        if f"{os.sep}torchinductor_" in path and called_from("torch._inductor", "triton"):
            return True
        # A moved cache may be a general scratch disk, so there only the libraries' own writes are free.
        return is_inside(path, moved_caches()) and called_from(*_CACHING_CODE)
