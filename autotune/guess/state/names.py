"""Which globals and attributes loading can read, by the names that its code uses."""

import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from autotune.dataset.contents import MISSING, is_installed, is_library, is_standard
from autotune.guess.state import kinds
from autotune.guess.state.code import globals_in, imports_in, names_in, packages_asked_for, takes_attribute
from autotune.guess.state.parts import Namespace
from autotune.guess.state.recording import NO_MODULE, Recording
from autotune.guess.state.walk import Place, Walk

_ANY_ATTRIBUTE = frozenset(("getattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "deepcopy"))
_ANY_MODULE = frozenset(("import_module", "__import__"))
NOT_FOR_LOADING = frozenset(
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


class Names:
    """The names that loading's code uses. It adds to a walk what they stand for."""

    def __init__(self, walk: Walk, recording: Recording, not_for_loading: frozenset[str]) -> None:
        self.codes: dict[int, types.CodeType] = {}  # outside the common libraries
        self.has_entropy = False
        self._walk = walk
        self._recorded = recording.codes
        self._not_for_loading = not_for_loading
        self._read_codes: dict[int, types.CodeType] = {}
        self._namespaces: dict[int, Namespace] = {}
        self._names = {"forward": 1}  # with the hops to the code that has it
        self._unnamed: defaultdict[str, list[tuple[Namespace, bool]]] = defaultdict(list)
        self._names_anything = False

    def code(self, code: types.CodeType, namespace: dict[str, Any], hops: int) -> None:
        """Take all that this code can name. `namespace` has its globals."""
        module = str(namespace.get("__name__", NO_MODULE))
        if id(code) in self._read_codes or module.startswith("autotune."):
            return
        self._read_codes[id(code)] = code
        names = names_in(code)
        if not is_library(module):
            self.codes[id(code)] = code
            if not (is_installed(module) and id(code) not in self._recorded) and _ANY_ATTRIBUTE.intersection(names):
                self._name_everything()
        for name in names:
            self._name(name, hops + 1)
        if is_standard(module):  # its globals hold no data
            self.has_entropy |= any(kinds.gives_entropy(namespace.get(name)) for name in globals_in(code))
            return
        self._take_paired(self._globals(namespace), globals_in(code), code, hops + 1)
        for imported in filter(None, map(sys.modules.get, imports_in(code))):
            self._take_paired(self._globals(vars(imported)), names, code, hops + 1)
        if not is_installed(module) and (_ANY_MODULE.intersection(names) or {"sys", "modules"}.issubset(names)):
            self._take_own_modules(code, hops + 1)

    def function_of(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Take the user's function that ran this code, with its defaults. It may have been called by no name."""
        if not is_installed(namespace.get("__name__", NO_MODULE)):
            self._name(code.co_name, 1)
            if type(namespace.get(code.co_name)) is types.FunctionType:
                self._take(self._globals(namespace), code.co_name, 1, False)

    def _take_own_modules(self, code: types.CodeType, hops: int) -> None:
        """Some code works out a module's name, and perhaps what it calls there. Unless spelt out, it may be any."""
        names, packages = names_in(code), packages_asked_for(code)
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
            self._take_paired(self._globals(namespace), keys, code, hops)

    def _take_paired(self, part: Namespace, keys: Iterable[str], code: types.CodeType, hops: int) -> None:
        """Take these globals, and from each module among them what the same code can name."""
        names = names_in(code)
        waiting, visited = [(part, keys)], {id(part)}
        while waiting:
            part, keys = waiting.pop()
            is_pythons, is_common, is_a_packages = (
                is_standard(part.path),
                is_library(part.path),
                is_installed(part.path),
            )
            for key in keys:
                value = part.namespace.get(key, MISSING)
                if value is MISSING and (is_a_packages or keys is names):
                    continue
                is_module = isinstance(value, types.ModuleType)
                if is_pythons:
                    self.has_entropy |= kinds.gives_entropy(value) and takes_attribute(code, key)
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
        if not part.keys and self._walk.parts.get(part.path) is not part:
            self._walk.add(part)
        part.keys[key] = None
        self._walk.cost += 1
        value = part.namespace.get(key)
        self._walk.follow(Place("", None, "", hops, is_librarys), part.path_to(key), value, key)
        if isinstance(value, type) and part.holder is None and "__init__" in vars(value):
            self._walk.waiting.append(Place(value.__name__, vars(value)["__init__"], "", hops, is_librarys))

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

    def attributes(self, part: Namespace, is_librarys: bool, *, is_whole: bool) -> None:
        """Take those that some code names, now or later on, or with `is_whole` all."""
        if id(part.namespace) not in self._namespaces or part.holder is None:
            self._namespaces[id(part.namespace)] = part
        if part.holder is not None and not isinstance(part.holder, types.FunctionType):
            self._walk.add(part)
            part.wanted = None if is_whole else self._names
        for key in [key for key in part.namespace if type(key) is str]:
            if is_whole or (self._names_anything and kinds.is_data(part, key)):
                self._take(part, key, 1, is_librarys)
            elif key in self._not_for_loading:
                continue
            elif key in self._names:
                self._take(part, key, self._names[key], is_librarys)
            elif key.startswith("__") and callable(part.namespace[key]) and not _is_generated(part.namespace[key]):
                self._take(part, key, 1, is_librarys)
            else:
                self._unnamed[key].append((part, is_librarys))

    def own_globals(self) -> list[dict[str, Any]]:
        """Return those of the user's modules that loading can get at."""
        modules = (part for part in self._namespaces.values() if part.holder is None)
        return [part.namespace for part in modules if not is_installed(part.namespace.get("__name__", NO_MODULE))]

    def module(self, module: types.ModuleType) -> None:
        if not is_installed(vars(module).get("__name__", NO_MODULE)):
            self.attributes(self._globals(vars(module)), False, is_whole=False)


def _is_generated(method: Any) -> bool:
    """A dataclass's `__eq__` names every field. If loading does run it, that is recorded or trips a wire."""
    is_a_function = type(method) is types.FunctionType
    return is_a_function and method.__code__.co_filename == "<string>" and method.__name__ in ("__eq__", "__hash__")


def _is_defined_in(module: str, value: Any) -> bool:
    return issubclass(type(value), types.FunctionType | type) and value.__module__ == module
