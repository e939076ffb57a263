"""Saying why a launch ended before its first trial."""

from pathlib import Path

from autotune.errors import AutotuneError
from autotune.model.settings import Settings
from autotune.search.launch.failures import explain, with_last_lines
from autotune.search.launch.launch import Launch
from autotune.search.launch.target import Target
from autotune.search.launch.unhooked import HOOK_DID_NOT_LOAD
from autotune.search.mailbox import Ending


def why_it_never_trained(ending: Ending, launch: Launch, target: Target, log: Path) -> AutotuneError:
    if ending.kind == "refused":
        return AutotuneError(ending.text)
    return with_last_lines(_reason(ending, launch, target), launch.output(), log)


def too_soon(ending: Ending, when: str) -> str:
    what = f"was about to {ending.text}" if ending.kind == "stopped" else "ended"
    return (
        f"The script {what} {when}, too soon for a trial. Your files are as they were. "
        "For the search, let it train 50 batches or more before it saves or ends."
    )


def _reason(ending: Ending, launch: Launch, target: Target) -> str:
    subject = "The script" if target.is_command else "The workload"
    if ending.kind in ("failed", "hung", "memory"):
        return f"{subject} did not get through its first steps: {explain(ending, launch.output(), Settings())}"
    if not launch.mailbox.has("hooked"):
        return HOOK_DID_NOT_LOAD
    loaders = ", ".join(sorted(set(launch.mailbox.all("loader-"))))
    if ending.kind == "stopped" and not launch.mailbox.has("stepped"):
        return (
            f"The script was about to {ending.text} before it began to train, so it was stopped. "
            "Your files are as they were. For the search, point its output at a new folder, or turn that write off."
        )
    if not loaders:
        return (
            "The script ended and no DataLoader was seen to deliver a batch. autotune tunes "
            "torch.utils.data.DataLoader; if the script resumed a finished run, give it a new output folder."
        )
    if launch.mailbox.has("stepped"):
        return too_soon(ending, "within its first steps")
    if target.briefing.loader:
        return f"No loader made at {target.briefing.loader} was used. The script used those made at: {loaders}."
    return f"The script ended and no loader was followed by backward passes. Name one with --loader: {loaders}."
