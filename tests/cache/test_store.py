import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.cache import place
from autotune.cache.estimate import Survey
from autotune.cache.files import installation
from autotune.cache.parts import Parts, Terms
from autotune.cache.store import private_store, shared_store
from autotune.cache.values import key_of, pack_exactly
from autotune.dataset.contents import MISSING
from autotune.units import GB, MB

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork, signals and /proc")


def put(store, name, value):
    return store.put(key_of(name), pack_exactly(value))


def get(store, name):
    return store.get(key_of(name), may_view=True)[0]


def in_a_fork(action):
    process = multiprocessing.get_context("fork").Process(target=action)
    process.start()
    return process


ACTIONS = st.sampled_from(["put"] * 6 + ["cut entries", "cut index", "spoil entries", "spoil index"])


@pytest.mark.parametrize("has_numpy", [True, False])
@settings(max_examples=40)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 30), st.integers(0, 9000)), max_size=40))
def test_whatever_is_done_to_its_files_a_key_gives_its_own_value_or_none_and_the_limit_holds(has_numpy, actions):
    store, is_whole, kept = private_store(60_000), True, set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.cache.store._FIRST_BUCKETS", 1)
        if not has_numpy:
            patch.delitem(sys.modules, "numpy")
        for action, name, at in actions:
            if action == "put":
                kept |= {name} if put(store, name, bytes([name + 1]) * 200 * name) else set()
                continue
            is_whole = False
            with open(f"{store.stem}.{action.split()[1]}", "r+b") as file:
                file.truncate(at) if action.startswith("cut") else (file.seek(at), file.write(b"\xff" * name))
        for name in range(31):
            value = get(store, name)
            assert value == bytes([name + 1]) * 200 * name or (value is MISSING and not (is_whole and name in kept))
    assert store.held_bytes <= 60_000


@pytest.mark.parametrize("size", [1000, 5 * MB])
def test_an_entry_that_was_cut_short_is_a_miss_and_can_be_kept_again(size):
    store = private_store(GB)
    put(store, "a", np.ones(size, "u1"))
    assert get(store, "a").all()
    os.truncate(f"{store.stem}.entries", size // 128 * 64)
    assert get(store, "a") is MISSING
    put(store, "b", np.zeros(size, "u1"))
    assert get(store, "a") is MISSING
    put(store, "a", np.ones(size, "u1"))
    assert (get(store, "a").all(), get(store, "b").any()) == (True, False)


@on_linux
def test_a_writer_that_is_killed_in_an_entry_loses_only_that():
    def die_in_it():
        def half(descriptor, pieces):
            os.write(descriptor, b"".join(pieces)[:5001])
            os.kill(os.getpid(), signal.SIGKILL)

        os.writev = half
        put(store, "torn", np.ones(9000))

    store = private_store(GB)
    put(store, "before", 1)
    in_a_fork(die_in_it).join()
    assert (get(store, "before"), get(store, "torn"), store.held_bytes > 5000) == (1, MISSING, True)
    assert put(store, "torn", np.ones(MB))
    assert get(store, "torn").sum() == MB


@on_linux
def test_a_disk_that_refuses_a_write_costs_only_that_entry():
    def fill():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (MB, MB))
        sizes = [put(store, name, np.full(50_000, name)) for name in range(4)]
        os._exit(sum(map(bool, sizes)))

    store = private_store(GB)
    (writer := in_a_fork(fill)).join()
    assert writer.exitcode == 2
    assert [get(store, name) is MISSING for name in range(4)] == [False, False, True, True]


@on_linux
def test_writers_at_once_never_mix_up_entries():
    def write():
        for name in range(300):
            put(store, name, np.full(name, name))

    store = private_store(GB)
    for writer in [in_a_fork(write) for _ in range(3)]:
        writer.join()
    values = [get(store, name) for name in range(300)]
    assert all(value.tolist() == [name] * name for name, value in enumerate(values) if value is not MISSING)
    assert sum(value is MISSING for value in values) < 10


