"""With stand-ins for a GPU: the meta device, and torch's own functions replaced. tests/cuda has the real ones."""

import threading
import types
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.guess import pickling
from autotune.guess.batch_edits import BatchEdits
from autotune.loading import accelerator, captures, pinned_blocks, pinning
from autotune.loading.assignment import OnDevice
from benchmarks.simulated_gpu import SimulatedGpu
from tests.datasets import assert_same
from tests.guess.forcing import QUEUE, forced, workers
from tests.guess.reading import Reading


@pytest.fixture
def pinned(monkeypatch):
    """Pinning is a copy. The list has the thread of each."""
    threads = []

    def pin(tensor, *_):
        threads.append(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    monkeypatch.setattr(pinning, "training_cuda_device", lambda: 0)
    monkeypatch.setattr("autotune.job.live.pinning_watch._LEAST_PINNED_BYTES", 0)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return threads


class Collator:
    def __init__(self):
        self.model = torch.nn.Linear(1, 1, device="meta")

    def __call__(self, samples):
        return self.model.in_features * samples[0]


def test_a_collator_that_holds_the_model_gets_no_worker():
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(Reading(), collate_fn=Collator()))) == list(range(40))
    assert (outcome.guessed, outcome.kinds) == (0, ["holds_device_tensor"])


def test_a_device_tensor_that_no_walk_found_is_refused_by_the_pickler():
    hidden = [{"row": index} for index in range(100_000)]
    hidden[77_777]["row"] = types.SimpleNamespace(weight=torch.ones(1, device="meta"))
    with pytest.raises(OnDevice):
        pickling.pickled(hidden)


def test_no_worker_opens_a_context_even_where_the_error_is_caught(monkeypatch, tmp_path):
    def on_the_device(_, index):
        try:
            return index < 20 or torch.cuda._lazy_init() is None
        except Exception:
            return False

    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with forced(workers(2)) as outcome:
        assert all(wrap(DataLoader(Reading(on_the_device), None)))
    assert "uses the accelerator" in outcome.findings[0].cause


@pytest.mark.parametrize("settings", [QUEUE, workers(2)])
def test_no_thread_of_ours_pins_while_a_graph_is_captured(monkeypatch, pinned, settings):
    class Graph:
        def capture_begin(self):
            self.first = len(pinned)

        def capture_end(self):
            self.threads = set(pinned[self.first :])

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    captures.follow.cache_clear()
    graph = Graph()
    with forced(settings.updated(pin_memory=True)):
        for step, batch in enumerate(wrap(DataLoader(Reading()))):
            assert batch == step
            if step in (10, 30):
                graph.capture_begin() if step == 10 else graph.capture_end()
    captures.follow.cache_clear()
    assert graph.threads == {threading.main_thread()} < set(pinned)


class Padded:
    """Its own way of pinning drops a part."""

    def __init__(self, samples):
        self.tokens, self.raw = torch.tensor(samples), samples

    def pin_memory(self):
        return {"tokens": self.tokens.pin_memory()}


@pytest.mark.usefixtures("pinned")
def test_a_batch_that_pinning_reshapes_gets_stand_ins_for_the_users_workers():
    with forced(workers(2)) as outcome:
        batches = list(wrap(DataLoader(Reading(), collate_fn=Padded, pin_memory=True, num_workers=1)))
    assert_same(batches, [{"tokens": torch.tensor([index])} for index in range(40)])
    assert outcome.guessed


def twice(samples):
    tokens = torch.tensor(samples)
    return {"inputs": tokens, "labels": tokens, "pair": (tokens + 1, 2)}


@pytest.mark.usefixtures("pinned")
@pytest.mark.parametrize("own_workers", [0, 1])
def test_where_the_user_pinned_batches_are_what_torch_makes_of_them(own_workers):
    expected = torch.utils.data._utils.pin_memory.pin_memory(twice([39]))
    with forced(workers(2)) as outcome:
        *_, last = wrap(DataLoader(Reading(), collate_fn=twice, pin_memory=True, num_workers=own_workers))
    assert_same(last, expected)
    assert outcome.guessed
    assert (last["inputs"] is last["labels"]) == (expected["inputs"] is expected["labels"])


@pytest.mark.parametrize("shares_with", ["another view", "the dataset"])
def test_pinning_that_we_add_never_separates_what_shares_memory(pinned, shares_with):
    def views(self, index):
        row = self.rows[index] if shares_with == "the dataset" else torch.zeros(3)
        return [row[:2], row[1:]] if shares_with == "another view" else [row]

    dataset = Reading(views, rows=torch.zeros(40, 3))
    with forced(QUEUE.updated(pin_memory=True)) as outcome:
        list(wrap(DataLoader(dataset, None)))
    assert (pinned, outcome.guessed > 30) == ([], True)


