"""Random access to the passages of a text file or the records of a JSON Lines file, of any size."""

import codecs
import io
import json
import warnings
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError

_BOMS = ((codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"))
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HEAD_BYTES = 65_536
_RECORDS_INSPECTED = 100
# Every launch indexes the records again. These keep that to a few seconds, and are more than a search reads.
_MOST_RECORDS = 1_000_000
_MOST_INDEXED_BYTES = 10**9
# Keys of chat and instruction records that label the text and are not part of it.
_LABEL_KEYS = ("role", "from", "type", "id")


@dataclass(frozen=True)
class TextFile:
    """A file of text, with its encoding and format."""

    path: Path
    encoding: str
    start: int  # past the byte order mark
    json_lines: bool

    def read(self, start: int, size_bytes: int) -> str:
        # Opened for each read: a handle shared with forked workers would share its position too.
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size_bytes).decode(self.encoding, errors="ignore")

    def lines(self) -> Iterator[tuple[int, int, int]]:
        """Yield the number, start and size in bytes of each line that is not blank."""
        # Latin-1 has one character a byte and the same line ends as UTF-8, and it cannot fail.
        encoding = "latin-1" if self.encoding == "utf-8" else self.encoding
        with self.path.open("rb") as file:
            start = file.seek(self.start)
            for number, line in enumerate(io.TextIOWrapper(file, encoding, errors="replace", newline=""), 1):
                size = len(line.encode(encoding))
                if not line.isspace():
                    yield number, start, size
                start += size


def inspect_text_file(path: Path) -> TextFile:
    """Tell the encoding and the format from the start of the file, or say why it cannot be used."""
    try:
        with path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError as error:
        raise AutotuneError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    bom, encoding = next(((bom, name) for bom, name in _BOMS if head.startswith(bom)), (b"", "utf-8"))
    text = head[len(bom) :].decode(encoding, errors="ignore").strip()
    if "\0" in text:
        raise AutotuneError(f"{path} is not text. Unpack or convert it to a UTF-8 text or JSON Lines file.")
    if not text:
        raise AutotuneError(f"{path} holds no text. Name a text or JSON Lines file that does.")
    file = TextFile(path, encoding, len(bom), json_lines=path.suffix.lower() in _JSON_SUFFIXES)
    if file.json_lines:
        _check_records(file, text)
    return file


def _check_records(file: TextFile, head: str) -> None:
    # Told from the head alone, since such a file can be one line of many gigabytes.
    if head.startswith("[") and file.path.suffix.lower() == ".json":
        raise AutotuneError(f"{file.path} is one JSON array. Write a record a line, as `jq -c '.[]'` does.")
    for number, start, size in islice(file.lines(), _RECORDS_INSPECTED):
        try:
            if _record_text(json.loads(file.read(start, size))).strip():
                return
        except ValueError:
            raise AutotuneError(
                f"{file.path}, line {number}, is not JSON. Write one whole record a line, or rename the file to .txt."
            ) from None
    raise AutotuneError(f'The first records of {file.path} hold no text. Write lines such as {{"text": "..."}}.')


class Passages:
    """Plain text, cut every `size_bytes`. It needs no index, so the size of the file costs nothing."""

    def __init__(self, file: TextFile, size_bytes: int) -> None:
        self._file = file
        self._size_bytes = size_bytes * len(" ".encode(file.encoding))
        self._count = -(-(file.path.stat().st_size - file.start) // self._size_bytes)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> str:
        return self._file.read(self._file.start + range(self._count)[index] * self._size_bytes, self._size_bytes)


class Records:
    """The text of each line of a JSON Lines file."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._starts, self._sizes = array("q"), array("q")
        for _, start, size in islice(file.lines(), _MOST_RECORDS):
            if start > _MOST_INDEXED_BYTES:
                break
            self._starts.append(start)
            self._sizes.append(size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> str:
        line = self._file.read(self._starts[index], self._sizes[index])
        try:
            # JSON can spell half of a surrogate pair, which tokenizers refuse.
            return _record_text(json.loads(line)).encode(errors="replace").decode()
        except ValueError:
            # One torn line does not change the timings, so it should not cost the search.
            warnings.warn(f"{self._file.path} has lines that are not JSON; using them as plain text.", stacklevel=1)
            return line


def _record_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(_record_text, value)))
    if not isinstance(value, dict):
        return ""
    if isinstance(text := value.get("text"), str):
        return text
    return _record_text([item for key, item in value.items() if key not in _LABEL_KEYS])
