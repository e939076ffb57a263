"""A collator may hold the model only for its tokenizer. A worker that cannot use the weights needs no fresh ones."""

from typing import Any

import torch

from autotune.guess.state import parts
from autotune.guess.state.reach import Reach

_DESCRIPTIONS = frozenset(("device", "dtype", "shape", "requires_grad", "is_cuda", "size", "dim", "numel"))


class Forbidden(torch.nn.Parameter):
    """In a worker, a parameter whose values nothing may read."""

    was_used = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function.__name__ == "__get__":
            name = getattr(function, "__self__", function).__name__
        else:
            name = function.__name__
        if name not in _DESCRIPTIONS:
            cls.was_used = True  # the error may be caught
            raise RuntimeError("a batch that is loaded ahead may not use the model's weights")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))


def weights_in(reach: Reach) -> set[parts.Part]:
    return {part for part in reach.of_type(parts.Numbers) if type(part.holder) is torch.nn.Parameter}


def forbid(weights: set[parts.Part]) -> None:
    Forbidden.was_used = False
    for part in weights:
        part.holder.__class__ = Forbidden
