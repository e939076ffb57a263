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


class Meter:
    """`is_training` says when the loader has proved to be the one to tune; until then batches only pass through."""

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
        self._own, self._start_method = Settings.of_loader(loader), briefing.start_method
        self._script = self._run()
        self._mailbox = watchdog.launch_mailbox()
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
        arrivals: list[float] = []
        copy_seconds = None
        while len(arrivals) <= _STEPS_BEFORE_GREETING - 1 or not self._is_training():
            arrivals.append(supply.clock.now())
            batch = supply.take()
            if batch is END:
                arrivals.pop()
            elif len(arrivals) <= 2 * _STEPS_BEFORE_GREETING:
                supply.note_shape(batch)
                copy_seconds = survey.device_copy_seconds(batch)
            yield batch
            del batch
        survey.synchronize()
        recent = arrivals[1:][-2 * self.accumulation :]
        batch_seconds = (supply.clock.now() - recent[0]) / len(recent)
        self._is_measuring = True
        supply.epochs.keeps_order = not self.trains
        watchdog.ensure_running(self._report_delivered)  # a rank that multiprocessing started skips atexit
        atexit.register(self._report_delivered)

        link = Link(batch_seconds)
        checker = Checker(supply.epochs.recipe, self._start_method, supply.pristine.restored, supply.pulse.beat)
        supply.rest()
        rested = survey.open_files(), supply.epochs.delivered
        reply: Any = self._facts(link, batch_seconds, copy_seconds), supply.epochs.delivered
        link.gather(None)
        while True:
            order = link.exchange(reply)
            if isinstance(order, Window):
                timing = yield from time_window(supply, order, may_give_up=link.ranks == 1)
                reply = _slowest(link.gather(replace(timing, other_loaders=self.other_loaders())))
                continue
            if isinstance(order, RestOrder):
                began = time.perf_counter()
                supply.rest()
                seconds, before, rested = (
                    time.perf_counter() - began,
                    rested,
                    (survey.open_files(), supply.epochs.delivered),
                )
                # The loop's variable holds one batch, and may have held none before.
                kept = (rested[0] - before[0] - supply.shape.tensors) / max(1, rested[1] - before[1])
                reply = seconds, max(0, kept), supply.epochs.delivered
                survey.release_freed_memory()
            elif isinstance(order, SurveyOrder) and link.rank == 0:
                with supply.pulse.loading():
                    self.survey_other_loaders()
                reply = self.other_loaders()
            elif isinstance(order, CheckOrder):
                reply = Check()
                if link.rank == 0 or supply.epochs.recipe.fetching.is_stream:  # each rank has a stream of its own
                    with supply.pulse.loading():
                        others = bool(self.other_loaders())
                        reply = checker.check(order.settings, order.reference, has_other_loaders=others)
                reply = next(filter(lambda check: check.veto, link.gather(reply)), reply)
                continue
            link.gather(None)

    def _facts(self, link: Link, batch_seconds: float, copy_seconds: float | None) -> Facts:
        supply, fetching = self.supply, self.supply.epochs.recipe.fetching
        return Facts(
            own=self._own,
            summary=self.described | ({"nodes": link.ranks // link.ranks_on_node} if link.spans_nodes else {}),
            epoch_batches=supply.epochs.batches,
            batch_seconds=batch_seconds,
            batch=supply.shape,
            is_stream=fetching.is_stream,
            stock_only=fetching.is_datapipe or self._is_stateful,
            is_stateful=self._is_stateful,
            trains=self.trains,
            limits=supply.habits.limits,
            cores=usable_cores(),
            cpu_tick_seconds=1 / 64 if sys.platform == "win32" else 0,
            start_method=supply.epochs.recipe.start_method(self._start_method),
            device=survey.accelerator(),
            can_pin=survey.accelerator() == "cuda" and can_pin(),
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
    """Ranks wait for each other, so the one that waits longest for data sets the speed."""
    return replace(
        max(timings, key=lambda timing: timing.wait),
        seconds=max(timing.seconds for timing in timings),
        longest_step=max(timing.longest_step for timing in timings),
        findings=tuple(one for timing in timings for one in timing.findings),
        batch=max((timing.batch for timing in timings), key=lambda batch: batch.size_bytes),
    )
