"""Running code right after a module is imported, without importing it ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
_executing: set[str] = set()


def when_imported(module_name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback(module)` once: when the module's body has run, or now if it already has."""
    module = sys.modules.get(module_name)
    if module is not None and module_name not in _executing:
        callback(module)
        return
    _waiting.setdefault(module_name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Finds a module as the other finders would, and has its loader tell us once it has run."""

    def __init__(self) -> None:
        # Other import hooks also ask every finder, which would lead back here.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Finding is not importing: callbacks stay registered until the body has run.
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """A module's own loader, which also calls those who wait for the module."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        # Resource readers dispatch on the loader's type, so the module gets its real one back.
        self._spec.loader = module.__loader__ = self._loader
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
        for callback in _waiting.pop(name, []):
            callback(sys.modules.get(name, module))


_finder = _Finder()
