"""Jobs built from parts at random give what their plain runs do. JOBS and SEED make the run longer."""

import contextlib
import io
import logging
import multiprocessing
import os
import random
import time
import warnings
from dataclasses import dataclass, replace

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.guess import checking, draws, own_workers, thread
from autotune.guess.guessers import GuessersStandby
from autotune.guess.sandbox import calls, isolation
from autotune.guess.state import aliases, opaque, records
from autotune.stamps import TICK_SECONDS
from tests.datasets import seed_everything
from tests.guess import parts
from tests.guess.forcing import QUEUE, forced, workers
from tests.guess.parts import SIZE

JOBS, SEED = int(os.environ.get("JOBS", 40)), int(os.environ.get("SEED", 0))
EVERY, EPOCHS, STEPS = frozenset(range(SIZE)), 2, SIZE // 2
STAYING = workers(2, persistent_workers=True)


@dataclass(frozen=True)
class Job:
    schedule: dict
    home: type = parts.Attribute
    edits: tuple = ()  # the step, and the samples
    deed: type = parts.Deed
    doers: frozenset = EVERY
    source: str | None = None
    drawers: frozenset = frozenset()
    order: str = "in order"
    loop: str = "nothing"
    epochs: int = EPOCHS
    last_step: int = STEPS
    has_notes: bool = False
    own_workers: int = 0
    is_persistent: bool = False
    is_exact: bool = False


def any_job(chance):
    def some():
        return frozenset(chance.sample(range(12, SIZE), chance.randint(1, 3)))

    own_workers = chance.choice([0, 0, 0, 0, 2])
    choices = [workers(1), workers(2), workers(3), QUEUE]
    if own_workers:
        choices = [workers(2), workers(4), STAYING, STAYING]
    changes = {chance.randrange(EPOCHS * STEPS): chance.choice([None, *choices]) for _ in range(chance.randrange(3))}
    source = chance.choice(parts.SOURCES)
    job = Job(
        schedule=changes | {0: chance.choice(choices).updated(prefetch_factor=chance.randint(1, 3))},
        home=chance.choice(parts.HOMES),
        edits=tuple(
            (chance.randrange(EPOCHS * STEPS), chance.choice([EVERY, some()])) for _ in range(chance.randrange(4))
        ),
        deed=chance.choice(parts.DEEDS),
        doers=chance.choice([EVERY, some()]),
        source=source,
        drawers=chance.choice([EVERY, EVERY, some()]) if source else frozenset(),
        order=chance.choice(["in order", "shuffled", "steered"]),
        loop=chance.choice(["nothing", "draws", "seeds each epoch", "seeds each step", "restores"]),
        last_step=chance.choice([STEPS, STEPS, 15]),
        has_notes=chance.random() < 0.1,
        is_exact=chance.random() < 0.15,
    )
    if chance.random() < 0.25:
        between = {at: one and one.updated(load_between_steps=True) for at, one in job.schedule.items()}
        job = replace(job, schedule=between)
    if job.drawers not in (EVERY, frozenset()):  # the plain run's draws would meet again in other batches
        job = replace(job, order="in order")
    if not own_workers:
        return job
    # What the user's own workers see of a change in mid-epoch, or do past a `break`, is a matter of timing.
    if any(one and one.persistent_workers for one in job.schedule.values()):
        job = replace(job, epochs=4)  # they first stay from the second epoch to the third
    edits = tuple((STEPS * chance.randrange(1, job.epochs) - 1, samples) for _, samples in job.edits)
    job = replace(job, drawers=job.drawers and EVERY)  # or two copies of a generator would meet in other batches
    is_shared = job.deed in (parts.Prints, parts.Logs, parts.Warns, parts.WritesToAnOpenFile, parts.Fails)
    deed = parts.Deed if is_shared or job.deed is parts.TakesFromAQueue else job.deed
    return replace(job, own_workers=2, is_persistent=chance.random() < 0.3, edits=edits, last_step=STEPS, deed=deed)


