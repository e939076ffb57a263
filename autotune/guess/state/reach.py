"""Finding all that loading can read: what its objects hold, and what its code can name, in any package."""

import functools
import gc
import io
import logging
import os
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from autotune.dataset.contents import MEMO, SCALARS, entries_of, is_installed, is_library, is_standard, slots_of
from autotune.dataset.generators import Generator, add_apart, generator_in, is_global
from autotune.dataset.raw import extent, is_array, is_dense
from autotune.guess.state import kinds, natives, parts, tables
from autotune.guess.state.code import assigned_in
from autotune.guess.state.names import NOT_FOR_LOADING, Names
from autotune.guess.state.opaque import Native
from autotune.guess.state.parts import Namespace, Part
from autotune.guess.state.recording import NO_MODULE, Recording
from autotune.guess.state.walk import Place, Walk

# A container whose entries would cost more than the first figure on each look, about a millisecond, is very large.
# So is each further one beyond the second.
_MOST_COST_OF_ONE, _MOST_COST = 25_000, 50_000
_ALWAYS_ENTERED, _PROBED = 16, 64
_MOST_TEXTS = 5000  # a longer array of them is checked by the entries that a batch takes
# Into a package's functions that were not seen to run, calls are followed this far.
_MOST_HOPS = 2
# A package's globals can lead to thousands of objects of its own classes, such as a parser's states. The nearest count.
_MOST_PACKAGES_OBJECTS = 300
_GIVE_SAMPLES = ("__getitem__", "__getitems__")
_PLAIN = (list, tuple, dict, set)
_CELL = vars(types.CellType)["cell_contents"]


