"""Finding all that loading can read: what its objects hold, and what its code can name, in any package."""

import functools
import gc
import io
import logging
import os
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch

from autotune.dataset.contents import MEMO, MISSING, SCALARS, is_installed, is_library, kept_by, slots_of
from autotune.dataset.generators import Generator, generator_in, is_global
from autotune.dataset.raw import extent, is_array, is_dense
from autotune.guess.state import kinds, natives, parts
from autotune.guess.state.code import NO_MODULE, Recording, globals_in, imports_in, names_in, packages_asked_for
from autotune.guess.state.opaque import Native
from autotune.guess.state.parts import Namespace, Part

# A container whose entries would cost more than the first figure on each look, about a millisecond, is very large.
# So is each further one beyond the second.
_MOST_COST_OF_ONE, _MOST_COST = 25_000, 50_000
_ALWAYS_ENTERED, _PROBED = 16, 64
# Into a package's functions that were not seen to run, calls are followed this far.
_MOST_HOPS = 2
# A package's globals can lead to thousands of objects of its own classes, such as a parser's states. The nearest count.
_MOST_PACKAGES_OBJECTS = 300
_PLAIN = (list, tuple, dict, set)
_ANY_ATTRIBUTE = frozenset(("getattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "deepcopy"))
_ANY_MODULE = frozenset(("import_module", "__import__"))
_NOT_FOR_LOADING = frozenset(
    [
        "__init__",
        "__new__",
        "__post_init__",
        "__init_subclass__",
        "__repr__",
        "__del__",
        "__getstate__",
        "__setstate__",
        "__reduce__",
        "__reduce_ex__",
        "__annotate_func__",
        "__annotate__",
        "__setattr__",
        "__delattr__",
        "__dir__",
    ]
)
_CELL = vars(types.CellType)["cell_contents"]


class _Place(NamedTuple):
    """A value that is yet to be looked at, and how it was reached."""

    path: str
    value: Any
    name: str = ""  # by which code takes hold of it
    hops: int = 0
    is_librarys: bool = False  # through a global of a package


class Reach:
    """The state that some roots lead to. Code that was recorded counts wherever it lives."""

    not_for_loading = _NOT_FOR_LOADING

    def __init__(self, roots: Mapping[str, Any], recording: Recording | None = None) -> None:
        self.parts: dict[str, Part] = {}  # by path
        self.very_large: dict[str, Any] = {}  # containers whose entries were not entered
        self.generators: list[Generator] = []
        self.handles: dict[str, Any] = {}  # open files, connections and other native objects
        self.on_device: str | None = None  # a tensor that is not in the host's memory
        self.codes: dict[int, types.CodeType] = {}  # outside the common libraries
        self.functions: dict[str, types.FunctionType] = {}  # whose cells are parts, by the cell's path
        self.has_entropy = False  # it can read the clock, or ask the system for random bytes
        self.recording = recording or Recording()
        self._recorded = self.recording.codes
        self._seen: dict[int, Any] = {}
        self._containers: dict[int, parts.Container] = {}
        self._namespaces: dict[int, Namespace] = {}
        self._names = {"forward": 1}  # with the hops to the code that has it
        self._unnamed: defaultdict[str, list[tuple[Namespace, bool]]] = defaultdict(list)
        self._names_anything = False
        self._cost = 0.0
        self._packages_objects = 0
        self._waiting = deque(_Place(path, value) for path, value in roots.items())
        for code, namespace in self._recorded.values():
            if not is_library(namespace.get("__name__", NO_MODULE)):
                self._code(code, namespace, 0)
        self._walk()
        for code, namespace in self._recorded.values():
            self._code(code, namespace, 0)
        self._walk()

    def _walk(self) -> None:
        while self._waiting:
            place = self._waiting.popleft()
            if id(place.value) not in self._seen:
                self._visit(place)
            if container := self._containers.get(id(place.value)):
                container.names.add(place.name)

    def _follow(self, origin: _Place, path: str, value: Any, name: str = "") -> None:
        if (
            type(value) not in SCALARS
            and value is not MISSING
            and not (origin.is_librarys and kinds.is_machinery(value))
        ):
            self._waiting.append(_Place(path, value, name, origin.hops, origin.is_librarys))

    def _add(self, part: Part) -> None:
        while part.path in self.parts:
            part.path += "'"
        self.parts[part.path] = part

    def _visit(self, place: _Place) -> None:
        path, value = place.path, place.value
        kind = type(value)
        if natives.is_constant(value) or value is os.environ or value is sys.modules or is_global(value):
            return
        self._seen[id(value)] = value
        self._cost += kinds.COST_OF_AN_OBJECT
        if generator := generator_in(path, value):
            self.generators.append(generator)
        elif issubclass(kind, types.ModuleType):
            self._module(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, torch.Tensor) or is_array(value):
            self._numbers(place)
        elif not self._callable(place):
            self._object(place)

    def _callable(self, place: _Place) -> bool:
        path, value = place.path, place.value
        kind = type(value)
        if kind is types.FunctionType:
            self._function(place)
        elif kind in (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType):
            self.has_entropy |= kinds.gives_entropy(value)
            if not isinstance(value.__self__, types.ModuleType):
                self._follow(place, path, value.__self__)
            self._follow(place, path, getattr(value, "__func__", None))
        elif issubclass(kind, (*kinds.WRAPPERS, functools.partial, types.MappingProxyType)):
            for held in gc.get_referents(value):
                self._follow(place, path, None if isinstance(held, type) and held is kind else held)
        elif kind is MEMO:
            self._memo(place)
        else:
            return False
        return True

    def _memo(self, place: _Place) -> None:
        memo = place.value
        self._follow(place, place.path, memo.__wrapped__)
        if is_library(memo.__module__):
            return
        self._add(parts.Memo(f"the cache of {memo.__name__}", memo))
        results = [one for one in kept_by(memo) if isinstance(one, list | dict | set | torch.Tensor) or is_array(one)]
        if len(results) <= _ALWAYS_ENTERED:
            for result in results:
                self._follow(place, f"{memo.__name__}()", result)

    def _function(self, place: _Place) -> None:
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
                self._add(part)
                self.functions[part.path] = function
            self._follow(place, part.path, part.value, variable)
        if is_library(module):
            return
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow(place, f"a default of {name}", default)
        self._attributes(Namespace(name, function, vars(function)), place.is_librarys, is_whole=False)
        self._code(code, function.__globals__, hops)

    def _code(self, code: types.CodeType, namespace: dict[str, Any], hops: int) -> None:
        module = str(namespace.get("__name__", NO_MODULE))
        if id(code) in self._seen or module.startswith("autotune."):
            return
        self._seen[id(code)] = code
        names = names_in(code)
        if not is_library(module):
            self.codes[id(code)] = code
            if not (is_installed(module) and id(code) not in self._recorded) and _ANY_ATTRIBUTE.intersection(names):
                self._name_everything()
        for name in names:
            self._name(name, hops + 1)
        if kinds.is_standard(module):  # its globals are caches and registries
            self.has_entropy |= any(kinds.gives_entropy(namespace.get(name)) for name in globals_in(code))
            return
        self._take_paired(self._globals(namespace), globals_in(code), names, hops + 1)
        for imported in filter(None, map(sys.modules.get, imports_in(code))):
            self._take_paired(self._globals(vars(imported)), names, names, hops + 1)
        if not is_installed(module) and (_ANY_MODULE.intersection(names) or {"sys", "modules"}.issubset(names)):
            self._take_own_modules(names, packages_asked_for(code), hops + 1)

    def _take_own_modules(self, names: tuple[str, ...], packages: frozenset[str] | None, hops: int) -> None:
        """Some code works out a module's name, and perhaps what it calls there. Unless spelt out, it may be any."""
        calls_anything = bool(_ANY_ATTRIBUTE.intersection(names))
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            if type(module) is not types.ModuleType or is_installed(name) or package == "autotune":
                continue
            if packages is not None and package not in packages:
                continue
            namespace = vars(module)
            keys = [key for key in names if key in namespace]
            if calls_anything and name not in ("__main__", "__mp_main__"):
                keys += [key for key, value in namespace.items() if _is_defined_in(name, value)]
            self._take_paired(self._globals(namespace), keys, names, hops)

    def _take_paired(self, part: Namespace, keys: Iterable[str], names: tuple[str, ...], hops: int) -> None:
        """Take these globals, and from each module among them what the same code can name."""
        waiting, visited = [(part, keys)], {id(part)}
        while waiting:
            part, keys = waiting.pop()
            is_standard, is_common, is_a_packages = (
                kinds.is_standard(part.path),
                is_library(part.path),
                is_installed(part.path),
            )
            for key in keys:
                value = part.namespace.get(key, MISSING)
                if value is MISSING and (is_a_packages or keys is names):
                    continue
                is_module = isinstance(value, types.ModuleType)
                if is_standard:
                    self.has_entropy |= kinds.gives_entropy(value)
                elif not (is_common and (is_module or callable(value))):  # of a common library, only its settings
                    self._take(part, key, hops, is_a_packages)
                if is_module and id(inner := self._globals(vars(value))) not in visited:
                    visited.add(id(inner))
                    waiting.append((inner, names))

    def _globals(self, namespace: dict[str, Any]) -> Namespace:
        if id(namespace) not in self._namespaces:
            name = str(namespace.get("__name__", NO_MODULE)).replace("__mp_main__", "__main__")
            self._namespaces[id(namespace)] = Namespace(name, None, namespace)
        return self._namespaces[id(namespace)]

    def _take(self, part: Namespace, key: str, hops: int, is_librarys: bool) -> None:
        if key in part.keys:
            return
        if not part.keys and self.parts.get(part.path) is not part:
            self._add(part)
        part.keys[key] = None
        self._cost += 1
        value = part.namespace.get(key)
        self._follow(_Place("", None, "", hops, is_librarys), part.path_to(key), value, key)
        if isinstance(value, type) and part.holder is None and "__init__" in vars(value):
            self._waiting.append(_Place(value.__name__, vars(value)["__init__"], "", hops, is_librarys))

    def _name(self, name: str, hops: int) -> None:
        if name not in self._names:
            self._names[name] = hops
            for part, is_librarys in self._unnamed.pop(name, ()):
                self._take(part, name, hops, is_librarys)

    def _name_everything(self) -> None:
        """Some code works out the names of attributes, so it may read any. Methods still go by their names."""
        if self._names_anything:
            return
        self._names_anything = True
        for key, waiting in list(self._unnamed.items()):
            for part, is_librarys in waiting:
                if kinds.is_data(part, key):
                    self._take(part, key, 1, is_librarys)

    def _attributes(self, part: Namespace, is_librarys: bool, *, is_whole: bool) -> None:
        if id(part.namespace) not in self._namespaces or part.holder is None:
            self._namespaces[id(part.namespace)] = part
        if part.holder is not None and not isinstance(part.holder, types.FunctionType):
            self._add(part)
            part.wanted = None if is_whole else self._names
        for key in [key for key in part.namespace if type(key) is str]:
            if is_whole or (self._names_anything and kinds.is_data(part, key)):
                self._take(part, key, 1, is_librarys)
            elif key in self.not_for_loading:
                continue
            elif key in self._names:
                self._take(part, key, self._names[key], is_librarys)
            elif key.startswith("__") and callable(part.namespace[key]):
                self._take(part, key, 1, is_librarys)
            else:
                self._unnamed[key].append((part, is_librarys))

    def _module(self, module: types.ModuleType) -> None:
        if not is_installed(vars(module).get("__name__", NO_MODULE)):
            self._attributes(self._globals(vars(module)), False, is_whole=False)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self._waiting.append(_Place(base.__name__, base))
        module = kind.__module__ if type(kind.__module__) is str else None
        if not is_library(module):
            (namespace,) = gc.get_referents(vars(kind))
            self._attributes(Namespace(kind.__name__, kind, namespace), is_installed(module), is_whole=False)

    def _numbers(self, place: _Place) -> None:
        path, value = place.path, place.value
        if isinstance(value, torch.Tensor) and not is_dense(value):
            self.on_device = self.on_device or (None if value.is_cpu else path)
            self._add(parts.Reading(path, value, lambda tensor: tensor._version))
            return
        if type(value).__name__ == "memmap":
            self.handles[path] = value
        if natives.can_be_written(value):
            self._add(parts.Numbers(path, value))
            self._cost += kinds.COST_OF_NUMBERS
        if is_array(value) and value.dtype == object and value.ndim:
            self._enter(place, value.flat, value.size, enumerate(value.flat))

    def _object(self, place: _Place) -> None:
        path, value = place.path, place.value
        kind = type(value)
        if read := natives.reader_of(value):
            self._add(parts.Reading(path, value, read))
        if list_referents := natives.referents_of(value):
            self._add(parts.Referents(path, value, list_referents))
            held = list_referents(value)
            self._enter(place, held, len(held), zip(natives.keys_of(value, len(held)), held, strict=False))
            if is_library(kind.__module__):
                return
        if issubclass(kind, logging.Logger):
            return
        if natives.is_buffer(value):
            self._add(parts.Numbers(path, value, natives.span_of_buffer))
        elif issubclass(kind, list | tuple | dict | set | frozenset):
            self._container(place)
        elif issubclass(kind, io.IOBase) or natives.is_native(kind):
            self._handle(place)
        self._packages_objects += place.is_librarys and kind not in _PLAIN
        if kind not in _PLAIN and not (place.is_librarys and self._packages_objects > _MOST_PACKAGES_OBJECTS):
            self._instance(place)

    def _handle(self, place: _Place) -> None:
        value = place.value
        if not (place.is_librarys or value is sys.stdout or value is sys.stderr):
            self.handles[place.path] = value
            if not kinds.is_standard(type(value).__module__) and not isinstance(value, io.IOBase):
                self._add(Native(place.path, value))
        if type(value).__module__ in ("_csv", "_pickle") or isinstance(value, io.IOBase):
            for held in gc.get_referents(value):  # the file beneath
                if isinstance(held, io.IOBase | types.BuiltinFunctionType | types.MethodType):
                    self._follow(place, place.path + ".file", held)

    def _instance(self, place: _Place) -> None:
        path, value = place.path, place.value
        kind: Any = type(value)
        self._waiting.append(_Place(kind.__name__, kind))
        for slot in slots_of(kind):
            self._add(part := parts.Cell(f"{path}.{slot.__name__}", value, slot))
            self._follow(place, part.path, part.value, slot.__name__)
        if issubclass(kind, threading.local):
            namespace = threading.local.__getattribute__(value, "__dict__")
        else:
            try:
                namespace = object.__getattribute__(value, "__dict__")
            except (AttributeError, TypeError):
                return
        if type(namespace) is dict:
            self._attributes(Namespace(path, value, namespace), place.is_librarys, is_whole=kinds.is_read_whole(kind))

    def _container(self, place: _Place) -> None:
        path, value = place.path, place.value
        for kind, part_type in ((list, parts.Items), (dict, parts.Entries), (set, parts.Members)):
            if isinstance(value, kind):
                self._containers[id(value)] = part = part_type(path, value)
                self._add(part)
        if isinstance(value, dict):
            self._enter(place, dict.values(value), dict.__len__(value), dict.items(value))
        elif isinstance(value, list | tuple):
            base: Any = list if isinstance(value, list) else tuple
            self._enter(place, base.__iter__(value), base.__len__(value), enumerate(base.__iter__(value)))
        elif type(value) in (set, frozenset):
            self._enter(place, value, len(value), enumerate(value))

    def _enter(self, place: _Place, values: Iterable[Any], size: int, items: Iterable[tuple[Any, Any]]) -> None:
        """Follow a container's entries, unless comparing them all before each batch would take too long."""
        self._cost += min(size, parts.LARGE)
        is_list = isinstance(place.value, list) and size  # a subclass's own `__getitem__` may load a sample
        is_of_datasets = is_list and isinstance(list.__getitem__(place.value, 0), torch.utils.data.Dataset)
        if size > _ALWAYS_ENTERED and not is_of_datasets:  # no index would lead to the one that a batch uses
            if isinstance(place.value, list | tuple) and type(place.value).__module__ == "builtins":
                probed = list(place.value[:: size // _PROBED + 1])
            else:
                probed = list(islice(values, _PROBED))
            cost = size * sum(map(kinds.cost_of, probed)) / len(probed)
            if not cost and size > _MOST_COST_OF_ONE // 10:
                return
            if cost > min(_MOST_COST_OF_ONE, _MOST_COST - self._cost):
                if not place.is_librarys or type(probed[0]) in _PLAIN or extent(probed[0]):
                    self.very_large[place.path] = place.value
                items = islice(items, 2)  # for their classes
            else:
                self._cost += cost / 2  # or many containers would all be entered before any has counted
        for key, value in items:
            if type(value) not in SCALARS:
                self._follow(place, f"{place.path}[{key if type(key) in SCALARS else '...'!r}]", value)

    def librarys_own(self) -> set[Part]:
        """Return the parts in the globals of the common libraries, which keep notes there as they are used."""
        modules = [part.path for part in self.of_type(Namespace) if part.holder is None and is_library(part.path)]
        prefixes = tuple(f"{module}." for module in modules)
        return {part for path, part in self.parts.items() if path in modules or path.startswith(prefixes)}

    def of_type(self, kind: type[Any]) -> Iterator[Any]:
        return (part for part in self.parts.values() if isinstance(part, kind))


def _is_defined_in(module: str, value: Any) -> bool:
    return issubclass(type(value), types.FunctionType | type) and value.__module__ == module
