"""Real launches, with the kernel's help and without. None imports torch, so they are quick."""

import ctypes.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from autotune import seccomp
from autotune.cache import place
from autotune.errors import AutotuneError
from autotune.search.guard import rules, snapshot
from autotune.search.guard.late import WitnessLedger
from autotune.search.guard.leftovers import leftover_journals
from autotune.search.guard.places import Places
from autotune.search.guard.witness import Witness
from autotune.search.launch.launch import LaunchEnded, Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.target import command_target
from tests.commands.support import wait_until

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
PYTHON = sys.executable
NATIVE_WRITE = f"""
import ctypes, sys
libc = ctypes.CDLL({ctypes.util.find_library("c")!r})
libc.fopen.restype = ctypes.c_void_p
file = ctypes.c_void_p(libc.fopen(sys.argv[1].encode(), sys.argv[2].encode()))
libc.fputs(b"junk", file)
libc.fclose(file)
"""


@pytest.fixture(autouse=True)
def in_the_project(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    project.add({"native.py": NATIVE_WRITE.encode()})


@pytest.fixture
def kernel():
    if not seccomp.is_available():
        pytest.skip("needs seccomp")


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setenv(seccomp.OFF_VARIABLE, "1")


@pytest.fixture(params=["kernel", "no_kernel"])
def either_way(request):
    request.getfixturevalue(request.param)


class Search:
    """A search's launches, without its trials."""

    def __init__(self, *command, allow=(), **changes):
        self._said = []
        target = replace(command_target(command, None).allowing(allow), **changes)
        self.launcher = Launcher(target, None, Watch(None, 0), self._said.append)

    def launch(self):
        """The launch has ended, but is not yet undone."""
        with pytest.raises(LaunchEnded) as ended:
            self.launcher.start().wait_for([], time.monotonic() + 60)
        self.ending = ended.value.ending
        return self

    def close(self):
        self.launcher.close()
        return "\n".join(self._said)


def shell(line, **options):
    Path("../run.sh").write_text(line)
    return Search("sh", "../run.sh", **options)


def files_of(project):
    return {path: state for path, state in project.snapshot().items() if state}


@pytest.mark.parametrize(
    "line",
    [
        "rm -rf out; mkdir out",
        "echo junk | tee out/train.log",
        "cp out/config.yaml a; mv a out/last.pt",
        f"{PYTHON} native.py data/größe.npy w",
        f"{PYTHON} native.py out/last.pt r+",
        f"{PYTHON} -I -c \"import shutil; shutil.rmtree('out')\"",
        f"PYTHONPATH=. {PYTHON} -c \"open('out/last.pt', 'w')\"",
        f"{PYTHON} -c \"import os; os.system('echo rm -r out | sh')\"",
    ],
    ids=lambda line: line.replace(PYTHON, "python"),
)
def test_what_the_hook_cannot_see_leaves_the_files_intact(project, either_way, line):
    before = files_of(project)
    said = shell(line).launch().close()
    assert files_of(project) == before
    assert re.search(r"stopped launch|changes? undone", said)


LOADING = """import os, pathlib, subprocess
__name__ = "torch.utils.data._utils.fetch"
for index in range(20):
    pathlib.Path(f"data/{index}.memo").touch()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "__name__ = 'loop'; subprocess.run([os.sys.executable, '-c', 'import os; os.remove(\"data/19.memo\")'])",
        "os.mkdir('new'); open('new/a', 'w'); os.rename('new', 'newer')",
        "os.symlink('../out/train.log', 'data/link'); os.system('echo junk > data/link')",
        "os.remove('data/19.memo'); os.system('ln -s ../out/train.log data/19.memo; echo junk > data/19.memo')",
        "os.system('mv data/19.memo out/config.yaml')",
        "os.system('rm out/config.yaml'); open('out/config.yaml', 'w'); os.remove('out/config.yaml')",
        "open('data/a', 'w'); os.rename('data/a', 'data/b'); open('data/a', 'w'); os.remove('data/b')",
    ],
)
def test_the_last_files_that_loading_made_count_as_the_launchs_own(project, kernel, ending):
    Path("load.py").write_text(LOADING + ending)
    before = project.snapshot()
    search = Search(PYTHON, "load.py").launch()
    said = search.close()
    assert (search.ending.kind, project.snapshot()) == ("finished", before), said


@pytest.mark.parametrize(
    "harm", ["open('data/train.csv', 'w')", "os.rename('data/19.memo', 'out/last.pt')", "open('out/best.ckpt', 'w')"]
)
def test_loading_that_has_made_many_files_is_still_stopped_at_the_users(project, either_way, harm):
    project.add({"data/train.csv": b"\0binary"})
    Path("load.py").write_text(LOADING + harm)
    before = project.snapshot()
    search = Search(PYTHON, "load.py").launch()
    search.close()
    assert (search.ending.kind, project.snapshot()) == ("stopped", before)


def test_the_many_files_that_loading_makes_renames_and_removes_are_all_undone(project, either_way):
    Path("load.py").write_text("""import os
__name__ = "torch.utils.data._utils.fetch"
for index in range(60):
    open(f"data/{index}.part", "w").close()
    os.rename(f"data/{index}.part", f"data/{index}.npy")
    if index % 2: os.remove(f"data/{index}.npy"); open(f"data/{index - 1}.npy", "a").write("more")
""")
    before = files_of(project)
    search = Search(PYTHON, "load.py").launch()
    assert (search.ending.kind, Path("data/58.npy").read_text()) == ("finished", "more")
    assert search.launcher.ledger.loading_write()
    assert "30 changes undone" in search.close()
    assert files_of(project) == before


def test_a_list_of_recordings_is_counted_and_an_upload_is_stopped(project, either_way):
    project.add({"wav.scp": b"a a.wav\n", "bin/scp": b"#!/bin/sh\n"})
    os.chmod("bin/scp", 0o700)
    code = "from subprocess import run; run(['wc', '-l', 'wav.scp']); run(['bin/scp', 'wav.scp', 'host:'])"
    search = Search(PYTHON, "-c", code).launch()
    search.close()
    assert search.ending.text == "run `bin/scp wav.scp host:`"


def test_the_files_that_loading_makes_get_no_record_file_and_are_listed_if_the_search_dies(kernel):
    Path("load.py").write_text(LOADING + "os.remove('data/0.memo')")
    search = Search(PYTHON, "load.py").launch()
    journal = Path(search.launcher.ledger.folder)
    assert not list(journal.glob("*.record"))
    shutil.copytree(journal, journal.with_name("of-a-killed-search"))
    [sentence] = leftover_journals()
    assert re.search(r"delete \S*/1.memo; .* and 14 more steps", sentence)
    search.close()


def test_the_users_files_are_kept_under_names_that_the_launch_had_used(kernel):
    search = shell("touch a b; rm a; mv b c").launch()
    for name in "ab":
        Path(name).write_text("mine")
    search.close()
    assert (Path("a").read_text(), Path("b").read_text()) == ("mine", "mine")


def test_the_users_file_is_backed_up_when_a_launch_uses_the_name_again(kernel):
    search = shell("echo 1 > a; rm a; touch gone; until test -e go; do sleep 0.05; done; echo junk > a")
    search.launcher.start()
    wait_until(Path("gone").exists)
    Path("a").write_text("mine")
    Path("go").touch()
    wait_until(lambda: search.launcher.current.mailbox.has("exit"))
    search.close()
    assert Path("a").read_text() == "mine"


def test_a_file_that_the_user_makes_between_launches_is_not_the_first_launchs(kernel):
    search = shell("test -e a || touch a").launch()
    search.launcher.end()
    Path("a").write_text("mine")
    search.launch().close()
    assert Path("a").read_text() == "mine"


def test_too_many_backups_stop_the_launch(project, monkeypatch):
    monkeypatch.setattr(rules, "_MOST_BACKUPS", 1)
    ledger, stops = WitnessLedger(str(project.journal_dir)), []
    witness = Witness(ledger, Places(ledger.scope, []), stops.append)
    paths = [str(project.folder / name) for name in ("data/train.csv", "out/train.log")]
    assert [witness.may_go_on(seccomp.Call("remove", [path], 0)) for path in paths] == [True, False]
    assert stops == [f"delete {paths[1]}"]


def test_a_path_that_the_command_names_is_protected_outside_the_folder(either_way, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/table.parquet").write_bytes(b"mine")
    Path("clean.sh").write_text('rm -r "${1#*=}"')
    Search("sh", "clean.sh", f"--output={tmp_path}/runs").launch().close()
    assert (tmp_path / "runs/table.parquet").read_bytes() == b"mine"


def test_a_file_too_large_to_copy_survives_its_deletion(either_way):
    os.truncate("data/größe.npy", 10**10)
    shell("rm data/*.npy").launch().close()
    assert os.path.getsize("data/größe.npy") == 10**10


@pytest.mark.parametrize(("line", "path"), [("rm out/last.pt", "out/last.pt"), ("mv data old", "data")])
def test_the_kernel_stops_a_loss_before_it_happens_and_the_remedy_is_named(project, kernel, line, path):
    search = shell(line).launch()
    assert Path(path).exists()
    assert f"--allow-write {project.folder}/{path} " in search.close()


def test_the_kernel_lets_all_that_a_shell_did_be_undone(project, kernel):
    project.add({"../elsewhere/a.npy": b"mine"})
    os.symlink("config.yaml", "out/link")
    before = project.snapshot()
    line = "mkdir -p a/b; echo 1 > a/b/c; mv a z; ln -sf x out/link; chmod 600 out/*.yaml; rm -r data ../elsewhere"
    line += "; touch -c native.py; ln out/train.log hard; echo junk >> hard"
    search = shell(line).launch()
    assert search.ending.kind == "finished"
    assert "Your files are as they were" in search.close()
    assert project.snapshot() == before
    assert Path("../elsewhere/a.npy").read_bytes() == b"mine"


def test_what_the_user_does_meanwhile_stays_and_nothing_is_claimed_of_it(project, kernel):
    search = shell("echo junk > out/train.log").launch()
    Path("out/last.pt").write_text("from a real job")
    Path("out/notes.txt").write_text("new")
    said = search.close()
    assert (Path("out/last.pt").read_text(), Path("out/notes.txt").read_text()) == ("from a real job", "new")
    assert f"Kept {project.folder}/out/last.pt" in said
    assert "as they were" not in said


def test_without_the_kernel_no_version_of_a_changed_file_is_lost(no_kernel):
    search = shell("echo 1 > out/new.npy").launch()
    Path("out/last.pt").write_text("from a real job")
    Path("out/config.yaml").write_text("edited")
    said = search.close()
    assert Path(re.search(r"If that was your work, it is in (.*)\.", said)[1]).read_text() == "from a real job"
    assert Path(re.search(r"Its earlier content is in (.*)\.", said)[1]).read_text() == "lr: 0.1\n"
    assert Path("out/config.yaml").read_text() == "edited"
    assert re.search(r"Kept the new \S*new.npy", said)
    assert "as they were" not in said


def test_without_the_kernel_a_loss_is_admitted(no_kernel):
    os.truncate("data/größe.npy", 10**10)
    said = shell("echo 1 > data/größe.npy").launch().close()
    assert re.search(r"Could not restore \S*größe.npy", said)
    assert "as they were" not in said


def test_a_huge_folder_is_named_as_unchecked_and_crowds_nothing_out(project, no_kernel, monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_IN_A_FOLDER", 20)
    project.add({f"a_images/{number}.jpg": b"" for number in range(200)})
    search = shell("true").launch()
    spares = [path.name for path in Path(search.launcher.briefing.journal, "snapshot").iterdir()]
    said = search.close()
    assert len(spares) < 20
    assert any(name.endswith("last.pt") for name in spares)
    assert f"Not checked: {project.folder}/a_images" in said
    assert "Your files are as they were" not in said


@pytest.mark.parametrize(("first_to_end", "mode"), [(0, "w"), (1, "a")])
def test_two_searches_leave_a_shared_log_as_it_was(project, either_way, first_to_end, mode):
    before = project.snapshot()
    code = f"import os; os.makedirs('logs', exist_ok=True); print(1, file=open('out/train.log', {mode!r}), flush=True)"
    searches = [Search(PYTHON, "-c", code).launch() for _ in range(2)]
    searches.pop(first_to_end).close()
    searches.pop().close()
    assert project.snapshot() == before


def test_an_allowed_path_is_left_to_the_script_and_its_neighbours_are_not(either_way):
    code = "import os; open('out/last.pt', 'w').write('new'); os.makedirs('a/b/checkpoint-1'); os.remove('out/latest')"
    search = Search(PYTHON, "-c", code, allow=["out/last.pt", "out/late", "a/b"]).launch()
    said = search.close()
    assert search.ending.text.endswith("out/latest")
    assert Path("out/last.pt").read_text() == "new"
    assert Path("a/b/checkpoint-1").is_dir()
    assert "Your files are as they were" not in said


def test_an_empty_allowed_path_is_refused():
    with pytest.raises(AutotuneError, match="empty path"):
        command_target([PYTHON], None).allowing([""])


def test_what_native_code_prepares_elsewhere_for_a_build_function_stays_its_own(kernel):
    search = shell("echo 1 > ../last.pt", is_command=False, named_paths=()).launch().launch()
    assert search.ending.kind == "finished"
    assert "Kept what the workload made elsewhere" in search.close()


def test_a_build_function_keeps_the_data_that_it_prepares_elsewhere_but_destroys_nothing(project, either_way):
    project.add({"../cache/mine.npy": b"mine"})
    code = "for name in 'samples.pt', '../cache/0.pt', '../cache/done', '../cache/mine.npy': open(name, 'w')"
    search = Search(PYTHON, "-c", code, is_command=False, named_paths=()).launch().launch()
    assert search.ending.text.endswith("cache/mine.npy")
    assert "cache/0.pt and 1 more" in search.close()
    assert sorted(os.listdir("../cache")) == ["0.pt", "done", "mine.npy"]
    assert not Path("samples.pt").exists()


USES_A_STORE = """
import os, sys
from autotune.cache import place
os.environ["TMPDIR"] = sys.argv[1]
exec("open(lasting_folder(os.environ['TMPDIR']) / 'kept.entries', 'w').close()", vars(place))
"""


@pytest.mark.parametrize("is_moved", [False, True], ids=["as the search has it", "where the script moves it"])
def test_the_caches_store_is_left_alone(project, either_way, tmp_path, monkeypatch, is_moved):
    (temp := tmp_path / "temp").mkdir()
    if not is_moved:
        monkeypatch.setenv("TMPDIR", str(temp))
    entries = place.lasting_folder(str(temp)) / "kept.entries"
    entries.write_bytes(b"\0old")
    search = Search(PYTHON, "-c", USES_A_STORE, str(temp), named_paths=()).launch()
    search.close()
    assert (search.ending.kind, entries.read_bytes()) == ("finished", b"")


def test_a_file_of_the_users_that_is_only_named_like_a_store_is_guarded(project, either_way):
    project.add({(name := "autotune-cache-0/node-1/labels.index"): b"\0mine"})
    search = Search(PYTHON, "-c", f"open({name!r}, 'w')").launch()
    search.close()
    assert (search.ending.kind, Path(name).read_bytes()) == ("stopped", b"\0mine")


@pytest.mark.usefixtures("forked")
def test_a_model_file_cannot_save_over_a_checkpoint_as_it_is_imported(project, autotune_cli):
    project.add({"job.py": b"import torch\ntorch.save({}, 'out/last.pt')\ndef build(): ...\n"})
    before = files_of(project)
    done = autotune_cli("search", "--model", "job.py:build", "--out", "../p.yaml", cwd=project.folder)
    assert done.returncode == 1
    assert done.stderr.count(f"--allow-write {project.folder}/out/last.pt") == 1
    assert files_of(project) == before


SIGNALLED_WHILE_UNDOING = """
import os, sys, time
from autotune.search.guard import signals
from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.target import command_target

def at_each_step(event, arguments):
    if event == "shutil.copyfile":
        for number in sys.argv[1:]:
            os.kill(os.getpid(), int(number))

command = [sys.executable, "-c", "for name in 'train.log', 'metrics.csv', 'config.yaml': open('out/' + name, 'w')"]
with signals.as_interruptions(pass_on=False):
    launcher = Launcher(command_target(command, None), None, Watch(None, 0))
    mailbox = launcher.start().mailbox
    while not mailbox.has("exit"):
        time.sleep(0.01)
    sys.addaudithook(at_each_step)
    try:
        launcher.end()
    except KeyboardInterrupt:
        print("interrupted afterwards")
"""


@pytest.mark.parametrize("names", ["TERM", "HUP QUIT USR1 USR2 ALRM XCPU INT INT"])
def test_signals_wait_until_the_undoing_is_done(project, names):
    before = project.snapshot()
    numbers = [str(signal.Signals["SIG" + name].value) for name in names.split()]
    reset = "import signal; signal.signal(2, signal.default_int_handler)"  # a background job inherits it ignored
    command = [PYTHON, "-c", reset + SIGNALLED_WHILE_UNDOING, *numbers]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout == "interrupted afterwards\n", done.stderr
    assert project.snapshot() == before
