"""What a launch finds out about ordinary training loops. Only counts and findings are asserted, never speeds."""

import sys

import pytest

from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor, TrainsLater
from autotune.search.launch.target import command_target
from autotune.tuning.measure import Window
from autotune.tuning.memory import Forecast, Resources
from autotune.tuning.settings import Settings
from autotune.tuning.vetoes import Vetoes

PRELUDE = """import itertools, os, time, torch
from torch.utils.data import DataLoader, Dataset
weight = torch.ones(1, requires_grad=True)
def step(batch): weight.sum().backward()
class Rows(Dataset):
    scale = 1
    def __init__(self, size=10**6, seconds=0, width=4): self.size, self.seconds, self.width = size, seconds, width
    def __len__(self): return self.size
    def __getitem__(self, index): time.sleep(self.seconds); return torch.ones(self.width) * self.scale
"""
WORKERS = Settings().updated(num_workers=2)


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    launchers = []
    monkeypatch.chdir(tmp_path)

    def start(body, runner=()):
        (tmp_path / "train.py").write_text(PRELUDE + body)
        launchers.append(Launcher(command_target([sys.executable, *runner, "train.py"], None), None, Watch(None, 0)))
        return Supervisor(launchers[-1])

    yield start
    for launcher in launchers:
        launcher.close()


def window(settings=WORKERS, batches=12, **details):
    return Window(settings=settings, warm=2, batches=batches, **details)


@pytest.mark.usefixtures("forked")
def test_loaders_that_take_turns_are_each_found_and_the_first_answer_holds_while_the_second_is_searched(supervise):
    supervisor = supervise("""
main, extra = DataLoader(Rows(9001, 0.02)), DataLoader(Rows(9002, 0.001))
sources = [iter(main), iter(extra)]
for turn in itertools.count(): step(next(sources[turn % 2]))
""")
    facts = supervisor.launch()
    [other] = supervisor.other_loaders()
    assert (facts.summary["samples"], other.wait_a_step > 0) == (9001, True)
    assert supervisor.time(window()).other_wait > 0

    supervisor.turn_to("", focus=other.loader_id, settled=((facts.summary["loader_id"], WORKERS),))
    facts = supervisor.launch()
    assert (facts.summary["samples"], facts.other_loaders[0].settings) == (9002, WORKERS)


@pytest.mark.usefixtures("forked")
def test_a_validation_loader_that_is_hours_away_is_sized_and_can_be_searched(supervise):
    supervisor = supervise("""
train, held_out = DataLoader(Rows()), DataLoader(Rows(5000, width=250_000), num_workers=1, prefetch_factor=16)
while True:
    for batch in train: step(batch); time.sleep(0.01)
    with torch.no_grad():
        for batch in held_out: pass
""")
    facts = supervisor.launch()
    [other] = supervisor.other_loaders()
    assert (other.epoch_batches, other.wait_a_step) == (5000, None)
    forecast = Forecast(facts, Resources(cores=2, ram_bytes=10**10), 0, facts.batch, (other,))
    assert forecast.ram_bytes(Settings()) > 16 * 10**6

    supervisor.turn_to("", focus=other.loader_id, hurries=True)
    assert supervisor.launch().summary["samples"] == 5000


@pytest.mark.usefixtures("forked")
def test_a_job_with_no_backward_pass_is_searched_until_training_turns_out_to_follow(supervise):
    supervisor = supervise("""
for expected, index in enumerate(DataLoader(range(400), None)):
    assert index == expected  # in each launch, since such a job may write a file for each sample
    time.sleep(0.006)
for batch in DataLoader(Rows(9000)): step(batch)
""")
    supervisor.launch()
    supervisor.time(window(Settings()))
    assert not supervisor.launch().trains
    with pytest.raises(TrainsLater):
        supervisor.time(window(Settings(), 500))
    supervisor.turn_to("", needs_backward=True)
    assert supervisor.launch().summary["samples"] == 9000


@pytest.mark.usefixtures("forked")
def test_a_short_loop_that_updates_its_weights_by_hand_is_found_at_once(supervise):
    facts = supervise("for batch in DataLoader(Rows(12)): step(batch)").launch()
    assert (facts.trains, facts.accumulation) == (True, 1)


