"""Choosing how many batches to time, and turning a timing into the objective."""

import math

from autotune.tuning.measure import Timing, Window
from autotune.tuning.settings import Settings

_SLOW_BATCH_SECONDS = 1.0
# After a switch, the first batches fault the heap back in; against slow ones that does not show.
_SETTLING_BATCHES, _SETTLING_SECONDS = 2, 0.15
_LONG_WARM_UP_SECONDS = 2.0
# A window needs this much more than its own length of an epoch to be timed inside one.
_EPOCH_SLACK = 1.3


def plan_window(
    settings: Settings,
    *,
    period: float,
    seconds: float,
    accumulation: int,
    epoch_batches: int | None,
    most_batches: int | None,
    stockpile_matters: bool = True,
    cold_rounds: int = 0,
    start_up_batches: int = 0,
) -> Window:
    """Return whole rounds of workers and whole optimizer steps, after the start-up and what it left in the queue."""
    workers, warm = 1, min(1, settings.batches_ahead)
    if (stockpile_matters and settings.batches_ahead) or settings.load_between_steps:
        workers = settings.round_batches
        # Workers start afresh under a warm step, so a very deep queue need not be waited out: see `steady_seconds`.
        affordable = max(2 * workers, int(_LONG_WARM_UP_SECONDS / period))
        queued = min(settings.batches_ahead + cold_rounds * workers, affordable)
        # The window opens on the batch after these: the last of a round, as the last of an epoch would be.
        warm = max(1, _rounded_up(queued, workers) - 1)
    warm = max(warm, min(_SETTLING_BATCHES, int(_SETTLING_SECONDS / period)), accumulation - 1)
    warm += _rounded_up(start_up_batches, workers)

    unit = math.lcm(workers, accumulation)
    if unit > 4 * max(workers, accumulation):
        unit = _rounded_up(2 * workers, accumulation)
    least = 2 if period > _SLOW_BATCH_SECONDS else 3
    batches = _rounded_up(max(least, round(seconds / period)), unit)

    if settings.batches_ahead and epoch_batches and epoch_batches <= _EPOCH_SLACK * (warm + batches) + 1:
        whole = epoch_batches * max(1, round(seconds / period / epoch_batches))
        is_affordable = stockpile_matters or epoch_batches * period < 4 * seconds
        if is_affordable and (most_batches is None or whole + epoch_batches < most_batches):
            return Window(settings=settings, warm=1, batches=whole, whole_epochs=True)
    room = (most_batches or math.inf) - 1
    if settings.batches_ahead and epoch_batches:
        room = min(room, epoch_batches - 1)
    if warm + batches > room:
        warm = min(warm, int(room) // 2)
        batches = (int(room) - warm) // unit * unit or (int(room) - warm) // accumulation * accumulation
        batches = batches or max(1, int(room) - warm)
    return Window(settings=settings, warm=warm, batches=batches)


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def steady_seconds(window: Window, timing: Timing) -> float:
    """Return the time for one batch, not counting batches that the window only drew from a stockpile."""
    if window.whole_epochs or window.warm + 1 >= window.settings.batches_ahead:
        return timing.period
    workers = max(1, window.settings.num_workers)
    earned = timing.batches
    if timing.loaded is not None:  # each worker may have been all but done with one more
        earned = min(earned, timing.loaded + workers)
    return max(timing.seconds / earned, timing.load / workers)


def restart_seconds(window: Window, timing: Timing, step: float) -> float:
    """Return what each epoch costs beyond its batches, where the window did not include that."""
    settings = window.settings
    if window.whole_epochs or not settings.batches_ahead:
        return 0
    refill = min(timing.load, max(1, settings.num_workers) * step)
    if settings.persistent_workers or not settings.processes:
        return refill
    warm_up = window.warm * timing.period
    return max(refill, timing.start_seconds - warm_up) + timing.stop_seconds


def seconds_per_batch(window: Window, timing: Timing, step: float, epoch_batches: int | None) -> float:
    """Return the objective: an epoch's time at its real length, restarts included, divided by that length."""
    return steady_seconds(window, timing) + restart_seconds(window, timing, step) / (epoch_batches or math.inf)
