"""Datasets as practitioners write them, which decode the same files in every epoch. Each has its cure by hand."""

import random
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

from benchmarks.workloads.support import data_folder


class Task(NamedTuple):
    """What a job trains on, and for how long."""

    train: DataLoader[Any]
    epochs: int
    step_seconds: float
    validation: DataLoader[Any] | None = None
    held: range = range(0)  # the samples that a cure loads before any worker is forked


class Files(Dataset[Any]):
    """The usual cure is a memo of `load`. Subclasses import their libraries late, as each job needs only its own."""

    count: int

    def __init__(self, is_cured: bool) -> None:
        self.folder = data_folder(type(self).__name__, self.write)
        self.is_cured = is_cured
        if is_cured:
            self.load = cache(self.load)

    def __len__(self) -> int:
        return self.count

    def write(self, folder: Path) -> None:
        raise NotImplementedError

    def load(self, index: int) -> Any:
        raise NotImplementedError

    def split(self, held_out: int, batch_size: int, epochs: int, step_seconds: float) -> Task:
        train, rest = Subset(self, range(held_out, self.count)), Subset(self, range(held_out))
        return Task(DataLoader(train, batch_size, shuffle=True), epochs, step_seconds, DataLoader(rest, batch_size))


def _noise(seed: int, *shape: int, below: int = 255, dtype: str = "u1") -> Any:
    return np.random.default_rng(seed).integers(0, below, shape, dtype=dtype)


def _photo(seed: int, grain: tuple[int, int], size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(_noise(seed, *grain, 3)).resize(size, Image.Resampling.BILINEAR)


class Portraits(Files):
    """Large photos, shrunk by hand with Lanczos."""

    count = 56

    def write(self, folder: Path) -> None:
        for index in range(self.count):
            _photo(index, (150, 200), (2400, 1600)).save(folder / f"{index}.jpg", quality=92)

    def load(self, index: int) -> Any:
        photo = ImageOps.exif_transpose(Image.open(self.folder / f"{index}.jpg")).convert("RGB")
        return photo.resize((768, 512), Image.Resampling.LANCZOS)

    def __getitem__(self, index: int) -> Any:
        left = random.randrange(256)
        crop = self.load(index).crop((left, 0, left + 512, 512))
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1) / 127.5 - 1


class Sounds(Files):
    """FLAC, resampled, as masked log spectra."""

    count = 256

    def __init__(self, is_cured: bool) -> None:
        self.soundfile, self.signal = import_module("soundfile"), import_module("scipy.signal")
        self.bands, self.window = torch.linspace(0, 1, 201 * 64).view(201, 64), torch.hann_window(400)
        super().__init__(is_cured)

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(0)
        for index in range(self.count):
            time = np.arange(int(44100 * rng.uniform(4, 8))) / 44100
            wave = 0.3 * np.sin(2 * np.pi * (200 + index) * time) + 0.02 * rng.standard_normal(len(time))
            self.soundfile.write(folder / f"{index}.flac", np.stack([wave, wave * 0.7], 1), 44100)

    def load(self, index: int) -> Any:
        wave, rate = self.soundfile.read(self.folder / f"{index}.flac", dtype="float32")
        wave = torch.from_numpy(self.signal.resample_poly(wave.mean(1), 16000, rate))
        power = torch.stft(wave, 400, 160, window=self.window, return_complex=True).abs() ** 2
        return (power.T @ self.bands + 1e-6).log()

    def __getitem__(self, index: int) -> Any:
        spectra, band = self.load(index)[:400].clone(), random.randrange(56)
        spectra[:, band : band + 8] = 0
        return spectra


class Videos(Files):
    """Clips out of H.264 videos, which PyAV decodes whole and shrinks."""

    count = 24

    def __init__(self, is_cured: bool) -> None:
        self.av = import_module("av")
        super().__init__(is_cured)

    def write(self, folder: Path) -> None:
        for index in range(self.count):
            ground = _noise(index, 30, 40, 3).repeat(12, 0).repeat(12, 1)
            with self.av.open(folder / f"{index}.mp4", "w") as video:
                stream = video.add_stream("libx264", 25, options={"preset": "ultrafast"}, width=480, height=360)
                for time in range(48):
                    video.mux(stream.encode(self.av.VideoFrame.from_ndarray(np.roll(ground, 3 * time, 1), "rgb24")))
                video.mux(stream.encode())

    def load(self, index: int) -> Any:
        with self.av.open(self.folder / f"{index}.mp4") as video:
            return np.stack([one.to_ndarray(width=160, height=120, format="rgb24") for one in video.decode(video=0)])

    def __getitem__(self, index: int) -> Any:
        start = random.randrange(32)
        return torch.from_numpy(self.load(index)[start : start + 16 : 2].copy()) / 255


