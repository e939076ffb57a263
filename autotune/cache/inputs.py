"""A checksum of all that a call of the user's function can read: its arguments, its code, and what that code names."""

import dis
import functools
import hashlib
import inspect
import logging
import os
import re
import sys
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from autotune.cache.images import key_of_sealed
from autotune.cache.values import checksum_of, is_image, reduce_for_key
from autotune.dataset.contents import MEMO, attributes_of, is_installed, names_used
from autotune.dataset.traps import without_traps
from autotune.handover.packing import Packer
from autotune.profiler.authors import Author, author_of

# With these, code can read an attribute that it does not name.
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "__getattr__", "__getattribute__"}
_ANY_GLOBAL, _ANY_MODULE = {"globals", "eval", "exec"}, {"import_module", "__import__"}
_ENVIRONMENT = {"environ", "getenv", "expandvars"}
_ON_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_BOOKKEEPING = ("__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "_abc_impl", "__firstlineno__")


class Unknowable(Exception):
    """The call can read something whose changes would not show. The message says what."""


class Inputs:
    """What one call can read, now. A package counts by its name and version, and by the data of it that is named."""

    def __init__(self, function: FunctionType, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.names: set[str] = set()  # that the user's code uses
        self._seen: dict[int, tuple[int, Any]] = {}
        if arguments and _is_method_of(function, arguments[0]):
            arguments = (_read_of(arguments[0], function, arguments), *arguments[1:])
        try:
            self.key = checksum_of((function, arguments, options), self._reduce)
        except Unknowable:
            raise
        except Exception as error:  # whatever an object's own pickling raises
            raise Unknowable(f"it uses an object that cannot be compared ({error})") from None

    def _reduce(self, packer: Packer, value: Any) -> Any:
        kind = type(value)
        if value is tuple:
            return NotImplemented
        if is_image(value):
            return _reduce_image(packer, value)
        if kind.__name__ == "memmap":
            raise Unknowable("it reads from a memory map")
        if kind is MEMO and not is_installed(value.__module__):
            raise Unknowable(f"it reads from the functools cache of {value.__name__}")
        if isinstance(value, logging.Logger):
            return tuple, ([value.name, value.getEffectiveLevel()],)
        is_code = isinstance(value, FunctionType | ModuleType | property | staticmethod | classmethod)
        if not is_code and is_installed(_module_of(value)):
            return reduce_for_key(packer, value)
        if id(value) in self._seen:
            return tuple, (["again", self._seen[id(value)][0]],)
        self._seen[id(value)] = len(self._seen), value
        return tuple, (self._contents(value),)

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType):
            attributes = {name: one for name, one in vars(value).items() if not name.startswith("__")}
            return [*self._of_function(_unpatched(value)), is_users(value) and attributes]
        if isinstance(value, ModuleType):
            if not is_installed(value.__name__):
                raise Unknowable(f"it passes the module {value.__name__} around")
            return [value.__name__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, type):
            held = {name: one for name, one in vars(value).items() if name not in _BOOKKEEPING}
            return [value.__bases__, {name: one for name, one in held.items() if _is_data_or_method(name, one)}]
        if isinstance(value, dict):
            return [type(value), attributes_of(value), list(value.items())]
        if isinstance(value, list | tuple | set):
            return [type(value), attributes_of(value), list(value)]
        if isinstance(value, str | int | float):
            return [type(value), attributes_of(value), value.__getnewargs__()]
        if not hasattr(value, "__dict__") or hasattr(value, "__array_interface__") or hasattr(value, "data_ptr"):
            raise Unknowable(f"it uses a {type(value).__name__}, whose content cannot be compared")
        return [type(value), attributes_of(value)]

    def _of_function(self, function: FunctionType) -> list[Any]:
        code = without_traps(function.__code__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        held = [cell.cell_contents for name, cell in cells.items() if name != "__class__"]
        if not is_users(function):
            return [function.__module__, function.__qualname__, code.co_firstlineno, held]
        names = _names(code)
        self.names.update(names)
        if ways := _ANY_GLOBAL.intersection(_globals(code)) | _ANY_MODULE.intersection(names):
            raise Unknowable(f"it can read any variable, through {min(ways)}")
        variables = (*_globals(code), *_queried(code))
        named = {name: function.__globals__[name] for name in variables if name in function.__globals__}
        named |= {f"import {name}": sys.modules[name] for name in _imports(code) if name in sys.modules}
        if _ENVIRONMENT.intersection(names):
            held.append({name: value for name, value in os.environ.items() if not name.startswith("AUTOTUNE_")})
        held = [_named_in(one, names) for one in held]
        named = {name: _named_in(one, names) for name, one in named.items()}
        return [_checksum_of_code(code), function.__defaults__, function.__kwdefaults__, held, named]


def is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and author_of(_unpatched(function).__code__.co_filename) is Author.USER


def _module_of(value: Any) -> str:
    is_code = isinstance(value, type) or inspect.ismethoddescriptor(value)  # as is a function of Cython's
    return str(getattr(value if is_code else type(value), "__module__", "builtins"))


def _unpatched(function: FunctionType) -> FunctionType:
    while author_of(function.__code__.co_filename) is Author.AUTOTUNE:
        if not isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
            break
        function = inner
    return function


def _reduce_image(packer: Packer, image: Any) -> Any:
    if key := key_of_sealed(image):
        return tuple, ([key],)
    if getattr(image, "tile", None):  # loading it now could change what the function makes of it
        raise Unknowable("it is given an image that is yet to be loaded")
    return reduce_for_key(packer, image)


def _is_data_or_method(name: str, value: Any) -> bool:
    if name.startswith("__"):
        return isinstance(value, FunctionType) and name not in ("__init__", "__annotate_func__")
    return not inspect.ismemberdescriptor(value)


def _named_in(value: Any, names: tuple[str, ...], outer: tuple[Any, ...] = ()) -> Any:
    """Of a module, return only what these names can reach. Of a package's, that is its data, such as `sys.argv`."""
    if not isinstance(value, ModuleType):
        return value
    held = {name: vars(value)[name] for name in names if name in vars(value)}
    if is_installed(value.__name__):
        held = {name: one for name, one in held.items() if _may_be_a_setting(one)} | {"__name__": value.__name__}
    elif _ANY_ATTRIBUTE.intersection(names):
        held = {name: one for name, one in vars(value).items() if not name.startswith("__")}
    return {name: _named_in(one, names, (*outer, value)) for name, one in held.items() if not _is_among(one, outer)}


def _may_be_a_setting(value: Any) -> bool:
    is_fixed = callable(value) or hasattr(type(value), "n_fields")  # as is `sys.version_info`
    return not (is_fixed or value is os.environ or hasattr(type(value), "write"))


def _is_among(value: Any, others: tuple[Any, ...]) -> bool:
    return any(value is one for one in others)


def _is_method_of(function: FunctionType, owner: Any) -> bool:
    found = (vars(base).get(function.__name__) for base in type(owner).__mro__)
    return any(isinstance(one, FunctionType) and _unpatched(one) is function for one in found)


def _read_of(owner: Any, method: FunctionType, arguments: tuple[Any, ...]) -> Any:
    """Return what a method can read of its object. That leaves out the augmentation, and the other samples' paths."""
    attributes, bases = attributes_of(owner), type(owner).__mro__
    read: dict[str, list[Any]] = {}
    methods, others_names = [method], set[str]()
    for function in methods:
        names = _names(function.__code__)
        if function is not method:
            others_names.update(names)
        if _passes_on_its_object(without_traps(function.__code__)) or _ANY_ATTRIBUTE.intersection(names):
            return owner
        for name in (name for name in names if name not in read):
            read[name] = [vars(base)[name] for base in bases if name in vars(base)]
            inner: list[Any] = [one.fget if isinstance(one, property) else one for one in read[name]]
            if not all(is_users(one) for one in inner if _takes_the_object(one)):
                return owner
            methods += [_unpatched(one) for one in inner if is_users(one)]
    if any("__getattr__" in vars(base) for base in bases):
        return owner
    held = {name: attributes[name] for name in read if name in attributes}
    for name, place in _only_indexed(without_traps(method.__code__)).items():
        is_plain = type(held.get(name)) in (list, tuple, dict) or type(held.get(name)).__name__ == "ndarray"
        if is_plain and name not in others_names and len(methods) == len(set(methods)) and place < len(arguments):
            try:
                held[name] = held[name][arguments[place]]
            except (LookupError, TypeError):
                raise Unknowable(f"its argument is no index of {name}") from None
    return held, {name: found for name, found in read.items() if found}


def _takes_the_object(member: Any) -> bool:
    return hasattr(type(member), "__get__") and not (
        isinstance(member, staticmethod) or inspect.ismemberdescriptor(member)
    )


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(inner for one in code.co_consts if isinstance(one, CodeType) for inner in _codes(one))]


def _steps(code: CodeType) -> list[tuple[str, Any]]:
    """Return its instructions, with those that newer Pythons fuse taken apart."""
    steps: list[tuple[str, Any]] = []
    for one in dis.get_instructions(code):
        if "_FAST" in one.opname and isinstance(one.argval, tuple):
            steps += [
                (one.opname[:10], one.argval[0]),
                ("STORE" if one.opname.endswith("STORE_FAST") else "LOAD_FAST", one.argval[1]),
            ]
        elif one.opname == "BINARY_OP" and one.argrepr == "[]":
            steps.append(("BINARY_SUBSCR", None))
        elif one.opname not in ("EXTENDED_ARG", "COPY", "DUP_TOP"):
            steps.append((one.opname, one.argval))
    return steps


def _loads(step: tuple[str, Any], variable: str) -> bool:
    return step[0].startswith(("LOAD_FAST", "LOAD_DEREF")) and step[1] == variable


@functools.cache
def _passes_on_its_object(code: CodeType) -> bool:
    if not code.co_argcount:
        return True
    steps = [step for one in _codes(code) for step in _steps(one)]
    uses = (following[0] for step, following in pairwise(steps) if _loads(step, code.co_varnames[0]))
    return not all(use in _ON_AN_ATTRIBUTE for use in uses)


@functools.cache
def _only_indexed(code: CodeType) -> dict[str, int]:
    """Return the attributes that it uses only as `self.name[parameter]`, with that parameter's place."""
    steps, found = _steps(code), dict[str, int]()
    everywhere = [step for one in _codes(code) for step in _steps(one)]
    for place, parameter in enumerate(code.co_varnames[: code.co_argcount]):
        if any(operation.startswith("STORE") and name == parameter for operation, name in everywhere):
            continue
        indexed = [
            attribute[1]
            for own, attribute, index, operation in zip(steps, steps[1:], steps[2:], steps[3:], strict=False)
            if _loads(own, code.co_varnames[0]) and _loads(index, parameter) and operation[0] == "BINARY_SUBSCR"
        ]
        uses = [name for operation, name in everywhere if operation in _ON_AN_ATTRIBUTE]
        found |= {name: place for name in indexed if indexed.count(name) == uses.count(name)}
    return found


@functools.cache
def _names(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names_used(code)))


@functools.cache
def _globals(code: CodeType) -> list[str]:
    return [name for one in _codes(code) for operation, name in _steps(one) if operation.endswith("_GLOBAL")]


@functools.cache
def _queried(code: CodeType) -> list[str]:
    """Return the variables that its texts name as pandas' queries do."""
    texts = (one for inner in _codes(code) for one in inner.co_consts if type(one) is str)
    return [name for text in texts for name in re.findall(r"@(\w+)", text)]


@functools.cache
def _imports(code: CodeType) -> list[str]:
    return [name for one in _codes(code) for operation, name in _steps(one) if operation == "IMPORT_NAME"]


@functools.cache
def _checksum_of_code(code: CodeType) -> bytes:
    """It leaves out where the code stands in its file."""
    described = [
        (one.co_code, one.co_names, one.co_varnames, getattr(one, "co_exceptiontable", None), _constants(one))
        for one in _codes(code)
    ]
    return hashlib.blake2b(ascii(described).encode()).digest()


def _constants(code: CodeType) -> list[Any]:
    plain = (one for one in code.co_consts if not isinstance(one, CodeType))
    return [sorted(map(repr, one)) if isinstance(one, frozenset) else one for one in plain]
