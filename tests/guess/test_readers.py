"""A reader that goes on where the last batch stopped stays with the trainer. One that seeks gets workers."""

import collections
import contextlib
import functools
import gzip
import io
import sqlite3
import tarfile
import tempfile
import time
import zipfile
import zlib
from itertools import islice, product

import lmdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from torch.utils.data import ConcatDataset, DataLoader, Sampler

from autotune import wrap
from autotune.job.live import job
from autotune.stamps import TICK_SECONDS
from tests.guess.forcing import QUEUE, forced, workers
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


def from_a_table(rows):
    chunks = pd.read_csv(rows, header=None, chunksize=1)
    return lambda: int(chunks.get_chunk()[0].iloc[0])


def from_parquet(rows):
    pq.write_table(pa.table({"n": range(100)}), path := rows.with_suffix(".parquet"))
    batches = pq.ParquetFile(path).iter_batches(1, use_threads=False)
    return lambda: next(batches)[0][0].as_py()


def from_arrow(_rows):
    batches = pa.table({"n": range(100)}).to_reader(1)
    return lambda: batches.read_next_batch()[0][0].as_py()


def from_audio(_rows):
    soundfile.write(file := io.BytesIO(), np.arange(100, dtype="int16"), 8000, format="wav")
    audio = soundfile.SoundFile(io.BytesIO(file.getvalue()))
    return lambda: int(audio.read(1, "int16")[0])


def lmdb_cursor(rows):
    store = lmdb.open(tempfile.mkdtemp(dir=rows.parent), lock=False)
    with store.begin(write=True) as writing:
        [writing.put(bytes([number]), b"") for number in range(100)]
    return store.begin().cursor()


def from_lmdb(rows):
    cursor = lmdb_cursor(rows)
    return lambda: cursor.next() and cursor.key()[0]


def from_sqlite(_rows):
    cursor = cursor_over_numbers()
    return lambda: cursor.fetchone()[0]


def from_an_array(_rows):
    numbers = np.arange(100).flat
    return lambda: int(next(numbers))


def from_a_checksum(_rows):
    packer = zlib.compressobj()
    return lambda: len(packer.compress(b"a") + packer.flush(zlib.Z_SYNC_FLUSH))


def in_a_rare_sample(own, index):
    if index % 13 == 12:
        return own.take()
    return -1


def in_an_expression(own, index):
    return [own.take() if one == 12 else -1 for one in [index % 13]][0]  # noqa: RUF015


def after_an_error(own, index):
    try:
        return 1 // (index % 13 - 12)
    except ZeroDivisionError:
        return own.take()


def past_a_bare_except(own, index):
    try:
        return in_a_rare_sample(own, index) // (1 - index % 2)
    except:  # noqa: E722
        return -2


def for_a_new_chunk(own, index):
    if index % 13 == 0:
        own.chunk = [own.take()]
    return own.chunk[0]


def once_the_chunk_is_used_up(own, _index):
    if not own.left:
        own.left, own.number = 13, own.take()
    own.left -= 1
    return own.number


def into_a_buffer(own, index):
    number = int(own.buffer[0])
    if index % 13 == 12:
        own.buffer[0] = own.take()
    return number


