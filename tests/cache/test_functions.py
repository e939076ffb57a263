"""The user's own functions. A test counts real calls by a clock that they read, which is no state of theirs."""

import functools
import linecache
import logging
import os
import pprint
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torch.utils.data import DataLoader, Dataset, IterableDataset

import autotune
from autotune.cache import functions
from autotune.cache.caches import open_cache, through_cache
from autotune.cache.candidates import candidate_codes
from autotune.cache.estimate import Survey, take_left
from autotune.cache.parts import Parts
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetching
from autotune.stamps import TICK_SECONDS
from tests.cache.fixtures import settle

pytestmark = [pytest.mark.usefixtures("own_place"), pytest.mark.filterwarnings("error:autotune")]
SCALE = 1
show = print


def test_a_marked_function_is_called_once_for_all_workers_and_gives_private_copies():
    @autotune.cached
    def stamped(index):
        return np.array([index, time.time_ns()])

    def collate(indices):
        (result := stamped(indices[0]))[0] += 1
        return result.tolist()

    first, second = (list(DataLoader(range(6), num_workers=workers, collate_fn=collate)) for workers in (2, 1))
    assert first == second == list(map(collate, zip(range(6))))
    assert [index for index, _ in first] == [1, 2, 3, 4, 5, 6]


def test_a_marked_method_follows_all_that_it_reads_and_nothing_else(tmp_path, monkeypatch):
    class Clips:
        offset = 0

        def __init__(self):
            self.paths, self.gain, self.epoch = [tmp_path / "a", tmp_path / "b"], torch.ones(2), 0

        @property
        def shifted(self):
            return self.gain + self.offset

        @autotune.cached
        def load(self, index, power=1):
            return (int(self.paths[index].read_text()) * SCALE * self.shifted.sum().item()) ** power, time.time_ns()

    def write(name, text):
        (tmp_path / name).write_text(text)
        settle()

    write("a", "1"), write("b", "5")
    clips = Clips()
    kept = clips.load(0)
    clips.epoch, clips.paths[1] = 1, None
    assert clips.load(0) == Clips().load(0) == kept
    changes = [
        (lambda: write("a", "2"), 4),
        (lambda: (tmp_path / "a").write_text("3"), 6),
        (lambda: (tmp_path / "a").write_text("4"), 8),
        (lambda: clips.paths.__setitem__(0, tmp_path / "b"), 10),
        (lambda: clips.gain.mul_(2), 20),
        (lambda: setattr(Clips, "offset", 1), 30),
        (lambda: monkeypatch.setitem(globals(), "SCALE", 2), 60),
        (lambda: setattr(Clips, "shifted", property(lambda self: -self.gain)), -40),
    ]
    for change, expected in changes:
        change()
        assert clips.load(0)[0] == expected
    assert clips.load(0, power=2)[0] == 1600


def test_edited_code_is_never_served_the_old_results():
    def results(helper):
        namespace = {"autotune": autotune, "time": time}
        source = f"def helper(x): return {helper}\n@autotune.cached\ndef f(x): return helper(x), time.time_ns()"
        exec(compile(source, "train.py", "exec"), namespace)
        return namespace["f"](3)

    assert results("x + 1") == results("x + 1")
    assert [results(helper)[0] for helper in ("x + 2", "x * 2")] == [5, 6]


def test_a_marked_function_that_draws_says_so_and_goes_on_drawing():
    noisy = autotune.cached(lambda _: random.random())
    with pytest.warns(UserWarning, match="does not keep .* draws random numbers"):
        assert len({noisy(0) for _ in range(3)}) == 3


@pytest.mark.parametrize("generator", [random.Random, random.SystemRandom, np.random.default_rng])
def test_a_marked_function_that_makes_an_unseeded_generator_goes_on_drawing(generator):
    noisy = autotune.cached(lambda _: generator().random())
    with pytest.warns(UserWarning, match="does not keep .* no fixed seed"):
        assert len({noisy(0) for _ in range(4)}) == 4


def test_a_marked_function_follows_the_data_that_it_names_in_a_package(monkeypatch):
    @autotune.cached
    def size():
        is_new = sys.version_info > (3,) and np.float32(np.pi) > 3
        return int(sys.argv[-1]) * Image.MAX_IMAGE_PIXELS * is_new, time.time_ns()

    monkeypatch.setattr(sys, "argv", ["train.py", "32"])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert size() == size()
    sys.argv[1] = "64"
    assert size()[0] == 64
    Image.MAX_IMAGE_PIXELS = 2
    assert size()[0] == 128


