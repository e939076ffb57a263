import pytest

from benchmarks.gpu_check import CLAIM, main, parts
from benchmarks.jobs.queued import idle_share

PARTS = {part.name: part for part in parts("")}
WAITED = 'The GPU waited for data {}.\n{{"idle": 0.41, "late_idle": 1e-05}}\n'


@pytest.fixture(autouse=True)
def no_skip_is_allowed(monkeypatch):
    monkeypatch.delenv("ALLOW_SKIP", raising=False)


def simulated(odd_one=None, answer=None):
    """A GPU on which all goes well, but for one part."""

    def run(arguments, _seconds):
        part = next((one for one in PARTS.values() if one.arguments == arguments), PARTS["search"])
        if part.name == odd_one:
            return answer
        if part.must_gain:
            return 0, WAITED.format("70% of the time, and now 2%") + CLAIM
        return 0, WAITED.format("40% of the time")

    return lambda: "Simulated GPU", run


def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert main(lambda: None) == 1
    assert "no CUDA device" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("part", "answer", "fault"),
    [
        ("tests", (1, ""), "exit code 1"),
        ("tests", (0, "9 passed, 2 skipped"), "tests were skipped"),
        ("graph", (0, ""), "no gain"),
        ("amp", (0, f"back to your settings: {CLAIM}"), "autotune went back"),
        ("gpu-bound", (0, CLAIM), "a false gain"),
        ("watch-2", (0, ""), "an idle share is missing"),
        ("watch-50", (0, WAITED.format("44% of the time")), "autotune says that the GPU idled 44%"),
        ("queued-0", (0, WAITED.format("0% of the time, and now 3%") + CLAIM), "autotune says that the GPU idled 3%"),
    ],
)
def test_on_a_simulated_gpu_each_fault_fails_it(capsys, part, answer, fault):
    assert main(*simulated(part, answer)) == 1
    report = capsys.readouterr().out
    assert (report.count("FAILED"), f"{part}: FAILED: {fault}" in report) == (1, True)


@pytest.mark.parametrize(("allowed", "code"), [("", 1), ("probe", 1), ("probe,search", 0), ("serch", 2)])
def test_a_missing_package_fails_it_unless_the_skip_is_allowed_by_name(monkeypatch, allowed, code):
    monkeypatch.setenv("ALLOW_SKIP", allowed)
    assert main(*simulated(), has=lambda name: name != "optuna") == code


def test_skipping_everything_is_no_pass(monkeypatch):
    monkeypatch.setenv("ALLOW_SKIP", " ".join(PARTS))
    assert main(*simulated(), has=lambda name: name == "torch") == 1


def test_kernels_that_overlap_are_busy_once():
    busy = [(8, 10), (0, 4), (1, 2), (3, 6)]
    assert (idle_share(busy, 0, 10), idle_share(busy, 5, 10), idle_share(busy, 7, 10)) == (0.2, 0.4, 1 / 3)