def test_a_stateful_loader_under_a_compiled_step_is_searched_on_torchs_settings(supervise):
    supervisor = supervise("""
from torchdata.stateful_dataloader import StatefulDataLoader
optimizer = torch.optim.SGD([weight], lr=0)
loader = StatefulDataLoader(Rows())
compiled = torch.compile(lambda batch: (step(batch), optimizer.step()), backend="eager")
for batch in loader: compiled(batch); loader.state_dict()
""")
    facts = supervisor.launch()
    assert (facts.trains, facts.is_stateful, facts.stock_only) == (True, True, True)
    assert supervisor.time(window()).worker_cpu > 0


@pytest.mark.parametrize(
    ("loop", "scope"),
    [
        ("for n, batch in enumerate(loader): step(batch); rows.scale = 1 + n // 10", "ahead"),
        ("for rows.scale in itertools.count():\n  for batch in loader: step(batch)", "persistence"),
    ],
    ids=["in mid-epoch", "between epochs"],
)
@pytest.mark.usefixtures("forked")
def test_what_the_loop_writes_to_its_dataset_is_named(supervise, loop, scope):
    supervisor = supervise(f"rows = Rows(40)\nloader = DataLoader(rows)\nwhile True:\n {loop}")
    supervisor.launch()
    finding, *_ = supervisor.time(window(Settings(), 100)).findings
    assert (finding.scope, "scale" in finding.cause) == (scope, True)


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    ("in_sampler", "in_loop", "kinds"),
    [
        ("pass", "pass", []),
        ("self.at = index", "pass", ["sampler_keeps_position"]),
        ("pass", "sampler.at += 1", ["loop_writes_to_sampler"]),
    ],
)
def test_a_sampler_that_reading_ahead_would_change_is_named(supervise, in_sampler, in_loop, kinds):
    supervisor = supervise(f"""
class Sampler:
    at = 0
    def __iter__(self):
        for index in range(9999): {in_sampler}; yield index
for batch in DataLoader(Rows(), sampler=(sampler := Sampler())): step(batch); {in_loop}
""")
    supervisor.launch()
    assert [one.kind for one in supervisor.time(window(Settings())).findings] == kinds


@pytest.mark.usefixtures("forked")
def test_a_loop_that_keeps_its_batches_is_forecast_to_run_out_of_files(supervise):
    supervisor = supervise("for batch in itertools.cycle(DataLoader(Rows(5000))): step(batch)")
    facts = supervisor.launch()
    forecast = Forecast(facts, Resources(cores=2, ram_bytes=10**10, open_files=1024), 1, facts.batch, ())
    assert forecast.veto(WORKERS) is None
    forecast.learn(WORKERS, supervisor.time(window(batches=40)))
    assert forecast.veto(WORKERS).kind == "loop_keeps_batches"


@pytest.mark.usefixtures("forked")
def test_a_new_iterator_for_each_batch_is_seen_as_epochs_of_one_and_a_long_step_is_no_hang(supervise, monkeypatch):
    monkeypatch.setattr("autotune.search.launch.supervisor._LEAST_PATIENCE_SECONDS", 1.5)
    supervisor = supervise("""
loader = DataLoader(Rows())
for n in itertools.count(): step(next(iter(loader))); time.sleep(3 * (n == 12))
""")
    supervisor.launch()
    timing = supervisor.time(window(Settings(), 20))
    assert (timing.epoch_batches, timing.longest_step >= 3) == (1, True)


def test_ranks_replay_alike_whatever_their_batches_and_each_ranks_stream_is_checked(supervise):
    supervisor = supervise(
        """
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
class Files(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        files = [range(0, 32 - rank), range(32 - rank, 64)]
        for file in files[info.id :: info.num_workers] if info else files:
            for number in file: yield torch.full((10 + 100_000 * rank,), number)
loader = DataLoader(Files(), 4)
while True:
    for batch in loader: step(batch); torch.distributed.barrier()
""",
        runner=("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"),
    )
    supervisor.launch()
    assert supervisor.time(window(Settings(), replay=True, most_replayed=2)).batches == 12
    assert "17 batches instead of 16 on rank 1" in supervisor.check(WORKERS, Settings()).veto.cause


