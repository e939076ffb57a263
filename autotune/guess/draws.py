"""Random draws that do not depend on where a batch is loaded. Those that were equal stay so, and the others differ."""

import ctypes
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.dataset.contents import Opaque
from autotune.dataset.generators import Generator, global_generators, marks, states_kept
from autotune.loading.counters import Loaded
from autotune.loading.seeding import load_noting_draws, mixed, note_draws

Seeds = dict[str, int | None]  # by generator. None leaves it in the state that it has

_REMEMBERED_STATES = 4096
_PROBE_SEED = 20_240_229


class _Chain(NamedTuple):
    """The seeds of consecutive batches, which all follow from one state of a generator."""

    root: int
    first_batch: int

    def place(self, number: int) -> tuple[int, int]:
        return self.root, number - self.first_batch

    def seed(self, number: int) -> int:
        return mixed(*self.place(number))


class _Start(NamedTuple):
    """Where a generator stands as a batch is asked for."""

    state: int
    chain: _Chain | None


# For all loaders: what the plain run draws from one state, it draws again from the same. By the state's hash and
# the generator's name, the root and the place in its chain. Then all of those, and the states that a batch drew
# from as they were.
_seeded_at: dict[int, dict[str, tuple[int, int]]] = {}
_seeds_taken: set[tuple[int, int]] = set()
_unseeded_at: set[int] = set()


class TrainerDraws:
    """For one epoch of a loader without workers, whose plain run draws from the trainer's generators.

    A batch gets seeds, and each generator that it drew from then moves on by one draw. The seeds start from the
    generator's state at the epoch's first draw, and again wherever the loop seeds it or puts an earlier state back.
    A generator that loading was not known to use gives the plain run's own draws, once.
    """

    def __init__(self, generators: list[Generator]) -> None:
        self.generators = generators
        self._chains: dict[str, _Chain] = {}
        self._starts: dict[str, _Start] = {}
        self._number = 0

    def begin(self, number: int, known: set[str]) -> Seeds:
        """Return the seeds of the batch that is due now."""
        self._number = number
        self._starts = {one.name: self._start_of(one) for one in self.generators if one.name in known}
        return self.expected(number)

    def _start_of(self, generator: Generator) -> _Start:
        mark = generator.mark()
        if (state := hash(mark)) in _unseeded_at:
            return _Start(state, None)
        if earlier := self._earlier_place(generator.name, state):
            return _Start(state, _Chain(earlier[0], self._number - earlier[1]))
        chain = self._chains.get(generator.name) or _Chain(mixed(mark), 0)
        if generator.is_just_seeded(mark) or chain.place(self._number) in _seeds_taken:
            chain = _Chain(mixed(mark), self._number)
        return _Start(state, chain)

    def _earlier_place(self, name: str, state: int) -> tuple[int, int] | None:
        """A dataset's generators that were seeded alike pass the same states, each at its own pace."""
        places = _seeded_at.get(state, {})
        if name in places or not places:
            return places.get(name)
        twins = {one.name for one in self.generators} - {one.name for one in global_generators()}
        return next((place for other, place in places.items() if not {name, other} <= twins), None)

    def expected(self, number: int) -> Seeds:
        """Return those of a later batch, unless the loop intervenes."""
        return {name: start.chain and start.chain.seed(number) for name, start in self._starts.items()}

    def load(self, load: Callable[[], Loaded]) -> Loaded:
        """Load the batch that is due, in the trainer."""
        seeds = {name: seed for name, seed in self.expected(self._number).items() if seed is not None}
        seeded = [one for one in self.generators if one.name in seeds]
        others = [one for one in self.generators if one.name not in seeds]
        before = marks(others)
        if seeded:
            with states_kept(seeded):
                loaded = load_seeded(load, seeded, seeds)
            self.move_on(loaded.drew)
        else:
            loaded = load()
        if marks(others) != before:
            note_draws(loaded, others, before)
            for one, mark in zip(others, before, strict=True):
                if one.name in loaded.drew and len(_unseeded_at) < _REMEMBERED_STATES:
                    _unseeded_at.add(hash(mark))
                    self._chains.pop(one.name, None)
        return loaded

    def move_on(self, drew: frozenset[str]) -> None:
        """The batch that was due has drawn from these, under its seeds."""
        for one in self.generators:
            if one.name in drew and (chain := self._starts[one.name].chain):
                self._chains[one.name] = chain
                _seeded_at.setdefault(self._starts[one.name].state, {})[one.name] = chain.place(self._number)
                _seeds_taken.add(chain.place(self._number))
                one.draw()
        while len(_seeded_at) > _REMEMBERED_STATES:
            _seeds_taken.difference_update(_seeded_at.pop(next(iter(_seeded_at))).values())


