"""`autotune search`, inside the command: finding the training loader and putting the meter in it."""

import functools
import multiprocessing
import os
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from autotune import patches
from autotune.job import origins
from autotune.job.support import why_unchangeable
from autotune.job.watching import STEPS_WITHOUT_A_LOADER, is_inside_loading, on_steps_without_a_loader
from autotune.model.findings import Finding
from autotune.model.settings import Settings
from autotune.search.guard import inside as guard
from autotune.search.mailbox import Briefing, Ending
from autotune.search.trial import watchdog
from autotune.search.trial.link import end_launch
from autotune.search.trial.meter import Meter, MeteredIterator

# A framework that looks one batch ahead credits a backward pass to the wrong loader, but not several in a row.
_ROUNDS_THAT_PROVE_TRAINING = 3
# If no torch optimizer steps within this many batches, the script uses something else, and we count single batches.
_MOST_ACCUMULATION = 128
_SECONDS_WITHOUT_A_LOADER = 3.0


@dataclass(eq=False)
class _Candidate:
    origin: origins.Origin | None
    settings: Settings
    unchangeable: Finding | None
    meter: Meter | None = None
    batches: int = 0
    rounds: int = 0  # of batches, then backward passes
    batches_at_steps: list[int] = field(default_factory=list)


class _Observer:
    def __init__(self, briefing: Briefing) -> None:
        self._briefing = briefing
        self._mailbox = watchdog.launch_mailbox()
        self._candidates: dict[object, _Candidate] = {}
        self._since_backward: set[_Candidate] = set()
        self._siblings: dict[str, int] = {}  # how many loaders the same code had made when the first was used
        self._has_stepped = False
        self.chosen: _Candidate | None = None

    def iterator_for(self, go_on: Any, loader: DataLoader[Any]) -> Any:
        if self._is_inner():
            return go_on(loader)
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            end_launch(Ending("failed", "RuntimeError: no main guard"))
        candidate = self.candidate_for(loader)
        if self.chosen not in (None, candidate) or candidate.unchangeable or not self._is_eligible(candidate):
            self.on_activity(candidate)
            return self.watched(go_on(loader), candidate)
        if candidate.meter is None:
            candidate.meter = Meter(loader, self._briefing, functools.partial(self._is_training, candidate))
            candidate.meter.other_loaders = self._other_loaders
        return self.watched(MeteredIterator(loader, candidate.meter), candidate)

    def _is_inner(self) -> bool:
        meters = [candidate.meter for candidate in self._candidates.values() if candidate.meter]
        return is_inside_loading() or any(meter.supply.pulse.is_loading for meter in meters)

    def on_torchs_iterator(self, iterator: Any, loader: Any) -> None:
        if why_unchangeable(loader) and not self._is_inner():
            self.watched(iterator, self.candidate_for(loader))

    def next_of(self, go_on: Any, iterator: Any) -> Any:
        if (candidate := vars(iterator).get("_autotune_candidate")) is None:
            return go_on(iterator)
        self.on_activity(candidate)
        batch = go_on(iterator)
        self.on_batch(candidate)
        return batch

    def on_step_without_a_loader(self, steps: int) -> None:
        if steps == 1:
            self._first_step_at = time.monotonic()
        is_late = time.monotonic() - self._first_step_at > _SECONDS_WITHOUT_A_LOADER
        if is_late and steps >= STEPS_WITHOUT_A_LOADER and not self._candidates:
            end_launch(Ending("refused", f"The script trains, but {Finding('no_loader')}"))

    def candidate_for(self, loader: DataLoader[Any]) -> _Candidate:
        origin = origins.origin_of(loader)
        identity = origin or id(loader)
        if identity not in self._candidates:
            if origin:
                self._siblings.setdefault(origin.key, max(1, len(origins.made[origin.key])))
            # A loader that is made anew for every epoch or evaluation is still the same one.
            for candidate in self._candidates.values():
                if (
                    origin
                    and candidate.origin
                    and candidate.origin.key == origin.key
                    and self._remakes(candidate, origin)
                ):
                    return candidate
            settings = Settings.of_loader(loader) if isinstance(loader, DataLoader) else Settings()
            self._candidates[identity] = _Candidate(origin, settings, why_unchangeable(loader))
        return self._candidates[identity]

    def _remakes(self, candidate: _Candidate, origin: origins.Origin) -> bool:
        assert candidate.origin is not None
        siblings = self._siblings[origin.key]
        return origin.number % siblings == candidate.origin.number % siblings

    def _is_eligible(self, candidate: _Candidate) -> bool:
        place = self._briefing.loader
        return place is None or (candidate.origin is not None and candidate.origin.is_at(place))

    def watched(self, iterator: Any, candidate: _Candidate) -> Any:
        iterator._autotune_candidate = candidate
        return iterator

    def on_activity(self, candidate: _Candidate) -> None:
        if self.chosen and self.chosen.meter and candidate is not self.chosen:
            self.chosen.meter.supply.pulse.beat()
            if candidate.rounds < _ROUNDS_THAT_PROVE_TRAINING:  # a second training loader is part of the step
                self.chosen.meter.supply.clock.pause()

    def on_batch(self, candidate: _Candidate) -> None:
        if not candidate.batches:
            self._mailbox.put(f"loader-{os.getpid()}-{id(candidate)}", str(candidate.origin))
        candidate.batches += 1
        self._since_backward.add(candidate)

    def on_backward(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            guard.training_began()
            self._mailbox.put("stepped")
        if self.chosen and self.chosen.meter:
            self.chosen.meter.supply.clock.resume()
        for candidate in self._candidates.values():
            if candidate in self._since_backward:
                candidate.rounds += 1
            elif self._since_backward:
                candidate.rounds = 0
            is_proved = self.chosen is None and candidate.rounds >= _ROUNDS_THAT_PROVE_TRAINING
            if is_proved and candidate.unchangeable and self._is_eligible(candidate):
                end_launch(Ending("refused", f"The training loader cannot be tuned: {candidate.unchangeable}"))
        self._since_backward.clear()

    def on_optimizer_step(self, *_: Any) -> None:
        if self.chosen is None:
            for candidate in self._candidates.values():
                if candidate.batches and candidate.batches not in candidate.batches_at_steps:
                    candidate.batches_at_steps.append(candidate.batches)

    def _is_training(self, candidate: _Candidate) -> bool:
        if self.chosen is not None:
            return False
        steps = candidate.batches_at_steps
        if self._briefing.loader and not self._has_stepped and self._is_only_match(candidate):
            is_proved = candidate.batches >= _ROUNDS_THAT_PROVE_TRAINING
        else:
            knows_accumulation = len(steps) >= 2 or candidate.batches > _MOST_ACCUMULATION
            is_proved = candidate.rounds >= _ROUNDS_THAT_PROVE_TRAINING and knows_accumulation
        if is_proved and candidate.meter:
            self.chosen = candidate
            guard.training_began()
            candidate.meter.accumulation = steps[-1] - steps[-2] if len(steps) >= 2 else 1
            if origin := candidate.origin:
                siblings = self._siblings[origin.key]
                position = f" {origin.number % siblings}/{siblings}" if siblings > 1 else ""
                candidate.meter.described |= {"loader": str(origin), "loader_id": origin.key + position}
        return is_proved

    def _is_only_match(self, candidate: _Candidate) -> bool:
        """Then --loader needs no backward pass as proof. A framework makes all its loaders from one user's line."""
        matches = [one for made in origins.made.values() for one in made if one.is_at(str(self._briefing.loader))]
        return matches == [candidate.origin] and not matches[0].words[0].endswith("dataloader")

    def _other_loaders(self) -> tuple[Settings, ...]:
        """Also those that are not in use yet, such as a validation loader before the first epoch's end."""
        for loader in origins.living():
            self.candidate_for(loader)
        return tuple(one.settings for one in self._candidates.values() if one is not self.chosen)


_observer: _Observer | None = None


def delivered() -> int:
    chosen = _observer and _observer.chosen
    return chosen.meter.supply.epochs.delivered if chosen and chosen.meter else 0


def install(briefing: Briefing) -> None:
    global _observer
    observer = _observer = _Observer(briefing)
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    origins.record_origins()
    patches.around_new_iterator(observer.iterator_for)
    patches.around_next(observer.next_of)
    patches.after_torch_makes_an_iterator(observer.on_torchs_iterator)
    patches.before_backward(observer.on_backward)
    register_optimizer_step_post_hook(observer.on_optimizer_step)
    if briefing.loader is None:
        on_steps_without_a_loader(observer.on_step_without_a_loader)
