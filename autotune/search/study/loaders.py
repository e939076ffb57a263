"""Searching each loader of a job that costs time, in turn, with the earlier answers in force."""

import math
from collections.abc import Callable
from dataclasses import replace

from autotune.errors import AutotuneError
from autotune.search.launch.supervisor import Supervisor, TrainsLater
from autotune.search.study.conclusion import Outcome
from autotune.search.study.diagnosis import pass_seconds
from autotune.search.study.options import Options
from autotune.search.study.run import Search
from autotune.search.study.statistics import LEAST_GAIN
from autotune.tuning.measure import NeedsWholeEpochs, OtherLoader
from autotune.tuning.memory import Resources

# A pass of another loader is only estimated, and may not follow every epoch.
_COSTLY_PASS_SHARE, _LEAST_PASS_SECONDS = 0.1, 0.5
_LAUNCHES_OF_A_SEARCH = 3


class Loaders:
    """The searches of one job."""

    def __init__(
        self,
        supervisor: Supervisor,
        resources_for: Callable[[int], Resources],
        options: Options,
        say: Callable[[str], None],
    ) -> None:
        self._supervisor, self._resources_for, self._options, self._say = supervisor, resources_for, options, say
        self.was_interrupted = False

    def search(self, *, only_one: bool) -> list[Outcome]:
        """Return the outcome of each search, first that of the loader that trains."""
        try:
            outcomes = [self._search()]
        except TrainsLater:
            self._supervisor.turn_to("since that loader only came before the training", needs_backward=True)
            outcomes = [self._search()]
        if only_one:
            return outcomes
        first, unsearched = outcomes[0], []
        for other in _costly(first):
            try:
                outcomes.append(self._search_further(other, outcomes))
            except AutotuneError as error:
                reason = str(error).splitlines()[0]
                unsearched.append(f"The loader at {other.place} costs time too, and was not searched. {reason}")
        evidence = replace(first.evidence, unchecked=[*first.evidence.unchecked, *unsearched])
        return [replace(first, evidence=evidence), *outcomes[1:]]

    def _search(self) -> Outcome:
        search = Search(self._supervisor, self._resources_for, self._options, self._say)
        try:
            return search.run()
        except NeedsWholeEpochs:
            if self._options.budget_seconds is None:
                self._supervisor.deadline = math.inf
            self._supervisor.turn_to("with whole epochs, since the script failed on a cut one", whole_epochs=True)
            return self._search()
        finally:
            self.was_interrupted |= search.was_interrupted

    def _search_further(self, other: OtherLoader, earlier: list[Outcome]) -> Outcome:
        supervisor = self._supervisor
        if self.was_interrupted:
            raise AutotuneError("The search was interrupted.")
        if other.loader_id is None or earlier[0].facts.summary.get("nodes"):
            raise AutotuneError("`autotune run -- COMMAND` times it, and tunes it if it can.")
        if self._options.budget_seconds is None:
            supervisor.deadline = math.inf
        elif supervisor.deadline - supervisor.now() < _LAUNCHES_OF_A_SEARCH * supervisor.launch_seconds:
            raise AutotuneError("Raise --budget.")
        supervisor.turn_to(
            f"to search the loader at {other.place}",
            focus=other.loader_id,
            whole_epochs=False,
            hurries=other.wait_a_step is None,
            settled=tuple((one.facts.summary.get("loader_id", ""), one.pipeline or one.loader) for one in earlier),
        )
        return self._search()


def _costly(first: Outcome) -> list[OtherLoader]:
    best = first.evidence.pipeline or first.evidence.loader or first.evidence.baseline
    least_pass_seconds = max(_LEAST_PASS_SECONDS, _COSTLY_PASS_SHARE * (best.epoch_seconds or math.inf))
    return [
        other
        for other in first.other_loaders
        if (other.wait_a_step or 0) * best.batches_per_second > LEAST_GAIN - 1
        or pass_seconds(other) > least_pass_seconds
    ]