class WorkerDraws:
    """For one of the user's own workers, or a stand-in for it. Seeds follow from what `worker_init_fn` left."""

    def __init__(self, generators: list[Generator]) -> None:
        self._roots: dict[str, int] = {}
        self.start_from(generators)

    def start_from(self, generators: list[Generator]) -> None:
        self._roots |= {one.name: mixed(one.mark()) for one in generators}

    def seeds(self, turn: tuple[int, int]) -> Seeds:
        """`turn` is the count of epochs that this worker has lived through, and of its batches in this one."""
        return {name: mixed(root, *turn) for name, root in self._roots.items()}


def load_seeded(load: Callable[[], Loaded], generators: list[Generator], seeds: Any) -> Loaded:
    for one in generators:
        if (seed := seeds.get(one.name)) is not None:
            one.seed(seed)
    return load_noting_draws(load, generators)


@dataclass
class _Probe(Opaque):
    """A generator whose state cannot be read. It is seeded before a batch, and must then give its first number."""

    name: str
    seed: Callable[[int], Any]
    draw: Callable[[], int]
    was_used: bool = False
    was_seeded: bool = False  # by the batch itself, whose draws from then on depend on nothing earlier

    def __post_init__(self) -> None:
        self.seed(_PROBE_SEED)
        self._first = self.draw()
        self.seed(_PROBE_SEED)

    def look(self) -> None:
        self.was_used |= not self.was_seeded and self.draw() != self._first

    def seed_for_the_batch(self, seed: int) -> None:
        self.look()
        self.was_seeded = True
        self.seed(seed)


class NativeGenerators:
    """Those of OpenCV and C, from which a guess may not draw."""

    def __init__(self, *, is_alone: bool, may_seed: bool = False) -> None:
        """In a thread of the trainer, only those that each thread has for itself may be touched."""
        self._probes = _c_probes() if is_alone and sys.platform != "win32" else []
        cv2: Any = sys.modules.get("cv2")
        if not hasattr(cv2, "setRNGSeed"):
            return
        earlier = getattr(cv2.setRNGSeed, "__self__", None)  # in a warm worker
        seed = earlier.seed if isinstance(earlier, _Probe) else cv2.setRNGSeed
        self._probes.append(probe := _Probe("OpenCV's generator", seed, functools.partial(_draw_with_opencv, cv2)))
        if is_alone:
            cv2.setRNGSeed = probe.seed_for_the_batch if may_seed else seed

    def drawn_from(self) -> str | None:
        """Return one that has been used since the last call."""
        used = None
        for probe in self._probes:
            probe.look()
            if probe.was_used:
                used = probe.name
            probe.was_used = probe.was_seeded = False
            probe.seed(_PROBE_SEED)
        return used


def _draw_with_opencv(cv2: Any) -> int:
    return int(cv2.randu(sys.modules["numpy"].zeros(1, "int32"), 0, 2**30)[0])


def _c_probes() -> list[_Probe]:
    return [_Probe("C's rand", _libc().srand, _libc().rand), _Probe("C's drand48", _libc().srand48, _libc().lrand48)]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
