from benchmarks.gpu_check import main


def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert main(lambda: None) == 1
    assert "no CUDA device" in capsys.readouterr().out


def test_on_a_simulated_gpu_every_part_runs_within_eight_minutes_and_one_failure_fails_it(capsys):
    def run(arguments, seconds):
        limits.append(seconds)
        return int(arguments[0] == failing)

    for failing, code in ((None, 0), ("pytest", 1)):  # noqa: B007
        limits = []
        assert main(lambda: "Simulated GPU", run) == code
        assert (len(limits), sum(limits) < 480) == (3, True)
    assert "gpu-check on Simulated GPU\n  probe: passed in 0 s\n  CUDA tests: FAILED" in capsys.readouterr().out
