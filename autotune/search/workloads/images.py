"""The usual training transform for image files, without torchvision. Spawned workers import only this much."""

import errno
import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from autotune.errors import AutotuneError

_MOST_UNREADABLE_IN_A_ROW = 50
_LEAST_CROP_AREA = 0.35


class ImageFiles(Dataset[tuple[torch.Tensor, int]]):
    """Images that are decoded, cropped at random, resized, flipped at random and scaled to the range -1 to 1."""

    def __init__(self, samples: Sequence[tuple[str, int]], side_pixels: int) -> None:
        self.samples = samples
        self.side_pixels = side_pixels

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self._first_readable(range(len(self))[index])
        area, across, down, flip = torch.rand(4).tolist()
        scale = math.sqrt(_LEAST_CROP_AREA + (1 - _LEAST_CROP_AREA) * area)
        left, top = (1 - scale) * across * image.width, (1 - scale) * down * image.height
        box = (left, top, min(image.width, left + scale * image.width), min(image.height, top + scale * image.height))
        image = image.resize((self.side_pixels, self.side_pixels), Image.Resampling.BILINEAR, box=box)
        if flip < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        # In NumPy, since torch would wake its thread pool for each small image.
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        return torch.from_numpy(pixels / 127.5 - 1), label

    def _first_readable(self, index: int) -> tuple[Image.Image, int]:
        """Return this image or the next readable one, since a few broken downloads do not change the timings."""
        problem = ""
        for offset in range(min(len(self), _MOST_UNREADABLE_IN_A_ROW)):
            path, label = self.samples[(index + offset) % len(self)]
            try:
                with Image.open(path) as image:
                    return image.convert("RGB"), label
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                    raise  # the fault of the settings on trial, not of the file
                problem = f"Cannot read the image {path} ({error})."
                warnings.warn(f"{problem} Using the next one.", stacklevel=1)
        raise AutotuneError(f"{problem} Its neighbours fail too. Check the folder given to --data.")
