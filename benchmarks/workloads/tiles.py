"""A hand-written segmentation dataset: it decodes a PNG tile and its mask, then crops and flips both at random."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, paced

TILES, SIDE, CROP = 384, 640, 192


def write_tiles(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(TILES):
        tile = Image.frombytes("RGB", (80, 80), rng.bytes(80 * 80 * 3)).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        tile.save(folder / f"{index}.png", compress_level=1)
        tile.getchannel(0).point(lambda value: value // 64).save(folder / f"{index}-mask.png", compress_level=1)


class Tiles(Dataset):
    def __init__(self) -> None:
        self.folder = data_folder("tiles", write_tiles)

    def __len__(self) -> int:
        return TILES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        left, top = random.randrange(SIDE - CROP), random.randrange(SIDE - CROP)
        box = left, top, left + CROP, top + CROP
        tile = torch.from_numpy(np.array(Image.open(self.folder / f"{index}.png").convert("RGB").crop(box)))
        mask = torch.from_numpy(np.array(Image.open(self.folder / f"{index}-mask.png").crop(box)))
        if random.random() < 0.5:
            tile, mask = tile.flip(1), mask.flip(1)
        return tile.permute(2, 0, 1) / 255, mask


def build() -> Workload:
    return DataLoader(Tiles(), batch_size=16, shuffle=True, num_workers=2), paced(25)
