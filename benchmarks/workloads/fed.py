"""Nothing to gain: the data is all but free, and the step's time is noisy enough to tempt a tuner."""

import random
import time

import torch
from torch.utils.data import DataLoader

from benchmarks.workloads.support import Workload


def build() -> Workload:
    noise = random.SystemRandom()  # a seed must not make two windows alike
    return DataLoader(torch.arange(20_000), batch_size=4), lambda _batch: time.sleep(noise.uniform(0.014, 0.026))
