"""Containers that are too large to compare before each batch, whose entries loading takes by keys of its own."""

import copy
import pickle
import random
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.guess.state import lookups
from autotune.guess.state.fingerprint import Inside, fingerprint
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading

SIZE = 6000


def place(index):
    return 1000 + index * 101


def by_name(kind):
    return lambda records: kind({f"n{at}": one for at, one in enumerate(records)})


def in_groups(records):
    return [records[at : at + 300] for at in range(0, len(records), 300)]


class Records(list):
    pass


class Shifted(Records):
    def __getitem__(self, at):
        return super().__getitem__(at - 5)

    def __len__(self):
        return 5


class Table(OrderedDict):
    def row(self, at):
        return self[f"n{at}"]


# How the records are held, and how one is found.
LAYOUTS = {
    "list": (list, lambda held, at: held[at]),
    "tuple": (tuple, lambda held, at: held[at - SIZE]),
    "deque": (deque, lambda held, at: held[np.int64(at)]),
    "slice": (list, lambda held, at: held[at : at + 3][0]),
    "search": (list, lambda held, at: next(one for one in held if one["id"] == at)),
    "dict": (by_name(dict), lambda held, at: held.get(f"n{at}")),
    "OrderedDict": (by_name(OrderedDict), lambda held, at: held[f"n{at}"]),
    "defaultdict": (by_name(lambda entries: defaultdict(list, entries)), lambda held, at: held[f"n{at}"]),
    "subclass of list": (Records, lambda held, at: held[at]),
    "subclass with keys of its own": (Shifted, lambda held, at: held[at + 5]),
    "subclass of OrderedDict": (by_name(Table), lambda held, at: held.row(at)),
    "groups": (in_groups, lambda held, at: held[at // 300][at % 300]),
    "episodes": (
        lambda records: [SimpleNamespace(steps=group) for group in in_groups(records)],
        lambda held, at: held[at // 300].steps[at % 300],
    ),
}


@pytest.fixture
def free_checks(monkeypatch):
    monkeypatch.setattr("autotune.guess.rehearsal._SECONDS_AN_OBJECT", 0)


def dataset_of(layout, read):
    records = [{"id": at, "labels": [0]} for at in range(SIZE)]
    hold, find = LAYOUTS[layout]
    return Reading(lambda own, index: read(find(own.held, place(index))), held=hold(records)), records


@pytest.mark.usefixtures("free_checks")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loops_edit_of_a_record_is_in_the_next_batch_that_reads_it(layout):
    dataset, records = dataset_of(layout, lambda record: record["labels"][0])
    seen = []
    with forced(workers(2)) as outcome:
        for index, label in enumerate(wrap(DataLoader(dataset, None))):
            seen.append(label)
            if index == 19:
                records[place(20)]["labels"][0] = 7
    assert seen == [7 * (index == 20) for index in range(40)]
    assert outcome.guessed > 30


@pytest.mark.usefixtures("free_checks")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_write_to_a_record_that_no_batch_shows_is_not_lost(layout):
    def read(record):
        if record["id"] == place(25):
            record["labels"][0] += 1
        return record["id"]

    dataset, records = dataset_of(layout, read)
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(dataset, None))) == list(map(place, range(40)))
    assert [one["id"] for one in records if one["labels"] == [1]] == [place(25)]
    assert outcome.guessed > 30


@pytest.mark.parametrize("make", [np.zeros, torch.zeros], ids=["array", "tensor"])
def test_one_edited_value_in_one_of_many_large_arrays_is_read(make):
    volumes = [make(200_001) for _ in range(50)]
    dataset, seen = Reading(lambda own, index: float(own.volumes[49 - index].sum()), volumes=volumes), []
    with forced(workers(2)) as outcome:
        for index, total in enumerate(wrap(DataLoader(dataset, None))):
            seen.append(total)
            if index == 19:
                volumes[29][100_003] = 1
    assert seen == [index == 20 for index in range(40)]
    assert outcome.guessed > 30


@pytest.mark.usefixtures("free_checks")
def test_loading_that_reads_more_records_than_can_be_checked_stays_in_the_trainer():
    dataset = Reading(lambda own, index: sum(one[0] for one in own.records), records=[[0] for _ in range(60_000)])
    seen = []
    with forced(workers(2)) as outcome:
        for total in wrap(DataLoader(dataset, None)):
            seen.append(total)
            dataset.records[-5][0] += 1
    assert seen == list(range(40))
    assert "reads_too_many_entries" in outcome.kinds


class Named(dict):
    __getattr__ = dict.__getitem__


def test_records_that_answer_to_any_attribute_are_loaded_ahead():
    dataset = Reading(lambda own, index: own.records[index].label, records=[Named(label=at) for at in range(SIZE)])
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(dataset, None))) == list(range(40))
    assert outcome.guessed > 30


def test_one_edited_value_in_a_record_of_40_mb_is_seen():
    record = {"volume": np.zeros(5_000_000)}
    before = fingerprint(record)
    record["volume"][1_000_003] = 1
    assert fingerprint(record) != before


