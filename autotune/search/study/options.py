"""What the user allows the search."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune.tuning.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices of one search that do not concern its launches."""

    budget_seconds: float | None = None
    seed: int = 0
    pin_memory: str = "auto"
    threads: bool = False
    cache: bool = False
    # Set by --for: what that trainer would really run when asked for a stock setting.
    constrain: Callable[[Settings], Settings] | None = None
    suggested: Settings | None = None
    proposers: tuple[str, ...] = ("policy", "optuna")  # the benchmark runs each alone too
