"""A small CNN, trained on the CPU, on WAV files that are decoded, resampled and turned into spectrograms."""

import wave
from pathlib import Path

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, training

STORED_HZ, WANTED_HZ, SECONDS, WINDOW = 44_100, 16_000, 2, 400


def write_recordings(folder: Path) -> None:
    rng = np.random.default_rng(0)
    times = np.arange(SECONDS * STORED_HZ) / STORED_HZ
    for index in range(128):
        tone = np.sin(2 * np.pi * 220 * (1 + index % 8) * times)
        stereo = 8000 * (tone[:, None] + 0.3 * rng.standard_normal((len(times), 2)))
        with wave.open(str(folder / f"{index:03}.wav"), "wb") as file:
            file.setparams((2, 2, STORED_HZ, 0, "NONE", ""))
            file.writeframes(stereo.astype("<i2").tobytes())


class Recordings(Dataset):
    def __init__(self) -> None:
        self.files = sorted(data_folder("audio", write_recordings).glob("*.wav")) * 80

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with wave.open(str(self.files[index])) as file:
            stereo = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, 2)
        mono = (stereo[:, 0] + stereo[:, 1].astype(np.float32)) / 65536
        signal = torch.from_numpy(resample_poly(mono, WANTED_HZ, STORED_HZ)).float()
        spectrum = torch.stft(signal, WINDOW, 160, window=torch.hann_window(WINDOW), return_complex=True)
        return spectrum.abs().log1p(), index % 8


def build() -> Workload:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv1d(width, 128, 5, stride=2), nn.ReLU()) for width in (WINDOW // 2 + 1, 128, 128)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 8))
    return DataLoader(Recordings(), batch_size=8, shuffle=True), training(model)
