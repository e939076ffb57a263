"""A whole search, stage by stage."""

import math
from collections.abc import Callable

from autotune.errors import AutotuneError
from autotune.model.measure import Facts, Measure, OutOfTime, TrialFailed, Veto
from autotune.model.settings import Settings
from autotune.profile.evidence import Verdict
from autotune.search.study.baseline import establish_baseline, is_at_ceiling, measure_ceiling
from autotune.search.study.conclusion import Outcome, conclude
from autotune.search.study.explore import Explorer
from autotune.search.study.finalists import choose_finalists
from autotune.search.study.lab import SCREEN_SECONDS, Lab
from autotune.search.study.options import Options, Resources
from autotune.search.study.race import Race

_DEFAULT_BUDGET_SECONDS = 55.0
# What a search takes when steps, launches or worker starts are slow, counted in those.
_STEPS, _BASELINE_BATCHES, _LAUNCHES, _WORKER_STARTS = 250, 30, 4, 20
_ROUNDS_OF_WORKERS = 80
_SHORT_OF_CEILING = 1.05
_MOST_LAUNCHES_OF_A_SHORT_SCRIPT = 30
_BATCHES_OF_A_SEARCH = 900
# Of the time left after the baseline and a second launch; the race gets the rest.
_EXPLORING_SHARE, _PLAY_OFF_SHARE = 0.4, 0.55


class Search:
    def __init__(self, measure: Measure, resources: Resources, options: Options, say: Callable[[str], None]) -> None:
        self._measure = measure
        self._resources = resources
        self._options = options
        self._say = say
        self._began = self._began_exploring = measure.now()
        self._faults: list[tuple[Settings, Veto]] = []
        self._lab: Lab | None = None
        self._race: Race | None = None
        self._cold_period: float | None = None
        self._knew_of_outliers = self.was_interrupted = False

    def run(self) -> Outcome:
        verdict: Verdict = "unconfirmed"
        reason = "the budget ran out first. Raise --budget."
        try:
            verdict = self._stages()
        except KeyboardInterrupt:
            self.was_interrupted, reason = True, "the search was interrupted."
        except OutOfTime:
            pass
        except TrialFailed as failure:
            reason = f"{failure.veto.cause}. {failure.veto.fix}"
            if self._lab:
                self._lab.unchecked[f"The search ended early, under your own settings: {reason}"] = None
        if self._lab is None or not self._lab.readings.get(self._lab.baseline):
            raise AutotuneError(f"Nothing could be measured: {reason}")
        return conclude(self._lab, self._race, self._faults, verdict, self._cold_period)

    def _stages(self) -> Verdict:
        measure = self._measure
        lab = self._lab = Lab(measure, self._first_launch(), self._resources, self._options, self._say)
        establish_baseline(lab, self._faults)
        measure_ceiling(lab)
        if is_at_ceiling(lab):
            return "at_ceiling"
        verdict = self._explore_and_race(lab)
        if self._race and lab.rates.has_outliers and not self._knew_of_outliers and self._fell_short(lab, self._race):
            self._say("rare slow batches showed only now; searching again with longer trials")
            confirmed = self._race
            try:
                verdict = self._explore_and_race(lab)
            finally:
                self._race = self._race if self._race.is_finished else confirmed
        return verdict

    def _fell_short(self, lab: Lab, race: Race) -> bool:
        has_time = self._options.budget_seconds is None or (
            self._measure.deadline - self._measure.now() > 2 * race.least_seconds()
        )
        return has_time and min(map(lab.period, race.periods)) > lab.rates.step * _SHORT_OF_CEILING

    def _explore_and_race(self, lab: Lab) -> Verdict:
        measure = self._measure
        self._began_exploring = measure.now()
        self._until(lab, 1)
        while True:
            explorer = Explorer(lab, lambda: self._until(lab, _EXPLORING_SHARE))
            explorer.run()
            self._knew_of_outliers = lab.rates.has_outliers
            finalists = choose_finalists(lab, self._until(lab, _PLAY_OFF_SHARE))
            if self._knew_of_outliers or not lab.rates.has_outliers:
                break
        if not finalists:
            return "unconfirmed" if explorer.ran_out_of_time else "no_gain"
        if finalists[-1].cache_ram_gb:
            self._cold_period = lab.time(finalists[-1], SCREEN_SECONDS, cold=True).period
        self._race = Race(lab, finalists)
        self._race.run()
        return "no_gain"

    def _until(self, lab: Lab, share: float) -> float:
        """When a stage must end to leave the race its time. The default deadline follows what things cost."""
        measure = self._measure
        if self._options.budget_seconds is None:
            measure.deadline = (self._began_exploring if self._race else self._began) + self._default_budget(lab)
        return self._began_exploring + share * (measure.deadline - self._began_exploring - measure.launch_seconds)

    def _first_launch(self) -> Facts:
        try:
            return self._measure.launch()
        except TrialFailed as failure:
            facts = self._measure.launch(Settings())
            self._faults.append((facts.own, failure.veto))
            return facts

    def _default_budget(self, lab: Lab) -> float:
        measure = self._measure
        launches = float(max(_LAUNCHES, measure.launches + 2))
        if measure.most_batches:
            launches = min(
                _MOST_LAUNCHES_OF_A_SHORT_SCRIPT, _LAUNCHES + 2 * _BATCHES_OF_A_SEARCH / measure.most_batches
            )
        spawning = 0 if lab.facts.start_method == "fork" else _WORKER_STARTS * lab.rates.start_seconds(1)
        steps = lab.facts.accumulation**0.5 * (_STEPS * lab.rates.step + _BASELINE_BATCHES * lab.period(lab.baseline))
        # With many workers, even the shortest fair trial is long.
        workers = min(lab.rates.enough_workers(Settings()), lab.epoch_batches or math.inf)
        steps += _ROUNDS_OF_WORKERS * workers * lab.rates.floor(Settings()) * (3 if lab.rates.has_outliers else 1)
        overheads = (launches - _LAUNCHES) * measure.launch_seconds + spawning
        return max(_DEFAULT_BUDGET_SECONDS, _LAUNCHES * measure.launch_seconds + steps) + overheads
