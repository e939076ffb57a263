"""What a search or a run found, as it is stored under `evidence`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal[
    "faster",  # fresh pairs confirmed a gain over the user's settings
    "at_ceiling",  # the user's settings already keep the step fed
    "no_gain",  # nothing that is safe beat them
    "too_noisy",  # something looked faster, but the pairs could not tell
    "unconfirmed",  # it ended, or could try nothing, before anything was confirmed; `ended_because` says why
    "own_settings_wrong",  # they deliver wrong data or do not fit; `faults` says how, and the answers are safe ones
    "tuned_live",  # `run` changed the settings; only an answer with a result was timed
    "kept_live",  # `run` kept the user's settings, under which the job hardly waited
]


@dataclass(frozen=True)
class Gain:
    """A speed ratio with its 95% interval."""

    ratio: float
    low: float
    high: float
    pairs: int


@dataclass(frozen=True)
class Result:
    """What was measured under one setting: a column of the report."""

    setting: str
    batches_per_second: float
    epoch_seconds: float | None = None  # None for a stream of unknown length
    ram_gb: float | None = None  # measured, the whole training process and its workers
    ram_forecast_gb: float | None = None  # the peak expected over a whole epoch
    gain: Gain | None = None  # over the baseline; None for the baseline itself and where it is kept
    settings: dict[str, Any] | None = None  # those timed, with a section's keys; `setting` is only for people


@dataclass(frozen=True)
class TrialRow:
    """One setting that a search timed. These short readings steer it, and prove nothing."""

    setting: str
    family: str  # stock, queue, pooled or threads
    workers: int
    batches_per_second: float
    slowest: float  # the range of this setting's windows
    fastest: float
    ram_gb: float | None
    proposed_by: str | None = None  # you, policy, optuna, preset, pinning or cache


@dataclass(frozen=True)
class Rejection:
    """A setting that was ruled out, with the cause and its remedy."""

    setting: str
    cause: str
    fix: str
    would_unlock: float | None = None  # speed over the baseline once fixed: timed once or predicted, never confirmed


@dataclass(frozen=True)
class CacheResult:
    """How much the cache holds, and what the epochs take with it."""

    share: float  # of the dataset
    first_epoch_seconds: float
    later_epoch_seconds: float


@dataclass(frozen=True)
class Stretch:
    """A part of a real run, which ends that many `seconds` after the loader was made."""

    seconds: float
    idle: float  # the share of it in which the device waited for this loader
    workers: int
    ram_gb: float | None


@dataclass(frozen=True)
class SettingChange:
    """A setting that a real run has kept since then."""

    seconds: float
    setting: str


@dataclass(frozen=True)
class RunTimeline:
    """The course of a real run."""

    stretches: list[Stretch]
    changes: list[SettingChange]


@dataclass(frozen=True, kw_only=True)
class RunEvidence:
    """What any profile's answers rest on. A result is None unless its very settings were timed."""

    measured: bool = True
    verdict: Verdict
    ended_because: str | None = None
    advice: list[str] = field(default_factory=list)  # the diagnosis, most important first
    baseline: Result | None
    loader: Result | None
    pipeline: Result | None = None
    timeline: RunTimeline | None = None

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = _tidy(asdict(self))
        return stored


@dataclass(frozen=True, kw_only=True)
class Evidence(RunEvidence):
    """What a search adds to that."""

    baseline: Result
    ceiling: Result | None = None
    best_unconfirmed: Result | None = None  # the fastest reading of a search that ended early
    unreliable_because: str | None = None
    cache: CacheResult | None = None
    advice_cache_ram_gb: float | None = None  # for a trainer with a cache of its own
    # Keys, where known: sampler, reading, waiting_for_a_core, sample_cpu, collate, hand_over, worker_restarts,
    # device_copy, step.
    ms_per_batch: dict[str, float] = field(default_factory=dict)
    costly_lines: list[str] = field(default_factory=list)
    faults: list[Rejection] = field(default_factory=list)  # in the user's own settings
    rejections: list[Rejection] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # caveats on the figures and the answer
    search_seconds: float = 0
    check_seconds: float = 0  # the part of that spent on data checks
    launches: int = 0
    seed: int = 0
    log: str | None = None
    trials: list[TrialRow] = field(default_factory=list)


def _tidy(value: Any) -> Any:
    """Drop what is empty and round to four digits, so that the file stays short. Settings stay exact."""
    if isinstance(value, dict):
        tidied = {key: _tidy(item) for key, item in value.items() if item not in (None, [], {})}
        if "settings" in tidied:
            tidied["settings"] = value["settings"]
        return tidied
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return value
