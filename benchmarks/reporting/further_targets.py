"""The targets for commands, the memory forecast, the data checks and the simulation."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean, median

from autotune.units import MB
from benchmarks.parts.commands import SCRIPTS
from benchmarks.plan import LARGE_BATCHES, WORKLOADS
from benchmarks.reporting.other_targets import saved_for
from benchmarks.reporting.outcome import Outcome, absent
from benchmarks.simulation.contest import MOST_TRIALS
from benchmarks.store import Saved, Store


def further_outcomes(store: Store) -> Iterator[Outcome]:
    yield _commands(store)
    yield _overhead(store.load("overhead", "plain"))
    yield _forecast(store)
    yield _checks(saved_for(store, "search"))
    yield _simulated(store.load("simulate", "machines"))
    yield _calibrated(saved_for(store, "calibrate"))


def _whole_runs(store: Store) -> Iterator[tuple[str, Saved, float, bool]]:
    for script in SCRIPTS:
        if saved := store.load("commands", script):
            evidence, runs = saved["profile"]["evidence"], saved["runs"]
            gain = evidence.get("pipeline", evidence["loader"]).get("gain", {"ratio": 1, "low": 1, "high": 1})
            pairs = zip(runs["plain"], runs["run"], strict=True)
            real = geometric_mean(plain["seconds"] / run["seconds"] for plain, run in pairs)
            yield script, gain, real, len({run["loss"] for run in runs["plain"] + runs["run"]}) == 1


def _commands(store: Store) -> Outcome:
    target = "Whole trainings under `autotune run`: the promised gain, within its interval or 10%, and the same loss"
    if not (rows := list(_whole_runs(store))):
        return Outcome(target)
    holds = all(
        same and (gain["low"] <= real <= gain["high"] or abs(real / gain["ratio"] - 1) <= 0.1)
        for _, gain, real, same in rows
    )
    words = [
        f"{script} {real:.2f}x for {gain['ratio']:.2f}x{'' if same else ', other loss'}"
        for script, gain, real, same in rows
    ]
    return Outcome(target, "; ".join(words), holds, absent(SCRIPTS, (row[0] for row in rows)))


def _overhead(saved: Saved | None) -> Outcome:
    target = "`autotune run` with the script's own settings: under 1% a step and 0.5 s at start"
    if saved is None:
        return Outcome(target)
    pairs = list(zip(saved["runs"]["plain"], saved["runs"]["run"], strict=True))
    step = median(run["seconds"] / plain["seconds"] for plain, run in pairs) - 1
    start = median(
        run["wall_seconds"] - run["seconds"] - plain["wall_seconds"] + plain["seconds"] for plain, run in pairs
    )
    return Outcome(target, f"{step:+.1%} on 10 ms steps, {start:+.2f} s", step < 0.01 and start < 0.5)


def forecast_rows(store: Store) -> Iterator[list[str]]:
    for name, saved in saved_for(store, "forecast").items():
        for answer in saved["answers"].values():
            yield [name, answer["setting"], *(f"{answer[key] / MB:.0f}" for key in ("forecast_bytes", "peak_bytes"))]


def _forecast(store: Store) -> Outcome:
    target = "Forecast peak memory: within 25% of the measured, and at most 10% under"
    saved = saved_for(store, "forecast")
    ratios = [one["forecast_bytes"] / one["peak_bytes"] for each in saved.values() for one in each["answers"].values()]
    if not ratios:
        return Outcome(target)
    holds = min(ratios) >= 0.9 and max(ratios) <= 1.25
    return Outcome(target, f"{min(ratios):.2f}x to {max(ratios):.2f}x", holds, absent(LARGE_BATCHES, saved))


def _checks(searches: dict[str, Saved]) -> Outcome:
    target = "The data checks add under 20% to a search"
    if not searches:
        return Outcome(target)
    evidences = [saved["profile"]["evidence"] for saved in searches.values()]
    shares = [each["check_seconds"] / (each["search_seconds"] - each["check_seconds"]) for each in evidences]
    return Outcome(
        target, f"median {median(shares):.0%}, most {max(shares):.0%}", max(shares) < 0.2, absent(WORKLOADS, searches)
    )


def _simulated(saved: Saved | None) -> Outcome:
    target = "Simulated 16, 64 and 192 cores: 97% of the optimum in at most 25 trials"
    if saved is None:
        return Outcome(target)
    runs = saved["runs"]
    means = [geometric_mean(run["shares"]["autotune"] for run in group) for group in _by_machine(runs).values()]
    worst, trials = min(run["shares"]["autotune"] for run in runs), max(run["trials"] for run in runs)
    measured = (
        f"{min(means):.1%} on the worst machine, {worst:.0%} in the worst of {len(runs)} runs; {trials} trials at most"
    )
    return Outcome(target, measured, min(means) >= 0.97 and trials <= MOST_TRIALS)


def _by_machine(runs: list[Saved]) -> dict[int, list[Saved]]:
    return {
        cores: [run for run in runs if run["cores"] == cores] for cores in dict.fromkeys(run["cores"] for run in runs)
    }


def simulation_table(store: Store) -> tuple[list[str], list[list[str]]]:
    runs = (store.load("simulate", "machines") or {"runs": []})["runs"]
    searchers = list(runs[0]["shares"]) if runs else []
    rows = [
        [
            str(cores),
            f"{fmean(run['trials'] for run in group):.1f}",
            *(f"{geometric_mean(run['shares'][searcher] for run in group):.1%}" for searcher in searchers),
        ]
        for cores, group in _by_machine(runs).items()
    ]
    return ["Cores", "Our trials", *searchers], rows


def _calibrated(saved: dict[str, Saved]) -> Outcome:
    target = "The simulation predicts this machine's real grid: median error under 20%"
    if not (errors := [abs(ratio - 1) for each in saved.values() for ratio in each["ratios"].values()]):
        return Outcome(target)
    return Outcome(
        target, f"median {median(errors):.0%}, worst {max(errors):.0%}, of {len(errors)}", median(errors) < 0.2
    )
