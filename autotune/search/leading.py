"""Leading a search, from its request to its profile."""

import math
import multiprocessing
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from autotune import seccomp
from autotune.errors import AutotuneError
from autotune.export.catalog import find_trainer
from autotune.probe.machine import Machine
from autotune.profile.model import Profile
from autotune.profile.validation import PIN_CHOICES
from autotune.report.progress import Progress
from autotune.search.guard.audit import HELD_SECONDS
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor
from autotune.search.launch.target import Target
from autotune.search.study.options import Options
from autotune.suggest.choose import suggest_profile
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings

if TYPE_CHECKING:
    from autotune.search.study.conclusion import Outcome

# No answer may plan to use more of the free RAM.
_USABLE_SHARE = 0.9
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Request(Options):
    """A search's options, with those that only the launches need."""

    start_method: str | None = None
    ram_budget_bytes: int | None = None
    trainer: str | None = None

    def __post_init__(self) -> None:
        budget = self.budget_seconds
        if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
            raise AutotuneError(f"The budget is {budget!r}. It must be a positive number of seconds.")
        if self.pin_memory not in PIN_CHOICES:
            raise AutotuneError(f"pin_memory is {self.pin_memory!r}. It must be one of {', '.join(PIN_CHOICES)}.")
        if self.start_method not in (None, *(methods := multiprocessing.get_all_start_methods())):
            raise AutotuneError(
                f"The start method {self.start_method!r} does not exist here. Use {' or '.join(methods)}."
            )
        if self.trainer and self.threads:
            self._refuse("--threads")
        if self.trainer and self.cache and not find_trainer(self.trainer).can_cache:
            self._refuse("--cache")

    def _refuse(self, flag: str) -> NoReturn:
        raise AutotuneError(f"{self.trainer} cannot express what {flag} searches. Drop {flag} or --for.")


@dataclass(frozen=True)
class Finished:
    """A search's profile, and how the search ended."""

    profile: Profile
    was_interrupted: bool = False
    is_followers_copy: bool = False  # another node led, and writes the profile


def lead(
    supervisor: Supervisor, launcher: Launcher, request: Request, machine: Machine, progress: Progress, began: float
) -> Finished:
    # Imported now, while the first launch is loading torch.
    from autotune.search.study.loaders import Loaders

    options = replace(request, suggested=Settings().updated(**suggest_profile(machine).loader))
    if request.trainer:
        options = replace(options, constrain=find_trainer(request.trainer).constrain)
    loaders = Loaders(supervisor, partial(resources_of, machine, request.ram_budget_bytes), options, progress.say)
    outcome, *others = loaders.search(only_one=bool(launcher.briefing.loader))
    evidence = replace(
        outcome.evidence,
        notes=[*outcome.evidence.notes, *_guards_handicap(outcome)],
        unreliable_because=_guards_distortion(launcher) or outcome.evidence.unreliable_because,
        search_seconds=time.monotonic() - began,
        launches=launcher.launches,
        log=str(launcher.log) if launcher.has_output() else None,
    )
    chosen = {"start_method": request.start_method, "pin_memory": request.pin_memory != "auto" and request.pin_memory}
    profile = Profile(
        loader=outcome.loader.section(),
        pipeline=outcome.pipeline.section() if outcome.pipeline else None,
        options={key: value for key, value in chosen.items() if value},
        machine=machine.for_ranks(outcome.facts.ranks_on_node).to_dict(),
        workload=_workload(launcher.target, request, outcome, others),
        evidence=evidence.to_dict(),
    )
    return Finished(profile, loaders.was_interrupted)


def _workload(target: Target, request: Request, outcome: "Outcome", others: list["Outcome"]) -> dict[str, Any]:
    """Return the profile's section on what was searched."""
    facts = outcome.facts
    workload = {"name": target.name, **target.described, **facts.summary, "device": facts.device}
    if facts.ranks > 1:
        workload["ranks"] = facts.ranks
    if request.trainer:
        workload["trainer"] = find_trainer(request.trainer).name
    if facts.accumulation > 1:
        workload["accumulation"] = facts.accumulation
    if others:
        workload["other_loaders"] = {
            other.facts.summary["loader_id"]: other.sections() | {"evidence": other.evidence.to_dict()}
            for other in others
        }
    return {key: value for key, value in workload.items() if value is not None}


def _guards_distortion(launcher: Launcher) -> str | None:
    if not (path := launcher.ledger.loading_write()):
        return None
    return (
        f"loading keeps writing files, such as {path}, and the file guard slowed each write. "
        "Search again with --allow-write for them, or use `autotune run`, which guards nothing."
    )


def _guards_handicap(outcome: "Outcome") -> list[str]:
    """Return a note if it matters that the kernel holds two calls for each tensor that torch's workers share."""
    seconds, facts, evidence = outcome.facts.batch.tensors * HELD_SECONDS, outcome.facts, outcome.evidence
    is_notable = facts.own.processes and seconds * evidence.baseline.batches_per_second > _NOTABLE_SHARE
    if not (evidence.verdict == "faster" and is_notable and seccomp.is_available()):
        return []
    return [
        f"The file guard slowed your own workers by up to {seconds * 1000:.0f} ms a batch, so the gain may be smaller. "
        f"Search with {seccomp.OFF_VARIABLE}=1 to time them without that."
    ]


def resources_of(machine: Machine, ram_budget_bytes: int | None, ranks_on_node: int) -> Resources:
    machine = machine.for_ranks(ranks_on_node)
    usable_bytes = int(_USABLE_SHARE * machine.ram_available_bytes)
    ram_bytes = min(ram_budget_bytes or usable_bytes, usable_bytes)
    return Resources(
        cores=machine.cores,
        ram_bytes=ram_bytes,
        ram_is_budget=ram_bytes < usable_bytes,
        shm_bytes=machine.shm_free_bytes,
        open_files=machine.open_files,
    )
