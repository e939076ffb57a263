"""What a search costs, and how well its promises and forecasts hold."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean, median

from autotune.units import MB, format_size
from benchmarks.arithmetic import paired_ratio
from benchmarks.parts.commands import SCRIPTS
from benchmarks.parts.restraint import CANNOT_GAIN
from benchmarks.plan import WORKLOADS
from benchmarks.reporting.markdown import Row, Table
from benchmarks.reporting.means import ratio_table
from benchmarks.store import Saved, Store

_NO_GAIN = {"ratio": 1, "low": 1, "high": 1}


def search_tables(store: Store) -> Iterator[Table]:
    ours, theirs = store.load_all("search", WORKLOADS), store.load_all("loadtune", WORKLOADS)
    columns = {
        title: {name: ours[name][key] / theirs[name][key] for name in ours if name in theirs}
        for title, key in (("Time", "seconds"), ("Peak memory", "peak_bytes"))
    }
    yield ratio_table("The search's cost / loadtune's", columns)
    header = ["Workload", "loadtune", "autotune", "of which data checks", "autotune --threads"]
    yield "The tuners' time and peak memory, without loader workers", header, _costs(store)
    yield "Promised gains", ["Answer", "Promised", "Re-timed"], _promises(store)
    yield "Whole trainings under a searched profile", ["Script", "Promised", "Timed", "Loss"], _commands(store)
    yield "Peak memory in MB", ["Workload", "Setting", "Forecast", "Measured"], _forecasts(store)
    yield "Restraint", ["Case", "Measured"], _restraint(store)
    yield _simulated(store)
    yield "The simulation's error on this machine's grid", ["Workload", "Median", "Worst"], _calibration(store)


def _costs(store: Store) -> Iterator[Row]:
    for name in WORKLOADS:
        runs = [store.load(part, name) for part in ("loadtune", "search", "threads")]
        cells = [f"{run['seconds']:.0f} s, {format_size(run['peak_bytes'])}" if run else "" for run in runs]
        checks = runs[1] and runs[1]["profile"]["evidence"].get("check_seconds")
        yield [name, *cells[:2], f"{checks:.1f} s" if checks else "", cells[2]]


def _promise(gain: Saved) -> str:
    return f"{gain['ratio']:.2f}x ({gain['low']:.2f} to {gain['high']:.2f})"


def _promises(store: Store) -> Iterator[Row]:
    for name, saved in store.load_all("promises", WORKLOADS).items():
        for key, gain in saved["promised"].items():
            retimed = paired_ratio(saved["speeds"][key], saved["speeds"]["default"])
            yield [f"{name} `{key}`", _promise(gain), f"{retimed.value:.2f}x"]


def _commands(store: Store) -> Iterator[Row]:
    for script, saved in store.load_all("commands", SCRIPTS).items():
        evidence, runs = saved["profile"]["evidence"], saved["runs"]
        gain = evidence.get("pipeline", evidence["loader"]).get("gain", _NO_GAIN)
        pairs = zip(runs["plain"], runs["run"], strict=True)
        timed = geometric_mean(plain["seconds"] / run["seconds"] for plain, run in pairs)
        is_same = len({run["loss"] for run in runs["plain"] + runs["run"]}) == 1
        yield [script, _promise(gain), f"{timed:.2f}x", "the same" if is_same else "differs"]


def _forecasts(store: Store) -> Iterator[Row]:
    for name, saved in store.load_all("forecast", WORKLOADS).items():
        for answer in saved["answers"].values():
            yield [name, answer["setting"], *(f"{answer[key] / MB:.0f}" for key in ("forecast_bytes", "peak_bytes"))]


def _restraint(store: Store) -> Iterator[Row]:
    if saved := store.load("slow-step", "slow_step"):
        verdict = saved["profile"]["evidence"]["verdict"]
        yield ["Steps of 2 s, nothing to gain", f"`{verdict}` after {saved['steps']} steps, {saved['seconds']:.0f} s"]
    for name, saved in store.load_all("false-gains", CANNOT_GAIN).items():
        yield [
            f"Gains claimed on {name}, which has none",
            f"{saved['verdicts'].count('faster')} in {len(saved['verdicts'])}",
        ]
    if saved := store.load("scale", "photos"):
        time, memory = (
            geometric_mean(large[key] / small[key] for large, small in zip(saved["large"], saved["small"], strict=True))
            for key in ("seconds", "peak_bytes")
        )
        yield ["Searching ten times the data", f"time {time:.2f}x, memory {memory:.2f}x"]
    if saved := store.load("overhead", "plain"):
        pairs = list(zip(saved["runs"]["plain"], saved["runs"]["run"], strict=True))
        step = median(run["seconds"] / plain["seconds"] for plain, run in pairs) - 1
        start = median(
            run["wall_seconds"] - run["seconds"] - plain["wall_seconds"] + plain["seconds"] for plain, run in pairs
        )
        yield ["`run --profile` with the script's own settings", f"{step:+.1%} on 10 ms steps, {start:+.2f} s at start"]


def _simulated(store: Store) -> Table:
    runs = (store.load("simulate", "machines") or {"runs": []})["runs"]
    groups: dict[tuple[str, str], list[Saved]] = {}
    for run in sorted(runs, key=lambda run: not run["held_out"]):
        groups.setdefault(("held out" if run["held_out"] else "developed on", run["proposers"]), []).append(run)
    rows = [
        [
            *names,
            f"{geometric_mean(run['share'] for run in group):.1%}",
            f"{min(run['share'] for run in group):.0%}",
            f"{fmean(run['trials'] for run in group):.1f}",
        ]
        for names, group in groups.items()
    ]
    return "Simulated: share of the optimum", ["Kinds", "Proposals", "Mean", "Worst run", "Settings timed"], rows


def _calibration(store: Store) -> Iterator[Row]:
    for name, saved in store.load_all("calibrate", WORKLOADS).items():
        if errors := [abs(ratio - 1) for ratio in saved["ratios"].values()]:
            yield [name, f"{median(errors):.0%}", f"{max(errors):.0%}"]
