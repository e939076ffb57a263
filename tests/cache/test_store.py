import gc
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.cache.store import CacheStore
from autotune.cache.values import key_of, pack_exactly
from autotune.dataset.contents import MISSING
from autotune.handover.packing import unpack
from autotune.handover.shared import SharedBlock
from autotune.job.record import record_of
from autotune.units import GB, MB
from tests.datasets import Large, pipeline

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only an anonymous file can be mapped and given back")


def put(store, name, value):
    return store.put(key_of(name), pack_exactly(value))


def get(store, name):
    return store.get(key_of(name))


def ram_bytes(store):
    return os.fstat(store._block.descriptor).st_blocks * 512


@pytest.mark.parametrize("is_anonymous", [True, False], ids=["as on Linux", "as elsewhere"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["put"] * 6 + ["shed", "over"]), st.integers(0, 30), st.integers(0, 9000))))
def test_whatever_happens_a_key_gives_its_own_value_or_none_and_the_budget_holds(is_anonymous, actions):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.cache.store._LEAST_BUCKETS", 3)
        if not is_anonymous:
            patch.setattr(SharedBlock, "_create_anonymous", lambda _: False)
        store, kept, has_shed = CacheStore(1, 60_000), {}, False
    for action, name, size in actions:
        if action == "put" and put(store, name, np.full(size, name, np.uint8)):
            kept[name] = size
        elif action == "shed":
            store.shed(size)
            has_shed = True
        elif action == "over":
            store.start_over()
            kept.clear()
        for name in range(31):
            if (value := get(store, name)) is MISSING:
                assert has_shed or name not in kept
            else:
                assert value.tolist() == [name] * kept[name]
        assert store.used_bytes <= 60_000


class Foreign:
    """Like an Arrow array, it keeps whatever memory it is rebuilt from."""

    def __init__(self, memory):
        self.memory = memory

    def __reduce__(self):
        return Foreign, (pickle.PickleBuffer(self.memory),)


def test_what_was_got_outlives_the_stores_memory_and_can_grow():
    store = CacheStore(1, MB)
    put(store, "a", (np.ones(9000), torch.ones(9000), Foreign(b"1" * 9000)))
    array, tensor, foreign = get(store, "a")
    store.start_over()
    array.resize(9001, refcheck=False)
    assert (array.sum(), tensor.resize_(9001)[:9000].sum(), bytes(foreign.memory)) == (9000, 9000, b"1" * 9000)


def test_a_view_of_the_input_is_not_kept():
    picture = torch.ones(4, 4)
    with pytest.raises(TypeError, match="view of the input"):
        pack_exactly(picture[1:3], borrowed=frozenset([picture.data_ptr()]))


def test_keys_follow_content_and_layout_and_not_identity():
    square, name = torch.ones(4, 4), "größe"
    assert key_of(square, square, name, name) == key_of(square, square.clone(), name, name.encode().decode())
    wide = torch.ones(8, 8)
    tensors = square, square.t(), square * 2, square.int(), square.view(2, 8)
    assert len({key_of(value) for value in (*tensors, square.numpy(), square.numpy().T)}) == 7
    assert key_of(wide[:4, :4]) != key_of(wide[:4, :4].t())
    assert key_of(square.requires_grad_()) is None


@on_linux
@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_shard_is_mapped_rather_than_copied_and_writing_to_it_changes_nobody_elses(make):
    store = CacheStore(1, 100 * MB)
    put(store, "shard", make(2 * MB))
    descriptors = len(os.listdir("/dev/fd"))
    shards = [get(store, "shard") for _ in range(20)]
    with open("/proc/self/maps") as maps:
        assert sum("rw-p" in line and "memfd:autotune" in line for line in maps) >= 20
    assert len(os.listdir("/dev/fd")) == descriptors
    shards[0][:] = 5
    assert shards[1].sum() == get(store, "shard").sum() == 2 * MB


@on_linux
def test_shedding_frees_memory_but_never_under_a_shard_that_is_in_use():
    store = CacheStore(1, 100 * MB)
    for name in range(5):
        put(store, name, np.full(MB, name))
    row = get(store, 3)[100:200]
    store.shed(31 * MB)
    assert [get(store, name) is MISSING for name in range(5)] == [False, True, True, True, True]
    assert row.tolist() == [3] * 100
    assert 16 * MB < ram_bytes(store) < 18 * MB
    del row
    gc.collect()
    store.shed(1)
    assert ram_bytes(store) < 10 * MB
    assert not put(store, "small", 1)


@on_linux
def test_an_entry_that_is_shed_while_it_is_being_read_is_a_miss(monkeypatch):
    store = CacheStore(1, 10 * MB)
    put(store, "a", np.ones(100_000))
    monkeypatch.setattr("autotune.cache.store.unpack", lambda *entry: (store.shed(GB), unpack(*entry)))
    assert get(store, "a") is MISSING


@on_linux
@pytest.mark.parametrize("workers", [0, 2])
def test_when_the_machine_runs_short_the_cache_shrinks_and_the_batches_stay_right(monkeypatch, workers):
    monkeypatch.setattr("autotune.cache.store._MEMORY_POLL_SECONDS", 0)
    monkeypatch.setattr("autotune.cache.store.available_ram_bytes", lambda: 10 * GB)
    loader = wrap(DataLoader(Large(40), 4), pipeline(workers, cache_ram_gb=1))
    expected, store = [values for values, _ in loader], record_of(loader).plan.cache.store
    whole = ram_bytes(store)
    monkeypatch.setattr("autotune.cache.store.available_ram_bytes", lambda: 1.5 * GB + whole / 2 - ram_bytes(store))
    assert all(map(torch.equal, (values for values, _ in loader), expected))
    assert whole / 3 < ram_bytes(store) <= whole / 2
    with pytest.warns(UserWarning, match="RAM ran short"):
        list(loader)
