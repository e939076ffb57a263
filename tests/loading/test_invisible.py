"""What a script may do to its loader, and what must then happen as it would without us."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import types
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

from autotune import Profile, cached, wrap
from autotune.handover.batches import map_tensors
from tests.datasets import (
    Augmented,
    Numbers,
    Pids,
    Sharded,
    assert_same,
    next_draws,
    pipeline,
    seed_everything,
    seeded_epochs,
)

PERSISTENT = pipeline(2, persistent_workers=True)
ONE_WORKER = pipeline(1, persistent_workers=True)
QUEUE = pipeline(collation_queue_size=2)
WARM = Profile(pipeline=PERSISTENT.pipeline, options={"start_method": "forkserver"})
config = types.ModuleType("config")
LEVEL = 0
pytestmark = pytest.mark.filterwarnings("ignore:autotune")


class Reading(Numbers):
    level = 0

    def __init__(self, read, length=200, **attributes):
        vars(self).update(attributes, read=read, length=length)

    def __getitem__(self, index):
        return float(self.read(self, index))


class Derived(Reading):
    pass


def changes(monkeypatch):
    """Datasets of zeros, each with a way to make its last sample 1."""
    data = Reading(lambda s, i: s.y[i], y=dict.fromkeys(range(200), 0))
    yield "dict value", data, partial(data.y.update, {199: 1})
    data = Reading(lambda s, i: s.y[i].label, y=[types.SimpleNamespace(label=0) for _ in range(200)])
    yield "object in a list", data, partial(setattr, data.y[199], "label", 1)
    array = np.zeros(200, np.float32)
    yield "array behind a tensor", Reading(lambda s, i: s.y[i], y=torch.from_numpy(array)), partial(array.put, 199, 1)
    data = Reading(lambda s, i: i in s.y, y=set())
    yield "set", data, partial(data.y.add, 199)
    monkeypatch.setattr(config, "level", 0, raising=False)
    yield "module attribute", Reading(lambda s, i: config.level), partial(setattr, config, "level", 1)
    yield "global", Reading(lambda s, i: LEVEL), partial(monkeypatch.setitem, globals(), "LEVEL", 1)
    yield "base class", Derived(lambda s, i: s.level), partial(monkeypatch.setattr, Reading, "level", 1)
    yield "environment", Reading(lambda s, i: os.getenv("A_LEVEL", 0)), partial(monkeypatch.setenv, "A_LEVEL", "1")
    parts = [Reading(lambda s, i: s.stage, 1, stage=0) for _ in range(200)]
    yield "many parts", Subset(ConcatDataset(parts), range(200)), partial(setattr, parts[-1], "stage", 1)
    level = 0

    def assign():
        nonlocal level
        level = 1

    yield "closure", Reading(lambda s, i: level), assign


@pytest.mark.parametrize("midway", [False, True], ids=["between epochs", "in the middle of one"])
@pytest.mark.parametrize("profile", [ONE_WORKER, QUEUE, pipeline(cache_ram_gb=0.01), pipeline(1, cache_ram_gb=0.01)])
def test_a_change_to_the_dataset_reaches_the_very_next_batch(monkeypatch, profile, midway):
    stale = []
    for name, dataset, change in changes(monkeypatch):
        loader = wrap(DataLoader(dataset, 100), profile)
        assert not sum(batch.sum() for batch in loader), name
        batches = iter(loader) if midway else None
        if midway:
            next(batches)
        change()
        stale += [] if list(batches if midway else loader)[-1][-1] == 1 else [name]
    assert stale == []


def test_a_loop_variable_named_like_an_attribute_is_not_taken_for_a_change(recwarn):
    scope = {}
    exec("def read(self, index): return self.x", scope)
    for batch in wrap(DataLoader(Reading(scope["read"], x=1), 10), PERSISTENT):
        scope["x"] = batch
    assert not [one for one in recwarn if "autotune" in str(one.message)]


def test_the_cache_notices_a_rewritten_file_and_a_change_beneath_augmentation(tmp_path):
    for index in range(4):
        (tmp_path / str(index)).write_text("0")
    loader = wrap(
        DataLoader(Reading(lambda _, i: (tmp_path / str(i)).read_text(), 4), 4), pipeline(2, cache_ram_gb=0.01)
    )
    list(loader)
    (tmp_path / "3").write_text("1.0")
    assert next(iter(loader)).tolist() == [0, 0, 0, 1]

    inner = Reading(lambda s, i: s.y[i], y=[0] * 200)
    loader = DataLoader(Subset(cached(inner, ram_gb=0.01), range(200)), 200, num_workers=1)
    list(loader)
    inner.y[133] = 1
    assert next(iter(loader)).sum() == 1


class Staged(Pids):
    def __init__(self):
        super().__init__(4)
        self.array = np.zeros(1)
        self.tensor = torch.from_numpy(self.array)

    def __getitem__(self, index):
        return os.getpid(), self.tensor.item()


def test_a_dataset_that_only_a_new_worker_can_take_leaves_the_warm_ones_alone():
    loader, locked = wrap(DataLoader(Pids(4), None, num_workers=2), WARM), Pids(4)
    locked.lock = multiprocessing.get_context("forkserver").Lock()
    warm = set(loader)
    list(wrap(DataLoader(locked, None, num_workers=2), WARM))
    assert warm <= {one.pid for one in multiprocessing.active_children()}


def test_workers_that_are_not_forked_stay_warm_and_get_the_dataset_afresh():
    loader = wrap(DataLoader(Staged(), None), WARM)
    first = list(loader)
    loader.dataset.array.fill(1)
    second = list(loader)
    assert {pid for pid, _ in first} == {pid for pid, _ in second}
    assert [value for _, value in first + second] == [0] * 4 + [1] * 4


SHARDS = list(range(8))


def deal_out_shards(worker):
    SHARDS[:] = SHARDS[worker :: get_worker_info().num_workers]


class Dealt(IterableDataset):
    def __iter__(self):
        return iter(SHARDS)


@pytest.mark.parametrize("profile", [PERSISTENT, WARM], ids=["fork", "warm"])
def test_a_worker_init_fn_that_deals_out_shards_does_so_once_an_epoch(profile):
    loader = wrap(DataLoader(Dealt(), None, num_workers=2, worker_init_fn=deal_out_shards), profile)
    assert [sorted(loader) for _ in range(3)] == [list(range(8))] * 3


@pytest.mark.parametrize("profile", [PERSISTENT, WARM], ids=["fork", "warm"])
def test_the_workers_of_remade_loaders_do_not_pile_up(profile):
    before, kept = len(multiprocessing.active_children()), []
    for _ in range(4):
        kept.append(wrap(DataLoader(Numbers(), 4), profile))
        list(kept[-1])
    assert len(multiprocessing.active_children()) - before <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_descriptors_do_not_grow_with_the_epochs():
    loader, counts = wrap(DataLoader(Numbers(), 4, num_workers=1), pipeline(3, collation_queue_size=1)), []
    for _ in range(6):
        list(loader)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[1]


def seed_by_the_old_count(worker, rank):
    seed_everything(1 * rank + worker)


class OwnGenerator(Augmented):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return index, self.generator.random()


@pytest.mark.parametrize("own_workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "init"),
    [(Augmented, seed_by_the_old_count), (Augmented, lambda _, rank: seed_everything(rank)), (OwnGenerator, None)],
)
def test_added_workers_share_no_draws_that_differed_in_the_plain_run(kind, init, own_workers):
    def run(change):
        drawn = []
        for rank in range(2 if init else 1):
            seed_everything(rank)
            loader = DataLoader(kind(), None, num_workers=own_workers, worker_init_fn=init and partial(init, rank=rank))
            drawn += [float(value) for sample in change(loader) for value in sample[1:]]
        return drawn

    drawn = run(partial(wrap, profile=pipeline(3)))
    assert len(set(drawn)) == len(drawn) == len(set(run(lambda loader: loader)))


@pytest.mark.parametrize("own_workers", [0, 2])
def test_ranks_that_were_seeded_alike_still_draw_alike(monkeypatch, own_workers):
    def run(rank):
        monkeypatch.setenv("RANK", rank)
        seed_everything()
        return list(wrap(DataLoader(Augmented(), None, num_workers=own_workers), pipeline(3)))

    assert_same(run("0"), run("1"))


def test_resetting_torchs_seed_repeats_only_its_draws_and_resetting_all_repeats_all():
    loader = wrap(DataLoader(Augmented(), 12), PERSISTENT)

    def epoch(reset):
        reset(0)
        return next(iter(loader))

    first, second, third = epoch(seed_everything), epoch(torch.manual_seed), epoch(seed_everything)
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [True, True, False, False]
    assert_same(third, first)


def test_a_stream_whose_new_workers_would_draw_alike_keeps_the_users_settings():
    stock = DataLoader(Sharded(6), None, worker_init_fn=lambda _: torch.manual_seed(0))
    with pytest.warns(UserWarning, match="would all draw the same from torch's"):
        drawn = [float(draw) for _, draw in wrap(stock, PERSISTENT)]
    assert len(set(drawn)) == 6


def test_changing_a_streams_worker_count_warns_of_resuming():
    with pytest.warns(UserWarning, match="2 workers instead of 0.*resumes"):
        wrap(DataLoader(Sharded()), PERSISTENT)


class Failing:
    def __iter__(self):
        yield from range(32)
        raise ValueError("bad row")


class RefillingATensor:
    def __iter__(self):
        batch = torch.zeros(2, dtype=int)
        for index in range(12):
            yield batch.fill_(index)


class Drawing:
    def __iter__(self):
        return (int(torch.randint(40, ())) for _ in range(48))


class Resumable:
    position = 0

    def __iter__(self):
        while self.position < 40:
            self.position += 1
            yield self.position - 1


class Endless:
    def __init__(self):
        self.indices = itertools.cycle(range(37))

    def __iter__(self):
        return itertools.islice(self.indices, 400)


@pytest.mark.parametrize("profile", [PERSISTENT, QUEUE], ids=["workers", "queue"])
@pytest.mark.parametrize("trainer_draws", [next_draws, random.random])
@pytest.mark.parametrize("kind", [Failing, RefillingATensor, Drawing, Resumable, Endless])
def test_reading_a_sampler_ahead_does_not_show(profile, kind, trainer_draws):
    def run(change):
        seed_everything()
        batching = {"batch_sampler": kind()} if kind is RefillingATensor else {"sampler": kind(), "batch_size": 4}
        loader, seen = change(DataLoader(Numbers(40), **batching)), []
        for stop in (7, 10):
            try:
                for batch in itertools.islice(loader, stop):
                    seen.append((batch, trainer_draws(), getattr(loader.sampler, "position", None)))
            except ValueError as error:
                seen.append(str(error))
        return seen, next_draws()

    assert_same(run(partial(wrap, profile=profile)), run(lambda loader: loader))


class Dying(Numbers):
    def __getitem__(self, index):
        if index == 7 and os.getpid() != self.trainer and not os.path.exists(self.marker):
            os._exit(1)
        return index


def test_a_dead_worker_costs_nothing_if_we_added_it_and_else_surfaces_in_next(tmp_path):
    dataset = Dying()
    dataset.marker, dataset.trainer = tmp_path / "mended", os.getpid()
    with pytest.warns(UserWarning, match="a worker died"):
        assert list(wrap(DataLoader(dataset, None), PERSISTENT)) == list(range(12))
    loader, seen = wrap(DataLoader(dataset, None, num_workers=2), PERSISTENT), []
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        seen.extend(loader)
    assert seen == list(range(len(seen)))
    dataset.marker.touch()
    assert list(loader) == list(range(12))


def test_workers_that_a_profile_took_away_come_back_if_the_dataset_needs_one():
    def make():
        seed_everything()
        dataset = Reading(lambda _, index: index + 100 * get_worker_info().id, 12)
        return DataLoader(dataset, 2, shuffle=True, num_workers=2)

    with pytest.warns(UserWarning, match="loading failed under the new settings"):
        got = seeded_epochs(wrap(make(), QUEUE))
    assert_same(got, seeded_epochs(make()))


def test_deeper_prefetch_follows_a_batch_size_that_the_loop_changes():
    def run(change):
        loader, sizes = change(DataLoader(Numbers(200), 4, num_workers=1)), []
        for number, batch in enumerate(loader):
            sizes.append(batch.tolist())
            loader.batch_sampler.batch_size += number == 3
        return sizes

    assert run(partial(wrap, profile=pipeline(2, prefetch_factor=4))) == run(lambda loader: loader)


@pytest.mark.parametrize("workers", [2, 3, 4])
@pytest.mark.parametrize("kind", [Failing, Drawing, Resumable])
def test_more_workers_than_the_users_read_an_unknown_sampler_at_the_plain_runs_pace(kind, workers):
    def run(change):
        seed_everything()
        loader, seen = change(DataLoader(Numbers(40), 2, sampler=kind(), num_workers=2, prefetch_factor=1)), []
        with contextlib.suppress(ValueError):
            for batch in loader:
                seen.append((batch, random.random(), getattr(loader.sampler, "position", None)))
        return seen

    assert_same(run(partial(wrap, profile=pipeline(workers, prefetch_factor=2))), run(lambda loader: loader))


def test_the_datasets_own_error_arrives_as_it_was_raised():
    class Detailed(Exception):
        def __init__(self, row, column):
            self.row = row

    def read(_, index):
        if index == 5:
            raise Detailed(index, 0)
        return index

    with pytest.raises(Detailed) as caught:
        list(wrap(DataLoader(Reading(read), None), PERSISTENT))
    assert caught.value.row == 5


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a file's position stays shared")
def test_added_workers_do_not_share_a_files_position(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(60)))

    def read(self, index):
        self.file.seek(index)
        time.sleep(0.002)
        return self.file.read(1)[0]

    with (tmp_path / "rows").open("rb", buffering=0) as file:
        assert list(wrap(DataLoader(Reading(read, 60, file=file), None), PERSISTENT)) == list(range(60))


def test_a_script_without_a_main_guard_is_not_run_again_by_spawned_workers(tmp_path):
    (tmp_path / "train.py").write_text("""import autotune, torch
