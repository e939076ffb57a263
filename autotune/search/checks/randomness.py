"""Taking the randomness out of loading, so that augmentation neither hides a fault nor looks like one."""

import contextlib
import random
import sys
from collections.abc import Iterator

from autotune.dataset.generators import Generator


def seed_all(generators: list[Generator], seed: int) -> None:
    for one in generators:
        one.seed(seed)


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
