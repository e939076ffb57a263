"""What the user should know about an export."""

import os
import re
import shlex
from collections.abc import Collection, Iterator

from autotune.export.answer import number_in
from autotune.export.description import Config, Trainer, Values
from autotune.profile import unvalidated
from autotune.profile.edits import edited_answers
from autotune.profile.model import Profile
from autotune.tuning.settings import LOADER_KEYS, Settings

_RESUME = "can disturb a resumed run: a streamed or stateful loader may repeat or skip samples."
_SHUFFLE = "changes the order of a seeded shuffle from the second epoch on."


def quote_argument(text: str) -> str:
    if os.name != "nt":
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:/\\-]+", text):
        return text
    return f'"{text}"'


def spell(value: object) -> str:
    if value is None:
        return "null"
    return str(value).lower()


def caveats(profile: Profile, trainer: Trainer, values: Values, config: Config) -> Iterator[str]:
    if profile.evidence.get("measured") is False:
        yield "These settings are a starting point and were not measured. `autotune search` measures your training."
    yield from (caveat.text for caveat in trainer.caveats if caveat.applies(values, config))
    cores = number_in(profile.machine, "cores")
    gpus = unvalidated.rows(profile.machine.get("gpus"), "name")
    most = trainer.most_workers(cores, lambda: len(gpus))
    if trainer.caps_workers_at and cores and most < (workers := values.get("num_workers", 0)):
        yield f"{trainer.name} caps workers at the {trainer.caps_workers_at}, so it may start fewer than {workers}."
    if trainer.queue_argument:
        size = (profile.pipeline or {}).get("collation_queue_size") or None
        yield (
            f"`{trainer.queue_argument}={size}` is an argument of the loader's constructor, not a config key. "
            "It exists only in GiGL's draft pull request 512; other versions raise TypeError. None is off."
        )


def disturbances(trainer: Trainer, before: Values | None, after: Values) -> Iterator[str]:
    """Yield how the change can alter a run. `before` is None where the current settings are unknown."""
    if _persists(trainer, after) and not _persists(trainer, {**trainer.defaults, **(before or {})}):
        yield "Persistent workers miss all that your loop changes in the dataset after the first epoch has begun."
    if before is None:
        yield f"Changing the worker count {_RESUME}"
        yield f"Switching persistent workers on or off {_SHUFFLE}"
        return
    before, after = {**trainer.defaults, **before}, {**trainer.defaults, **before, **after}
    if spell(before.get("num_workers")) != spell(after.get("num_workers")):
        yield f"The worker count changes, which {_RESUME}"
    if _persists(trainer, before) != _persists(trainer, after):
        yield f"Persistent workers switch {'on' if _persists(trainer, after) else 'off'}, which {_SHUFFLE}"


def _persists(trainer: Trainer, values: Values) -> bool:
    asked = trainer.fixed.get("persistent_workers", values.get("persistent_workers"))
    return spell(values.get("num_workers")) != "0" and spell(asked) == "true"


def left_out(profile: Profile, profile_path: str, trainer: Trainer, values: Values, written: Collection[str]) -> str:
    """Return what the trainer will not get from this export, and the command that would give it, or ""."""
    items = [*_stock_gaps(profile, trainer, values, written), *_pipeline_gaps(profile, written)]
    if not items:
        return ""
    return "\n".join(
        [
            f"Not expressed for {trainer.name}:",
            *(f"  - {item}" for item in items),
            "To apply the whole profile, start training through autotune:",
            f"  autotune run --profile {quote_argument(profile_path)} -- COMMAND...",
        ]
    )


def _stock_gaps(profile: Profile, trainer: Trainer, values: Values, written: Collection[str]) -> Iterator[str]:
    workers = values.get("num_workers", 1)
    forced = trainer.forced(workers)
    for setting in LOADER_KEYS:
        if setting not in values or setting in written:
            continue
        wanted = f"{setting}: {spell(values[setting])}"
        if setting not in forced and trainer.keys.keys() == {"num_workers"}:
            yield wanted
        elif setting not in forced:
            yield f"{wanted} (no key for it was found; if your code reads one, add --key {setting}=PATH)"
        elif forced[setting] != values[setting]:
            yield f"{wanted} ({trainer.name} has no key for it and uses {spell(forced[setting])})"
    if (method := profile.options.get("start_method")) and "start_method" not in written:
        yield f"start_method: {method}"


def _pipeline_gaps(profile: Profile, written: Collection[str]) -> Iterator[str]:
    if profile.pipeline is None:
        return
    faster = Settings().overlaid(profile.loader, profile.pipeline)
    if "cache_ram_gb" in written:
        faster = faster.updated(cache_ram_gb=0)
        if not (faster.num_workers or faster.collation_queue_size):
            return
    gap = f"the profile's `pipeline`: {faster.describe()}"
    ours = number_in(profile.evidence.get("pipeline"), "batches_per_second")
    theirs = number_in(profile.evidence.get("loader"), "batches_per_second")
    if ours and theirs and not edited_answers(profile):
        gap += f" (measured {ours:g} batches/s, against {theirs:g} for torch's own settings)"
    yield gap
