"""State that changes from one epoch to the next: by the training loop, or by a stream itself."""

import contextlib
import dis
import re
import types
from collections.abc import Collection
from itertools import pairwise

from autotune.dataset.changes import Snapshot, Write
from autotune.dataset.contents import is_library, own_methods, path_of, walk
from autotune.dataset.fetching import Fetching

_EPOCH_ATTRIBUTE = re.compile(r"_?(current_|cur_)?epoch(_id|_idx|_index|_num)?")


def set_epoch(fetching: Fetching, epoch: int, own_counters: Collection[str] = ()) -> None:
    """Do what a training loop might. It leaves alone the `own_counters`, which loading moves on by itself."""
    for path, value in list(walk(fetching)):
        if callable(getattr(type(value), "set_epoch", None)):
            with contextlib.suppress(TypeError):  # another signature
                value.set_epoch(epoch)
        elif not is_library(type(value).__module__):
            names = [*getattr(value, "__dict__", ()), *vars(type(value))]
            for name in filter(_EPOCH_ATTRIBUTE.fullmatch, names):
                if type(getattr(value, name)) is int and path_of(path, value, name) not in own_counters:
                    with contextlib.suppress(AttributeError):
                        setattr(value, name, epoch)


def shares_its_epoch(fetching: Fetching, own_counters: Collection[str]) -> bool:
    """Return whether `set_epoch` leaves the dataset's private state alone, as when it writes to shared memory."""
    set_epoch(fetching, 0, own_counters)
    snapshot = Snapshot(fetching.roots, 0)
    set_epoch(fetching, 1, own_counters)
    return all(write.is_shared for write in snapshot.writes())


def epoch_setter(fetching: Fetching) -> str | None:
    """Return the name of a `set_epoch` method that assigns to its object."""
    for path, value in walk(fetching):
        if assigns_to_self(own_methods(type(value)).get("set_epoch")):
            return f"{path}.set_epoch()"
    return None


def assigns_to_self(method: types.FunctionType | None) -> bool:
    if method is None:
        return False
    steps = [step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG"]
    # `self.x += 1` has the operation, not `self`, right before the store.
    return any(
        step.opname == "STORE_ATTR" and ("self" in str(before.argval) or before.opname in ("SWAP", "ROT_TWO"))
        for before, step in pairwise(steps)
    )


def is_counting(write: Write) -> bool:
    """Return whether a later pass may build on this write. An object that is only put in place is a handle or memo."""
    if write.is_shared:
        return False
    return write.holder is None or isinstance(write.holder, list) or isinstance(write.new, int | float)
