"""Seeds that keep workers, ranks and epochs from sharing random draws."""

import hashlib
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils.data._utils.worker import _generate_state

from autotune.dataset.generators import Generator, marks, moved
from autotune.loading.counters import Loaded

_REMEMBERED_EPOCHS = 256
# By base seed, for all loaders: a remade one, or a twin, may have the same.
_first_states: dict[int, dict[str, int]] = {}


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
    return int(named) if named.isdecimal() else 0


def mixed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


@dataclass(frozen=True)
class EpochSeed:
    base: int  # torch's own draw
    rank: int = 0
    salts: dict[str, int] = field(default_factory=dict)  # by generator

    def seed(self, generator: Generator, *place: object) -> None:
        generator.seed(mixed(self.base, self.rank, generator.name, self.salts.get(generator.name), *place))

    def seed_like_torch(self, worker: int) -> None:
        random.seed(self.base + worker)
        torch.manual_seed(self.base + worker)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(_generate_state(self.base, worker))


def seed_for_the_trainer(base: int, shared: list[Generator], private: list[Generator]) -> EpochSeed:
    """For a loader that draws in the trainer, where `shared` and `private` would go on from their states.

    A script that resets only torch's seed gets the same `base` every epoch. Its other draws must still move on,
    unless it resets those too.
    """
    states = {one.name: mixed(one.mark()) for one in shared}
    first = _first_states.setdefault(base, states)
    if len(_first_states) > _REMEMBERED_EPOCHS:
        del _first_states[next(iter(_first_states))]
    salts = {name: state for name, state in states.items() if state != first.get(name, state)}
    return EpochSeed(base, rank(), salts | {one.name: mixed(one.mark()) for one in private})


def load_noting_draws(load: Callable[[], Loaded], generators: list[Generator]) -> Loaded:
    before = marks(generators)
    loaded = load()
    loaded.drew = moved(generators, before)
    return loaded
