"""Keeping what the leading deterministic steps of a torchvision `Compose` make of their input."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from autotune.cache.guest import falling_back, on_import
from autotune.cache.images import key_of_sealed, sealed_early, unsealed_twin
from autotune.cache.parts import Parts, costs, current, serving
from autotune.cache.values import is_data, is_image, key_of
from autotune.dataset.contents import MISSING
from autotune.dataset.raw import is_array, is_dense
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


def install() -> None:
    compose = falling_back(_compose)
    on_import("torchvision.transforms.transforms", lambda module: surround(module.Compose, "__call__", compose))
    on_import("torchvision.transforms.v2._container", lambda module: surround(module.Compose, "forward", compose))


def _compose(original: Any, compose: Any, /, *inputs: Any, **options: Any) -> Any:
    if (parts := current()) is None or options or not inputs or type(compose.transforms) not in (list, tuple):
        return original(compose, *inputs, **options)
    steps = list(_flattened(compose))
    count = _leading(steps)
    if not count or not (steps_key := key_of(list(map(_state, steps[:count])), torch.get_default_dtype())):
        return original(compose, *inputs)
    if len(inputs) == 1:
        return _apply(steps[count:], _recall(parts, steps_key, partial(_apply, steps[:count]), inputs[0]))
    if not isinstance(compose, torch.nn.Module):  # v1 takes one, and will say so
        return original(compose, *inputs)
    return _apply_to_several(
        steps[count:], _recall(parts, steps_key, partial(_apply_to_several, steps[:count]), inputs)
    )


def _apply(steps: list[Any], given: Any) -> Any:
    for step in steps:
        given = step(given)
    return given


def _apply_to_several(steps: list[Any], given: Any) -> Any:
    for step in steps:
        given = step(*given)
    return given


def _flattened(compose: Any) -> Iterator[Any]:
    for step in compose.transforms:
        if type(step) is type(compose) and _name(step) == "Compose" and type(step.transforms) in (list, tuple):
            yield from _flattened(step)
        else:
            yield step


def _name(step: Any) -> str | None:
    """Return its class's name, or None if it may do more than torchvision's class of that name does."""
    kind, held = type(step), getattr(step, "__dict__", {})
    is_own = kind.__module__.startswith("torchvision.transforms.") and not any(map(held.get, _HOOKS))
    if not is_own or "forward" in held:
        return None
    return kind.__name__


def _leading(steps: list[Any]) -> int:
    """Return how many of the first steps are worth keeping the result of."""
    count, kinds = 0, (torch.dtype, type, torch.Tensor, sys.modules["numpy"].ndarray)
    for at, step in enumerate(steps, 1):
        name = _name(step)
        if (name not in _COSTLY and name not in _CHEAP) or getattr(step, "inplace", False):
            break
        if not is_data(_state(step), kinds):
            break
        if name in _COSTLY:
            count = at
    return count


def _state(step: Any) -> tuple[type, dict[str, Any]]:
    return type(step), {name: value for name, value in vars(step).items() if name not in _modules_own()}


@cache
def _modules_own() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _recall(parts: Parts, steps_key: bytes, apply: Callable[[Any], Any], given: Any) -> Any:
    """Return `apply(given)`. v2 takes any nest of images, masks and boxes, and passes the rest through."""
    with sealed_early(list(filter(is_image, tree_leaves(given)))):
        return _recall_sealed(parts, steps_key, apply, given)


def _recall_sealed(parts: Parts, steps_key: bytes, apply: Callable[[Any], Any], given: Any) -> Any:
    leaves, nest = tree_flatten(given)
    sealed = {place: key for place, leaf in enumerate(leaves) if is_image(leaf) and (key := key_of_sealed(leaf))}
    began = time.perf_counter()
    # An input that is not a sealed image is known by its checksum. That must cost much less than the steps do.
    if not (sealed or costs[steps_key].hits_pay):
        return apply(given)
    contents = [leaf for place, leaf in enumerate(leaves) if place not in sealed]
    if not (key := key_of(steps_key, sealed, contents, nest.is_leaf() or repr(nest))):
        return apply(given)
    checksum_seconds = time.perf_counter() - began

    def make() -> list[tuple[int | None, Any]]:
        """Return, for each leaf of the result, its place in the input or else its value."""
        twins = list(leaves)
        for place in sealed:
            twins[place] = unsealed_twin(leaves[place])
        passed_through = {id(twin): (place, None) for place, twin in enumerate(twins)}
        results = nest.flatten_up_to(apply(tree_unflatten(twins, nest)))
        return [passed_through.get(id(result), (None, result)) for result in results]

    began, kept = time.perf_counter(), parts.get(key)
    if kept is MISSING:
        is_wanted = parts.may_come_again(key)
        if sealed and not is_wanted:  # so that the decoded picture is kept instead
            return apply(given)
        with serving(None):
            kept = make()
        if not sealed:
            costs[steps_key].add(time.perf_counter() - began, checksum_seconds)
        if is_wanted:
            parts.keep(key, kept, frozenset(map(_address, leaves)))
    else:
        kept = parts.checked(kept, make)
    return tree_unflatten([value if place is None else leaves[place] for place, value in kept], nest)


def _address(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor) and is_dense(leaf):
        return leaf.untyped_storage().data_ptr()
    if is_array(leaf):
        return int(leaf.ctypes.data)
    return -1
