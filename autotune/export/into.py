"""Exporting a profile into a config file."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.export import advice
from autotune.export.config_file import ConfigFile
from autotune.export.description import Places, Trainer
from autotune.export.discovery import as_options, candidates_in, referring_to
from autotune.export.formats.document import Document
from autotune.export.keypath import MISSING, show_path, value_at
from autotune.export.known.frameworks import PYTORCH, UNDESCRIBED
from autotune.export.plan import Plan, plan_changes
from autotune.export.recognition import candidates_for, is_for_inference, refuse_wrong_kind
from autotune.profile.model import Profile


@dataclass(frozen=True)
class Outcome:
    """What an export changed in a file, or would have."""

    trainer: Trainer
    diff: str  # empty if the file already held the settings
    notes: tuple[str, ...]
    left_out: str


def export_into(
    profile: Profile, profile_path: str, path: Path, *, trainer: Trainer | None, named: Places, dry_run: bool
) -> Outcome:
    try:
        file = ConfigFile.read(path)
        before = file.document
        refuse_wrong_kind(before)
        trainer = _choose(before, path.stem, trainer, named)
        plan = plan_changes(profile, trainer, before.config, named)
        after = before.edited(plan.changes)
        notes = (
            *plan.notes,
            *_file_notes(trainer, before, after, plan, named),
            *advice.caveats(profile, trainer, plan.values, before.config),
            *advice.disturbances(trainer, plan.before, {key: plan.values[key] for key in plan.written}),
        )
        left_out = advice.left_out(profile, profile_path, trainer, plan.values, plan.written)
        diff = _diff(str(path), before.text, after.text)
        if diff and not dry_run:
            if path.stat().st_nlink > 1:
                notes += ("The file had other hard links, and those keep the old settings.",)
            file.replace_text(after.text)
    except RecursionError:
        raise AutotuneError(
            f"{path} was left untouched: it is nested too deeply for a config. Check the path."
        ) from None
    except AutotuneError as error:
        raise AutotuneError(f"{path} was left untouched: {error}") from None
    return Outcome(trainer, diff, notes, left_out)


def _choose(document: Document, file_name: str, asked: Trainer | None, named: Places) -> Trainer:
    if is_for_inference(document.config, file_name):
        if named:
            return UNDESCRIBED
        anyway = ""
        if found := candidates_in(document.config):
            anyway = f" To change this one anyway, add a line to the command:\n{as_options(found)}"
        raise AutotuneError(f"it is a config for inference or evaluation. Name the training config.{anyway}")
    if asked:
        if document.format not in asked.formats:
            formats = " or ".join(asked.formats)
            raise AutotuneError(f"it is {document.format}, and {asked.name} reads {formats}. Check --for and the path.")
        return asked
    candidates = candidates_for(document)
    if len(candidates) == 1:
        return candidates[0]
    if candidates and not named:
        names = " or ".join(one.name for one in candidates)
        raise AutotuneError(f"it is ambiguous: it could be for {names}. Say which with --for.")
    return UNDESCRIBED


def _file_notes(trainer: Trainer, before: Document, after: Document, plan: Plan, named: Places) -> Iterator[str]:
    lookalikes = candidates_for(before)
    if not named and lookalikes and all(one.keys != trainer.keys for one in lookalikes):
        yield f"The file looks like a config for {lookalikes[0].name}, not {trainer.name}. Check --for."
    for setting in named:
        if setting not in trainer.keys and trainer not in (PYTORCH, UNDESCRIBED):
            yield f"{trainer.name} itself reads no key for {setting}; it does nothing unless your code reads it."
    if after.text == before.text:
        return
    if trainer is UNDESCRIBED and not named:
        yield "The trainer is not recognised, so no key was added. Validation may share those that changed."
    for section in dict.fromkeys(path[:-1] for paths in named.values() for path in paths):
        if value_at(before.config, *section) is MISSING and isinstance(value_at(after.config, *section), dict):
            yield f"The section `{show_path(section)}` is new. It does nothing unless your code reads it."
    for path in plan.changes:
        old, name = value_at(before.config, *path), show_path(path)
        if isinstance(old, str) and "${" in old:
            yield f"`{name}` was the expression {old!r} and is now a fixed value."
        if old != plan.changes[path]:
            for follower in referring_to(path, after.config):
                yield f"`{show_path(follower)}` refers to `{name}` and will follow it."
    if before.format == "YAML" and _aliases(after.text) < _aliases(before.text):
        yield "An edited value was shared through a YAML anchor. Its other users keep the old value."


def _aliases(text: str) -> int:
    return len(re.findall(r"\*[\w-]+", text))


def _diff(name: str, before: str, after: str) -> str:
    if before == after:
        return ""
    old, new = (re.split(r"\r\n?|\n", text.removesuffix("\n").removesuffix("\r")) for text in (before, after))
    return "\n".join(difflib.unified_diff(old, new, name, name, n=2, lineterm=""))
