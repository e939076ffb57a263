"""In a worker: seeing which entries loading takes from a list, a tuple, a deque or a dict.

Python has no hook for that, so the container is an instance of a subclass while a batch loads. It keeps its identity.
A subclass of the user's gets such a subclass for its base instead.
"""

import contextlib
import ctypes
import functools
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

EVERY_KEY: Any = object()
Listener = Callable[[Any], None]  # told of a key before it is used

_KINDS = (list, tuple, deque, dict, defaultdict, OrderedDict)
_OF_ANY_BY_KEY = ("__getitem__", "__setitem__", "__delitem__")
_OF_A_DICT_BY_KEY = ("get", "setdefault", "pop")
# These hand out no entry. Every other method counts as taking them all.
_OF_ANY_WITHOUT_ENTRIES = ("__len__", "__getattribute__", "__sizeof__", "__hash__", "append", "extend", "clear")
_OF_A_DICT_WITHOUT_ENTRIES = ("__iter__", "__reversed__", "__contains__", "__missing__", "keys", "move_to_end")
_TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)

_listeners: dict[int, list[Listener]] = {}  # by the container's id
_watched: dict[int, Any] = {}  # the plain ones, by id
_lock = threading.RLock()  # loading may have threads of its own
_is_quiet = False


def is_plain(value: Any) -> bool:
    """Whether it is one of Python's own containers, watched or not."""
    return type(value) in _KINDS or id(value) in _watched


def watch(container: Any, listener: Listener) -> None:
    """Until the end of `watching`."""
    kind: type = type(container)
    if kind in _KINDS:
        _watched[id(container)] = container
        _set_type(container, _subclass_of(kind))
    elif not is_plain(container):
        _rebase(kind)
    _listeners.setdefault(id(container), []).append(listener)


@functools.cache
def _rebase(kind: type) -> None:
    """Its own methods then tell of what they take through `super()`. A native class is left as it is."""
    for one in kind.__mro__[:-1]:
        if one in _KINDS or one.__module__ == __name__:
            return
        bases = tuple(_base_for(base) if base in _KINDS else base for base in one.__bases__)
        if bases != one.__bases__:
            with contextlib.suppress(TypeError):
                type.__setattr__(one, "__bases__", bases)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    try:
        yield
    finally:
        with _lock:
            for container in _watched.values():
                _set_type(container, type(container).__base__)
            _watched.clear()
            _listeners.clear()


def _set_type(value: Any, kind: Any) -> None:
    """Python refuses this for its own types. The layouts are the same, and an instance owns a reference to its type."""
    earlier = type(value)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))
    ctypes.c_void_p.from_address(id(value) + _TYPE_OFFSET).value = id(kind)
    if earlier not in _KINDS:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(earlier))


@functools.cache
def _subclass_of(kind: Any) -> type:
    methods = _telling_methods(kind)
    # Copies and pickles are of the plain type.
    methods["__new__"] = lambda _subclass, *arguments, **options: kind(*arguments, **options)
    methods["__reduce_ex__"] = _telling(functools.partial(_reduced, kind))
    methods["__class__"] = property(lambda _self: kind)
    return type(kind.__name__, (kind,), methods)


@functools.cache
def _base_for(kind: Any) -> type:
    return type(kind.__name__, (kind,), _telling_methods(kind))


def _telling_methods(kind: Any) -> dict[str, Any]:
    by_key: tuple[str, ...] = _OF_ANY_BY_KEY
    left_alone: tuple[str, ...] = _OF_ANY_WITHOUT_ENTRIES
    methods: dict[str, Any] = {"__radd__": _telling(lambda _self, _other: NotImplemented)}
    if issubclass(kind, dict):
        by_key, left_alone = by_key + _OF_A_DICT_BY_KEY, left_alone + _OF_A_DICT_WITHOUT_ENTRIES
        methods["__iter__"] = lambda self: kind.__iter__(self)  # or `dict(it)` would read the entries directly
    for name in dir(kind):
        method = getattr(kind, name)
        if getattr(method, "__objclass__", object) is not object and callable(method) and name not in left_alone:
            methods[name] = _telling(method, is_by_key=name in by_key)
    return {**methods, "__slots__": (), "__module__": __name__, "__hash__": kind.__hash__}


def _telling(method: Any, *, is_by_key: bool = False) -> Any:
    def tell_and_call(self: Any, /, *arguments: Any, **options: Any) -> Any:
        _tell(self, arguments[0] if is_by_key and arguments else EVERY_KEY)
        return method(self, *arguments, **options)

    return tell_and_call


def _tell(container: Any, key: Any) -> None:
    with _lock:
        if not _is_quiet:
            with quietly():
                for listener in list(_listeners.get(id(container), ())):
                    listener(key)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For lookups of our own."""
    global _is_quiet
    with _lock:
        was_quiet, _is_quiet = _is_quiet, True
        try:
            yield
        finally:
            _is_quiet = was_quiet


def _reduced(kind: Any, container: Any, _protocol: int) -> Any:
    if kind in (list, tuple, dict):
        return kind, (kind(container),)
    return kind, *kind.__reduce__(container)[1:]
