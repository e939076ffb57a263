"""What the walk asks of a value: whether to follow it, and what it would cost to watch."""

import abc
import argparse
import functools
import gc
import math
import os
import threading
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from autotune.dataset.contents import SCALARS, is_library
from autotune.dataset.raw import extent, is_array
from autotune.guess.state import natives, parts, tables
from autotune.guess.state.parts import Namespace

# Costs are in units of one pointer compared, some 40 ns.
COST_OF_AN_OBJECT, COST_OF_NUMBERS, _BYTES_A_UNIT = 3, 60, 400
_COST_OF_AN_IMAGE, _PIXELS_A_UNIT = 250, 20
_PROBED = 8
# By an object's id and its depth, with the object. In a graph, such as a parser's, each is met thousands of times.
KnownCosts = dict[tuple[int, int], tuple[Any, float]]
WRAPPERS = (staticmethod, classmethod, property, functools.cached_property, functools.partialmethod)
_EMPTY_BASES = (object, abc.ABC, typing.Generic, Iterable, Iterator, Dataset, IterableDataset)


def cost_of(value: Any, known: KnownCosts, depth: int = 0) -> float:
    """Return about what it costs to compare. That is nothing if it cannot change."""
    if depth > 3 or type(value) in SCALARS:
        return 0
    if (id(value), depth) not in known:
        known[id(value), depth] = value, _cost_of(value, known, depth)
    return known[id(value), depth][1]


def _cost_of(value: Any, known: KnownCosts, depth: int) -> float:
    if natives.is_constant(value) or callable(value):
        return 0
    if isinstance(value, torch.Tensor) or is_array(value):
        return COST_OF_NUMBERS + len(extent(value)) / _BYTES_A_UNIT
    if natives.is_pixels(value):
        return _COST_OF_AN_IMAGE + math.prod(value.size) / _PIXELS_A_UNIT
    if tables.is_table(value):
        return sum(COST_OF_AN_OBJECT + cost_of(one, known, depth + 1) for one in tables.referents(value))
    held = [one for one in gc.get_referents(value) if not isinstance(one, type)]
    probed = held[:_PROBED]
    inner = sum(cost_of(one, known, depth + 1) for one in probed) * len(held) / max(1, len(probed))
    if isinstance(value, tuple | frozenset):
        return inner
    if natives.referents_of(value):  # it is compared alone, as an array is
        inner += COST_OF_NUMBERS
    return COST_OF_AN_OBJECT + min(len(held), parts.LARGE) + inner


def is_machinery(value: Any) -> bool:
    """Whether it is a common library's function, class or note for one thread, as its registries hold by hundreds."""
    if type(value) in (types.FunctionType, types.BuiltinFunctionType) or issubclass(type(value), type):
        return is_library(value.__module__) and not gives_entropy(value)
    return (
        issubclass(type(value), threading.local | tuple)
        and type(value) is not tuple
        and is_library(type(value).__module__)
    )


def is_read_whole(kind: type, recorded_modules: set[str]) -> bool:
    """Whether a library's code, which we do not follow, may read its attributes."""
    if kind is argparse.Namespace:  # which scripts also keep their step count in
        return "argparse" in recorded_modules
    return any(is_library(base.__module__) and base not in _EMPTY_BASES for base in kind.__mro__)


def is_data(part: Namespace, key: str) -> bool:
    """Whether code that works out a name may mean this attribute, as opposed to a method or an import."""
    if part.holder is not None and not isinstance(part.holder, type):
        return True
    value = part.namespace.get(key)
    return not (key.startswith("_") or callable(value) or isinstance(value, (*WRAPPERS, types.ModuleType)))


def gives_entropy(value: Any) -> bool:
    if type(value) is not types.BuiltinFunctionType:
        return False
    return value is os.urandom or (value.__module__ == "time" and value.__name__ != "sleep")
