import pytest
from click.testing import CliRunner

from autotune.errors import AutotuneError
from benchmarks import __main__ as bench
from benchmarks.plan import WORKLOADS
from benchmarks.reporting.speed_tables import STOCK
from benchmarks.store import Store
from benchmarks.version import code_version


@pytest.fixture
def save(tmp_path):
    store = Store(tmp_path / code_version())
    return lambda part, name, **result: store.keep(part, name, lambda: result)


@pytest.fixture
def report(tmp_path):
    return lambda: CliRunner().invoke(bench.main, ["report", "--out", str(tmp_path)], catch_exceptions=False).output


def raced(**changes):
    speeds = {**dict.fromkeys([*STOCK, "loadtune"], 10), "best": 10, "ceiling": 90, **changes}
    return {"settings": {}, "speeds": {name: [speed, speed] for name, speed in speeds.items()}}


def test_the_mean_of_all_workloads_leads_and_the_chart_is_drawn(save, report, tmp_path):
    for name in WORKLOADS:
        save("race", name, **raced(best=10 * 2 ** len(WORKLOADS) if name == "graph" else 10))
    first_row = next(line for line in report().splitlines() if line.startswith("| **"))
    assert first_row == f"| **all {len(WORKLOADS)}** | **2.00** | **2.00** | **2.00** | **1.00** | **1.00** |"
    assert ">graph<" in (tmp_path / "benchmarks.svg").read_text(encoding="utf-8")


def test_a_mean_of_some_workloads_says_so_and_the_best_stock_is_the_fastest_of_them(save, report):
    save("race", "graph", **raced(best=40, loader=20))
    assert "| 2.00 (only 1 measured) | 4.00 (only 1 measured) |" in report()


def test_whole_jobs_count_each_tuners_time(save, report):
    save("race", "graph", **raced(best=20))
    save("loadtune", "graph", seconds=30, peak_bytes=1)
    save("search", "graph", seconds=120, peak_bytes=1, profile={"evidence": {}})
    speeds = {"plain": 5, "stock": 5, "first": 15, "second": 15}
    save("live", "graph", **{run: {"speed": speed, "said": ""} for run, speed in speeds.items()})
    # A minute's job takes loadtune 30 + 60 s, against 120 + 60 s, 120 + 30 s and 20 s.
    assert "| graph | 0.50 | 0.88 | 0.98 | 0.60 | 1.50 | 1.89 | 4.50 | 3.15 | 3.02 |" in report()


def test_the_smaller_parts_print_their_figures(save, report):
    save("false-gains", "one_lane", verdicts=["faster", "no_gain", "no_gain"])
    used = {"8": {"with": 1100e6, "without": 1000e6}}
    save("cache-copies", "shards", dataset_bytes=90e6, used_bytes=used)
    readings = [{"bytes": 1e6 * number, "descriptors": number} for number in range(8)]
    save("soak", "ragged", batches=8, readings={"threads": readings})
    output = report()
    assert all(text in output for text in ("| 1 in 3 |", "100 MB for 90 MB", "| threads | 3 to 7 MB | 3 to 7 |"))
    assert "Batches per second" not in output


def test_results_of_other_code_are_not_printed(save, report, monkeypatch):
    save("false-gains", "one_lane", verdicts=["faster"])
    monkeypatch.setattr(bench, "code_version", lambda: "other")
    assert "1 in 1" not in report()
    assert "Nothing has been measured" in report()


def test_the_version_follows_the_measured_source_and_torch(tmp_path, monkeypatch):
    def after_writing(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return code_version(tmp_path)

    versions = [after_writing("autotune/a.py", "1"), after_writing("autotune/a.py", "2")]
    versions.append(after_writing("benchmarks/parts/b.py", ""))
    assert after_writing("benchmarks/reporting/c.py", "") == versions[-1]
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0")
    assert len({*versions, code_version(tmp_path)}) == 4


def test_a_result_is_reused_until_its_inputs_change_or_a_fresh_one_is_asked_for(tmp_path):
    def kept(value, inputs, fresh=False):
        return Store(tmp_path, fresh).keep("grid", "graph", lambda: {"value": value}, inputs)["value"]

    assert [kept(1, (0,)), kept(2, (0,)), kept(3, (1,)), kept(4, (1,), fresh=True)] == [1, 1, 3, 4]


def test_a_failed_measurement_leaves_no_old_figure(tmp_path):
    store = Store(tmp_path, fresh=True)
    store.keep("race", "graph", dict)
    with pytest.raises(AutotuneError, match="Run that part first"):
        store.keep("race", "graph", lambda: store.need("search", "graph"))
    assert store.load("race", "graph") is None
