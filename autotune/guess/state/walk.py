"""A walk through objects that is under way: what it has found, and what it has yet to look at."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autotune.dataset.contents import MISSING, SCALARS
from autotune.findings.finding import NAMESAKE
from autotune.guess.state import kinds
from autotune.guess.state.parts import Part


class Place(NamedTuple):
    """A value that is yet to be looked at, and how it was reached."""

    path: str
    value: Any
    name: str = ""  # by which code takes hold of it
    hops: int = 0
    is_librarys: bool = False  # through a global of a package


@dataclass
class Walk:
    """Its parts by their paths, and its queue."""

    waiting: deque[Place]
    parts: dict[str, Part] = field(default_factory=dict)
    cost: float = 0  # of comparing the parts once

    def follow(self, origin: Place, path: str, value: Any, name: str = "") -> None:
        if type(value) in SCALARS or value is MISSING or (origin.is_librarys and kinds.is_machinery(value)):
            return
        self.waiting.append(Place(path, value, name, origin.hops, origin.is_librarys))

    def add(self, part: Part) -> None:
        while part.path in self.parts:
            part.path += NAMESAKE
        self.parts[part.path] = part
