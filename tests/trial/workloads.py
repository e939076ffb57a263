"""Builds for trials that go wrong."""

import os
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Fragile(Dataset):
    """What happens in a worker depends on how many there are."""

    def __len__(self):
        return 5000

    def __getitem__(self, index):
        workers = info.num_workers if (info := get_worker_info()) else 0
        if workers == 2:
            os.kill(os.getpid(), 9)
        if workers == 3:
            threading.Event().wait()
        if workers == 4:
            self.hoard = [*getattr(self, "hoard", []), bytes(range(256)) * 200_000]
            time.sleep(0.05)
        return {"values": torch.ones(8), "index": index}


def fragile():
    def step(batch):
        assert batch.pop("values").mul_(2).eq(2).all()

    return DataLoader(Fragile(), batch_size=2), step


_handle = None


class OpensAGlobal(Dataset):
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        global _handle
        _handle = _handle or os.getpid()
        assert _handle == os.getpid()
        return index


def opens_a_global():
    return DataLoader(OpensAGlobal()), lambda batch: None


def notes_queue_threads():
    def step(_batch):
        count = sum(one.name == "autotune-queue" for one in threading.enumerate())
        print(f"queue threads: {count}", flush=True)

    torch.set_num_threads(2)
    return DataLoader(range(5000), batch_size=2), step
