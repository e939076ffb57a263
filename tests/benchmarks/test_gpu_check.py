from benchmarks.gpu_check import main


def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert main(lambda: None) == 1
    assert "no CUDA device" in capsys.readouterr().out


def simulated(failing=None, claims_for=("input-bound", "amp", "nccl", "compiled")):
    def run(arguments, _seconds):
        return int(arguments[0] == failing), "9 ms a batch before" * bool(set(claims_for) & set(arguments))

    return lambda: "Simulated GPU", run


def test_on_a_simulated_gpu_a_failure_a_missing_gain_or_a_false_one_fails_it(capsys):
    assert main(*simulated()) == 0
    assert main(*simulated("pytest")) == 1
    assert "gpu-check on Simulated GPU\n  probe: passed in 0 s\n  CUDA tests: FAILED" in capsys.readouterr().out
    assert main(*simulated(claims_for=())) == 1
    assert main(*simulated(claims_for=("run",))) == 1
    assert "gpu-bound: FAILED" in capsys.readouterr().out


def test_a_missing_package_skips_only_the_parts_that_need_it(capsys):
    assert main(*simulated(), has=lambda name: name != "optuna") == 0
    report = capsys.readouterr().out
    assert (report.count("skipped, for lack of optuna"), report.count("passed")) == (1, 9)
