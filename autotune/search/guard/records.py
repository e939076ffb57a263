"""What the journal keeps of one path, and its form on disk."""

import json
import os
from typing import Literal, NamedTuple

from autotune.search.mailbox import patiently

Kind = Literal["new file", "new folder", "temporary", "backed up", "appended", "folder", "link"]


class Record(NamedTuple):
    """What a path was before the launch first touched it."""

    path: str
    kind: Kind
    backup: str = ""
    size_bytes: int = 0
    mode: int = 0
    mtime_ns: int = 0
    inode: int = 0
    destination: str = ""  # of a symbolic link
    made_ns: int = 0

    @property
    def existed(self) -> bool:
        return self.kind not in ("new file", "new folder", "temporary")


class LateFile(NamedTuple):
    """A line of the log of new files. A path's last line holds."""

    path: str
    made_ns: int
    removed_as: str = ""  # its identity when the launch removed it

    def is_still(self, status: os.stat_result) -> bool:
        """Return whether the file with this status is the launch's, and no later one of someone else's."""
        return not self.removed_as or self.removed_as == identity(status)

    def record(self) -> Record:
        return Record(self.path, "new file", made_ns=self.made_ns)


def write_record(record_file: str, record: Record) -> None:
    with open(record_file, "wb") as file:
        file.write(json.dumps(record._asdict()).encode())
        if record.existed:
            file.flush()
            os.fsync(file.fileno())


def read_record(record_file: str) -> Record | None:
    if not os.access(record_file, os.F_OK):  # the usual case, at a third of the cost of a failed open
        return None
    try:
        with patiently(open, record_file, "rb") as file:
            return Record(**json.loads(file.read()))
    except (FileNotFoundError, ValueError):  # a power cut can empty a record that was not synced
        return None


def identity(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_mtime_ns}"
