"""torchdata's StatefulDataLoader. It bypasses DataLoader's methods, and its saved state fits one worker count."""

from typing import Any

from autotune import patches
from autotune.imports import when_imported
from autotune.job.origins import note_origin

_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"


def around_new_iterator(wrapper: patches.Wrapper) -> None:
    def construct(original: Any, loader: Any, /, *arguments: Any, **options: Any) -> None:
        original(loader, *arguments, **options)
        note_origin(loader)

    def patch(module: Any) -> None:
        patches.surround(module.StatefulDataLoader, "__init__", construct)
        patches.surround(module.StatefulDataLoader, "_get_iterator", wrapper)

    when_imported(_MODULE, patch)


def is_torchdatas(loader: Any) -> bool:
    return any(kind.__module__ == _MODULE for kind in type(loader).__mro__)


def workers_to_resume(loader: Any) -> int | None:
    """The count that the state which it is about to load was saved with. None at a run's start."""
    if not (state := loader.next_iter_state):
        return None
    if "_snapshot" not in state:
        return 0
    return int(state["_snapshot"]["_main_snapshot"]["_num_workers"])
