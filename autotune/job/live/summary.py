"""The lines that end a run: how long the device waited for data, what tuning saved, and where the time went."""

from dataclasses import dataclass

from autotune.job.live.advice import advice
from autotune.job.live.options import Options
from autotune.job.live.timeline import Timeline
from autotune.job.live.tuner import LiveTuner
from autotune.probe.peers import launcher_cpu_seconds
from autotune.units import count_of, format_duration, format_period

_MOST_LOADERS = 2
# Less than this share of the job is within what its timing varies by.
_LEAST_SAVED_SHARE = 0.03
# After the report, a Python that has imported torch takes about this long to exit, tuned or not.
_EXIT_SECONDS = 0.6


@dataclass(frozen=True)
class _Account:
    """One loader's part of the job, in seconds over all its batches."""

    tuner: LiveTuner
    plain_wait: float  # under the user's settings, and with no cache
    present_wait: float  # had all been loaded as the last ones were
    saved: float  # by the settings, as far as the job bears that out
    saved_by_cache: float
    lost_to_trials: float  # of waiting

    @classmethod
    def of(cls, tuner: LiveTuner, *, has_device: bool) -> "_Account":
        controller, stopwatch = tuner.controller, tuner.stopwatch
        savings = controller.savings_so_far()
        saved, saved_wait = savings.seconds, max(0, savings.waiting_seconds)
        if not (savings.is_borne_out and controller.has_changed):
            saved = min(0, saved)
        lost = max(0, -savings.waiting_seconds)
        if not controller.has_changed:  # trials that lost have saved nothing
            saved_wait = 0
        uncached_wait, by_cache = stopwatch.idle_seconds + saved_wait, 0.0
        if tuner.spared_seconds and (earliest := controller.earliest):
            readers = max(1, min(tuner.own.num_workers, tuner.room().cores))
            # The least that it can be, since the earliest reading may already have hits.
            plain_wait = (tuner.known.state.counters.load_cpu_seconds + tuner.spared_seconds) / readers
            if tuner.own.processes or has_device:  # then steps hide loading
                plain_wait -= stopwatch.mean_step * stopwatch.batches - _seconds_without_loading(tuner)
            if not tuner.own.processes:  # workers deliver in bursts
                plain_wait = max(plain_wait, (earliest.wait - earliest.refault_cpu) * stopwatch.batches)
            most = max(0, plain_wait - uncached_wait)
            # Loading that is spared needs no native threads either.
            by_cache = min(most, tuner.spared_seconds / readers / (1 - earliest.pool_share))
        present_wait = stopwatch.idle_seconds
        if controller.kept != tuner.own or by_cache:
            present_wait = tuner.present_wait * stopwatch.batches
        return cls(tuner, uncached_wait + by_cache, present_wait, saved, by_cache, lost)


def _seconds_without_loading(tuner: LiveTuner) -> float:
    """Return how long the user's workers would not have loaded: as they start, and in an epoch's last steps."""
    own, stopwatch = tuner.own, tuner.stopwatch
    if not own.processes or not tuner.length:
        return 0
    last_round = tuner.length % own.processes or own.processes  # which they deliver together
    last_steps = stopwatch.batches // tuner.length * last_round * stopwatch.mean_step
    starts = own.processes * (1 if own.persistent_workers else stopwatch.epochs)
    return last_steps + tuner.starts.seconds_of(starts)


def _counted_twice(accounts: list[_Account]) -> float:
    """Return the plain waiting that loaders in turn would have shared: those with workers load side by side."""
    together = [
        one for one in accounts if any(one.tuner.stopwatch.alternates_with(other.tuner.stopwatch) for other in accounts)
    ]
    in_trainer = sum(one.plain_wait for one in together if not one.tuner.own.num_workers)
    waited = sum(one.tuner.stopwatch.idle_seconds for one in together)
    least = max(in_trainer, waited, *(one.plain_wait for one in together))
    return sum(one.plain_wait for one in together) - least


