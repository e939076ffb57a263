"""`autotune search`, inside the command: finding the loader to search and putting the meter in it."""

import functools
import gc
import multiprocessing
import os
import time
import warnings
from itertools import pairwise
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from autotune import patches
from autotune.findings.finding import Finding
from autotune.job import origins, stateful
from autotune.job.fixed import adopt
from autotune.job.watching import STEPS_WITHOUT_A_LOADER, is_inside_loading, on_steps_without_a_loader
from autotune.profile.model import Profile
from autotune.search.guard import inside as guard
from autotune.search.mailbox import Briefing, Ending
from autotune.search.trial import watchdog
from autotune.search.trial.candidates import ROUNDS_THAT_PROVE, Candidate, Candidates
from autotune.search.trial.link import end_launch
from autotune.search.trial.meter import Meter, MeteredIterator
from autotune.tuning.measure import OtherLoader

# If no torch optimizer steps within this many batches, the script uses something else, and we count single batches.
_MOST_ACCUMULATION = 128
_SECONDS_WITHOUT_A_LOADER = 3.0
# A pass this long with no backward is the job itself. With an optimizer at hand, it is more likely a first validation.
_SECONDS_WITHOUT_BACKWARD, _SECONDS_BESIDE_AN_OPTIMIZER = 1.5, 60.0


