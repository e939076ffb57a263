"""A reader that goes on where the last batch stopped stays with the trainer. One that seeks gets workers."""

import contextlib
import functools
import gzip
import io
import sqlite3
import tarfile
import time
import zipfile

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader

from autotune import wrap
from autotune.stamps import TICK_SECONDS
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading
from tests.guess.streams import compared, loader_of, work

EVERY = list(range(40))


@pytest.fixture
def rows(tmp_path):
    """A file of numbers, in lines of four bytes."""
    (path := tmp_path / "rows").write_text("".join(f"{number:03}\n" for number in range(200)))
    time.sleep(TICK_SECONDS)
    return path


def test_a_file_that_is_read_in_order_stays_with_the_trainer(tmp_path):
    (tmp_path / "rows").write_text("\n".join(map(str, EVERY)))
    with open(tmp_path / "rows") as file, forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(Reading(lambda self, _: int(self.file.readline()), file=file), None))) == EVERY
    assert (outcome.kinds, outcome.guessed) == (["holds_a_position"], 0)


def kept_in_an_attribute(own, _key, make):
    own.kept = own.kept or make()
    return own.kept


def kept_in_a_dict(own, key, make):
    if key not in own.by_key:
        own.by_key[key] = make()
    return own.by_key[key]


def kept_in_a_memo(own, key, _make):
    return own.memo(key)


