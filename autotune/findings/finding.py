"""A finding. Code passes and tests its kind; only the tables in this folder have words."""

import string
from dataclasses import dataclass
from typing import Any

from autotune.findings import cache, costs, job, settings, streams
from autotune.findings.kind import Scope
from autotune.units import format_size

KINDS = cache.KINDS | costs.KINDS | job.KINDS | settings.KINDS | streams.KINDS
# Tells apart two things that have the same path. Users never see it.
NAMESAKE = "\0"


@dataclass(frozen=True, init=False)
class Finding:
    """A kind from `KINDS`, with the hashable details that its templates name."""

    kind: str
    scope: Scope
    details: tuple[tuple[str, Any], ...]

    def __init__(self, kind: str, scope: Scope | None = None, **details: Any) -> None:
        usual_scope = KINDS[kind].scope
        vars(self).update(kind=kind, scope=scope or usual_scope, details=tuple(sorted(details.items())))

    @property
    def cause(self) -> str:
        return _Wording().format(KINDS[self.kind].cause, **dict(self.details))

    @property
    def fix(self) -> str:
        return _Wording().format(KINDS[self.kind].fix, **dict(self.details))

    @property
    def undecided(self) -> bool:
        return KINDS[self.kind].undecided

    @property
    def topic(self) -> tuple[str, ...]:
        """The same for findings that differ only in their figures."""
        return self.kind, *(value for _, value in self.details if isinstance(value, str))

    def detail(self, name: str, default: Any = None) -> Any:
        return dict(self.details).get(name, default)

    def scoped(self, scope: Scope) -> "Finding":
        return Finding(self.kind, scope, **dict(self.details))

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class _Wording(string.Formatter):
    """A formatter that also knows `{x:size}`, and `{x:?text}` for text that shows only if x does."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("?"):
            if not value:
                return ""
            return format_spec[1:]
        if format_spec == "size":
            return format_size(value)
        return format(value, format_spec).replace(NAMESAKE, "")