class _Observer:
    """The watch on a command's loaders and backward passes, which picks the loader that trains."""

    def __init__(self, briefing: Briefing) -> None:
        self._briefing = briefing
        self._mailbox = watchdog.launch_mailbox()
        self._candidates = Candidates()
        self._has_stepped = False
        self.chosen: Candidate | None = None

    def iterator_for(self, go_on: Any, loader: DataLoader[Any]) -> Any:
        if self._is_inner():
            return go_on(loader)
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            end_launch(Ending("failed", "RuntimeError: no main guard"))
        candidate = self._candidates.of(loader)
        if self.chosen not in (None, candidate) or candidate.unchangeable or not self._is_eligible(candidate):
            self._apply_earlier_answer(loader, candidate)
            self._on_activity(candidate)
            return _watched(go_on(loader), candidate)
        if candidate.meter is None:
            meter = candidate.meter = Meter(loader, self._briefing, functools.partial(self._choose, candidate))
            meter.other_loaders, meter.survey_other_loaders = self._other_loaders, self._survey_other_loaders
        return _watched(MeteredIterator(loader, candidate.meter), candidate)

    def _apply_earlier_answer(self, loader: DataLoader[Any], candidate: Candidate) -> None:
        settings = dict(self._briefing.settled).get(candidate.loader_id or "")
        if settings is None or vars(loader).get("_autotune_applied"):
            return
        vars(loader)["_autotune_applied"], candidate.settings = True, settings
        if stateful.is_torchdatas(loader):
            vars(loader).update(settings.section())
        elif settings.stock:
            adopt(loader, Profile(loader=settings.section()), "", lambda text: None)
        else:
            adopt(loader, Profile(pipeline=settings.section()), "", lambda text: None)

    def _is_inner(self) -> bool:
        meters = [candidate.meter for candidate in self._candidates.all() if candidate.meter]
        return is_inside_loading() or any(meter.supply.pulse.is_loading for meter in meters)

    def on_torchs_iterator(self, iterator: Any, loader: Any) -> None:
        if not self._is_inner() and (candidate := self._candidates.of(loader)).unchangeable:
            _watched(iterator, candidate)

    def next_of(self, go_on: Any, iterator: Any) -> Any:
        if (candidate := vars(iterator).get("_autotune_candidate")) is None:
            return go_on(iterator)
        self._on_activity(candidate)
        is_in_the_way = self._briefing.hurries and not self._is_eligible(candidate)
        if is_in_the_way and iterator._num_yielded >= ROUNDS_THAT_PROVE and self._has_stepped:
            raise StopIteration
        began = time.perf_counter()
        batch = go_on(iterator)
        self._on_batch(candidate, time.perf_counter() - began)
        return batch

    def on_step_without_a_loader(self, steps: int) -> None:
        if steps == 1:
            self._first_step_at = time.monotonic()
        is_late = time.monotonic() - self._first_step_at > _SECONDS_WITHOUT_A_LOADER
        if is_late and steps >= STEPS_WITHOUT_A_LOADER and not self._candidates.all():
            end_launch(Ending("refused", f"The script trains, but {Finding('no_loader')}"))

    def _is_eligible(self, candidate: Candidate) -> bool:
        if self._briefing.focus:
            return candidate.loader_id == self._briefing.focus
        place = self._briefing.loader
        return place is None or (candidate.origin is not None and candidate.origin.is_at(place))

    def _on_activity(self, candidate: Candidate) -> None:
        if self.chosen and self.chosen.meter and candidate is not self.chosen:
            self.chosen.meter.supply.pulse.beat()
            if not self._is_part_of_the_step(candidate):
                self.chosen.meter.supply.clock.pause()

    def _is_part_of_the_step(self, candidate: Candidate) -> bool:
        # Where loaders take turns, the first has proved itself a round before the others.
        is_regular = candidate.rounds_fed >= ROUNDS_THAT_PROVE - 1
        return bool(self.chosen and self.chosen.feeds_the_steps and is_regular and not self._briefing.hurries)

    def _on_batch(self, candidate: Candidate, wait: float) -> None:
        if not candidate.batches:
            self._mailbox.put(f"loader-{os.getpid()}-{id(candidate)}", str(candidate.origin))
        candidate.count(wait, may_feed_a_step=torch.is_grad_enabled() or not self._has_stepped)
        if self.chosen and self.chosen.meter and candidate is not self.chosen and self._is_part_of_the_step(candidate):
            self.chosen.meter.supply.waited["other_wait"] += wait
        if candidate is self.chosen and not self._has_stepped:
            self._end_round()

    def _end_round(self) -> None:
        if any(candidate.has_fed_this_round for candidate in self._candidates.all()):
            for candidate in self._candidates.all():
                candidate.end_round()

    def on_backward(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            if self.chosen and not (self._briefing.loader or self._briefing.focus):
                end_launch(Ending("trains_later"))
            guard.training_began()
            self._mailbox.put("stepped")
        if self.chosen and self.chosen.meter and self.chosen.feeds_the_steps and not self._briefing.hurries:
            self.chosen.meter.supply.clock.resume()
        self._end_round()
        if self.chosen is None and not self._briefing.focus:
            feeding = [one for one in self._candidates.all() if one.rounds_fed > 1 and self._is_eligible(one)]
            if all(one.unchangeable for one in feeding) and any(one.feeds_the_steps for one in feeding):
                end_launch(Ending("refused", f"The training loader cannot be tuned: {feeding[0].unchangeable}"))

    def on_optimizer_step(self, *_: Any) -> None:
        if self.chosen is None:
            for candidate in self._candidates.all():
                if candidate.batches and candidate.batches not in candidate.batches_at_steps:
                    candidate.batches_at_steps.append(candidate.batches)

    def _choose(self, candidate: Candidate) -> bool:
        if self.chosen is not None or candidate.meter is None or not self._is_proved(candidate):
            return False
        self.chosen, meter = candidate, candidate.meter
        meter.trains = candidate.feeds_the_steps
        if meter.trains:
            meter.accumulation = min(_gaps(candidate), default=1)
        if candidate.origin:
            meter.described |= {"loader": str(candidate.origin), "loader_id": candidate.loader_id}
        return True

    def _is_proved(self, candidate: Candidate) -> bool:
        briefing, gaps = self._briefing, _gaps(candidate)
        if candidate.batches < ROUNDS_THAT_PROVE:
            return False
        if briefing.hurries or (briefing.focus and not self._has_stepped):
            return True
        if not self._has_stepped and briefing.loader:
            return self._is_only_match(candidate)
        if not self._has_stepped:
            return self._is_the_whole_job(candidate)
        if not candidate.feeds_the_steps:
            return bool(briefing.loader and self._is_only_match(candidate) and not candidate.rounds_fed)
        # A gradient scaler skips a step that overflows, so one long gap proves no accumulation.
        knows_accumulation = 1 in gaps or len(gaps) >= 2 or candidate.batches > _MOST_ACCUMULATION
        knows_accumulation = knows_accumulation or not (candidate.batches_at_steps or self._has_an_optimizer)
        rivals = [one for one in self._candidates.all() if one.meter and one.rounds_fed > 1]
        return knows_accumulation and candidate.wait_a_step >= max(one.wait_a_step for one in rivals) / 2

    def _is_the_whole_job(self, candidate: Candidate) -> bool:
        seconds = time.monotonic() - candidate.began
        if self._briefing.needs_backward or seconds < _SECONDS_WITHOUT_BACKWARD:
            return False
        return seconds > _SECONDS_BESIDE_AN_OPTIMIZER or not self._has_an_optimizer

    @functools.cached_property
    def _has_an_optimizer(self) -> bool:
        return any(issubclass(type(one), torch.optim.Optimizer) for one in gc.get_objects())

    def _is_only_match(self, candidate: Candidate) -> bool:
        """Return whether --loader names it alone, and so needs no backward pass as proof."""
        # A framework makes all its loaders from one line of the user's.
        matches = [one for made in origins.made.values() for one in made if one.is_at(str(self._briefing.loader))]
        return matches == [candidate.origin] and not matches[0].words[0].endswith("dataloader")

    def _others(self) -> list[Candidate]:
        return [one for one in self._candidates.living() if one is not self.chosen and (one.copies or one.batches)]

    def _other_loaders(self) -> tuple[OtherLoader, ...]:
        return tuple(one.described() for one in self._others())

    def _survey_other_loaders(self) -> None:
        for candidate in self._others():
            candidate.survey()


def _gaps(candidate: Candidate) -> list[int]:
    """Return its numbers of batches between optimizer steps."""
    return [later - earlier for earlier, later in pairwise(candidate.batches_at_steps)]


def _watched(iterator: Any, candidate: Candidate) -> Any:
    iterator._autotune_candidate = candidate
    return iterator


_observer: _Observer | None = None


def delivered() -> int:
    chosen = _observer and _observer.chosen
    if not (chosen and chosen.meter):
        return 0
    return chosen.meter.supply.epochs.delivered


def install(briefing: Briefing) -> None:
    global _observer
    observer = _observer = _Observer(briefing)
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    origins.record_origins()
    patches.around_new_iterator(observer.iterator_for)
    stateful.around_new_iterator(observer.iterator_for)
    patches.around_next(observer.next_of)
    patches.after_torch_makes_an_iterator(observer.on_torchs_iterator)
    patches.before_backward(observer.on_backward)
    register_optimizer_step_post_hook(observer.on_optimizer_step)
    if briefing.loader is None:
        on_steps_without_a_loader(observer.on_step_without_a_loader)
