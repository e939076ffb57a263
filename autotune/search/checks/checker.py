"""Choosing and running the checks that a setting needs."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

from autotune.dataset import handles
from autotune.findings.finding import Finding
from autotune.loading.recipe import Recipe
from autotune.search.checks import epochs
from autotune.search.checks.assignments import later_assignment
from autotune.search.checks.caching import check_caching
from autotune.search.checks.growth import Growth, measure_growth
from autotune.search.checks.indexed import IndexedCheck
from autotune.search.checks.rehearsal import Stage, keeps_state, unpicklable_part
from autotune.search.checks.streamed import StreamedCheck
from autotune.tuning.measure import Check
from autotune.tuning.settings import Settings


class Checker:
    """The data checks of one loader. It remembers what the user's own settings delivered."""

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
        if self._fetching.is_stream:
            return StreamedCheck(self._stage)
        return IndexedCheck(self._stage)

    def check(
        self, settings: Settings, reference: Settings, *, has_other_loaders: bool = False, adds_workers: bool = False
    ) -> Check:
        """With `adds_workers`, a pipeline's batches are each checked in the job, so only torch's need a rehearsal."""
        if settings.cache_ram_gb:
            return check_caching(self._stage)
        data, veto = self._data, None
        data.unchecked.clear()
        try:
            if settings == reference:
                veto = data.check_alone(settings)
            elif settings.stock or not adds_workers:
                veto = data.compare(settings, reference) or self._unrehearsed(settings, reference, has_other_loaders)
            if veto and veto.scope == "processes" and adds_workers:
                veto = veto.scoped("stock_workers")
        except Exception as error:
            if not (veto := self._explain(error, settings)):
                raise
            traceback.print_exc()
        growth = Growth()
        if veto is None and (settings.processes or reference.processes):
            if self._growth is None:
                data.unchecked.append("Whether loading keeps samples in memory could not be measured here.")
            growth = self._growth or growth
            veto = self._against_growth(growth, settings, reference)
        return Check(
            veto,
            data.draws_randomly,
            data.epoch_batches,
            growth_bytes=growth.kept_bytes,
            leaked_bytes=growth.leaked_bytes,
            unchecked=tuple(data.unchecked),
        )

    @cached_property
    def _growth(self) -> Growth | None:
        return measure_growth(self._stage)

    def _against_growth(self, growth: Growth, settings: Settings, reference: Settings) -> Finding | None:
        if growth.is_a_cache and not reference.processes:
            return Finding("keeps_samples", each=growth.kept_bytes)
        # A stream may need persistence for its data's sake, so its leak is only reported.
        if not growth.leaked_bytes or self._fetching.is_stream:
            return None
        adds_persistence = settings.persistent_workers and settings.processes and not reference.persistent_workers
        if adds_persistence or (keeps_state(settings) and not keeps_state(reference)):
            return Finding("leaks", each=growth.leaked_bytes)
        return None

    def _explain(self, error: Exception, settings: Settings) -> Finding | None:
        """Return the veto for an error that leaves this launch fit to go on."""
        last_line = str(error).strip().rpartition("\n")[2]
        text = f"{type(error).__name__}: {last_line}"
        if not settings.processes:
            return _failure_in_the_trainer(text, settings)
        method = self._stage.recipe.start_method(self._stage.start_method)
        with self._stage.untouched():
            if method != "fork" and (part := unpicklable_part(self._stage.recipe)):
                return Finding("unpicklable", part=part, method=method)
            held = [f"the {description}" for description, _ in handles.connections(self._fetching).values()]
            held += [f"the file in {path}" for path in handles.open_files(self._fetching).values()]
        is_datasets_own = "in DataLoader worker process" in str(error) and "CUDA" not in text
        if held and method == "fork" and is_datasets_own:
            return Finding("shared_handle", handle=held[0])
        return None

    def _unrehearsed(self, settings: Settings, reference: Settings, has_other_loaders: bool) -> Finding | None:
        """Return a veto that no rehearsal could show."""
        if settings.persistent_workers != reference.persistent_workers:
            # A curriculum may first change at epoch 10, which two epochs would not show.
            with self._stage.untouched():
                if not epochs.shares_its_epoch(self._fetching, self._data.own_counters):
                    change = epochs.epoch_setter(self._fetching) or "code that sets the dataset's epoch"
                    return Finding("loop_may_change_it", change=f"call {change}")
                if settings.persistent_workers and (assignment := later_assignment(self._fetching)):
                    return Finding("loop_may_change_it", change=f"assign to {assignment}")
        runs_beside_trainer = settings.batches_ahead and not settings.processes
        if runs_beside_trainer and has_other_loaders and (files := handles.open_files(self._fetching)):
            return Finding("file_of_two_loaders", path=next(iter(files.values())))
        return None


def _failure_in_the_trainer(text: str, settings: Settings) -> Finding:
    if "same thread" in text:
        return Finding("bound_to_thread", handle="SQLite connection")
    if not settings.batches_ahead:
        return Finding("fails_without_workers", error=text)
    return Finding("fails_in_thread", error=text)
