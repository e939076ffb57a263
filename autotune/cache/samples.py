"""Keeping whole samples, for as long as nothing suggests that they vary."""

import operator
import threading
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

from autotune.cache.parts import HITS_BETWEEN_CHECKS, SAMPLES_REFUSED
from autotune.cache.sources import DatasetWatch, changed_file, files_read, may_change_unseen, note_read
from autotune.cache.store import KEY_BYTES, CacheStore
from autotune.dataset.contents import MISSING, Opaque, walk
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetching
from autotune.dataset.generators import Generator, all_generators, marks
from autotune.dataset.handles import files_behind
from autotune.dataset.summary import length_of
from autotune.findings.finding import Finding
from autotune.handover.packing import pack, unpack

# The first samples stored are loaded twice, and after that one hit in so many is loaded again.
_CHECKED_FIRST = 8
_MOST_HELD_FILES = 64  # each is looked at for every hit

_Load = Callable[[list[Any]], Any]


def why_samples_vary(dataset: Any) -> Finding | None:
    if isinstance(dataset, IterableDataset) or length_of(dataset) is None or not hasattr(dataset, "__getitem__"):
        return Finding("cache_needs_length")
    for path, value in walk(Fetching(dataset, True, default_collate, False)):
        if callable(getattr(type(value), "set_epoch", None)) or path.endswith((".epoch", "._epoch", ".current_epoch")):
            return Finding("cache_depends_on_epoch", path=path)
    return None


class _Books(Opaque):
    def __init__(self, store: CacheStore, name: str, has_parts: bool) -> None:
        self.hits = self.asked = self.doubted = 0
        self.refusal: Finding | None = None
        self.generators: list[Generator] | None = None
        self.held_files: set[str] | None = None
        self.has_parts = has_parts
        self._store, self._name = store, name

    def is_refused(self) -> bool:
        """In any process."""
        return bool(self._store.notes[SAMPLES_REFUSED])

    def refuse(self, finding: Finding | None) -> None:
        if self.is_refused():
            return
        self._store.notes[SAMPLES_REFUSED], self.refusal = 1, finding
        self._store.start_over()
        if finding and not (self.has_parts and finding.kind not in ("cache_outdated", "cache_was_stale")):
            warnings.warn(f"autotune has stopped caching the samples of {self._name}: {finding}", stacklevel=2)


class CachedDataset(Dataset[Any]):
    """Checks samples where they are loaded: loading one up front could open handles that workers then share."""

    def __init__(self, dataset: Any, store: CacheStore, is_owner: bool = True, has_parts: bool = False) -> None:
        """With `has_parts`, those are kept once samples are not, so a dataset that augments is no news."""
        self.dataset = dataset
        self._store = store
        self._books = _Books(store, type(dataset).__name__, has_parts)
        self._watch = DatasetWatch(dataset, self._books.refuse, self._books.is_refused, is_owner=is_owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedDataset, (self.dataset, self._store, True, self._books.has_parts)

    def _share(self) -> tuple[Any, ...]:
        self._watch.look(wholly=True)
        return CachedDataset, (self.dataset, self._store, False, self._books.has_parts)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, index: Any) -> Any:
        return self._samples([index], self._load_each)[0]

    def __getitems__(self, indices: list[Any]) -> Any:
        return self._samples(list(indices), self.dataset.__getitems__ if _loads_batches(self.dataset) else None)

    def _load_each(self, indices: list[Any]) -> list[Any]:
        return [self.dataset[index] for index in indices]

    def _samples(self, indices: list[Any], load: _Load | None) -> Any:
        books = self._books
        if not books.is_refused():
            self._store.mind_memory()
            self._watch.look(wholly=books.asked == 0)
            books.asked = 0 if books.asked + len(indices) >= len(self) else books.asked + len(indices)
        if books.is_refused():
            return (load or self._load_each)(indices)
        with self._watch.loading():
            samples = [self._recall(index, load or self._load_each) for index in indices]
            missing = [index for index, sample in zip(indices, samples, strict=True) if sample is MISSING]
            if books.is_refused():  # those recalled before may be stale too
                return (load or self._load_each)(indices)
            if load is None:  # one by one, so that each depends on its own files only
                loaded = [self._load_and_keep([index], self._load_each)[0] for index in missing]
            else:
                loaded = self._load_and_keep(missing, load) if missing else []
        if load and not (isinstance(loaded, list) and len(loaded) == len(missing)):
            return loaded if len(missing) == len(indices) else load(indices)
        fresh = iter(loaded)
        return [next(fresh) if sample is MISSING else sample for sample in samples]

    def _recall(self, index: Any, load: _Load) -> Any:
        if not (key := _key(index)) or (entry := self._store.get(key, _rebuild)) is MISSING:
            return MISSING
        sample, stamps = entry
        self._books.hits += 1
        if file := changed_file(stamps):
            self._books.refuse(Finding("cache_outdated", what=file))
        elif self._books.hits % HITS_BETWEEN_CHECKS == 1 and digest(load([index])[0]) != digest(sample):
            self._books.refuse(Finding("cache_was_stale", index=operator.index(index)))
        return sample

    def _load_and_keep(self, indices: list[Any], load: _Load) -> Any:
        books, store = self._books, self._store
        if books.is_refused():
            return load(indices)
        if books.generators is None:
            books.generators = all_generators(Fetching(self.dataset, True, default_collate, False))
        states = partial(marks, books.generators)
        before = states()
        with files_read() as stamps:
            samples = load(indices)
            if books.held_files is None or store.stored < _CHECKED_FIRST:  # by now it has opened them
                books.held_files = files_behind(
                    one for _, one in walk(Fetching(self.dataset, True, default_collate, False))
                )
            for path in books.held_files:
                note_read(path)
        if len(books.held_files) > _MOST_HELD_FILES:
            books.refuse(Finding("cache_cannot_watch"))
        if not isinstance(samples, list) or len(samples) != len(indices):
            books.refuse(Finding("cache_gets_whole_batches"))
            return samples
        wanted = [(key, one) for key, one in zip(map(_key, indices), samples, strict=True) if key]
        if books.has_parts and not wanted:
            books.refuse(Finding("cache_needs_numbers"))
        if books.is_refused() or store.is_full or not wanted:
            return samples
        has_drawn = before != states()
        if has_drawn and threading.current_thread() is not threading.main_thread():
            books.doubted += 1  # the trainer may have, so these are only left out unless they do vary
            if books.doubted <= _CHECKED_FIRST and digest(samples) != digest(load(indices)):
                books.refuse(Finding("cache_random"))
        elif has_drawn or (store.stored < _CHECKED_FIRST and digest(samples) != digest(load(indices))):
            books.refuse(Finding("cache_random"))
        elif not any(may_change_unseen(path) for path, stamp in stamps if stamp and stamp[2]):
            try:
                for key, sample in wanted:
                    store.put(key, pack((sample, stamps), for_one_reader=False))
            except Exception as error:  # whatever a sample's own pickling raises
                books.refuse(Finding("cache_cannot_pickle", error=str(error)))
        return samples


ForkingPickler.register(CachedDataset, CachedDataset._share)


def _loads_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # it only passes a batch's indices on
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _key(index: Any) -> bytes | None:
    """None for names and slices."""
    try:
        return None if getattr(index, "ndim", 0) else operator.index(index).to_bytes(KEY_BYTES, "little")
    except (TypeError, OverflowError):
        return None


def _rebuild(skeleton: bytes, buffers: list[memoryview]) -> Any:
    return unpack(skeleton, [bytearray(buffer) if buffer.readonly else buffer for buffer in buffers])
