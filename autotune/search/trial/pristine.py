"""The dataset as it was before anything was loaded from it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from autotune.dataset.contents import SMALL_CONTAINER, is_library, walk
from autotune.dataset.fetching import Fetching


class Pristine:
    """A dataset opens its files on first use so that each worker gets its own. Loading in the training
    process defeats that for every later worker, unless they are started from this earlier state.
    """

    def __init__(self, fetching: Fetching) -> None:
        self._saved: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        for _, value in walk(fetching):
            if type(value) is dict and len(value) <= SMALL_CONTAINER:
                self._saved.append((value, dict(value)))
            elif not is_library(type(value).__module__) and not isinstance(value, torch.nn.Module):
                with contextlib.suppress(AttributeError):
                    attributes = object.__getattribute__(value, "__dict__")
                    if type(attributes) is dict:
                        self._saved.append((attributes, dict(attributes)))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Afterwards all is as before the call."""
        current = [(live, dict(live)) for live, _ in self._saved]
        _put_back(self._saved)
        try:
            yield
        finally:
            _put_back(current)


def _put_back(states: list[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    for live, state in states:
        for key in live.keys() - state.keys():
            del live[key]
        live.update(state)
