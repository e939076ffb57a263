"""Sending a worker that is not forked all that loading reads, so that it need not trust its own imports."""

import decimal
import functools
import io
import linecache
import logging
import marshal
import pickle
import sys
import types
import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from autotune.dataset.contents import MISSING, SCALARS, is_installed, is_library
from autotune.guess.state import natives, parts
from autotune.guess.state.fingerprint import fingerprint
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import PackedCode, Recording

_MAIN = "__main__"


@dataclass
class Shipment:
    """The state that no pickle of the dataset holds, as the trainer has it."""

    globals: list[tuple[str, str, Any]]  # a module's name, a name in it, and the value
    class_attributes: list[tuple[type, str, Any]]
    cells: list[tuple[types.FunctionType, int, Any]]
    levels: dict[str, int]
    disabled_level: int
    filters: list[Any]
    dtype: torch.dtype
    has_grad: bool
    numpy_errors: dict[str, str] | None
    decimal_context: decimal.Context

    @classmethod
    def of(cls, reach: Reach) -> "Shipment":
        loggers = {
            name: one for name, one in logging.root.manager.loggerDict.items() if isinstance(one, logging.Logger)
        }
        shipment = cls(
            globals=[],
            class_attributes=[],
            cells=[],
            levels={"": logging.root.level} | {name: one.level for name, one in loggers.items() if one.level},
            disabled_level=logging.root.manager.disable,
            filters=[one for one in warnings.filters if one[2].__module__ in ("builtins", _MAIN) or one[0] == "error"],
            dtype=torch.get_default_dtype(),
            has_grad=torch.is_grad_enabled(),
            numpy_errors=sys.modules["numpy"].geterr() if "numpy" in sys.modules else None,
            decimal_context=decimal.getcontext(),
        )
        for part in reach.of_type(parts.Namespace):
            shipment._add_attributes(part)
        for path, function in reach.functions.items():
            cell = reach.parts[path]
            assert isinstance(cell, parts.Cell)
            if _is_importable(function) and _must_travel(function.__globals__.get("__name__"), "", cell.value):
                at = [one is cell.holder for one in function.__closure__ or ()].index(True)
                shipment.cells.append((function, at, cell.value))
        return shipment

    def _add_attributes(self, part: parts.Namespace) -> None:
        values = [(key, part.namespace.get(key, MISSING)) for key in part.keys]
        if part.holder is None:
            module = str(part.namespace.get("__name__"))
            self.globals += [(module, key, value) for key, value in values if _must_travel(module, key, value)]
        elif isinstance(kind := part.holder, type) and _is_importable(kind):
            data = [(key, value) for key, value in values if not hasattr(type(value), "__get__")]
            self.class_attributes += [(kind, key, one) for key, one in data if _must_travel(kind.__module__, key, one)]

    def install(self) -> None:
        """In the worker."""
        linecache.clearcache()  # of an earlier assignment, in case the trainer's cannot travel
        for module, key, value in self.globals:
            for namespace in _globals_of(module):
                if not is_installed(module) or fingerprint(namespace.get(key)) != fingerprint(value):
                    namespace[key] = value
        for kind, key, value in self.class_attributes:
            if not is_installed(kind.__module__) or fingerprint(vars(kind).get(key)) != fingerprint(value):
                type.__setattr__(kind, key, value)
        for function, at, value in self.cells:
            (function.__closure__ or ())[at].cell_contents = value
        for name, level in self.levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.disabled_level)
        warnings.resetwarnings()
        warnings.filters.extend(self.filters)  # type: ignore[attr-defined]
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.has_grad)
        decimal.setcontext(self.decimal_context)
        if self.numpy_errors:
            import_module("numpy").seterr(**self.numpy_errors)


def codes_to_send(recording: Recording) -> list[PackedCode]:
    return [one for one in recording.packed() if not is_library(one.module)]


def recording_of(sent: list[PackedCode]) -> Recording:
    """In the worker."""
    imported = [one for one in sent if one.module in sys.modules]
    codes = [(marshal.loads(one.marshalled), _globals_of(one.module)[0]) for one in imported]
    return Recording({id(code): (code, namespace) for code, namespace in codes})


def _must_travel(module: Any, key: str, value: Any) -> bool:
    """The script's own data must, or no worker starts. A package's data goes along where it can."""
    if value is MISSING or key.startswith("__") or isinstance(value, (types.ModuleType, *natives.LOCKS)):
        return False
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return not is_installed(module) and _is_importable(value) and getattr(value, "__name__", None) != key
    if not is_installed(module):
        return not isinstance(value, io.TextIOWrapper) or value not in (sys.stdout, sys.stderr)
    if callable(value) or (is_library(module) and (key.startswith("_") or type(value) not in SCALARS)):
        return False
    try:
        pickle.dumps(value)
    except Exception:  # whatever its own pickling raises
        return False
    return True


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return (
        functools.reduce(lambda owner, name: getattr(owner, name, None), value.__qualname__.split("."), module) is value
    )


def _globals_of(module: str) -> list[dict[str, Any]]:
    """A worker's copy of the script has two: the one that its functions use, and that of the module."""
    namespace = vars(import_module(module))
    if module != _MAIN:
        return [namespace]
    holders = [namespace, *(vars(one) for one in namespace.values() if isinstance(one, type))]
    functions = (one for holder in holders for one in holder.values() if isinstance(one, types.FunctionType))
    used = next((one.__globals__ for one in functions if one.__globals__.get("__name__") == "__mp_main__"), namespace)
    return [used, namespace]
