"""A script that checks its epochs' samples must not cost a stream its workers."""

import sys

import pytest

from autotune.findings.finding import Finding
from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor
from autotune.search.launch.target import command_target
from autotune.search.study.loaders import Loaders
from autotune.search.study.options import Options
from autotune.tuning.measure import TrialFailed, Window
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings
from tests.search.test_search import REMOTE
from tests.simulation.measure import SimulatedMeasure

SCRIPT = """import torch
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 64, info.num_workers) if info else range(64))
weight, loader = torch.ones(1, requires_grad=True), torch.utils.data.DataLoader(Stream(), 4)
while True:
    seen = []
    for batch in loader:
        seen += batch.tolist()
        weight.sum().backward()
    assert sorted(seen) == list(range(64))
"""


@pytest.mark.usefixtures("forked")
def test_settings_then_change_only_between_epochs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = Launcher(command_target([sys.executable, "train.py"], None), None, Watch(None, 0))
    supervisor = Supervisor(launcher)
    try:
        supervisor.turn_to("", whole_epochs=True)
        assert supervisor.launch().keeps_epochs_whole
        for workers in (2, 0, 2):
            window = Window(settings=Settings().updated(num_workers=workers), warm=2, batches=8)
            assert supervisor.time(window).batches == 8
        assert supervisor.launches == 1
    finally:
        launcher.close()


class Counting(SimulatedMeasure):
    """Its script fails under workers, on a cut epoch or on any."""

    fails_on_whole_epochs = False

    def turn_to(self, why, whole_epochs):
        self.facts = SimulatedMeasure(self.costs, 0, is_stream=True, keeps_epochs_whole=whole_epochs).facts

    def time(self, window):
        if window.settings.processes and (self.fails_on_whole_epochs or not self.facts.keeps_epochs_whole):
            raise TrialFailed(Finding("crashed", error="AssertionError"))
        return super().time(window)


@pytest.mark.parametrize("fails_on_whole_epochs", [False, True])
def test_a_crash_is_held_against_a_streams_workers_only_if_its_epochs_were_whole(fails_on_whole_epochs):
    measure = Counting(REMOTE, 0, is_stream=True)
    measure.fails_on_whole_epochs = fails_on_whole_epochs
    loaders = Loaders(measure, lambda ranks: Resources(cores=2, ram_bytes=10**12), Options(), lambda text: None)
    [outcome] = loaders.search(only_one=True)
    assert (outcome.loader.num_workers >= 8) != fails_on_whole_epochs
    assert any("AssertionError" in one.cause for one in outcome.evidence.rejections) == fails_on_whole_epochs
