"""Saying why a launch ended before its first trial."""

import re
import shlex
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.search.launch.failures import explain, with_last_lines
from autotune.search.launch.launch import Launch
from autotune.search.launch.target import Target
from autotune.search.launch.unhooked import HOOK_DID_NOT_LOAD
from autotune.search.mailbox import Ending
from autotune.tuning.settings import Settings

_RUN_INSTEAD = "Or tune the real job with `autotune run -- COMMAND`, which needs no trials."


def why_it_never_trained(ending: Ending, launch: Launch, target: Target, log: Path) -> AutotuneError:
    if ending.kind == "refused":
        return AutotuneError(ending.text)
    return with_last_lines(_reason(ending, launch, target), launch.output(), log)


def too_soon(ending: Ending, when: str) -> str:
    what, remedies = "ended", _RUN_INSTEAD
    if ending.kind == "stopped":
        what, remedies = f"was about to {ending.text}", f"{how_to_allow(ending.text)} {_RUN_INSTEAD}"
    return (
        f"The script {what} {when}, too soon for a trial. "
        f"For the search, let it train 50 batches or more before it saves or ends. {remedies}"
    )


def how_to_allow(action: str) -> str:
    """Return the remedy for what the guard stopped. `action` is its phrase: a verb, and then the path."""
    if action.startswith(("run ", "upload ")):
        return "Turn that off for the search: --allow-write covers only files that autotune sees change."
    path = "PATH"
    if found := re.search(r" ((?:/|[A-Za-z]:\\|\\\\).*?)(, which could not be backed up .*)?$", action, re.DOTALL):
        path = shlex.quote(found[1])
    return f"If that may change for good, add --allow-write {path} (or a folder above it)."


def _reason(ending: Ending, launch: Launch, target: Target) -> str:
    subject = "The script" if target.is_command else "The workload"
    if ending.kind in ("failed", "hung", "memory"):
        return f"{subject} did not get through its first steps: {explain(ending, launch.output(), Settings())}"
    if ending.kind != "stopped" and not launch.mailbox.has("hooked"):
        return HOOK_DID_NOT_LOAD
    loaders = ", ".join(sorted(set(launch.mailbox.all("loader-"))))
    if ending.kind == "stopped" and not (loaders or launch.mailbox.has("stepped")):
        return (
            f"The script was about to {ending.text} before it began to train, so it was stopped. "
            "For the search, point its output at a new folder, or turn that write off. "
            f"{how_to_allow(ending.text)} {_RUN_INSTEAD}"
        )
    if ending.kind == "stopped" or launch.mailbox.has("stepped"):
        return too_soon(ending, "within its first steps")
    if not loaders:
        return (
            "The script ended and no DataLoader was seen to deliver a batch. autotune tunes "
            "torch.utils.data.DataLoader; if the script resumed a finished run, give it a new output folder."
        )
    if target.briefing.loader:
        return f"No loader made at {target.briefing.loader} was used. The script used those made at: {loaders}."
    return f"The script ended and no loader was followed by backward passes. Name one with --loader: {loaders}."
