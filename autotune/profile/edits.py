"""Noticing that an answer was edited, so that no speed is quoted for settings that never ran."""

from autotune.profile import unvalidated
from autotune.profile.model import Profile
from autotune.tuning.settings import Settings


def edited_answers(profile: Profile) -> list[str]:
    """Return the names of the sections that no longer hold the settings that were timed."""
    evidence, defaults = unvalidated.mapping(profile.evidence), Settings(stock=False).section()
    edited = []
    for name, pipeline in (("loader", None), ("pipeline", profile.pipeline)):
        timed = unvalidated.mapping(unvalidated.mapping(evidence.get(name)).get("settings"))
        if not (timed and getattr(profile, name)):
            continue
        stated = Settings().overlaid(unvalidated.mapping(profile.loader), pipeline).section()
        if any(timed.get(key, defaults[key]) != value for key, value in stated.items()):
            edited.append(name)
    return edited
