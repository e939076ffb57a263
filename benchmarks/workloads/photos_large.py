"""`photos` with ten times the samples."""

from torch.utils.data import DataLoader

from benchmarks.workloads.photos import Photos
from benchmarks.workloads.support import Workload, paced


def build() -> Workload:
    return DataLoader(Photos(copies=400), batch_size=16, shuffle=True), paced(25)
