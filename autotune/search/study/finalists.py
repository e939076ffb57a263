"""Choosing one finalist for each answer. The fastest single window is mostly the luckiest."""

import statistics

from autotune.search.study.trials import Trials
from autotune.tuning.settings import Settings

# Within this of the fastest, one window cannot tell; within _TIE, nobody should care.
_CONTENDER = 1.12
_TIE = 1.025
_SATURATED = 1.04
_HOPELESS = 1.25


def choose_finalists(trials: Trials, until: float) -> list[Settings]:
    """Return the best stock setting and the best pipeline, each only if it might beat the answers before it."""
    finalists: list[Settings] = []
    period = trials.timer.standing
    for stock in (True, False):
        members = [settings for settings in trials.timed() if settings.stock == stock]
        to_beat = min(period(one) - _distortion(trials, one) for one in [trials.baseline, *finalists])
        if not members or min(map(period, members)) > to_beat * _HOPELESS:
            continue
        winner = _play_off(trials, members, until)
        if winner is None or winner == trials.baseline:
            continue
        if not (stock or finalists) and period(winner) * _TIE < to_beat < period(winner) * _CONTENDER:
            # A race costs a launch, and the baseline was timed first, when it was coldest.
            _time_again(trials, [winner, trials.baseline], until)
            to_beat = period(trials.baseline)
        if stock or (winner in trials.timed() and period(winner) * _TIE < to_beat):
            finalists.append(winner)
    return finalists


def _play_off(trials: Trials, members: list[Settings], until: float) -> Settings | None:
    """Time the close contenders side by side, so that drift cancels."""
    timer, standing = trials.timer, trials.timer.standing
    fastest = min(map(standing, members))
    members = sorted(members, key=standing)
    members = [one for one in members if standing(one) - _distortion(trials, one) <= fastest * _CONTENDER]
    cheapest = min(members, key=lambda one: _cost(trials, one))
    # On crowded storage there is a peak to find. Elsewhere the contenders are much alike.
    effort = 2 if timer.rates.is_crowded else 1
    members = list(dict.fromkeys([*members[:effort], cheapest]))
    floor = timer.rates.floor(cheapest)
    if len(members) == 1 or standing(cheapest) <= min(fastest * _TIE, floor * _SATURATED):
        return cheapest
    for _ in range(effort):
        _time_again(trials, members := members[::-1], until)
        members = [settings for settings in members if settings in trials.timed()]

    def score(settings: Settings) -> float:
        paired = [reading.period for reading in timer.readings[settings][-2:]]
        return max(statistics.fmean(paired), timer.rates.stalled_period(settings))

    to_match = min((score(one) + _distortion(trials, one) for one in members), default=0)
    tied = [one for one in members if score(one) - _distortion(trials, one) <= to_match * _TIE]
    return min(tied, key=lambda one: _cost(trials, one), default=None)


def _distortion(trials: Trials, settings: Settings) -> float:
    """Return how far the file guard may have moved its period, either way.

    A worker that waits for the guard does not read. On crowded storage, that slows too few workers and helps too many.
    """
    if not trials.timer.rates.is_crowded:
        return 0
    return trials.timer.pooled(settings).guarding / max(1, settings.num_workers)


def _time_again(trials: Trials, members: list[Settings], until: float) -> None:
    if trials.measure.now() + trials.timer.cost_seconds(members) <= until:
        for settings in members:
            trials.time_or_reject(settings)


def _cost(trials: Trials, settings: Settings) -> tuple[int, bool, bool, bool]:
    ram_bytes = trials.timer.forecast.ram_bytes(settings)
    return ram_bytes, settings.pin_memory, settings.cap_native_threads, settings != trials.baseline
