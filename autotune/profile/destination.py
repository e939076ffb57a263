"""Making sure that a mistyped --out cannot destroy a file."""

import os
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.profile.file import load_profile


def refuse_to_replace_other_file(path: str | os.PathLike[str]) -> None:
    """Raise AutotuneError unless `path` is new, an empty file or a valid profile."""
    target = Path(os.path.expanduser(path))
    if os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(target):
        raise AutotuneError(f"{target} is a folder. Give --out a file's name, such as {Path(path, 'mine.yaml')}.")
    if not os.path.exists(target):
        return
    if not target.is_file():
        raise AutotuneError(f"{path} is not a regular file. Give --out a file's name.")
    if target.stat().st_size == 0:  # as mktemp leaves it
        return
    try:
        load_profile(target)
    except AutotuneError:
        raise AutotuneError(
            f"{path} exists and is not a valid profile, so it was left alone.\nGive --out another name, or delete it."
        ) from None


def check_writable(path: str) -> None:
    """Raise AutotuneError if `path` could not be written."""
    target = Path(path).expanduser()
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise AutotuneError(f"Cannot write {target}: {folder} is not a writable folder. Give --out another place.")
