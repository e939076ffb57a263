"""`autotune run` without a profile."""

import signal
import subprocess
import sys

import pytest

from autotune import load_profile
from tests.commands.support import processes_in

SCRIPT = """import multiprocessing, os, pickle, sys, time, torch
from torch.utils.data import DataLoader

class Slow:
    def __len__(self): return 120
    def __getitem__(self, index):
        time.sleep(0.02); return index

def main():
    train_loader = DataLoader(Slow(), 2, shuffle=True)
    validation = DataLoader(range(8), 2)
    {body}

{ending}
"""
GUARD = "if __name__ == '__main__': main()"
EPOCH = (
    "print(sorted(torch.cat([batch for batch in train_loader if not time.sleep(0.01)]).tolist()) == list(range(120)))"
)


@pytest.fixture
def script(tmp_path):
    def write(body=EPOCH, ending=GUARD):
        (tmp_path / "träin.py").write_text(SCRIPT.format(body=body, ending=ending), encoding="utf-8")
        return sys.executable, "träin.py"

    return write


@pytest.mark.usefixtures("forked")
def test_loaders_that_one_line_made_get_names_of_their_own(script, autotune_cli):
    command = script("for size in 8, 6: list(DataLoader(torch.utils.data.Subset(Slow(), range(size)), 2))")
    said = autotune_cli("run", "--watch", "--", *command).stderr
    assert ("loader at träin.py:12: " in said, "loader at träin.py:12 (no. 2): " in said) == (True, True)


@pytest.mark.usefixtures("forked")
def test_out_writes_a_profile_that_show_export_and_run_take(script, tmp_path, autotune_cli):
    command = script(f"list(validation); {EPOCH}; sys.exit(7)")
    done = autotune_cli("run", "--out", "found/p.yaml", "--", *command)
    assert (done.returncode, done.stdout) == (7, "True\n")
    assert "waiting for the loader at träin.py:10: " in done.stderr
    assert "waiting for the loader at träin.py:11: " in done.stderr
    profile = load_profile(tmp_path / "found/p.yaml")
    assert profile.loader["num_workers"] == profile.pipeline["num_workers"] > 1
    assert "was not measured" in " ".join(autotune_cli("show", "found/p.yaml").stdout.split())
    assert f"workers: {profile.loader['num_workers']}" in autotune_cli("export", "found/p.yaml", "--for", "timm").stdout
    assert "träin.py:10 uses" in autotune_cli("run", "--profile", "found/p.yaml", "--", *command).stderr


@pytest.mark.usefixtures("forked")
def test_watch_changes_nothing_and_a_pickled_loader_needs_no_autotune(script, autotune_cli):
    body = """import itertools; from torchdata.stateful_dataloader import StatefulDataLoader
    list(StatefulDataLoader(range(8)))
    print({len(multiprocessing.active_children()) for _ in itertools.islice(train_loader, 30)})
    print(b"autotune.job" in pickle.dumps(validation))"""
    done = autotune_cli("run", "--watch", "--", *script(body))
    assert done.stdout == "{0}\nFalse\n"
    assert (done.stderr.count("waiting for the loader"), "Drop --watch" in done.stderr) == (2, True)


@pytest.mark.parametrize("name", ["cached", "to_device", "wrap"])
def test_a_script_may_import_from_autotune_before_it_imports_torch(autotune_cli, name):
    code = f"from autotune import {name}; import torch; list(torch.utils.data.DataLoader(range(8)))"
    assert "waiting for the loader" in autotune_cli("run", "--", sys.executable, "-c", code).stderr


def test_ctrl_c_gives_the_report_and_leaves_no_process(script, tmp_path):
    body = """while True:
        for batch in train_loader: print(len(multiprocessing.active_children()), flush=True); time.sleep(0.02)"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-m", "autotune", "run", "--", *script(body)], cwd=tmp_path, **pipes) as job:
        next(line for line in job.stdout if int(line))
        job.send_signal(signal.SIGINT)
        errors = job.communicate()[1]
    assert (job.returncode, "Where the job's" in errors) == (-signal.SIGINT, True)
    assert not processes_in(tmp_path)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_need_a_main_guard(script, autotune_cli, tmp_path, method):
    body = f"""multiprocessing.set_start_method("{method}")
    sys.modules["autotune.job.live.starts"]._SPAWN_SECONDS = 0.01
    loader = DataLoader(Slow(), None, sampler=range(12), collate_fn=draws)
    while True:
        print([batch for batch in loader if not time.sleep(0.04)] == list(range(12)))
        tuners = sys.modules["autotune.job.live.job"].current()._tuners.values()
        if len(sys.argv) == 1 or any(one.controller.kept.processes for one in tuners): break

def draws(sample): return sample + 0 * torch.rand(1).item()  # which rules the queue out"""
    unguarded = autotune_cli("run", "--", *script(body, "main()"))
    assert (unguarded.stdout, "no main guard" in unguarded.stderr) == ("True\n", True)
    guarded = autotune_cli("run", "--", *script(body, f"print('imported'); \n{GUARD}"), "until it has workers")
    assert (set(guarded.stdout.split()[1:]), "your settings:" in guarded.stderr) == ({"True"}, False)


