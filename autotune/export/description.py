"""The facts that describe a trainer."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from autotune.export.keypath import KeyPath
from autotune.probe.gpus import survey_gpus
from autotune.tuning.settings import Settings

Config = dict[str, Any]
Places = dict[str, list[KeyPath]]  # by setting
Values = Mapping[str, Any]  # by setting


@cache
def _gpu_count() -> int:
    return len(survey_gpus().gpus)


@dataclass(frozen=True)
class Caveat:
    """A warning about a trainer, and when it applies."""

    text: str
    applies: Callable[[Values, Config], bool] = lambda values, config: True


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """How one trainer takes loader settings, and what it does with them."""

    name: str
    aliases: tuple[str, ...] = ()

    # Its config file.
    formats: tuple[str, ...] = ("YAML",)
    recognises: Callable[[Config], bool] = lambda config: False
    outranks: tuple[str, ...] = ()  # trainers whose signature its files also match
    keys: Mapping[str, str]  # its name for each setting
    section: tuple[str, ...] = ()
    locate: Callable[["Trainer", Config], Places] | None = None  # where `section` alone does not say
    rejects_unknown_keys: bool = False
    wants_strings: bool = False
    types_are_unknown: bool = False  # so each value is written in the type that it has
    defaults: Values = field(default_factory=dict)  # what it uses for a key that is left out
    written_together: Values = field(default_factory=dict)  # with the value to use where none is known
    validation_cache_key: str | None = None

    # What it does whatever the file says.
    fixed: Values = field(default_factory=dict)
    pins_with_workers: bool = False
    pinning_is_inert: bool = False
    least_workers: int = 0
    needs_workers: Callable[[Config], bool] = lambda config: False
    caps_workers_at: Literal["cores", "cores per GPU"] | None = None
    workers_need_gpu: bool = False
    guards_zero_workers: bool = False  # it drops prefetch and persistence by itself

    # What to tell the user.
    paste_as: Literal["YAML", "JSON", "TOML", "flags", "switches", "overrides", "python"] = "YAML"
    paste_after: str = ""  # the option that the text is the value of
    null: str = "null"  # in an override
    paste_where: str = "Merge this into the config file"
    queue_argument: str | None = None
    caveats: tuple[Caveat, ...] = ()

    @property
    def can_cache(self) -> bool:
        return "cache_ram_gb" in self.keys

    def constrain(self, settings: Settings) -> Settings:
        """Return what this trainer would really run, on this machine, if it were asked for `settings`."""
        workers = max(settings.num_workers, self.least_workers)
        if self.caps_workers_at:
            workers = min(workers, self.most_workers(os.cpu_count() or workers, _gpu_count))
        return settings.updated(num_workers=workers, **self.forced(workers))

    def most_workers(self, cores: float, count_gpus: Callable[[], int]) -> int:
        if self.caps_workers_at == "cores per GPU":
            return int(cores // max(1, count_gpus()))
        return int(cores)

    def forced(self, workers: int) -> dict[str, Any]:
        """Return the settings that no key can change, at this worker count."""
        forced = dict(self.fixed)
        if self.pins_with_workers:
            forced["pin_memory"] = workers > 0
        if self.pinning_is_inert:
            forced["pin_memory"] = False
        if workers == 0:
            forced.update(prefetch_factor=None, persistent_workers=False)
        return forced

    def places_in(self, config: Config) -> Places:
        if self.locate:
            return self.locate(self, config)
        return self.places_under(self.section)

    def places_under(self, *sections: KeyPath) -> Places:
        return {setting: [(*section, key) for section in sections] for setting, key in self.keys.items()}
