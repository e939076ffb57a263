"""What follows a wrong guess: another try, or a hold."""

from dataclasses import dataclass

from autotune.findings.finding import Finding
from autotune.guess import stock
from autotune.guess.evidence import EVERYTHING, Aspect, Evidence

# Guessers that deliver fewer batches than this, and one for each worker, did not pay for their start.
LEAST_USEFUL_BATCHES = 4
_MOST_STRIKES = 3
# Each of many joined datasets may bring one. Loading that assigns to every record would bring them without end.
_MOST_LESSONS = 64
# The tuner answers these with fewer workers.
ABOUT_THE_COUNT = ("worker_lost", "worker_hung", "batch_not_received")
# Trying again could only fail again.
_FOR_GOOD = (
    *("differs_from_own_way", "cap_changes_batches", "fork_deadlocks", "holds_device_tensor", "init_has_effect"),
    *("import_has_effect", "workers_cannot_start", "batch_not_finished", "draws_under_exact", "draws_natively"),
    *("own_error", "reads_too_many_entries", "import_reads_changing_file"),
)
# What the user's own worker writes to its copy of the dataset, no stand-in will ever have.
_FOR_GOOD_WITH_OWN_WORKERS = (
    "loading_writes",
    "loading_keeps_state",
    "uses_weights",
    "keeps_a_draw",
    "keeps_a_reference",
)
# Stock workers would have delivered such a batch.
_AGAINST_STOCK = (
    *("dataset_changed", "sampler_unforeseen", "loading_writes", "loading_has_effect", "batch_is_the_datasets"),
    *("uses_weights", "fails_elsewhere", "keeps_a_draw", "keeps_a_reference", "sampler_has_effect", "opens_anew"),
    "memo_differs",
)
# Each of several workers lacks what the others have done.
_NEEDS_ONE_WORKER = ("loading_keeps_state", "stream_unforeseen", "stream_fails_ahead")
_ASPECTS: dict[str, tuple[Aspect, ...]] = {
    "cap_changes_batches": ("capping",),
    "batch_not_finished": ("pinning",),
    "dataset_changed": ("workers", "threads"),
    "memo_differs": ("workers", "threads"),
    "file_is_mapped": ("workers", "threads"),
    "sampler_unforeseen": ("workers", "threads"),
    "sampler_has_effect": ("workers", "threads"),
    "own_error": EVERYTHING,
}


class Miss(Exception):
    """A guess is wrong, or none can be made. With `is_final`, trying again soon would be of no use."""

    def __init__(self, finding: Finding | None, *, is_final: bool = False) -> None:
        self.finding = finding
        self.is_final = is_final


@dataclass(frozen=True)
class Attempt:
    """The start of the guessers that a miss has ended."""

    has_processes: bool
    has_own_workers: bool
    workers: int
    delivered: int
    has_learnt: bool  # something with which the next may do better


def batches_to_pause(miss: Miss, attempt: Attempt, evidence: Evidence) -> int | None:
    """Return how many to load the user's way before the next start, or None if the loader is now held."""
    kind = miss.finding.kind if miss.finding else ""
    if kind == "fork_deadlocks" and not evidence.needs_a_new_thread:
        evidence.needs_a_new_thread = True
        return 0
    evidence.has_changed |= kind in ("dataset_changed", "memo_differs")
    if kind in _AGAINST_STOCK:
        stock.note(evidence, miss.finding)
    if kind == "uses_weights" and not attempt.has_own_workers:
        evidence.uses_weights = True
        return 0
    # Those above were lessons, and are no cause of a wait. What stops a thread matters less than what stops workers.
    evidence.note_miss(miss.finding if attempt.has_processes else evidence.last_miss or miss.finding)
    if kind in ABOUT_THE_COUNT:
        return None
    is_for_good = kind in _FOR_GOOD or (attempt.has_own_workers and kind in _FOR_GOOD_WITH_OWN_WORKERS)
    # If two first guesses in a row hold such an object, all do, and each further start costs a walk of the dataset.
    is_for_good |= kind == "batch_is_the_datasets" and attempt.delivered <= 0 and evidence.strikes > 0
    aspects = _aspects_against(kind, attempt)
    if not (miss.is_final or is_for_good):
        if attempt.delivered >= LEAST_USEFUL_BATCHES + attempt.workers:
            return 0
        if attempt.has_learnt and may_learn_more(evidence):
            return 0
        evidence.strikes += 1
        if evidence.strikes < _MOST_STRIKES and not _was_held_for(kind, aspects, evidence):
            return 2 * (evidence.strikes - 1)
    evidence.strikes = 0
    evidence.hold(miss.finding, aspects, for_good=is_for_good)
    return None


def _was_held_for(kind: str, aspects: tuple[Aspect, ...], evidence: Evidence) -> bool:
    """Then one wrong guess shows that the cause is still there."""
    hold = evidence.holds.get(aspects[0])
    return bool(hold and hold.finding and hold.finding.kind == kind)


def may_learn_more(evidence: Evidence) -> bool:
    """Count a start of the guessers that only taught us what to watch."""
    evidence.lessons += 1
    return evidence.lessons <= _MOST_LESSONS


def _aspects_against(kind: str, attempt: Attempt) -> tuple[Aspect, ...]:
    if kind in _ASPECTS:
        return _ASPECTS[kind]
    if not attempt.has_processes:
        return ("threads",)
    if kind in _NEEDS_ONE_WORKER and attempt.workers > 1 and not attempt.has_own_workers:
        return ("several",)
    return ("workers",)
