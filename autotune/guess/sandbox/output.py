"""What loading prints, logs, warns of or adds to an open file. A worker keeps it, and the trainer makes it happen."""

import contextlib
import io
import logging
import os
import pickle
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class Event:
    """Something that loading did in a worker."""

    def replay(self, files: list[Any]) -> None:
        """`files` are the open ones that loading can write to."""
        raise NotImplementedError


@dataclass
class _Text(Event):
    """Text for a standard stream, or without any, a flush."""

    stream: str
    text: str

    def replay(self, files: list[Any]) -> None:
        if stream := getattr(sys, self.stream):
            if self.text:
                stream.write(self.text)
            else:
                stream.flush()


@dataclass
class _Bytes(Event):
    """What was written to a descriptor."""

    descriptor: int
    content: bytes

    def replay(self, files: list[Any]) -> None:
        for file in (*files, sys.__stdout__, sys.__stderr__):
            if file and not file.closed and file.fileno() == self.descriptor:
                file.flush()
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(self.content)


@dataclass
class _Logged(Event):
    """A log record."""

    pickled: bytes  # as it was then

    def replay(self, files: list[Any]) -> None:
        record, here = pickle.loads(self.pickled), logging.makeLogRecord({})
        for name in ("process", "processName", "thread", "threadName"):
            setattr(record, name, getattr(here, name))
        logging.getLogger(record.name).handle(record)


class _Configured(Event):
    """`logging.warning` sets up a handler if there is none."""

    def replay(self, files: list[Any]) -> None:
        logging.basicConfig()


@dataclass
class _Warned(Event):
    """A warning."""

    message: Warning
    filename: str
    line: int
    module: str | None

    def replay(self, files: list[Any]) -> None:
        # A module notes which warnings were shown, so that most show once.
        namespace = getattr(sys.modules.get(self.module or ""), "__dict__", {})
        registry = namespace.setdefault("__warningregistry__", {})
        warnings.warn_explicit(self.message, type(self.message), self.filename, self.line, self.module, registry)


LogLevel = tuple[str, int]  # of the logger with that name


def logger_at_another_level(enabled: dict[LogLevel, bool]) -> str | None:
    """Return the name of one that would now answer otherwise."""
    for (name, level), was_enabled in enabled.items():
        if logging.getLogger(name).isEnabledFor(level) != was_enabled:
            return name
    return None


def _goes_by_its_name(logger: logging.Logger) -> bool:
    return logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger


class Recorder:
    """In a worker, for as long as it lives."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._problem: str | None = None
        self._files: list[Any] = []
        self._standard = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
        self._captures: dict[int, Any] = {}
        self._lock = threading.RLock()
        for descriptor in (1, 2):
            self._capture(descriptor)
        sys.stdout, sys.stderr = (_Stream(name, getattr(sys, name), self) for name in ("stdout", "stderr"))
        self._enabled: dict[LogLevel, bool] = {}
        self._is_enabled_for = logging.Logger.isEnabledFor
        logging.Logger.isEnabledFor = lambda logger, level: self._ask(logger, level)  # type: ignore[method-assign,assignment]
        logging.Logger.handle = lambda logger, record: self._log(logger, record)  # type: ignore[method-assign,assignment]
        logging.basicConfig = lambda **_: self.add(_Configured())
        warnings.showwarning = self._warn

    def follow(self, files: Iterable[Any]) -> set[int]:
        """Keep what is written to these from now on. Return all the descriptors that are captured."""
        self._files = list(files)
        for file in self._files:
            if not file.readable():
                self._capture(file.fileno())
        return set(self._captures)

    def _capture(self, descriptor: int) -> None:
        if descriptor not in self._captures:
            self._captures[descriptor] = capture = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            os.dup2(capture.fileno(), descriptor)

    def add(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)

    def _ask(self, logger: logging.Logger, level: int) -> bool:
        is_enabled = self._is_enabled_for(logger, level)
        if _goes_by_its_name(logger):
            self._enabled[logger.name, level] = is_enabled
        return is_enabled

    def take_log_levels(self) -> dict[LogLevel, bool]:
        """Return those that were asked about since the last call, and whether each was enabled."""
        taken, self._enabled = self._enabled, {}
        return taken

    def _log(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        """A handler could do anything with a traceback, which cannot travel."""
        if not _goes_by_its_name(logger):
            self._problem = f"logs to {logger.name}, which `logging.getLogger` does not know"
        try:
            self.add(_Logged(pickle.dumps(record)))
        except Exception:  # whatever its arguments' own pickling raises
            self._problem = "logs a traceback, or an object that cannot be pickled"

    def _warn(
        self, message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != filename:
            frame = frame.f_back
        module = frame and str(frame.f_globals.get("__name__")).replace("__mp_main__", "__main__")
        self.add(_Warned(message, filename, lineno, module))

    def take(self) -> tuple[list[Event], str | None]:
        """Return what has happened since the last call, and what of it cannot be replayed."""
        for file in self._files + self._standard:
            try:
                file and not getattr(file, "closed", False) and file.flush()  # a script's own may only write and flush
            except OSError:
                self._problem = f"writes to {getattr(file, 'name', 'an open file')}"
        for descriptor, capture in self._captures.items():
            if size := os.fstat(capture.fileno()).st_size:
                self._problem = self._problem or (None if capture.tell() == size else "moves about in an open file")
                capture.seek(0)
                self.add(_Bytes(descriptor, capture.read()))
                capture.seek(0)
                capture.truncate()
        with self._lock:
            taken, self._events, self._problem = (self._events, self._problem), [], None
        return taken


class _Stream:
    """Stands in for `sys.stdout` or `sys.stderr`, which the script may have redirected in the trainer."""

    def __init__(self, name: str, real: Any, recorder: Recorder) -> None:
        self._name = name
        self._real = real
        self._recorder = recorder

    def write(self, text: str) -> int:
        if text:
            self._recorder.add(_Text(self._name, text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._recorder.add(_Text(self._name, ""))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def writable_files(handles: Iterable[Any]) -> list[Any]:
    """Return the open files among them that can be written to. Those in memory are state like any other."""
    files = []
    for handle in handles:
        if isinstance(handle, io.IOBase) and not isinstance(handle, io.StringIO | io.BytesIO):
            with contextlib.suppress(OSError, ValueError):
                if not handle.closed and handle.writable() and handle.fileno() >= 0:
                    files.append(handle)
    return files


def is_written_to_a_file(event: Event) -> bool:
    return isinstance(event, _Bytes) and event.descriptor > 2
