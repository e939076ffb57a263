"""The result in a sentence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from autotune.profile import unvalidated
from autotune.profile.edits import edited_answers
from autotune.profile.model import Profile
from autotune.report.answers import Column, extra_ram_gb, format_gb
from autotune.units import count_of

Tone = Literal["gain", "keep", "fault", "unknown"]

_WITHOUT_GAIN: dict[str, tuple[Tone, str]] = {
    "at_ceiling": ("keep", "Keep your settings: they already keep the training step fed."),
    "no_gain": ("keep", "Keep your settings: nothing that is safe was faster."),
    "too_noisy": ("keep", "Too noisy to tell, keeping yours. Search again on a quieter machine or with more --budget."),
    "kept_live": ("keep", "Keep your settings: a real run kept them too."),
    "own_settings_wrong": (
        "fault",
        "Change your settings: they are not safe. Use the recommended ones, even if slower.",
    ),
}


@dataclass(frozen=True)
class Headline:
    """The sentence that opens a report, with the tone that colours it."""

    tone: Tone
    sentence: str


def headline(profile: Profile, columns: Mapping[str, Column]) -> Headline:
    """Return what the profile may claim, given the results that still hold."""
    evidence = unvalidated.mapping(profile.evidence)
    verdict = unvalidated.text(evidence.get("verdict"))
    if evidence.get("measured") is False or not (verdict or columns):
        return Headline("unknown", "These settings were not measured. `autotune search` times them on your training.")
    if edited := edited_answers(profile):
        return Headline("unknown", f"The `{edited[-1]}` settings were edited since, so their speed is unknown.")
    if verdict == "unconfirmed":
        return _unconfirmed(evidence)
    if verdict == "tuned_live":
        return _tuned_live(profile, columns)
    if verdict != "own_settings_wrong" and (reason := unvalidated.text(evidence.get("unreliable_because"))):
        return Headline("unknown", f"These speeds and settings may not hold in the real job: {reason}")
    if verdict in _WITHOUT_GAIN:
        return Headline(*_WITHOUT_GAIN[verdict])
    # `wrap` uses the pipeline if there is one, so only that one's gain may be promised.
    key = _answers(profile)[-1]
    best = columns.get(key)
    if verdict != "faster" or best is None or best.gain is None or best.gain.low < 1 or best.gain.ratio == 1:
        return Headline("unknown", "This profile records no confirmed gain over your settings.")
    gain = best.gain
    interval = f"95% interval {gain.low:.2f} to {gain.high:.2f}"
    if gain.pairs:
        interval += f", {count_of(gain.pairs, 'pair')}"
    price = _price(best, columns.get("baseline"))
    return Headline("gain", f"The recommended {key} is {gain.ratio:.2f}x as fast as yours ({interval}), {price}.")


def _answers(profile: Profile) -> list[str]:
    """Return the names of the profile's answers. The last is the one that `wrap` uses."""
    if profile.pipeline is None:
        return ["loader"]
    return ["loader", "pipeline"]


def _tuned_live(profile: Profile, columns: Mapping[str, Column]) -> Headline:
    *others, used = _answers(profile)
    if used not in columns:
        return Headline("unknown", f"The `{used}` settings come from a real run, but their speed was not measured.")
    sentence = f"A real run chose and measured the `{used}` settings."
    if others and "loader" not in columns:
        sentence += " `loader` is what torch can do alone, and was not measured."
    return Headline("gain", sentence)


def _unconfirmed(evidence: Mapping[str, Any]) -> Headline:
    reason = unvalidated.text(evidence.get("ended_because"))
    sentence = f"Nothing was confirmed, so the profile keeps your settings: {reason}"
    best, own = (unvalidated.mapping(evidence.get(key)) for key in ("best_unconfirmed", "baseline"))
    speed, own_speed = (unvalidated.positive(one.get("batches_per_second")) for one in (best, own))
    if doubt := unvalidated.text(evidence.get("unreliable_because")):
        sentence += f" The speeds may not hold in the real job: {doubt}"
    elif speed and own_speed:
        setting = unvalidated.text(best.get("setting"))
        sentence += f" The best reading, unconfirmed, was {speed / own_speed:.1f}x, with {setting}."
    return Headline("unknown", sentence)


def _price(best: Column, baseline: Column | None) -> str:
    extra = extra_ram_gb(best, baseline)
    if best.ram_gb is None:
        return "at an unknown cost in RAM"
    if extra is None:
        return f"using {format_gb(best.ram_gb)} of RAM"
    if extra > 0:
        return f"for {format_gb(extra)} more RAM"
    if extra < 0:
        return f"with {format_gb(-extra)} less RAM"
    return "for no more RAM"
