"""Several costly functions of one stream run ahead together, or as many of them as can be foreseen."""

import random
from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.guess.streams import Stream, compared, epochs, loader_of, square, work

pytestmark = pytest.mark.usefixtures("simulated_clock")

ITEMS = 200
# One function alone could not give so many guesses.
MORE_THAN_ONE_STAGE = 1.5 * ITEMS


def decode(item):
    work()
    work()
    return {"item": item, "pixels": np.full(3, item)}


def normalise(row):
    work()
    row["pixels"] = row["pixels"] / 2
    return row


def collate(rows):
    work()
    work()
    return [row["pixels"].sum() for row in rows]


def chained(_stream):
    return map(normalise, map(decode, range(ITEMS)))


def shuffled(rows, size=9):
    generator, buffer = random.Random(0), []
    for row in rows:
        buffer.append(row)
        if len(buffer) > size:
            yield buffer.pop(generator.randrange(size))
    yield from buffer


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_function_gets_the_real_results_of_the_one_before_it(count):
    outcome = compared(loader_of(chained), partial(epochs, times=2), count)
    assert outcome.guessed > 2 * MORE_THAN_ONE_STAGE
    assert not outcome.findings


def test_the_collate_function_joins_them():
    outcome = compared(lambda: DataLoader(Stream(chained), 4, collate_fn=collate))
    assert outcome.guessed > 2 * ITEMS


def test_a_filter_may_stand_between_them():
    def read(_stream):
        return (normalise(row) for row in map(decode, range(ITEMS)) if row["item"] % 4)

    assert compared(loader_of(read)).guessed > MORE_THAN_ONE_STAGE


class Source:
    def __init__(self, scale):
        self.scale = scale

    def load(self, item):
        work()
        return item * self.scale


def mixed(stream):
    return (stream.sources[item % 2].load(item // 2) for item in range(ITEMS))


def test_sources_that_share_a_method_each_keep_their_own_results():
    outcome = compared(lambda: DataLoader(Stream(mixed, sources=[Source(2), Source(3)]), 4))
    assert outcome.guessed > 0.8 * ITEMS


@pytest.mark.parametrize("changed", [0, 1])
def test_an_edit_to_any_source_reaches_the_next_item(changed):
    def loop(loader):
        batches = []
        for number, batch in enumerate(loader):
            batches.append(batch)
            loader.dataset.sources[changed].scale += number == 25
        return batches

    outcome = compared(lambda: DataLoader(Stream(mixed, sources=[Source(2), Source(3)]), 4), loop)
    assert outcome.guessed > 0.8 * ITEMS


def test_the_others_go_on_when_the_first_function_is_no_longer_called():
    def read(_stream):
        for item in range(ITEMS):
            yield normalise(decode(item) if item < 40 else {"item": item, "pixels": np.ones(3)})

    outcome = compared(loader_of(read))
    assert outcome.guessed > ITEMS
    assert not outcome.findings


def augment(row):
    work()
    return row["pixels"] * random.random()


@pytest.mark.parametrize("obstacle", ["shuffle", "draws"])
def test_the_costlier_function_goes_on_alone_where_the_other_cannot_run_ahead(obstacle):
    def read(_stream):
        rows = map(decode, range(ITEMS))
        if obstacle == "shuffle":
            return map(normalise, shuffled(rows))
        return map(augment, rows)

    outcome = compared(loader_of(read))
    assert outcome.guessed > ITEMS / 2
    assert not outcome.findings


def test_a_later_function_writes_each_line_of_its_file_once(tmp_path):
    log = tmp_path / "log"

    def note(row):
        work()
        with log.open("a") as file:
            print(row["item"], file=file)
        return row

    def loop(loader):
        log.write_text("")
        return list(loader), log.read_text()

    compared(loader_of(lambda _: map(note, map(decode, range(ITEMS)))), loop)


def test_a_function_reads_what_the_one_before_it_wrote():
    class Scaling:
        def measure(self, item):
            work()
            self.largest = max(self.largest, item * 7 % 150)
            return item

        def apply(self, item):
            work()
            return item / self.largest

    def read(stream):
        stream.scaling.largest = 1
        return map(stream.scaling.apply, map(stream.scaling.measure, range(ITEMS)))

    assert compared(lambda: DataLoader(Stream(read, scaling=Scaling()), 4)).guessed


def test_an_error_of_a_later_function_arrives_at_its_item():
    def check(number):
        work()
        if number % 1000 == 900:
            raise ValueError(number)
        return number

    def read(_stream):
        for number in map(square, range(ITEMS)):
            try:
                yield check(number)
            except ValueError:
                yield -1

    assert compared(loader_of(read)).guessed > MORE_THAN_ONE_STAGE


STEPS = {
    "map": partial(map, normalise),
    "filter": partial(filter, lambda row: row["item"] % 3),
    "shuffle": shuffled,
    "repeat": lambda rows: (one for row in rows for one in (row, row)),
}


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=4), st.integers(1, 7), st.integers(1, 3))
def test_any_pipeline_gives_the_plain_runs_batches(steps, batch_size, count):
    def read(_stream):
        rows = map(decode, range(80))
        for step in steps:
            rows = STEPS[step](rows)
        return rows

    compared(lambda: DataLoader(Stream(read), batch_size, collate_fn=collate), count=count)
