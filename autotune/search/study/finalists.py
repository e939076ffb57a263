"""Choosing one finalist for each answer. The fastest single window is mostly the luckiest."""

import statistics

from autotune.model.measure import TrialFailed
from autotune.model.settings import Settings
from autotune.search.study.lab import SCREEN_SECONDS, Lab

# Within this of the fastest, one window cannot tell; within TIE, nobody should care.
_CONTENDER = 1.12
TIE = 1.02
_SATURATED = 1.04
_MOST_CONTENDERS = 3
_HOPELESS = 1.25


def choose_finalists(lab: Lab, until: float) -> list[Settings]:
    """The best stock setting and the best pipeline, each only if it might beat the answers before it."""
    finalists: list[Settings] = []
    for stock in (True, False):
        members = [settings for settings in lab.timed() if settings.stock == stock]
        to_beat = min(map(lab.period, [lab.baseline, *finalists]))
        if not members or min(map(lab.period, members)) > to_beat * _HOPELESS:
            continue
        winner = _play_off(lab, members, until)
        if winner is None or winner == lab.baseline:
            continue
        if not (stock or finalists) and lab.period(winner) * TIE < to_beat < lab.period(winner) * _CONTENDER:
            # A race costs a launch, and the baseline was timed first, when it was coldest.
            _time_again(lab, [winner, lab.baseline], until)
            to_beat = lab.period(lab.baseline)
        if stock or (winner in lab.timed() and lab.period(winner) * TIE < to_beat):
            finalists.append(winner)
    return finalists


def _play_off(lab: Lab, members: list[Settings], until: float) -> Settings | None:
    """Time the close contenders once more, in reverse."""
    fastest = min(map(lab.period, members))
    members = sorted((one for one in members if lab.period(one) <= fastest * _CONTENDER), key=lab.period)
    cheapest = min(members, key=lambda one: _cost(lab, one))
    members = list(dict.fromkeys([*members[: _MOST_CONTENDERS - 1], cheapest]))
    is_settled = lab.period(cheapest) <= min(fastest * TIE, lab.rates.floor(cheapest) * _SATURATED)
    if len(members) > 1 and not is_settled:
        _time_again(lab, members[::-1], until)
    if not (members := [settings for settings in members if settings in lab.timed()]):
        return None
    fastest = min(map(lab.period, members))
    return min((one for one in members if lab.period(one) <= fastest * TIE), key=lambda one: _cost(lab, one))


def _time_again(lab: Lab, members: list[Settings], until: float) -> None:
    seconds = sum(statistics.median(one.cost_seconds for one in lab.readings[each]) for each in members)
    if lab.measure.now() + seconds > until:
        return
    for settings in members:
        try:
            lab.time(settings, SCREEN_SECONDS)
        except TrialFailed as failure:
            lab.reject(settings, failure.veto)


def _cost(lab: Lab, settings: Settings) -> tuple[int, bool, bool]:
    return lab.forecast.ram_bytes(settings), settings.pin_memory, settings != lab.baseline
