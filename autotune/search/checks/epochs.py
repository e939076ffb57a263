"""State that a training loop may change between epochs."""

import contextlib
import dis
import re
import types
from collections.abc import Iterator

from autotune.dataset.changes import Snapshot
from autotune.dataset.contents import is_library, own_methods, walk
from autotune.dataset.fetching import Fetching

_EPOCH_ATTRIBUTE = re.compile(r"_?(current_|cur_)?epoch(_id|_idx|_index|_num)?")


def set_epoch(fetching: Fetching, epoch: int) -> None:
    """Do what a training loop would."""
    for _, value in list(walk(fetching)):
        if callable(getattr(type(value), "set_epoch", None)):
            with contextlib.suppress(TypeError):  # another signature
                value.set_epoch(epoch)
        elif not is_library(type(value).__module__):
            names = [*getattr(value, "__dict__", ()), *vars(type(value))]
            for name in filter(_EPOCH_ATTRIBUTE.fullmatch, names):
                if type(getattr(value, name)) is int:
                    with contextlib.suppress(AttributeError):
                        setattr(value, name, epoch)


def has_epoch_setter(fetching: Fetching) -> str | None:
    for path, value in walk(fetching):
        if "set_epoch" in own_methods(type(value)) and _assigned(own_methods(type(value))["set_epoch"]):
            return f"{path}.set_epoch()"
    return None


def changes_itself(fetching: Fetching) -> bool:
    """Whether iterating the stream assigns to it."""
    method = own_methods(type(fetching.dataset)).get("__iter__")
    return method is not None and bool(_assigned(method))


def _assigned(method: types.FunctionType) -> set[str]:
    return set(_stores(method.__code__))


def _stores(code: types.CodeType) -> Iterator[str]:
    """The attributes of `self` that `code` assigns."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        # `self.x += 1` has the operation, not `self`, right before the store.
        is_own = "self" in str(steps[at - 1].argval) or steps[at - 1].opname in ("SWAP", "ROT_TWO")
        if step.opname == "STORE_ATTR" and is_own:
            yield step.argval


def shares_its_epoch(fetching: Fetching) -> bool:
    """Whether `set_epoch` leaves the dataset's private state alone, as when it writes to shared memory."""
    set_epoch(fetching, 0)
    snapshot = Snapshot(fetching.roots, 0)
    set_epoch(fetching, 1)
    return all(write.is_shared for write in snapshot.writes())
