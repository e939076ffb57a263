"""Which loaders may be given torch's own workers, going by what the checks saw."""

import functools
import random
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from autotune import Profile, wrap
from autotune.guess.stock import why_unsafe_on_stock
from tests.datasets import Numbers

pytestmark = pytest.mark.filterwarnings("ignore:autotune")


class Records(Numbers):
    file = None

    def __init__(self, read, **attributes):
        vars(self).update(attributes, read=read, length=24)

    def __getitem__(self, index):
        return self.read(self, index)


def seek(self, index):
    self.file.seek(index)
    return self.file.read(1)[0]


def open_on_first_use(self, index):
    if self.file is None:
        self.file = open(self.path, "rb")  # noqa: SIM115
    return seek(self, index)


def note(self, index):
    self.seen.append(index)
    return index


def objection(dataset, each_batch=lambda number: None, workers=2, **options):
    loader = wrap(DataLoader(dataset, None, **options), Profile(loader={"num_workers": workers}))
    for number, _ in enumerate(loader):
        each_batch(number)
    finding = why_unsafe_on_stock(loader.timeout.record.tuner.known.evidence)
    return finding and finding.kind


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(24)))
    return tmp_path / "records"


def test_global_draws_a_memo_and_a_handle_opened_on_first_use_are_safe(path):
    memo = functools.cache(lambda index: index % 3)
    assert objection(Records(lambda _, index: memo(index) + random.random())) is None
    dataset = Records(open_on_first_use, path=path)
    assert objection(dataset) is None
    dataset.file.close()


def test_a_file_that_was_open_beforehand_would_share_its_position(path):
    with path.open("rb") as file:
        assert objection(Records(seek, file=file)) == "shared_handle"


def test_the_datasets_own_generator_would_be_copied():
    assert objection(Records(lambda self, _: self.rng.random(), rng=np.random.default_rng(0))) == "copied_generator"


def test_what_loading_notes_would_be_lost():
    assert objection(Records(note, seen=[])) == "loading_writes"


def count(self, index):
    self.loads += 1
    return index


@pytest.mark.parametrize(
    "read",
    [
        count,
        lambda self, index: setattr(self, "position", index) or index,
        lambda self, index: self.visited.setdefault(index, True),
    ],
    ids=["a count", "a position", "a flag for each sample"],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_what_the_loop_could_read_of_the_datasets_attributes_would_be_lost(read, workers):
    assert objection(Records(read, loads=0, position=0, visited={}), workers=workers) == "loading_writes"


def test_a_packages_transform_may_keep_notes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("site-packages"))
    transform = import_module("installed_transform").Scale()
    assert objection(Records(lambda self, index: self.transform(index), transform=transform)) is None


def test_a_fault_is_named_before_a_doubt():
    assert objection(Records(note, seen=[]), worker_init_fn=print) == "loading_writes"


def test_a_change_in_mid_epoch_would_be_missed():
    dataset = Records(lambda self, _: self.level, level=0)
    assert objection(dataset, lambda number: setattr(dataset, "level", number // 12)) == "dataset_changed"


class Resumable:
    position = 0

    def __iter__(self):
        for self.position in range(24):
            yield self.position


class Reversing:
    def __iter__(self):
        self.order = list(reversed(range(24)))
        yield from self.order


def test_a_samplers_saved_position_would_run_ahead():
    assert objection(Numbers(24), sampler=Resumable()) == "sampler_keeps_position"
    assert objection(Numbers(24), sampler=Reversing()) is None


def test_a_worker_init_fn_would_begin_to_run():
    assert objection(Numbers(24), worker_init_fn=print) == "init_for_other_count"
