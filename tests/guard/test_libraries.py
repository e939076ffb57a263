import contextlib
import sqlite3

import pytest
import torch

# Importing torch is slow, so one process tries every saver, with a `stop` that raises.
TORCH_SAVERS = """
import builtins, torch, safetensors.torch

def stop(reason):
    raise RuntimeWarning(os.path.basename(reason))

def attempt(save, name):
    try:
        save(os.path.join("out", name))
    except RuntimeWarning as stopped:
        print(stopped)

builtins.on_stop = stop
model = torch.nn.Linear(1, 1)
attempt(lambda path: torch.save(torch.ones(1), path), "last.pt")
attempt(lambda path: torch.save({"net": model.state_dict()}, f=path), "cache.pt")
attempt(lambda path: safetensors.torch.save_file(model.state_dict(), path), "a.safetensors")
if hasattr(torch.jit, "save"):
    attempt(lambda path: torch.jit.save(torch.jit.trace(model, torch.ones(1)), path), "traced")
attempt(torch.package.PackageExporter, "package.zip")
torch.save(torch.ones(1), "data/train_features.pt")

class Caching(torch.utils.data.Dataset):
    def __getitem__(self, index):
        torch.save(torch.ones(1), f"data/{index}.pt")
        return index

training_began()
assert len(list(torch.utils.data.DataLoader(Caching(), sampler=[0, 1]))) == 2
attempt(lambda path: torch.save(torch.ones(1), path), "train_features.pt")
"""


def test_native_savers_are_stopped_while_dataset_caches_are_let_through(project):
    pytest.importorskip("safetensors")
    project.assert_runs_and_is_undone(TORCH_SAVERS)
    traced = ["traced"] if hasattr(torch.jit, "save") else []  # newer torch has none
    stopped = ["last.pt", "cache.pt", "a.safetensors", *traced, "package.zip", "train_features.pt"]
    assert project.output.split() == stopped


@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_an_existing_database_can_be_read_but_not_changed(project, journal_mode):
    with contextlib.closing(sqlite3.connect(project.folder / "data/a #1.db")) as database:
        database.executescript(f"pragma journal_mode={journal_mode}; create table t (x); insert into t values (7)")
    code = """
        import sqlite3
        database = sqlite3.connect("data/a #1.db")
        database.execute("create temp table scratch (x)")
        print(database.execute("select x from t").fetchone()[0], flush=True)
        database.execute("delete from t")
    """
    project.assert_stopped_untouched(code, "change data/a #1.db")
    assert project.output.strip() == "7"


def test_a_database_built_at_start_up_is_removed(project):
    project.assert_runs_and_is_undone("""
        import sqlite3
        database = sqlite3.connect("data/index.db")
        database.executescript("pragma journal_mode=wal; create table t (x)")
        os._exit(0)
    """)


@pytest.mark.parametrize("change", ["file['x'][0] = 1", "file.attrs['a'] = 1", "h5py.File('data/a.h5', 'w')"])
def test_an_existing_hdf5_file_can_be_read_but_not_changed(project, change):
    with pytest.importorskip("h5py").File(project.folder / "data/a.h5", "w") as file:
        file["x"] = [7]
    code = f"import h5py; file = h5py.File('data/a.h5', 'a'); print(file['x'][0], flush=True); {change}"
    project.assert_stopped_untouched(code, "overwrite data/a.h5")
    assert project.output.strip() == "7"


def test_an_existing_lmdb_is_read_without_touching_its_lock_file(project):
    with pytest.importorskip("lmdb").open(str(project.folder / "data/db")) as store, store.begin(write=True) as change:
        change.put(b"key", b"7")
    project.assert_stopped_untouched("import lmdb; print(int(lmdb.open('data/db').begin().get(b'key')))", None)
    assert project.output.strip() == "7"


def test_a_mapped_array_is_changed_in_memory_only_and_saving_over_it_is_stopped(project):
    code = "import numpy as np; a = np.memmap('data/größe.npy'); a[0] = 7; a.flush(); np.save('data/größe', a)"
    project.assert_stopped_untouched(code, "overwrite data/größe.npy")


def test_a_tokenizer_saved_at_start_up_is_removed(project):
    pytest.importorskip("tokenizers")
    project.assert_runs_and_is_undone("import tokenizers as t; t.Tokenizer(t.models.BPE()).save('out/tokenizer.json')")


def test_an_upload_to_the_hub_is_stopped(project):
    pytest.importorskip("huggingface_hub")
    code = "from huggingface_hub import upload_folder; upload_folder(repo_id='a/b', folder_path='out')"
    assert project.launch(code, HF_HUB_OFFLINE="1") == "upload to the Hugging Face Hub"


def test_the_guard_imports_only_the_standard_library(project):
    code = "print(*{name.partition('.')[0] for name in sys.modules} & {'torch', 'numpy', 'psutil', 'yaml', 'click'})"
    assert project.launch(code) is None
    assert project.output.strip() == ""
