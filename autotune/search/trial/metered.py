"""The iterator that the user's loop gets during a search."""

from typing import Any

from torch.utils.data import DataLoader

from autotune.job.iterator import LoaderIterator
from autotune.search.trial.meter import Meter


class MeteredIterator(LoaderIterator):
    def __init__(self, loader: DataLoader[Any], meter: Meter) -> None:
        super().__init__(loader)
        self._meter = meter
        self._reset(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._meter.supply.start_epoch(loader)

    def __next__(self) -> Any:
        return self._meter.next_batch()
