"""Patching so that an error of the cache's own costs only a hit."""

import contextlib
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.cache.parts import current, serving
from autotune.imports import when_imported
from autotune.patches import Wrapper
from autotune.profiler.authors import Author, author_of


def on_import(name: str, patch: Callable[[Any], object]) -> None:
    """A version of the library that `patch` does not fit is left as it is."""

    def attempt(module: Any) -> None:
        with contextlib.suppress(Exception):
            patch(module)

    when_imported(name, attempt)


def falling_back(wrapper: Wrapper) -> Wrapper:
    """Return `wrapper`, but for calling the pure original itself where the cache fails."""
    return partial(_call, wrapper)


def _call(wrapper: Wrapper, original: Any, /, *arguments: Any, **options: Any) -> Any:
    try:
        return wrapper(original, *arguments, **options)
    except Exception as error:
        if _is_theirs(error):
            raise
        failure = f"{type(error).__name__}: {error}"
    with serving(None):
        made = original(*arguments, **options)  # a native function's own error comes again here
    if parts := current():
        parts.survey.failure = failure
    return made


def _is_theirs(error: Exception) -> bool:
    """Whether it has passed through a library or the user's code. Of torch, we use the pytree helpers ourselves."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(author_of(file) in (Author.USER, Author.PACKAGE) and "_pytree" not in file for file in files)