def test_a_marked_function_may_be_given_a_method_of_a_native_type():
    stamped = autotune.cached(lambda normalise: (normalise("Ab"), time.time_ns()))
    assert stamped(str.lower) == stamped(str.lower)
    assert stamped(str.upper)[0] == "AB"


def test_an_error_while_looking_for_paths_never_reaches_the_function(monkeypatch):
    monkeypatch.setattr("autotune.cache.file_arguments._texts_in", None)
    assert autotune.cached(lambda: Image.new("L", (2, 3)).size)() == (2, 3)


def scaled(number):
    return number * scaled.factor


def by_attribute(_folder):
    return scaled(1)


def by_query(_folder):
    return len(pd.DataFrame({"a": range(9)}).query("a < @SCALE"))


def by_expansion(_folder):
    return int(os.path.expandvars("$SCALE"))


def by_access(folder):
    return 1 + os.access(folder / "sidecar", os.R_OK)


@pytest.mark.parametrize("read", [by_attribute, by_query, by_expansion, by_access])
def test_a_setting_that_is_read_indirectly_is_followed(tmp_path, monkeypatch, read):
    stamped = autotune.cached(lambda: (read(tmp_path), time.time_ns()))
    for scale in (1, 2):
        monkeypatch.setattr(scaled, "factor", scale, raising=False)
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setenv("SCALE", str(scale))
        assert stamped()[0] == scale
        assert stamped() == stamped()
        (tmp_path / "sidecar").touch()
        settle()


@pytest.mark.parametrize(
    "view", [lambda one: one[:, :, ::-1], lambda one: np.asarray(Image.fromarray(one)), lambda one: one[::2].T]
)
def test_a_strided_or_read_only_array_comes_back_as_it_was(view):
    made = autotune.cached(lambda: (view(np.arange(60, dtype="u1").reshape(4, 5, 3)), time.time_ns()))
    original, (_, called_at), (kept, kept_at) = made()[0], made(), made()  # the first call may import
    assert (kept_at, kept.strides, kept.flags.writeable) == (called_at, original.strides, original.flags.writeable)
    assert np.array_equal(original, kept)


@pytest.mark.parametrize("view", [lambda one: one[::2], lambda one: np.broadcast_to(one, one.shape)])
def test_a_strided_or_read_only_array_of_objects_stays_as_it_was(view):
    made = autotune.cached(lambda: view(np.array(list("abcd"), dtype=object)))
    with pytest.warns(UserWarning, match="array of objects"):
        first, _, last = made(), made(), made()
    assert (last.strides, last.flags.writeable) == (first.strides, first.flags.writeable)


def test_a_function_whose_native_draws_rarely_show_is_not_kept(monkeypatch):
    class Dropping(Dataset):
        def __len__(self):
            return 8

        def tokens(self, index):
            return index + time.rarely_one()

        def __getitem__(self, index):
            return self.tokens(index)

    monkeypatch.setattr(functions, "_REPEATED_SECONDS", 60)
    monkeypatch.setattr(time, "rarely_one", iter([0] * 9 + [1] + [0] * 99).__next__, raising=False)
    with open_cache(dataset := Dropping(), 0.1, keeps_samples=False, keeps_functions=True).serving(8):
        [dataset[index] for index in range(8)]
    assert "another result" in take_left().functions["tokens"]


@pytest.mark.parametrize("as_path", [str, Path, lambda path: [str(path)]])
def test_a_small_file_that_native_code_reads_beside_a_large_one_is_followed(tmp_path, as_path):
    @autotune.cached
    def labelled(index):
        label = parquet.read_table(as_path(tmp_path / f"{index}.parquet"))["label"][0].as_py()
        return len((tmp_path / "picture").read_bytes()), label, time.time_ns()

    (tmp_path / "picture").write_bytes(bytes(1_000_000))
    for label in (1, 2):
        for index in range(12):
            parquet.write_table(pyarrow.table({"label": [label]}), tmp_path / f"{index}.parquet")
        settle()
        assert [labelled(index)[1] for index in range(12)] == [label] * 12
        assert labelled(11) == labelled(11)


