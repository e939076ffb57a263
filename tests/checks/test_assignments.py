"""Scripts that change their dataset only in a late epoch, and harmless ones that look alike."""

import runpy

import pytest

from autotune.search.checks import assignments
from tests.checks.kinds import PERSISTENT, WORKERS

SCRIPT = """
class Config:
    size = 32
FLIPS, WEIGHTS = True, {{"a": 1}}
class Pictures:
    def __init__(self):
        self.mosaic, self.labels, self.name, self.file = True, [0] * 16, "", None
        self.index()
    def index(self):
        for step in range(16):
            self.labels[step] = step
    def close_mosaic(self):
        self.mosaic = False
    def __len__(self):
        return 16
    def __getitem__(self, index):
        self.file = self.file or "open"
        return self.labels[index] + self.mosaic + Config.size + FLIPS + WEIGHTS["a"]
dataset = Pictures()
if __name__ == "__main__":
{}
"""
LATE = "for epoch in range(99):\n  if epoch == 90:\n   "
CHANGES = {
    "dataset.mosaic": LATE + "dataset.mosaic = False",
    "self.mosaic": LATE + "dataset.close_mosaic()",
    "Config.size": "while step < 9999:\n  Config.size += step // 5000",
    "FLIPS": LATE + "FLIPS = False",
    "WEIGHTS": "def reweigh():\n  WEIGHTS['a'] = 2\n " + LATE + "reweigh()",
    "trainer.data.labels": "class Hook:\n  def on_train_epoch_end(self, trainer):\n   trainer.data.labels[0] = 1",
}
HARMLESS = [
    "dataset.mosaic = False\n " + LATE + "print(dataset[0])",
    "for index in range(16):\n  dataset.labels[index] = 0",
    LATE + "dataset.name = 'late'",
    "class Model:\n  def training_step(self):\n   self.labels = FLIPS = 1",
]


@pytest.fixture
def dataset_of(tmp_path, monkeypatch):
    def make(loop):
        (script := tmp_path / "train.py").write_text(SCRIPT.format(f" {loop}"))
        monkeypatch.setattr(assignments, "_users_files", lambda: [str(script)])
        return runpy.run_path(str(script))["dataset"]

    return make


@pytest.mark.parametrize("target", CHANGES)
def test_a_change_in_a_late_epoch_rules_out_only_persistence(check, dataset_of, target):
    dataset = dataset_of(CHANGES[target])
    assert f"may assign to {target} at train.py:" in check(dataset, PERSISTENT).cause
    assert check(dataset, WORKERS) is None


@pytest.mark.parametrize("loop", HARMLESS)
def test_other_assignments_leave_workers_persistent(check, dataset_of, loop):
    assert check(dataset_of(loop), PERSISTENT) is None
