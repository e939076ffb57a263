import pytest
from click.testing import CliRunner

from autotune.errors import AutotuneError
from benchmarks.__main__ import main
from benchmarks.plan import WORKLOADS
from benchmarks.reporting import other_targets
from benchmarks.reporting.speed_targets import STOCK, speed_outcomes
from benchmarks.store import Store


def raced(setting="2 pooled workers", **changes):
    speeds = {
        **dict.fromkeys([*STOCK, "loadtune"], 10),
        "best": 20,
        "threads": 20,
        "spdl": 19,
        "nodes": 18,
        "ceiling": 21,
    }
    return {"settings": {"best": setting}, "speeds": {name: [x, x] for name, x in {**speeds, **changes}.items()}}


def missed(**changed):
    races = {**dict.fromkeys(WORKLOADS, raced()), **changed}
    return [outcome.target for outcome in speed_outcomes(races) if outcome.status != "met"]


def test_every_speed_target_can_be_met():
    assert missed() == []


@pytest.mark.parametrize(
    ("changed", "target"),
    [
        ({"text": raced(loader=8.9)}, "none under 0.90x"),
        ({"table": raced(loadtune=21)}, "loadtune's pick"),
        ({"audio": raced(default=21)}, "best stock: none slower"),
        ({"clips": raced("no workers, queue 2")}, "on process workers"),
        ({"genome": raced(best=11), "graph": raced(best=11)}, "mean 1.6x"),
        ({"photos": raced(nodes=22)}, "faster peer"),
        ({"remote": raced(ceiling=23)}, "ceiling"),
    ],
)
def test_a_shortfall_misses_its_own_target_alone(changed, target):
    (only,) = missed(**changed)
    assert target in only


def test_a_target_measured_in_part_is_never_called_met():
    assert {outcome.status.split(",")[0] for outcome in speed_outcomes({"graph": raced()})} == {
        "incomplete",
        "not measured",
    }


@pytest.mark.parametrize(("wrong", "holds"), [(1, True), (2, False)])
def test_one_false_gain_in_twenty_is_allowed(wrong, holds):
    assert other_targets.false_gains({"verdicts": ["faster"] * wrong + ["no_gain"] * (20 - wrong)}).holds is holds


@pytest.mark.parametrize(("low", "high", "holds"), [(1.9, 2.1, True), (2.05, 2.2, False), (1.5, 2.6, False)])
def test_a_promise_must_be_both_kept_and_narrow(low, high, holds):
    promised = {"loader": {"ratio": 2.07, "low": low, "high": high}}
    saved = {"promised": promised, "speeds": {"default": [5, 6], "loader": [10, 12]}, "seconds_each": 20}
    assert other_targets.promises({"graph": saved}).holds is holds


@pytest.mark.parametrize(("with_eight", "holds"), [(1110, True), (1200, False)])
def test_the_workers_own_memory_is_not_taken_for_a_second_cache(with_eight, holds):
    used = {"2": {"with": 400, "without": 300}, "8": {"with": with_eight, "without": 1000}}
    assert other_targets.cache_copies({"dataset_bytes": 100, "used_bytes": used}).holds is holds


@pytest.mark.parametrize(("more_bytes", "more_descriptors", "holds"), [(0, 0, True), (5, 0, False), (0, 1, False)])
def test_a_slow_leak_of_either_kind_fails_the_soak(more_bytes, more_descriptors, holds):
    readings = [{"bytes": 1000 + more_bytes * i, "descriptors": 30 + more_descriptors * i} for i in range(40)]
    assert other_targets.soak({"batches": 20_000, "readings": {"threads": readings}}).holds is holds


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


def test_the_report_prints_what_is_saved_and_draws_it(tmp_path):
    Store(tmp_path).keep("race", "graph", raced)
    result = CliRunner().invoke(main, ["report", "--out", str(tmp_path)])
    assert "| graph | 1.00 (1.00 to 1.00) | 2.00 (2.00 to 2.00) |" in result.output
    assert "| False gains: at most 1 in 20 searches |  | not measured |" in result.output
    assert ">graph<" in (tmp_path / "benchmarks.svg").read_text(encoding="utf-8")
