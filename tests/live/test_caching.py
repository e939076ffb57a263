"""`autotune run` and its cache: with `--cache`, and with no option."""

import os
import random
import sys
import time

import cv2
import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from autotune import wrap
from autotune.cache.estimate import Survey
from autotune.findings.finding import Finding
from autotune.job.live import cached_loader, caching, job
from autotune.profiler.costly_lines import CostlyLine, Place
from autotune.tuning.cost import Cost
from autotune.tuning.reading import Reading
from tests.cache.fixtures import no_checks_and_no_clock, own_place, settle  # noqa: F401
from tests.guess.forcing import forced, workers

pytestmark = pytest.mark.usefixtures("own_place")
FILES = 24


def write_pictures(folder, seed=0):
    for index in range(FILES):
        pixels = np.random.default_rng([seed, index]).integers(0, 256, (200, 200), dtype="u1")
        cv2.imwrite(str(folder / f"{index}.png"), pixels, [cv2.IMWRITE_PNG_COMPRESSION, 0])
    settle()


@pytest.fixture
def folder(tmp_path):
    write_pictures(tmp_path)
    return tmp_path


class Crops(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return FILES

    def __getitem__(self, index):
        return cv2.imread(str(self.folder / f"{index}.png"), 0)[int(torch.randint(200, ())), :16].copy()


class CropStream(IterableDataset):
    def __init__(self, folder):
        self.crops = Crops(folder)

    def __iter__(self):
        return map(self.crops.__getitem__, range(FILES))


def train(make_loader, epochs=3):
    torch.manual_seed(0)
    return [batch.tolist() for _ in range(epochs) for batch in make_loader()]


def last_words():
    current = job.current()
    return "\n".join(current.caches.lines(list(current._tuners.values())))


def the_loader():
    (loader,) = job.current().caches._loaders.values()
    loader.catch_up()
    return loader


@pytest.fixture
def costs(monkeypatch):
    """The job is short of cores, and a sample takes these seconds without a hit and with one."""
    costs, conclude = {"plain": 0.010, "served": 0.001}, Survey.conclude

    def simulated(survey, samples, _):
        survey.own_seconds = costs.get("keeping", 0) * survey.misses
        conclude(survey, samples, samples * costs["served" if survey.hits else "plain"] + survey.own_seconds)

    monkeypatch.setattr(Survey, "conclude", simulated)
    monkeypatch.setattr("autotune.cache.caches._LEAST_SURVEYED_SECONDS", -1)
    monkeypatch.setattr(cached_loader.CachedLoader, "is_short_of_cores", property(lambda loader: loader.batches >= 2))
    return costs


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Crops, CropStream])
def test_one_cache_serves_a_loader_and_dataset_that_are_made_anew_and_the_batches_stay(new_job, folder, kind, workers):
    def make_loader():
        return wrap(DataLoader(kind(folder), 4, num_workers=workers))

    uncached = train(make_loader)
    new_job(cache=True)
    assert train(make_loader) == uncached
    assert last_words().count("\n") == 0
    assert "of decoded files" in last_words()
    assert the_loader().cache.held_bytes > FILES * 200 * 200


@pytest.mark.parametrize("is_watching", [True, False], ids=["--watch", "--no-cache"])
@pytest.mark.usefixtures("costs")
def test_nothing_is_kept_under(new_job, folder, monkeypatch, is_watching, own_place):  # noqa: F811
    if not is_watching:
        monkeypatch.setenv("AUTOTUNE_NO_CACHE", "1")
    new_job(watch=is_watching)
    train(lambda: wrap(DataLoader(Crops(folder), 4)))
    assert (last_words(), list(own_place.iterdir())) == ("", [])


