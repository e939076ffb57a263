"""How one kind of finding is worded, and what it rules out."""

from typing import Literal, NamedTuple

# Which settings a finding rules out in a search, besides the one that it was found on.
Scope = Literal[
    "ahead",
    "processes",
    "this_many",
    "persistence",
    "stock_workers",
    "pooled",
    "any_thread",
    "queue",
    "cache",
    "pinning",
    "setting",
]


class Kind(NamedTuple):
    """Templates for `str.format`. Also, `{name:size}` shows bytes, and `{name:?text}` shows text if name is true."""

    cause: str
    fix: str
    scope: Scope = "setting"
    undecided: bool = False  # could not be verified, as opposed to shown wrong


def unverified(why: str, fix: str, scope: Scope) -> Kind:
    return Kind(f"could not verify it: {why}", fix, scope, undecided=True)


MORE_RAM = "Free RAM, or raise --ram-budget."
RESEED = "Draw from torch's, NumPy's or Python's global generator, or seed yours from get_worker_info().seed."
NEEDS_NONE = "`autotune run -- COMMAND` tunes the real job as it trains, and launches it only once."
