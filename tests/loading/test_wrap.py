import copy
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from autotune import AutotuneError, Profile, wrap
from autotune.loading.processes import Worker, Workers
from tests.datasets import Augmented, Curriculum, Numbers, Pids, Sharded, assert_same, pipeline, seeded_epochs

KINDS = {
    "stock": Profile(loader={"num_workers": 2, "persistent_workers": True}),
    "queue": pipeline(collation_queue_size=2),
    "pooled": pipeline(2, persistent_workers=True, collation_queue_size=1),
    "threads": pipeline(3, worker_kind="thread"),
}
every_kind = pytest.mark.parametrize("profile", KINDS.values(), ids=KINDS)


@settings(max_examples=20)
@given(
    own_workers=st.integers(0, 1),
    own_persistent=st.booleans(),
    own_generator=st.booleans(),
    batch_size=st.sampled_from([None, 1, 5]),
    workers=st.integers(0, 2),
    persistent=st.booleans(),
    queue_size=st.integers(0, 2),
    kind=st.sampled_from(["process", "thread"]),
)
def test_the_order_and_the_trainers_random_numbers_stay_the_users(
    own_workers, own_persistent, own_generator, batch_size, workers, persistent, queue_size, kind
):
    def make():
        return DataLoader(
            Numbers(),
            batch_size,
            shuffle=True,
            num_workers=own_workers,
            persistent_workers=own_persistent and own_workers > 0,
            generator=torch.Generator().manual_seed(1) if own_generator else None,
        )

    profile = pipeline(
        workers, persistent_workers=persistent and workers > 0, collation_queue_size=queue_size, worker_kind=kind
    )
    assert_same(seeded_epochs(wrap(make(), profile)), seeded_epochs(make()))


def seed_numpy(worker):
    np.random.seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize("dataset", [Augmented(), Sharded()], ids=["map-style", "stream"])
@pytest.mark.parametrize("own_persistent", [False, True])
def test_process_workers_give_exactly_stocks_augmented_batches(dataset, own_persistent):
    def make():
        return DataLoader(dataset, 4, num_workers=2, persistent_workers=own_persistent, worker_init_fn=seed_numpy)

    assert_same(seeded_epochs(wrap(make(), KINDS["pooled"])), seeded_epochs(make()))


def test_restarted_workers_do_not_repeat_an_epochs_augmentation():
    loader = DataLoader(Augmented(), 12, num_workers=1, persistent_workers=True)
    first, second = (epoch[0][0][1] for epoch in seeded_epochs(wrap(loader, pipeline(1, persistent_workers=False)), 2))
    assert not torch.equal(first, second)


def test_two_zipped_loaders_keep_their_order():
    def zipped(change):
        torch.manual_seed(0)
        return list(zip(*(change(DataLoader(Numbers(), 4, shuffle=True)) for _ in range(2)), strict=True))

    assert_same(zipped(lambda loader: wrap(loader, KINDS["pooled"])), zipped(lambda loader: loader))


@every_kind
def test_a_wrapped_loader_is_the_same_kind_of_loader(profile):
    class Mine(DataLoader):
        def __iter__(self):
            return (batch * 10 for batch in super().__iter__())

    dataset = Numbers()
    original = Mine(dataset, 3, sampler=DistributedSampler(dataset, 2, 0))
    loader = wrap(original, profile)
    assert (type(loader), len(loader), loader.dataset, original.num_workers) == (Mine, 2, dataset, 0)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert_same(list(loader), list(original))


@every_kind
def test_batched_indexing_is_used(profile):
    class Batched(Numbers):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert torch.cat(list(wrap(DataLoader(Batched(), 4), profile))).tolist() == [-index for index in range(12)]


def test_worker_init_fn_sees_the_users_own_dataset():
    class Marked(Numbers):
        def __getitem__(self, index):
            return self.mark

    def mark(worker):
        get_worker_info().dataset.mark = worker + 7

    loader = wrap(DataLoader(Marked(4), None, num_workers=2, worker_init_fn=mark), KINDS["pooled"])
    assert list(loader) == list(loader) == [7, 8, 7, 8]


@every_kind
def test_a_change_between_epochs_reaches_workers_that_we_made_persistent(profile):
    loader = wrap(DataLoader(Curriculum(4), None), profile)
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        assert list(loader) == [1000 * epoch + index for index in range(4)]


def test_the_users_own_persistent_workers_do_persist():
    loader = wrap(DataLoader(Pids(), None, num_workers=1, persistent_workers=True), KINDS["pooled"])
    assert set(loader) == set(loader)


def test_accelerate_keeps_the_pipeline_on_either_side_of_prepare():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    plain = DataLoader(Numbers(40), 4)
    for loader in (
        accelerator.prepare(wrap(plain, KINDS["pooled"])),
        wrap(accelerator.prepare(plain), KINDS["pooled"]),
    ):
        before = set(multiprocessing.active_children())
        seen = [(batch, len(set(multiprocessing.active_children()) - before)) for batch in loader]
        assert torch.cat([batch for batch, _ in seen]).tolist() == list(range(40))
        assert max(workers for _, workers in seen) == 2


