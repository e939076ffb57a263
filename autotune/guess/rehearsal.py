"""Before any guess is delivered, one worker loads a batch twice, and both are compared with the real one.

That shows state which no check can read: a native reader's position, a native generator, a dependence on the process.
"""

from collections.abc import Callable

from autotune.dataset.digest import digest
from autotune.findings.finding import Finding
from autotune.guess import stock
from autotune.guess.checking import Checker, failure_of
from autotune.guess.evidence import Evidence, Slot
from autotune.guess.guessers import Guessers
from autotune.guess.misses import Miss, may_learn_more
from autotune.guess.own import InTrainer
from autotune.guess.own_workers import InOwnWorkers
from autotune.guess.report import Report
from autotune.guess.state.fingerprint import fingerprint
from autotune.guess.state.reach import Reach
from autotune.loading.counters import Loaded
from autotune.loading.rounding import fields_within_rounding

# What the trainer takes to check one object of a very large container, and the time that is always granted for it.
_SECONDS_AN_OBJECT, _GRANTED_SECONDS = 5e-6, 0.015


def judge(
    own: InTrainer | InOwnWorkers, guessers: Guessers, checker: Checker, real: Loaded, has_learnt: Callable[[], bool]
) -> None:
    """Note that workers may guess from now on, or raise Miss. If it does neither, another rehearsal must follow."""
    evidence, guesses = own.evidence, []
    for _ in range(2):
        guesses.append(guess := guessers.pop())
        has_failed = guess.finding is not None and guess.finding.kind == "fails_elsewhere"
        if has_failed and evidence.first_uses and own.method == "fork":
            evidence.first_uses = {}  # LMDB refuses to open twice in what it takes for one process
            return
        if guess.finding or guess.error:
            raise Miss(failure_of(guess))
        if finding := checker.why_draws_differ(guess):
            raise Miss(finding)
    undone = guessers.pop()
    _learn_what_is_local(own, *guesses)
    for guess in guesses:
        evidence.learn_from(guess)
    if not has_learnt():
        _compare(own, real, guesses, undone, guessers.baseline.reach)
    elif not may_learn_more(evidence):
        raise Miss(_lesson_in(guesses[0].report), is_final=True)


def _lesson_in(report: Report) -> Finding | None:
    if report.writes:
        return Finding("loading_writes", path=report.writes[0].path)
    if report.codes:
        return Finding("runs_unwatched_code", name=report.codes[0].module)
    return None


def _compare(own: InTrainer | InOwnWorkers, real: Loaded, guesses: list[Loaded], undone: Loaded, reach: Reach) -> None:
    (first, again), evidence = guesses, own.evidence
    moved = _moved_unseen(first, undone, has_entropy=reach.has_entropy)
    if isinstance(own, InTrainer) and (finding := _why_too_dear(real, first)):
        raise Miss(finding)
    if isinstance(own, InOwnWorkers) and own.plan.original.pin_memory:  # which may change a batch's containers
        for guess in guesses:
            guess.batch = own.finisher.finish(guess.batch, own.plan.original)
            own.finisher.hand_to_trainer(guess.batch, own.plan.original)
    if finding := _why_differs(real, first, again, moved, evidence, has_entropy=reach.has_entropy):
        # A write that only the trainer can make explains it, and may be rare.
        real_write = next((write for write in first.report.writes if write.kind == "real"), None)
        raise Miss(Finding("loading_writes", path=real_write.path) if real_write else finding)
    evidence.rehearsed.add(first.is_capped)
    evidence.rehearsed_places |= first.report.places
    for guess in guesses:
        stock.note(evidence, stock.against_guess(guess.report, guess.drew, reach))


def _why_too_dear(real: Loaded, guess: Loaded) -> Finding | None:
    """A trial would only show, at some cost, that checking such a guess takes about as long as loading it."""
    report = guess.report
    if report.objects_in_records * _SECONDS_AN_OBJECT > max(_GRANTED_SECONDS, real.seconds / 3):
        return Finding("reads_too_many_entries", path=next(iter(report.records))[0])
    return None


def _why_differs(
    real: Loaded, first: Loaded, again: Loaded, moved: set[str], evidence: Evidence, *, has_entropy: bool
) -> Finding | None:
    expected, guessed = digest(real.batch), digest(first.batch)
    off, unsteady = _differing(guessed, expected), _differing(guessed, digest(again.batch))
    if has_entropy:  # these vary in the plain run too
        off, unsteady, moved = off - unsteady, unsteady - off, moved - off
    if first.is_capped and (rounded := off & set(fields_within_rounding(first.batch, real.batch))):
        off -= rounded
        evidence.has_rounded = True
    if off and first.is_capped:
        return Finding("cap_changes_batches", field=min(off))
    # What it wrote explains why the second differs, and each write is checked.
    if any(write.kind == "in turn" for write in again.report.writes) or again.report.read_first & _written(first):
        unsteady = set()
    if fields := off | unsteady | moved:
        return Finding("differs_from_own_way", field=min(fields))
    return None


def _moved_unseen(first: Loaded, undone: Loaded, *, has_entropy: bool) -> set[str]:
    """Return the fields and writes that differ though all that can be seen was as before, such as a refilled chunk."""
    if undone.finding or undone.error:
        raise Miss(failure_of(undone))
    if undone.report is None:  # there was nothing to undo
        return set()
    written = [_values_written(one, with_floats=not has_entropy) for one in (first, undone)]
    return _differing(digest(first.batch), digest(undone.batch)) | _differing(*written)


def _values_written(guess: Loaded, *, with_floats: bool) -> dict[str, str]:
    """A float may be a time."""
    values = {write.path: write.value() for write in guess.report.writes if write.skeleton and write.kind != "addition"}
    return {path: str(fingerprint(value)) for path, value in values.items() if with_floats or type(value) is not float}


def _learn_what_is_local(own: InTrainer | InOwnWorkers, first: Loaded, again: Loaded) -> None:
    """An attribute that only a new process assigns, and only once, is that process's own affair."""
    evidence, really_written = own.evidence, set()
    if isinstance(own, InTrainer) and own.last_observation:
        really_written = {change.slot for change in own.last_observation.changes}
    assigned = {write.slot for write in first.report.writes if write.is_of_an_attribute}
    evidence.local |= assigned - _written(again) - really_written - set(evidence.first_uses)


def _written(guess: Loaded) -> set[Slot]:
    return {write.slot for write in guess.report.writes}


def _differing(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}