class Reach:
    """The state that some roots lead to. Code that was recorded counts wherever it lives."""

    not_for_loading = NOT_FOR_LOADING

    def __init__(self, roots: Mapping[str, Any], recording: Recording | None = None) -> None:
        self._walk = Walk(deque(Place(path, value) for path, value in roots.items()))
        self.parts = self._walk.parts
        self.very_large: dict[str, Any] = {}  # containers whose entries were not entered
        self.generators: list[Generator] = []
        self.handles: dict[str, Any] = {}  # open files, connections and other native objects
        self.on_device: str | None = None  # a tensor that is not in the host's memory
        self.functions: dict[str, types.FunctionType] = {}  # whose cells are parts, by the cell's path
        self.own_functions: list[types.FunctionType] = []  # the user's, and those by which a package gives samples
        self.has_native_state = False  # which loading may change unseen, as a cursor's
        self.native_iterator: str | None = None  # one whose every use reads on
        self.has_entropy = False  # it can read the clock, or ask the system for random bytes
        self.recording = recording or Recording()
        self._recorded, self._recorded_modules = self.recording.codes, self.recording.modules
        self._seen: dict[int, Any] = {}
        self._containers: dict[int, parts.Container] = {}
        self._names = Names(self._walk, self.recording, self.not_for_loading)
        self.codes = self._names.codes
        self._packages_objects = 0
        self._costs: kinds.KnownCosts = {}
        for code, namespace in self._recorded.values():
            if not is_library(namespace.get("__name__", NO_MODULE)):
                self._names.code(code, namespace, 0)
                self._names.function_of(code, namespace)
        self._visit_all()
        for code, namespace in self._recorded.values():
            self._names.code(code, namespace, 0)
        self._visit_all()
        self._costs.clear()
        self.has_entropy |= self._names.has_entropy
        self.own_globals = self._names.own_globals

    def _visit_all(self) -> None:
        while self._walk.waiting:
            place = self._walk.waiting.popleft()
            if id(place.value) not in self._seen:
                self._visit(place)
            if container := self._containers.get(id(place.value)):
                container.names.add(place.name)

    def _visit(self, place: Place) -> None:
        path, value = place.path, place.value
        kind = type(value)
        if natives.is_a_reader(kind) and not place.is_librarys:
            self.has_native_state = True
            if natives.can_only_advance(kind):
                self.native_iterator = path
        if natives.is_constant(value) or value is os.environ or value is sys.modules or is_global(value):
            return
        self._seen[id(value)] = value
        self._walk.cost += kinds.COST_OF_AN_OBJECT
        if generator := generator_in(path, value):
            add_apart(generator, self.generators)
        elif issubclass(kind, types.ModuleType):
            self._names.module(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, torch.Tensor) or is_array(value):
            self._numbers(place)
        elif not self._callable(place):
            self._object(place)

    def _callable(self, place: Place) -> bool:
        path, value = place.path, place.value
        kind = type(value)
        if kind is types.FunctionType:
            self._function(place)
        elif kind in (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType):
            self.has_entropy |= kinds.gives_entropy(value)
            if not isinstance(value.__self__, types.ModuleType):
                self._walk.follow(place, path, value.__self__)
            self._walk.follow(place, path, getattr(value, "__func__", None))
        elif issubclass(kind, (*kinds.WRAPPERS, functools.partial, types.MappingProxyType)):
            for held in gc.get_referents(value):
                self._walk.follow(place, path, None if isinstance(held, type) and held is kind else held)
        elif kind is MEMO:
            self._memo(place)
        else:
            return False
        return True

    def _memo(self, place: Place) -> None:
        memo = place.value
        self._walk.follow(place, place.path, memo.__wrapped__)
        if is_library(memo.__module__):
            return
        self._walk.add(parts.Memo(f"the cache of {memo.__name__}", memo))
        results = [one for one in entries_of(memo).values() if type(one) not in SCALARS]
        if len(results) <= _ALWAYS_ENTERED:
            for result in results:
                self._walk.follow(place, f"{memo.__name__}()", result)

    def _function(self, place: Place) -> None:
        function = place.value
        code, module = function.__code__, function.__globals__.get("__name__", NO_MODULE)
        if id(code) in self._recorded or not is_installed(module):
            hops = 0
        else:
            hops = place.hops
        if hops > _MOST_HOPS:
            return
        place, name = place._replace(hops=hops + 1), code.co_name
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            part = parts.Cell(f"{variable} in {name}", cell, _CELL)
            if id(cell) not in self._seen and variable != "__class__":
                self._seen[id(cell)] = cell
                self._walk.add(part)
                self.functions[part.path] = function
            self._walk.follow(place, part.path, part.value, variable)
        if is_library(module):
            return
        if not is_installed(module) or name in _GIVE_SAMPLES:
            self.own_functions.append(function)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._walk.follow(place, f"a default of {name}", default)
        self._names.attributes(Namespace(name, function, vars(function)), place.is_librarys, is_whole=False)
        self._names.code(code, function.__globals__, hops)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self._walk.waiting.append(Place(base.__name__, base))
        module = kind.__module__ if type(kind.__module__) is str else None
        if not is_library(module):
            (namespace,) = gc.get_referents(vars(kind))
            self._names.attributes(Namespace(kind.__name__, kind, namespace), is_installed(module), is_whole=False)

    def _numbers(self, place: Place) -> None:
        path, value = place.path, place.value
        if isinstance(value, torch.Tensor) and not is_dense(value):
            self.on_device = self.on_device or (None if value.is_cpu else path)
            self._walk.add(parts.Reading(path, value, lambda tensor: tensor._version))
            return
        if type(value).__name__ == "memmap":
            self.handles[path] = value
        if natives.can_be_written(value):
            self._walk.add(parts.Numbers(path, value))
            self._walk.cost += kinds.COST_OF_NUMBERS
        if is_array(value) and value.dtype == object and value.ndim:
            self._enter(place, value.flat, value.size, enumerate(value.flat))
        if natives.is_array_of_texts(value):
            self._texts(place)
        if type(value).__name__ != "memmap":
            self._attributes_of_numbers(place)

    def _texts(self, place: Place) -> None:
        if place.value.size > _MOST_TEXTS:
            self.very_large[place.path] = place.value
        else:
            self._walk.add(parts.Reading(place.path, place.value, lambda texts: texts.tolist()))

    def _attributes_of_numbers(self, place: Place) -> None:
        value = place.value
        if type(namespace := getattr(value, "__dict__", None)) is dict:
            is_whole = is_array(value)  # NumPy's own code reads a mask
            self._names.attributes(Namespace(place.path, value, namespace), place.is_librarys, is_whole=is_whole)
            self._walk.waiting.append(Place(type(value).__name__, type(value)))

    def _object(self, place: Place) -> None:
        path, value = place.path, place.value
        kind = type(value)
        if read := natives.reader_of(value):
            self._walk.add(parts.Reading(path, value, read))
        if list_referents := natives.referents_of(value):
            self._walk.add(parts.Referents(path, value, list_referents))
            held = list_referents(value)
            if tables.is_table(value):
                held = list(map(tables.by_row, held))
            self._enter(place, held, len(held), zip(tables.keys_of(value, len(held)), held, strict=False))
            if is_library(kind.__module__):
                return
        if issubclass(kind, logging.Logger) or natives.is_pixels(value):
            return
        if natives.is_buffer(value):
            self._walk.add(parts.Numbers(path, value, natives.span_of_buffer))
        elif issubclass(kind, list | tuple | dict | set | frozenset):
            self._container(place)
        elif issubclass(kind, io.IOBase) or natives.is_native(kind):
            self._handle(place)
        self._packages_objects += place.is_librarys and kind not in _PLAIN
        if kind not in _PLAIN and not (place.is_librarys and self._packages_objects > _MOST_PACKAGES_OBJECTS):
            self._instance(place)

    def _handle(self, place: Place) -> None:
        value = place.value
        if not (place.is_librarys or value is sys.stdout or value is sys.stderr):
            self.handles[place.path] = value
            self.has_native_state |= not isinstance(value, (io.IOBase, *natives.LOCKS))
            if not is_standard(type(value).__module__) and not isinstance(value, io.IOBase):
                self._walk.add(Native(place.path, value))
        if type(value).__module__ in ("_csv", "_pickle") or isinstance(value, io.IOBase):
            for held in gc.get_referents(value):  # the file beneath
                if isinstance(held, io.IOBase | types.BuiltinFunctionType | types.MethodType):
                    self._walk.follow(place, place.path + ".file", held)

    def _instance(self, place: Place) -> None:
        path, value = place.path, place.value
        kind: Any = type(value)
        self._walk.waiting.append(Place(kind.__name__, kind))
        for slot in slots_of(kind):
            self._walk.add(part := parts.Cell(f"{path}.{slot.__name__}", value, slot))
            self._walk.follow(place, part.path, part.value, slot.__name__)
        if issubclass(kind, threading.local):
            namespace = threading.local.__getattribute__(value, "__dict__")
        else:
            try:
                namespace = object.__getattribute__(value, "__dict__")
            except (AttributeError, TypeError):
                return
        if type(namespace) is dict:
            self._names.attributes(
                Namespace(path, value, namespace),
                place.is_librarys,
                is_whole=kinds.is_read_whole(kind, self._recorded_modules),
            )

    def _container(self, place: Place) -> None:
        path, value = place.path, place.value
        for kind, part_type in ((list, parts.Items), (dict, parts.Entries), (set, parts.Members)):
            if isinstance(value, kind):
                self._containers[id(value)] = part = part_type(path, value)
                self._walk.add(part)
        if isinstance(value, dict):
            self._enter(place, dict.values(value), dict.__len__(value), dict.items(value))
        elif isinstance(value, list | tuple):
            base: Any = list if isinstance(value, list) else tuple
            self._enter(place, base.__iter__(value), base.__len__(value), enumerate(base.__iter__(value)))
        elif type(value) in (set, frozenset):
            self._enter(place, value, len(value), enumerate(value))

    def _enter(self, place: Place, values: Iterable[Any], size: int, items: Iterable[tuple[Any, Any]]) -> None:
        """Follow a container's entries, unless comparing them all before each batch would take too long."""
        self._walk.cost += min(size, parts.LARGE)
        is_list = isinstance(place.value, list) and size  # a subclass's own `__getitem__` may load a sample
        is_of_datasets = is_list and isinstance(list.__getitem__(place.value, 0), torch.utils.data.Dataset)
        if size > _ALWAYS_ENTERED and not is_of_datasets:  # no index would lead to the one that a batch uses
            if isinstance(place.value, list | tuple) and type(place.value).__module__ == "builtins":
                probed = list(place.value[:: size // _PROBED + 1])
            else:
                probed = list(islice(values, _PROBED))
            cost = size * sum(kinds.cost_of(one, self._costs) for one in probed) / len(probed)
            if not cost and size > _MOST_COST_OF_ONE // 10:
                return
            if cost > min(_MOST_COST_OF_ONE, _MOST_COST - self._walk.cost):
                if not place.is_librarys or type(probed[0]) in _PLAIN or extent(probed[0]):
                    self.very_large[place.path] = place.value
                items = islice(items, 2)  # for their classes
            else:
                self._walk.cost += cost / 2  # or many containers would all be entered before any has counted
        for key, value in items:
            if type(value) not in SCALARS:
                self._walk.follow(place, f"{place.path}[{key if type(key) in SCALARS else '...'!r}]", value)

    def librarys_own(self) -> set[Part]:
        """Return the parts in the globals of the common libraries, which keep notes there as they are used.

        A module in which other code can set a name, such as Pillow's LOAD_TRUNCATED_IMAGES, is not among them.
        """
        modules = [part for part in self.of_type(Namespace) if part.holder is None and is_library(part.path)]
        prefixes = tuple(f"{module.path}." for module in modules)
        settable = {name for code in self.codes.values() for name in assigned_in(code)}
        within = {part for path, part in self.parts.items() if path.startswith(prefixes)}
        return (within | set(modules)) - {module for module in modules if not settable.isdisjoint(module.keys)}

    def of_type(self, kind: type[Any]) -> Iterator[Any]:
        return (part for part in self.parts.values() if isinstance(part, kind))