def train(job, folder, change, method):
    """Return all that the job sees and leaves behind, and apart from that its draws."""
    folder.mkdir()
    seed_everything()
    cv2.setRNGSeed(1)
    dataset_type = parts.WithNotes if job.has_notes else parts.Samples
    dataset = dataset_type(job.home(folder), job.deed(folder), job.doers, job.source, job.drawers)
    sampler = parts.Curriculum()
    batching = {"batch_size": 2, "shuffle": job.order == "shuffled", "generator": torch.Generator().manual_seed(1)}
    own = {"num_workers": 2, "persistent_workers": job.is_persistent, "multiprocessing_context": method}
    options = (
        {"batch_sampler": sampler, "generator": batching["generator"]} if job.order == "steered" else batching
    ) | (own if job.own_workers else {})
    loader, seen, drawn = change(DataLoader(dataset, collate_fn=list, **options)), [], []
    time.sleep(TICK_SECONDS * job.home.__name__.endswith("File"))
    with kept_output() as output:
        for epoch in range(job.epochs):
            if job.loop == "seeds each epoch":
                seed_everything(7)
            for step, batch in zip(range(job.last_step), with_errors(loader), strict=False):
                drawn += [sample[3] for sample in batch]
                for sample in batch if job.has_notes else ():
                    sample[4]["seen"] += 1
                left = None if job.own_workers else dataset.deed.left()
                seen.append(([sample[:3] for sample in batch], left, sampler.position, output.getvalue()))
                sampler.offset += step == 9
                take_a_step(job, dataset, epoch * STEPS + step)
        del loader
    files = {
        path.name: sorted(path.read_bytes().split()) if job.own_workers else path.read_bytes()
        for path in folder.iterdir()
    }
    np.seterr(under="ignore")
    return (seen, dataset.deed.left(), dataset.notes, files, output.getvalue()), drawn


def with_errors(loader):
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except KeyError:
            yield []
        except StopIteration:
            return


def take_a_step(job, dataset, step):
    for level, (at, samples) in enumerate(job.edits, 1):
        if at == step:
            dataset.home.set(level, samples)
    if job.loop == "draws":
        random.random(), torch.rand(1)
    elif job.loop == "seeds each step":
        seed_everything(1 + step % 5)
    elif job.loop == "restores" and step % 8 == 0:
        dataset.saved = getattr(dataset, "saved", None) or random.getstate()
        random.setstate(dataset.saved)


@contextlib.contextmanager
def kept_output():
    output = io.StringIO()
    parts.LOG.handlers, parts.LOG.propagate = [logging.StreamHandler(output)], False
    with contextlib.redirect_stdout(output), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", "sample")
        warnings.showwarning = lambda message, *_: print(message)
        yield output


def pattern(drawn):
    """Which draws are equal."""
    firsts = {}
    return [firsts.setdefault(value, at) for at, value in enumerate(drawn)]


def compare(job, folder, new_job, method="fork"):
    """Return how many batches came from a guess."""
    folder.mkdir()
    expected, plain_draws = train(job, folder / "plain", lambda loader: loader, method)
    new_job(exact=job.is_exact)
    with forced(job.schedule) as outcome:
        got, tuned_draws = train(job, folder / "tuned", wrap, method)
    for step, (mine, plain) in enumerate(zip(got[0], expected[0], strict=False)):
        assert mine == plain, f"{job} at step {step}"
    assert got == expected, f"{job} at the end"
    assert pattern(tuned_draws) == pattern(plain_draws), f"{job} in its draws"
    assert tuned_draws == plain_draws or not job.is_exact, f"{job} in its draws"
    return outcome.guessed


@pytest.fixture(params=["fork", "spawn"])
def method(request):
    earlier = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method(earlier, force=True)


@pytest.mark.parametrize("share", range(4))
def test_any_job_gives_what_its_plain_run_does(tmp_path, new_job, method, share, monkeypatch):
    monkeypatch.setenv("A_LEVEL", "0")
    count = JOBS // 4 if method == "fork" or "JOBS" in os.environ else 5 * (share == 0)
    jobs = [any_job(random.Random(f"{SEED} {share} {number}")) for number in range(count)]
    if (
        method == "spawn"
    ):  # each of the user's own workers, and each change of the environment, costs an import of torch
        jobs = [replace(job, own_workers=0) for job in jobs if job.home is not parts.Environment]
    if not jobs:
        pytest.skip("only for longer runs")
    standby = GuessersStandby.shared()  # keeps spawned workers warm
    guessed = [compare(job, tmp_path / str(number), new_job, method) for number, job in enumerate(jobs)]
    print(f"{len(jobs)} jobs, {sum(map(bool, guessed))} with guesses, {sum(guessed)} guessed batches")
    assert sum(map(bool, guessed)) > len(jobs) / 4
    del standby


def nothing(*_, **__):
    return None


def with_account(**changes):
    end_batch = calls.CallGuard.end_batch
    return lambda self, **options: replace(end_batch(self, **options), **changes)


