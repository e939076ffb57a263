"""The result in a sentence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from autotune.profile.model import Profile
from autotune.report import unvalidated
from autotune.report.answers import Column, edited_answers, extra_ram_gb, format_gb
from autotune.units import count_of

Tone = Literal["gain", "keep", "fault", "unknown"]

_WITHOUT_GAIN: dict[str, tuple[Tone, str]] = {
    "at_ceiling": ("keep", "Keep your settings: they already keep the training step fed."),
    "no_gain": ("keep", "Keep your settings: nothing that is safe was faster."),
    "too_noisy": ("keep", "Too noisy to tell, keeping yours. Search again on a quieter machine or with more --budget."),
    "kept_live": ("keep", "Keep your settings: a real run found nothing that was safe and faster."),
    "tuned_live": (
        "gain",
        "A real run chose and measured the `pipeline` settings. `loader` is the nearest that torch offers alone, "
        "and was not measured.",
    ),
    "own_settings_wrong": (
        "fault",
        "Change your settings: they are not safe. Use the recommended ones, even if slower.",
    ),
}


@dataclass(frozen=True)
class Headline:
    tone: Tone
    sentence: str


def headline(profile: Profile, columns: Mapping[str, Column]) -> Headline:
    evidence = unvalidated.mapping(profile.evidence)
    verdict = unvalidated.text(evidence.get("verdict"))
    if evidence.get("measured") is False or not (verdict or columns):
        return Headline("unknown", "These settings were not measured. `autotune search` times them on your training.")
    if edited := edited_answers(profile):
        return Headline(
            "unknown", f"The `{edited[-1]}` settings were edited after the search, so their speed is unknown."
        )
    if verdict == "unconfirmed":
        return _unconfirmed(evidence)
    if verdict != "own_settings_wrong" and (reason := unvalidated.text(evidence.get("unreliable_because"))):
        return Headline("unknown", f"These speeds and settings may not hold in the real job: {reason}")
    if verdict in _WITHOUT_GAIN:
        return Headline(*_WITHOUT_GAIN[verdict])
    # `wrap` uses the pipeline if there is one, so only that one's gain may be promised.
    key = "loader" if profile.pipeline is None else "pipeline"
    best = columns.get(key)
    if verdict != "faster" or best is None or best.gain is None or best.gain.low < 1 or best.gain.ratio == 1:
        return Headline("unknown", "This profile records no confirmed gain over your settings.")
    gain = best.gain
    pairs = f", {count_of(gain.pairs, 'pair')}" if gain.pairs else ""
    return Headline(
        "gain",
        f"The recommended {key} is {gain.ratio:.2f}x as fast as yours "
        f"(95% interval {gain.low:.2f} to {gain.high:.2f}{pairs}), {_price(best, columns.get('baseline'))}.",
    )


def _unconfirmed(evidence: Mapping[str, Any]) -> Headline:
    if not (reason := unvalidated.text(evidence.get("ended_because"))):  # as the first release stored it
        return Headline(
            "keep", "Keeping your settings: the search ended before it confirmed a gain. Give it more --budget."
        )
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
    if extra is None:
        return "at an unknown cost in RAM" if best.ram_gb is None else f"using {format_gb(best.ram_gb)} of RAM"
    if extra == 0:
        return "for no more RAM"
    return f"for {format_gb(extra)} more RAM" if extra > 0 else f"with {format_gb(-extra)} less RAM"
