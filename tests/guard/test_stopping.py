import os

import pytest

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs symlinks, descriptors of folders or fork")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("open('out/last.pt', 'wb')", "overwrite out/last.pt"),
        ("open(b'out/../out/last.pt', 'r+b')", "write to out/last.pt"),
        ("open('out/last.pt', 'ab')", "append to out/last.pt"),
        ("open('out/latest', 'w')", "overwrite out/latest"),
        ("open('data/größe.npy', 'wb')", "overwrite data/größe.npy"),
        ("os.truncate('out/last.pt', 0)", "overwrite out/last.pt"),
        ("os.chdir('data'); os.remove('train.csv')", "delete data/train.csv"),
        ("os.remove('out/config.yaml')", "delete out/config.yaml"),
        ("shutil.rmtree('out', ignore_errors=True)", "delete out"),
        ("os.rename('out', 'old')", "move out"),
        ("os.rename('data/train.csv', 'data/old.csv')", "move data/train.csv"),
        ("shutil.copy('out/config.yaml', 'out/last.pt')", "overwrite out/last.pt"),
        ("os.chmod('out/last.pt', 0o400)", "change the attributes of out/last.pt"),
        ("os.utime('out/last.pt')", "change the attributes of out/last.pt"),
        ("os.open('out/last.pt', os.O_WRONLY | os.O_TRUNC | os.O_EXCL)", "overwrite out/last.pt"),
        ("os.link('out/last.pt', 'notes.txt')", "make a hard link to out/last.pt"),
        ("os.mkdir('out/checkpoint-5')", "create out/checkpoint-5"),
        ("open('out/initial.ckpt', 'wb')", "save out/initial.ckpt"),
        ("open('out/trainer_state.json', 'w')", "save out/trainer_state.json"),
        ("training_began(); open('out/meta.json', 'w')", "save out/meta.json"),
        ("training_began(); open('out/w.npy', 'wb')", "save out/w.npy"),
        ("training_began(); open('out/config.yaml', 'w')", "overwrite out/config.yaml"),
        ("training_began(); os.mkdir('out/500')", "create out/500"),
    ],
)
def test_a_harmful_change_is_stopped_before_it_happens(project, code, reason):
    project.assert_stopped_untouched(code, reason)


@pytest.mark.parametrize("draft", ["tempfile.mkstemp()[1]", "tempfile.mkdtemp()"])
def test_a_checkpoint_made_in_the_temp_folder_is_stopped_on_its_way_into_place(project, draft):
    code = f"import tempfile; training_began(); shutil.move({draft}, 'out/new.pt')"
    project.assert_stopped_untouched(code, "save out/new.pt")
    assert project.restore() == []


def test_a_large_text_file_is_data_and_is_not_overwritten(project):
    project.add({"data/corpus.txt": b"word " * 300_000})
    project.assert_stopped_untouched("open('data/corpus.txt', 'w')", "overwrite data/corpus.txt")


def test_a_binary_file_with_a_configs_name_is_not_overwritten(project):
    project.add({"data/vocab.txt": b"\0"})
    project.assert_stopped_untouched("open('data/vocab.txt', 'w')", "overwrite data/vocab.txt")


@pytest.mark.parametrize(
    ("inside", "target", "reason"),
    [("a.log", "out/last", "save out/last"), ("best.ckpt", "out/new", "save out/new/best.ckpt")],
)
def test_a_folder_that_moves_into_place_is_judged_with_all_that_it_holds(project, inside, target, reason):
    code = f"import tempfile; open((draft := tempfile.mkdtemp()) + '/{inside}', 'w'); os.rename(draft, {target!r})"
    project.assert_stopped_untouched(code, reason)
    assert project.restore() == []


@posix_only
def test_an_owner_is_never_changed_since_no_record_keeps_it(project):
    project.assert_stopped_untouched("os.chown('out/train.log', -1, -1)", "change the attributes of out/train.log")


def test_a_log_of_the_launch_that_has_made_way_for_the_users_is_not_overwritten(project):
    project.launch("open('a.log', 'w').close(); os.remove('a.log')")
    project.add({"a.log": b"mine"})
    project.assert_stopped_untouched("open('a.log', 'w')", "overwrite a.log")