def test_it_leaves_room_on_the_disk_and_gives_way_when_others_fill_that(monkeypatch):
    store, others = private_store(GB), [0]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (100 * MB, 0, 50 * MB - store.held_bytes - others[0]))
    assert sum(bool(put(store, name, bytes(MB))) for name in range(40)) == 24
    store.give_way()
    assert get(store, 0) == bytes(MB)
    others[0] = 23 * MB
    store.give_way()
    assert not list(Path(store.stem).parent.glob(f"{Path(store.stem).name}.*"))
    assert (get(store, 0), put(store, "more", 1)) == (MISSING, 0)


class Foreign:
    """Like an Arrow array, it keeps whatever memory it is rebuilt from."""

    def __init__(self, memory):
        self.memory = memory

    def __reduce__(self):
        return Foreign, (pickle.PickleBuffer(self.memory),)


def test_what_was_got_outlives_the_store_and_can_grow():
    store = private_store(MB)
    put(store, "a", (np.ones(9000), torch.ones(9000), Foreign(b"1" * 9000)))
    put(store, "b", np.zeros(9000))
    array, tensor, foreign = get(store, "a")
    get(store, "b")
    store.close()
    array.resize(9001, refcheck=False)
    assert (array.sum(), tensor.resize_(9001)[:9000].sum(), bytes(foreign.memory)) == (9000, 9000, b"1" * 9000)


def test_a_view_of_the_input_is_not_kept():
    picture = torch.ones(4, 4)
    with pytest.raises(TypeError, match="view of the input"):
        pack_exactly(picture[1:3], borrowed=frozenset([picture.data_ptr()]))


def test_keys_follow_content_and_layout_and_not_identity():
    square, name = torch.ones(4, 4), "größe"
    assert key_of(square, square, name, name) == key_of(square, square.clone(), name, name.encode().decode())
    wide = torch.ones(8, 8)
    tensors = square, square.t(), square * 2, square.int(), square.view(2, 8)
    assert len({key_of(value) for value in (*tensors, square.numpy(), square.numpy().T)}) == 7
    assert key_of(wide[:4, :4]) != key_of(wide[:4, :4].t())
    assert key_of(square.requires_grad_()) is None


@on_linux
@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_large_result_is_private_and_stays_whole_after_the_store_is_cut_short_beneath_it(make):
    def use():
        shard = Parts(Terms(store, is_asked_for=True), Survey()).get(key_of("shard"))
        get(store, "shard")[MB] = 5
        again = get(store, "shard")
        os.truncate(f"{store.stem}.entries", 0)
        os._exit(int(shard[-1] + again[MB]))

    store = private_store(100 * MB)
    put(store, "shard", make(2 * MB))
    (user := in_a_fork(use)).join()
    assert user.exitcode == 2


def another_users(root, monkeypatch):
    root.mkdir(0o700)
    monkeypatch.setattr(place, "_root_in", lambda _: root)
    monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)


def open_to_others(root, _):
    root.mkdir()
    root.chmod(0o777)


def a_link(root, _):
    root.with_name("elsewhere").mkdir(0o700)
    root.symlink_to("elsewhere")


@on_linux
@pytest.mark.parametrize("prepare", [another_users, open_to_others, a_link])
def test_a_folder_that_others_could_write_to_is_neither_used_nor_swept(own_place, monkeypatch, prepare):
    prepare(root := own_place / f"autotune-cache-{os.geteuid()}", monkeypatch)
    (root / "node-1").mkdir()
    place.sweep()
    with pytest.raises(OSError, match=r"another user's|a link"):
        shared_store(may_use_ram=True)
    with pytest.raises(OSError, match=r"another user's|a link"):
        place.lasting_folder(str(own_place))
    assert [path.name for path in root.rglob("*")] == ["node-1"]