READERS = {
    "a file": open,
    "a compressed file": lambda path: io.TextIOWrapper(gzip.GzipFile(f"{path}.gz")),
    "an iterator": lambda _: iter(range(100)),
    "a generator": lambda _: (number for number in range(100)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("keep", [kept_in_an_attribute, kept_in_a_dict, kept_in_a_memo])
@pytest.mark.parametrize(("first", "own_workers"), [(0, 0), (15, 0), (0, 1), (15, 1)])
def test_a_reader_that_is_made_on_first_use_gives_each_row_once(tmp_path, reader, keep, first, own_workers):
    def read(own, index):
        time.sleep(0)
        if index < first:
            return -1
        return int(next(keep(own, index % 3, make)))

    def run(wrapped):
        dataset = Reading(read, kept=None, by_key={}, memo=functools.cache(lambda _: make()))
        return list(wrapped(DataLoader(dataset, None, num_workers=own_workers)))

    rows, make = "\n".join(map(str, range(100))), functools.partial(READERS[reader], tmp_path / "rows")
    (tmp_path / "rows").write_text(rows)
    (tmp_path / "rows.gz").write_bytes(gzip.compress(rows.encode()))
    time.sleep(TICK_SECONDS)
    with forced(workers(2)):
        assert run(wrap) == run(iter)


@pytest.mark.parametrize("seeks", [False, True])
def test_a_dataset_that_reads_the_clock_gets_workers_only_if_it_seeks_in_its_file(tmp_path, seeks):
    def read(own, index):
        own.file = own.file or (tmp_path / "rows").open("rb")
        if seeks:
            own.file.seek(index)
        return own.file.read(1)[0], time.time()

    (tmp_path / "rows").write_bytes(bytes(EVERY))
    time.sleep(TICK_SECONDS)
    with forced(workers(2)) as outcome:
        assert [row for row, _ in wrap(DataLoader(Reading(read, file=None), None))] == EVERY
    assert (outcome.guessed > 30) == seeks


def from_the_start_at_the_end(file):
    if not (line := file.readline()):
        file.seek(0)
    return line or file.readline()


def and_then_a_seek(file):
    line = file.readline()
    file.seek(file.tell())
    return line


READS_ON = {
    "a line": lambda file: file.readline(),
    "the next": next,
    "from the start at the end": from_the_start_at_the_end,
    "and then a seek": and_then_a_seek,
}


@pytest.mark.parametrize("mode", ["r", "rb"])
@pytest.mark.parametrize("read_on", READS_ON)
@pytest.mark.parametrize("own_workers", [0, 1])
def test_a_file_that_only_a_rare_sample_reads_on_in_gives_each_row_once(rows, mode, read_on, own_workers):
    def read(own, index):
        return int(READS_ON[read_on](own.file)) if index % 11 == 10 else -1

    def run(wrapped):
        with rows.open(mode) as file:
            return list(wrapped(DataLoader(Reading(read, 80, file=file), None, num_workers=own_workers)))

    with forced(workers(2)):
        assert run(wrap) == run(iter)


def cursor_over_numbers():
    counting = "with recursive n(i) as (select 0 union all select i + 1 from n limit 99) select i from n"
    return sqlite3.connect(":memory:").execute(counting)


class Fetching(Reading):
    def __getitem__(self, _index):
        self.cursor = self.cursor or cursor_over_numbers()
        return self.cursor.fetchone()[0]


class Querying(Reading):
    def __getitem__(self, index):
        self.cursor = self.cursor or sqlite3.connect(":memory:").cursor()
        return self.cursor.execute("select ?", [index]).fetchone()[0]


def test_a_joined_dataset_that_reads_on_is_not_excused_by_an_earlier_one_that_seeks():
    def run(wrapped):
        joined = ConcatDataset([Querying(cursor=None), Fetching(cursor=None)])
        return list(wrapped(DataLoader(joined, None, num_workers=1)))

    with forced(workers(2)) as outcome:
        assert run(wrap) == run(iter)
    assert outcome.guessed > 10


def test_a_reader_that_a_failed_batch_opened_is_rehearsed_when_a_later_one_uses_it():
    def read(own, index):
        if index % 7 or not index:
            return -1
        own.cursor = own.cursor or cursor_over_numbers()
        if index in (7, 14):
            raise OSError("damaged")
        return own.cursor.fetchone()[0]

    def run(wrapped):
        batches, got = iter(wrapped(DataLoader(Reading(read, 80, cursor=None), None, num_workers=1))), []
        for _ in range(80):
            with contextlib.suppress(OSError):
                got.append(next(batches))
        return got

    with forced(workers(2)):
        assert run(wrap) == run(iter)


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize("reader", ["a file", "a cursor"])
def test_a_stage_that_opens_a_reader_late_gives_each_row_once(rows, reader):
    def stage(memo, number):
        work()
        if number < 40:
            return -1
        return int(next(memo())[0 if reader == "a cursor" else slice(3)])

    def read(stream):
        return map(functools.partial(stage, stream.memo), range(100))

    make = cursor_over_numbers if reader == "a cursor" else rows.open
    assert compared(lambda: loader_of(read, memo=functools.cache(lambda: make()))()).guessed > 10


def first_line_from(file, index):
    file.seek(4 * index)
    return int(next(iter(file)))


def and_back_again(file, index):
    before = file.tell()
    file.seek(4 * index)
    number = int(file.read(4))
    file.seek(before)
    return number


def zipped(rows):
    with zipfile.ZipFile(path := rows.with_suffix(".zip"), "w") as archive:
        for index in EVERY:
            archive.writestr(str(index), str(index))
    return zipfile.ZipFile(path)


def tarred(rows):
    with tarfile.open(path := rows.with_suffix(".tar"), "w") as archive:
        archive.add(rows, "rows")
    (archive := tarfile.open(path)).getmembers()  # noqa: SIM115
    return archive


def arrays(rows):
    np.savez(path := rows.with_suffix(".npz"), **{str(index): index for index in EVERY})
    return np.load(path)


SEEKS = {
    "text that is iterated over": (open, first_line_from),
    "a position that is restored": (lambda rows: rows.open("rb"), and_back_again),
    "a file in memory": (lambda rows: io.BytesIO(rows.read_bytes()), first_line_from),
    "an archive": (zipped, lambda archive, index: int(archive.read(str(index)))),
    "a tar file": (tarred, lambda archive, index: first_line_from(archive.extractfile("rows"), index)),
    "arrays": (arrays, lambda archive, index: int(archive[str(index)])),
}


@pytest.mark.parametrize("kind", SEEKS)
def test_a_reader_that_seeks_gets_workers(rows, kind):
    make, read = SEEKS[kind]
    with make(rows) as file, forced(workers(2)) as outcome:
        time.sleep(TICK_SECONDS)
        assert list(wrap(DataLoader(Reading(lambda own, index: read(own.file, index), file=file), None))) == EVERY
    assert (outcome.kinds, outcome.guessed > 30) == ([], True)