@pytest.mark.parametrize("broken", ["get", "note"])
def test_an_error_of_the_caches_own_has_a_function_called_once_and_its_own_error_passes(monkeypatch, capsys, broken):
    monkeypatch.setattr(Parts, broken, None)
    inverse = autotune.cached(lambda x: print(x) or 1 / x)
    assert inverse(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        inverse(0)
    assert capsys.readouterr().out == "2\n0\n"


def test_with_the_cache_off_a_marked_function_is_always_called(monkeypatch, own_place):
    monkeypatch.setenv("AUTOTUNE_NO_CACHE", "1")
    stamped = autotune.cached(lambda: time.perf_counter_ns())
    assert (stamped() < stamped(), list(own_place.iterdir())) == (True, [])


@pytest.mark.parametrize(("given", "options"), [(lambda: 1, {"ram_gb": 1}), (len, {}), (functools.partial(len), {})])
def test_what_it_cannot_take_is_named(given, options):
    with pytest.raises(autotune.AutotuneError, match=r"no arguments|plain function"):
        autotune.cached(given, **options)


def write_video(path, level):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 5, (32, 32))
    for _ in range(3):
        writer.write(np.full((32, 32, 3), level, "u1"))
    writer.release()
    settle()


def with_pyav(path):
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray() for frame in video.decode(video=0)])


def with_opencv(path):
    return cv2.VideoCapture(str(path)).read()[1]


class Clips(Dataset):
    def __init__(self, read, folder):
        self.read, self.folder, self.count, self.rows = read, folder, 0, [np.zeros(3)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(self, index), random.random()

    def frames(self, _):
        return with_pyav(self.folder / "a.mp4")

    def by_a_function(self, _):
        return with_opencv(self.folder / "a.mp4") * (random.random() < 2)

    def counted(self, _):
        self.count += 1

    def printed(self, index):
        print(index)

    def printed_late(self, index):
        for number in range(2000):
            abs(number)
        print(index)

    def printed_under_another_name(self, index):
        show(index)

    def printed_late_under_another_name(self, index):
        show(sum(abs(-number) for number in range(2000)) + index)

    def streamed_late_by_a_package(self, index):
        pprint.pp(sum(abs(-number) for number in range(2000)) + index)

    def silent_and_long(self, index):
        if index < 0:
            print("no such clip")
        return sum(abs(-number) for number in range(20_000))

    def streamed(self, index):
        sys.stdout.write(f"{index}\n")

    def written_natively(self, _):
        cv2.imwrite(str(self.folder / "seen.png"), np.zeros((2, 2), "u1"))

    def by_worker(self, _):
        return torch.utils.data.get_worker_info() is None

    def ticking(self, _):
        return time.perf_counter_ns()

    def quiet(self, index):
        logging.getLogger("clips").debug("loading %s", index)
        if index < 0:
            print("no such clip", file=sys.stderr)
        return with_pyav(self.folder / "a.mp4")

    def reseeding(self, _):
        torch.manual_seed(0)

    def logged(self, index):
        logging.getLogger("clips").warning(index)

    def written(self, _):
        with open(self.folder / "log", "a") as log:
            log.write("x")

    def unseeded(self, _):
        return np.random.default_rng().random()

    def rarely_random(self, index):
        return index + (random.Random().random() < 1e-9)

    def rarely_random_in_torch(self, index):
        (generator := torch.Generator()).seed()
        return index + (torch.rand(1, generator=generator).item() < 1e-9)

    def rarely_random_by_the_clock(self, index):
        return index + (np.random.default_rng(time.time_ns()).random() < 1e-9)

    def rarely_random_in_opencv(self, index):
        return index + (cv2.randu(np.zeros(1), 0, 1)[0] < 1e-9)

    def by_any_name(self, _):
        return globals()["SCALE"]

    def with_a_view(self, _):
        return (whole := np.zeros(9)), whole[:5]

    def with_a_tensor_on_it(self, _):
        return (whole := np.zeros(9)), torch.from_numpy(whole)

    def seeded_by_its_index(self, index):
        return random.Random(index).random() + np.random.default_rng(index).random()

    def by_a_thread(self, _):
        time.sleep(0.002)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit((self.folder / "level").read_text).result()

    def own_row(self, _):
        return self.rows[0]

    def unseen(self, _):
        settings = cv2.FileStorage(str(self.folder / "a.json"), cv2.FILE_STORAGE_READ)
        return settings.getNode("level").real()


def run_epochs(name, folder, *, is_cached, between=lambda epoch: None):
    dataset, survey, batches = Clips(getattr(Clips, name), folder), Survey(), []
    cache = open_cache(dataset, 0.1, keeps_samples=False, keeps_functions=True) if is_cached else None
    random.seed(0), torch.manual_seed(0)
    for epoch in range(4):
        between(epoch)
        fetch = through_cache(Fetching(dataset, False, lambda sample: sample, False), cache).start()
        for index in range(len(dataset)):
            batches.append(digest(fetch(index)))
            survey.add(take_left() or Survey())
    return batches, dataset.count, survey


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("frames",) * 2,
        ("quiet",) * 2,
        ("silent_and_long",) * 2,
        ("seeded_by_its_index",) * 2,
        ("by_a_function", "with_opencv"),
    ],
)
def test_the_outermost_pure_function_is_found_and_follows_a_file_that_native_code_reads(tmp_path, name, kept):
    def between(epoch):
        if epoch in (0, 3):
            write_video(tmp_path / "a.mp4", 50 * epoch)

    batches, _, survey = run_epochs(name, tmp_path, is_cached=True, between=between)
    assert batches == run_epochs(name, tmp_path, is_cached=False, between=between)[0]
    assert [name for name, refusal in survey.functions.items() if refusal is None] == [kept]
    assert survey.hits >= 4


