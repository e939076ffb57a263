"""What a process has set up in its own copy of a dataset. Its samples depend on that as they do on their files."""

import io
import os
import re
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import Sampler

from autotune.cache.files import Stamps
from autotune.dataset.changes import Write
from autotune.dataset.checksums import ContentPickler, Summer
from autotune.dataset.contents import MEMO, Opaque, attributes_of, is_container, is_installed, members, reach
from autotune.dataset.handles import files_behind
from autotune.dataset.raw import is_array

_HANDLES = (io.IOBase, socket.socket, type(threading.Lock()), type(threading.RLock()))


@dataclass
class Setup(Opaque):
    """Checksums by path, which are the same in processes that have set up the same."""

    by_init: dict[str, int] = field(default_factory=dict)  # between a worker's start and its first load
    by_loading: dict[str, int] = field(default_factory=dict)
    stamps: Stamps = field(default_factory=list)  # of what those loads read

    def difference(self, other: "Setup") -> str | None:
        """Return a path that the two have set up differently."""
        paths = [path for path, _ in self.by_init.items() ^ other.by_init.items()]
        paths += [
            path for path, checksum in self.by_loading.items() if other.by_loading.get(path, checksum) != checksum
        ]
        return min(paths, default=None)

    def covers(self, other: "Setup") -> bool:
        """Whether loading has set up here all that it had there."""
        return self.by_loading.keys() >= other.by_loading.keys()


def roots_of(dataset: Any) -> dict[str, Any]:
    """A method whose results may be kept has been patched, which hides the globals that it names."""
    kinds = (one for _, one in reach({"dataset": dataset}, (Sampler,)) if isinstance(one, type))
    methods = (one for kind in kinds for one in members(kind).values() if isinstance(one, FunctionType))
    patched = (one for one in methods if "_autotune" in (one.__kwdefaults__ or ()))
    return {"dataset": dataset} | {one.__qualname__: vars(one)["__wrapped__"] for one in patched}


def checksums(writes: list[Write], roots: dict[str, Any]) -> dict[str, int]:
    if not writes:
        return {}
    reached = dict(reach(roots, (Sampler,)))
    written = [(one.path, reached.get(one.path) if one.holder is None else one.new) for one in writes]
    parts = (part for path, value in written for part in _handles_apart(path, value))
    return {path.replace(f"[{os.getpid()}]", "[pid]"): _checksum(value) for path, value in parts}


def memos_in(roots: dict[str, Any]) -> dict[str, Any]:
    """Return the user's `functools` caches that loading can reach, by name."""
    reached = [value for _, value in reach(roots, (Sampler,))]
    reached += [member for one in reached if isinstance(one, type) for member in members(one).values()]
    functions = (one.__func__ if isinstance(one, staticmethod | classmethod) else one for one in reached)
    functions = (one.fget if isinstance(one, property) else one for one in functions)
    memos = (one for one in functions if type(one) is MEMO and not is_installed(one.__module__))
    return {f"{one.__module__}.{getattr(one, '__qualname__', '')}()": one for one in memos}


def _handles_apart(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Workers open a dict of handles in different orders."""
    if isinstance(value, dict) and any(map(_is_a_handle, members(value).values())):
        yield from ((f"{path}[{key!r}]", one) for key, one in value.items())
    else:
        yield path, value


def _is_a_handle(value: Any) -> bool:
    """Its position and its buffers differ between processes. Its file is watched instead."""
    if is_container(value) or isinstance(value, torch.nn.Module) or not is_installed(type(value).__module__):
        return False
    held = [one for _, one in reach({"": value}, (Sampler, type, FunctionType, ModuleType))]
    return any(isinstance(one, _HANDLES) for one in held) or bool(files_behind(held))


def _checksum(value: Any) -> int:
    if type(value) is int and value in (os.getpid(), threading.get_ident()):  # who opened a handle
        return 0
    summer = Summer()
    _PortablePickler(summer, (), (Sampler,)).dump(value)
    return summer.total


class _PortablePickler(ContentPickler):
    """Leaves out addresses, and the states of generators: a load that draws is never kept."""

    def reducer_override(self, value: Any) -> Any:
        content: Any
        if value is list or is_array(value) or is_container(value) or isinstance(value, torch.Tensor | set):
            return super().reducer_override(value)
        if isinstance(value, FunctionType):
            content = value.__qualname__, value.__defaults__, [members(cell) for cell in value.__closure__ or ()]
        elif isinstance(value, (Random, Opaque, *_HANDLES)):
            content = None
        elif isinstance(value, type | ModuleType) or not attributes_of(value):
            content = re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
        elif not type(value).__module__.startswith("pandas") and _is_a_handle(value):
            content = None
        else:
            return super().reducer_override(value)
        return list, (), None, iter([type(value).__name__, content])
