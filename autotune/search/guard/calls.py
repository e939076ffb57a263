"""The one form in which a change to a file reaches the judge, whoever saw it coming."""

import os
from typing import Literal, NamedTuple

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
CREATE_ONLY = os.O_CREAT | os.O_EXCL
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)

Action = Literal[
    "open",
    "truncate",
    "mkdir",
    "mkdir with parents",
    "remove",
    "remove tree",
    "rename",
    "copy",
    "link",
    "chmod",
    "date",
    "chown",
    "set attribute",
    "temporary",  # `tempfile` has picked this name in the temp folder
    "save data",  # by a serialiser that is mostly used for weights
    "save model",
]


class Call(NamedTuple):
    """A change that is about to happen. Its paths are resolved."""

    action: Action
    path: str
    source: str = ""  # of a rename, a copy or a hard link
    flags: int = OVERWRITE  # of an open
    mode: int = 0  # of a chmod


def creates_only(flags: int) -> bool:
    """Return whether an open with these flags fails if the name is taken."""
    return flags & CREATE_ONLY == CREATE_ONLY


def follows_links(flags: int) -> bool:
    return not (creates_only(flags) or flags & _NO_FOLLOW)
