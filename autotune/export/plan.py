"""Which values go where in one config."""

import re
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.advice import spell
from autotune.export.answer import cache_answer, cache_budget_gb, loader_answer, number_in
from autotune.export.description import Config, Places, Trainer, Values
from autotune.export.discovery import as_options, candidates_in, referring_to, sections_in
from autotune.export.formats.splice import SWITCH_WORDS, switch_like
from autotune.export.key_names import is_for_other_work, is_plain, setting_of
from autotune.export.keypath import MISSING, KeyPath, settable_path, show_path, value_at
from autotune.export.known.frameworks import PYTORCH
from autotune.profile.model import Profile
from autotune.tuning.settings import LOADER_KEYS

NAMEABLE_SETTINGS = (*LOADER_KEYS, "cache_ram_gb", "collation_queue_size")
_NEED_WORKERS = ("prefetch_factor", "persistent_workers")
_SWITCHED_OFF = ("null", "false", "0")
_TRUTH_WORDS = (*SWITCH_WORDS, ("0", "1"))


@dataclass(frozen=True)
class Plan:
    """The edits that one export makes to a config."""

    changes: dict[KeyPath, Any]
    values: Values  # the answer, including settings that have no place
    before: Values
    written: frozenset[str]
    notes: tuple[str, ...]


def plan_changes(profile: Profile, trainer: Trainer, config: Config, named: Places) -> Plan:
    places = _places(trainer, config, named)
    before = {
        setting: value for setting, paths in places.items() if (value := value_at(config, *paths[0])) is not MISSING
    }
    if (current_workers := before.get("num_workers")) is None:
        current_workers = trainer.defaults.get("num_workers")
    loader = loader_answer(
        profile,
        trainer,
        least_workers=max(trainer.least_workers, int(trainer.needs_workers(config))),
        current_workers=current_workers,
    )
    values, notes = dict(loader.values), list(loader.notes)
    if "cache_ram_gb" in places and cache_budget_gb(profile):
        section = value_at(config, *places["cache_ram_gb"][0][:-1])
        cache = cache_answer(profile, _validation_cache_gb(trainer, section))
        values.update(cache.values)
        notes += cache.notes
    if "collation_queue_size" in places and (size := (profile.pipeline or {}).get("collation_queue_size")):
        values["collation_queue_size"] = size
    for setting, value in trainer.written_together.items():
        if before.get(setting) is None:
            values.setdefault(setting, value)
    notes += [f"The profile has no {setting}, so its --key was not used." for setting in named if setting not in values]

    changes: dict[KeyPath, Any] = {}
    for setting, paths in places.items():
        if setting not in values:
            continue
        for path in paths:
            old = value_at(config, *path)
            if setting in named or _needs_writing(trainer, setting, values, old):
                changes[path] = _in_the_files_type(trainer, setting in named, values[setting], old)
    if values.get("num_workers") == 0 and not trainer.guards_zero_workers:
        _refuse_leftovers(trainer, config, places)
    return Plan(changes, values, before, frozenset(places.keys() & values.keys()), tuple(notes))


def _places(trainer: Trainer, config: Config, named: Places) -> Places:
    for setting in named:
        if trainer.rejects_unknown_keys and setting not in trainer.keys:
            raise AutotuneError(
                f"{trainer.name} has no key for {setting} and stops at keys that it does not know. "
                "Drop that --key, or add `--for pytorch` if your version reads it."
            )
    places = {
        setting: [settable_path(config, path) for path in paths]
        for setting, paths in {**_own_places(trainer, config, named), **named}.items()
    }
    for setting, paths in places.items():
        for path in paths:
            _refuse_unread_section(trainer, config, path, is_named=setting in named)
    owners = {path: setting for setting, paths in places.items() for path in paths}
    for setting, paths in places.items():
        for path in paths:
            if owners[path] != setting or any(path[:length] in owners for length in range(len(path))):
                raise AutotuneError(f"`{show_path(path)}` overlaps another setting's place. Give each --key its own.")
    return places


