"""Noticing a write to a span of memory: by a copy of it, or by the pages that a forked worker still shares."""

import ctypes
import functools
import mmap
import os
import re
import sys
import weakref
import zlib
from typing import Any, NamedTuple

from autotune.dataset.raw import bytes_at

# A page's last byte in /proc/self/pagemap: 1 says that no other process maps it, 32 that it is a file's, 128 present.
_IS_OWN_PAGE = bytes(int(byte & 0b10100001 == 0b10000001) for byte in range(256))
_BLOCK_BYTES = 4096
_WORD = ctypes.sizeof(ctypes.c_void_p)

_compare = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memcmp
_compare.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
# This one keeps the GIL, so that no other thread can resize a list or a dict beneath it.
_compare_holding = ctypes.PYFUNCTYPE(ctypes.c_int, *_compare.argtypes)(
    ctypes.cast(_compare, ctypes.c_void_p).value or 0
)
_watching_pages: "weakref.WeakSet[Pages]" = weakref.WeakSet()


class Copy:
    """A span, and what it held."""

    def __init__(self, span: range) -> None:
        self.span = span
        self._copy = ctypes.string_at(span.start, len(span))

    def has_changed(self) -> bool:
        return bool(_compare_holding(self.span.start, self._copy, len(self._copy)))

    def restore(self) -> None:
        ctypes.memmove(self.span.start, self._copy, len(self._copy))

    def changed_blocks(self) -> dict[int, bytes]:
        """Return their present content, by offset."""
        now, starts = ctypes.string_at(self.span.start, len(self.span)), range(0, len(self.span), _BLOCK_BYTES)
        blocks = {start: now[start : start + _BLOCK_BYTES] for start in starts}
        return {start: block for start, block in blocks.items() if not self._copy.startswith(block, start)}


class Checksum:
    """Takes longer to compare than a copy, and no memory."""

    def __init__(self, span: range) -> None:
        self._bytes = bytes_at(span.start, len(span), None)
        self._checksum = zlib.crc32(self._bytes)

    def has_changed(self) -> bool:
        return zlib.crc32(self._bytes) != self._checksum


class Pages:
    """A span of private memory. While a forked worker lives, a write gives this process a page of its own."""

    def __init__(self, span: range) -> None:
        self.span = span
        self._first, self._end = -(-span.start // mmap.PAGESIZE), span.stop // mmap.PAGESIZE
        # The pages at either end also hold other objects.
        self._ends = (
            Copy(range(span.start, self._first * mmap.PAGESIZE)),
            Copy(range(self._end * mmap.PAGESIZE, span.stop)),
        )
        self._is_shared = self._was_written = False
        _watching_pages.add(self)

    def has_changed(self) -> bool:
        if self._is_shared and not self._was_written:
            self._was_written = _has_own_pages(self._first, self._end)
        return self._was_written or any(end.has_changed() for end in self._ends)

    def before_fork(self) -> None:
        """A fork shares every page again, which would hide a write."""
        if self._is_shared and not self._was_written:
            self._was_written = _has_own_pages(self._first, self._end)
        self._is_shared = True


class InheritedPages(Pages):
    """The same in a worker, for a span that it still shares with the process that forked it."""

    def __init__(self, span: range) -> None:
        super().__init__(span)
        self._is_shared = True


def _has_own_pages(first: int, end: int) -> bool:
    assert sys.platform != "win32"
    entries = os.pread(_pagemap(os.getpid()), 8 * (end - first), 8 * first)
    return 1 in entries[7::8].translate(_IS_OWN_PAGE)


@functools.cache
def _pagemap(_pid: int) -> int:
    return os.open("/proc/self/pagemap", os.O_RDONLY)


@functools.cache
def can_watch_pages() -> bool:
    """Whether this kernel shows a page that has just been written as this process's own."""
    if sys.platform != "linux":
        return False
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        page[0] = 1
        number = ctypes.addressof(ctypes.c_char.from_buffer(page)) // mmap.PAGESIZE
        try:
            is_shown = _has_own_pages(number, number + 1)
        except OSError:
            return False
    os.register_at_fork(before=_look_before_forking)
    return is_shown


def _look_before_forking() -> None:
    for pages in list(_watching_pages):
        pages.before_fork()


class Mapping(NamedTuple):
    """Memory that other processes can map too."""

    span: range
    is_writable: bool
    name: str


def shared_mappings() -> list[Mapping]:
    """Return those of this process. Only Linux lists them."""
    if sys.platform != "linux":
        return []
    with open("/proc/self/maps", errors="replace") as file:
        rows = re.findall(r"^(\w+)-(\w+) .(.).s \S+ \S+ \S+ *(.*)$", file.read(), re.MULTILINE)
    return [Mapping(range(int(start, 16), int(end, 16)), mode == "w", name) for start, end, mode, name in rows]


def table_of(container: Any) -> range:
    """Return where CPython keeps the pointers of a list, a dict or a set."""
    fields = id(container) + object.__basicsize__
    if isinstance(container, list):
        start = _word_at(fields + _WORD)
        return range(start, start + _WORD * list.__len__(container))
    if isinstance(container, set):
        start = _word_at(fields + 3 * _WORD)
        return range(start, start + 2 * _WORD * (_word_at(fields + 2 * _WORD) + 1))
    start = _word_at(fields + _WORD + 8)
    return range(start, start + dict.__sizeof__(container) - type(container).__basicsize__)


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
