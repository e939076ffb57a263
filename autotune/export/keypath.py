"""Places in a parsed config, such as `data.loaders[0].workers`."""

import re
from collections.abc import Iterator
from typing import Any

from autotune.errors import AutotuneError

KeyPath = tuple[str | int, ...]
MISSING: Any = object()

_STEP = re.compile(r"""(?:"([^"]+)"|'([^']+)'|([^.\[\]"']+))((?:\[[0-9]{1,9}\])*)(?:\.(?=.)|\Z)""")


def parse_path(text: str) -> KeyPath:
    path: list[str | int] = []
    position = 0
    while position < len(text) or not path:
        step = _STEP.match(text, position)
        if not step or not text.isprintable():
            raise AutotuneError(
                f"{text!r} is not a path. Join names with dots, as in data.loaders[0].workers; "
                "put a name that holds a dot in quotes."
            )
        path += [step[1] or step[2] or step[3].strip(), *map(int, re.findall(r"\d+", step[4]))]
        position = step.end()
    return tuple(path)


def show_path(path: KeyPath) -> str:
    return "".join(map(_show_step, path)).removeprefix(".")


def _show_step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    if "." in step:
        return f'."{step}"'
    return f".{step}"


def value_at(config: Any, *path: str | int) -> Any:
    """Return the value at `path`, or MISSING."""
    for step in path:
        if not _holds(config, step):
            return MISSING
        config = config[step]
    return config


def has(config: Any, *dotted_paths: str) -> bool:
    """Return whether any of the paths exists."""
    return any(value_at(config, *path.split(".")) is not MISSING for path in dotted_paths)


def settable_path(config: Any, path: KeyPath) -> KeyPath:
    """Return `path` with `items.0` read as `items[0]`, once it is known that a single value can go there."""
    walked: KeyPath = ()
    for step in path:
        holder = value_at(config, *walked)
        if isinstance(holder, list) and re.fullmatch(r"[0-9]{1,9}", str(step)):
            step = int(step)
        if lack := _why_not_settable(holder, step):
            raise AutotuneError(
                f"`{show_path(walked)}` {lack}, so `{show_path(path)}` cannot be set. Name another place with --key."
            )
        walked += (step,)
    if isinstance(value_at(config, *walked), dict | list):
        raise AutotuneError(f"`{show_path(path)}` holds several values, not one. Name one of them with --key.")
    return walked


def _why_not_settable(holder: Any, step: str | int) -> str | None:
    if isinstance(step, int) and not _holds(holder, step):
        return f"has no item {step}"
    if isinstance(step, str) and not (isinstance(holder, dict) or holder is None or holder is MISSING):
        return "is not a section of keys"
    return None


def with_value(config: Any, path: KeyPath, value: Any) -> Any:
    """Return a copy with one value set, or removed if it is MISSING. Parts that aliases share are not affected."""
    if not path:
        return value
    copy: Any = config.copy() if isinstance(config, dict | list) else {}
    copy[path[0]] = with_value(value_at(config, path[0]), path[1:], value)
    if copy[path[0]] is MISSING:
        del copy[path[0]]
    return copy


def differences(left: Any, right: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(left, dict) and isinstance(right, dict):
        for key in {**left, **right}:
            yield from differences(left.get(key, MISSING), right.get(key, MISSING), (*path, key))
    elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        for index, (one, other) in enumerate(zip(left, right, strict=True)):
            yield from differences(one, other, (*path, index))
    elif not is_same(left, right):
        yield path


def is_same(left: Any, right: Any) -> bool:
    """Return whether both are equal and of one type, so 1 is not true. NaN equals itself."""
    return type(left) is type(right) and (left == right or (left != left and right != right))


def _holds(holder: Any, step: str | int) -> bool:
    if isinstance(holder, list):
        return isinstance(step, int) and step < len(holder)
    return isinstance(holder, dict) and step in holder
