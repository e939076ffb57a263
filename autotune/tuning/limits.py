"""Which settings one loader may have, and which its share of the machine has room for."""

import math
from dataclasses import dataclass

from autotune.tuning.settings import Settings

# Waiting on storage needs no core, so even a small machine may want many.
MOST_WORKERS_ON_FEW_CORES = 64
FILES_PER_WORKER = 4


@dataclass(frozen=True, kw_only=True)
class Allowed:
    """What may change on one loader, and what it costs to start its workers."""

    own: Settings
    least_workers: int = 0
    most_workers: float = math.inf
    worker_step: int = 1  # each of the user's own workers needs as many stand-ins as the others
    queue: bool = True
    unpacking: bool = True  # of workers' batches, by the queue
    threads: bool = False
    prefetch: bool = True
    hand_over: bool = True
    pinning: bool = False
    capping: bool = False  # of native threads
    between_steps: bool = False  # loading only then, which can pay where the step runs on the CPU
    epoch_batches: float = math.inf
    burst: int = 1  # batches that the loop fetches for one step
    start_seconds: float = 0.04  # for one worker, and for stopping it
    forks: bool = True
    workers_stay: bool = False  # those that we add, from one epoch to the next
    may_persist: bool = False  # forked stand-ins, where the user's own workers restart

    def permits(self, settings: Settings) -> bool:
        own = self.own
        if settings.updated(pin_memory=own.pin_memory) == own:
            return self.pinning or settings.pin_memory <= own.pin_memory
        if settings.persistent_workers > own.persistent_workers and self.forks and not self.may_persist:
            return False
        is_placed: object
        if settings.threads:
            is_placed = self.threads
        else:
            is_placed = settings.processes or self.queue
        return bool(
            is_placed
            and self.hand_over
            and (self.capping or not settings.cap_native_threads)
            and (self.between_steps or not settings.load_between_steps)
            and not settings.processes % self.worker_step
            and self.least_workers <= settings.processes <= self.most_workers
            and (self.prefetch or settings.batches_ahead == own.batches_ahead)
            and (self.pinning or settings.pin_memory <= own.pin_memory)
        )

    def restart_seconds(self, settings: Settings) -> float:
        """At each epoch's start."""
        if self.are_restarted(settings):
            return settings.processes * self.start_seconds
        return 0

    def are_restarted(self, settings: Settings) -> bool:
        """Beside persistent workers of the user's, forked stand-ins are not kept."""
        own = self.own
        if own.persistent_workers and self.forks:
            return settings.batches_ahead != own.batches_ahead
        return not (settings.persistent_workers or self.workers_stay)


@dataclass(frozen=True, kw_only=True)
class Room:
    """One rank's share. The spare amounts are what the present settings, of all loaders, leave."""

    cores: float
    spare_bytes: float = math.inf
    spare_files: float = math.inf
    spare_workers: float = math.inf
    fork_bytes: float = 0  # the old versions of what the trainer rewrites, which workers forked together keep
    worker_bytes: float = 0
    batch_bytes: float = 0

    def bytes_for(self, settings: Settings) -> float:
        # A batch under construction exists as samples too, and the heap keeps as much again.
        batches = settings.batches_ahead * (1 + settings.pin_memory) + 2 * settings.num_workers
        return settings.processes * self.worker_bytes + batches * self.batch_bytes

    def fits(self, settings: Settings, present: Settings) -> bool:
        more_files = FILES_PER_WORKER * (settings.processes - present.processes)
        more_bytes = self.bytes_for(settings) - self.bytes_for(present)
        more_workers = settings.processes - present.processes
        if more_workers > 0:
            more_bytes += self.fork_bytes
        spares = (more_bytes, self.spare_bytes), (more_files, self.spare_files), (more_workers, self.spare_workers)
        return all(more <= max(0, spare) for more, spare in spares)

    def trimmed(self, settings: Settings, present: Settings, step: int = 1) -> Settings:
        """The nearest that fits, if fewer workers or less prefetch will do. Workers go `step` at a time."""
        while not self.fits(settings, present):
            if (settings.prefetch_factor or 0) > 2:
                settings = settings.updated(prefetch_factor=max(2, (settings.prefetch_factor or 0) // 2))
            elif settings.num_workers > step:
                settings = settings.updated(num_workers=settings.num_workers - step)
            else:
                break
        return settings
