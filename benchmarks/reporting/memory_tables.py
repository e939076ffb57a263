"""The RAM cache, and leaks over a long run."""

from collections.abc import Iterator

from autotune.units import MB
from benchmarks.arithmetic import growth, paired_ratio
from benchmarks.reporting.markdown import Row, Table
from benchmarks.store import Store


def memory_tables(store: Store) -> Iterator[Table]:
    yield "shards with `--cache`", ["Figure", "Measured"], _cache(store)
    if saved := store.load("soak", "ragged"):
        rows = []
        for name, readings in saved["readings"].items():
            early, late = growth([reading["bytes"] for reading in readings])
            few, many = growth([reading["descriptors"] for reading in readings])
            rows.append([name, f"{early / MB:.0f} to {late / MB:.0f} MB", f"{few} to {many}"])
        title = f"{saved['batches']:,} batches: peaks of the second and the last quarter"
        yield title, ["Loading", "Memory", "Descriptors"], rows


def _cache(store: Store) -> Iterator[Row]:
    if saved := store.load("cache", "shards"):
        share = paired_ratio(saved["speeds"]["cache"], saved["speeds"]["ceiling"]).value
        yield ["Second epoch / ceiling", f"{share:.2f} with {saved['setting']}"]
    if saved := store.load("cache-copies", "shards"):
        for count, used in saved["used_bytes"].items():
            cost, data = (used["with"] - used["without"]) / MB, saved["dataset_bytes"] / MB
            yield [f"The cache's memory at {count} workers", f"{cost:.0f} MB for {data:.0f} MB of data"]
