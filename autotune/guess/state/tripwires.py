"""Noticing in a worker that a batch has gone where the walk of its code did not lead, as by a computed name."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from types import CodeType, FunctionType
from typing import Any

from torch.utils.data import Dataset

from autotune.dataset.contents import MEMO, is_installed, is_library
from autotune.guess.state.code import globals_in
from autotune.guess.state.parts import Namespace
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import Recording

Globals = dict[str, Any]

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NAMING = compile("a_global", "<globals>", "eval")
_TRIPWIRE = """
def outer({variables}):
    def tripwire(*arguments, _tripwire, **options):
        return ({delegation} _tripwire(*arguments, **options))
        ({variables})
    return tripwire
"""


class Tripwires:
    """A worker's, for as long as it lives. Nothing watches the state behind them, so a batch that trips one is dropped.

    They lie in `globals()`, in `eval`, and in each unread function of the modules and classes that the walk met.
    """

    def __init__(self) -> None:
        self._tripped = Recording()
        self._armed: dict[FunctionType, FunctionType] = {}  # each with a copy of what it was
        self._watched: dict[int, Namespace] = {}  # by the id of a module's globals
        self._own: dict[int, Globals] = {}
        self._shadowed: list[Globals] = []  # those that have our `globals`
        self._modules: set[str] = set()
        self._hears_eval = False

    def lay(self, reach: Reach, *, in_packages_datasets: bool) -> None:
        """Until `clear`."""
        namespaces = list(reach.of_type(Namespace))
        self._watched = {id(part.namespace): part for part in namespaces if part.holder is None}
        self._modules = set(sys.modules)
        self._own = {id(namespace): namespace for namespace in reach.own_globals()}
        classes = [part.holder for part in namespaces if _needs_tripwires(part.holder, in_packages_datasets)]
        read = set(map(_place_of, reach.codes.values()))
        for function in _functions_in(self._own.values(), classes):
            if _place_of(unpatched(function).__code__) not in read and not function.__code__.co_flags & _ASYNC:
                self._arm(function)
        asked_for = {name for code in reach.codes.values() for name in globals_in(code)}
        if "globals" in asked_for:
            self._shadowed = [namespace for namespace in self._own.values() if "globals" not in namespace]
        for namespace in self._shadowed:
            namespace["globals"] = functools.partial(_NotedGlobals, self, namespace)
        if asked_for & {"eval", "exec"} and not self._hears_eval:
            self._hears_eval = True
            sys.addaudithook(self._on_event)

    def clear(self) -> None:
        """A warm worker's next walk must see the functions as they were."""
        for function, original in self._armed.items():
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
            if function.__wrapped__ is original:  # type: ignore[attr-defined]
                del function.__wrapped__  # type: ignore[attr-defined]
        for namespace in self._shadowed:
            del namespace["globals"]
        self._armed, self._shadowed = {}, []

    def take(self) -> tuple[Recording, set[str]]:
        """Return the code that has tripped one since the last call, and the modules that were imported."""
        tripped, self._tripped = self._tripped, Recording()
        if len(sys.modules) == len(self._modules):
            return tripped, set()
        earlier, self._modules = self._modules, set(sys.modules)
        return tripped, {name for name in self._modules - earlier if not is_library(name)}

    def note_global(self, namespace: Globals, name: str) -> None:
        """Loading has used that global without spelling it out. Code that does stands for it."""
        part = self._watched.get(id(namespace))
        if type(name) is str and not (part and name in part.keys):
            self._note(_NAMING.replace(co_names=(name,), co_name=name), namespace)

    def _note(self, code: CodeType, namespace: Globals) -> None:
        self._tripped.codes[id(code)] = code, namespace

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and id(namespace := sys._getframe(1).f_globals) in self._own:
            for name in namespace.keys() & set(globals_in(arguments[0])):
                self.note_global(namespace, name)

    def _arm(self, function: FunctionType) -> None:
        code, own_code = function.__code__, unpatched(function).__code__
        original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, {}

        def trip(*arguments: Any, **options: Any) -> Any:
            self._note(own_code, function.__globals__)
            return original(*arguments, **options)

        self._armed[function] = original
        vars(function).setdefault("__wrapped__", original)  # for its signature
        function.__code__ = _tripwire(len(code.co_freevars), bool(code.co_flags & inspect.CO_GENERATOR))
        function.__kwdefaults__ = {"_tripwire": trip}


class _NotedGlobals(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[metaclass,misc]
    """What `globals()` returns in a worker. It is also a copy, since `eval` takes nothing but a dict."""

    def __init__(self, tripwires: Tripwires, namespace: Globals) -> None:
        dict.update(self, namespace)
        self._note = functools.partial(tripwires.note_global, namespace)
        self._namespace = namespace

    def __getitem__(self, name: str) -> Any:
        self._note(name)
        return self._namespace[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._note(name)
        self._namespace[name] = value

    def __delitem__(self, name: str) -> None:
        self._note(name)
        del self._namespace[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._namespace)

    def __len__(self) -> int:
        return len(self._namespace)


def _needs_tripwires(holder: Any, in_packages_datasets: bool) -> bool:
    """Whether it is a class of the user's, or else a package's dataset."""
    if not issubclass(type(holder), type):
        return False
    return not is_installed(holder.__module__) or (in_packages_datasets and Dataset in holder.__mro__)


def _functions_in(modules: Iterable[Globals], classes: Iterable[type]) -> set[FunctionType]:
    """Return those that they hold, also in the user's classes and beneath decorators."""
    waiting: list[Any] = [*classes, *(one for module in modules for one in list(module.values()) if _is_the_users(one))]
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)], kind = value, type(value)
        if issubclass(kind, type):
            waiting += [one for one in vars(value).values() if not issubclass(type(one), type) or _is_the_users(one)]
            waiting += filter(_is_the_users, (*value.__mro__, *type.__subclasses__(value)))
        elif kind in (staticmethod, classmethod, MEMO):
            waiting.append(value.__wrapped__)
        elif kind is property:
            waiting.append(value.fget)
        elif kind is FunctionType and unpatched(value) is value:
            waiting.append(vars(value).get("__wrapped__"))
    functions = (one for one in seen.values() if type(one) is FunctionType)
    return {one for one in functions if not _is_librarys(str(one.__globals__.get("__name__")))}


def _is_librarys(module: str) -> bool:
    """`collections` compiles each named tuple's constructor in a namespace of its own."""
    return is_library(module) or module.startswith("namedtuple_")


def _is_the_users(value: Any) -> bool:
    return issubclass(type(value), (FunctionType, type, MEMO)) and not is_installed(str(value.__module__))


def unpatched(function: FunctionType) -> FunctionType:
    """The cache may have put its own code in."""
    if "_autotune" in (function.__kwdefaults__ or ()):
        return function.__wrapped__  # type: ignore[attr-defined,no-any-return]
    return function


def _place_of(code: CodeType) -> tuple[object, ...]:
    """The same in every process."""
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_names


@functools.cache
def _tripwire(free_variables: int, is_a_generator: bool) -> CodeType:
    """A function takes only code of its own kind, with as many free variables."""
    variables = "".join(f"v{number}," for number in range(free_variables))
    namespace: Globals = {}
    exec(_TRIPWIRE.format(variables=variables, delegation="yield from" * is_a_generator), namespace)
    return namespace["outer"](*range(free_variables)).__code__  # type: ignore[no-any-return]
