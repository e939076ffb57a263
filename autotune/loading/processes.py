"""Process workers: torch's own, fed with our tickets."""

import multiprocessing
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.loading.plan import Plan
from autotune.loading.pool import Inbox
from autotune.loading.recipe import Recipe, Ticket
from autotune.loading.worker import WorkerSetup

# Batches that the caller may hold, as under gradient accumulation, before a worker stops adding buffers.
_SPARE_BUFFERS = 8


class _Tickets:
    """The inner loader's sampler. Not a generator, which could not go on after running dry."""

    def __init__(self) -> None:
        self.waiting: deque[Ticket] = deque()

    def __iter__(self) -> Iterator[Ticket]:
        return self

    def __next__(self) -> Ticket:
        if not self.waiting:
            raise StopIteration
        return self.waiting.popleft()


class ProcessSource:
    def __init__(self, recipe: Recipe, plan: Plan, *, torch_pins: bool) -> None:
        settings, fetching = plan.settings, recipe.fetching
        self.lookahead = settings.batches_ahead - settings.collation_queue_size
        self._is_stream = fetching.is_stream
        self._tickets = _Tickets()
        self._inbox = None if settings.stock else Inbox()
        self._epoch_seed = multiprocessing.RawValue("q", 0)
        self._iterator: Any = None
        batching: dict[str, Any]
        if fetching.is_stream:
            batching = {"batch_size": recipe.batch_size, "drop_last": fetching.drop_last}
        elif fetching.batched:
            batching = {"batch_sampler": self._tickets}
        else:
            batching = {"batch_size": None, "sampler": self._tickets}
        setup = WorkerSetup(
            user_init=recipe.worker_init_fn,
            instrument=plan.instrument,
            cache=plan.cache,
            inbox=self._inbox.number if self._inbox else None,
            most_buffers=(settings.prefetch_factor or 0) + settings.collation_queue_size + _SPARE_BUFFERS,
            epoch_seed=self._epoch_seed,
        )
        self._loader = _QuietLoader(
            fetching.dataset,
            num_workers=settings.num_workers,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=True,  # the feed closes this source when workers are not to persist
            pin_memory=torch_pins,
            collate_fn=fetching.collate_fn,
            worker_init_fn=setup,
            multiprocessing_context=plan.start_method or recipe.context,
            timeout=recipe.timeout_seconds,
            in_order=recipe.in_order,
            generator=torch.Generator(),
            **batching,
        )

    def begin(self, tickets: deque[Ticket], seeder: torch.Generator | None) -> None:
        self._tickets.waiting = tickets
        if seeder is not None:
            self._loader.generator = seeder.clone_state()
            self._epoch_seed.value = draw_seed(seeder.clone_state())
        self._iterator = iter(self._loader)

    def take(self) -> Any:
        if self._is_stream:
            next(self._tickets, None)  # the inner loader makes its own placeholders
        return next(self._iterator)

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator._shutdown_workers()
        self._iterator = self._loader._iterator = self._inbox = None


class _QuietLoader(DataLoader[Any]):
    is_autotunes_own = True

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is often the measured best."""


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch makes for each new iterator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())


def start_method_of(recipe: Recipe, chosen: str | None) -> str:
    own = recipe.context.get_start_method() if recipe.context else multiprocessing.get_start_method(allow_none=True)
    return chosen or own or multiprocessing.get_all_start_methods()[0]