@pytest.mark.parametrize(("kind", "may_use_ram"), [("nfs4", True), ("lustre", True), ("tmpfs", False)])
def test_it_is_put_on_no_network_and_in_no_ram_unasked(own_place, monkeypatch, kind, may_use_ram):
    monkeypatch.setattr(place, "file_system_of", lambda _: kind)
    monkeypatch.setattr(place, "free_and_reserve", lambda _: (GB, 0))
    with pytest.raises(OSError, match="local disk"):
        shared_store(may_use_ram=may_use_ram)
    assert not list(own_place.iterdir())
    monkeypatch.setenv(place.DIRECTORY_VARIABLE, str(own_place))
    assert put(shared_store(may_use_ram=False), "a", 1)


def test_a_full_disk_is_passed_over(own_place, monkeypatch):
    full, roomy = (own_place / name for name in "ab")
    full.mkdir(), roomy.mkdir()
    monkeypatch.setattr(place, "_places", lambda: [str(full), str(roomy)])
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: (100 * GB, 0, GB if folder == str(full) else 50 * GB))
    assert private_store(MB).stem.startswith(str(roomy))


def test_a_lasting_store_serves_no_other_installation_or_format(own_place, monkeypatch):
    monkeypatch.setenv(place.DIRECTORY_VARIABLE, str(own_place))
    monkeypatch.setattr("autotune.cache.store.installation", installation.__wrapped__)
    monkeypatch.syspath_prepend(own_place)
    (version := own_place / "decoder-1.0.dist-info").mkdir()
    put(shared_store(may_use_ram=False), "a", 1)
    assert get(shared_store(may_use_ram=False), "a") == 1
    with monkeypatch.context() as patch:
        patch.setattr(place, "FORMAT", place.FORMAT + 1)
        assert get(shared_store(may_use_ram=False), "a") is MISSING
    version.rename(own_place / "decoder-1.1.dist-info")
    assert get(shared_store(may_use_ram=False), "a") is MISSING


JOB = """import sys
from autotune.cache import place
if sys.argv[1:]: place._start_janitor = lambda *_: None
(place.shared_folder(may_use_ram=True) / "all.entries").touch(); place.own_folder()
print(flush=True); sys.stdin.read()"""


def start_job(folder, *arguments, **variables):
    environment = os.environ | {"TMPDIR": str(folder)} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    job = subprocess.Popen([sys.executable, "-c", JOB, *arguments], env=environment, **pipes)
    job.stdout.readline()
    return job


def becomes_empty(folder):
    return any(time.sleep(0.02) or not list(folder.iterdir()) for _ in range(1500))


@on_linux
@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_two_jobs_share_a_folder_that_goes_with_the_last_however_it_ends(own_place, ending):
    first, second = start_job(own_place), start_job(own_place)
    first.communicate()
    place.sweep()
    assert len(list(own_place.glob("*/node-*/all.entries"))) == 1
    if ending:
        second.send_signal(ending)
    second.communicate()
    assert becomes_empty(own_place)


@on_linux
def test_jobs_that_end_beside_a_long_one_leave_no_process_however_they_end(own_place):
    def janitors():
        commands = (" ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"]))
        return [one.rpartition("-")[2] for one in commands if str(own_place) in one and "/node-" in one]

    jobs = [start_job(own_place) for _ in range(3)]
    long_job = start_job(own_place)
    jobs[0].terminate(), jobs[1].kill()
    for job in jobs:
        job.communicate()
    is_alone = any(time.sleep(0.02) or janitors() == [str(long_job.pid)] for _ in range(500))
    is_kept = bool(list(own_place.glob("*/node-*/all.entries")))
    long_job.kill()
    long_job.communicate()
    assert (is_alone, is_kept, becomes_empty(own_place)) == (True, True, True)


@on_linux
def test_what_a_killed_job_and_janitor_left_goes_at_the_next_run(own_place):
    (job := start_job(own_place, "no janitor")).kill()
    job.communicate()
    assert list(own_place.iterdir())
    place.sweep()
    assert not list(own_place.iterdir())


@on_linux
def test_it_stays_between_the_processes_of_one_command(own_place):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as command:
        start_job(own_place, AUTOTUNE_COMMAND=str(command.pid)).communicate()
        time.sleep(0.3)
        assert list(own_place.glob("*/node-*/all.entries"))
    assert becomes_empty(own_place)