@pytest.mark.parametrize(
    ("own", "added"),
    [({}, 0), ({}, 2), ({"num_workers": 1, "persistent_workers": True}, 1), ({"num_workers": 1}, 2)],
    ids=["in the trainer", "in added workers", "in persistent workers", "in stand-ins"],
)
@pytest.mark.usefixtures("costs")
def test_it_starts_in_mid_epoch_costs_no_guess_and_serves_no_file_that_was_rewritten(
    new_job, folder, monkeypatch, own, added
):
    def run():
        write_pictures(folder)
        loader, seen = wrap(DataLoader(Crops(folder), 2, shuffle=True, **own)), []
        torch.manual_seed(0)
        with forced(workers(added) if added else None):
            for epoch in range(4):
                if epoch == 3:
                    write_pictures(folder, seed=1)
                seen += [batch.tolist() for batch in loader]
        return seen

    cached, loader = run(), the_loader()
    assert loader.survey.hits > FILES
    assert "2.0 ms of CPU time a batch, from 20.0 ms" in last_words()
    assert loader.tuner.spared_seconds > 0
    assert not [hold for hold in loader.tuner.known.evidence.holds.values() if hold.finding]
    monkeypatch.setenv("AUTOTUNE_NO_CACHE", "1")
    new_job()
    assert run() == cached


class Corners(Crops):
    def __getitem__(self, index):
        return cv2.imread(str(self.folder / f"{index}.png"), 0)[0, :16].copy()


@pytest.mark.parametrize("has_seccomp", [True, False])
@pytest.mark.usefixtures("costs")
def test_a_hit_that_was_loaded_ahead_is_dropped_when_its_file_changes(folder, monkeypatch, has_seccomp):
    if not has_seccomp:
        monkeypatch.setattr("autotune.guess.guessers._can_monitor", lambda: False)
    dataset = Corners(folder)
    loader = wrap(DataLoader(dataset, 2))
    with forced(workers(2)):
        train(lambda: loader, 3)
        for number, batch in enumerate(loader):
            assert batch[0].tolist() == dataset[2 * number].tolist()
            if number == 5:
                settle()
                write_pictures(folder, seed=1)
    assert the_loader().survey.hits > FILES


class Waiting(Corners):
    """From its third batch on, a worker waits in mid-batch until the trainer has taken three."""

    def __getitem__(self, index):
        while index >= 5 and not (self.folder / "taken").exists():
            time.sleep(0.005)
        return super().__getitem__(index)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the news comes with the tickets")
@pytest.mark.usefixtures("costs")
def test_a_loaders_own_worker_keeps_from_the_next_sample_on_whatever_it_has_queued(folder):
    batches = iter(wrap(DataLoader(Waiting(folder), 2, num_workers=1, prefetch_factor=FILES)))
    seen = [next(batches), next(batches)]
    job.current().caches.mind()
    (folder / "taken").touch()
    assert torch.cat([*seen, *batches]).tolist() == [Corners(folder)[index].tolist() for index in range(FILES)]
    assert the_loader().survey.misses >= FILES - 6


class Planes(Dataset):
    def __init__(self, path, is_whole):
        self.path, self.is_whole = path, is_whole

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with h5py.File(self.path) as file:
            return file["x"][:][index] if self.is_whole else file["x"][index]


@pytest.mark.parametrize("is_whole", [False, True])
def test_beneath_whole_samples_a_volume_is_kept_only_if_they_are_cut_from_it(new_job, tmp_path, is_whole):
    def write(planes):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", data=planes, chunks=planes.shape, compression="gzip")
        settle()
        return planes.reshape(4, 2, -1).tolist()

    new_job(cache=True)
    loader = wrap(DataLoader(Planes(tmp_path / "a.h5", is_whole), 2))
    expected = write(planes := np.arange(8 * 9000).reshape(8, -1))
    assert train(lambda: loader, 2) == expected * 2
    cache = the_loader().cache
    assert (cache.keeps_samples, cache.terms.store.held_bytes > planes.nbytes) == (True, not is_whole)
    expected = write(-planes)
    with pytest.warns(UserWarning, match="has changed"):
        assert train(lambda: loader, 1) == expected


def test_the_batch_in_which_samples_turn_out_to_vary_keeps_the_parts_of_its_other_samples(new_job, folder):
    new_job(cache=True)
    train(lambda: wrap(DataLoader(Crops(folder), FILES)), 2)
    assert the_loader().survey.hits == FILES - 1


