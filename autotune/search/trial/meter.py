"""The meter: it sits in the training loader and, between batches, carries out the supervisor's orders."""

import atexit
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from autotune.dataset.summary import summarize
from autotune.job.iterator import LoaderIterator
from autotune.job.support import is_stateful
from autotune.loading import accelerator
from autotune.loading.pinning import can_pin, free_vram_share, vram_can_spill
from autotune.probe.share import usable_cores
from autotune.search.checks.checker import Checker
from autotune.search.mailbox import Briefing, CheckOrder, Ending, RestOrder, SurveyOrder
from autotune.search.trial import survey, watchdog
from autotune.search.trial.link import Link, end_launch
from autotune.search.trial.supply import END, Supply
from autotune.search.trial.windows import time_window
from autotune.tuning.measure import Check, Facts, OtherLoader, Timing, Window
from autotune.tuning.settings import Settings

# The first step pays for lazy set-up; the second gives a first reading.
_STEPS_BEFORE_GREETING = 2
# A loader that has its answer already first goes through probation, a rehearsal and the start of its workers.
_STEPS_BESIDE_AN_ANSWER = 10
# Epochs that take longer than this to finish are cut after all.
_LONGEST_FINISH_SECONDS = 20.0


class Meter:
    """The source of one loader's batches in a search. Until `is_training` picks that loader, they only pass through."""

    def __init__(self, loader: DataLoader[Any], briefing: Briefing, is_training: Callable[[], bool]) -> None:
        self.supply = Supply(loader, briefing)
        self.accumulation = 1
        self.described: dict[str, Any] = summarize(loader)
        self.other_loaders: Callable[[], tuple[OtherLoader, ...]] = tuple
        self.survey_other_loaders: Callable[[], None] = lambda: None
        self.trains = True
        self._is_stateful = is_stateful(loader)
        self._is_training = is_training
        self._is_measuring = False
        self._keeps_epochs_whole = self._was_asked_for_whole_epochs = briefing.whole_epochs
        self._own, self._start_method = Settings.of_loader(loader), briefing.start_method
        self._least_steps = _STEPS_BEFORE_GREETING
        if briefing.settled and not briefing.hurries:
            self._least_steps = _STEPS_BESIDE_AN_ANSWER
        self._script = self._run()
        self._mailbox = watchdog.launch_mailbox()
        self._files_at_rest = self._delivered_at_rest = 0
        self._beat: tuple[int, bool] | None = None

    def start_epoch(self, loader: DataLoader[Any]) -> None:
        self.supply.start_epoch(loader, is_measuring=self._is_measuring)

    def next_batch(self) -> Any:
        self.supply.clock.resume()
        try:
            batch = next(self._script)
        except Exception:
            traceback.print_exc()
            end_launch(Ending("failed", traceback.format_exc()))
        if batch is END:
            raise StopIteration
        return batch

    def _run(self) -> Generator[Any, None, None]:
        supply = self.supply
        watchdog.ensure_running(self._report_progress)
        self._mailbox.put(f"loading-with-{os.getpid()}", supply.plan.settings)
        batch_seconds, copy_seconds = yield from self._pass_through()
        self._is_measuring = True
        supply.epochs.keeps_order = not self.trains
        watchdog.ensure_running(self._report_delivered)  # a rank that multiprocessing started skips atexit
        atexit.register(self._report_delivered)
        yield from self._finish_epoch()

        link = Link(batch_seconds)
        checker = Checker(supply.epochs.recipe, self._start_method, supply.pristine.restored, supply.pulse.beat)
        self._rest()
        reply: Any = self._facts(link, batch_seconds, copy_seconds), supply.epochs.delivered
        link.gather(None)
        while True:
            order = link.exchange(reply)
            if isinstance(order, Window):
                timing = yield from time_window(supply, order, may_give_up=link.ranks == 1)
                yield from self._finish_epoch()
                reply = _slowest(link.gather(replace(timing, other_loaders=self.other_loaders())))
                continue
            if isinstance(order, CheckOrder):
                reply = self._check(order, checker, link)
                continue
            if isinstance(order, RestOrder):
                reply = self._rest()
                survey.release_freed_memory()
            elif isinstance(order, SurveyOrder) and link.rank == 0:
                with supply.pulse.loading():
                    self.survey_other_loaders()
                reply = self.other_loaders()
            link.gather(None)

    def _pass_through(self) -> Generator[Any, None, tuple[float, float | None]]:
        """Yield batches until the loader is chosen. Return a first reading of a batch and of its copy to the device."""
        supply, arrivals, copy_seconds = self.supply, list[float](), None
        while len(arrivals) < self._least_steps or not self._is_training():
            arrivals.append(supply.clock.now())
            batch = supply.take()
            if batch is END:
                arrivals.pop()
            elif len(arrivals) <= 2 * _STEPS_BEFORE_GREETING:
                supply.note_shape(batch)
                copy_seconds = survey.device_copy_seconds(batch)
            yield batch
            del batch
        accelerator.synchronize()
        recent = arrivals[1:][-2 * self.accumulation :]
        return (supply.clock.now() - recent[0]) / len(recent), copy_seconds

    def _finish_epoch(self) -> Generator[Any, None, None]:
        """Yield the rest of the epoch, if asked to. Under other settings, a stream can only start afresh."""
        epoch, deadline = self.supply.epochs.number, self.supply.clock.now() + _LONGEST_FINISH_SECONDS
        while self._keeps_epochs_whole and self.supply.epochs.number == epoch:
            yield self.supply.take()
            self._keeps_epochs_whole = self.supply.clock.now() < deadline

    def _rest(self) -> tuple[float, float, int]:
        """Stop loading. Return how long that took, the descriptors that each batch left open, and the batch count."""
        began = time.perf_counter()
        self.supply.rest()
        seconds = time.perf_counter() - began
        files, delivered = survey.open_files(), self.supply.epochs.delivered
        # The loop's variable holds one batch, and may have held none before.
        kept = (files - self._files_at_rest - self.supply.shape.tensors) / max(1, delivered - self._delivered_at_rest)
        self._files_at_rest, self._delivered_at_rest = files, delivered
        return seconds, max(0, kept), delivered

    def _check(self, order: CheckOrder, checker: Checker, link: Link) -> Check:
        supply, settings = self.supply, order.settings
        check = Check(supply.why_wrong_on_stock(settings))  # on all ranks, as loading may call a collective
        if not check.veto and (link.rank == 0 or supply.epochs.recipe.fetching.is_stream):  # each has its own stream
            with supply.pulse.loading():
                check = checker.check(
                    settings,
                    order.reference,
                    has_other_loaders=bool(self.other_loaders()),
                    adds_workers=supply.adds_workers(settings),
                )
        return next((one for one in link.gather(check) if one.veto), check)

    def _facts(self, link: Link, batch_seconds: float, copy_seconds: float | None) -> Facts:
        supply, fetching = self.supply, self.supply.epochs.recipe.fetching
        if link.spans_nodes:
            self.described["nodes"] = link.ranks // link.ranks_on_node
        return Facts(
            own=self._own,
            summary=self.described,
            epoch_batches=supply.epochs.batches,
            batch_seconds=batch_seconds,
            batch=supply.shape,
            is_stream=fetching.is_stream,
            stock_only=fetching.is_datapipe or self._is_stateful,
            is_stateful=self._is_stateful,
            trains=self.trains,
            keeps_epochs_whole=self._was_asked_for_whole_epochs,
            cores=usable_cores(),
            cpu_tick_seconds=1 / 64 if sys.platform == "win32" else 0,
            start_method=supply.epochs.recipe.start_method(self._start_method),
            device=accelerator.kind(),
            can_pin=accelerator.kind() == "cuda" and can_pin(),
            vram_can_spill=vram_can_spill(),
            free_vram_share=free_vram_share(),
            device_copy_seconds=copy_seconds,
            accumulation=self.accumulation,
            ranks=link.ranks,
            ranks_on_node=link.ranks_on_node,
            python_object_bytes=survey.python_object_bytes(fetching),
            other_loaders=self.other_loaders(),
            has_batched_indexing=not fetching.batched or hasattr(fetching.dataset, "__getitems__"),
        )

    def _report_progress(self) -> None:
        beat = self.supply.pulse.beats, self.supply.pulse.is_loading
        if beat != self._beat:
            self._beat = beat
            self._mailbox.put(f"beat-{os.getpid()}-{id(self)}", beat)

    def _report_delivered(self) -> None:
        with contextlib.suppress(OSError):
            self._mailbox.put(f"delivered-{os.getpid()}", self.supply.epochs.delivered)


class MeteredIterator(LoaderIterator):
    """What the user's loop gets during a search."""

    def __init__(self, loader: DataLoader[Any], meter: Meter) -> None:
        self._meter = meter
        super().__init__(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        super()._reset(loader)
        self._meter.start_epoch(loader)

    def _next_data(self) -> Any:
        return self._meter.next_batch()

    # What a stateful loader, and accelerate around it, ask of an iterator. A trial's position is never resumed from.
    _finished = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "_sampler_iter_yielded": self._num_yielded,
            "_num_yielded": self._num_yielded,
            "_index_sampler_state": None,
        }


def _slowest(timings: list[Timing]) -> Timing:
    """Return the timing of the rank that waits longest for data, since the others wait for it."""
    return replace(
        max(timings, key=lambda timing: timing.wait),
        seconds=max(timing.seconds for timing in timings),
        longest_step=max(timing.longest_step for timing in timings),
        findings=tuple(one for timing in timings for one in timing.findings),
        batch=max((timing.batch for timing in timings), key=lambda batch: batch.size_bytes),
    )
