"""Reading a small file of the user's, and writing one so that a crash leaves either the old content or the new."""

import contextlib
import os
import stat
import uuid
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.units import MB


def read_small_file(path: Path, what: str, most_megabytes: int, *, if_missing: str) -> bytes:
    """Return its content, or raise AutotuneError with a message that is to follow its name."""
    try:
        with path.open("rb") as file:
            content = file.read(most_megabytes * MB + 1)
    except FileNotFoundError:
        raise AutotuneError(f"no such file. {if_missing}") from None
    except OSError as error:
        raise AutotuneError(f"cannot read it ({error.strerror}). Name {what} that you may read.") from None
    if len(content) > most_megabytes * MB:
        raise AutotuneError(f"it is over {most_megabytes} MB, too large for {what}. Check the path.")
    return content


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, keeping its mode, its owner where we may, and any symlink that leads to it."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".autotune-{uuid.uuid4().hex[:12]}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise AutotuneError(f"Cannot write {path}: it is not a regular file. Name a file instead.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            if target.exists():
                _copy_permissions(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise AutotuneError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder's permissions and free space."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_permissions(source: Path, draft: Path) -> None:
    status = source.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(PermissionError):
            os.chown(draft, status.st_uid, status.st_gid)
    draft.chmod(stat.S_IMODE(status.st_mode))
