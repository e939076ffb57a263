"""Hiding from new workers the handles that the dataset opened on first use, so that each opens its own."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import Sampler

from autotune.dataset.changes import Write
from autotune.dataset.contents import MISSING, Attributes, members, reach
from autotune.dataset.fetching import Fetching


class FirstUse(NamedTuple):
    """One assignment. It names its holder by path, so as not to keep the dataset alive."""

    holder_path: str
    key: Any
    old: Any


def first_uses(writes: list[Write]) -> list[FirstUse]:
    assigned = (one for one in writes if one.holder is not None and not isinstance(one.holder, list | tuple))
    return [FirstUse(one.holder_path, one.key, one.old) for one in assigned]


@contextlib.contextmanager
def as_before_first_use(fetching: Fetching, uses: list[FirstUse]) -> Iterator[None]:
    holders = list(reach(fetching.roots, (Sampler,))) if uses else []
    with contextlib.ExitStack() as afterwards:
        for use in uses:
            for path, holder in holders:
                if path == use.holder_path and use.key in (held := holder if type(holder) is dict else members(holder)):
                    # This also keeps the handle alive in a forked worker, which must not close it.
                    afterwards.callback(assign, holder, use.key, held[use.key])
                    assign(holder, use.key, use.old)
        yield


def assign(holder: Any, key: Any, value: Any) -> None:
    owner = holder.owner if type(holder) is Attributes else holder
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # then the handle shows, and rules workers out
        if isinstance(owner, dict):
            owner.pop(key) if value is MISSING else owner.update({key: value})
        else:
            delattr(owner, key) if value is MISSING else setattr(owner, key, value)