def _own_places(trainer: Trainer, config: Config, named: Places) -> Places:
    if named and trainer.locate is PYTORCH.locate:
        return {}
    try:
        return trainer.places_in(config)
    except AutotuneError:
        if named and trainer.types_are_unknown:  # naming the place is the remedy that the error gives
            return {}
        raise


def _refuse_unread_section(trainer: Trainer, config: Config, path: KeyPath, *, is_named: bool) -> None:
    new = next((path[:end] for end in range(1, len(path)) if value_at(config, *path[:end]) is MISSING), None)
    if new is None:
        return
    found = [one for one in candidates_in(config) if one.trains]
    if (found and not trainer.recognises(config)) or (not is_named and len(new) == 1):
        remedy = "Check --for and the path."
        if found:
            remedy = f"Its own keys are:\n{as_options(found)}"
        raise AutotuneError(f"it has no section `{show_path(new)}`, and nothing would read a new one. {remedy}")


def _validation_cache_gb(trainer: Trainer, section: Any) -> float:
    if not (key := trainer.validation_cache_key):
        return 0
    if value_at(section, key) not in (MISSING, None, 0) and not number_in(section, key):
        raise AutotuneError(f"`{key}` is not a number, so the room left for the cache is unknown. Write it in GB.")
    return number_in(section, key)


def _needs_writing(trainer: Trainer, setting: str, values: Values, old: Any) -> bool:
    if trainer.guards_zero_workers and values.get("num_workers") == 0 and setting in _NEED_WORKERS:
        return False
    is_already_null = old is MISSING and trainer.defaults.get(setting) is None
    return not (values[setting] is None and is_already_null and setting not in trainer.written_together)


def _in_the_files_type(trainer: Trainer, is_named: bool, value: Any, old: Any) -> Any:
    if value is not None and trainer.wants_strings:
        return spell(value)
    if value is None or trainer.rejects_unknown_keys or not (is_named or trainer.types_are_unknown):
        return value
    # Where we do not know the reader, the type that is there is the one known to work.
    if isinstance(value, bool):
        if type(old) is int:
            return int(value)
        if isinstance(old, str):
            return switch_like(old, value, _TRUTH_WORDS) or value
        return value
    if isinstance(old, str) and re.fullmatch(r"-?[0-9]*", old):
        return spell(value)
    if isinstance(old, float):
        return float(value)
    return value


def _refuse_leftovers(trainer: Trainer, config: Config, places: Places) -> None:
    """Raise if a key that we were not told about asks for prefetch or persistence: torch would, at zero workers."""
    if not (ours := places.get("num_workers")):
        return
    unplaced = [setting for setting in _NEED_WORKERS if setting in trainer.keys and setting not in places]
    placed = [path for paths in places.values() for path in paths]
    placed += [one for path in placed for one in referring_to(path, config)]
    followers = [one for path in ours for one in referring_to(path, config) if setting_of(one[-1]) == "num_workers"]
    counts = [one.places["num_workers"][0] for one in candidates_in(config)]
    around_ours = {path[:end] for path in ours + followers for end in range(len(path))}
    of_other_loaders = {path[:-1] for path in counts} - around_ours
    for above, section in sections_in(config):
        is_anothers = any(above[:end] in of_other_loaders for end in range(len(above) + 1))
        if above not in around_ours and (is_anothers or any(map(is_for_other_work, above))):
            continue
        for key, value in section.items():
            setting = setting_of(key)
            is_a_followers = any(one[:-1] == above for one in followers) and (*above, key) not in placed
            is_left = setting in unplaced or (setting in _NEED_WORKERS and is_a_followers)
            if is_left and is_plain(key) and spell(value) not in _SWITCHED_OFF:
                raise AutotuneError(
                    f"the profile uses no workers, and torch then refuses `{show_path((*above, key))}`. "
                    f"Add a --key for {setting} with that path, so that it is switched off too."
                )
