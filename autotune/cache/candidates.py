"""Which of the user's functions `--cache` tries to keep."""

import inspect
from types import CodeType
from typing import Any

from torch.utils.data import Dataset, default_collate

from autotune.cache.inputs import is_users
from autotune.dataset.contents import names_used, own_methods, walk
from autotune.dataset.fetching import Fetching


def candidates(dataset: Any) -> list[tuple[Any, str]]:
    """Return the user's functions that loading may call, each as its owner and name, or as itself."""
    reached = [value for _, value in walk(Fetching(dataset, True, default_collate, False))]
    kinds = {base for one in reached if isinstance(one, Dataset) or one is dataset for base in type(one).__mro__}
    methods = [(kind, name) for kind in kinds for name, one in own_methods(kind).items() if vars(kind).get(name) is one]
    named = {name for kind, method in methods for name in names_used(inspect.unwrap(vars(kind)[method]).__code__)}
    found = [(kind, name) for kind, name in methods if name in named and not name.startswith("__")]
    found = [(kind, name) for kind, name in found if is_users(vars(kind)[name])]
    at_the_top = (one for one in reached if is_users(one) and "<" not in one.__qualname__)
    return found + [(one, "") for one in at_the_top if not one.__closure__]


def candidate_codes(dataset: Any) -> list[CodeType]:
    """Return the code of each function whose results `--cache` would try to keep."""
    try:
        return [inspect.unwrap(vars(owner)[name] if name else owner).__code__ for owner, name in candidates(dataset)]
    except Exception:  # a line of advice is no reason to end the tuning
        return []
