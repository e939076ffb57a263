"""Looking inside a dataset: what it holds, and whether that has changed."""

import functools
import logging
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from autotune.loading.batches import attributes_of
from autotune.loading.recipe import Fetching

# These bound a walk to a few milliseconds, whatever the dataset's size.
_MOST_OBJECTS = 2000
_MOST_DEPTH = 7
SMALL_CONTAINER = 64
_LOOKED_AT_IN_LARGE = 4

SCALARS = (str, bytes, int, float, bool, type(None))
_CLOSED = (*SCALARS, type, types.ModuleType, torch.Tensor, logging.Logger, DataLoader, Sampler, torch.optim.Optimizer)
_LIBRARIES = {"torch", "torchvision", "numpy", "datasets", "transformers", "pandas", "PIL", "h5py", "autotune"}


def is_library(module_name: str | None) -> bool:
    top = (module_name or "builtins").partition(".")[0]
    return top in _LIBRARIES or (top in sys.stdlib_module_names and top != "__main__")


def walk(fetching: Fetching) -> Iterator[tuple[str, Any]]:
    """What the dataset and the collate function can reach, nearest first, each with a path such as `dataset.file`."""
    waiting = deque([("dataset", fetching.dataset, 0), ("collate_fn", fetching.collate_fn, 0)])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, depth = waiting.popleft()
        if not issubclass(type(value), SCALARS):
            if id(value) in seen:
                continue
            seen[id(value)] = value
        yield path, value
        if depth < _MOST_DEPTH and not issubclass(type(value), _CLOSED):
            waiting.extend((name, child, depth + 1) for name, child in _children(path, value))


def own_methods(kind: type) -> dict[str, types.FunctionType]:
    """The methods that a class has from outside the common libraries."""
    return {
        name: method
        for base in reversed(kind.__mro__)
        if not is_library(base.__module__)
        for name, method in vars(base).items()
        if isinstance(method, types.FunctionType)
    }


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (list, tuple, deque) or issubclass(type(value), dict):
        is_mapping = isinstance(value, dict)
        first = next(iter(value.values() if is_mapping else value), None)
        whole = len(value) <= SMALL_CONTAINER or isinstance(first, Dataset)
        entries = islice(value.items() if is_mapping else enumerate(value), None if whole else _LOOKED_AT_IN_LARGE)
        yield from ((f"{path}[{key!r}]", item) for key, item in list(entries))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield path, value.__self__
    elif isinstance(value, types.FunctionType):
        yield from _reached_by(value)
    else:
        yield from ((f"{path}.{name}", item) for name, item in attributes_of(value).items())
        if not is_library(type(value).__module__):
            for name, item in vars(type(value)).items():
                if not name.startswith("__") and not hasattr(type(item), "__get__"):
                    yield f"{type(value).__name__}.{name}", item
            for method in own_methods(type(value)).values():
                yield from _reached_by(method)


def _reached_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and enclosed variables that a function uses."""
    if is_library(function.__module__):
        return
    for name in names_used(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def names_used(code: types.CodeType) -> list[str]:
    inner = (names_used(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def state_signature(fetching: Fetching) -> list[tuple[str, Any]]:
    """A value that changes with `set_epoch`, a swapped transform or a reshuffle in place."""
    return [(path, _mark(value)) for path, value in walk(fetching)]


def _mark(value: Any) -> Any:
    if issubclass(type(value), SCALARS):
        return repr(value) if isinstance(value, float) else value  # NaN is unequal to itself
    if isinstance(value, torch.Tensor):
        # Workers see changes to shared memory by themselves.
        is_tracked = value.is_cpu and value.layout is torch.strided and not (value.is_inference() or value.is_shared())
        return id(value), is_tracked and value._version
    if type(value) is list:
        return id(value), len(value), [id(item) for item in value[:: len(value) // SMALL_CONTAINER + 1]]
    if type(value) in (dict, set):
        return id(value), len(value)
    if (numpy := sys.modules.get("numpy")) and type(value) is numpy.ndarray:
        return id(value), value.flat[:: value.size // SMALL_CONTAINER + 1].tobytes()
    return id(value)
