"""Whether a target was met. One that was measured in part is never called met."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    target: str
    measured: str = ""
    holds: bool | None = None  # None when nothing was measured
    lacking: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        if self.holds is None:
            return "not measured"
        if self.lacking:
            return f"incomplete, {'holds' if self.holds else 'fails'} so far; lacks {', '.join(self.lacking)}"
        return "met" if self.holds else "**missed**"


def absent(wanted: Iterable[str], found: Iterable[str]) -> tuple[str, ...]:
    present = set(found)
    return tuple(name for name in wanted if name not in present)
