import itertools
import os
import random
import sqlite3
import sys
from types import SimpleNamespace

import pytest
import torch
import webdataset
from torch.utils.data import IterableDataset, get_worker_info

from autotune.search.checks import streamed
from autotune.tuning.settings import Settings
from tests.checks.kinds import PERSISTENT, POOLED, QUEUE, WORKERS

ONE, FOUR = WORKERS.updated(num_workers=1), WORKERS.updated(num_workers=4)


class Stream(IterableDataset):
    def __init__(self, records, augmented=False):
        self.records, self.augmented = records, augmented

    def __iter__(self):
        info = get_worker_info()
        for record in self.records(*((info.id, info.num_workers) if info else (0, 1))):
            yield record + torch.rand(1) / 2 if self.augmented else record


def shuffled(seed=None):
    records = list(range(64))
    (random.Random(seed) if seed is not None else random).shuffle(records)
    return records


def unseeded_shuffle(records):
    return sorted(records, key=lambda record: os.urandom(4))


@pytest.fixture(autouse=True)
def endless_streams_are_given_up_soon(monkeypatch, request):
    if "endless" in request.node.name or "wrap_around" in request.node.name:
        monkeypatch.setattr(streamed, "WHOLE_STREAM_SECONDS", 0.05)


either_way = pytest.mark.parametrize("augmented", [False, True], ids=["plain", "augmented"])


@either_way
@pytest.mark.parametrize(
    "records",
    [
        lambda me, workers: range(me, 61, workers),
        lambda me, workers: unseeded_shuffle(range(me, 64, workers)),
        lambda me, workers: shuffled(7)[me::workers],
        lambda me, workers: [record % 3 for record in range(me, 61, workers)],
    ],
    ids=["finite", "shuffled by entropy", "shuffled alike", "equal samples"],
)
def test_a_correctly_sharded_stream_gets_its_workers(check, records, augmented):
    assert check(Stream(records, augmented), POOLED) is None


@either_way
@pytest.mark.parametrize(
    "records",
    [
        lambda me, workers: range(60),
        lambda me, workers: itertools.count(),
        lambda me, workers: shuffled(),
        lambda me, workers: shuffled()[me::workers],
        lambda me, workers: unseeded_shuffle(range(64)),
    ],
    ids=["finite", "endless", "shuffled", "shuffled differently, then split", "shuffled by entropy"],
)
def test_a_stream_that_repeats_in_its_workers_is_vetoed(check, records, augmented):
    veto = check(Stream(records, augmented), WORKERS)
    assert (veto.scope, veto.undecided, "repeat" in veto.cause) == ("this_many", False, True)


@pytest.mark.parametrize("shuffle", [shuffled, lambda: unseeded_shuffle(range(64))])
def test_a_stream_that_is_split_after_its_shuffle_is_not_told_to_split(check, shuffle):
    assert check(Stream(lambda me, workers: list(shuffle())[me::workers]), WORKERS).kind == "shares_overlap"


def test_one_worker_or_the_queue_cannot_repeat_anything(check):
    stream = Stream(lambda me, workers: range(60))
    assert check(stream, WORKERS.updated(num_workers=1)) is None
    assert check(stream, QUEUE) is None


def test_sqlite_is_bound_to_its_thread(check):
    stream = Stream(lambda me, workers: (stream.database.execute("select ?", [n]).fetchone()[0] for n in range(60)))
    stream.database = sqlite3.connect(":memory:")
    assert "bound to the thread" in check(stream, QUEUE).cause


def test_the_users_own_workers_are_found_to_repeat(check):
    assert "repeat" in check(Stream(lambda me, workers: range(60)), FOUR, own=FOUR).cause


def test_fewer_shards_than_workers_caps_the_workers(check):
    stream = Stream(lambda me, workers: [100 * shard + n for shard in range(2)[me::workers] for n in range(32)])
    assert check(stream, WORKERS) is None
    assert check(stream, FOUR).detail("most_workers") == 2


def test_shards_that_wrap_around_are_vetoed(check):
    stream = Stream(lambda me, workers: itertools.count(me % 2, min(workers, 2)))
    assert check(stream, WORKERS).kind == "stream_too_long"
    assert "only 2 shards" in check(stream, FOUR).cause


