"""Choosing one finalist for each answer. The fastest single window is mostly the luckiest."""

from autotune.model.settings import Settings
from autotune.search.study.trials import Trials

# Within this of the fastest, one window cannot tell; within TIE, nobody should care.
_CONTENDER = 1.12
TIE = 1.02
_SATURATED = 1.04
_MOST_CONTENDERS = 3
_HOPELESS = 1.25


def choose_finalists(trials: Trials, until: float) -> list[Settings]:
    """The best stock setting and the best pipeline, each only if it might beat the answers before it."""
    finalists: list[Settings] = []
    period = trials.timer.period
    for stock in (True, False):
        members = [settings for settings in trials.timed() if settings.stock == stock]
        to_beat = min(map(period, [trials.baseline, *finalists]))
        if not members or min(map(period, members)) > to_beat * _HOPELESS:
            continue
        winner = _play_off(trials, members, until)
        if winner is None or winner == trials.baseline:
            continue
        if not (stock or finalists) and period(winner) * TIE < to_beat < period(winner) * _CONTENDER:
            # A race costs a launch, and the baseline was timed first, when it was coldest.
            _time_again(trials, [winner, trials.baseline], until)
            to_beat = period(trials.baseline)
        if stock or (winner in trials.timed() and period(winner) * TIE < to_beat):
            finalists.append(winner)
    return finalists


def _play_off(trials: Trials, members: list[Settings], until: float) -> Settings | None:
    """Time the close contenders once more, in reverse."""
    period = trials.timer.period
    fastest = min(map(period, members))
    members = sorted((one for one in members if period(one) <= fastest * _CONTENDER), key=period)
    cheapest = min(members, key=lambda one: _cost(trials, one))
    members = list(dict.fromkeys([*members[: _MOST_CONTENDERS - 1], cheapest]))
    is_settled = period(cheapest) <= min(fastest * TIE, trials.timer.rates.floor(cheapest) * _SATURATED)
    if len(members) > 1 and not is_settled:
        _time_again(trials, members[::-1], until)
    if not (members := [settings for settings in members if settings in trials.timed()]):
        return None
    fastest = min(map(period, members))
    return min((one for one in members if period(one) <= fastest * TIE), key=lambda one: _cost(trials, one))


def _time_again(trials: Trials, members: list[Settings], until: float) -> None:
    if trials.measure.now() + trials.timer.cost_seconds(members) <= until:
        for settings in members:
            trials.time_or_reject(settings)


def _cost(trials: Trials, settings: Settings) -> tuple[int, bool, bool]:
    return trials.timer.forecast.ram_bytes(settings), settings.pin_memory, settings != trials.baseline
