"""Taking the randomness out of loading, so that augmentation neither hides a fault nor looks like one."""

import contextlib
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autotune.dataset.contents import walk
from autotune.loading.recipe import Fetching


@dataclass(frozen=True)
class Dice:
    """One random generator, of whichever library."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    seed: Callable[[int], Any]

    def fingerprint(self) -> str:
        state = self.get()
        content = bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state)
        return hashlib.blake2b(content, digest_size=8).hexdigest()


def global_dice() -> list[Dice]:
    found = [
        Dice("Python's global generator", random.getstate, random.setstate, random.seed),
        _dice("torch's global generator", torch.default_generator),
    ]
    if numpy := sys.modules.get("numpy"):
        found.append(
            Dice("NumPy's global generator", numpy.random.get_state, numpy.random.set_state, numpy.random.seed)
        )
    return [dice for dice in found if dice]


def private_dice(fetching: Fetching) -> list[Dice]:
    return [dice for path, value in walk(fetching) if (dice := _dice(path, value))]


def _dice(name: str, value: Any) -> Dice | None:
    if isinstance(value, torch.Generator):
        return Dice(name, value.get_state, value.set_state, value.manual_seed)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Dice(name, value.getstate, value.setstate, value.seed)
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.random.RandomState):
            return Dice(name, partial(value.get_state, legacy=False), value.set_state, value.seed)
        if isinstance(value, numpy.random.Generator):
            bits = value.bit_generator
            put = partial(setattr, bits, "state")
            return Dice(name, lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    return None


def seed_all(dice: list[Dice], seed: int) -> None:
    for one in dice:
        one.seed(seed)


@contextlib.contextmanager
def states_kept(dice: list[Dice]) -> Iterator[None]:
    states = [one.get() for one in dice]
    try:
        yield
    finally:
        for one, state in zip(dice, states, strict=True):
            one.put(state)


@contextlib.contextmanager
def entropy_seeded() -> Iterator[None]:
    """Make an unseeded `numpy.random.default_rng()`, common inside __getitem__, follow the global generator."""
    numpy = sys.modules.get("numpy")
    if numpy is None:
        yield
        return
    real = numpy.random.default_rng
    numpy.random.default_rng = lambda seed=None: real(random.getrandbits(64) if seed is None else seed)
    try:
        yield
    finally:
        numpy.random.default_rng = real
