"""The targets for training speed, judged on the re-timing."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.arithmetic import Ratio, paired_ratio
from benchmarks.plan import AGAINST_LOADTUNE, AGAINST_PEERS, HEAVY_HAND_OVER, NEAR_CEILING, WORKLOADS
from benchmarks.reporting.outcome import Outcome, absent
from benchmarks.store import Saved

# A rule or our own `loader` answer may beat the grid's pick; a pipeline must beat them all.
STOCK = ("grid", "default", "cores - 1", "per core", "loader")
PEERS = ("spdl", "nodes")


def ratios(races: Mapping[str, Saved], workloads: Sequence[str], ours: str, rivals: Sequence[str]) -> dict[str, Ratio]:
    """Against the fastest of `rivals`, on each workload where all of them ran."""
    found = {}
    for workload in workloads:
        speeds = races[workload]["speeds"] if workload in races else {}
        if all(name in speeds for name in (ours, *rivals)):
            found[workload] = paired_ratio(speeds[ours], max((speeds[name] for name in rivals), key=geometric_mean))
    return found


def speed_outcomes(races: Mapping[str, Saved]) -> Iterator[Outcome]:
    def judge(target: str, workloads: Sequence[str], ours: str, rivals: Sequence[str], **limits: float) -> Outcome:
        found = ratios(races, workloads, ours, rivals)
        return _judge(target, found, absent(workloads, found), **limits) if found else Outcome(target)

    yield judge(
        "`loader` against the grid's best: mean 0.97x, none under 0.90x",
        WORKLOADS,
        "loader",
        ["grid"],
        mean=0.97,
        each=0.9,
    )
    yield judge(
        "Best answer against loadtune's pick: mean 1.5x on six, none slower beyond noise",
        AGAINST_LOADTUNE,
        "best",
        ["loadtune"],
        mean=1.5,
        within_noise=1,
    )
    yield judge(
        "Best answer against the best stock: mean 1.6x on genome, graph, latents, clips",
        HEAVY_HAND_OVER,
        "best",
        STOCK,
        mean=1.6,
    )
    clips = judge("clips against the best stock: 1.5x, on process workers", ["clips"], "best", STOCK, each=1.5)
    if clips.holds and "pooled worker" not in (setting := races["clips"]["settings"]["best"]):
        clips = Outcome(clips.target, f"{clips.measured}, but with {setting}", False)
    yield clips
    yield judge(
        "Best answer against the best stock: none slower beyond noise", WORKLOADS, "best", STOCK, within_noise=1
    )
    yield judge(
        "`--threads` against the faster peer: mean 1x, none under 0.95x",
        AGAINST_PEERS,
        "threads",
        PEERS,
        mean=1,
        each=0.95,
    )
    yield judge(
        "`--threads` against the ceiling: 0.90x on remote, graph, latents",
        NEAR_CEILING,
        "threads",
        ["ceiling"],
        each=0.9,
    )


def _judge(
    target: str,
    found: Mapping[str, Ratio],
    lacking: tuple[str, ...],
    mean: float = 0,
    each: float = 0,
    within_noise: float = 0,
) -> Outcome:
    overall = geometric_mean(ratio.value for ratio in found.values())
    lowest = min(found, key=lambda name: found[name].value)
    slower = [name for name, ratio in found.items() if ratio.high < within_noise]
    words = [f"mean {overall:.3f}x"] if mean else []
    words.append(f"{'lowest ' if len(found) > 1 else ''}{found[lowest].value:.3f}x ({lowest})")
    if slower:
        words.append(f"slower beyond noise: {', '.join(slower)}")
    return Outcome(target, "; ".join(words), overall >= mean and found[lowest].value >= each and not slower, lacking)
