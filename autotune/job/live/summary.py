"""The lines that end a run: where its time went."""

from autotune.job.live.timeline import Timeline
from autotune.job.live.tuner import LiveTuner
from autotune.units import count_of, format_duration, format_period

_MOST_LOADERS = 4
# A loader that still takes this share of its batches' time gets a word on why.
_NOTABLE_SHARE = 0.05


def summary(began: float, now: float, timeline: Timeline, tuners: list[LiveTuner]) -> str:
    total = max(now - began, 1e-9)
    start_up = (timeline.first_asked or now) - began
    tuners = sorted(tuners, key=lambda one: -one.stopwatch.wait_seconds)
    shown, others = tuners[:_MOST_LOADERS], tuners[_MOST_LOADERS:]
    rows = [(start_up, "start-up, until the first loader")]
    rows += [(_waiting(one), f"waiting for {one.name}{_before_and_after(one)}") for one in shown]
    if others:
        rows.append((sum(map(_waiting, others)), f"waiting for {count_of(len(others), 'other loader')}"))
    if starts := sum(one.worker_starts for one in tuners):
        rows.append((sum(one.start_seconds for one in tuners), f"starting and stopping {count_of(starts, 'worker')}"))
    rows.append((timeline.step_seconds, "the steps, with all else between two batches"))
    rows.append((max(0, total - sum(seconds for seconds, _ in rows)), "the rest"))
    lines = [f"where the job's {format_duration(total)} went"]
    lines += [f"{format_duration(seconds):>10} {seconds / total:4.0%}  {words}" for seconds, words in rows]
    for one in shown:
        latest = one.controller.latest
        if latest:
            is_starved = latest.starved > _NOTABLE_SHARE * latest.period and latest.is_starved
        else:
            is_starved = True
        is_notable = one.stopwatch.wait_seconds > _NOTABLE_SHARE * (total - start_up)
        if is_starved and is_notable and (why := one.why_it_waits()):
            lines.append(f"  {one.name[0].upper()}{one.name[1:]} still waits: {' '.join(str(why).split())}")
        if one.lines.seconds > _NOTABLE_SHARE * (total - start_up) and (costly := one.lines.costliest()):
            lines.append(f"  Loading time of {one.name}: {'; '.join(map(str, costly))}")
    if findings := max(tuners, key=lambda one: (one.trains, one.stopwatch.batches)).step_findings():
        lines += ["  The step is the limit. These could help, and were not measured:"]
        lines += [f"    {str(one)[0].upper()}{str(one)[1:]}" for one in findings]
    return "\n".join(lines)


def _waiting(tuner: LiveTuner) -> float:
    return max(0, tuner.stopwatch.wait_seconds - tuner.start_seconds)


def _before_and_after(tuner: LiveTuner) -> str:
    first, latest, stopwatch = tuner.controller.first, tuner.controller.latest, tuner.stopwatch
    where = ""
    if stopwatch.is_in_background:
        where = ", in a thread that may run beside the steps"
    if first is None or latest is None or latest.settings == tuner.own:
        is_hidden = latest and latest.starved < latest.wait / 2
        ending = ", mostly while the GPU was busy" if is_hidden else ""
        return f"{where}: {format_period(stopwatch.wait_seconds / stopwatch.batches)} a batch{ending}"
    return (
        f"{where}: {format_period(first.wait)} a batch at first, "
        f"{format_period(latest.wait)} with {latest.settings.describe()}"
    )