class Noting(Corners):
    def __getitem__(self, index):
        if index >= FILES // 2:
            with open(self.folder / "autotune-cache-0/node-1/all.entries", "a") as notes:
                notes.write(f"{index} {os.getpid()}\n")
        return super().__getitem__(index)


@pytest.mark.usefixtures("costs")
def test_a_file_that_is_only_named_like_a_store_is_never_written_by_a_guess(folder):
    (folder / "autotune-cache-0/node-1").mkdir(parents=True)
    with forced(workers(2)):
        train(lambda: wrap(DataLoader(Noting(folder), 2)), 1)
    notes = (folder / "autotune-cache-0/node-1/all.entries").read_text().splitlines()
    assert notes == [f"{index} {os.getpid()}" for index in range(FILES // 2, FILES)]


@pytest.mark.usefixtures("costs")
def test_a_later_run_on_a_filled_store_decodes_nothing_and_claims_no_gain_that_it_has_not_measured(
    new_job, folder, monkeypatch
):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(folder / "kept"))
    for epochs in (3, 1):
        new_job()
        train(lambda: wrap(DataLoader(Crops(folder), 2, shuffle=True)), epochs)
    assert last_words().endswith("of decoded files: 100% hits.")
    assert the_loader().survey.hits == FILES


@pytest.mark.parametrize("cost_now", [0.004, 0.010, 0.030])
def test_a_later_run_times_one_batch_and_claims_by_the_lower_cost(new_job, folder, costs, monkeypatch, cost_now):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(folder / "kept"))
    for cost in (0.010, cost_now):
        new_job()
        costs["plain"] = cost
        with forced(None):
            train(lambda: wrap(DataLoader(Crops(folder), 2, shuffle=True)))
    survey, spared = the_loader().survey, the_loader().tuner.spared_seconds
    assert survey.hits == 3 * FILES - 2
    assert spared / survey.hits == pytest.approx(min(0.010, cost_now) - 0.001)


def surveyed(*batches):
    """Each is its hits, the bytes that it kept, and its seconds."""
    total = Survey()
    for hits, kept_bytes, seconds in batches:
        one = Survey(samples=8, hits=hits, kept_bytes=kept_bytes)
        one.conclude(8, seconds)
        total.add(one)
    return total


def test_a_saving_within_what_batches_vary_by_is_not_claimed():
    plain = [(0, 1, seconds) for seconds in (0.55, 0.56, 0.55)]
    assert surveyed(*plain, *[(8, 0, 0.4), (8, 0, 0.45), (8, 0, 0.6)] * 9).spared_seconds(3, None) == 0
    assert surveyed(*plain, *[(8, 0, 0.45)] * 20).spared_seconds(3, None) == pytest.approx(2)


def test_batches_that_were_partly_served_count_for_what_they_saved():
    survey = surveyed(*[(0, 1, 1)] * 3, *[(4, 1, 0.6)] * 10, *[(8, 0, 0.1)] * 3)
    assert survey.spared_seconds(3, None) == pytest.approx(10 * 0.4 + 3 * 0.9)


def test_samples_that_load_faster_than_a_hit_are_not_kept_even_if_asked(new_job, costs, capsys, monkeypatch):
    monkeypatch.setattr(cached_loader, "_WAITING_RATIO", float("inf"))
    costs["plain"] = 1e-6
    new_job(cache=True)
    loader = wrap(DataLoader(range(400), 20))
    assert train(lambda: loader, 2) == torch.arange(400).view(-1, 20).tolist() * 2
    assert "load about as fast as kept ones" in capsys.readouterr().err
    assert (the_loader().survey.hits, last_words()) == (0, "")


@pytest.mark.usefixtures("costs")
def test_a_streams_own_settings_are_timed_again_without_the_cost_of_filling_the_cache(folder):
    with forced({0: None, 1: workers(1), 3: None}):
        batches = iter(wrap(DataLoader(CropStream(folder), None)))
        misses = [loader.survey.misses for _ in batches for loader in job.current().caches._loaders.values()]
    assert misses[16] == 0 < misses[-1]


