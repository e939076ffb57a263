"""Everything that a report says, as safe text. The terminal and the page only lay it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.profile import unvalidated
from autotune.profile.evidence import Rejection, RunTimeline
from autotune.profile.model import Profile, other_loaders
from autotune.report.answers import Column, comparison, read_columns
from autotune.report.commands import next_steps
from autotune.report.timeline import change_lines, read_timeline
from autotune.report.verdict import Headline, headline
from autotune.tuning.settings import Settings
from autotune.units import count_of, format_duration

_STAGES = {
    "sampler": "sampler",
    "reading": "waiting for reads",
    "waiting_for_a_core": "waiting for a core",
    "sample_cpu": "preparing samples",
    "collate": "collating",
    "hand_over": "receiving batches from workers",
    "worker_restarts": "restarting workers",
    "device_copy": "copy to the device",
    "other_loaders": "other loaders",
    "step": "training step",
}
_LISTS = {
    "costly_lines": "Costliest lines of loading",
    "unchecked": "Not checked",
    "advice": "Advice",
    "notes": "Notes",
}
TIME_TITLE = "Where the time goes (ms a batch, before any overlap)"
FAULTS_TITLE = "Faults in your own settings"


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The parts of a report, in the order in which they are read."""

    faults: tuple[Rejection, ...]
    headline: Headline
    about: tuple[str, ...]
    columns: Mapping[str, Column]
    table: list[list[str]]
    remarks: tuple[str, ...]  # read with the table
    ms_per_batch: Mapping[str, float]
    timeline: RunTimeline | None
    rejections: tuple[Rejection, ...]
    lists: Mapping[str, tuple[str, ...]]
    records: tuple[str, ...]
    next_title: str
    next_steps: tuple[tuple[str, str], ...]


def summarise(profile: Profile, path: str) -> Summary:
    """Return the report on `profile`, which is stored at `path`."""
    evidence, workload = unvalidated.mapping(profile.evidence), unvalidated.mapping(profile.workload)
    columns = read_columns(profile)
    verdict = headline(profile, columns)
    others = [_other_loader(other) for other in other_loaders(profile).values()]
    if verdict.tone == "keep" and (changed := [other for other in others if other.tone in ("gain", "fault")]):
        verdict = Headline(changed[0].tone, f"Keep the first loader's settings. {changed[0].sentence}")
        others.remove(changed[0])
    timeline = read_timeline(evidence.get("timeline"))
    lists = {
        "Changes during the run": change_lines(timeline),
        "Other loaders": tuple(other.sentence for other in others),
        **{title: unvalidated.texts(evidence.get(key)) for key, title in _LISTS.items()},
    }
    return Summary(
        faults=_rejections(evidence.get("faults")),
        headline=verdict,
        about=_about(workload),
        columns=columns,
        table=comparison(columns),
        remarks=(*_answers(profile, columns), *_cache(unvalidated.mapping(evidence.get("cache")))),
        ms_per_batch=_stages(unvalidated.mapping(evidence.get("ms_per_batch"))),
        timeline=timeline,
        rejections=_rejections(evidence.get("rejections")),
        lists={title: lines for title, lines in lists.items() if lines},
        records=_records(evidence, path),
        next_title="Next (optional: the profile keeps your settings)" if verdict.tone == "keep" else "Next",
        next_steps=next_steps(workload, path, profile.loader),
    )


def problem_of(rejection: Rejection) -> str:
    return ": ".join(filter(None, (rejection.setting, rejection.cause)))


def remedy_of(rejection: Rejection) -> str:
    parts = []
    if rejection.fix:
        parts.append(f"Fix: {rejection.fix}")
    if rejection.would_unlock and round(rejection.would_unlock, 1) > 1:
        parts.append(f"(Could unlock about {rejection.would_unlock:.1f}x; not confirmed.)")
    return " ".join(parts)


def format_ms(ms: float) -> str:
    if ms < 1:
        return f"{ms:.2f}"
    return f"{ms:,.1f}"


