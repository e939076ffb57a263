"""Segmentation, with random transforms that hold generators of their own."""

import os

import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from support import BATCH_SIZE, EPOCHS, report, save, slowly

if __name__ == "__main__":
    set_determinism(0)
    transform = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Lambdad("image", slowly),
            transforms.RandSpatialCropd("image", 8),
            transforms.RandFlipd("image", 0.5),
        ]
    )
    files = [{"image": f"data/{number}.npy", "number": number} for number in range(len(os.listdir("data")))]
    dataset = Dataset(files, transform)
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True)
    model, dice, seen = UNet(3, 1, 1, channels=(2, 4), strides=(2,)), DiceLoss(sigmoid=True), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(EPOCHS):
        for batch in loader:
            numbers, paths = batch["number"].tolist(), batch["image"].meta["filename_or_obj"]
            assert paths == [f"data/{number}.npy" for number in numbers]
            optimizer.zero_grad()
            dice(model(batch["image"]), batch["image"] > 0.5).backward()
            optimizer.step()
            seen += numbers
    save(model.state_dict())
    report(model, seen)