def test_lightning_trains_on_a_wrapped_loader_and_rebuilds_it_with_its_pipeline(tmp_path):
    import lightning
    from lightning.pytorch.utilities.data import _update_dataloader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.seen = []

        def train_dataloader(self):
            self.loader = wrap(DataLoader(Numbers(), 4), KINDS["pooled"])
            return self.loader

        def training_step(self, batch):
            self.seen += batch.tolist()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet).fit(model)
    assert model.seen == 2 * list(range(12))
    rebuilt = _update_dataloader(model.loader, DistributedSampler(Numbers(), 2, 0, shuffle=False))
    assert (type(iter(rebuilt)).__name__, rebuilt.num_workers) == ("CheckedIterator", 2)
    assert torch.cat(list(rebuilt)).tolist() == [0, 2, 4, 6, 8, 10]


def test_a_copy_keeps_the_pipeline_and_a_borrowed_timeout_does_not_spread_it():
    loader = wrap(DataLoader(Numbers(), 4), pipeline(cache_ram_gb=0.001))
    assert_same(list(copy.deepcopy(loader)), list(loader))
    assert list(DataLoader(["other"], None, timeout=loader.timeout)) == ["other"]


def test_keys_left_out_come_from_the_live_loader_and_lapse_without_workers():
    own = DataLoader(Numbers(), 4, num_workers=1, prefetch_factor=5, persistent_workers=True, timeout=9)
    more = wrap(own, Profile(loader={"num_workers": 2}))
    assert (more.num_workers, more.prefetch_factor, more.persistent_workers) == (2, 5, True)
    none = wrap(own, Profile(loader={"num_workers": 2, "prefetch_factor": 3}, pipeline={"num_workers": 0}))
    assert (none.prefetch_factor, none.persistent_workers, len(list(none))) == (None, False, 3)


@pytest.mark.parametrize(
    ("section", "words"),
    [({"machine": {"cores": 999}}, "another machine"), ({"workload": {"dataset": "Photos"}}, "another workload")],
)
def test_a_stale_profile_warns(section, words):
    with pytest.warns(UserWarning, match=words):
        wrap(DataLoader(Numbers()), Profile(**section))


def test_a_matching_profile_is_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(wrap(DataLoader(Numbers(), 4), Profile(workload={"dataset": "Numbers", "batch_size": 4})))) == 3


def test_what_is_no_loader_is_refused():
    with pytest.raises(AutotuneError, match="needs a torch DataLoader"):
        wrap([1, 2], Profile())


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Numbers(), 4)


class OwnKind:
    def __iter__(self):
        return iter(torch.arange(12).split(4))


class ThreadsAsProcesses(type(multiprocessing.get_context("spawn"))):
    """As MONAI's thread workers."""

    Queue = staticmethod(lambda: ClosableQueue())

    class Process(threading.Thread):
        pid = property(lambda self: os.getpid())


class ClosableQueue(queue.Queue):
    close = cancel_join_thread = lambda self: None


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (stateful, "stateful"),
        (OwnKind, "not a torch DataLoader"),
        (
            lambda: DataLoader(Numbers(), 4, num_workers=1, multiprocessing_context=ThreadsAsProcesses()),
            "way of its own",
        ),
    ],
)
def test_a_loader_that_we_do_not_understand_comes_back_with_one_line(make, words):
    loader = make()
    with pytest.warns(UserWarning, match=words) as caught:
        assert wrap(loader, KINDS["pooled"]) is loader
    assert [str(one.message).count("\n") for one in caught] == [0]


def test_thread_workers_are_not_given_a_stream():
    with pytest.warns(UserWarning, match="map-style"):
        assert len(list(wrap(DataLoader(Sharded()), KINDS["threads"]))) == 30


def test_importing_loads_neither_torch_nor_optuna_and_wrap_never_loads_optuna():
    code = """import sys, autotune
assert not {"torch", "optuna"} & set(sys.modules)
import torch
list(autotune.wrap(torch.utils.data.DataLoader([1]), autotune.Profile(pipeline={"collation_queue_size": 1})))
assert "optuna" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize(("workers", "prefetch"), [(1, 1), (3, 4)])
def test_a_profile_sets_how_far_the_users_workers_load_ahead(monkeypatch, workers, prefetch, in_order):
    sent, submit = [], Workers.submit
    monkeypatch.setattr(Workers, "submit", lambda *given, **more: sent.append(1) or submit(*given, **more))
    own = DataLoader(Numbers(40), None, num_workers=2, prefetch_factor=3, in_order=in_order)
    batches = iter(wrap(own, pipeline(workers, prefetch_factor=prefetch)))
    assert len(sent) == workers * prefetch
    assert sorted(batches) == list(range(40))


@pytest.mark.parametrize("dataset", [Numbers(40), Sharded(40)], ids=["map-style", "stream"])
def test_a_stock_worker_gets_its_next_task_only_after_its_batch_was_received(monkeypatch, dataset):
    """Otherwise loading holds the GIL while the worker's thread hands tensors over, which can halve the speed."""
    owed, receive = [], Worker.receive
    monkeypatch.setattr(Worker, "receive", lambda self, *given: owed.append(len(self.owed)) or receive(self, *given))
    profile = Profile(loader={"num_workers": 2, "prefetch_factor": 3})
    assert len(list(wrap(DataLoader(dataset, None, num_workers=2), profile))) == 40
    assert max(owed[:30]) == 3
