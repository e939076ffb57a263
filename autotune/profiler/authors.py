"""Whose code a file holds."""

import enum
import functools
import os
from pathlib import PurePath

_OUR_FOLDER = PurePath(__file__).parents[1]
_PYTHONS_FOLDER = PurePath(os.__file__).parent


class Author(enum.Enum):
    """Who can change a piece of code."""

    USER = enum.auto()
    PACKAGE = enum.auto()
    PYTHON = enum.auto()
    AUTOTUNE = enum.auto()


@functools.cache
def author_of(file: str) -> Author:
    """Judge by a code object's `co_filename`.

    A frame's module does not tell: a patch of ours runs under the globals of the function that it replaces, and a
    user's module may have a standard one's name.
    """
    path = PurePath(file)
    if path.is_relative_to(_OUR_FOLDER):
        return Author.AUTOTUNE
    if file.startswith("<__array_function__") or not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return Author.PACKAGE
    if file.startswith("<frozen ") or path.is_relative_to(_PYTHONS_FOLDER):
        return Author.PYTHON
    return Author.USER