IMPURE = {
    "counted": "changes its arguments, its object",
    "printed": "prints",
    "printed_under_another_name": "prints",
    "printed_late": "prints",
    "printed_late_under_another_name": "prints",
    "streamed_late_by_a_package": "prints",
    "streamed": "prints",
    "by_worker": "depends on get_worker_info",
    "reseeding": "seeds them",
    "ticking": "another result each time",
    "logged": "logs or warns",
    "written": "writes a file",
    **dict.fromkeys(
        ["unseeded", "rarely_random", "rarely_random_in_torch", "rarely_random_by_the_clock"], "no fixed seed"
    ),
    "rarely_random_in_opencv": "draws",
    "by_any_name": "any variable, through globals",
    "with_a_view": "shares memory",
    "with_a_tensor_on_it": "shares memory",
    "own_row": "returns what the dataset holds",
}
if sys.platform == "linux" and os.path.exists("/proc/thread-self/io"):
    IMPURE |= {"unseen": "cannot be watched", "written_natively": "writes a file"}


@pytest.mark.parametrize("name", IMPURE)
def test_a_function_with_an_effect_or_a_hidden_input_runs_as_ever_and_the_reason_is_given(
    tmp_path, capsys, caplog, name
):
    (tmp_path / "a.json").write_text('{"level": 1}' + " " * 999)
    _, count, survey = run_epochs(name, tmp_path, is_cached=True)
    assert (IMPURE[name] in survey.functions[name], survey.hits) == (True, 0)
    written = (tmp_path / "log").stat().st_size if name == "written" else 0
    assert count + len(capsys.readouterr().out.split()) + len(caplog.records) + written in (0, 16)


