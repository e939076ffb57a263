"""Around `iter()` and `next()` of the iterators that torch or a library makes, which the job times or supplies."""

import contextlib
import re
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from autotune import patches
from autotune.findings.finding import Finding
from autotune.job.support import is_hosted
from autotune.job.watching import say_from_any_rank
from autotune.loading.counters import last_line_of

if TYPE_CHECKING:
    from autotune.job.live.job import Job

Current = Callable[[], "Job"]

# Attributes that such an iterator gets. The last takes the place of its own method.
_TUNER, _LOADER, GUEST = "_autotune_tuner", "_autotune_loader", "_next_data"


def install(current: Current) -> None:
    """`current` returns the job of the process that calls it."""
    patches.around_iter(partial(_timed_iter, current))
    patches.around_new_iterator(partial(_timed_iter, current))
    patches.after_torch_makes_an_iterator(partial(_label, current))
    patches.around_next(partial(_timed_next, current))


def _timed_iter(current: Current, torchs_way: Any, loader: DataLoader[Any]) -> Any:
    job = current()
    if threading.get_ident() in job.timeline.threads_inside or (tuner := job.tuner_of(loader)) is None:
        return torchs_way(loader)
    tuner.start_epoch()
    asked, job.starting.tuner = tuner.stopwatch.ask(), (loader, tuner)
    try:
        with job.caches.while_only_timed(tuner, loader):
            iterator = torchs_way(loader)
        getattr(iterator, "__dict__", {})[_TUNER] = tuner
        with contextlib.suppress(TypeError):
            tuner.loader, tuner.iterator = weakref.ref(loader), weakref.ref(iterator)
        return iterator
    finally:
        job.starting.tuner = None
        tuner.stopwatch.leave(asked, has_batch=False)


def _label(current: Current, iterator: Any, loader: Any) -> None:
    """Torch's own constructor of iterators has run. That is all we see of loaders that bypass DataLoader's methods."""
    job = current()
    if (tuner := job.tuner_of(loader)) is None:
        return
    if not tuner.only_timed and is_hosted(loader):
        vars(iterator)[_LOADER] = loader
    if threading.get_ident() not in job.timeline.threads_inside:
        if not is_hosted(loader):
            tuner.only_timed = tuner.only_timed or Finding("own_iterator", type=type(loader).__name__)
        tuner.start_epoch()
        vars(iterator)[_TUNER] = tuner


def _timed_next(current: Current, torchs_way: Any, iterator: Any) -> Any:
    if (tuner := iterator.__dict__.get(_TUNER)) is None:
        return torchs_way(iterator)
    if (loader := iterator.__dict__.pop(_LOADER, None)) is not None:  # only now is the iterator whole
        tuner.guarded(current().move_into, iterator, loader, tuner)
    if GUEST in iterator.__dict__:  # which times itself
        return torchs_way(iterator)
    asked, has_batch = tuner.stopwatch.ask(), False
    try:
        is_here = type(iterator).__name__.endswith("SingleProcessDataLoaderIter")  # torch's, or torchdata's
        with current().caches.while_only_timed(tuner):
            if is_here:
                batch = tuner.lines.loading.call(torchs_way, iterator)
            else:
                batch = torchs_way(iterator)
        has_batch = True
        return batch
    except RuntimeError as error:
        if tuner.own.processes and re.search(r"\bfork(ed)?\b", last_line_of(error)):
            say_from_any_rank(f"{tuner.name}: {Finding('own_workers_cannot_fork')}")
        raise
    finally:
        tuner.stopwatch.leave(asked, has_batch=has_batch)
