"""JPEG decoding and cropping: bound by the cores."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, paced


def write_jpegs(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(256):
        coarse = Image.fromarray(rng.integers(0, 256, (48, 64, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=90)


class Photos(Dataset):
    def __init__(self, copies: int = 40, side: int = 224) -> None:
        self.files = sorted(data_folder("photos", write_jpegs).glob("*.jpg")) * copies
        self.side = side

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        left, top = torch.randint(0, 100, (2,)).tolist()
        with Image.open(self.files[index]) as image:
            crop = image.resize((self.side, self.side), Image.Resampling.BILINEAR, (left, top, left + 480, top + 360))
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1).float().div_(255), index % 10


def build() -> Workload:
    return DataLoader(Photos(), batch_size=16, shuffle=True), paced(25)
