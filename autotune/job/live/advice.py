"""What the user can do about the time that tuning could not win."""

from collections.abc import Iterator, Sequence

from autotune.findings.finding import Finding
from autotune.job.live.obstacles import why_it_waits
from autotune.job.live.tuner import LiveTuner

_MOST_LINES, _MOST_CURES = 4, 2
# Of the job's time. Less is not worth a line.
_NOTABLE_SHARE = 0.05
# Of the loading time. Beyond this, the other lines need no mention.
_EXPLAINED_SHARE = 0.6
_LEAST_EPOCHS = 3


def advice(tuners: Sequence[LiveTuner], seconds: float) -> list[str]:
    """Return at most four lines, the most valuable first. `seconds` have passed since the first loader was read."""
    tuners = sorted(tuners, key=lambda one: -one.stopwatch.idle_seconds)
    lines = [_sentence(found) for one in tuners if (found := one.habits.rank_draws.finding)][:1]
    slow_ranks = [_sentence(found) for one in tuners if (found := one.rank_waits.finding)]
    lines += slow_ranks[:1]
    told: set[str] = set()  # loaders may share their code
    cached = {one.described.get("dataset") for one in tuners if one.lines.is_cached}
    for one in tuners:
        # Its lines show the filling of a cache that already serves its kind of dataset.
        is_filling = not one.lines.is_cached and one.described.get("dataset") in cached
        if one.stopwatch.idle_seconds > _NOTABLE_SHARE * seconds:
            lines += _about_waits(one, seconds, told, is_main=one is tuners[0], is_filling=is_filling)
    trainer = max(tuners, key=lambda one: (one.trains, one.stopwatch.batches))
    if not slow_ranks:
        lines += [f"The step is the limit, and {one} (Not measured.)" for one in trainer.step_findings()]
    return lines[:_MOST_LINES]


def _about_waits(tuner: LiveTuner, seconds: float, told: set[str], *, is_main: bool, is_filling: bool) -> list[str]:
    lines = [_sentence(one) for one in _wasteful_habits(tuner, seconds)]
    latest = tuner.controller.latest
    if latest and not (latest.is_starved and latest.period - latest.step > _NOTABLE_SHARE * latest.period):
        return lines
    costs = []
    if tuner.lines.seconds > _NOTABLE_SHARE * seconds and not is_filling:
        costs = list(_about_lines(tuner, told, is_main=is_main))
    why = why_it_waits(tuner)
    if why is None and tuner.known.evidence.stages and tuner.starts.count:
        why = Finding("stream_is_read_by_all")
    if why is None or why.kind in told:
        return lines + costs
    told.add(why.kind)
    reason = f"{_capital(tuner.name)} still waits: {' '.join(str(why).split())}"
    if why.kind == "cores_are_full":  # the lines say what fills them
        return [*lines, *costs, reason]
    return [*lines, reason, *costs]


def _about_lines(tuner: LiveTuner, told: set[str], *, is_main: bool) -> Iterator[str]:
    cures = tuner.lines.cures()[:_MOST_CURES]
    for cure in cures:
        if cure.where not in told:
            places = [f"at {cure.where}"] if cure.is_users else []
            if not (is_main and places):
                places.append(f"in {tuner.name}")
            where = " ".join(places)
            yield str(Finding(cure.kind, where=where, share=cure.share, library=cure.library, detail=cure.detail))
    told.update(cure.where for cure in cures)
    others = [line for line in tuner.lines.costliest() if line.place.where not in told]
    if others and sum(cure.share for cure in cures) < _EXPLAINED_SHARE:
        told.update(line.place.where for line in others)
        yield f"Loading time of {tuner.name}: {'; '.join(map(str, others))}"


def _wasteful_habits(tuner: LiveTuner, seconds: float) -> Iterator[Finding]:
    skipping, epochs, own = tuner.habits.skipping, tuner.habits.epochs, tuner.own
    if skipping.is_found and skipping.wait_seconds > _NOTABLE_SHARE * seconds:
        yield Finding("skips_batches", loader=tuner.name, count=skipping.count, share=skipping.wait_seconds / seconds)
    if tuner.controller.kept.persistent_workers or epochs < _LEAST_EPOCHS or not tuner.starts.count or tuner.is_remade:
        return
    # Workers that we added are counted too, and so is the first start, which persistence would not spare.
    restarting = tuner.starts.seconds_of(own.processes * (epochs - 1))
    if own.processes and not own.persistent_workers:  # the rest of a start, such as `worker_init_fn`, is theirs
        restarting += max(0, tuner.habits.restart_seconds - tuner.starts.seconds)
    if tuner.length and tuner.stopwatch.batches < tuner.length * (epochs - 1):
        # After a `break`, persistent workers first finish all that was read ahead.
        restarting -= (epochs - 1) * (own.prefetch_factor or 0) * tuner.known.state.counters.mean_load_seconds
    if restarting > _NOTABLE_SHARE * seconds:
        yield Finding("restarts_workers", loader=tuner.name, share=restarting / seconds)


def _sentence(finding: Finding) -> str:
    return _capital(str(finding))


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