def _other_loader(profile: Profile) -> Headline:
    found = headline(profile, read_columns(profile))
    name = f"The loader at {unvalidated.text(profile.workload.get('loader')) or 'another place'}"
    if found.tone not in ("gain", "fault"):
        return Headline(found.tone, f"{name}: {found.sentence}")
    answer = Settings().overlaid(profile.loader, profile.pipeline).describe()
    sentences = [f"{name} gets {answer}.", f"For its own batches alone: {found.sentence}"]
    sentences += [f"{problem_of(fault)}." for fault in _rejections(profile.evidence.get("faults"))]
    if profile.pipeline:
        sentences.append(f"With torch alone: {Settings().overlaid(profile.loader, None).describe()}.")
    return Headline(found.tone, " ".join(sentences))


def _rejections(stored: Any) -> tuple[Rejection, ...]:
    found = (
        Rejection(
            setting=unvalidated.text(row.get("setting")),
            cause=unvalidated.text(row.get("cause")),
            fix=unvalidated.text(row.get("fix")),
            would_unlock=unvalidated.positive(row.get("would_unlock")),
        )
        for row in unvalidated.rows(stored, "cause")
    )
    return tuple(rejection for rejection in found if problem_of(rejection))


def _about(workload: Mapping[str, Any]) -> tuple[str, ...]:
    def named(form: str, key: str) -> str:
        value = unvalidated.text(workload.get(key))
        return value and form.format(value)

    def counted(key: str, noun: str, ending: str = "", least: int = 1) -> str:
        count = int(unvalidated.number(workload.get(key)) or 0)
        if count < least:
            return ""
        return count_of(count, noun) + ending

    facts = [
        named("{}", "model") or named("{}", "name"),
        named("loader at {}", "loader"),
        named("data {}", "data") or named("dataset {}", "dataset"),
        counted("samples", "sample"),
        named("batch size {}", "batch_size"),
        counted("batches_per_epoch", "batch", " an epoch"),
        counted("ranks", "rank", least=2),
        named("on {}", "device"),
    ]
    lines = []
    if any(facts):
        lines.append(f"Workload: {', '.join(filter(None, facts))}")
    if workload.get("generated_data"):
        lines.append("The data is generated, not yours. Search with --data to tune for your own.")
    return tuple(lines)


def _answers(profile: Profile, columns: Mapping[str, Column]) -> list[str]:
    """Spell out the sections that the table does not show."""
    lines = []
    for key in ("loader", "pipeline"):
        if (section := getattr(profile, key)) and not (key in columns and columns[key].setting):
            lines.append(f"{key}: " + ", ".join(f"{name}={value}" for name, value in section.items()))
    if "pipeline" in columns:
        lines.append("The loader suits any trainer. The pipeline needs autotune.wrap or autotune run.")
    return lines


def _cache(cache: Mapping[str, Any]) -> list[str]:
    parts = []
    share = unvalidated.number(cache.get("share"))
    if share is not None and share <= 1:
        # Rounded down, so that 100% means all of it.
        parts.append(f"holds {int(round(share * 100, 6))}% of the dataset")
    for key, label in (("first_epoch_seconds", "first epoch"), ("later_epoch_seconds", "later epochs")):
        if seconds := unvalidated.positive(cache.get(key)):
            parts.append(f"{label} {format_duration(seconds)}")
    if not parts:
        return []
    return [f"Cache: {', '.join(parts)}."]


def _stages(stored: Mapping[Any, Any]) -> dict[str, float]:
    keys = [*_STAGES, *(key for key in stored if key not in _STAGES)]
    return {
        _STAGES.get(key) or unvalidated.text(key).replace("_", " "): ms
        for key in keys
        if (ms := unvalidated.positive(stored.get(key))) and round(ms, 2)
    }


def _records(evidence: Mapping[str, Any], path: str) -> tuple[str, ...]:
    lines = []
    if seconds := unvalidated.positive(evidence.get("search_seconds")):
        search = f"Search:  {format_duration(seconds)}"
        if launches := int(unvalidated.number(evidence.get("launches")) or 0):
            search += f", {count_of(launches, 'launch')}"
        lines.append(search)
    lines.append(f"Profile: {unvalidated.visible(path)}")
    if isinstance(log := evidence.get("log"), str) and log:
        lines.append(f"Log:     {unvalidated.visible(log)}")
    return tuple(lines)
