"""Seeds that keep workers, ranks and epochs from sharing random draws."""

import hashlib
import os
import random
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils.data._utils.worker import _generate_state

from autotune.dataset.generators import Generator, marks, moved
from autotune.loading.counters import Loaded


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch makes for each new iterator."""
    device = generator.device if generator else None
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator).item())


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int:
    if has_ranks():
        return torch.distributed.get_rank()
    named = os.environ.get("RANK", "")
    if not named.isdecimal():
        return 0
    return int(named)


def mixed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


@dataclass(frozen=True)
class EpochSeed:
    """What the seeds of one epoch's workers follow from."""

    base: int  # torch's own draw
    salts: dict[str, int] = field(default_factory=dict)  # by generator, in place of that

    def seed(self, generator: Generator, *place: object) -> None:
        generator.seed(mixed(self.salts.get(generator.name, self.base), generator.name, *place))

    def seed_like_torch(self, worker: int) -> None:
        random.seed(self.base + worker)
        torch.manual_seed(self.base + worker)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(_generate_state(self.base, worker))


def load_noting_draws(load: Callable[[], Loaded], generators: list[Generator]) -> Loaded:
    before = marks(generators)
    loaded = load()
    note_draws(loaded, generators, before)
    return loaded


def note_draws(loaded: Loaded, generators: list[Generator], before: list[bytes]) -> None:
    drew = moved(generators, before)
    loaded.drew |= drew
    if drew and loaded.number == 0:
        loaded.last_states = zlib.crc32(b"".join(marks(one for one in generators if one.name in drew)))
