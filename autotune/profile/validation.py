"""What a profile may hold."""

import difflib
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from autotune.errors import AutotuneError
from autotune.profile import unvalidated
from autotune.tuning.settings import LOADER_KEYS, PIPELINE_KEYS

FORMAT = 1
START_METHODS = ("fork", "spawn", "forkserver")
PIN_CHOICES = ("auto", "never", "allow")
SECTIONS = ("loader", "pipeline", "options", "machine", "workload", "evidence")
# Far above any real machine: a larger count is a typo that would take the machine down.
_MOST = 4096

_Rule = tuple[Callable[[Any], bool], str]


def _whole(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and least <= value <= _MOST


def _one_of(*choices: str | None) -> _Rule:
    return (lambda value: value in choices), "one of " + ", ".join(choice or "null" for choice in choices)


_SWITCH: _Rule = (lambda value: isinstance(value, bool), "true or false")
_COUNT: _Rule = (_whole(0), f"a whole number from 0 to {_MOST}")
_SETTING_RULES: dict[str, _Rule] = {
    "num_workers": _COUNT,
    "prefetch_factor": (lambda value: value is None or _whole(1)(value), f"null or a whole number from 1 to {_MOST}"),
    "pin_memory": _SWITCH,
    "persistent_workers": _SWITCH,
    "collation_queue_size": _COUNT,
    "cap_native_threads": _SWITCH,
    "load_between_steps": _SWITCH,
    "worker_kind": _one_of("process", "thread"),
    "cache_ram_gb": (lambda value: type(value) in (int, float) and 0 <= value < sys.maxsize, "a number, 0 or more"),
}
_OPTION_RULES = {"start_method": _one_of(*START_METHODS, None), "pin_memory": _one_of(*PIN_CHOICES)}


def check_document(document: Any) -> None:
    """Raise AutotuneError unless `document` is a valid profile."""
    if not isinstance(document, Mapping) or "format" not in document:
        raise AutotuneError(f"this is not a profile: it needs the line `format: {FORMAT}` at the top level.")
    _check_format(document["format"])
    _check_keys(document, ("format", *SECTIONS), "")
    for name in SECTIONS:
        if document.get(name) is not None and not isinstance(document[name], Mapping):
            raise AutotuneError(f"`{name}` must hold `key: value` lines, not {reprlib.repr(document[name])}.")
    _check_section("options", document.get("options") or {}, _OPTION_RULES.keys(), _OPTION_RULES)
    _check_answers(document, "")
    for name, other in other_loaders_in(document.get("workload") or {}).items():
        _check_answers(other, f"workload.other_loaders.{name}.")


def other_loaders_in(workload: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the sections of each further loader of a job: its `loader`, `pipeline`, `workload` and `evidence`."""
    return {
        str(name): {key: dict(part) for key in SECTIONS if isinstance(part := other.get(key), Mapping)}
        for name, other in unvalidated.mapping(workload.get("other_loaders")).items()
        if isinstance(other, Mapping)
    }


def _check_answers(document: Mapping[str, Any], prefix: str) -> None:
    loader, pipeline = document.get("loader") or {}, document.get("pipeline") or {}
    _check_section(f"{prefix}loader", loader, LOADER_KEYS, _SETTING_RULES)
    _check_section(f"{prefix}pipeline", pipeline, PIPELINE_KEYS, _SETTING_RULES)
    _check_combination(f"{prefix}loader", loader, loader.get("num_workers"))
    _check_combination(f"{prefix}pipeline", pipeline, pipeline.get("num_workers", loader.get("num_workers")))


def _check_format(number: Any) -> None:
    if type(number) is not int or number < 1:
        raise AutotuneError(f"`format` is {reprlib.repr(number)}. Write `format: {FORMAT}`.")
    if number > FORMAT:
        raise AutotuneError(f"`format` is {number}, and this autotune reads up to format {FORMAT}. Upgrade autotune.")


def _check_keys(mapping: Mapping[Any, Any], known: Iterable[str], prefix: str) -> None:
    known = list(known)
    for key in mapping:
        if key in known:
            continue
        if key in LOADER_KEYS:
            remedy = "Move it under `loader`."
        elif key in PIPELINE_KEYS:
            remedy = "Move it under `pipeline`."
        elif close := difflib.get_close_matches(str(key), known, n=1):
            remedy = f"Did you mean `{close[0]}`?"
        else:
            remedy = f"The keys here are: {', '.join(known)}."
        raise AutotuneError(f"unknown key `{prefix}{key}`. {remedy}")


def _check_section(name: str, section: Mapping[str, Any], known: Iterable[str], rules: Mapping[str, _Rule]) -> None:
    _check_keys(section, known, f"{name}.")
    for key, value in section.items():
        accepts, wanted = rules[key]
        if not accepts(value):
            raise AutotuneError(f"`{name}.{key}` is {reprlib.repr(value)}. It must be {wanted}.")


def _check_combination(name: str, section: Mapping[str, Any], workers: int | None) -> None:
    for key, harmless in (("prefetch_factor", "null"), ("persistent_workers", "false")):
        if workers == 0 and section.get(key):
            raise AutotuneError(
                f"`{name}.{key}` needs workers, but `num_workers` is 0. Set it to {harmless}, or add workers."
            )
