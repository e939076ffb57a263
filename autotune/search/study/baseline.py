"""The first stage: whether the user's settings are sound, how fast they are, and how fast anything could be."""

from autotune.errors import AutotuneError
from autotune.model.measure import TrialFailed, Veto
from autotune.model.settings import Settings
from autotune.search.study.lab import SCREEN_SECONDS, Lab
from autotune.search.study.statistics import LEAST_GAIN

_CEILING_SECONDS = 0.3
# On a CPU, time inside next() is time lost, whatever a drifting ceiling says.
_MOST_WAIT_AT_CEILING = 0.1


def establish_baseline(lab: Lab, faults: list[tuple[Settings, Veto]]) -> None:
    """Time the user's settings, or the nearest sound ones if theirs have `faults`."""
    if faults:
        lab.baseline = _made_safe(lab, *faults[-1])
    if lab.options.pin_memory == "never":
        lab.baseline = lab.baseline.updated(pin_memory=False)
    while veto := _fault_in_baseline(lab):
        if not lab.baseline.num_workers:
            raise AutotuneError(f"Nothing could be measured: even without workers, {veto.cause}. {veto.fix}")
        faults.append((lab.baseline, veto))
        lab.say(f"your {lab.baseline.describe()}: {veto.cause}")
        lab.baseline = _made_safe(lab, lab.baseline, veto)
        lab.measure.launch(lab.baseline)
    lab.say(f"yours ({lab.baseline.describe()}): {1 / lab.period(lab.baseline):.1f} batches/s")


def _made_safe(lab: Lab, settings: Settings, veto: Veto) -> Settings:
    lab.vetoes.add(settings, veto)
    lab.readings.pop(settings, None)
    if veto.scope == "persistence" and settings.persistent_workers:
        return settings.updated(persistent_workers=False)
    return settings.updated(num_workers=0)


def _fault_in_baseline(lab: Lab) -> Veto | None:
    settings = lab.baseline
    try:
        if settings.processes and (veto := lab.check(settings, settings).veto):
            return veto
        lab.time(settings, SCREEN_SECONDS, quick=True, may_give_up=True)
    except TrialFailed as failure:
        return failure.veto
    return None


def measure_ceiling(lab: Lab) -> None:
    first = lab.readings[lab.baseline][0].timing
    step_guess = max((first.seconds / first.batches) - first.wait, first.seconds / first.batches / 50)
    is_exact = lab.facts.device == "cpu" and not lab.baseline.batches_ahead
    # A pinned batch reaches the device sooner, and one that spills VRAM later; the ceiling is the better of the two.
    for pinned in (False, True) if lab.may_pin else (False,):
        try:
            timing = lab.time_ceiling(lab.baseline.updated(pin_memory=pinned), step_guess, _CEILING_SECONDS)
        except TrialFailed:
            lab.unchecked["The ceiling is unknown: the step failed on a replayed batch."] = None
            break
        if lab.ceiling is None or timing.seconds / timing.batches < lab.ceiling.seconds / lab.ceiling.batches:
            lab.ceiling = timing
    if lab.ceiling is None:
        lab.rates.step, lab.rates.step_cpu = step_guess, max(0, first.trainer_cpu - first.wait_cpu)
    else:
        ceiling = lab.ceiling.seconds / lab.ceiling.batches
        lab.say(f"ceiling (data costs nothing): {1 / ceiling:.1f} batches/s")
        lab.rates.step = min(step_guess, ceiling) if is_exact else ceiling
        lab.rates.step_cpu = lab.ceiling.trainer_cpu * lab.rates.step / ceiling
    lab.forecast.base_bytes = first.idle_ram_bytes or 1
    lab.forecast.learn(lab.baseline, first)
    if lab.baseline.batches_ahead and not lab.rates.is_hidden(lab.baseline):
        quick = lab.readings.pop(lab.baseline)
        try:
            lab.time(lab.baseline, SCREEN_SECONDS)
        finally:
            lab.readings[lab.baseline] = lab.readings[lab.baseline] or quick


def is_at_ceiling(lab: Lab) -> bool:
    reading = lab.readings[lab.baseline][-1]
    timing = reading.timing
    restarts = reading.period - timing.seconds / timing.batches
    lost_share = (timing.wait + restarts) / reading.period
    if lab.facts.device != "cpu":  # there the host may wait while the device works through its queue
        return reading.period <= lab.rates.step * LEAST_GAIN
    contention = timing.worker_cpu / lab.rates.cores / reading.period
    if lost_share + contention < LEAST_GAIN - 1:
        return True
    return bool(lab.baseline.batches_ahead) and (
        reading.period <= lab.rates.step * LEAST_GAIN and lost_share < _MOST_WAIT_AT_CEILING
    )
