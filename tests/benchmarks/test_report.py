"""The tables, with a simulated clock in place of the timings and the search."""

import pytest
from click import ClickException
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.contenders import Contender
from benchmarks.parts.search import Answers


@pytest.fixture
def bench(monkeypatch):
    def speed(workload, contender, seconds, _seed):
        if workload == "broken":
            raise ClickException("It broke.")
        if contender.is_ceiling:
            return 80
        if contender.profile_path:
            return {"graph": 20, "latents": 80}[workload]
        is_lucky = contender.num_workers == 0 and seconds < 1
        return 100 if is_lucky else {0: 5, 3: 10}.get(contender.num_workers, 8)

    def search(_workload, _folder, seed=0):
        return Answers(Contender(), Contender(profile_path="p"), "no_gain" if seed else "faster", 30.0)

    monkeypatch.setattr("benchmarks.racing.CORES", 2)
    monkeypatch.setattr("benchmarks.parts.search.isolated_speed", speed)
    monkeypatch.setattr("benchmarks.parts.search.search", search)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_the_answers_are_held_against_the_grids_true_best_and_not_its_lucky_one(bench):
    output = bench("--quick").output
    assert "| graph | 0.50 (0.50 to 0.50) | 2.00 (2.00 to 2.00) | 0.25 | 30.00 | 3 workers, prefetch 2" in output
    assert "| geometric mean of these 2 | 0.50 | 4.00 | 0.50 | 30.00 |" in output


def test_a_workload_that_fails_is_named_and_does_not_stop_the_rest(bench):
    result = bench("search", "-w", "broken,graph")
    assert (result.exit_code, "| graph |" in result.output, "above: broken" in result.output) == (1, True, True)


def test_false_gains_are_counted(bench):
    assert "| behind | 1 in 3 | 1 faster, 2 no_gain |" in bench("false-gains", "--searches", "3").output
