"""Seeds that keep workers, ranks and epochs from sharing random draws."""

import hashlib
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils.data._utils.worker import _generate_state

from autotune.dataset.generators import Generator, marks, moved, states_kept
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


def load_seeded(load: Callable[[], Loaded], generators: list[Generator], seed: EpochSeed, number: int) -> Loaded:
    for one in generators:
        seed.seed(one, number)
    return load_noting_draws(load, generators)


def load_noting_draws(load: Callable[[], Loaded], generators: list[Generator]) -> Loaded:
    before = marks(generators)
    loaded = load()
    loaded.drew = moved(generators, before)
    return loaded


def load_apart(
    load: Callable[[], Loaded], generators: list[Generator], likely: set[str], seed: EpochSeed, number: int
) -> Loaded:
    """As `load_seeded`, in the trainer, whose own draws go on as if nothing had been loaded.

    Keeping all generators takes a quarter of a millisecond, so only the `likely` ones are seeded. A batch that
    draws from another is loaded again.
    """
    others = [one for one in generators if one.name not in likely] if likely else generators
    before = marks(others)
    if likely:
        with states_kept(seeded := [one for one in generators if one.name in likely]):
            loaded = load_seeded(load, seeded, seed, number)
    else:
        loaded = load()
    if marks(others) == before:
        return loaded
    for one, mark in zip(others, before, strict=True):
        one.rewind(mark)
    with states_kept(generators):
        return load_seeded(load, generators, seed, number)
