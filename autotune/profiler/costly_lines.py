"""The lines of code that loading spends its time in."""

from dataclasses import dataclass
from typing import NamedTuple

# Below this share, the smaller of computing and waiting goes unmentioned.
_MINOR_SHARE = 0.15


class Place(NamedTuple):
    """A line of code, as it is named to the user."""

    what: str  # a transform, a library's function that the line calls, or the function that holds the line
    where: str  # FILE:LINE, or the package of a transform that none of the user's lines calls


class Cure(NamedTuple):
    """A known cause, with its share of the loading time and the line where most of that is."""

    kind: str
    library: str
    detail: str
    where: str
    share: float
    is_users: bool  # the line


@dataclass(frozen=True)
class CostlyLine:
    """A line and the time that it takes."""

    place: Place
    share: float  # of the time that it takes to supply a batch
    waiting: float | None  # the part of that in which its thread needed no core; None where that is unknown

    def __str__(self) -> str:
        words = f"{self.share:.0%} {self.place.what}, {self.place.where}"
        if self.waiting is None:
            return words
        if self.waiting <= _MINOR_SHARE:
            return f"{words} (computing)"
        if self.waiting >= 1 - _MINOR_SHARE:
            return f"{words} (waiting)"
        return f"{words} ({1 - self.waiting:.0%} computing, {self.waiting:.0%} waiting)"
