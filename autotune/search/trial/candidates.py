"""The loaders of a searched command, and what each has been seen to do."""

import contextlib
import time
import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from autotune.dataset.summary import batches_per_epoch
from autotune.findings.finding import Finding
from autotune.job import origins, stateful
from autotune.job.support import why_unchangeable
from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import trusting_state
from autotune.search.trial import survey
from autotune.search.trial.meter import Meter
from autotune.tuning.measure import BatchShape, OtherLoader
from autotune.tuning.settings import Settings

# A framework that looks one batch ahead credits a step to the wrong loader, but not several. Up to four loaders
# may take turns.
ROUNDS_THAT_PROVE, _ROUNDS_REMEMBERED = 3, 12
_SURVEYED_BATCHES = 3


@dataclass(eq=False)
class Candidate:
    """One loader, through all its rebuilt copies."""

    origin: origins.Origin | None
    loader_id: str | None
    settings: Settings
    unchangeable: Finding | None
    copies: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    meter: Meter | None = None
    batches: int = 0
    began: float = 0  # its first batch
    batches_at_steps: list[int] = field(default_factory=list)
    _rounds: deque[float | None] = field(default_factory=lambda: deque(maxlen=_ROUNDS_REMEMBERED))
    _wait_this_round: float | None = None
    _costs: dict[str, Any] = field(default_factory=dict)

    def count(self, wait: float, *, may_feed_a_step: bool) -> None:
        self.batches += 1
        self.began = self.began or time.monotonic()
        if may_feed_a_step:
            self._wait_this_round = (self._wait_this_round or 0) + wait * (self.batches > 1)

    @property
    def has_fed_this_round(self) -> bool:
        return self._wait_this_round is not None

    def end_round(self) -> None:
        self._rounds.append(self._wait_this_round)
        self._wait_this_round = None

    @property
    def rounds_fed(self) -> int:
        return sum(wait is not None for wait in self._rounds)

    @property
    def feeds_the_steps(self) -> bool:
        return self.rounds_fed >= ROUNDS_THAT_PROVE

    @property
    def wait_a_step(self) -> float:
        return sum(filter(None, self._rounds)) / max(1, len(self._rounds))

    def survey(self) -> None:
        """Load a few batches in its own kind of place. The script may not get to it for a long time."""
        loader = next(iter(self.copies), None)
        if self._costs or self.unchangeable or loader is None:
            return
        settings = Settings().updated(num_workers=min(1, self.settings.processes), prefetch_factor=1)
        with contextlib.suppress(Exception):  # it stays unknown, and fails for the script as it would have
            recipe = Recipe.of_loader(loader)
            recipe = replace(recipe, tickets=list(islice(recipe.tickets, _SURVEYED_BATCHES)), generator=None)
            with contextlib.closing(Feed(recipe, Plan(settings, settings), trusting_state())) as feed:
                began = time.perf_counter()
                feed.start_epoch()
                shape = survey.widened(BatchShape(), feed.take())
                self._costs = {"batch_bytes": shape.size_bytes, "load_seconds": feed.last_load.seconds}
                self._costs["start_seconds"] = time.perf_counter() - began - feed.last_load.seconds
                self._costs["epoch_batches"] = batches_per_epoch(loader)
                while not self.feeds_the_steps:
                    shape = survey.widened(shape, feed.take())
                    self._costs |= {"batch_bytes": shape.size_bytes, "load_seconds": feed.last_load.seconds}

    def described(self) -> OtherLoader:
        persisting = sum(getattr(loader, "_iterator", None) is not None for loader in self.copies)
        return OtherLoader(
            place=str(self.origin or "an unknown place"),
            loader_id=None if self.unchangeable else self.loader_id,
            settings=self.settings,
            wait_a_step=self.wait_a_step if self.feeds_the_steps else None,
            live_workers=persisting * self.settings.processes,
            **self._costs,
        )


class Candidates:
    """The job's loaders, each known by the code that made it."""

    def __init__(self) -> None:
        self._by_identity: dict[object, Candidate] = {}
        self._siblings: dict[str, int] = {}  # how many loaders the same code had made when the first was used

    def all(self) -> list[Candidate]:
        return list(self._by_identity.values())

    def of(self, loader: Any) -> Candidate:
        origin = origins.origin_of(loader)
        loader_id = self._id_of(origin)
        if (identity := loader_id or id(loader)) not in self._by_identity:
            candidate = self._by_identity[identity] = Candidate(origin, loader_id, Settings(), None)
            if isinstance(loader, DataLoader):
                candidate.settings = Settings.of_loader(loader)
            if not stateful.is_torchdatas(loader):
                candidate.unchangeable = why_unchangeable(loader)
        with contextlib.suppress(TypeError):  # not every loader is hashable
            self._by_identity[identity].copies.add(loader)
        return self._by_identity[identity]

    def _id_of(self, origin: origins.Origin | None) -> str | None:
        """Return an id that stays the same when a loader is made anew for every epoch or evaluation."""
        if origin is None:
            return None
        siblings = self._siblings.setdefault(origin.key, max(1, len(origins.made[origin.key])))
        if siblings == 1:
            return origin.key
        return f"{origin.key} {origin.number % siblings}/{siblings}"

    def living(self) -> list[Candidate]:
        """Return all, also those not yet in use, such as a validation loader before the first epoch's end."""
        for loader in origins.living():
            self.of(loader)
        return self.all()
