"""What one loader's chooser may rely on: the evidence on its datasets, and the limits that failures have set."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from autotune.dataset.contents import Opaque
from autotune.dataset.subsets import unwrapped
from autotune.findings.finding import Finding
from autotune.guess.evidence import Evidence
from autotune.guess.misses import ABOUT_THE_COUNT
from autotune.guess.shelf import Shelf
from autotune.job.record import Once
from autotune.loading.state import LoaderState
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.settings import Settings

# A cap on workers is lifted after this long, which doubles with each.
_FIRST_CAP_SECONDS = 600.0


@dataclass
class Knowledge:
    """What is known of one dataset of a loader."""

    state: LoaderState
    evidence: Evidence

    @property
    def is_seeded(self) -> bool:
        return bool(self.state.drawn_from) and not self.evidence.is_exact

    @property
    def why_draws_must_stay(self) -> Finding | None:
        if self.evidence.seeds_once:
            return Finding("seeds_once")
        if self.evidence.is_exact and self.state.drawn_from:
            return Finding("draws_under_exact", generator=min(self.state.drawn_from))
        return None


class Cap(NamedTuple):
    """A limit on workers, after one died or memory ran short."""

    most: int
    until: float
    finding: Finding


class Tuner(Opaque):
    """One loader, through all its epochs. A subclass chooses its settings, and its feed checks every guess."""

    def __init__(self, name: str, own: Settings, say: Callable[[str], None], lines: LineProfile | None = None) -> None:
        self.name = name
        self.own = own
        self.has_failed = False
        self.is_remade = False  # another loader object has taken the first one's place
        self.known = Knowledge(LoaderState(), Evidence())  # of the dataset that was last used
        self._lines = lines
        self._known: dict[tuple[object, ...], Knowledge] = {}
        self._caps: list[Cap] = []
        self._told: set[str] = set()
        self._tell = Once(say, name)
        self._shelf = Shelf(is_of_use=False)
        self._shelf_owner: Callable[[], object] | None = None

    def settings_for(self, known: Knowledge) -> Settings:
        """Return the settings that the next batch should load with."""
        raise NotImplementedError

    def shelf_for(self, loader: DataLoader[Any]) -> Shelf | None:
        """Return where its workers wait between epochs. They end with the loader."""
        if self._shelf_owner is None or self._shelf_owner() is not loader:
            self._shelf.clear()
            self.is_remade = self._shelf_owner is not None  # and will be again
            may_stay = not (self.own.persistent_workers or (self.own.processes and loader.worker_init_fn))
            self._shelf = Shelf(is_of_use=may_stay and not self.is_remade)
            self._shelf_owner = weakref.ref(loader)
            weakref.finalize(loader, self._closer_of(self._shelf))
        return self._shelf

    def _closer_of(self, shelf: Shelf) -> Callable[[], None]:
        return shelf.close

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Whatever goes wrong here ends the tuning, never the job."""
        try:
            return action(*arguments)
        except Exception as error:
            self.give_up(error)
            return None

    def give_up(self, error: Exception) -> None:
        self.has_failed = True
        self.tell_of_setback(Finding("own_error", error=f"{type(error).__name__}: {error}"))

    def learn(self, dataset: Any) -> Knowledge:
        """A loader that is made anew may come with a dataset that nothing has been seen of.

        A new subset of a known one is like an old subset whose indices were changed, and needs no new probation.
        """
        source, key = _source_and_key(dataset)
        if (known := self._known.get(key)) is None:
            earlier = self.known.evidence
            holds = {aspect: hold for aspect, hold in earlier.holds.items() if hold.until_batch == math.inf}
            evidence = Evidence(holds=holds, standby=earlier.standby)
            state = LoaderState(on_setback=_weakly(self._on_setback), lines=self._lines)
            known = Knowledge(state, evidence)
            if hasattr(type(source), "__weakref__"):
                self._known[key] = known
                weakref.finalize(source, _weakly(self._forget), key).atexit = False
        self.known = known
        return known

    def knows(self, dataset: Any) -> bool:
        return _source_and_key(dataset)[1] in self._known

    def _forget(self, key: tuple[object, ...]) -> None:
        self._known.pop(key, None)

    @property
    def cap(self) -> Cap | None:
        if self._caps and time.perf_counter() < self._caps[-1].until:
            return self._caps[-1]
        return None

    def most_added_workers(self, known: Knowledge) -> float:
        limits = known.evidence.limits
        if "workers" in limits or known.why_draws_must_stay:
            return 0
        most = self.cap.most if self.cap else math.inf
        if "several" in limits:
            return min(most, 1)
        return most

    def _cap_workers(self, most: int, finding: Finding) -> None:
        seconds = _FIRST_CAP_SECONDS * 2 ** min(len(self._caps), 10)
        self._caps.append(Cap(most, time.perf_counter() + seconds, finding))

    def _on_setback(self, finding: Finding | None) -> None:
        """The feed is back under the user's settings. Without a finding, that needs no word."""
        if finding and finding.kind in ABOUT_THE_COUNT:
            self._cap_workers(self.settings_for(self.known).processes // 2, finding)
        if finding:
            self.tell_of_setback(finding)

    def tell_of_setback(self, finding: Finding, outcome: str = "back to your settings") -> None:
        if finding.kind not in self._told:  # a later try may name another file
            self._told.add(finding.kind)
            self._tell(finding, outcome)


def _source_and_key(dataset: Any) -> tuple[Any, tuple[object, ...]]:
    source, subsets = unwrapped(dataset)
    return source, (id(source), *subsets)


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    """Dropping a loader must stop its warm workers at once, which a cycle would put off."""
    reference = weakref.WeakMethod(method)

    def call(argument: Any) -> None:
        if alive := reference():
            alive(argument)

    return call
