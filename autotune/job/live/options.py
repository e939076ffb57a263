"""What `autotune run` tells the job."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the command line tells the job."""

    began: float  # this process, by the wall clock
    command_began: float = 0
    state_folder: str
    start_seconds: float = 0  # that autotune added to the job's start
    exact: bool = False
    watch: bool = False
    fresh: bool = False
    threads: bool = False
    cache: bool = False
    pin_memory: str = "auto"
    ram_budget_bytes: int | None = None
    out: str | None = None
    machine: dict[str, Any] = field(default_factory=dict)  # for `out`