def through_a_memo(own, index):
    return own.memo(index // 13)


NATIVE_READERS = from_a_table, from_parquet, from_arrow, from_audio, from_lmdb, from_an_array, from_a_checksum
RARE_USES = (
    *(in_an_expression, after_an_error, past_a_bare_except),
    *(for_a_new_chunk, once_the_chunk_is_used_up, into_a_buffer, through_a_memo),
)


@pytest.mark.parametrize(
    ("reader", "use"),
    [*product(NATIVE_READERS, [in_a_rare_sample]), *product([from_sqlite, from_lmdb], RARE_USES)],
    ids=lambda function: function.__name__,
)
@pytest.mark.parametrize("own_workers", [0, 1])
def test_a_native_reader_that_loading_moves_only_now_and_then_gives_each_row_once(rows, reader, use, own_workers):
    def run(wrapped):
        take = reader(rows)
        state = {"left": 0, "buffer": np.zeros(1), "memo": functools.cache(lambda _: take())}
        time.sleep(TICK_SECONDS)
        loader = DataLoader(Reading(use, 96, take=take, **state), 2, collate_fn=list, num_workers=own_workers)
        return list(wrapped(loader))

    with forced({0: workers(2), 20: None, 24: workers(2)}):
        assert run(wrap) == run(iter)


def padding_from_audio(rows):
    soundfile.write(path := rows.with_suffix(".wav"), np.arange(1, 100, dtype="int16"), 8000)
    audio = soundfile.SoundFile(path)
    return lambda count: audio.read(count, "int16").tolist()


def padding_from_lmdb(rows):
    cursor = lmdb_cursor(rows)
    keys = cursor.iternext(values=False)
    return lambda count: list(islice(keys, count))


@pytest.mark.parametrize("reader", [padding_from_audio, padding_from_lmdb])
@pytest.mark.parametrize("settings", [workers(2), QUEUE])
def test_a_native_reader_from_which_most_samples_take_nothing_gives_each_row_once(rows, reader, settings):
    def run(wrapped):
        dataset = Reading(lambda own, index: own.take(index % 13 // 12 * 3), 80, take=reader(rows))
        time.sleep(TICK_SECONDS)
        return list(wrapped(DataLoader(dataset, 2, collate_fn=list)))

    with forced({0: settings, 20: None, 24: settings}):
        assert run(wrap) == run(iter)


def test_a_memo_that_a_cursor_fills_leaves_the_cursor_where_the_plain_run_does():
    def run(wrapped):
        cursor = cursor_over_numbers()
        dataset = Reading(lambda own, index: own.kept[index // 13], 80, kept=collections.defaultdict(cursor.fetchone))
        return list(wrapped(DataLoader(dataset, 2, collate_fn=list))), cursor.fetchone()

    with forced(workers(1)):
        assert run(wrap) == run(iter)


@pytest.mark.parametrize("own_workers", [0, 1])
def test_rare_branches_that_move_no_reader_cost_one_rehearsal_each(own_workers):
    def read(own, index):
        if index % 13 == 12:
            return own.cursor.execute("select -?", [index]).fetchone()[0]
        try:
            return own.cursor.execute("select ?", [index // (index % 17 - 16)]).fetchone()[0]
        except ZeroDivisionError:
            return 0

    def run(wrapped):
        dataset = Reading(read, 100, cursor=sqlite3.connect(":memory:").cursor())
        return list(wrapped(DataLoader(dataset, None, num_workers=own_workers)))

    with forced(workers(2)) as outcome:
        assert run(wrap) == run(iter)
    assert (outcome.kinds, outcome.guessed > 85) == ([], True)
    (tuner,) = job.current()._tuners.values()
    assert tuner.controller.window.skip > 16  # no trial is judged by those restarts


class AskingForTheLength(Sampler):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        index = 0
        while index < len(self.dataset):
            yield index
            index += 1


def test_a_sampler_may_run_code_of_the_datasets_that_no_rehearsal_has():
    dataset = Querying(cursor=sqlite3.connect(":memory:").cursor())
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(dataset, None, sampler=AskingForTheLength(dataset)))) == EVERY
    assert (outcome.kinds, outcome.guessed > 30) == ([], True)


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize("reads_on", [False, True])
def test_a_stage_that_uses_a_native_reader_in_a_rare_branch_gives_each_row_once(rows, reads_on):
    def stage(take, number):
        work()
        if number % 30 == 29:
            return take() if reads_on else -number
        return -1

    def read(stream):
        return map(functools.partial(stage, stream.take), range(200))

    assert (compared(lambda: loader_of(read, take=from_lmdb(rows))()).guessed > 100) != reads_on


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
