"""Each entry of the table of pure calls, and the slices of compressed volumes, against the library itself."""

import io
import itertools
import os
from importlib import import_module

import cv2
import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import soundfile
import torch
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision.io import read_file
from torchvision.transforms import Compose, RandomCrop, Resize

from autotune.cache import tiles, volumes
from autotune.cache.caches import Cache
from autotune.cache.calls import CALLS
from autotune.cache.estimate import take_left
from autotune.cache.parts import Parts, Terms
from autotune.cache.store import private_store
from autotune.dataset.digest import digest
from tests.cache.fixtures import Loading, settle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:autotune")
SHAPE = (12, 5, 7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("größe"), np.random.default_rng(0)
    for suffix in ("png", "jpg", "webp", "gif"):
        Image.fromarray(rng.integers(0, 256, (20, 30, 3), dtype="u1")).save(folder / f"a.{suffix}")
    soundfile.write(folder / "a.flac", rng.uniform(-1, 1, (4000, 2)), 8000)
    np.save(folder / "a.npy", np.asfortranarray(array := rng.random(SHAPE)))
    np.savez_compressed(folder / "a.npz", x=array, y=array.astype(">f4"))
    torch.save({"all": (tensor := torch.from_numpy(array)), "column": tensor[:, 2], "name": "a"}, folder / "a.pt")
    np.savetxt(folder / "a.csv", array[0], delimiter=",")
    scipy.io.savemat(folder / "a.mat", {"x": array})
    scan = nibabel.Nifti1Image((100 * array).astype("i2"), np.eye(4))
    scan.header.set_slope_inter(2, 1)
    nibabel.save(scan, folder / "a.nii.gz")
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=array, chunks=(5, 2, 7), compression="gzip")
        file.create_dataset("y", data=-array, chunks=(5, 2, 7), compression="gzip")
    if HAS_ZARR_3:
        zarr.create_array(folder / "chunks.zarr", data=array, chunks=(9, 3, 7))
        zarr.create_array(folder / "shards.zarr", data=-array, chunks=(9, 3, 7), shards=(9, 6, 7))
    settle()
    return folder


def sources(folder):
    """Yield every kind of first argument. An entry is tested on all that its function accepts."""
    for path in sorted(folder.glob("a.*")):
        yield from (lambda path=path: str(path), lambda path=path: path)
        yield from (lambda path=path: io.BytesIO(path.read_bytes()), lambda path=path: path.open("rb"))
        yield from (lambda path=path: np.fromfile(path, "u1"), lambda path=path: read_file(str(path)))
    yield lambda: torch.linspace(-1, 1, 4000).view(2, -1).sin()


# The other arguments to try, for those that need some or have some that matter.
OTHERS = {
    "imread": [(), (0,)],
    "imdecode": [(1,), (0,)],
    "resize": [((9, 7),), ((8, 7),)],
    "read_image": [(), ("GRAY",)],
    "read": [(), (100, 50), (-1, 0, None, "int16")],
    "loadtxt": [(float, "#", ","), ("f4", "#", ",")],
    "genfromtxt": [(float, "#", ",")],
    "resample_poly": [(2, 3), (3, 2)],
    "resample": [(50,), (60,)],
    "torchaudio.load": [(), (100, 50)],
    "torchaudio.functional.functional.resample": [(3, 2), (2, 3), (2, 2)],
}


def outcome(function, make_source, others):
    """All that a caller can see, after which it writes to the result."""
    source = make_source()
    try:
        result = function(source, *others)
    except Exception as error:
        return type(error)
    finally:
        position = source.tell() if isinstance(source, io.IOBase) else None
        getattr(source, "close", str)()
    seen = [type(result), position]
    for leaf in tree_leaves(result):
        seen.append(leaf is source)
        if isinstance(leaf, pd.DataFrame):
            seen += [leaf.to_csv(), str(leaf.dtypes), repr(leaf.index), leaf.to_numpy().strides]
            leaf.iloc[:1] = 0
        if isinstance(leaf, np.ndarray | torch.Tensor):
            seen += [digest(leaf), leaf.strides if isinstance(leaf, np.ndarray) else leaf.stride()]
            leaf += 1
        getattr(leaf, "close", str)()
    return seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call.module}.{call.name}")
