"""Whether torch's own workers, in another number than the user's, would give what the checked ones gave.

Guessers get a position of their own in each file, seeds for every generator, and a replay of their writes. Stock
workers get none of that, so it must not have been needed.
"""

from autotune.findings.finding import Finding
from autotune.guess.evidence import Evidence
from autotune.guess.report import Report
from autotune.guess.sandbox.output import is_written_to_a_file
from autotune.guess.state.reach import Reach
from autotune.loading.recipe import Recipe

# A worker may keep these to itself.
_HARMLESS_WRITES = ("memo", "scratch", "handle")


def why_unsafe_on_stock(evidence: Evidence) -> Finding | None:
    """Return what stock workers would get wrong, going by all that was seen so far."""
    held = (evidence.holds.get(aspect) for aspect in ("workers", "several"))
    return evidence.against_stock or next((hold.finding for hold in held if hold), None)


def against_start(recipe: Recipe, reach: Reach, evidence: Evidence) -> Finding | None:
    """Return what stock workers that started from this state would share or repeat."""
    if recipe.worker_init_fn:
        return Finding("init_for_other_count")
    opened_on_first_use = [f"{path}.{key}" for path, key in evidence.first_uses]
    opened_on_first_use += [f"{path}[{key!r}]" for path, key in evidence.first_uses]
    for path in reach.handles:
        if not path.startswith(tuple(opened_on_first_use)):
            return Finding("shared_handle", handle=f"the handle in {path}")
    return None


def against_guess(report: Report, drew: frozenset[str], reach: Reach) -> Finding | None:
    """Return what a stock worker would have lost or repeated of this batch."""
    if name := next((one.name for one in reach.generators if one.name in drew), None):
        return Finding("copied_generator", name=name)
    if write := next((one for one in report.writes if one.kind not in _HARMLESS_WRITES), None):
        return Finding("loading_writes", path=write.path)
    if any(map(is_written_to_a_file, report.events)):
        return Finding("loading_has_effect", what="adds to an open file")
    return None