class Streets(Files):
    """PNG pictures and masks through OpenCV, resized and cropped alike."""

    count = 80

    def __init__(self, is_cured: bool) -> None:
        self.cv2 = import_module("cv2")
        super().__init__(is_cured)

    def write(self, folder: Path) -> None:
        for index in range(self.count):
            picture = np.array(_photo(index, (64, 128), (1024, 512)))
            self.cv2.imwrite(f"{folder}/{index}.png", picture)
            self.cv2.imwrite(f"{folder}/{index}-mask.png", picture[..., 0] // 128)

    def load(self, index: int) -> Any:
        picture = self.cv2.cvtColor(self.cv2.imread(f"{self.folder}/{index}.png"), self.cv2.COLOR_BGR2RGB)
        return picture, self.cv2.imread(f"{self.folder}/{index}-mask.png", 0)

    def __getitem__(self, index: int) -> Any:
        top, left = random.randrange(64), random.randrange(384)
        picture, mask = (
            self.cv2.resize(one, (640, 320))[top : top + 256, left : left + 256] for one in self.load(index)
        )
        return torch.from_numpy(np.dstack([picture, mask])) / 255


class Views(Files):
    """A dozen photographs of one scene."""

    count = 12

    def __init__(self, is_cured: bool) -> None:
        self.cv2 = import_module("cv2")
        super().__init__(is_cured)

    def write(self, folder: Path) -> None:
        for index in range(self.count):
            _photo(index, (200, 300), (1200, 800)).save(folder / f"{index}.jpg", quality=95)

    def load(self, index: int) -> Any:
        return self.cv2.cvtColor(self.cv2.imread(f"{self.folder}/{index}.jpg"), self.cv2.COLOR_BGR2RGB)

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


class Photos(Files):
    """Under torchvision's transforms. The cure is one array for all ranks."""

    count = 192

    def __init__(self, is_cured: bool) -> None:
        super().__init__(is_cured=False)
        tools = import_module("torchvision.transforms")
        self.shrink, steps = tools.Resize((160, 160)), [tools.RandomCrop(128), tools.ToTensor()]
        self.transform, self.shared = tools.Compose([self.shrink, *steps]), None
        if is_cured:  # the job runs in an empty folder
            with open("shared", "ab") as file:
                file.truncate(self.count * 160 * 160 * 3)
            self.transform, self.shared = tools.Compose(steps), np.memmap("shared", shape=(self.count, 160, 160, 3))

    def write(self, folder: Path) -> None:
        for index in range(self.count):
            _photo(index, (100, 100), (1600, 1200)).save(folder / f"{index}.jpg")

    def __getitem__(self, index: int) -> Any:
        path = self.folder / f"{index}.jpg"
        if self.shared is None:
            return self.transform(Image.open(path).convert("RGB"))
        if not self.shared[index].any():
            self.shared[index] = self.shrink(Image.open(path).convert("RGB"))
        return self.transform(Image.fromarray(np.array(self.shared[index])))


class Trajectories(Files):
    """Two frames out of gzipped HDF5 chunks of 24. The cure is chunks of one."""

    count, file = 8 * 95, None

    def __init__(self, is_cured: bool) -> None:
        self.h5py = import_module("h5py")
        super().__init__(is_cured)

    def write(self, folder: Path) -> None:
        for frames in (1, 24):
            with self.h5py.File(folder / f"{frames}.h5", "w") as file:
                for run in range(8):
                    pictures, chunks = _noise(run, 96, 128, 128, 3, below=16), (frames, 128, 128, 3)
                    file.create_dataset(str(run), data=pictures, chunks=chunks, compression="gzip", compression_opts=1)

    def __getitem__(self, index: int) -> Any:
        if self.file is None:
            self.file = self.h5py.File(self.folder / ("1.h5" if self.is_cured else "24.h5"))
        run, time = divmod(index, 95)
        return self.file[str(run)][time : time + 2]


class Slices(Files):
    """Planes of gzipped NIfTI volumes. The cure is to store them inflated."""

    count = 4 * 80

    def __init__(self, is_cured: bool) -> None:
        self.nibabel = import_module("nibabel")
        super().__init__(is_cured)

    def write(self, folder: Path) -> None:
        for scan in range(4):
            volume = self.nibabel.Nifti1Image(_noise(scan, 192, 192, 80, below=200, dtype="i2"), np.eye(4))
            for suffix in ("nii", "nii.gz"):
                self.nibabel.save(volume, folder / f"{scan}.{suffix}")

    def volume(self, index: int) -> Any:
        return self.nibabel.load(self.folder / f"{index % 4}.{'nii' if self.is_cured else 'nii.gz'}").dataobj

    def __getitem__(self, index: int) -> Any:
        plane = np.asarray(self.volume(index)[:, :, index // 4], "f4")
        return plane[:: random.choice((1, -1))].copy()


class Crops(Slices):
    """Random cubes of the same volumes."""

    count = 96

    def __getitem__(self, index: int) -> Any:
        corner = random.randrange(128), random.randrange(128), random.randrange(16)
        return np.asarray(self.volume(index)[tuple(slice(at, at + 64) for at in corner)], "f4")


def _short_epochs(is_cured: bool) -> Task:
    loader = DataLoader(Views(is_cured), shuffle=True, num_workers=8, persistent_workers=is_cured)
    return Task(loader, 35, 0.008, held=range(Views.count * is_cured))


def _two_ranks(is_cured: bool) -> Task:
    photos = Photos(is_cured)
    return Task(DataLoader(photos, 8, sampler=DistributedSampler(photos)), 5, 0.03)


def _in_workers(kind: type[Files], batch_size: int, **options: Any) -> Callable[[bool], Task]:
    return lambda is_cured: Task(DataLoader(kind(is_cured), batch_size, shuffle=True, **options), 4, 0.03)


TASKS: dict[str, Callable[[bool], Task]] = {
    "lanczos": lambda is_cured: Portraits(is_cured).split(8, 4, epochs=5, step_seconds=0.08),
    "flac": lambda is_cured: Sounds(is_cured).split(32, 16, epochs=5, step_seconds=0.04),
    "pyav": lambda is_cured: Task(DataLoader(Videos(is_cured), 2, shuffle=True), 5, 0.04),
    "masks": lambda is_cured: Streets(is_cured).split(16, 8, epochs=6, step_seconds=0.06),
    "two_ranks": _two_ranks,
    "short_epochs": _short_epochs,
    "hdf5": _in_workers(Trajectories, 32, num_workers=2, persistent_workers=True),
    "nifti_slices": _in_workers(Slices, 16, num_workers=4),
    "nifti_crops": _in_workers(Crops, 4, num_workers=2),
}
