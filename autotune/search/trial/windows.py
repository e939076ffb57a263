"""Timing one window. These are generators: each batch that they yield goes through one step of the user's loop."""

import time
from collections.abc import Generator
from functools import partial
from itertools import cycle
from typing import Any

import torch

from autotune.handover.batches import map_tensors, tensors_in
from autotune.loading import accelerator
from autotune.loading.pinning import free_vram_share
from autotune.search.trial.supply import END, Supply
from autotune.tuning.measure import Timing, Window

_BATCHES_SIZED = 3


def time_window(supply: Supply, window: Window, *, may_give_up: bool) -> Generator[Any, None, Timing]:
    supply.step_watch.end()
    supply.switch(window.settings, window.cache_hit_share)
    if window.replay:
        return (yield from _time_replay(supply, window, may_give_up))
    return (yield from _time_loading(supply, window, may_give_up))


def _time_loading(supply: Supply, window: Window, may_give_up: bool) -> Generator[Any, None, Timing]:
    """Time from one batch's arrival to another's, at the same point of a round of the workers, or of an epoch.

    On a device that runs behind the host, even loading in the trainer overlaps the step before.
    """
    began, epoch, taken, restarts = supply.clock.now(), supply.epochs.number, 0, 0
    pinned = False
    start: _Reading | None = None
    start_taken = 0
    while True:
        batch = supply.take()
        if batch is END:
            yield END
            began = supply.clock.now()
            continue
        has_refilled = supply.epochs.number != epoch and window.settings.batches_ahead
        if has_refilled and not window.whole_epochs and restarts < 2:
            start, taken, restarts = None, 0, restarts + 1
        epoch, taken = supply.epochs.number, taken + 1

        if start is None:
            if taken <= _BATCHES_SIZED:
                supply.note_shape(batch)
                pinned = window.settings.pin_memory and _is_pinned(batch)
            if taken > window.warm and (not window.whole_epochs or supply.epochs.position == 1):
                start, start_taken = _Reading(supply), taken
                start_seconds = start.seconds - began
        else:
            count = taken - start_taken
            is_whole = count > 1 and count % window.settings.round_batches == 0
            if window.whole_epochs:
                is_whole = supply.epochs.position == 1
            gives_up = may_give_up and is_whole and start.is_past(window)
            if gives_up or (count >= window.batches and (is_whole or not window.whole_epochs)):
                timing = _Reading(supply).since(start, count, start_seconds=start_seconds, arrived_pinned=pinned)
                supply.note_shape(batch)
                yield batch
                return timing
        yield batch
        del batch


def _time_replay(supply: Supply, window: Window, may_give_up: bool) -> Generator[Any, None, Timing]:
    copy = partial(_copied, pinned=window.settings.pin_memory)
    kept: list[Any] = []
    while len(kept) < window.lead_batches:
        batch = supply.take()
        if batch is not END:
            kept.append(map_tensors(batch, copy, copy_containers=True))
        yield batch
        del batch
    supply.rest()
    lent = [map_tensors(batch, copy, copy_containers=True) for batch in kept]
    versions = [_versions(batch) for batch in lent]
    start = _Reading(supply)
    count = 0
    for slot in cycle(range(len(kept))):
        supply.note_step()
        if count == window.batches or (may_give_up and count >= 2 * len(kept) and start.is_past(window)):
            break
        while not supply.epochs.skip():
            yield END
        supply.pulse.beat()
        if _versions(lent[slot]) != versions[slot]:  # the step edits its batch in place
            supply.clock.pause()
            lent[slot] = map_tensors(kept[slot], copy, copy_containers=True)
            versions[slot] = _versions(lent[slot])
            supply.clock.resume()
        count += 1
        # New containers around the same tensors: a step may pop keys or rebind them.
        yield map_tensors(lent[slot], torch.Tensor.detach, copy_containers=True)
    return _Reading(supply).since(start, count)


def _copied(tensor: torch.Tensor, *, pinned: bool) -> torch.Tensor:
    if pinned and tensor.is_cpu:
        return tensor.clone().pin_memory()
    return tensor.clone()


def _versions(batch: Any) -> list[int]:
    return [tensor._version for tensor in tensors_in(batch) if not tensor.is_inference()]


def _is_pinned(batch: Any) -> bool:
    """Return whether most of the batch's bytes are pinned."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.is_cpu and tensor.layout is torch.strided]
    pinned = sum(tensor.nbytes for tensor in tensors if tensor.is_pinned())
    return 2 * pinned > sum(tensor.nbytes for tensor in tensors)


class _Reading:
    """All counters at a window's edge, the only place where the accelerator is synchronised."""

    def __init__(self, supply: Supply) -> None:
        accelerator.synchronize()
        self._supply = supply
        self.seconds = supply.clock.now()
        self._own = supply.waited | {"trainer_cpu": time.process_time(), "sampler": supply.epochs.sampler_seconds}
        self._own |= {
            "native_cpu": supply.counters.native_seconds,
            "full_collections": supply.counters.full_collections,
        }
        self._loading = supply.stopwatch.totals()

    def is_past(self, window: Window) -> bool:
        return self._supply.clock.now() - self.seconds > window.give_up_seconds

    def since(self, start: "_Reading", batches: int, **details: Any) -> Timing:
        loading = {name: total - start._loading[name] for name, total in self._loading.items()}
        details["loaded"] = int(loading["batches"])
        if not loading["batches"]:  # all were loaded before the window
            loading = dict(self._loading)
        loaded = loading.pop("batches") or 1
        costs: dict[str, Any] = {name: total / loaded for name, total in loading.items()}
        costs |= {name: (total - start._own[name]) / batches for name, total in self._own.items()}
        supply = self._supply
        costs |= supply.extremes
        if supply.epochs.was_seen:
            details["epoch_batches"] = supply.epochs.batches
        return Timing(
            slowest_load=supply.stopwatch.slowest.value,
            findings=supply.findings,
            costly_lines=tuple(supply.lines.costliest(supply.epochs.share_run)),
            step_findings=tuple(supply.step_watch.findings()),
            batches=batches,
            seconds=self.seconds - start.seconds,
            batch=supply.shape,
            free_vram_share=free_vram_share(),
            **costs,
            **details,
        )
