"""Where each loader was made, so that the same one can be found again in another run."""

import contextlib
import hashlib
import linecache
import os
import re
import sys
import traceback
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from autotune import patches

_REBUILDERS = {"accelerate", "lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORKS = {*_REBUILDERS, "torch", "transformers", "autotune", "torchdata", "torch_geometric", "hydra"}
_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|validate|eval|evaluate|evaluation|test|predict)(?![a-z])")
# Training, validation and test. More from one line are the same loader, made anew.
_MOST_SIBLINGS = 3
_TRAINING = re.compile(r"(?<![a-z])(train|training|fit)(?![a-z])")


@dataclass(frozen=True)
class Origin:
    """The code that made a loader."""

    places: tuple[tuple[str, int], ...]  # the user's own frames, innermost first
    words: tuple[str, ...]  # function names and source lines, innermost first
    key: str  # of the code, not of its line numbers, so that it survives edits elsewhere in the file
    number: int  # among the loaders that this same code made

    def __str__(self) -> str:
        if not self.places:
            return "an unknown place"
        file, line = self.places[0]
        if installed := re.search(r"/(?:site|dist)-packages/(.*)", PurePath(file).as_posix()):
            return f"{installed[1]}:{line}"
        inside = PurePath(file).is_relative_to(os.getcwd())
        return f"{PurePath(os.path.relpath(file) if inside else file).as_posix()}:{line}"

    def is_at(self, place: str) -> bool:
        file, _, line = place.rpartition(":")
        wanted = PurePath(os.path.normpath(file)).parts
        return any(
            str(own_line) == line and (PurePath(own).parts[-len(wanted) :] == wanted or own == os.path.abspath(file))
            for own, own_line in self.places
        )

    def says_training(self) -> bool | None:
        """What the nearest telling name suggests."""
        for text in self.words:
            if bool(_EVALUATION.search(text)) != bool(_TRAINING.search(text)):
                return bool(_TRAINING.search(text))
        return None


made: dict[str, list[Origin]] = defaultdict(list)
_living: "weakref.WeakValueDictionary[int, DataLoader[Any]]" = weakref.WeakValueDictionary()
_origins: dict[int, Origin] = {}  # of those. A loader itself holds nothing of ours
_by_dataset: dict[int, Origin] = {}


def record_origins() -> None:
    patches.after_loader_is_made(note_origin)


def note_origin(loader: DataLoader[Any]) -> None:
    with contextlib.suppress(Exception):  # a subclass that we cannot look into simply has no origin
        if id(loader) not in _living:
            _note(loader, _origin_of(loader))


def note_copy(copy: DataLoader[Any], loader: DataLoader[Any]) -> None:
    if origin := _origins.get(id(loader)):
        _note(copy, origin)


def _note(loader: DataLoader[Any], origin: Origin) -> None:
    _origins[id(loader)] = _by_dataset[id(loader.dataset)] = origin
    _living[id(loader)] = loader
    weakref.finalize(loader, _origins.pop, id(loader)).atexit = False


def living() -> list[DataLoader[Any]]:
    return list(_living.values())


def origin_of(loader: Any) -> Origin | None:
    return _origins.get(id(loader)) or _by_dataset.get(id(getattr(loader, "dataset", None)))


def _being_rebuilt(frame: FrameType) -> Origin | None:
    """Return that of the loader which this function of a trainer's was given."""
    given = frame.f_locals.get(frame.f_code.co_varnames[0])
    if not isinstance(given, DataLoader):
        return None
    return origin_of(vars(given).get("base_dataloader", given))  # accelerate's loaders hold one of torch's


def _origin_of(loader: DataLoader[Any]) -> Origin:
    places: list[tuple[str, int]] = []
    words = []
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        package, function = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name
        is_rebuilding = package in _REBUILDERS and function.startswith(
            ("_reinstantiate", "prepare_data_loader", "skip_")
        )
        if is_rebuilding and not places and (earlier := _being_rebuilt(frame)):
            return earlier
        if function == "__init__" and frame.f_locals.get("self") is loader:
            continue
        if package in _FRAMEWORKS or (package in sys.stdlib_module_names and package != "__main__"):
            if not places and "dataloader" in function:
                words.append(function)
        else:
            places.append((os.path.abspath(frame.f_code.co_filename), line))
            words += [linecache.getline(frame.f_code.co_filename, line).strip().lower(), function.lower()]
    key = hashlib.blake2b("\n".join(words[:8]).encode(errors="replace"), digest_size=4).hexdigest()
    made[key].append(Origin(tuple(places), tuple(words[:4]), key, len(made[key])))
    return made[key][-1]


def looks_like_training(loader: DataLoader[Any]) -> bool:
    """A guess, for a profile that names no loader of this script: it must be made before the first batch."""
    origin = origin_of(loader)
    if origin and (said := origin.says_training()) is not None and (not said or shuffles(loader)):
        return said
    if not torch.is_grad_enabled():
        return False
    if shuffles(loader):
        return True
    rivals = [other for other in living() if other.dataset is not loader.dataset]
    if origin and origin.says_training():
        return not any(shuffles(other) and _says_training(other) for other in rivals)
    return not any(shuffles(other) or _says_training(other) for other in rivals)


def _says_training(loader: DataLoader[Any]) -> bool:
    origin = origin_of(loader)
    return bool(origin and origin.says_training())


def shuffles(loader: DataLoader[Any]) -> bool:
    sampler: Any = loader._index_sampler
    for _ in range(4):
        if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
            return True
        if getattr(sampler, "shuffle", None) is True:
            return True
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return False


def id_of(origin: Origin) -> str:
    """For a profile. Where the same code has made several loaders so far, it says which."""
    count = len(made[origin.key])
    if 1 < count <= _MOST_SIBLINGS:
        return f"{origin.key} {origin.number}/{count}"
    return origin.key