def test_a_thread_is_guarded(project):
    code = "import threading; threading.Thread(target=os.remove, args=['out/last.pt']).start()"
    project.assert_stopped_untouched(code, "delete out/last.pt")


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=posix_only)])
def test_a_worker_knows_that_training_has_begun(project, method):
    code = f"""
        import multiprocessing
        if __name__ == "__main__":
            training_began()
            worker = multiprocessing.get_context({method!r}).Process(target=open, args=("out/meta.json", "w"))
            worker.start()
            worker.join()
    """
    project.assert_stopped_untouched(code, "save out/meta.json")


@posix_only
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("open('harmless.log', 'w')", "overwrite out/last.pt"),
        ("os.remove('linked/last.pt')", "delete out/last.pt"),
        ("os.remove('harmless.log')", "delete harmless.log"),
        ("os.symlink('out/last.pt', 'latest')", "save latest"),
        ("os.unlink('last.pt', dir_fd=os.open('out', os.O_RDONLY))", "delete out/last.pt"),
        ("os.open('last.pt', os.O_WRONLY | os.O_TRUNC, dir_fd=os.open('out', os.O_RDONLY))", "overwrite out/last.pt"),
    ],
)
def test_links_and_descriptors_are_followed_to_the_real_file(project, code, reason):
    (project.folder / "harmless.log").symlink_to("out/last.pt")
    (project.folder / "linked").symlink_to("out")
    project.assert_stopped_untouched(code, reason)


def test_a_change_that_cannot_be_backed_up_is_stopped(project):
    before = project.snapshot()
    reason = project.launch("os.rmdir(os.environ['GUARD_JOURNAL']); open('out/config.yaml', 'w')")
    assert "could not be backed up" in reason
    assert project.snapshot() == before


def test_a_project_beside_or_inside_a_moved_cache_is_still_guarded(project):
    folder = str(project.folder)
    assert project.launch("os.remove('out/last.pt')", HF_HOME=folder, XDG_CACHE_HOME=folder) == "delete out/last.pt"


def test_temp_files_devices_and_library_caches_are_free(project, tmp_path):
    cached = tmp_path / "cache" / "huggingface" / "model.safetensors"
    cached.parent.mkdir(parents=True)
    code = f"""
        import multiprocessing.shared_memory, tempfile
        training_began()
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(), tempfile.NamedTemporaryFile():
            open(os.path.join(folder, "last.pt"), "wb").close()
        multiprocessing.shared_memory.SharedMemory(create=True, size=8).unlink()
        open(os.devnull, "w").close()
        open({str(cached)!r}, "wb").close()
        print(tempfile.mkdtemp())
    """
    assert project.launch(code, XDG_CACHE_HOME=str(tmp_path / "cache")) is None
    assert project.restore() == []
    assert cached.exists()
    assert not os.path.exists(project.output.strip())


@pytest.mark.parametrize(
    ("module", "path", "variables"),
    [
        ("torch._functorch.cache", "scratch/aotautograd/abc4/entry", {"TORCHINDUCTOR_CACHE_DIR": "scratch"}),
        ("anything", "torchinductor_me/aotautograd/abc4/entry", {}),
        ("evaluate.module", "hf/metrics/accuracy/default-1-0.arrow", {"HF_HOME": "hf"}),
    ],
)
def test_a_librarys_cache_is_filled_while_training_and_kept(project, module, path, variables):
    writing = f"os.makedirs(os.path.dirname({path!r})); open({path!r}, 'w')"
    assert project.launch(f"training_began(); exec({writing!r}, dict(os=os, __name__={module!r}))", **variables) is None
    assert project.restore() == []
    assert (project.folder / path).exists()


@pytest.mark.parametrize("path", [".cache/parser/Grammar-3.11.final.pickle", ".config/trainer/ranks/_temp_model.pt"])
def test_a_programs_own_file_is_undone_and_is_a_checkpoint_only_by_name_while_training(project, tmp_path, path):
    home = {"HOME": str(tmp_path / "home"), "USERPROFILE": str(tmp_path / "home")}
    path = str(tmp_path / "home" / path)
    code = f"os.makedirs(os.path.dirname({path!r})); open({path!r}, 'w')"
    assert project.launch(code, **home) is None
    assert project.restore() == []
    assert not os.path.exists(path)
    assert project.launch("training_began(); " + code, **home).startswith("save ")


def test_a_file_that_only_ends_like_a_checkpoint_is_one_once_training_has_begun(project):
    project.assert_runs_and_is_undone("open('out/grammar.pkl', 'w')")
    project.assert_stopped_untouched("training_began(); open('out/grammar.pkl', 'w')", "save out/grammar.pkl")
