"""A profile: two answers, and what they rest on."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

from autotune.profile.validation import FORMAT, check_document, other_loaders_in


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Settings with their evidence. `loader` holds DataLoader arguments; `pipeline`, faster settings for `wrap`."""

    loader: dict[str, Any] = field(default_factory=dict)
    pipeline: dict[str, Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    workload: dict[str, Any] = field(default_factory=dict)
    evidence: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_document({"format": FORMAT, **vars(self)})

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as YAML, atomically."""
        # Imported here: a training script's interpreter uses profiles without having PyYAML.
        from autotune.profile.file import save_profile

        save_profile(self, path)


def other_loaders(profile: Profile) -> dict[str, Profile]:
    """Return a profile for each further loader that was searched, by its place."""
    stored = other_loaders_in(profile.workload or {})
    return {name: Profile(**{**sections, "options": profile.options}) for name, sections in stored.items()}