@pytest.mark.usefixtures("forked")
def test_torchs_workers_are_timed_with_their_collector_at_work_and_the_costly_line_is_named(supervise):
    supervisor = supervise("""
import gc
class Probing(Rows):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and gc.get_freeze_count() < 1000: gc.collect()
        else: time.sleep(0.02)
        return index
for batch in DataLoader(Probing()): step(batch)
""")
    supervisor.launch()
    assert "train.py:15" in str(supervisor.time(window(Settings(), 40)).costly_lines[0])
    stock, pooled = (supervisor.time(window(one, 2)) for one in (WORKERS, WORKERS.updated(stock=False)))
    assert (stock.full_collections > 0, pooled.full_collections) == (True, 0)


@pytest.mark.usefixtures("forked")
def test_a_shuffle_that_is_paid_once_in_a_long_epoch_is_not_blamed_for_a_short_trial(supervise):
    supervisor = supervise("""
class Shuffling:
    def __len__(self): return 10**6
    def __iter__(self):
        time.sleep(2)
        yield from range(10**6)
for batch in DataLoader(Rows(seconds=0.02), sampler=Shuffling()): step(batch)
""")
    supervisor.launch()
    assert [line.place.what for line in supervisor.time(window(Settings(), 40)).costly_lines] == ["__getitem__"]


@pytest.mark.usefixtures("forked")
def test_what_one_trial_read_ahead_is_not_read_again_by_the_next(supervise):
    supervisor = supervise("""
class Cached(Rows):
    def __getitem__(self, index):
        assert not reads[index], "read again"
        reads[index] = 1
        return index
reads = torch.zeros(10**4).share_memory_()
for batch in DataLoader(Cached(10**4)): step(batch); time.sleep(0.01)
""")
    supervisor.launch()
    pooled, queue = WORKERS.updated(stock=False), Settings(collation_queue_size=2, stock=False)
    for settings in (WORKERS, Settings(), pooled, queue, WORKERS, Settings()):
        assert supervisor.time(window(settings, 4)).batches == 4
    assert supervisor.launches == 1


POOLED = Settings(stock=False).updated(num_workers=2)
THREADS = POOLED.updated(worker_kind="thread", persistent_workers=True)


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("settings", [POOLED, Settings(stock=False, collation_queue_size=2)], ids=["workers", "queue"])
def test_a_pipeline_is_timed_under_the_checks_that_it_will_run_with(supervise, settings):
    supervisor = supervise("for batch in DataLoader(Rows(seconds=0.002)): step(batch)")
    supervisor.launch()
    timing = supervisor.time(window(settings))
    assert (timing.findings, timing.load > 0, timing.worker_cpu > 0) == ((), True, settings == POOLED)


@pytest.mark.usefixtures("forked")
def test_a_pipeline_that_the_checks_would_hold_in_the_job_is_ruled_out_in_the_search(supervise):
    supervisor = supervise("""
class Records(Rows):
    rows = [{"seen": 0} for _ in range(100)]
    def __getitem__(self, index): return self.rows[index % 100]
for batch in DataLoader(Records(), collate_fn=list): step(batch)
""")
    supervisor.launch()
    findings = supervisor.time(window(POOLED, batches=30)).findings
    assert ("batch_is_the_datasets", "pooled") in [(one.kind, one.scope) for one in findings]


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    ("item", "own_workers", "is_ruled_out"),
    [
        ("return index", 1, False),
        ("self.current = index; return self.current", 0, True),
        ("self.file.seek(index % 9); return self.file.read(1)[0]", 1, True),
        ("return self.database.execute('select ?', [index]).fetchone()[0]", 0, True),
    ],
    ids=["harmless", "a race", "a file's position", "bound to its thread"],
)
def test_threads_are_ruled_out_as_in_the_job_with_or_without_workers_of_the_users(
    supervise, item, own_workers, is_ruled_out
):
    supervisor = supervise(f"""
import sqlite3
class Shared(Rows):
    file, database = open(__file__, "rb", buffering=0), sqlite3.connect(":memory:")
    def __getitem__(self, index): {item}
for batch in DataLoader(Shared(), num_workers={own_workers}): step(batch)
""")
    supervisor.launch()
    assert ("any_thread" in [one.scope for one in supervisor.time(window(THREADS)).findings]) == is_ruled_out
    assert "pooled" not in [one.scope for one in supervisor.time(window(POOLED)).findings]


