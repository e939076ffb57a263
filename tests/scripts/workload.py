"""The options, data and model that the training scripts share."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import Dataset

FEATURES = 16
CLASSES = 4


def make_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", required=True)
    parser.add_argument("--sample-sleep", type=float, default=0.0, help="seconds to load one training sample")
    parser.add_argument("--step-sleep", type=float, default=0.0, help="seconds added to each training forward pass")
    parser.add_argument("--size", type=int, default=256, help="training samples")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=50, help="optimizer steps between checkpoints")
    return parser


class Points(Dataset):
    def __init__(self, size, sleep_seconds=0.0, seed=0):
        self.inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
        self.labels = self.inputs[:, :CLASSES].argmax(1)
        self.sleep_seconds = sleep_seconds

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return {"inputs": self.inputs[index], "labels": self.labels[index]}


class Classifier(nn.Module):
    def __init__(self, sleep_seconds=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))
        self.sleep_seconds = sleep_seconds

    def forward(self, inputs, labels):
        if self.training and self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return {"loss": nn.functional.cross_entropy(self.layers(inputs), labels)}


def report(model, seconds):
    """The loss of the final weights on fixed data: it changes if any batch was lost, repeated or reordered."""
    held_out = Points(64, seed=2)
    with torch.no_grad():
        loss = model.cpu().eval()(held_out.inputs, held_out.labels)["loss"].item()
    print(f"loss={loss!r}")
    print(f"seconds={seconds:.3f}", flush=True)