profile = autotune.Profile(loader={"num_workers": 2}, options={"start_method": "spawn"})
print(list(autotune.wrap(torch.utils.data.DataLoader(range(3), None), profile)))""")
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, "no main guard" in done.stderr) == (0, "[0, 1, 2]\n", True)


def test_a_signal_to_the_whole_job_runs_the_scripts_handler_in_the_trainer_only(tmp_path):
    handler = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / str(os.getpid())).touch())
    try:
        before, batches = multiprocessing.active_children(), iter(wrap(DataLoader(Numbers(40), None), PERSISTENT))
        assert list(itertools.islice(batches, 8)) == list(range(8))
        workers = set(multiprocessing.active_children()) - set(before)
        for worker in workers:
            os.kill(worker.pid, signal.SIGUSR1)
        assert list(itertools.islice(batches, 20)) == list(range(8, 28))
        assert [worker.is_alive() for worker in workers] == [True, True]
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert os.listdir(tmp_path) == []


def test_a_copied_batchs_parts_refer_back_to_the_copy():
    class Graph:
        def __init__(self):
            self.store = types.SimpleNamespace(x=torch.ones(3), weak=weakref.ref(self), strong=self)

    copy = map_tensors(Graph(), torch.Tensor.clone, copy_containers=True)
    assert copy.store.weak() is copy.store.strong is copy


def test_remade_loaders_and_twins_with_equal_seeds_share_no_draws():
    def make():
        return wrap(DataLoader(Augmented(4), None, generator=torch.Generator().manual_seed(4)), PERSISTENT)

    seed_everything(1234)
    samples = [*make(), *make(), *itertools.chain(*zip(make(), make(), strict=True))]
    drawn = [float(value) for sample in samples for value in sample[1:]]
    assert len(set(drawn)) == len(drawn)


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate
        self.position = 0

    def __iter__(self):
        return self.generate(self)


def refilling(_):
    buffer = torch.zeros(2)
    return (buffer.fill_(index) for index in range(8))


def reading_on(self):
    for _ in range(4):
        self.position += 1
        yield torch.tensor([self.position])


def with_workers_of_its_own(_):
    yield from DataLoader(range(4), 1, num_workers=1)


@pytest.mark.parametrize("profile", [QUEUE, pipeline(1), Profile(loader={"num_workers": 1})])
@pytest.mark.parametrize("generate", [refilling, reading_on, with_workers_of_its_own])
def test_a_stream_without_workers_gives_what_it_did(generate, profile):
    def run(change):
        loader = change(DataLoader(Generated(generate), None))
        return [(time.sleep(0.005), float(batch[0])) for _ in range(2) for batch in loader]

    assert run(partial(wrap, profile=profile)) == run(lambda loader: loader)


@pytest.mark.parametrize("profile", [PERSISTENT, QUEUE, Profile(loader={"num_workers": 2})])
def test_what_loading_counts_and_logs_is_the_plain_runs(profile, tmp_path):
    def count(self, index):
        self.level += 1
        with open(tmp_path / "log", "a") as log:
            log.write(f"{index} " * (index % 7 == 0))
        return self.level

    loader = wrap(DataLoader(Reading(count, 30), None), profile)
    assert (list(loader), loader.dataset.level) == (list(range(1, 31)), 30)
    assert (tmp_path / "log").read_text() == "0 7 14 21 28 "


def test_what_a_profile_cannot_keep_is_warned_of():
    with pytest.warns(UserWarning, match="worker_init_fn was written for 2 workers, so it keeps them"):
        assert wrap(DataLoader(Numbers(), num_workers=2, worker_init_fn=print), QUEUE).num_workers == 2
    batches = iter(loader := wrap(DataLoader(Generated(refilling), None), pipeline(1)))
    next(batches)
    loader.dataset.position = 5
    with pytest.warns(UserWarning, match="dataset.position changed"):
        next(batches)


def test_the_cache_neither_freezes_rare_draws_nor_misses_shared_labels(tmp_path):
    rare = Reading(lambda s, i: s.generator.random() < 0.05, generator=np.random.default_rng(0))
    loader = wrap(DataLoader(rare, 200), pipeline(cache_ram_gb=0.01))
    assert not torch.equal(next(iter(loader)), next(iter(loader)))
    for labels in multiprocessing.RawArray("d", 200), np.memmap(tmp_path / "labels", float, "w+", shape=200):
        loader = wrap(DataLoader(Reading(lambda s, i: s.y[i], y=labels), 200), pipeline(cache_ram_gb=0.01))
        list(loader)
        labels[150] = 1
        assert next(iter(loader)).sum() == 1


def test_the_queue_loads_under_the_loops_autocast():
    dataset = Reading(lambda *_: (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.bfloat16, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert set(wrap(DataLoader(dataset, None), QUEUE)) == {1}


def test_an_error_in_our_own_code_costs_only_the_settings(monkeypatch):
    batches = iter(wrap(DataLoader(Numbers(), None), PERSISTENT))
    seen = [next(batches)]
    monkeypatch.setattr("autotune.loading.processes.Workers.submit", None)
    with pytest.warns(UserWarning, match="autotune failed with TypeError"):
        seen.extend(batches)
    assert seen == list(range(12))


@pytest.mark.parametrize("profile", [PERSISTENT, QUEUE], ids=["workers", "queue"])
@pytest.mark.parametrize("every", [1, 7, 100])
def test_what_a_sampler_writes_to_the_dataset_reaches_the_batch_that_it_was_meant_for(profile, every):
    def run(change):
        class Scaling:
            def __iter__(self):
                for index in range(20):
                    dataset.level += index % every == 0
                    yield index

        dataset = Reading(lambda s, _: s.level, level=0)
        loader = change(DataLoader(dataset, None, sampler=Scaling()))
        return [(batch, dataset.level) for _ in range(2) for batch in loader]

    assert run(partial(wrap, profile=profile)) == run(lambda loader: loader)


class CountsItsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([100 * self.passes + index for index in range(4)])


def test_workers_that_a_profile_makes_persist_keep_a_streams_count_of_passes():
    loader = wrap(DataLoader(CountsItsPasses(), None), ONE_WORKER)
    assert [next(iter(loader)), list(loader)[0], list(loader)[0]] == [100, 200, 300]  # noqa: RUF015


def test_such_workers_still_see_what_the_loop_sets_and_serve_one_iterator_at_a_time():
    loader = wrap(DataLoader(Generated(lambda self: iter(range(self.position, 4))), None), ONE_WORKER)
    ended = iter(loader)
    assert list(ended) == [0, 1, 2, 3]
    loader.dataset.position = 2
    assert list(zip(loader, loader, strict=True)) == [(2, 2), (3, 3)]
    running = iter(loader)
    assert (list(ended), list(running)) == ([], [2, 3])
