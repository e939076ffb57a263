import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.search.guard.journal import Journal
from autotune.search.guard.ledger import Ledger
from autotune.search.guard.leftovers import leftover_journals
from autotune.search.guard.locks import new_journal_dir


def test_a_typical_start_up_runs_and_is_undone(project):
    project.assert_runs_and_is_undone("""
        from pathlib import Path
        os.makedirs("runs/2025-01-01/läuft/checkpoints")
        Path("runs/2025-01-01/läuft/args.json").write_text("{}")
        shutil.copy2(__file__, "out/train.py")
        Path("out/config.yaml").write_text("lr: 1")
        os.chmod("out/config.yaml", 0o400)
        os.remove("out/metrics.csv")
        Path("data/train_tokens.bin").write_bytes(b"a dataset cache")
    """)


def test_logs_may_be_opened_truncated_replaced_and_rotated_while_training(project):
    project.assert_runs_and_is_undone("""
        import logging.handlers, tempfile
        training_began()
        os.makedirs("logs/version_0")
        open("logs/version_0/events.out.tfevents.1.host.2.0", "wb").close()
        with open("out/metrics.csv", "a") as file:
            file.truncate(0)
        descriptor, draft = tempfile.mkstemp(dir="out")
        os.close(descriptor)
        os.replace(draft, "out/metrics.json")
        handler = logging.handlers.RotatingFileHandler("out/train.log", backupCount=2)
        handler.doRollover()
        handler.doRollover()
    """)


def test_a_small_plot_may_be_redrawn_while_training_and_no_other_picture(project):
    project.add({"out/samples.png": b"\x89PNG\0", "out/poster.png": bytes(1_000_001)})
    assert project.launch("open('out/samples.png', 'wb')") == "overwrite out/samples.png"
    assert project.launch("training_began(); open('out/poster.png', 'wb')") == "overwrite out/poster.png"
    project.assert_runs_and_is_undone("""
        from PIL import Image
        training_began()
        for size in (2, 3):
            Image.new("RGB", (size, size)).save("out/samples.png")
    """)


def test_an_append_to_a_large_log_is_undone_without_a_copy(project):
    project.add({"out/run.jsonl": b"{}\n" * 500_000})
    before = project.snapshot()
    assert project.launch("print('{}', file=open('out/run.jsonl', 'a'), flush=True)") is None
    assert not list(project.journal_dir.glob("*.backup"))
    assert project.launch("open('out/run.jsonl', 'w')") == "overwrite out/run.jsonl"
    assert project.restore() == []
    assert project.snapshot() == before


@pytest.mark.parametrize(
    ("write", "is_noted"),
    [("open('out/train.log', 'a')", True), ("os.path.exists('data/index.npy') or open('data/index.npy', 'w')", False)],
    ids=["a line a sample", "once"],
)
def test_loading_that_keeps_writing_is_noted(project, write, is_noted):
    project.launch(f"__name__ = 'torch.utils.data._utils.fetch'\nfor _ in range(20): {write}")
    assert bool(Ledger(str(project.journal_dir)).loading_write()) == is_noted


def test_ranks_may_write_the_same_files_at_once(project):
    project.assert_runs_and_is_undone("""
        import subprocess
        if sys.argv[1:]:
            for index in range(20):
                os.makedirs(f"out/part{index}", exist_ok=True)
                for name in ("config.yaml", "train.log", f"part{index}/args.json"):
                    with open(f"out/{name}", "w") as file:
                        file.write(sys.argv[1])
        else:
            ranks = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range(3)]
            assert [rank.wait() for rank in ranks] == [0, 0, 0]
    """)


def test_each_launch_starts_afresh(project):
    project.assert_runs_and_is_undone("open('out/config.yaml', 'w'); training_began()")
    project.add({"out/config.yaml": b"edited between launches"})
    project.assert_runs_and_is_undone("open('out/config.yaml', 'w')")


def test_what_something_else_created_meanwhile_is_kept(project):
    project.launch("os.mkdir('new'); open('new/run.log', 'w').close(); open('a.txt', 'w').close(); os.remove('a.txt')")
    project.add({"new/theirs.txt": b"theirs", "a.txt": b"theirs"})
    [problem] = project.restore()
    assert "theirs.txt" in problem
    assert os.listdir(project.folder / "new") == ["theirs.txt"]
    assert (project.folder / "a.txt").read_bytes() == b"theirs"


def test_a_backup_that_cannot_be_put_back_is_named_and_survives_discarding(project):
    project.launch("open('out/config.yaml', 'w')")
    (project.folder / "out").rename(project.folder / "moved")
    [problem] = project.restore()
    Journal(project.journal_dir).discard()
    [backup] = project.journal_dir.glob("*.backup")
    assert str(backup) in problem
    assert backup.read_bytes() == b"lr: 0.1\n"


def test_the_backup_of_a_killed_search_is_reported_and_not_restored(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    code = "from autotune.search.guard.locks import new_journal_dir; print(new_journal_dir(), flush=True); input()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", code], **options) as supervisor:
        project.journal_dir = Path(supervisor.stdout.readline().strip())
        project.launch("open('out/config.yaml', 'w')")
        assert leftover_journals() == []
        supervisor.kill()
    [sentence] = leftover_journals()
    [backup] = project.journal_dir.glob("*.backup")
    assert f"copy {backup} over {project.folder / 'out' / 'config.yaml'}" in sentence
    assert (project.folder / "out/config.yaml").read_bytes() == b""
    project.add({"out/config.yaml": backup.read_bytes()})
    assert leftover_journals() == []


def test_a_journal_of_the_first_release_is_found_every_time(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    project.journal_dir = tmp_path / "autotune" / "journals" / "20260101-120000-abc"
    project.launch("open('out/config.yaml', 'w')")
    (project.journal_dir / "lock").touch()
    assert [len(leftover_journals()) for _ in range(2)] == [1, 1]


def test_an_empty_leftover_goes_once_it_is_old(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = tmp_path / "autotune" / "journals" / "20260101-120000-abc"
    folder.mkdir(parents=True)
    assert (leftover_journals(), folder.exists()) == ([], True)
    os.utime(folder, (0, 0))
    assert (leftover_journals(), folder.exists()) == ([], False)


def test_a_clean_end_leaves_no_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = new_journal_dir()
    assert folder.is_relative_to(tmp_path)
    Journal(folder).discard()
    assert not folder.exists()


def test_an_unusable_state_folder_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(AutotuneError, match="XDG_STATE_HOME"):
        new_journal_dir()
