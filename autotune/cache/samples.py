"""Keeping whole samples, for as long as nothing suggests that they vary."""

import contextlib
import operator
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Sampler, Subset, default_collate, get_worker_info

from autotune.cache.dataset_watch import MOST_SHARED_FILES, DatasetWatch
from autotune.cache.effects import READS_UNSEEN, conduct_seen, process_settings
from autotune.cache.file_arguments import FileArguments
from autotune.cache.files import Stamps, changed_file, files_read, may_change_unseen, note_read, note_stamps
from autotune.cache.parts import HITS_BETWEEN_CHECKS, beneath_a_sample, serving
from autotune.cache.setup import Setup
from autotune.cache.slowdown import Slowdown
from autotune.cache.store import KEY_BYTES, Store
from autotune.cache.values import editable_parts
from autotune.dataset.contents import MISSING, Opaque, held_iterator, walk
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetching
from autotune.dataset.generators import Generator, all_generators, marks
from autotune.dataset.handles import files_behind
from autotune.dataset.summary import length_of
from autotune.findings.finding import Finding
from autotune.handover.packing import pack, refuse_reordered_sets

# The first samples stored are loaded twice.
_CHECKED_FIRST, _PAST_THE_FIRST = 8, b"past the first"
_MOST_STRIKES = 3  # loads in a row with an effect. A first one may import

_Load = Callable[[list[Any]], Any]


def why_samples_vary(dataset: Any) -> Finding | None:
    if isinstance(dataset, IterableDataset) or length_of(dataset) is None or not hasattr(dataset, "__getitem__"):
        return Finding("cache_needs_length")
    for path, value in walk(_fetching(dataset)):
        if callable(getattr(type(value), "set_epoch", None)) or path.endswith((".epoch", "._epoch", ".current_epoch")):
            return Finding("cache_depends_on_epoch", path=path)
    return None


