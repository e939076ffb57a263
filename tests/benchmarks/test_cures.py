"""The table of cures, with made-up timings in place of the jobs."""

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main

ENDS = {("--no-cache",): [6, 12], (): [6, 8, 10], None: [3, 4, 5], ("--cache",): [4, 5, 6.25]}


def table(monkeypatch, changed=None):
    def run(_name, _variant, options=None):
        digests = list(range(len(ENDS[options])))
        digests[-1] += options == changed
        return {"ends": ENDS[options], "digests": digests}

    monkeypatch.setattr("benchmarks.parts.cures._run", run)
    return CliRunner().invoke(main, ["cures", "-w", "flac,hdf5"], catch_exceptions=False)


def test_the_shares_count_the_whole_job(monkeypatch):
    assert "| geometric mean of these 2 | 5.00 | 0.50 | 0.80 | 3.00 |" in table(monkeypatch).output


@pytest.mark.parametrize("changed", [(), ("--cache",), ("--no-cache",)])
def test_a_job_whose_batches_differ_gets_no_figure(monkeypatch, changed):
    result = table(monkeypatch, changed)
    assert (result.exit_code, "changed the batches" in result.output, "| flac" in result.output) == (1, True, False)