def test_a_kept_result_is_the_librarys_own_and_editing_it_changes_no_later_one(folder, monkeypatch, call):
    if (call.module, call.name) == ("torchaudio", "load"):
        pytest.importorskip("torchcodec", reason="it needs TorchCodec and the system's FFmpeg")
    loading, hits = Loading(), 0
    variants = OTHERS.get(f"{call.module}.{call.name}") or OTHERS.get(call.name, [()])
    loading(str)
    function = getattr(import_module(call.module), call.name)
    for make_source in sources(folder):
        for others in variants:
            expected = outcome(function, make_source, others)
            for _ in range(4):
                assert loading(outcome, function, make_source, others) == expected
            hits += loading.hits
    monkeypatch.setattr("autotune.cache.parts.HITS_BETWEEN_CHECKS", 2)
    for make_source, others, _ in itertools.product(sources(folder), variants, range(2)):
        loading(outcome, function, make_source, others)
    assert not loading.cache.terms.store.is_closed  # as a spot check would, if it found a difference
    assert hits >= len(variants) - ((2, 2) in variants)  # between equal rates, it returns its input


def with_an_open_file(folder):
    with open(folder / "a.npy", "rb") as file:
        return np.load(file)


READS = [
    lambda folder: cv2.imread(str(folder / "a.png")),
    lambda folder: Compose([Resize(9), RandomCrop(4)])(Image.open(folder / "a.jpg").convert("L")).tobytes(),
    lambda folder: hdf5_slice(folder, 1),
    lambda folder: nifti_slice(folder, 1),
    with_an_open_file,
]


@pytest.mark.parametrize("broken", ["get", "note", "checked"])
@pytest.mark.parametrize("read", READS)
def test_an_error_of_the_caches_own_never_reaches_the_job(folder, monkeypatch, read, broken):
    def seen():
        torch.manual_seed(0)
        return digest(read(folder))

    loading = Loading()
    monkeypatch.setattr(Parts, broken, None)
    assert loading(seen) == loading(seen) == seen()


def test_the_source_may_be_given_by_name(folder):
    loading = Loading()
    for flags in (0, 1, 0):
        with loading.batch():
            picture = cv2.imread(filename=str(folder / "a.png"), flags=flags)
    assert (picture.shape, loading.hits) == ((20, 30), 1)


def test_an_array_to_write_into_is_always_written(folder):
    loading = Loading()
    for _ in range(3):
        with loading.batch():
            soundfile.read(folder / "a.flac", out=(out := np.zeros((4000, 2))))
        assert out.all()


def test_each_member_of_an_archive_is_kept(folder):
    def read():
        with np.load(folder / "a.npz") as archive:
            return digest([archive["x"], archive["y"]])

    loading = Loading()
    assert (loading(read), loading(read), loading.hits) == (read(), read(), 2)


def test_random_stretches_of_a_sound_do_not_fill_the_store(folder):
    loading = Loading()
    for start in range(20):
        loading(soundfile.read, folder / "a.flac", 2000, start)
    assert loading.cache.held_bytes < 1.5 * 2000 * 2 * 8


BOUND = st.none() | st.integers(-14, 14)
INDEX = st.integers(-13, 13) | st.builds(slice, BOUND, BOUND, st.sampled_from([None, 1, 3, 7, -1]))
SELECTIONS = INDEX | st.lists(INDEX | st.sampled_from([..., None, np.int64(1), True, [1, 3]]), max_size=4).map(tuple)


def hdf5_slice(folder, selection):
    with h5py.File(folder / "a.h5") as file:
        return file["x"][selection], file["y"][selection]


def nifti_slice(folder, selection):
    return (nibabel.load(folder / "a.nii.gz").dataobj[selection],)


def zarr_slice(folder, selection):
    return tuple(zarr.open_array(folder / name, mode="r")[selection] for name in ("chunks.zarr", "shards.zarr"))


HAS_ZARR_3 = hasattr(zarr, "create_array")  # which needs Python 3.11
needs_zarr_3 = pytest.mark.skipif(not HAS_ZARR_3, reason="it needs Zarr 3")
VOLUMES = [hdf5_slice, nifti_slice, pytest.param(zarr_slice, marks=needs_zarr_3)]