class SampleCache(Opaque):
    """One process's access to a dataset's kept samples. Once any process refuses them, all load as without it.

    It checks samples where they are loaded: loading one up front could open handles that workers then share.
    A load that writes to the dataset is neither repeated nor kept.
    With `has_parts`, nobody has vouched for this dataset. So that goes for any other effect too, and a dataset that
    augments is no news: its parts are kept instead.
    """

    def __init__(
        self, dataset: Any, store: Store, is_owner: bool = True, has_parts: bool = False, setup: Setup | None = None
    ) -> None:
        self.dataset = dataset
        self.store = store
        self.has_parts = has_parts
        self.refusal: Finding | None = None
        self.watch = DatasetWatch(
            dataset, self.refuse, self.is_refused, is_owner=is_owner, follows_shared_numbers=has_parts, setup=setup
        )
        self.hits = self.kept_bytes = self._stored = 0  # in this process
        self.own_seconds = 0.0  # on a core, beyond what loading the missing samples took
        self._is_refused = False
        self._hits = 0
        self._settings = b""  # of the process, as part of each key
        self._asked_this_epoch = 0
        self._doubts = self._strikes = 0
        self._generators: list[Generator] | None = None
        self._held_files: set[str] | None = None
        self._datasets_parts: set[int] = set()  # in this batch's samples, as far as they were loaded twice
        self._file_arguments, self._slowdown = FileArguments(), Slowdown()

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleCache, (self.dataset, self.store, True, self.has_parts, self.watch.setup)

    def _share(self) -> tuple[Any, ...]:
        self.watch.look(wholly=True)
        return SampleCache, (self.dataset, self.store, False, self.has_parts, self.watch.setup)

    def is_refused(self) -> bool:
        self._is_refused = self._is_refused or self.store.is_closed
        return self._is_refused

    @property
    def _is_new(self) -> bool:
        return self.store.get(_PAST_THE_FIRST)[0] is MISSING

    def refuse(self, finding: Finding | None) -> None:
        """Drop the samples for good, in every process."""
        was_refused = self.is_refused()
        self.store.close()
        if was_refused:
            return
        self.refusal = finding
        if finding and (not self.has_parts or finding.kind in ("cache_outdated", "cache_was_stale")):
            name = type(self.dataset).__name__
            warnings.warn(f"autotune has stopped caching the samples of {name}: {finding}", stacklevel=2)

    def begin_epoch(self) -> None:
        # An epoch's first hit is loaded again in one worker, not in each.
        self._hits, self._asked_this_epoch = getattr(get_worker_info(), "id", 0), 0
        self.watch.look(wholly=True)  # workers that stay have their writes repeated here

    def one_by_one(self, indices: list[Any]) -> list[Any]:
        """Return those samples. Each that is missing loads alone, and so depends on its own files only."""
        if not self._admit(indices):
            return self._load_each(indices)
        with self._at_work():
            samples = self._recall_all(indices, self._load_each)
            set_up = self.watch.setup.by_loading
            for place, index in enumerate(indices):
                if samples[place] is MISSING and self.watch.setup.by_loading != set_up:
                    samples[place] = self._recall_all([index], self._load_each)[0]
                if samples[place] is MISSING:
                    samples[place] = self._load_and_keep([index], self._load_each)[0]
        return samples

    def together(self, indices: list[Any]) -> Any:
        """Return what the dataset's `__getitems__` would. The missing samples load in one call of it."""
        load = self.dataset.__getitems__
        if not self._admit(indices):
            return load(indices)
        with self._at_work():
            samples = self._recall_all(indices, load)
            missing = [place for place, sample in enumerate(samples) if sample is MISSING]
            if not missing:
                return samples
            loaded = self._load_and_keep([indices[place] for place in missing], load)
        if len(missing) == len(indices):
            return loaded
        if not _are_samples(loaded, len(missing)):
            return load(indices)
        for place, sample in zip(missing, loaded, strict=True):
            samples[place] = sample
        return samples

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        began = time.thread_time()
        with self.store.kept_open():
            yield
        self.own_seconds += time.thread_time() - began

    def _load_each(self, indices: list[Any]) -> list[Any]:
        return [self.dataset[index] for index in indices]

    def _admit(self, indices: list[Any]) -> bool:
        """Return whether kept samples are still of use. The first call of an epoch compares the whole dataset."""
        if self.is_refused():
            return False
        self.store.give_way()
        self._settings = ascii(process_settings()).encode()
        if self.watch.arrive():
            self._generators = self._held_files = None
        self.watch.look(wholly=self._asked_this_epoch == 0)
        self.watch.note_use()
        self._asked_this_epoch += len(indices)
        if self._asked_this_epoch >= len(self.dataset):
            self._asked_this_epoch = 0
        return not self.is_refused()

    def _recall_all(self, indices: list[Any], load: _Load) -> list[Any]:
        samples = [self._recall(index, load) for index in indices]
        if self.is_refused():  # those recalled before may be stale too
            return [MISSING] * len(indices)
        return samples

    def _recall(self, index: Any, load: _Load) -> Any:
        if not (key := _key(index)) or (entry := self.store.get(key + self._settings, may_view=True)[0]) is MISSING:
            return MISSING
        sample, stamps, setup = entry
        if path := self.watch.setup.difference(setup):
            self.refuse(Finding("cache_set_up_by_worker", what=path))
        if path or not self.watch.setup.covers(setup):  # a real load sets it up
            return MISSING
        note_stamps(stamps)  # for a cache around this one
        self.hits += 1
        self._hits += 1
        if file := changed_file(stamps):
            self.refuse(Finding("cache_outdated", what=file))
        elif self._hits % HITS_BETWEEN_CHECKS == 1:
            with self.watch.loading(wholly=False):
                if not self._loads_alike([sample], load, [index]):
                    self.refuse(Finding("cache_was_stale", index=operator.index(index)))
        return sample

    def _load_and_keep(self, indices: list[Any], load: _Load) -> Any:
        if self.is_refused():
            return self._load_for_real(indices, load)
        if self._generators is None:
            self._generators = all_generators(_fetching(self.dataset))
            if self.has_parts and (path := held_iterator({"dataset": self.dataset}, (Sampler,))):
                self.refuse(Finding("cache_holds_an_iterator", what=path))
                return self._load_for_real(indices, load)
        rng_states = marks(self._generators)
        first_uses, watched = self.watch.first_uses, conduct_seen(follows_calls=self.has_parts)
        set_up = self.watch.setup.by_loading
        with self.watch.loading(wholly=self._is_new), files_read() as stamps, serving(beneath_a_sample()):
            with watched as conduct, self._file_arguments.noted(stamps):
                samples = self._load_for_real(indices, load)
            self._note_held_files()
        effects = conduct.effects_that_count(is_vouched_for=not self.has_parts)
        if self.has_parts and conduct.has_read_beyond(stamps) and not conduct.has_asked_a_server:
            effects = [*effects, READS_UNSEEN]
        self._strikes = self._strikes + 1 if effects else 0
        has_drawn = marks(self._generators) != rng_states
        if not _are_samples(samples, len(indices)):
            self.refuse(Finding("cache_gets_whole_batches"))
        elif self.has_parts and not any(map(_key, indices)):
            self.refuse(Finding("cache_needs_numbers"))
        elif has_drawn and threading.current_thread() is threading.main_thread():
            self.refuse(Finding("cache_random"))
        elif conduct.has_asked_where_it_runs and (memos := self.watch.memos_filled_since(set_up)):
            self.refuse(Finding("cache_set_up_by_worker", what=memos[0]))
        elif self._strikes >= _MOST_STRIKES:
            self.refuse(Finding("cache_would_skip_effect", what=effects[0]))
        elif effects or self.watch.first_uses != first_uses or self.is_refused():
            pass  # it stays a real load
        elif self._has_room_for(indices) and self._do_repeat(samples, load, indices, has_drawn=has_drawn):
            self._keep(indices, samples, stamps)
            with serving(beneath_a_sample()):
                again = partial(load, indices)
                self.own_seconds += self._slowdown.watching_seconds(conduct, again, self.watch.may_repeat_the_load)
        return samples

    def _load_for_real(self, indices: list[Any], load: _Load) -> Any:
        began = time.thread_time()
        samples = load(indices)
        self.own_seconds -= time.thread_time() - began
        return samples

    def _note_held_files(self) -> None:
        if self._held_files is None or self._is_new:  # by then it has opened them
            self._held_files = files_behind(value for _, value in walk(_fetching(self.dataset)))
        if len(self._held_files) > MOST_SHARED_FILES:
            self.refuse(Finding("cache_cannot_watch"))
        for path in self._held_files:
            note_read(path)

    def _has_room_for(self, indices: list[Any]) -> bool:
        return any(map(_key, indices)) and not self.store.is_full

    def _do_repeat(self, samples: list[Any], load: _Load, indices: list[Any], *, has_drawn: bool) -> bool:
        """Return whether these samples are the same in every epoch. Refuse all samples if they are not."""
        if has_drawn:
            self._doubts += 1  # the trainer may have drawn, so these are only left out unless they do vary
            is_due = self._doubts <= _CHECKED_FIRST
        else:
            is_due = self._is_new
        if is_due and self.watch.may_repeat_the_load() and not self._loads_alike(samples, load, indices):
            self.refuse(Finding("cache_random"))
        return not (has_drawn or self.is_refused())

    def _loads_alike(self, samples: list[Any], load: _Load, indices: list[Any]) -> bool:
        expected = digest(samples)  # before the load, which may fill the same memory again
        with serving(None):
            again = load(indices)
        if self.has_parts and not get_worker_info():  # from torch's workers, the loop gets copies anyway
            self._datasets_parts |= editable_parts(samples) & editable_parts(again)
        return digest(again) == expected

    def mind_batch(self, batch: Any) -> None:
        """The loop's edits to the dataset's own objects would be lost on copies."""
        parts, self._datasets_parts = self._datasets_parts, set()
        if parts and parts & editable_parts(batch):
            self.refuse(Finding("cache_would_untie"))

    def _keep(self, indices: list[Any], samples: list[Any], stamps: Stamps) -> None:
        setup = self.watch.setup
        stamps = list(dict.fromkeys(stamps + setup.stamps))
        if any(may_change_unseen(path) for path, stamp in stamps if stamp and stamp[2]):
            return
        try:
            for index, sample in zip(indices, samples, strict=True):
                if key := _key(index):
                    refuse_reordered_sets(sample)
                    size = self.store.put(key + self._settings, pack((sample, stamps, setup), for_one_reader=False))
                    self.kept_bytes, self._stored = self.kept_bytes + size, self._stored + bool(size)
            if self._stored >= _CHECKED_FIRST and self._is_new:
                self.store.put(_PAST_THE_FIRST, pack(None, for_one_reader=False))
        except Exception as error:  # whatever a sample's own pickling raises
            self.refuse(Finding("cache_cannot_pickle", error=str(error)))


ForkingPickler.register(SampleCache, SampleCache._share)


class CachedDataset(Dataset[Any]):
    """A dataset whose samples come through a cache. Its other attributes are the original's."""

    def __init__(self, samples: SampleCache) -> None:
        self.dataset = samples.dataset
        self._samples = samples

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, index: Any) -> Any:
        return self._samples.one_by_one([index])[0]

    def __getitems__(self, indices: list[Any]) -> Any:
        if _loads_batches(self.dataset):
            return self._samples.together(list(indices))
        return self._samples.one_by_one(list(indices))


def _fetching(dataset: Any) -> Fetching:
    return Fetching(dataset, batched=True, collate_fn=default_collate, drop_last=False)


def _loads_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # it only passes a batch's indices on
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _are_samples(loaded: Any, count: int) -> bool:
    return isinstance(loaded, list) and len(loaded) == count


def _key(index: Any) -> bytes | None:
    """Return None for names, slices and arrays of indices."""
    if getattr(index, "ndim", 0):
        return None
    try:
        return operator.index(index).to_bytes(KEY_BYTES, "little")
    except (TypeError, OverflowError):
        return None
