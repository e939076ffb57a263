"""What keeps a loader that still waits from being tuned further."""

from autotune.findings.finding import Finding
from autotune.job.live.tuner import LiveTuner
from autotune.tuning.policy import competes_with_the_step, cores_are_full, is_storage_saturated

# In so few batches, workers win back little more than their start and the first load take.
_SHORT_EPOCH_BATCHES, _LEAST_EPOCHS = 12, 10


def why_it_waits(tuner: LiveTuner) -> Finding | None:
    """Return the cause, as far as that is known."""
    latest, evidence = tuner.controller.latest, tuner.known.evidence
    limits = (tuner.only_timed, *evidence.limits.values(), tuner.unguarded, tuner.known.why_draws_must_stay)
    if limit := next(filter(None, limits), None):
        return limit
    if latest and latest.has_busy_pools and evidence.is_exact:
        return Finding("cap_under_exact")
    if tuner.cap:
        return tuner.cap.finding
    if tuner.held_at == tuner.own:
        return Finding("workers_still_starting")
    if latest and latest.load and cores_are_full(latest, tuner.room().cores):
        if tuner.own.processes and competes_with_the_step(latest):
            return evidence.last_miss or Finding("own_workers_compete")
        return evidence.last_miss or Finding("cores_are_full")
    # Each worker reads all of a stream, which looks the same.
    if (
        not evidence.stages
        and (history := tuner.controller.history)
        and is_storage_saturated(history, tuner.room().cores)
    ):
        return Finding("storage_is_saturated")
    kept = tuner.controller.kept
    one_more = kept.updated(num_workers=kept.num_workers + max(1, tuner.own.processes), worker_kind="process")
    if not tuner.room().fits(one_more, kept):
        return Finding("no_room_for_workers")
    if not (tuner.starts.forks or tuner.starts.count):
        return Finding("workers_start_slowly", method=tuner.starts.method)
    stopwatch = tuner.stopwatch
    if stopwatch.epochs >= _LEAST_EPOCHS and stopwatch.batches <= _SHORT_EPOCH_BATCHES * stopwatch.epochs:
        return evidence.last_miss or Finding("epochs_are_short", batches=stopwatch.batches / stopwatch.epochs)
    if (settings := tuner.controller.promising) and tuner.controller.kept == tuner.own:
        return evidence.last_miss or Finding("trial_is_open", settings=settings.describe())
    return evidence.last_miss
