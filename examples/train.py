"""Train a small CNN to tell which colour tints a photo. Decoding the JPEGs takes longer than the training step."""

import io
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Photos(Dataset):
    """Generated JPEGs, kept in memory so that there is nothing to download."""

    def __init__(self, length, seed):
        random = np.random.default_rng(seed)
        self.length = length
        self.jpegs = []
        for index in range(30):
            pixels = random.integers(0, 200, (120, 160, 3), dtype=np.uint8)
            pixels[..., index % 3] += 40
            file = io.BytesIO()
            Image.fromarray(pixels).resize((640, 480)).save(file, "JPEG", quality=90)
            self.jpegs.append(file.getvalue())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.jpegs[index % len(self.jpegs)])).resize((32, 32))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - 0.5, index % 3


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_loader = DataLoader(Photos(1440, seed=0), batch_size=8, shuffle=True)
    validation_loader = DataLoader(Photos(48, seed=1), batch_size=8)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 3),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    started = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in validation_loader)
        print(f"epoch {epoch}: loss {loss.item():.4f}, accuracy {right / len(validation_loader.dataset):.0%}")

    print(f"trained in {time.perf_counter() - started:.1f} s")
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