TWO, LATE, AT_20 = {0: workers(2)}, frozenset({30, 31}), ((20, EVERY), (30, EVERY))
# What is taken out, what stands in for it, and a job that shows it.
CHECKS = {
    "state": (checking.Checker, "why_stale", nothing, Job(TWO, parts.Package, AT_20)),
    "native objects": (opaque.Native, "changes", lambda _: [], Job(TWO, parts.NativeObject, AT_20)),
    "surroundings": (checking, "surroundings", dict, Job(TWO, parts.ErrorHandling, AT_20)),
    "records": (records.Records, "edited", lambda *_: None, Job(TWO, parts.ManyRecords, ((8, LATE),))),
    "files read": (checking, "has_changed", nothing, Job(TWO, parts.NativeFile, AT_20)),
    "indices": (checking, "digest", lambda _: EQUAL, Job(TWO, order="steered")),
    "seeds": (
        checking.Checker,
        "why_draws_differ",
        nothing,
        Job(TWO, source="python", drawers=EVERY, loop="seeds each step"),
    ),
    "moving on": (draws.TrainerDraws, "move_on", nothing, Job(TWO, source="numpy", drawers=EVERY)),
    "native draws": (draws.NativeGenerators, "drawn_from", nothing, Job(TWO, source="opencv", drawers=LATE | {32, 33})),
    "writes": (checking.Checker, "_why_writes_differ", nothing, Job(TWO, deed=parts.Counts, doers=LATE | {32, 33})),
    "replay of writes": (checking.writes, "replay", nothing, Job(TWO, deed=parts.Appends)),
    "replay of output": (checking.Checker, "replay_output", nothing, Job(TWO, deed=parts.Logs, doers=LATE)),
    "files written": (
        calls.CallGuard,
        "end_batch",
        with_account(refused=None),
        Job(TWO, deed=parts.WritesNatively, doers=LATE),
    ),
    "shared memory": (isolation, "unshare_memory", list, Job(TWO, deed=parts.CountsInSharedMemory, doers=LATE)),
    "own objects": (aliases.Owned, "shared_with", nothing, Job(TWO, has_notes=True)),
    "state between epochs": (
        own_workers.InOwnWorkers,
        "is_as_at_its_start",
        True,
        Job({0: STAYING}, parts.Package, ((2 * STEPS - 1, EVERY),), epochs=3, own_workers=2),
    ),
    "new code": (thread, "within", lambda _, load: load(), Job({0: QUEUE}, deed=parts.Appends, doers=LATE)),
}


class Equal:
    def __eq__(self, _):
        return True


EQUAL = Equal()


@pytest.mark.parametrize("name", CHECKS)
def test_without_each_check_a_job_goes_wrong(tmp_path, new_job, monkeypatch, name):
    owner, attribute, stand_in, job = CHECKS[name]
    compare(job, tmp_path / "with", new_job)
    monkeypatch.setattr(owner, attribute, stand_in)
    with pytest.raises(AssertionError, match=r"^Job\("):
        compare(job, tmp_path / "without", new_job)


def test_a_cache_that_is_cleared_and_filled_to_the_same_counts_is_noticed(tmp_path, new_job):
    edits = (STEPS - 1, EVERY), (STEPS + 5, EVERY)
    assert compare(Job(TWO, parts.ClearedCache, edits), tmp_path / "job", new_job)


def test_a_file_that_persistent_workers_have_cached_stays_as_they_read_it(tmp_path, new_job, monkeypatch):
    monkeypatch.setattr("autotune.guess.sandbox.judge.is_settled", lambda _: True)
    monkeypatch.setattr("autotune.guess.guessers._can_monitor", lambda: False)
    job = Job({0: workers(4)}, parts.CachedFile, ((STEPS - 1, EVERY),), own_workers=2, is_persistent=True)
    assert compare(job, tmp_path / "job", new_job)


@pytest.mark.parametrize(
    ("deed", "doers", "relieved_at"),
    [(parts.Counts, {20, 44}, 10), (parts.FallsBack, {4, 41}, 12), (parts.FallsBack, {12, 41}, 6)],
)
def test_what_the_users_own_workers_wrote_before_others_took_over_is_not_lost(
    tmp_path, new_job, deed, doers, relieved_at
):
    job = Job({0: None, relieved_at: workers(4)}, deed=deed, doers=frozenset(doers), own_workers=2)
    compare(job, tmp_path / "job", new_job)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_group_that_two_workers_each_begin_alike_gets_both_members(tmp_path, new_job, count):
    job = Job({0: workers(count)}, deed=parts.Groups, doers=frozenset({34, 27, 13}), order="shuffled", epochs=3)
    compare(job, tmp_path / "job", new_job)
