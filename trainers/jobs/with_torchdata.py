"""A StatefulDataLoader, whose position is saved with the model."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from support import BATCH_SIZE, classify, slowly
from torchdata.stateful_dataloader import StatefulDataLoader


class Pictures(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.paths = sorted(Path("data").rglob("*.png"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.array(Image.open(slowly(self.paths[index]))), int(self.paths[index].stem)


if __name__ == "__main__":
    torch.manual_seed(0)
    classify(StatefulDataLoader(Pictures(), batch_size=BATCH_SIZE, shuffle=True))
