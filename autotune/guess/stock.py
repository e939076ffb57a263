"""Whether torch's own workers would give what the checked ones gave. `run --out` and the search both ask here.

Guessers get a position of their own in each file, seeds for every generator, and a replay of their writes. Stock
workers get none of that, so it must not have been needed.
"""

from torch.utils.data import Dataset

from autotune.dataset.contents import is_installed, is_standard
from autotune.findings.finding import Finding
from autotune.guess.evidence import Evidence
from autotune.guess.report import Report
from autotune.guess.sandbox.output import is_written_to_a_file
from autotune.guess.state import parts
from autotune.guess.state.reach import Reach
from autotune.guess.writes import Write
from autotune.loading.recipe import Recipe

# No setting of torch's gets these right. Any other objection is a doubt, which a search settles by trying them.
_SHOWN_WRONG = (
    *("loading_writes", "loading_keeps_state", "loading_is_collective", "batches_on_device"),
    *("dataset_changed", "sampler_unforeseen", "sampler_keeps_position", "keeps_a_draw"),
)


def why_unsafe_on_stock(evidence: Evidence) -> Finding | None:
    """Return what stock workers would or might get wrong, going by all that was seen so far."""
    return why_wrong_on_stock(evidence) or next(iter(_objections(evidence)), None)


def why_wrong_on_stock(evidence: Evidence) -> Finding | None:
    """Return the same, where it is beyond doubt."""
    return next((one for one in _objections(evidence) if one.kind in _SHOWN_WRONG), None)


def _objections(evidence: Evidence) -> list[Finding]:
    held = (hold.finding for aspect, hold in evidence.holds.items() if aspect in ("workers", "several"))
    return list(filter(None, (evidence.against_stock, *held)))


def note(evidence: Evidence, objection: Finding | None) -> None:
    """Keep the first objection, but let a fault replace a doubt."""
    earlier = evidence.against_stock
    if earlier is None or (objection and objection.kind in _SHOWN_WRONG and earlier.kind not in _SHOWN_WRONG):
        evidence.against_stock = objection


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
    if write := next((one for one in report.writes if _is_lost(one, report, reach)), None):
        return Finding("loading_writes", path=write.path)
    if any(map(is_written_to_a_file, report.events)):
        return Finding("loading_writes", path="a file that it keeps open")
    if name := next((one.name for one in reach.generators if one.name in drew), None):
        return Finding("copied_generator", name=name)
    return None


def _is_lost(write: Write, report: Report, reach: Reach) -> bool:
    """Whether it matters that only one worker would have it. The loop may read what the user's own objects hold."""
    if write.kind == "handle":
        return False
    if write.kind not in ("memo", "scratch") or write.slot in report.read_first:
        return True
    owners = [part for part in reach.of_type(parts.Namespace) if write.path.startswith(f"{part.path}.")]
    return not owners or not _is_a_packages_tool(max(owners, key=lambda part: len(part.path)))


def _is_a_packages_tool(part: parts.Namespace) -> bool:
    """Whether it is a package's module, or an object such as a transform, whose notes are its own affair."""
    if part.holder is None:
        return is_installed(part.path)
    module = getattr(part.holder, "__module__", "builtins")
    return is_installed(module) and not is_standard(module) and not isinstance(part.holder, Dataset)