def test_a_check_of_linked_records_ends_at_the_nearest_and_sees_a_neighbours_edit():
    nodes = [SimpleNamespace(label=0) for _ in range(SIZE)]
    for at, node in enumerate(nodes):
        node.neighbours = [nodes[(at * 7 + 1) % SIZE], nodes[(at * 13 + 500) % SIZE]]
    inside, before = Inside(), fingerprint(nodes[0])
    nodes[0].neighbours[1].neighbours[0].label = 1
    assert fingerprint(nodes[0], inside) != before
    assert len(inside.objects) == 500


def test_linked_records_that_take_longer_to_check_than_to_load_get_no_trial():
    nodes = [SimpleNamespace(label=at) for at in range(SIZE)]
    for at, node in enumerate(nodes):
        node.neighbours = [nodes[(at * 7 + 1) % SIZE], nodes[(at * 13 + 500) % SIZE]]
    dataset = Reading(lambda own, index: own.nodes[index].label, length=SIZE, nodes=nodes)
    with forced(workers(2)) as outcome:
        assert torch.cat(list(wrap(DataLoader(dataset, 60)))).tolist() == list(range(SIZE))
    assert (outcome.guessed, outcome.kinds) == (0, ["reads_too_many_entries"])


# What a memo keeps of the dataset, and how the label is read from that.
ALIASES = {
    "a record": (lambda own, index: own.records[index], lambda kept: kept["labels"][0]),
    "a part of one": (lambda own, index: (index, own.records[index]["labels"]), lambda kept: kept[1][0]),
    "a view": (lambda own, index: own.table[index], lambda kept: int(kept[0])),
}


@pytest.mark.parametrize("size", [40, SIZE])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_memo_that_refers_to_the_datasets_own_objects_follows_their_edits(alias, size):
    keep, label_of = ALIASES[alias]

    def read(own, index):
        if index not in own.memo:
            own.memo[index] = keep(own, index)
        return label_of(own.memo[index])

    dataset = Reading(read, memo={}, records=[{"labels": [0]} for _ in range(size)], table=np.zeros((size, 2)))
    with forced(workers(2)):
        loader = wrap(DataLoader(dataset, None))
        assert list(loader) == 40 * [0]
        dataset.table += 1
        for record in dataset.records:
            record["labels"][0] += 1
        assert list(loader) == 40 * [1]


def test_an_attribute_that_loading_points_at_a_record_is_that_record():
    def read(own, index):
        own.last = own.records[index]
        return index

    dataset = Reading(read, records=[{"seen": 0} for _ in range(40)])
    with forced(workers(2)):
        for _ in wrap(DataLoader(dataset, None)):
            assert any(dataset.last is one for one in dataset.records)


USES = [
    copy.copy,
    copy.deepcopy,
    lambda held: pickle.loads(pickle.dumps(held)),
    lambda held: type(held)(held) if not isinstance(held, defaultdict) else held.copy(),
    lambda held: repr(held),
]
OF_A_SEQUENCE = [
    sorted,
    list,
    lambda held: [*reversed(held)],
    lambda held: held + held,
    lambda held: np.array(held).size,
]
OF_A_DICT = [dict, lambda held: {**held}, lambda held: [*held.items()], lambda held: {} | held]


@given(st.data(), st.lists(st.integers(0, 9), min_size=1), st.sampled_from(lookups._KINDS))
def test_a_watched_container_behaves_as_a_plain_one_and_tells_of_each_entry_it_gives(data, numbers, kind):
    held, heard = kind() if issubclass(kind, dict) else kind([one] for one in numbers), []
    if isinstance(held, dict):
        held.update({at: [one] for at, one in enumerate(numbers)})
    use = data.draw(st.sampled_from(USES + (OF_A_DICT if isinstance(held, dict) else OF_A_SEQUENCE)))
    plain = use(held)
    with lookups.watching():
        lookups.watch(held, heard.append)
        watched = use(held)
    assert (type(held), type(watched), watched) == (kind, type(plain), plain)
    assert lookups.EVERY_KEY in heard or set(heard) == set(range(len(numbers)))


@pytest.mark.parametrize("kind", lookups._KINDS[:4])
def test_a_watched_subclass_keeps_its_type_and_its_copies_do_too(kind):
    subclass = type("Own", (kind,), {})
    held, heard = subclass([(1, 2), (3, 4)]), []
    with lookups.watching():
        lookups.watch(held, heard.append)
        assert held[1] in (2, (3, 4))
        assert heard == [1]
        copies = [copy.copy(held), copy.deepcopy(held), subclass(held)]
    assert [(type(one), one) for one in copies] == 3 * [(subclass, held)]


def test_loading_that_assigns_to_another_object_in_each_batch_does_not_restart_workers_for_each():
    def read(own, index):
        own.rows[index].parsed = [index]
        return index

    dataset = Reading(read, length=80, rows=[SimpleNamespace() for _ in range(80)])
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(dataset, None))) == list(range(80))
    assert [one.parsed for one in dataset.rows] == [[at] for at in range(80)]
    assert outcome.kinds == ["loading_writes"]


def test_a_draw_from_a_watched_list_takes_one_entry():
    held, heard = list(range(1000)), []
    with lookups.watching():
        lookups.watch(held, heard.append)
        drawn = random.Random(0).sample(held, 3)
    assert heard == drawn
