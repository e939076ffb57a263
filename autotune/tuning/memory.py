"""Forecasting what a setting needs at its worst moment, such as when every queue fills during a save."""

import math
from dataclasses import dataclass, field, replace

from autotune.findings.finding import Finding
from autotune.tuning.measure import BatchShape, Facts, OtherLoader, Timing
from autotune.tuning.settings import Settings
from autotune.units import GB, MB

# The pages that a forked worker makes its own, and a fresh interpreter with torch.
_FORKED_WORKER_BYTES = 15 * MB
_SPAWNED_WORKER_BYTES = 300 * MB
# The batch in the step, and the one arriving while the loop's variable still holds it.
_HELD_BY_TRAINER = 2
_BASE_DESCRIPTORS = 40
_DESCRIPTORS_PER_WORKER = 5
# A loop that holds on to a few batches looks like this at most, in a window that follows another.
_KEPT_SHARE = 0.4
_ENDLESS_BATCHES = 100_000
_CACHE_SHARE_OF_RAM = 0.75


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What one node has, for all its ranks together."""

    cores: float
    ram_bytes: int
    ram_is_budget: bool = False
    shm_bytes: int | None = None
    open_files: int | None = None


def loading_bytes(timing: Timing) -> int:
    return max(0, (timing.ram_bytes or 0) - (timing.idle_ram_bytes or 0))


@dataclass
class Forecast:
    """The RAM, shared memory and descriptors that settings would need, corrected by what trials used."""

    facts: Facts
    resources: Resources
    base_bytes: int  # the node's training processes, without any loading
    batch: BatchShape
    other_loaders: tuple[OtherLoader, ...]
    growth_bytes: float = 0  # a batch, in whichever process loads it
    _files_kept: dict[str, float] = field(default_factory=dict)  # a batch, by family
    _extra_per_worker_bytes: dict[str, float] = field(default_factory=dict)  # by family, beyond our own count

    def learn(self, settings: Settings, timing: Timing) -> None:
        self.batch = max(self.batch, timing.batch, key=lambda batch: batch.size_bytes)
        self.base_bytes = min(self.base_bytes, timing.idle_ram_bytes or self.base_bytes)
        # Only one launch has surveyed them.
        known = {(one.place, one.loader_id): one for one in self.other_loaders}
        for one in timing.other_loaders:
            first = known.get(key := (one.place, one.loader_id), one)
            workers = max(first.live_workers, one.live_workers)
            known[key] = replace(first, wait_a_step=one.wait_a_step, live_workers=workers)
        self.other_loaders = tuple(known.values())
        if settings.processes:
            self._files_kept[settings.family] = timing.files_kept
        if settings.processes and not settings.cache_ram_gb:
            extra = self._extra_per_worker_bytes.setdefault(settings.family, 0)
            foreseen = self._loader_bytes(settings, whole_epoch=False)
            unforeseen = loading_bytes(timing) / self.facts.ranks_on_node - foreseen
            self._extra_per_worker_bytes[settings.family] = extra + max(0, unforeseen / settings.processes)

    @property
    def _batch_bytes(self) -> float:
        # Batches that vary will have a larger one than any we saw.
        largest, smallest = self.batch.size_bytes, self.batch.smallest_bytes or self.batch.size_bytes
        return largest + (largest - smallest) / 2

    def ram_bytes(self, settings: Settings) -> int:
        loaders = self._loader_bytes(settings, whole_epoch=True) + sum(map(self._other_bytes, self.other_loaders))
        # Workers that stay get to see every sample in the end, and restarted ones their share.
        copies = max(1, settings.processes * settings.persistent_workers)
        loaders += copies * self.growth_bytes * (self.facts.epoch_batches or 0)
        loaders += self._kept_batches(settings) * self._batch_bytes
        return int(self.base_bytes + self.facts.ranks_on_node * loaders)

    @property
    def _worker_bytes(self) -> int:
        if self.facts.start_method == "fork":
            return _FORKED_WORKER_BYTES
        return _SPAWNED_WORKER_BYTES

    def _other_bytes(self, other: OtherLoader) -> float:
        return self._in_flight_bytes(other) + other.settings.processes * self._worker_bytes

    def _in_flight_bytes(self, other: OtherLoader) -> float:
        batches = other.settings.batches_ahead + _HELD_BY_TRAINER + other.settings.num_workers
        return batches * (other.batch_bytes or self._batch_bytes)

    def _kept_batches(self, settings: Settings) -> float:
        """Return how many the loop keeps in an epoch. They show by the descriptor that each shared tensor holds."""
        share = self._files_kept.get(settings.family, 0) / max(1, self.batch.tensors)
        if not settings.processes or share < _KEPT_SHARE:
            return 0
        return min(1, share) * (self.facts.epoch_batches or _ENDLESS_BATCHES)

    def _loader_bytes(self, settings: Settings, *, whole_epoch: bool) -> float:
        # A batch under construction exists as samples too. Outside torch's own workers, the heap keeps as much again.
        building = max(1, settings.num_workers)
        if not (settings.stock and settings.processes):
            building *= 2
        in_flight = settings.batches_ahead + _HELD_BY_TRAINER
        extras = self._extra_per_worker_bytes
        worker_bytes = self._worker_bytes + extras.get(settings.family, max(extras.values(), default=0))
        if whole_epoch or self.facts.start_method != "fork":
            worker_bytes += self.facts.python_object_bytes
        total = (in_flight + building) * self._batch_bytes + settings.processes * worker_bytes
        if settings.pin_memory and self.facts.can_pin:
            total += in_flight * self.batch.pinned_bytes
        return total + settings.cache_ram_gb * GB

    def cache_room_bytes(self, settings: Settings) -> float:
        """Return what one rank's cache may take beside `settings`."""
        return _CACHE_SHARE_OF_RAM * (self.resources.ram_bytes - self.ram_bytes(settings)) / self.facts.ranks_on_node

    def veto(self, settings: Settings) -> Finding | None:
        resources = self.resources
        if (ram := self.ram_bytes(settings)) > resources.ram_bytes:
            kind = "needs_ram_budget" if resources.ram_is_budget else "needs_ram"
            lists = settings.processes * self.facts.python_object_bytes > ram / 5
            return Finding(kind, needed=ram, usable=resources.ram_bytes, enough_gb=ram / GB + 0.05, copies_lists=lists)
        if not settings.processes:
            return None
        # Pooled buffers need neither /dev/shm nor a descriptor each.
        others = [one for one in self.other_loaders if one.settings.stock and one.settings.processes]
        in_flight = settings.batches_ahead + _HELD_BY_TRAINER + self._kept_batches(settings)
        shm = (in_flight * self._batch_bytes + sum(map(self._in_flight_bytes, others))) * self.facts.ranks_on_node
        if settings.stock and self.batch.tensors and resources.shm_bytes is not None and shm > resources.shm_bytes:
            return Finding("needs_shm", needed=shm, free=resources.shm_bytes, enough_gb=math.ceil(1.25 * shm / GB))
        files = _BASE_DESCRIPTORS + _DESCRIPTORS_PER_WORKER * settings.processes
        if settings.stock:
            files += (settings.batches_ahead + _HELD_BY_TRAINER) * self.batch.tensors
        kept = int(self._kept_batches(settings) * self.batch.tensors)
        if kept and resources.open_files is not None and files + kept > resources.open_files:
            return Finding("loop_keeps_batches", needed=files + kept, allowed=resources.open_files)
        if resources.open_files is not None and files > resources.open_files:
            return Finding("needs_files", needed=files, allowed=resources.open_files, enough=1 << files.bit_length())
        return None
