"""Exporting a profile as text to paste."""

import json
from dataclasses import dataclass
from typing import Any

import yaml

from autotune.export import advice
from autotune.export.answer import cache_answer, loader_answer
from autotune.export.description import Trainer
from autotune.export.formats.splice import nest
from autotune.profile.model import Profile
from autotune.tuning.settings import Settings


@dataclass(frozen=True)
class Snippet:
    """Text to paste, with its warnings and what it cannot express."""

    text: str
    notes: tuple[str, ...]
    left_out: str
    lacking: tuple[str, ...]  # loader settings that the trainer will not get


def snippet_for(profile: Profile, profile_path: str, trainer: Trainer) -> Snippet:
    loader = loader_answer(profile, trainer, least_workers=trainer.least_workers)
    values, notes = {**trainer.written_together, **loader.values}, list(loader.notes)
    if trainer.can_cache:
        cache = cache_answer(profile, validation_gb=0)
        values.update(cache.values)
        notes += cache.notes
        if cache.values and trainer.validation_cache_key:
            notes.append(f"Subtract your `{trainer.validation_cache_key}` from the cache budget: they share the RAM.")
    keys = dict(trainer.keys)
    if trainer.paste_as == "python" and values.get("num_workers") and profile.options.get("start_method"):
        keys["start_method"], values["start_method"] = "multiprocessing_context", profile.options["start_method"]
    written = [setting for setting in keys if setting in values]
    pairs = {keys[name]: values[name] for name in written}
    if trainer.wants_strings:
        pairs = {key: advice.spell(value) for key, value in pairs.items()}
    text = _spell(trainer, pairs)
    if trainer.queue_argument and (size := (profile.pipeline or {}).get("collation_queue_size")):
        text += f"\n# In your script, pass to the loader: {trainer.queue_argument}={size}"
    notes += [*advice.caveats(profile, trainer, values, {}), *advice.disturbances(trainer, None, values)]
    left_out = advice.left_out(profile, profile_path, trainer, values, written)
    # Unless the trainer fixes it, what is left out is probably torch's default.
    workers = values.get("num_workers", 1)
    gets = Settings().updated(num_workers=workers, **trainer.forced(workers)).section()
    lacking = tuple(name for name in gets if name not in written and values.get(name, gets[name]) != gets[name])
    return Snippet(text, tuple(notes), left_out, lacking)


def _spell(trainer: Trainer, pairs: dict[str, Any]) -> str:
    prefix = "".join(f"{name}." for name in trainer.section)
    given = {key: advice.spell(value) for key, value in pairs.items() if value is not None}
    options = {key: key if key.startswith("-") else f"--{prefix}{key}" for key in pairs}
    tree: dict[str, Any] = {}
    for key, value in pairs.items():
        nest(tree, (*trainer.section, key), value)
    match trainer.paste_as:
        case "python":
            return ", ".join(f"{key}={value!r}" for key, value in pairs.items())
        case "flags":
            return " ".join(f"{options[key]} {value}" for key, value in given.items())
        case "switches":  # a boolean is an option without a value
            switches = (f"{options[key]} {value}" for key, value in given.items() if value != "false")
            return " ".join(switch.removesuffix(" true") for switch in switches)
        case "overrides":
            overrides = (f"{prefix}{key}={given.get(key, trainer.null)}" for key in pairs)
            return " ".join(filter(None, (trainer.paste_after, *overrides)))
        case "TOML":
            lines = [f"{key} = {value}" for key, value in given.items()]
            if trainer.section:
                lines.insert(0, f"[{'.'.join(trainer.section)}]")
            return "\n".join(lines)
        case "JSON":
            return json.dumps(tree, indent=4)
        case "YAML":
            return yaml.safe_dump(tree, sort_keys=False).rstrip()