HOLDING = """
import csv, random
class Holding(Rows):
    file, rng, rows = open(__file__, "rb", buffering=0), random.Random(0), csv.writer(open("loaded.csv", "w"))
    model = torch.nn.Linear(1, 1)
    def __getitem__(self, index): {item}
for batch in DataLoader(Holding()): step(batch)
"""


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    ("item", "kind"),
    [
        ("self.rows.writerow([index]); return index", "loading_writes"),
        ("self.position = index; return index", "loading_writes"),
        ("self.file.seek(index % 9); return self.file.read(1)[0]", "shared_handle"),
        ("return self.rng.random()", "copied_generator"),
    ],
    ids=["rows of a table", "a position", "a file's position", "a generator"],
)
def test_what_only_torchs_workers_get_wrong_is_left_to_the_pipeline(supervise, item, kind):
    supervisor, vetoes = supervise(HOLDING.format(item=item)), Vetoes()
    supervisor.launch()
    vetoes.add(WORKERS, supervisor.check(WORKERS, Settings()).veto)
    assert supervisor.check(POOLED, Settings()).veto is None
    for finding in supervisor.time(window(POOLED)).findings:
        vetoes.add(POOLED, finding)
    assert (vetoes.against(WORKERS).kind, vetoes.against(POOLED)) == (kind, None)


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    "item",
    [
        "return os.pread(self.file.fileno(), 1, index % 9)[0]",
        "open(f'{index}.sample', 'w').close(); return index",
        "open(name := f'{os.getpid()}-{index}', 'w').close(); os.remove(name); return index",
        "return self.model(torch.ones(1)).detach()",
    ],
    ids=["a handle without a position", "a file for each sample", "scratch files", "a model that does not train"],
)
def test_torchs_workers_are_tried_where_the_engine_only_doubts_them(supervise, item):
    supervisor = supervise(HOLDING.format(item=item))
    supervisor.launch()
    assert supervisor.check(WORKERS, Settings()).veto is None
    findings = supervisor.time(window(POOLED, batches=40)).findings  # long enough for the file guard to keep a record
    assert {one.scope for one in findings} <= {"pooled", "any_thread"}


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(("edit", "is_seen"), [("batch.numpy()[:] = 0", True), ("batch = batch + 1", False)])
def test_a_loop_that_edits_its_batches_is_seen(supervise, edit, is_seen):
    supervisor = supervise(f"for batch in DataLoader(Rows()): step(batch); {edit}")
    supervisor.launch()
    assert [one.scope for one in supervisor.time(window(Settings())).findings] == ["pinning"] * is_seen


@pytest.mark.usefixtures("forked")
def test_a_trial_of_the_queue_does_not_keep_later_workers_from_drawing(supervise):
    supervisor = supervise("for batch in DataLoader(Rows(), collate_fn=lambda rows: torch.rand(1)): step(batch)")
    supervisor.launch()
    supervisor.time(window(Settings(stock=False, collation_queue_size=2)))
    timing = supervisor.time(window(POOLED))
    assert ([one.scope for one in timing.findings], timing.worker_cpu > 0) == (["any_thread"], True)


@pytest.mark.usefixtures("forked")
def test_a_cache_is_timed_in_the_queues_thread(supervise):
    supervisor = supervise("for batch in DataLoader(Rows(1000, seconds=0.002)): step(batch)")
    supervisor.launch()
    cached = Settings(stock=False, collation_queue_size=2, cache_ram_gb=0.1)
    for share in (1, 0.5, 0):
        assert supervisor.time(window(cached, 30, cache_hit_share=share)).findings == ()


@pytest.mark.usefixtures("forked")
def test_what_the_file_guard_adds_to_a_load_is_counted(supervise):
    supervisor = supervise("""
class Writing(Rows):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info(): open(f"{index}.memo", "w").close()
        return index
for batch in DataLoader(Writing()): step(batch)
""")
    supervisor.launch()
    assert supervisor.time(window(Settings())).guarding == 0 < supervisor.time(window(WORKERS)).guarding