def test_hits_that_do_not_pay_end_it(folder, costs):
    costs["served"] = costs["plain"]
    loader = wrap(DataLoader(Crops(folder), 2))
    train(lambda: loader, 4)
    assert (the_loader().cache.terms.store, the_loader().survey.hits < FILES) == (None, True)


@pytest.mark.parametrize("own", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["alone", "persistent"])
def test_it_risks_little_on_a_first_pass_and_fills_up_once_samples_come_again(folder, costs, own):
    costs["keeping"] = 0.1
    loader = wrap(DataLoader(Crops(folder), 2, shuffle=True, **own))
    train(lambda: loader, 1)
    assert 0 < the_loader().survey.misses <= 2 + 8 * bool(own)
    train(lambda: loader, 3)
    assert the_loader().survey.misses == FILES


class Patches(Crops):
    def __init__(self, folder, each):
        self.folder, self.each = folder, each

    def __len__(self):
        return FILES * self.each

    def __getitem__(self, index):
        return super().__getitem__(index % FILES)


@pytest.mark.parametrize(("each", "is_kept"), [(100, True), (10, False)])
def test_a_long_first_epoch_is_looked_at_for_long_enough_to_see_samples_share_files(folder, costs, each, is_kept):
    costs["keeping"] = 0.1
    for _ in zip(range(40), wrap(DataLoader(Patches(folder, each), 2)), strict=False):
        pass
    assert (the_loader().survey.hits > FILES) == is_kept


def test_a_first_epoch_that_costs_little_to_keep_is_kept_to_its_end(folder, costs):
    costs["keeping"] = 0.05
    train(lambda: wrap(DataLoader(Crops(folder), 2, shuffle=True)), 1)
    assert the_loader().survey.misses == FILES - 4


@pytest.mark.parametrize(
    ("step", "wait", "load_cpu", "is_short"),
    [(0.02, 0.08, 0.08, True), (0.5, 0, 0.08, False), (0.02, 0.08, 0.001, False), (0.1, 0.08, 0.08, False)],
    ids=["busy cores", "fed", "waiting for storage", "a worker would do"],
)
def test_only_a_job_that_more_workers_cannot_feed_needs_it(folder, monkeypatch, step, wait, load_cpu, is_short):
    monkeypatch.setattr(caching, "usable_cores", lambda: 2)
    train(lambda: wrap(DataLoader(Crops(folder), 8)), 1)
    tuner = the_loader().tuner
    tuner.last_load, tuner.controller.latest = Cost(0.08, load_cpu), None
    tuner.stopwatch.mean_step, tuner.stopwatch.wait_seconds = step, wait * tuner.stopwatch.batches
    tuner.controller.is_settled = False
    assert the_loader().is_short_of_cores == is_short


def test_a_starved_job_whose_samples_never_vary_is_told_of_the_flag_and_a_fed_one_nothing():
    train(lambda: wrap(DataLoader(torch.zeros(FILES, 1000), 2)), 1)
    tuner = the_loader().tuner
    tuner.controller.latest = Reading(tuner.own, step=0.02, wait=0.08, load=0.08)
    assert "--cache would keep whole samples" in last_words()
    tuner.stopwatch.is_in_background = True
    assert last_words() == ""
    tuner.stopwatch.is_in_background = False
    tuner.controller.latest = Reading(tuner.own, step=0.5, load=0.08)
    assert last_words() == ""


class Parsed(Dataset):
    def __len__(self):
        return FILES

    def parse(self, index):
        return index

    def jitter(self):
        return random.random()

    def __getitem__(self, index):
        return self.parse(index) + self.jitter()


