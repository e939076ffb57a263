"""State that loading reaches by a key or a name that it works out as it runs."""

import argparse
import dataclasses
import decimal
import importlib
import sys
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import cached, wrap
from tests.guess.forcing import QUEUE, forced, workers
from tests.guess.reading import Reading


@pytest.mark.parametrize("schedule", [{0: QUEUE, 10: None, 14: QUEUE, 20: None}, {0: workers(2), 8: QUEUE, 20: None}])
@pytest.mark.parametrize("place", [lambda index: index * 25 + 3, lambda index: -7 - index], ids=["stride", "backwards"])
def test_a_record_that_loading_edits_is_edited_once(schedule, place):
    def end_token(records):
        records[0]["ids"].append(2)
        return len(records[0]["ids"])

    dataset = Reading(lambda own, index: own.records[place(index)], records=[{"ids": [1]} for _ in range(8000)])
    with forced(schedule):
        assert list(wrap(DataLoader(dataset, collate_fn=end_token))) == 40 * [2]
    assert sum(len(one["ids"]) - 1 for one in dataset.records) == 40


CALLS = {
    "import_module": lambda index: importlib.import_module("repairs").repair(index),
    "__import__": lambda index: __import__("repair" + chr(115)).repair(index),
    "sys.modules": lambda index: sys.modules["repairs"].repair(index),
    "getattr": lambda index: getattr(importlib.import_module("repairs"), "repairs"[:-1].lower())(index),
    "a key like a module": lambda index: __import__({"tests": "REPAIRS"}["tests"].lower()).repair(index),
    "one of two spelt out": lambda index: sys.modules["tests"] and sys.modules["REPAIRS".lower()].repair(index),
    "part of the name": lambda index: __import__("tests".replace("tests", "REPAIRS").lower()).repair(index),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_rare_branch_into_a_module_sees_its_state_and_leaves_its_writes(tmp_path, monkeypatch, request, call):
    source = "OFFSET, log = 0, []\ndef repair(index):\n    log.append(index)\n    return index + OFFSET\n"
    (tmp_path / "repairs.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("repairs"))
    repairs, seen = importlib.import_module("repairs"), []
    with forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(Reading(lambda _, index: call(index) if index % 10 == 9 else index), None)):
            seen.append(sample)
            repairs.OFFSET = 1000 * (len(seen) > 24)
    assert (seen[9::10], repairs.log) == ([9, 19, 1029, 1039], [9, 19, 29, 39])
    assert outcome.guessed > 25


def test_decimals_precision_reaches_the_very_next_batch():
    seen = []
    with decimal.localcontext() as context, forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(Reading(lambda _, index: str(decimal.Decimal(1) / 3)), None)):
            seen.append(len(sample))
            context.prec = 4 if len(seen) >= 20 else 28
    assert seen == 20 * [30] + 20 * [6]
    assert outcome.guessed > 25


class Trainer:
    scale = 1

    def __call__(self):
        return self


@pytest.mark.parametrize("weak", [weakref.proxy, weakref.ref])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.filterwarnings("ignore:autotune")
def test_a_change_behind_a_weak_reference_reaches_the_very_next_batch(weak, is_cached):
    trainer, seen = Trainer(), []
    dataset = Reading(lambda own, _: own.trainer().scale, trainer=weak(trainer))
    with forced(workers(2)) as outcome:
        loader = wrap(DataLoader(cached(dataset, ram_gb=0.01) if is_cached else dataset, None))
        for _ in range(2):
            for sample in loader:
                seen.append(sample)
                trainer.scale = 1 + (len(seen) >= 60)
    assert seen == 60 * [1] + 20 * [2]
    assert outcome.guessed > 40


@dataclasses.dataclass
class Config:
    size: int = 1
    step: int = 0


@pytest.mark.parametrize("config", [Config, lambda: argparse.Namespace(size=1, step=0)], ids=["dataclass", "argparse"])
def test_a_count_that_the_loop_keeps_in_the_datasets_config_stops_no_workers(config):
    dataset, seen = Reading(lambda own, _: own.config.size, config=config()), []
    with forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(dataset, None)):
            seen.append(sample)
            dataset.config.step, dataset.config.size = len(seen), 1 + (len(seen) >= 20)
    assert (seen, outcome.guessed > 30) == (20 * [1] + 20 * [2], True)


READING_EVERY_FIELD = {
    "a late comparison": (Config, lambda own, index: index > 10 and own.config == own.usual),
    "a late repr": (Config, lambda own, index: index > 10 and f"{own.config}"),
    "argparse's repr": (lambda: argparse.Namespace(step=0), lambda own, _: f"{own.config}"),
}


@pytest.mark.parametrize(("config", "read"), READING_EVERY_FIELD.values(), ids=READING_EVERY_FIELD)
def test_a_field_that_loading_reads_without_naming_it_is_watched(config, read):
    def run(wrapped):
        dataset, seen = Reading(read, config=config(), usual=config()), []
        for sample in wrapped(DataLoader(dataset, None)):
            seen.append(sample)
            dataset.config.step = len(seen) // 25
        return seen

    with forced(workers(2)) as outcome:
        assert run(wrap) == run(iter)
    assert outcome.guessed > 25


def test_the_queue_leaves_no_trace_in_a_layer_that_the_loop_sets_to_training():
    layer = torch.nn.BatchNorm1d(1).eval()
    with torch.no_grad(), forced(QUEUE):
        loader = wrap(DataLoader(Reading(lambda own, _: own.layer(torch.ones(2, 1)), 10, layer=layer), None))
        list(loader)
        layer.train()
        list(loader)
    assert layer.num_batches_tracked == 10
