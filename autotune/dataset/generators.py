"""The random generators that loading can draw from: Python's, NumPy's and torch's, global or held by the dataset."""

import contextlib
import ctypes
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import Sampler

from autotune.dataset.contents import names_used, reach, walk
from autotune.dataset.fetching import Fetching

_DRAWING = {
    "bernoulli",
    "choice",
    "choices",
    "dropout",
    "gauss",
    "multinomial",
    "normal",
    "sample",
    "shuffle",
    "uniform",
}
_TWISTER_BYTES = 624 * 4 + 4  # its words and its position


@dataclass(frozen=True)
class Generator:
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    seed: Callable[[int], Any]
    draw: Callable[[], Any]
    # The state as bytes that any draw changes, and the way back. They take a microsecond or two, where `get` and
    # `put` take up to 100, but may leave out a normal deviate that is kept for the next call.
    mark: Callable[[], bytes]
    rewind: Callable[[bytes], Any]


def global_generators() -> list[Generator]:
    found = [_PYTHONS, TORCHS]
    if numpy := sys.modules.get("numpy"):
        found.append(_of_numpy("NumPy's global generator", numpy.random.mtrand._rand))
    return found


def private_generators(fetching: Fetching) -> list[Generator]:
    numpy = sys.modules.get("numpy")
    shared = (random._inst, torch.default_generator, numpy and numpy.random.mtrand._rand)
    held = ((path, value) for path, value in walk(fetching) if not any(value is one for one in shared))
    return [generator for path, value in held if (generator := generator_in(path, value))]


def all_generators(fetching: Fetching) -> list[Generator]:
    return global_generators() + private_generators(fetching)


def could_draw(fetching: Fetching) -> bool:
    """Whether its code so much as mentions random numbers, as when a broken sample is swapped for another."""
    codes = (value for _, value in reach(fetching.roots, (Sampler,)) if type(value) is types.CodeType)
    names = {name.lower().strip("_") for code in codes for name in names_used(code)}
    return bool(names & _DRAWING or any("rand" in name for name in names) or private_generators(fetching))


def generator_in(name: str, value: Any) -> Generator | None:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, torch.Generator):
        return _of_torch(name, value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _of_python(name, value)
    if numpy and issubclass(kind, numpy.random.RandomState | numpy.random.Generator):
        return _of_numpy(name, value)
    return None


def _of_python(name: str, generator: random.Random) -> Generator:
    # The C structure holds nothing but the twister.
    raw = _raw(id(generator) + object.__basicsize__, _TWISTER_BYTES)
    return Generator(name, generator.getstate, generator.setstate, generator.seed, generator.random, *raw)


def _of_torch(name: str, generator: torch.Generator) -> Generator:
    def mark() -> bytes:
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())

    def rewind(marked: bytes) -> None:
        generator.set_state(torch.frombuffer(bytearray(marked), dtype=torch.uint8))

    draw = partial(torch.rand, 1, generator=generator, device=generator.device)
    return Generator(name, generator.get_state, generator.set_state, generator.manual_seed, draw, mark, rewind)


def _of_numpy(name: str, generator: Any) -> Generator:
    bits = generator._bit_generator
    get, put = partial(getattr, bits, "state"), partial(setattr, bits, "state")
    raw = (lambda: pickle.dumps(get())), (lambda marked: put(pickle.loads(marked)))
    is_twister = type(bits).__name__ == "MT19937"
    if is_twister:
        raw = _raw(bits.ctypes.state_address, _TWISTER_BYTES)
    if is_twister and hasattr(generator, "set_state"):
        return Generator(
            name, generator.get_state, generator.set_state, lambda n: generator.seed(n % 2**32), generator.random, *raw
        )
    return Generator(name, get, put, lambda seed: put(type(bits)(seed).state), generator.random, *raw)


def _raw(address: int, size: int) -> tuple[Callable[[], bytes], Callable[[bytes], Any]]:
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return memory.tobytes, lambda marked: ctypes.memmove(address, marked, size)


_PYTHONS = _of_python("Python's global generator", random._inst)
TORCHS = _of_torch("torch's global generator", torch.default_generator)


def marks(generators: Iterable[Generator]) -> list[bytes]:
    return [generator.mark() for generator in generators]


def moved(generators: list[Generator], before: list[bytes]) -> frozenset[str]:
    return frozenset(one.name for one, mark in zip(generators, before, strict=True) if one.mark() != mark)


@contextlib.contextmanager
def states_kept(generators: list[Generator]) -> Iterator[None]:
    states = [one.get() for one in generators]
    try:
        yield
    finally:
        for one, state in zip(generators, states, strict=True):
            one.put(state)