def test_sharding_that_drops_the_remainder_is_vetoed(check):
    stream = Stream(lambda me, workers: range(me * (61 // workers), (me + 1) * (61 // workers)))
    assert "60 of 61" in check(stream, WORKERS).cause


def test_an_endless_stream_cannot_be_shown_to_keep_its_samples(check):
    veto = check(Stream(lambda me, workers: itertools.count(me, workers)), WORKERS)
    assert (veto.kind, veto.undecided) == ("stream_too_long", True)


def test_a_stream_that_repeats_only_late_is_vetoed(check):
    stream = Stream(lambda me, workers: [*range(me, 400, workers), *range(400, 408)])
    assert check(stream, WORKERS).kind == "unsharded"


def test_an_epoch_that_each_worker_ends_by_its_own_count_would_grow(check):
    assert check(Stream(lambda me, workers: range(100 * me, 100 * me + 40)), WORKERS).kind == "longer_epoch"


@pytest.mark.parametrize(("drop_last", "batches"), [(False, 16), (True, 14)])
def test_the_remainders_of_several_workers_change_the_number_of_batches(check, drop_last, batches):
    veto = check(Stream(lambda me, workers: range(me, 60, workers)), WORKERS, drop_last=drop_last)
    assert (veto.detail("batches"), veto.detail("expected")) == (batches, 15)


def test_an_endless_random_stream_could_not_be_verified(check):
    assert check(Stream(lambda me, workers: iter(random.random, None)), WORKERS).undecided


class CountsItsEpochs(IterableDataset):
    passes = 0

    def __iter__(self):
        info = get_worker_info()
        self.passes += 1
        return iter(shuffled(self.passes)[info.id :: info.num_workers] if info else shuffled(self.passes))


def test_restarting_workers_would_freeze_a_stream_that_counts_its_own_epochs(check):
    assert check(CountsItsEpochs(), WORKERS).scope == "persistence"
    assert check(CountsItsEpochs(), PERSISTENT) is None


class Passes(IterableDataset):
    """Its samples first change in its tenth pass, which no rehearsal reaches."""

    def __init__(self, count, at_the_end):
        self.count, self.at_the_end = count, at_the_end
        self.history, self.helper = [], SimpleNamespace(passes=0)

    def __iter__(self):
        info = get_worker_info()
        is_late = not self.at_the_end and self.count(self) >= 10
        for record in range(info.id, 64, info.num_workers) if info else range(64):
            yield -record if is_late else record
        if self.at_the_end:
            self.count(self)


def in_an_attribute_named_epoch(stream):
    stream.epoch = getattr(stream, "epoch", 0) + 1
    return stream.epoch


def in_a_helper(stream):
    stream.helper.passes += 1
    return stream.helper.passes


def in_a_list(stream):
    stream.history.append("a pass")
    return len(stream.history)


@pytest.mark.parametrize(
    ("count", "at_the_end"), [(in_an_attribute_named_epoch, False), (in_a_helper, True), (in_a_list, False)]
)
def test_a_stream_that_counts_its_passes_keeps_the_users_way_of_counting(checker, count, at_the_end):
    check = checker(Passes(count, at_the_end))
    assert check(ONE, Settings()).veto.kind == "stream_changes_itself"
    assert check(PERSISTENT, Settings()).veto is None


def test_a_stream_whose_count_the_users_workers_forget_is_not_moved_to_where_it_would_count(checker):
    check = checker(Passes(in_a_helper, at_the_end=True))
    assert [check(one, WORKERS).veto.scope for one in (PERSISTENT, QUEUE)] == ["persistence"] * 2


def test_a_count_in_an_iterator_is_state_too(check):
    stream = Passes(lambda stream: next(stream.numbers) // 10, at_the_end=False)
    stream.numbers = itertools.count()
    assert check(stream, ONE).scope == "persistence"


def test_a_stream_that_only_opens_a_handle_may_restart_its_workers(check):
    stream = Passes(lambda stream: not vars(stream).setdefault("handle", object()), at_the_end=False)
    assert check(stream, WORKERS) is None


class SetByTheLoop(Stream):
    epoch = 0

    def __init__(self):
        super().__init__(lambda me, workers: shuffled(self.epoch)[me::workers])

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_stream_whose_epoch_the_loop_sets_needs_workers_that_restart(checker):
    check = checker(SetByTheLoop())
    assert check(WORKERS, Settings()).veto is None
    assert check(PERSISTENT, Settings()).veto.scope == "persistence"
    assert check(PERSISTENT, PERSISTENT).veto.kind == "frozen_epoch"


def test_webdatasets_shuffle_gets_persistent_workers_that_each_have_shards_to_shuffle(checker, tmp_path):
    seed = 1  # under which two workers begin their first two epochs alike
    with webdataset.ShardWriter(f"{tmp_path}/%d.tar", maxcount=16, verbose=0) as writer:
        for number in range(64):
            writer.write({"__key__": f"{number:02}", "cls": number})
    shards = webdataset.WebDataset(f"{tmp_path}/{{0..3}}.tar", shardshuffle=4, detshuffle=True, seed=seed)
    check = checker(shards.decode().to_tuple("cls"))
    assert check(WORKERS, Settings()).veto.scope == "persistence"
    assert check(PERSISTENT, Settings()).veto is None
    veto = check(PERSISTENT.updated(num_workers=4), Settings()).veto
    assert (veto.kind, veto.scope) == ("one_order", "this_many")


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc says what is allocated")
@pytest.mark.parametrize("leaks", [False, True])
def test_a_streams_leak_is_told_from_its_shuffle_buffer(checker, leaks):
    lost = []

    def records(me, workers):
        buffer = []
        for record in range(me, 64, workers):
            (lost if leaks else buffer).append(bytearray(50_000))
            yield record

    check = checker(Stream(records))(ONE.updated(persistent_workers=True), Settings())
    assert check.leaked_bytes == pytest.approx(4 * 50_000 * leaks, rel=0.1)


class CountsAtItsEnd(Stream):
    passes = 0

    def __iter__(self):
        yield from super().__iter__()
        self.passes += 1


def test_a_count_at_the_end_of_a_stream_too_long_to_read_is_found_in_its_code(check, monkeypatch):
    monkeypatch.setattr(streamed, "_STATE_SECONDS", 0.01)
    assert check(CountsAtItsEnd(lambda me, workers: range(10**9)), ONE).kind == "stream_changes_itself"


def test_a_stream_that_reshuffles_with_a_generator_of_its_own_needs_workers_that_keep_it(check):
    generator = random.Random(0)
    assert check(Stream(lambda me, workers: generator.sample(range(64), 64)), ONE).kind == "stream_changes_itself"


def test_a_stream_that_is_shuffled_by_its_workers_seed_needs_workers_that_restart(check):
    stream = Stream(lambda me, workers: shuffled(get_worker_info().seed - me)[me::workers])
    assert check(stream, PERSISTENT, own=WORKERS).scope == "persistence"
