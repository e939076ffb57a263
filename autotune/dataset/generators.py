"""The random generators that loading can draw from: Python's, NumPy's and torch's, global or held by the dataset."""

import contextlib
import ctypes
import pickle
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from autotune.dataset.contents import walk
from autotune.dataset.fetching import Fetching
from autotune.findings.finding import NAMESAKE

_TWISTER_BYTES = 624 * 4 + 4  # its words and its position


@dataclass(frozen=True)
class Generator:
    """A random generator of any library, behind one interface."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    seed: Callable[[int], Any]
    draw: Callable[[], Any]
    # The state as bytes that any draw changes, and the way back. They take a microsecond or two, where `get` and
    # `put` take up to 100, but may leave out a normal deviate that is kept for the next call.
    mark: Callable[[], bytes]
    rewind: Callable[[bytes], Any]
    # Whether a mark is of a state that nothing has drawn from since it was seeded, where that shows.
    is_just_seeded: Callable[[bytes], bool] = lambda mark: False


def global_generators() -> list[Generator]:
    found = [_PYTHONS, TORCHS]
    if numpy := sys.modules.get("numpy"):
        found.append(_of_numpy("NumPy's global generator", numpy.random.mtrand._rand))
    return found


def private_generators(fetching: Fetching) -> list[Generator]:
    found: list[Generator] = []
    for path, value in walk(fetching):
        if not is_global(value) and (generator := generator_in(path, value)):
            add_apart(generator, found)
    return found


def add_apart(generator: Generator, others: list[Generator]) -> None:
    """Seeds go by the name, and the results of one cache, or the members of a set, share a path."""
    namesakes = sum(one.name.rstrip(NAMESAKE) == generator.name for one in others)
    others.append(replace(generator, name=generator.name + namesakes * NAMESAKE))


def all_generators(fetching: Fetching) -> list[Generator]:
    return global_generators() + private_generators(fetching)


def is_global(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return (
        value is random._inst
        or value is torch.default_generator
        or (numpy is not None and value is numpy.random.mtrand._rand)
    )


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
    return Generator(
        name, generator.getstate, generator.setstate, generator.seed, generator.random, *raw, _is_new_pythons
    )


def _of_torch(name: str, generator: torch.Generator) -> Generator:
    def mark() -> bytes:
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())

    def rewind(marked: bytes) -> None:
        generator.set_state(torch.frombuffer(bytearray(marked), dtype=torch.uint8))

    draw = partial(torch.rand, 1, generator=generator, device=generator.device)
    return Generator(
        name, generator.get_state, generator.set_state, generator.manual_seed, draw, mark, rewind, _is_new_torchs
    )


def _of_numpy(name: str, generator: Any) -> Generator:
    bits = generator._bit_generator
    get, put = partial(getattr, bits, "state"), partial(setattr, bits, "state")
    raw = (lambda: pickle.dumps(get())), (lambda marked: put(pickle.loads(marked)))
    is_twister = type(bits).__name__ == "MT19937"
    if is_twister:
        raw = _raw(bits.ctypes.state_address, _TWISTER_BYTES)
    if is_twister and hasattr(generator, "set_state"):
        ways = generator.get_state, generator.set_state, lambda seed: generator.seed(seed % 2**32), generator.random
        return Generator(name, *ways, *raw, _is_new_numpys)
    return Generator(name, get, put, lambda seed: put(type(bits)(seed).state), generator.random, *raw)


def _is_new_pythons(mark: bytes) -> bool:
    return struct.unpack_from("iI", mark) == (624, 0x80000000)


def _is_new_numpys(mark: bytes) -> bool:
    first, second = struct.unpack_from("II", mark)
    return bool(second == (1812433253 * (first ^ first >> 30) + 1) % 2**32)  # the twister's own way to spread a seed


def _is_new_torchs(mark: bytes) -> bool:
    return len(mark) > 24 and struct.unpack_from("iiQ", mark, 8) == (1, 1, 0)  # words left, seeded, next word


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
