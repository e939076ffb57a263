"""Looking inside a dataset: what it holds, and what its code can reach."""

import contextlib
import ctypes
import dis
import functools
import gc
import io
import logging
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from autotune.dataset.fetching import Fetching
from autotune.profiler.authors import Author, author_of

# Bounds a walk to some milliseconds, whatever the dataset's size.
_MOST_OBJECTS = 3000
SMALL_CONTAINER = 64
_LOOKED_AT_IN_LARGE = 4

SCALARS = (str, bytes, int, float, bool, type(None))


class Opaque:
    """Our own books, which a walk must not take for the dataset's state."""


# What lies behind these is not the data.
CLOSED = (*SCALARS, Opaque, PurePath, logging.Logger, io.IOBase, DataLoader, torch.optim.Optimizer)
_LIBRARIES = {"torch", "torchvision", "numpy", "datasets", "transformers", "pandas", "PIL", "h5py", "autotune"}
# Of the standard library's modules that write to their globals, these keep data there, and so count as packages.
# The others keep the process's machinery, or memos of pure functions.
_STANDARD_WITH_DATA = {"fileinput", "filecmp", "gettext", "linecache", "mimetypes"}
MISSING = object()
WEAK = (weakref.ReferenceType, weakref.ProxyType, weakref.CallableProxyType)
MEMO = type(functools.cache(int))


@dataclass(frozen=True)
class Attributes:
    """Some of an object's attributes: those that the code which reached it can name."""

    owner: Any
    names: tuple[str, ...]


class Remainder(list[Any]):
    """What a walk had reached but not looked into when it met its bound."""


def is_standard(module_name: str) -> bool:
    """Whether it is one of Python's own modules, and its globals hold none of the job's data."""
    top = module_name.partition(".")[0]
    return top in sys.stdlib_module_names and top != "__main__" and top not in _STANDARD_WITH_DATA


def is_library(module_name: str | None) -> bool:
    name = str(module_name or "builtins")
    return name.partition(".")[0] in _LIBRARIES or is_standard(name)


def is_installed(module_name: str | None) -> bool:
    """Whether it is a package's code. Its globals are that package's affair, not the training loop's."""
    file = str(getattr(sys.modules.get(module_name or ""), "__dict__", {}).get("__file__"))
    return is_library(module_name) or author_of(file) in (Author.PACKAGE, Author.PYTHON)


def attributes_of(value: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for slot in slots_of(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


@functools.lru_cache(1024)
def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    """Return its slots, and a native container's own members, such as a `defaultdict`'s factory."""
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) or issubclass(base, dict | list | set))
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def walk(fetching: Fetching) -> Iterator[tuple[str, Any]]:
    """What the dataset and the collate function can reach, nearest first, each with a path such as `dataset.file`."""
    for path, value in reach(fetching.roots, (Sampler,)):
        if not isinstance(value, Attributes | Remainder | types.CellType | types.CodeType | type):
            yield path, value