EDITS = {
    "in place": lambda batch: batch["inputs"].mul_(2),
    "a slice": lambda batch: batch["labels"][:1].add_(1),
    "through NumPy": lambda batch: batch["inputs"].numpy().fill(-1),
    "through data": lambda batch: batch["inputs"].data.sub_(1),
}


def apart(samples):
    return {"inputs": torch.tensor(samples) + 1, "labels": torch.tensor(samples)}


@pytest.mark.parametrize("own_workers", [0, 1])
@pytest.mark.parametrize("edit", [*EDITS.values(), None], ids=[*EDITS, "no edit"])
def test_pinning_is_not_added_for_a_loop_that_edits_its_batches(pinned, edit, own_workers):
    with forced(workers(2, pin_memory=True)):
        for batch in wrap(DataLoader(Reading(), collate_fn=apart, num_workers=own_workers)):
            (edit or len)(batch)
    assert bool(pinned) == (edit is None)


class Refusing(torch.Tensor):
    """As MONAI's and others, it takes fewer calls than a plain tensor does."""

    def detach(self, *_):
        raise TypeError

    new_empty = detach


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("detach", "new_empty", "__set__")
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", [Refusing, Intercepting, torch.nn.Parameter])
def test_edits_of_a_tensor_subclass_are_seen_without_its_own_methods(kind):
    edits, seen = BatchEdits(), []
    for step in range(5):
        batch = torch.Tensor._make_subclass(kind, torch.ones(3))
        edits.note(batch)
        if step == 4:
            batch.add_(1)
        edits.look()
        seen.append(edits.were_seen)
        assert len(batch) == 3
    assert seen == [False, False, False, False, True]


@pytest.mark.parametrize("delay", [0, 2])
def test_pinning_ends_when_the_loop_begins_to_edit_its_batches(pinned, delay):
    batches = []
    with forced(QUEUE.updated(pin_memory=True)):
        for batch in wrap(DataLoader(Reading(), collate_fn=apart)):
            batches.append(batch)
            if len(batches) > 15:
                EDITS["in place"](batches[-1 - delay])
    assert 2 * 10 < len(pinned) <= 2 * 19


def test_batches_that_we_copy_to_the_device_may_be_pinned_whatever_the_loop_does(pinned):
    with forced(workers(2, pin_memory=True)):
        for batch in wrap(DataLoader(Reading(), collate_fn=apart), device="meta"):
            EDITS["in place"](batch)
    assert pinned


@pytest.mark.usefixtures("pinned")
@pytest.mark.parametrize("delay", [0, 3])
def test_a_batch_that_we_pinned_outlasts_the_work_that_was_queued_while_the_loop_held_it(monkeypatch, delay):
    clock = types.SimpleNamespace(now=0)
    gpu = SimulatedGpu(lambda: clock.now)
    monkeypatch.setattr(accelerator, "timed_device", lambda: accelerator.Device(gpu, 0))
    monkeypatch.setattr(pinned_blocks, "shared", pinned_blocks.PinnedBlocks())
    blocks, waiting = [], []
    with forced(workers(2, pin_memory=True)):
        for step, batch in enumerate(wrap(DataLoader(Reading(), collate_fn=apart))):
            blocks.append(weakref.ref(batch["inputs"].untyped_storage()))
            waiting = [*waiting, batch["inputs"].numpy()][-1 - delay :]
            gpu.launch(1)  # reads `waiting[0]`, and ends at `step + 1`
            if step == 30:
                assert all(block() for block in blocks[10:])
                clock.now = 20.5
    assert all(block() for block in blocks[20 - delay :])
    assert not any(block() for block in blocks[:15])


@pytest.mark.usefixtures("pinned")
def test_an_error_in_following_pinned_batches_does_not_reach_the_job(monkeypatch):
    monkeypatch.setattr(accelerator, "timed_device", lambda: accelerator.Device(SimulatedGpu(), 0))
    monkeypatch.setattr(pinned_blocks, "shared", pinned_blocks.PinnedBlocks())
    monkeypatch.setattr(torch._C, "_storage_Use_Count", None)
    with forced(workers(2, pin_memory=True)):
        assert list(wrap(DataLoader(Reading()))) == list(range(40))