@pytest.mark.parametrize(("function", "is_named"), [("parse", True), ("jitter", False), ("__getitem__", False)])
@pytest.mark.usefixtures("costs")
def test_a_starved_job_that_draws_is_told_which_function_the_flag_would_keep(monkeypatch, function, is_named):
    train(lambda: wrap(DataLoader(Parsed(), 2)), 2)
    tuner = the_loader().tuner
    tuner.controller.latest = Reading(tuner.own, step=0.02, wait=0.08, load=0.08)
    place = Place(function, f"live/test_caching.py:{getattr(Parsed, function).__code__.co_firstlineno + 1}")
    monkeypatch.setattr(tuner.lines, "costliest", lambda: [CostlyLine(place, 0.9, 0)])
    assert (f"90% of the loading is in {function}(). If that draws nothing, --cache" in last_words()) == is_named


class Tallying(Dataset):
    total = 0

    def __len__(self):
        return FILES

    def read(self, index):
        return index

    def __getitem__(self, index):
        self.total += self.read(index)
        return self.total


@pytest.mark.parametrize("kind", ["loading_keeps_state", "loading_writes", "loading_has_effect"])
def test_the_flag_is_not_advised_where_loading_does_more_than_load(kind):
    train(lambda: wrap(DataLoader(torch.zeros(FILES, 1000), 2)), 1)
    tuner = the_loader().tuner
    tuner.controller.latest = Reading(tuner.own, step=0.02, wait=0.08, load=0.08)
    tuner.known.evidence.hold(Finding(kind, path="dataset.total", what="prints"), ["several"])
    assert last_words() == ""


def test_a_dataset_that_reads_no_file_is_not_said_to_have_decoded_files(new_job, monkeypatch):
    monkeypatch.setattr("autotune.cache.parts._LEAST_CALLS_A_HIT", 1e9)
    new_job(cache=True)
    train(lambda: wrap(DataLoader(Tallying(), FILES)), 2)
    assert "holds nothing" in last_words()


SPAWNING = """import random, sys, autotune, torch
from cv2 import imread
@autotune.cached
def label(index): return index + 1
class Corners(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return imread(f"{index}.png")[0, 0, 0], label(index), random.random() < 2
if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn", force=True)
    loader = torch.utils.data.DataLoader(Corners(), num_workers=1, persistent_workers=True)
    print(sum(int(batch[1]) for _ in range(2) for batch in loader))"""


@pytest.mark.usefixtures("forked")
def test_a_worker_that_is_not_forked_keeps_a_marked_function(autotune_cli, folder):
    (folder / "train.py").write_text(SPAWNING)
    run = autotune_cli("run", "--cache", "--", sys.executable, "train.py")
    assert (run.stdout, "the results of label()" in run.stderr) == ("72\n", True)


SCRIPT = """import autotune, time
from cv2 import imread
@autotune.cached
def stamped(): return imread("0.png").sum() + time.time_ns()
print(stamped())"""


@pytest.mark.usefixtures("forked")
@pytest.mark.usefixtures("folder")
def test_only_a_named_folder_lasts_between_runs(autotune_cli, tmp_path):
    def run(*options):
        environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
        return autotune_cli("run", *options, "--", sys.executable, "train.py", env=environment)

    (tmp_path / "train.py").write_text(SCRIPT)
    assert run("--cache-dir", "kept").stdout == run("--cache-dir", "kept").stdout != run().stdout != ""
    assert "Drop it" in run("--no-cache", "--cache").stderr
    assert "Name a folder of your own" in run("--cache-dir", "train.py").stderr


def test_validation_is_kept_from_its_first_pass_where_the_job_trains(folder, costs):
    costs["keeping"] = 0.05
    train(lambda: wrap(DataLoader(Crops(folder), 2)), 1)
    with torch.no_grad():
        list(wrap(DataLoader(Corners(write_pictures(folder, seed=1) or folder), 2)))
    _, validation = job.current().caches._loaders.values()
    validation.catch_up()
    assert (validation.tuner.trains, validation.survey.misses) == (False, FILES)


def test_a_job_that_makes_a_new_dataset_for_each_epoch_is_not_promised_its_samples():
    train(lambda: wrap(DataLoader(torch.zeros(FILES, 1000), 2)), 2)
    tuner = the_loader().tuner
    tuner.controller.latest = Reading(tuner.own, step=0.02, wait=0.08, load=0.08)
    assert "--cache" not in last_words()
