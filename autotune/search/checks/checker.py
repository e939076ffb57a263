"""Choosing and running the checks that a setting needs."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

from autotune.dataset import handles
from autotune.findings.finding import Finding
from autotune.loading.recipe import Recipe
from autotune.search.checks import epochs
from autotune.search.checks.caching import check_caching
from autotune.search.checks.growth import Growth, measure_growth
from autotune.search.checks.indexed import IndexedCheck
from autotune.search.checks.rehearsal import Stage, unpicklable_part
from autotune.search.checks.streamed import StreamedCheck
from autotune.tuning.measure import Check
from autotune.tuning.settings import Settings


class Checker:
    def __init__(
        self,
        recipe: Recipe,
        start_method: str | None,
        pristine: Callable[[], AbstractContextManager[None]],
        progress: Callable[[], None],
    ) -> None:
        self._stage = Stage(recipe, start_method, pristine, progress)
        self._fetching = recipe.fetching

    @cached_property
    def _data(self) -> IndexedCheck | StreamedCheck:
        return StreamedCheck(self._stage) if self._fetching.is_stream else IndexedCheck(self._stage)

    def check(self, settings: Settings, reference: Settings, *, has_other_loaders: bool = False) -> Check:
        if settings.cache_ram_gb:
            return check_caching(self._stage)
        data = self._data
        data.unchecked.clear()
        try:
            veto = data.check_alone(settings) if settings == reference else data.compare(settings, reference)
        except Exception as error:
            if not (veto := self._explain(error, settings)):
                raise
            traceback.print_exc()
        if veto is None and settings != reference:
            veto = self._what_no_rehearsal_shows(settings, reference, has_other_loaders)
        kept_bytes = 0.0
        if veto is None and settings.processes and not self._fetching.is_stream:
            kept_bytes = (self._growth or Growth()).kept_bytes
            if self._growth is None:
                data.unchecked.append("Whether loading keeps samples in memory could not be measured here.")
            elif self._growth.is_a_cache and not reference.processes:
                veto = Finding("keeps_samples", each=kept_bytes)
        return Check(
            veto, data.draws_randomly, data.epoch_batches, growth_bytes=kept_bytes, unchecked=tuple(data.unchecked)
        )

    @cached_property
    def _growth(self) -> Growth | None:
        return measure_growth(self._stage)

    def _explain(self, error: Exception, settings: Settings) -> Finding | None:
        """The veto for an error that leaves this launch fit to go on."""
        text = f"{type(error).__name__}: {str(error).strip().splitlines()[-1] if str(error).strip() else ''}"
        if not settings.processes:
            if "same thread" in text:
                return Finding("bound_to_thread", handle="SQLite connection")
            if not settings.batches_ahead:
                return Finding("fails_without_workers", error=text)
            return Finding("fails_in_thread", "threads" if settings.threads else "any_thread", error=text)
        method = self._stage.recipe.start_method(self._stage.start_method)
        with self._stage.untouched():
            if method != "fork" and (part := unpicklable_part(self._stage.recipe)):
                return Finding("unpicklable", part=part, method=method)
            held = [f"the {description}" for description, _ in handles.connections(self._fetching).values()]
            held += [f"the file in {path}" for path in handles.open_files(self._fetching).values()]
        is_datasets_own = "in DataLoader worker process" in str(error) and "CUDA" not in text
        return Finding("shared_handle", handle=held[0]) if held and method == "fork" and is_datasets_own else None

    def _what_no_rehearsal_shows(
        self, settings: Settings, reference: Settings, has_other_loaders: bool
    ) -> Finding | None:
        if settings.persistent_workers != reference.persistent_workers and not settings.threads:
            # A curriculum may first change at epoch 10, which two epochs would not show.
            with self._stage.untouched():
                if not epochs.shares_its_epoch(self._fetching):
                    change = epochs.has_epoch_setter(self._fetching) or "code that sets the dataset's epoch"
                    return Finding("loop_may_change_it", change=change)
        runs_beside_trainer = settings.batches_ahead and not settings.processes
        if runs_beside_trainer and has_other_loaders and (files := handles.open_files(self._fetching)):
            return Finding("file_of_two_loaders", path=next(iter(files.values())))
        return None
