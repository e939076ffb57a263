"""State that a training loop may change between epochs."""

import contextlib
import dis
import re
import types
from collections.abc import Iterator

from torch.utils.data import Dataset

from autotune.dataset.changes import Snapshot
from autotune.dataset.contents import is_library, names_used, own_methods, walk
from autotune.dataset.fetching import Fetching

_SETTERS = ("set_epoch",)
_EPOCH_ATTRIBUTE = re.compile(r"_?(current_|cur_)?epoch(_id|_idx|_index|_num)?")
_SOUNDS_LIKE_A_CHANGE = re.compile(r"^(set_|re)?(shuffle|sample_new|resample|refresh)|epoch|^set_")
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__len__")


def set_epoch(fetching: Fetching, epoch: int) -> None:
    """Do what a training loop would."""
    for _, value in list(walk(fetching)):
        if callable(getattr(type(value), "set_epoch", None)):
            with contextlib.suppress(TypeError):  # another signature: `unseen_changes` is then the only guard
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


def unseen_changes(fetching: Fetching) -> list[str]:
    """Public methods by which the training loop may change the dataset, and that we cannot call ourselves."""
    found = []
    for path, value in walk(fetching):
        if type(value) is int and _EPOCH_ATTRIBUTE.fullmatch(path.lower()):
            found.append(f"code that sets the global `{path}`")
        if not (isinstance(value, Dataset) or callable(value) or value is fetching.dataset):
            continue
        methods = own_methods(type(value))
        loading = _reachable(methods, _ENTRY_POINTS)
        read = {name for method in loading for name in names_used(methods[method].__code__)}
        setup = _reachable(methods, ("__init__", "__post_init__", "__setstate__"))
        for name, method in methods.items():
            if name.startswith("_") or name in loading or name in _SETTERS or name == "close":
                continue
            if _SOUNDS_LIKE_A_CHANGE.search(name) or (name not in setup and _assigned(method) & read):
                found.append(f"{path}.{name}()")
    return found


def changes_itself(fetching: Fetching) -> bool:
    """Whether iterating the stream assigns to it."""
    method = own_methods(type(fetching.dataset)).get("__iter__")
    return method is not None and bool(_assigned(method))


def _reachable(methods: dict[str, types.FunctionType], starts: tuple[str, ...]) -> set[str]:
    reached: set[str] = set()
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) in methods and name not in reached:
            reached.add(name)
            waiting += names_used(methods[name].__code__)
    return reached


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
