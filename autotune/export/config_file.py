"""A config on disk: reading it without losing a byte, and replacing it."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.export.formats.document import Document
from autotune.files import read_small_file, write_atomically

_MOST_MEGABYTES = 5
_FORMATS = {".yaml": "YAML", ".yml": "YAML", ".json": "JSON", ".jsonc": "JSON", ".toml": "TOML"}
_MARKS = ((codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"))


@dataclass(frozen=True)
class ConfigFile:
    """A config as it was read, with the encoding in which it must be written back."""

    path: Path
    content: bytes
    byte_order_mark: bytes
    encoding: str
    document: Document

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        content = _read_bytes(path)
        if path.suffix.lower() not in _FORMATS:
            raise AutotuneError(
                "autotune edits only .yaml, .yml, .json and .toml files. "
                "For anything else, paste what `autotune export PROFILE --for TRAINER` prints."
            )
        mark, encoding, text = _decode(content)
        return cls(path, content, mark, encoding, Document.parse(_FORMATS[path.suffix.lower()], text))

    def replace_text(self, text: str) -> None:
        # Replacing needs only the folder's permission, so the file's own would not stop us.
        if not os.access(self.path, os.W_OK):
            raise AutotuneError("it is read-only. Make it writable, or export into a copy.")
        try:
            content = self.byte_order_mark + text.encode(self.encoding)
        except UnicodeEncodeError:
            raise AutotuneError(f"its encoding, {self.encoding}, cannot spell the new key. Save it as UTF-8.") from None
        if _read_bytes(self.path) != self.content:
            raise AutotuneError("another program changed it during the export. Run the export again.")
        write_atomically(self.path, content)


def _read_bytes(path: Path) -> bytes:
    if os.path.exists(path) and not path.is_file():
        raise AutotuneError("it is not a regular file. Name the trainer's config file.")
    advice = "Check the path; export edits a config that exists."
    return read_small_file(path, "a training config", _MOST_MEGABYTES, if_missing=advice)


def _decode(content: bytes) -> tuple[bytes, str, str]:
    marked = [(mark, encoding) for mark, encoding in _MARKS if content.startswith(mark)]
    # Older Windows editors save in a code page. Whichever it was, cp1252 gives the same bytes back.
    for mark, encoding in marked or [(b"", "utf-8"), (b"", "cp1252")]:
        try:
            text = content[len(mark) :].decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return mark, encoding, text
    raise AutotuneError("it is not UTF-8 or UTF-16 text. Save it as UTF-8.")