def reach(roots: Mapping[str, Any], closed: tuple[type, ...], skip: Any = ()) -> Iterator[tuple[str, Any]]:
    """Of a large container, only the first few entries are followed. Paths in `skip` are left out."""
    waiting = deque(roots.items())
    seen: dict[object, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        identity: object
        if type(value) is Attributes:
            identity = (id(value.owner), value.names)
        else:
            identity = id(value)
        if path in skip or identity in seen:
            continue
        if not issubclass(type(value), SCALARS):
            seen[identity] = value
        yield path, value
        if not issubclass(type(value), (*CLOSED, *closed)):
            waiting.extend(_children(path, value))
    if waiting:
        yield next(iter(roots)), Remainder(value for _, value in waiting)


def held_iterator(roots: Mapping[str, Any], closed: tuple[type, ...]) -> str | None:
    """Where one is kept. Its position is state that no snapshot shows."""
    held = reach(roots, closed)
    return next(
        (path for path, value in held if hasattr(type(value), "__next__") and not isinstance(value, CLOSED)), None
    )


def table_of(memo: Any) -> dict[Any, Any]:
    """Return the dict in which a `functools` cache looks up its keys."""
    return next((one for one in reversed(gc.get_referents(memo)) if type(one) is dict and one is not vars(memo)), {})


def entries_of(memo: Any) -> dict[Any, Any]:
    """With a limit on its size, the table holds links, each of which ends in a pointer to the result."""
    table = dict(table_of(memo))
    if memo.cache_parameters()["maxsize"] is None:
        return table
    ends = {key: id(link) + type(link).__basicsize__ for key, link in table.items()}
    return {
        key: ctypes.py_object.from_address(end - ctypes.sizeof(ctypes.py_object)).value for key, end in ends.items()
    }


def kept_by(memo: Any) -> list[Any]:
    """Return the results that a `functools` cache holds, among other objects of its own."""
    table = table_of(memo)
    return [one for one in gc.get_referents(memo) if one is not table and one is not vars(memo)] + list(table.values())


def referent_of(weak: Any) -> Any:
    """Return what a weak reference or proxy stands for, or None. It is the first field of both."""
    return ctypes.py_object.from_address(id(weak) + object.__basicsize__).value


def is_container(value: Any) -> bool:
    return issubclass(type(value), (list, tuple, deque, dict))


def members(value: Any) -> dict[Any, Any]:
    """What it holds directly, by key, index or name. Of a large container, the first few entries."""
    kind = type(value)
    if kind is Attributes:
        held = attributes_of(value.owner)
        return {name: held.get(name, MISSING) for name in value.names}
    if is_container(value):
        # A dataset may be a subclass, and its own methods must not run for us.
        base: Any = next(one for one in (list, tuple, deque, dict) if issubclass(kind, one))
        entries = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        is_small = base.__len__(value) <= SMALL_CONTAINER
        return dict(list(islice(entries, SMALL_CONTAINER if is_small else _LOOKED_AT_IN_LARGE)))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            return {"": value.cell_contents}
    if issubclass(kind, type | types.ModuleType):
        name = value.__module__ if issubclass(kind, type) else value.__name__
        if is_installed(name):
            return {}
        return {key: one for key, one in vars(value).items() if key[:2] != "__"}
    if issubclass(kind, WEAK):
        return {"": referent_of(value)}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    is_opaque = issubclass(kind, types.MethodType | torch.Tensor) or kind.__module__.startswith("pandas")
    if is_opaque:
        return {}
    return attributes_of(value)


def path_of(path: str, holder: Any, key: Any) -> str:
    if holder is os.environ:
        return path
    if is_container(holder):
        return f"{path}[{key!r}]"
    return f"{path}.{key}".strip(".")


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    for key, member in members(value).items():
        if not (issubclass(kind, type | types.ModuleType) and hasattr(type(member), "__get__")):
            yield path_of(path, value, key), member
    if kind is types.MethodType:
        yield from _reached_by_method(path, value)
    elif kind is types.FunctionType:
        yield from _reached_by(value)
    elif issubclass(kind, type):
        for name, member in vars(value).items() if not is_installed(value.__module__) else ():
            if type(member) is property:
                function = getattr(member, "fget", None)
            else:
                function = member
            if isinstance(function, staticmethod | classmethod):
                function = function.__func__
            # From Python 3.14, annotations are a function that holds the class's dict, which pickling writes to.
            if type(function) is types.FunctionType and name not in ("__init__", "__annotate_func__"):
                yield from _reached_by(function)
    else:
        yield from ((base.__name__, base) for base in kind.__mro__ if not is_library(base.__module__))
        if kind is not dict and is_container(value):
            yield from ((f"{path}.{name}", member) for name, member in attributes_of(value).items())


def _reached_by_method(path: str, method: types.MethodType) -> Iterator[tuple[str, Any]]:
    """A collate method's owner may be the whole trainer, so only what the method can name is followed."""
    owner = method.__self__
    methods = own_methods(type(owner))
    if isinstance(owner, Dataset) or method.__func__ not in methods.values():
        yield path, owner
        return
    names: set[str] = set()
    waiting = [method.__func__]
    while waiting:
        function: Any = waiting.pop()
        yield from _reached_by(function)
        new = set(names_used(function.__code__)) - names
        names |= new
        waiting += [methods[name] for name in new if name in methods]
    yield path, Attributes(owner, tuple(sorted(names)))


def own_methods(kind: type) -> dict[str, types.FunctionType]:
    """The methods that a class has from outside the common libraries."""
    return {
        name: method
        for base in reversed(kind.__mro__)
        if not is_library(base.__module__)
        for name, method in vars(base).items()
        if isinstance(method, types.FunctionType)
    }


def _reached_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The defaults, enclosed variables and globals that a function uses."""
    if is_library(function.__module__):
        return
    code, names = function.__code__, names_used(function.__code__)
    yield code.co_name, code
    yield from ((code.co_name, default) for default in function.__defaults__ or ())
    yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
    if is_installed(function.__module__):
        return
    if "environ" in names or "getenv" in names:
        yield "os.environ", os.environ
    named = {name: function.__globals__.get(name) for name in _operands(code, "LOAD_GLOBAL")}
    modules = {name: one for name, one in named.items() if isinstance(one, types.ModuleType)}
    modules |= {name: sys.modules[name] for name in _operands(code, "IMPORT_NAME") if name in sys.modules}
    for name, module in modules.items():
        if not is_installed(module.__name__):
            yield name, Attributes(module, tuple(name for name in names if name not in modules))
    yield "", Attributes(_namespace(function), tuple(name for name in named if name not in modules))


def _namespace(function: types.FunctionType) -> Any:
    """An object whose attributes are the function's globals, which need not be any module's."""
    module = sys.modules.get(function.__module__)
    if getattr(module, "__dict__", None) is function.__globals__:
        return module
    holder = _Globals()
    holder.__dict__ = function.__globals__
    return holder


class _Globals:
    """Holds the globals of a function that belongs to no module."""


@functools.lru_cache(4096)
def _operands(code: types.CodeType, operation: str) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname == operation)
    inner = (_operands(constant, operation) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return (*own, *(name for names in inner for name in names))


def names_used(code: types.CodeType) -> list[str]:
    inner = (names_used(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]