def test_a_file_that_a_package_reads_once_counts_for_every_result(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    source = "import functools\n@functools.cache\ndef table(folder): return open(f'{folder}/labels').read()"
    (packages / "label_tables.py").write_text(source)
    monkeypatch.syspath_prepend(packages)
    tables = __import__("label_tables")

    class Labelled(Dataset):
        def __len__(self):
            return 4

        def label(self, index):
            time.sleep(0.005)
            return tables.table(str(tmp_path))[index]

        def __getitem__(self, index):
            return self.label(index)

    dataset, seen, survey = Labelled(), [], Survey()
    cache = open_cache(dataset, 0.1, keeps_samples=False, keeps_functions=True)
    for label in "aab":
        if label not in seen:
            (tmp_path / "labels").write_text(4 * label)
            tables.table.cache_clear()
            settle()
        fetch = through_cache(Fetching(dataset, False, lambda sample: sample, False), cache).start()
        for index in (3, 2, 1, 0) if seen else range(4):
            seen.append(fetch(index))
            survey.add(take_left() or Survey())
    assert ("".join(seen), survey.hits > 0) == (8 * "a" + 4 * "b", True)


@pytest.mark.parametrize("resolved", [os.path.realpath, Path.resolve, lambda path: path.parent.readlink() / path.name])
def test_a_link_that_a_function_resolves_is_followed(tmp_path, resolved):
    @autotune.cached
    def label():
        return Path(resolved(tmp_path / "current" / "label")).read_text(), time.time_ns()

    seen = []
    for version in "ab":
        (tmp_path / version).mkdir()
        (tmp_path / version / "label").write_text(version)
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(tmp_path / version)
        settle()
        seen += [label(), label()]
    assert ([one for one, _ in seen], seen[::2]) == (list("aabb"), seen[1::2])


def test_lines_that_linecache_remembers_are_tied_to_their_version_of_the_file(tmp_path):
    @autotune.cached
    def label(number):
        return linecache.getline(str(tmp_path / "labels"), number).strip(), time.time_ns()

    seen = []
    for text, is_cleared in (("a\na", True), ("b\nb", True), ("c\nc", False), (None, True)):
        if text:
            (tmp_path / "labels").write_text(text)
            settle()
        if is_cleared:
            linecache.clearcache()
        seen += [label(1)[0], label(2)[0]]
    assert ("".join(seen), label(2)) == ("aabbbbcc", label(2))


def test_a_file_that_another_thread_reads_for_it_is_followed(tmp_path):
    def between(epoch):
        if epoch in (0, 3):
            (tmp_path / "level").write_text(str(epoch))
            time.sleep(TICK_SECONDS)

    expected = run_epochs("by_a_thread", tmp_path, is_cached=False, between=between)[0]
    batches, _, survey = run_epochs("by_a_thread", tmp_path, is_cached=True, between=between)
    assert (batches, survey.hits > 0) == (expected, True)


def test_a_function_of_the_index_is_kept_in_the_first_epoch(tmp_path):
    assert run_epochs("silent_and_long", tmp_path, is_cached=True)[2].hits == 12


def is_followed():
    if sys.version_info >= (3, 12):
        return sys.monitoring.get_tool(sys.monitoring.PROFILER_ID)
    return sys.getprofile()


def is_odd(number):
    return number % 2


@pytest.mark.parametrize("keeps_samples", [True, False])
def test_a_helper_that_is_called_for_each_letter_loses_its_patch(monkeypatch, keeps_samples):
    class Letters(Dataset):
        def __len__(self):
            return 4

        def count(self, index):
            return sum(map(is_odd, range(100 + index)))

        def __getitem__(self, index):
            return self.count(index)

    monkeypatch.setattr(functions, "_QUICK_SECONDS", 60)
    monkeypatch.setitem(globals(), "is_odd", types.FunctionType(code := is_odd.__code__, globals()))
    cache = open_cache(dataset := Letters(), 0.1, keeps_samples=keeps_samples, keeps_functions=True)
    assert is_odd.__code__ is not code
    fetch = through_cache(Fetching(dataset, True, list, False), cache).start()
    assert [fetch([0, 1, 2, 3]) for _ in range(3)] == [[50, 50, 51, 51]] * 3
    assert (is_odd.__code__, take_left().hits, cache.keeps_samples) == (code, 4, keeps_samples)
    cache.follow(None)  # or it would report the global that is put back


@pytest.mark.parametrize("keeps_samples", [True, False])
def test_the_cost_of_following_calls_is_not_taken_for_the_plain_runs(monkeypatch, keeps_samples):
    class Tokens(Dataset):
        def __len__(self):
            return 4

        def tokens(self, index):
            time.spend()
            return sum(abs(-number) for number in range(20_000)) + index

        def __getitem__(self, index):
            return self.tokens(index)

    spent = []
    monkeypatch.setattr(time, "spend", lambda: spent.append(0.03 if is_followed() else 0.01), raising=False)
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))
    cache = open_cache(dataset := Tokens(), 0.1, keeps_samples=keeps_samples, keeps_functions=True)
    through_cache(Fetching(dataset, True, list, False), cache).start()([0, 1, 2, 3])
    assert take_left().plain == [pytest.approx(0.01)]


def test_a_method_that_wraps_a_native_function_gives_no_advice_and_no_error():
    class Rooted(Dataset):
        @functools.wraps(np.sqrt)
        def root(self, index):
            return np.sqrt(index)

        def __getitem__(self, index):
            return self.root(index)

    assert candidate_codes(Rooted()) == []


def test_a_streams_length_is_not_asked_for():
    class Counted(IterableDataset):
        asked = 0

        def __len__(self):
            self.asked += 1
            return 4

        def parse(self, line):
            return line

        def __iter__(self):
            return map(self.parse, range(4))

    functions.install(stream := Counted())
    assert stream.asked == 0


def test_one_slow_key_does_not_make_a_costly_function_too_quick(monkeypatch):
    class Slow(Dataset):
        def read(self, index):
            time.sleep(0.005)
            return index

        def __getitem__(self, index):
            return self.read(index)

    def slow_at_first(make):
        time.sleep(next(delays, 0))
        return inputs_of(make)

    delays, inputs_of, dataset = iter([0.2]), functions._inputs_of, Slow()
    monkeypatch.setattr(functions, "_inputs_of", slow_at_first)
    monkeypatch.setattr("autotune.cache.parts._LEAST_CALLS_A_HIT", 2)
    with open_cache(dataset, 0.1, keeps_samples=False, keeps_functions=True).serving(24):
        assert [dataset[index % 12] for index in range(24)] == list(range(12)) * 2
    assert take_left().functions == {"read": None}