def summary(options: Options, now: float, timeline: Timeline, tuners: list[LiveTuner]) -> str:
    """Return the report, with the verdict first."""
    began = options.began
    if any(one.controller.has_peers for one in tuners):  # the job began with their launcher
        began = max(options.command_began, began - launcher_cpu_seconds())
    total = max(now - began, 1e-9)
    start_up = (timeline.first_asked or now) - began
    tuners = sorted(tuners, key=lambda one: -one.stopwatch.idle_seconds)
    accounts = [_Account.of(one, has_device=timeline.device.has_run) for one in tuners]
    lines = [_verdict(timeline, accounts), *_gain(total, accounts, options.start_seconds)]
    if any(one.controller.has_peers for one in tuners):
        lines[-1] += " That is rank 0's count, without what a slower rank's workers saved."
    if in_turn := [one for one in tuners if not one.stopwatch.is_in_background]:
        lines.append(_time_spent(total, start_up, timeline, in_turn))
    lines += [_waits(one) for one in tuners[:_MOST_LOADERS]]
    lines += advice(tuners, total - start_up)
    return "\n  ".join(lines)


def _verdict(timeline: Timeline, accounts: list[_Account]) -> str:
    in_turn = [one for one in accounts if not one.tuner.stopwatch.is_in_background]
    if not in_turn:
        return "The loaders were read beside the steps, so the job's own wait for data is not known."
    # The host may have run ahead of the device at the end.
    steps = max(
        _step_seconds(timeline, [one.tuner for one in in_turn]),
        *(one.tuner.stopwatch.mean_step * one.tuner.stopwatch.batches for one in in_turn),
        1e-9,
    )
    steps += timeline.between_epochs_seconds
    plain = sum(one.plain_wait for one in in_turn) - _counted_twice(in_turn)
    present = sum(one.present_wait for one in in_turn)
    who = "GPU" if timeline.device.has_run else "job"
    if not any(one.saved_by_cache or one.tuner.controller.kept != one.tuner.own for one in in_turn):
        waited = sum(one.tuner.stopwatch.idle_seconds for one in in_turn)
        return f"The {who} waited for data {waited / (waited + steps):.0%} of the time."
    before, after = plain / (plain + steps), present / (present + steps)
    return f"The {who} waited for data {before:.0%} of the time, and now {after:.0%}."


def _step_seconds(timeline: Timeline, tuners: list[LiveTuner]) -> float:
    return timeline.step_seconds + sum(one.stopwatch.hidden_seconds for one in tuners)


def _gain(total: float, accounts: list[_Account], own_start_seconds: float) -> list[str]:
    by_cache = sum(one.saved_by_cache for one in accounts)
    gross = by_cache + sum(one.saved for one in accounts) - _counted_twice(accounts)
    saved = gross - own_start_seconds
    if saved > _LEAST_SAVED_SHARE * total:
        cause = ""
        if by_cache:
            cause = f", {min(1, by_cache / gross):.0%} of it by the cache"
        gain = 1 + saved / (total + _EXIT_SECONDS)
        return [f"Tuning saved about {format_duration(saved)}{cause}: the job ran {gain:.2f}x as fast."]
    lost = sum(one.lost_to_trials for one in accounts)
    has_changed = any(one.tuner.controller.kept != one.tuner.own for one in accounts)
    cost = f"Trying other settings cost the job up to {format_duration(lost)}"
    if lost > _LEAST_SAVED_SHARE * total and has_changed:
        return [f"The job's timing does not bear out a gain. {cost}."]
    if lost > _LEAST_SAVED_SHARE * total:
        return [f"{cost}, and yours were kept."]
    if has_changed:
        return ["The job's timing does not bear out a gain."]
    return []


def _time_spent(total: float, start_up: float, timeline: Timeline, tuners: list[LiveTuner]) -> str:
    starting = sum(min(one.starts.seconds, one.stopwatch.idle_seconds) for one in tuners)
    parts = {
        "start-up": start_up,
        "steps": _step_seconds(timeline, tuners),
        "waiting for data": sum(one.stopwatch.idle_seconds for one in tuners) - starting,
    }
    if starts := sum(one.starts.count for one in tuners):
        parts[f"starting and stopping {count_of(starts, 'worker')}"] = starting
    parts["the rest"] = max(0, total - sum(parts.values()))
    shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in parts.items())
    return f"Where the job's {format_duration(total)} went: {shares}."


def _waits(tuner: LiveTuner) -> str:
    latest, stopwatch = tuner.controller.latest, tuner.stopwatch
    line = f"{format_duration(stopwatch.idle_seconds)} waiting for {tuner.name}"
    if stopwatch.is_in_background:
        line += ", in a thread that may run beside the steps"
    if latest is None or latest.settings == tuner.own:
        return f"{line}: {format_period(stopwatch.idle_seconds / stopwatch.batches)} a batch"
    return f"{line}: now {format_period(tuner.present_wait)} a batch, with {latest.settings.describe()}"