def seen_of(read, *arguments):
    try:
        return [(type(one), digest(one), one.strides, one.flags.writeable) for one in read(*arguments)]
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("read", VOLUMES)
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(selections=st.lists(SELECTIONS, min_size=2, max_size=2), piece_bytes=st.sampled_from([200, 500, 9000]))
def test_any_slice_of_a_compressed_volume_is_the_librarys_own(folder, monkeypatch, read, selections, piece_bytes):
    for module in (tiles, volumes):
        monkeypatch.setattr(module, "PIECE_BYTES", piece_bytes)
    loading = Loading()
    for selection in selections:
        assert loading(seen_of, read, folder, selection) == seen_of(read, folder, selection)


@pytest.mark.parametrize("read", VOLUMES)
def test_a_crop_that_was_never_asked_for_is_a_hit(folder, read):
    loading = Loading()
    loading(read, folder, np.s_[:2, 1:3])
    held = loading.cache.held_bytes
    for crop in loading(read, folder, np.s_[4:9, :2, 3:]):
        crop += 1
    assert (loading.hits > 0, loading.cache.held_bytes) == (True, held)
    assert loading(seen_of, read, folder, ()) == seen_of(read, folder, ())


@pytest.mark.parametrize("read", VOLUMES)
@pytest.mark.parametrize("cut_at", range(4))
def test_a_store_that_is_cut_short_in_the_middle_of_a_read_costs_only_speed(folder, monkeypatch, read, cut_at):
    def get_and_cut(parts, key):
        value = get(parts, key)
        if next(gets) == cut_at:
            os.truncate(f"{parts.store.stem}.entries", 100)
        return value

    for module in (tiles, volumes):
        monkeypatch.setattr(module, "PIECE_BYTES", 200)
    loading, get, gets = Loading(), Parts.get, itertools.count()
    loading(read, folder, ())
    monkeypatch.setattr(Parts, "get", get_and_cut)
    assert loading(seen_of, read, folder, np.s_[1:]) == seen_of(read, folder, np.s_[1:])
    assert next(gets) > cut_at


@needs_zarr_3
def test_a_zarr_chunk_that_is_written_or_removed_is_read_afresh_and_the_others_stay(tmp_path):
    labels = zarr.create_array(tmp_path / "labels.zarr", data=np.arange(1, 9), chunks=(4,))
    loading = Loading()
    for value in (5, 6, 0, 7):  # a chunk of zeros has no file
        labels[4:] = value
        assert loading(lambda: labels[3:5].tolist()) == [4, value]
        settle()
        assert loading(lambda: labels[3:5].tolist()) == [4, value]
        assert (loading(lambda: labels[:2].tolist()), loading.hits) == ([1, 2], 1)


def test_an_hdf5_file_that_is_open_for_writing_is_never_kept(tmp_path):
    loading = Loading()
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        labels = file.create_dataset("x", data=np.zeros(9), compression="gzip")
        for value in range(3):
            labels[:] = value
            settle()
            assert loading(lambda: labels[3]) == value


def test_an_hdf5_file_that_changes_beneath_an_open_handle_is_read_as_ever_and_afresh_by_a_new_one(tmp_path):
    for value in (1, 2):
        with h5py.File(tmp_path / f"{value}.h5", "w") as file:
            file.create_dataset("x", data=np.full(9, value), compression="gzip")
    loading, path = Loading(), tmp_path / "1.h5"
    settle()
    with h5py.File(path) as file:
        labels = file["x"]
        assert loading(lambda: labels[0]) == 1
        path.write_bytes((tmp_path / "2.h5").read_bytes())
        settle()
        assert loading(lambda: labels[0]) == labels[0]
    with h5py.File(path) as file:
        assert loading(lambda: file["x"][0]) == 2


def test_a_volume_that_is_cut_short_still_gives_its_first_slices(tmp_path):
    values = np.random.default_rng(0).integers(0, 999, (64, 64, 64), dtype="i2")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path := tmp_path / "cut.nii.gz")
    path.write_bytes(path.read_bytes()[:-9000])
    settle()
    loading = Loading()
    for _ in range(2):
        assert np.array_equal(loading(lambda: nibabel.load(path).dataobj[..., 0]), values[..., 0])
        with pytest.raises(EOFError):
            loading(lambda: nibabel.load(path).dataobj[..., 63])


def test_a_picture_that_has_no_room_is_one_miss(folder):
    cache = Cache(Terms(private_store(-1)))
    with cache.serving(1):
        Image.open(folder / "a.jpg").convert("L").resize((4, 4))
    assert take_left().misses == 1
