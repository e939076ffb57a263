"""Making the loader and the step, in the trial process."""

import inspect
from collections.abc import Sized

from torch.utils.data import DataLoader, IterableDataset

from autotune.errors import AutotuneError
from autotune.search.workloads.spec import parse_workload
from autotune.search.workloads.training import Workload


def build_workload(model: str, data: str | None) -> Workload:
    """Return the loader and the step. No sample is loaded, which could spoil the dataset for later workers."""
    spec = parse_workload(model, data)
    # Imported by need, so that the user's code meets as few of our modules as may be.
    if spec.function:
        from autotune.search.workloads.user_code import call_user_function

        return checked_pair(call_user_function(spec))
    if spec.kind == "hf":
        from autotune.search.workloads.language import build_language_model

        return build_language_model(spec)
    from autotune.search.workloads.vision import build_classifier

    return build_classifier(spec)


def checked_pair(value: object) -> Workload:
    """Return what a build function gave, or raise AutotuneError if it is not a usable `(loader, step)`."""
    remedy = "End it with `return loader, step`: a DataLoader, and a function that trains on one batch."
    if not isinstance(value, tuple | list):
        raise AutotuneError(f"The build function returned {_kind(value)}. {remedy}")
    if len(value) != 2:
        raise AutotuneError(f"The build function returned {len(value)} values. {remedy}")
    loader, step = value
    if isinstance(step, DataLoader) and callable(loader):
        raise AutotuneError("The build function returned (step, loader). Swap them: `return loader, step`.")
    if not isinstance(loader, DataLoader):
        raise AutotuneError(
            f"The build function returned {_kind(loader)} as its loader. Return a torch.utils.data.DataLoader."
        )
    if not callable(step):
        raise AutotuneError(
            f"The build function returned {_kind(step)} as its step. Return a function that trains on one batch,"
            " without calling it."
        )
    if inspect.iscoroutinefunction(step) or inspect.isgeneratorfunction(step):
        raise AutotuneError("The step is async or a generator, so calling it trains nothing. Make it a plain function.")
    if _is_empty(loader):
        raise AutotuneError(
            "The loader has no batches. Check the dataset's path, and drop_last against the batch size."
        )
    return loader, step


def _is_empty(loader: DataLoader[object]) -> bool:
    # A stream's length is a guess, and torch starts to warn about it once it has been asked.
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return False
    try:
        return len(loader) == 0
    except (TypeError, NotImplementedError):  # a sampler without a length
        return False


def _kind(value: object) -> str:
    if value is None:
        return "None"
    return f"one {type(value).__name__}"
