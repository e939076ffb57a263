"""A whole search, stage by stage."""

import math
from collections.abc import Callable

from autotune.errors import AutotuneError
from autotune.findings.kind import NEEDS_NONE
from autotune.profile.evidence import Verdict
from autotune.search.guard import signals
from autotune.search.study.conclusion import Outcome, conclude
from autotune.search.study.explore import Explorer
from autotune.search.study.finalists import choose_finalists
from autotune.search.study.options import Options
from autotune.search.study.race import Race
from autotune.search.study.trials import Trials
from autotune.tuning.measure import Measure, OutOfTime, TrialFailed
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings

_DEFAULT_BUDGET_SECONDS = 55.0
# What a search takes when steps, launches or worker starts are slow, counted in those.
_STEPS, _BASELINE_BATCHES, _LAUNCHES, _WORKER_STARTS = 250, 30, 4, 20
_ROUNDS_OF_WORKERS = 80
_CHECKS = 2.5  # so that exploring, which has its share of the budget, gets back what they took
_SHORT_OF_CEILING = 1.05
_MOST_LAUNCHES_OF_A_SHORT_SCRIPT = 30
_BATCHES_OF_A_SEARCH = 900
# Of the time left after the baseline and a second launch; the race gets the rest.
_EXPLORING_SHARE, _PLAY_OFF_SHARE = 0.4, 0.55
_OUT_OF_TIME = "the budget ran out first. Raise --budget."
_OUT_OF_DEFAULT_TIME = "trials took longer than foreseen. Allow more time with --budget."
_DEAR_LAUNCH_SECONDS = 30.0


class Search:
    """The search of one loader."""

    def __init__(
        self, measure: Measure, resources_for: Callable[[int], Resources], options: Options, say: Callable[[str], None]
    ) -> None:
        self._measure = measure
        self._resources_for = resources_for  # so many ranks on this node
        self._options = options
        self._say = say
        self._began = self._began_exploring = measure.now()
        self._trials: Trials | None = None
        self._race: Race | None = None
        self._cold_period: float | None = None
        self._has_explored = self._knew_of_outliers = self.was_interrupted = False

    def run(self) -> Outcome:
        verdict: Verdict = "unconfirmed"
        reason = _OUT_OF_TIME if self._options.budget_seconds else _OUT_OF_DEFAULT_TIME
        try:
            with signals.until_measured():
                verdict = self._stages()
        except KeyboardInterrupt:
            self.was_interrupted, reason = True, "the search was interrupted."
        except OutOfTime:
            pass
        except TrialFailed as failure:
            reason = str(failure.veto)
            if self._trials:
                self._trials.leave_unchecked(f"The search ended early, under your own settings: {reason}")
        if self._trials is None or not self._trials.timer.readings.get(self._trials.baseline):
            raise AutotuneError(f"Nothing could be measured: {reason}")
        return conclude(self._trials, self._race, verdict, self._cold_period, reason)

    def _stages(self) -> Verdict:
        measure, fault = self._measure, None
        try:
            facts = measure.launch()
        except TrialFailed as failure:
            facts, fault = measure.launch(Settings(), "without workers, since yours failed"), failure.veto
        resources = self._resources_for(facts.ranks_on_node)
        trials = self._trials = Trials(measure, facts, resources, self._options, self._say)
        if measure.launch_seconds > _DEAR_LAUNCH_SECONDS:
            self._say(f"a launch takes {measure.launch_seconds:.0f} s, and a search may need several. {NEEDS_NONE}")
        trials.establish_baseline(fault)
        if trials.baseline_is_at_ceiling():
            return "at_ceiling"
        self._explore_and_race(trials)
        if news := self._late_news(trials):
            self._say(news)
            confirmed = self._race
            try:
                self._explore_and_race(trials)
            finally:
                if confirmed and not (self._race and self._race.is_finished):
                    self._race = confirmed
        return "no_gain"  # unless the race says otherwise

    def _late_news(self, trials: Trials) -> str | None:
        """Return what showed too late for the exploring, if there is time to search again."""
        timer, race = trials.timer, self._race
        needed_seconds = 2 * race.least_seconds() if race else 0
        if self._options.budget_seconds and self._measure.deadline - self._measure.now() <= needed_seconds:
            return None
        has_new_outliers = timer.rates.has_outliers and not self._knew_of_outliers
        if race and has_new_outliers and min(map(timer.standing, race.periods)) > timer.rates.step * _SHORT_OF_CEILING:
            return "rare slow batches showed only now; searching again with longer trials"
        fastest = min((one for one, readings in timer.readings.items() if readings and one.stock), key=timer.period)
        if fastest == trials.baseline:
            return None
        veto = trials.vetting.objection(fastest)
        has_a_stand_in = any(one.num_workers > trials.baseline.num_workers for one in trials.timed("stock"))
        if veto and veto.scope == "persistence" and not has_a_stand_in:
            return "the loop changes the dataset between epochs; searching again without persistent workers"
        return None

    def _explore_and_race(self, trials: Trials) -> None:
        self._began_exploring = self._measure.now()
        if self._has_explored:  # a second search has a budget of its own
            self._began = self._began_exploring
        self._has_explored = True
        self._until(trials, 1)
        while True:
            explorer = Explorer(trials, lambda: self._until(trials, _EXPLORING_SHARE))
            explorer.run()
            self._knew_of_outliers = trials.timer.rates.has_outliers
            finalists = choose_finalists(trials, self._until(trials, _PLAY_OFF_SHARE))
            if self._knew_of_outliers or not trials.timer.rates.has_outliers:
                break
        if not finalists:
            if explorer.ran_out_of_time:
                raise OutOfTime
            return
        if finalists[-1].cache_ram_gb:
            self._cold_period = trials.timer.cold_period(finalists[-1])
        self._race = Race(trials, finalists)
        self._race.run()

    def _until(self, trials: Trials, share: float) -> float:
        """Return when a stage must end to leave the race its time. The default deadline follows what things cost."""
        measure = self._measure
        if self._options.budget_seconds is None:
            measure.deadline = self._began + self._default_budget(trials)
        return self._began_exploring + share * (measure.deadline - self._began_exploring - measure.launch_seconds)

    def _default_budget(self, trials: Trials) -> float:
        measure, rates = self._measure, trials.timer.rates
        launches = float(max(_LAUNCHES, measure.launches + 2))
        if measure.most_batches:
            launches = min(
                _MOST_LAUNCHES_OF_A_SHORT_SCRIPT, _LAUNCHES + 2 * _BATCHES_OF_A_SEARCH / measure.most_batches
            )
        steps = trials.facts.accumulation**0.5 * (
            _STEPS * rates.step + _BASELINE_BATCHES * trials.timer.period(trials.baseline)
        )
        # With many workers, even the shortest fair trial is long.
        workers = min(rates.enough_workers(Settings()), trials.timer.epoch_batches or math.inf)
        steps += _ROUNDS_OF_WORKERS * workers * rates.floor(Settings()) * (3 if rates.has_outliers else 1)
        overheads = (launches - _LAUNCHES) * measure.launch_seconds + _CHECKS * trials.vetting.check_seconds
        if trials.facts.start_method != "fork":
            overheads += _WORKER_STARTS * rates.start_seconds(1)
        return max(_DEFAULT_BUDGET_SECONDS, _LAUNCHES * measure.launch_seconds + steps) + overheads
