"""Keeping what the leading deterministic steps of a torchvision `Compose` make of their input."""

import enum
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from autotune.cache import images as cache_images
from autotune.cache.parts import Parts, current, key_or_none, serving
from autotune.cache.values import is_image
from autotune.dataset.contents import MISSING, SCALARS
from autotune.dataset.raw import is_array, is_dense
from autotune.imports import when_imported
from autotune.patches import surround

# Torchvision's own classes, whose result depends on their input and their attributes alone.
_COSTLY = {"Resize", "CenterCrop", "Pad", "Grayscale"}
# These are passed through to reach a costly one. At the end they would only make what is kept up to four times larger.
_CHEAP = {
    "ToTensor",
    "PILToTensor",
    "ToPILImage",
    "ToImage",
    "ToDtype",
    "ConvertImageDtype",
    "Normalize",
    "RGB",
    "Identity",
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# An input that is not a sealed image is known by its checksum. That must cost much less than the steps do.
_TIMED_FIRST, _LEAST_STEPS_A_CHECKSUM = 8, 2

# By the steps' key, in this process: how often both were timed, the checksums' seconds, and the steps'.
_costs: defaultdict[bytes, list[float]] = defaultdict(lambda: [0, 0, 0])


def install() -> None:
    when_imported("torchvision.transforms.transforms", lambda module: surround(module.Compose, "__call__", _compose))
    when_imported("torchvision.transforms.v2._container", lambda module: surround(module.Compose, "forward", _compose))


def _compose(original: Any, compose: Any, /, *inputs: Any, **options: Any) -> Any:
    if (parts := current()) is None or options or not inputs or type(compose.transforms) not in (list, tuple):
        return original(compose, *inputs, **options)
    steps = list(_flattened(compose))
    count = _leading(steps)
    if not count or not (steps_key := key_or_none(list(map(_state, steps[:count])), torch.get_default_dtype())):
        return original(compose, *inputs)

    def apply(some: list[Any], given: Any) -> Any:
        given = tuple(given) if len(inputs) > 1 else (given,)
        for step in some:
            given = step(*given) if len(inputs) > 1 else (step(*given),)
        return given if len(inputs) > 1 else given[0]

    if len(inputs) > 1 and not isinstance(compose, torch.nn.Module):  # v1 takes one, and will say so
        return original(compose, *inputs)
    given = inputs if len(inputs) > 1 else inputs[0]
    return apply(steps[count:], _recall(parts, steps_key, partial(apply, steps[:count]), given))


def _flattened(compose: Any) -> Iterator[Any]:
    for step in compose.transforms:
        if type(step) is type(compose) and _name(step) == "Compose" and type(step.transforms) in (list, tuple):
            yield from _flattened(step)
        else:
            yield step


def _name(step: Any) -> str | None:
    """None for anything that may do more than torchvision's class of that name does."""
    kind, held = type(step), getattr(step, "__dict__", {})
    is_own = kind.__module__.startswith("torchvision.transforms.") and not any(map(held.get, _HOOKS))
    return kind.__name__ if is_own and "forward" not in held else None


def _leading(steps: list[Any]) -> int:
    count = 0
    for at, step in enumerate(steps, 1):
        name = _name(step)
        if (name not in _COSTLY and name not in _CHEAP) or getattr(step, "inplace", False):
            break
        if not _is_plain(_state(step)):
            break
        count = at if name in _COSTLY else count
    return count


def _state(step: Any) -> tuple[type, dict[str, Any]]:
    return type(step), {name: value for name, value in vars(step).items() if name not in _modules_own()}


@cache
def _modules_own() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return isinstance(value, (*SCALARS, enum.Enum, torch.dtype, type, torch.Tensor)) or is_array(value)


def _recall(parts: Parts, steps_key: bytes, apply: Callable[[Any], Any], given: Any) -> Any:
    """v2 takes any nest of images, masks and boxes, and passes the rest through."""
    leaves, nest = tree_flatten(given)
    for leaf in leaves:
        cache_images.seal_if_unread(leaf)
    sealed = [cache_images.key_of_sealed(leaf) if is_image(leaf) else None for leaf in leaves]
    by_content, costs, began = not any(sealed), _costs[steps_key], time.perf_counter()
    is_too_cheap = costs[0] >= _TIMED_FIRST and costs[2] < _LEAST_STEPS_A_CHECKSUM * costs[1]
    if by_content and (is_too_cheap or not parts.contents_repeat):
        return apply(given)
    known = [(key, None if key else leaf) for key, leaf in zip(sealed, leaves, strict=True)]
    if not (key := key_or_none(steps_key, known, None if nest.is_leaf() else repr(nest))):
        return apply(given)
    key_seconds = time.perf_counter() - began

    def make() -> list[tuple[int | None, Any]]:
        """For each leaf of the result, its place in the input or else its value."""
        twins = [cache_images.unsealed_twin(leaf) if key else leaf for key, leaf in zip(sealed, leaves, strict=True)]
        places = {id(twin): at for at, twin in enumerate(twins)}
        results = nest.flatten_up_to(apply(tree_unflatten(twins, nest)))
        return [(places[id(one)], None) if id(one) in places else (None, one) for one in results]

    began, kept = time.perf_counter(), parts.get(key)
    if by_content:
        parts.count_content(is_hit=kept is not MISSING)
    if kept is MISSING:
        with serving(None):
            kept = make()
        seconds = time.perf_counter() - began
        if by_content:
            costs[:] = costs[0] + 1, costs[1] + key_seconds, costs[2] + seconds
        borrowed = frozenset(map(_address, leaves))
        parts.keep(key, kept, seconds=0 if by_content else seconds, borrowed=borrowed)
    else:
        kept = parts.checked(kept, make)
    return tree_unflatten([value if at is None else leaves[at] for at, value in kept], nest)


def _address(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor) and is_dense(leaf):
        return leaf.untyped_storage().data_ptr()
    return int(leaf.ctypes.data) if is_array(leaf) else -1
