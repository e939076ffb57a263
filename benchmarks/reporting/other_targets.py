"""The targets for the search's cost and honesty, and for memory."""

from collections.abc import Iterator
from statistics import geometric_mean, median

from autotune.units import MB
from benchmarks.arithmetic import growth, paired_ratio
from benchmarks.plan import AGAINST_LOADTUNE, WITH_PROMISES, WORKLOADS, Plan
from benchmarks.reporting.outcome import Outcome, absent
from benchmarks.store import Saved, Store


def saved_for(store: Store, part: str) -> dict[str, Saved]:
    return {name: saved for name in WORKLOADS if (saved := store.load(part, name))}


def other_outcomes(store: Store) -> Iterator[Outcome]:
    searches = saved_for(store, "search")
    yield total_search_time(searches, saved_for(store, "loadtune"))
    yield longest_search(searches)
    yield slow_step(store.load("slow-step", "slow_step"))
    yield false_gains(store.load("false-gains", "fed"))
    yield promises(saved_for(store, "promises"))
    yield scale(store.load("scale", "photos"))
    yield cache_speed(store.load("cache", "shards"))
    yield cache_copies(store.load("cache-copies", "shards"))
    yield soak(store.load("soak", "ragged"))


def total_search_time(ours: dict[str, Saved], theirs: dict[str, Saved]) -> Outcome:
    target = "Search time: 0.75x loadtune's in total, wherever both ran"
    if not (both := [name for name in ours if name in theirs]):
        return Outcome(target)
    mine, other = (sum(side[name]["seconds"] for name in both) for side in (ours, theirs))
    measured = f"{mine / other:.2f}x: {mine:.0f} s against {other:.0f} s on {len(both)}"
    return Outcome(target, measured, mine <= 0.75 * other, absent(AGAINST_LOADTUNE, both))


def longest_search(searches: dict[str, Saved]) -> Outcome:
    target = "Search time: none over 60 s"
    if not searches:
        return Outcome(target)
    seconds, name = max((saved["seconds"], name) for name, saved in searches.items())
    return Outcome(target, f"longest {seconds:.1f} s ({name})", seconds <= 60, absent(WORKLOADS, searches))


def slow_step(saved: Saved | None) -> Outcome:
    target = "Nothing to gain: a verdict within 12 steps of 2 s"
    if saved is None:
        return Outcome(target)
    verdict = saved["profile"]["evidence"]["verdict"]
    holds = saved["steps"] <= 12 and verdict in ("at_ceiling", "no_gain")
    return Outcome(target, f"`{verdict}` after {saved['steps']} steps, {saved['seconds']:.0f} s", holds)


def false_gains(saved: Saved | None) -> Outcome:
    target = "False gains: at most 1 in 20 searches"
    if saved is None:
        return Outcome(target)
    wrong, runs = saved["verdicts"].count("faster"), len(saved["verdicts"])
    return Outcome(target, f"{wrong} in {runs}", 20 * wrong <= runs, ("20 searches",) if runs < 20 else ())


def retimed_promises(saved: dict[str, Saved]) -> list[tuple[str, Saved, float]]:
    return [
        (f"{name} `{key}`", gain, paired_ratio(each["speeds"][key], each["speeds"]["default"]).value)
        for name, each in saved.items()
        for key, gain in each["promised"].items()
    ]


def promises(saved: dict[str, Saved]) -> Outcome:
    target = "Promised gain: a long re-timing is inside the interval 9 times in 10; median interval ±10%"
    if not (rows := retimed_promises(saved)):
        return Outcome(target)
    inside = sum(gain["low"] <= retimed <= gain["high"] for _, gain, retimed in rows)
    width = median((gain["high"] - gain["low"]) / 2 / gain["ratio"] for _, gain, _ in rows)
    seconds = min(each["seconds_each"] for each in saved.values())
    measured = f"{inside} of {len(rows)}, at {seconds:g} s a side; ±{width:.1%}"
    return Outcome(target, measured, 10 * inside >= 9 * len(rows) and width <= 0.1, absent(WITH_PROMISES, saved))


def scale(saved: Saved | None) -> Outcome:
    target = "Ten times the dataset: search time and the tuner's memory within 1.2x"
    if saved is None:
        return Outcome(target)
    time, memory = (
        geometric_mean(large[key] / small[key] for large, small in zip(saved["large"], saved["small"], strict=True))
        for key in ("seconds", "peak_bytes")
    )
    return Outcome(target, f"time {time:.2f}x, memory {memory:.2f}x", max(time, memory) <= 1.2)


def cache_speed(saved: Saved | None) -> Outcome:
    target = "shards with `--cache`: 0.90x the ceiling in the second epoch"
    if saved is None:
        return Outcome(target)
    share = paired_ratio(saved["speeds"]["cache"], saved["speeds"]["ceiling"]).value
    return Outcome(target, f"{share:.3f}x with {saved['setting']}", share >= 0.9)


def cache_copies(saved: Saved | None) -> Outcome:
    target = "From 2 to 8 workers: no second copy of the cache (it grows by under half the data)"
    if saved is None:
        return Outcome(target)
    few, many = (saved["used_bytes"][count]["with"] - saved["used_bytes"][count]["without"] for count in ("2", "8"))
    measured = f"it costs {few / MB:.0f} MB, then {many / MB:.0f} MB, for {saved['dataset_bytes'] / MB:.0f} MB of data"
    return Outcome(target, measured, many - few < saved["dataset_bytes"] / 2)


def soak(saved: Saved | None) -> Outcome:
    target = "20,000 batches: memory within 2% and descriptors within 4, from the second quarter to the last"
    if saved is None:
        return Outcome(target)
    words, holds = [], True
    for name, readings in saved["readings"].items():
        early, late = growth([reading["bytes"] for reading in readings])
        # A batch in flight holds a descriptor or two.
        few, many = growth([reading["descriptors"] for reading in readings])
        words.append(f"{name}: {early / MB:.0f} to {late / MB:.0f} MB, {few} to {many} descriptors")
        holds = holds and late <= 1.02 * early and many <= few + 4
    short = saved["batches"] < Plan.soak_batches
    return Outcome(target, "; ".join(words), holds, ("the full length",) if short else ())
