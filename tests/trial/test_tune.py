import shutil
import subprocess
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import autotune


@pytest.mark.usefixtures("forked")
def test_tune_never_trains_the_callers_model_and_its_profile_delivers_the_right_data(tmp_path):
    class Unsharded(IterableDataset):  # local, as in a notebook
        def __iter__(self):
            yield from range(64)

    live = torch.zeros(1)

    def build():
        return DataLoader(Unsharded(), 4, num_workers=2), lambda batch: (live.add_(1), time.sleep(0.02))

    autotune.tune(build).save(tmp_path / "p.yaml")
    profile = autotune.load_profile(tmp_path / "p.yaml")
    assert live == 0
    assert "not sharded" in profile.evidence["faults"][0]["cause"]
    for loader in (DataLoader(Unsharded(), 4, **profile.loader), autotune.wrap(build()[0], profile)):
        assert torch.cat(list(loader)).tolist() == list(range(64))


@pytest.mark.usefixtures("forked")
def test_a_build_that_returns_the_wrong_thing_is_named():
    with pytest.raises(autotune.AutotuneError, match="loader"):
        autotune.tune(lambda: 3)


WIDE = """import time, torch
class Wide(torch.utils.data.Dataset):
    def __len__(self): return 9999
    def __getitem__(self, i): time.sleep(0.02); return [torch.full((25_000,), float(i)) for _ in range(60)]
def build(): return torch.utils.data.DataLoader(Wide()), lambda batch: time.sleep(0.05)
"""


def can_mount():
    command = ["unshare", "-m", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="needs a private mount")
def test_with_little_shm_ram_and_few_descriptors_a_search_ends_in_a_profile_that_works_there(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    use = "import autotune, wide; print(sum(1 for _ in zip(range(40), autotune.wrap(wide.build()[0], 'p.yaml'))))"
    line = (
        "mount -t tmpfs -o size=16m tmpfs /dev/shm && ulimit -n 256 && "
        '"$0" -m autotune search --model wide.py:build --ram-budget 1.5GB --budget 30 --out p.yaml && "$0" -c "$1"'
    )
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", line, sys.executable, use], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["40"]), done.stderr
    assert "--shm-size" in done.stdout