def test_a_script_that_writes_as_it_is_imported_gets_no_spawned_workers(script, autotune_cli, tmp_path):
    body = """multiprocessing.set_start_method("spawn")
    sys.modules["autotune.job.live.starts"]._SPAWN_SECONDS = 0.01
    sys.modules["autotune.tuning.policy"]._FIRST_STEP_WORKERS = 2
    print("begun", file=LOG, flush=True)
    while not any(one.known.evidence.limits.get("workers") for one in JOB.current()._tuners.values()):
        for batch in train_loader: time.sleep(0.002)"""
    ending = f'LOG, JOB = open("log", "w"), sys.modules["autotune.job.live.job"]\n{GUARD}'
    done = autotune_cli("run", "--", *script(body, ending), timeout=120)
    assert ((tmp_path / "log").read_text(), "importing the script writes" in done.stderr) == ("begun\n", True)


def test_a_job_that_ends_before_its_workers_have_started_is_told_so(script, autotune_cli, tmp_path):
    body = """multiprocessing.set_start_method("spawn")
    sys.modules["autotune.job.live.starts"]._SPAWN_SECONDS = 0.01
    while not multiprocessing.active_children():
        for batch in train_loader: time.sleep(0.02)"""
    done = autotune_cli("run", "--", *script(body, 'if __name__ == "__main__": main()\nelse: time.sleep(600)'))
    assert "still waits: the workers that were to be tried had not finished their imports" in done.stderr
    assert not processes_in(tmp_path)


@pytest.mark.usefixtures("forked")
def test_loaders_that_we_cannot_tune_train_as_they_would(script, autotune_cli, tmp_path):
    (tmp_path / "p.yaml").write_text("format: 1\nloader: {num_workers: 2}")
    borrowing = """from torch.utils.data.dataloader import _SingleProcessDataLoaderIter as Iterator
    class Lookalike:
        def __getattr__(self, name): return getattr(validation, name)
    print(len(list(Iterator(Lookalike()))))"""
    assert "not a torch DataLoader" in autotune_cli("run", "--profile", "p.yaml", "--", *script(borrowing)).stderr
    done = autotune_cli("run", "--", *script(borrowing))
    assert (done.returncode, done.stdout, "waiting for" in done.stderr) == (0, "4\n", True)
    steps = "import torch; o = torch.optim.SGD([torch.ones(1)]); [o.step() for _ in range(10)]; import os; os._exit(0)"
    assert "no DataLoader was seen" in autotune_cli("run", "--", sys.executable, "-c", steps).stderr


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("--profile p.yaml --exact", 2, "--exact is for tuning while it runs"),
        ("--ram-budget lots", 2, "is not a size"),
        ("--out träin.py", 1, "not a valid profile"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(script, autotune_cli, options, code, words):
    done = autotune_cli("run", *options.split(), "--", *script())
    assert (done.returncode, done.stdout, words in done.stderr) == (code, "", True)


@pytest.mark.usefixtures("forked")
def test_a_loader_that_an_installed_trainer_makes_is_named_from_its_package(tmp_path, autotune_cli):
    package = tmp_path / "env" / "site-packages" / "trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("import torch\nlist(torch.utils.data.DataLoader(range(4)))\n")
    code = "import sys; sys.path.append('env/site-packages'); import trainer"
    assert "the loader at trainer/__init__.py:2" in autotune_cli("run", "--", sys.executable, "-c", code).stderr


@pytest.mark.usefixtures("forked")
def test_a_loader_holds_nothing_of_ours_and_a_warning_shows_once(script, autotune_cli):
    body = """import warnings; names = set(vars(train_loader))
    for _ in train_loader: time.sleep(0.01); warnings.warn("shown once")
    print(repr(train_loader.timeout), [name for name in names | set(vars(train_loader)) if "autotune" in name])"""
    done = autotune_cli("run", "--out", "p.yaml", "--", *script(body))
    assert (done.stdout, done.stderr.count("UserWarning: shown once")) == ("0 []\n", 1)


@pytest.mark.parametrize("options", [[], ["--cache"]])
def test_a_file_that_is_written_as_python_exits_is_written(script, autotune_cli, tmp_path, options):
    ending = """import pathlib
class Log:
    path = pathlib.Path("summary.txt")
    def __del__(self): self.path.exists() or self.path.write_text("done")
log = Log()
if __name__ == "__main__": main()"""
    done = autotune_cli("run", *options, "--", *script(ending=ending))
    assert ("Exception" in done.stderr, (tmp_path / "summary.txt").read_text()) == (False, "done")


def test_loaders_that_accelerate_rebuilds_over_one_dataset_keep_their_own_lines(script, autotune_cli):
    body = """import accelerate; again = DataLoader(validation.dataset, 4)
    for loader in accelerate.Accelerator(cpu=True).prepare(validation, again): list(loader)"""
    said = autotune_cli("run", "--watch", "--", *script(body)).stderr
    assert ("loader at träin.py:11: " in said, "loader at träin.py:12: " in said) == (True, True)
