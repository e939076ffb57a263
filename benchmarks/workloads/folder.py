"""torchvision's ImageFolder under the usual augmentation: each epoch decodes and shrinks the same photos."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.workloads.support import Workload, data_folder, paced

CLASSES, PER_CLASS = 6, 64


def write_classes(root: Path) -> None:
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (root / str(label)).mkdir()
        for number in range(PER_CLASS):
            grain = Image.frombytes("RGB", (512, 384), rng.bytes(512 * 384 * 3))
            grain.resize((1024, 768), Image.Resampling.BICUBIC).save(root / f"{label}/{number}.jpg", quality=85)


def build() -> Workload:
    augment = transforms.Compose(
        [transforms.Resize(256), transforms.RandomCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )
    dataset = ImageFolder(data_folder("folder", write_classes), augment)
    return DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2), paced(25, launches=1500)
