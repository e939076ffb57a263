"""A wrapped and a stock loader, put through the same random actions. SEQUENCES and SEED make the run longer."""

import contextlib
import copy
import os
import pickle
import random
import warnings

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from autotune import Profile, wrap
from tests.datasets import LARGE, seed_everything

SEQUENCES, SEED = int(os.environ.get("SEQUENCES", 25)), int(os.environ.get("SEED", 0))
SIZE = 11
END = "end"


class Labelled(Dataset):
    def __init__(self, draws):
        self.draws = draws
        self.labels = np.zeros(SIZE)
        self.rows = [{"weight": 0} for _ in range(100)]
        self.offset = torch.zeros(1)
        self.level = 0
        self.dealt = 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        value = self.labels[index] + self.rows[90 + index % 10]["weight"] + self.offset.item() + self.level
        ways = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(1, dtype=float).item()}
        drawn = torch.tensor([ways[name]() for name in self.draws], dtype=float)
        return {"index": index, "values": torch.full((LARGE,), value), "dealt": self.dealt, "drawn": drawn}


EDITS = {
    "one label": lambda data: data.labels.__setitem__(3, data.labels[3] + 1),
    "new labels": lambda data: setattr(data, "labels", data.labels + 1),
    "one row": lambda data: data.rows[97].update(weight=data.rows[97]["weight"] + 1),
    "tensor.data": lambda data: data.offset.data.add_(1),
    "attribute": lambda data: setattr(data, "level", data.level + 1),
}


def negating(samples):
    batch = default_collate(samples)
    return batch | {"values": -batch["values"]}


def deal(worker):
    """Running it twice on one copy of the dataset would show."""
    get_worker_info().dataset.dealt += 1 + worker


class Refilling:
    """A batch sampler that fills one list again."""

    def __iter__(self):
        batch = [0, 0]
        for index in range(8):
            batch[:] = index, SIZE - 1 - index
            yield batch


class World:
    """One loader, with global generators of its own."""

    def __init__(self, make):
        seed_everything()
        self.loader, self.iterators, self.kept = make(), [], []
        self._save()

    def _save(self):
        self.states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def do(self, action):
        for put, state in zip((random.setstate, np.random.set_state, torch.set_rng_state), self.states, strict=True):
            put(state)
        try:
            return action(self)
        finally:
            self._save()


class Pair(RuleBasedStateMachine):
    methods = ("fork",)

    @initialize(data=st.data())
    def set_up(self, data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        own_workers, workers = pick(0, 0, 1, 2), pick(2, 1, 0)
        own = {"num_workers": own_workers, "persistent_workers": bool(own_workers) and pick(False, True)}
        settings = {"num_workers": workers, "persistent_workers": bool(workers) and pick(True, False)}
        settings["prefetch_factor"] = pick(2, 1, 3) if workers else None
        extras = pick({}, {"collation_queue_size": 2}, {"worker_kind": "thread"}, {"cache_ram_gb": 0.01}, None)
        method = pick(*self.methods)
        profile = Profile(loader=settings, pipeline=extras, options={"start_method": method})
        processes = 0 if extras == {"worker_kind": "thread"} else workers
        is_inline = not workers and extras != {"collation_queue_size": 2}

        # The documented limits of what stays the same.
        keeps_copies = own["persistent_workers"] and settings["persistent_workers"] and processes
        self.same_draws = processes == own_workers and (processes or is_inline)
        self.same_draws &= not own["persistent_workers"] or bool(keeps_copies and settings["prefetch_factor"] == 2)
        self.same_draws &= bool(processes or not workers)
        same_side = bool(processes) == bool(own_workers) and (processes or is_inline)
        draws = pick((), ("python", "numpy", "torch") if same_side else ("python", "numpy"))
        self.may_edit = not own["persistent_workers"] or keeps_copies
        # Torch shares a tensor with the workers that it spawns, so what they see of an edit is a matter of timing.
        self.shares_tensors = own_workers and method != "fork"
        self.may_edit_midway = processes or not own_workers
        self.own_workers, self.is_persistent = own_workers, own["persistent_workers"]
        order = pick("shuffle", "generator", "in order", "refilling" if not own_workers else "shuffle")
        # A thread that is still loading would race this test's own swapping of the generators.
        self.draws_are_new, self.drawn = bool(processes or is_inline), []
        init = pick(None, deal) if processes == own_workers else None

        def make():
            batching = {"batch_size": 3, "shuffle": order != "in order"}
            return DataLoader(
                Labelled(draws),
                **({"batch_sampler": Refilling()} if order == "refilling" else batching),
                generator=torch.Generator().manual_seed(5) if order == "generator" else None,
                worker_init_fn=init if extras != {"cache_ram_gb": 0.01} else None,
                multiprocessing_context=method if own_workers else None,
                **own,
            )

        self.stock, self.ours = World(make), World(lambda: wrap(make(), profile))

    def both(self, action):
        expected, got = self.stock.do(action), self.ours.do(action)
        self.compare(got, expected)
        return got

    def compare(self, got, expected):
        if isinstance(expected, list | tuple):
            assert len(got) == len(expected)
            for mine, theirs in zip(got, expected, strict=True):
                self.compare(mine, theirs)
        elif isinstance(expected, dict):
            for key in ("index", "values", "dealt", *["drawn"] * bool(self.same_draws)):
                assert torch.equal(got[key], expected[key]), key
            self.drawn += got["drawn"].flatten().tolist()
            assert not self.draws_are_new or len(set(self.drawn)) == len(self.drawn)
        else:
            assert got == expected

    @rule()
    def epoch(self):
        self.both(lambda world: list(world.loader))

    @rule()
    def peek(self):
        self.both(lambda world: next(iter(world.loader)))

    @rule()
    def zip_with_itself(self):
        self.both(lambda world: list(zip(world.loader, world.loader, strict=False)))

    @precondition(lambda self: len(self.ours.iterators) < 2)
    @rule()
    def start(self):
        self.both(lambda world: world.iterators.append(iter(world.loader)))

    @precondition(lambda self: self.ours.iterators)
    @rule(which=st.sampled_from([0, -1]), count=st.integers(1, 3))
    def advance_and_keep_views(self, which, count):
        def advance(world):
            batches = [next(world.iterators[which], END) for _ in range(count)]
            world.kept += [batch["values"][-1, -9:].numpy() for batch in batches if batch is not END]
            return batches

        self.both(advance)

    @precondition(lambda self: self.ours.iterators)
    @rule()
    def break_out(self):
        self.both(lambda world: world.iterators.__delitem__(0))

    @precondition(lambda self: self.may_edit and (self.may_edit_midway or not self.ours.iterators))
    @rule(name=st.sampled_from(sorted(EDITS)))
    def edit_the_dataset(self, name):
        if not (self.shares_tensors and name == "tensor.data"):
            self.both(lambda world: EDITS[name](world.loader.dataset) is NotImplemented)

    @rule(collate=st.sampled_from([negating, default_collate]))
    def swap_the_collate_function(self, collate):
        self.both(lambda world: setattr(world.loader, "collate_fn", collate))

    @rule(seed=st.integers(10, 11))
    def swap_the_generator(self, seed):
        self.draws_are_new &= not self.own_workers
        self.both(lambda world: setattr(world.loader, "generator", torch.Generator().manual_seed(seed)))

    @precondition(lambda self: not self.is_persistent)
    @rule(way=st.sampled_from([copy.deepcopy, copy.copy, lambda loader: pickle.loads(pickle.dumps(loader))]))
    def go_on_with_a_copy(self, way):
        self.draws_are_new &= self.ours.loader.generator is None
        self.both(lambda world: setattr(world, "loader", way(world.loader)))

    @precondition(lambda self: self.ours.iterators and hasattr(self.ours.iterators[0], "_feed"))
    @rule()
    def kill_a_worker(self):
        feed = self.ours.iterators[0]._feed
        workers = getattr(feed._guessers or feed._own, "_workers", None)
        if not (workers and workers.active):
            return
        workers.active[0].process.kill()
        workers.active[0].process.join()
        if not self.own_workers:  # the user's loader has none to lose, so nothing may show
            self.draws_are_new &= "torch" not in self.ours.loader.dataset.draws
            return
        # Otherwise the epoch fails as under torch, or had all it needed. The script tries again.
        self.same_draws &= not self.is_persistent
        self.may_edit &= not self.is_persistent
        with contextlib.suppress(RuntimeError):
            self.ours.do(lambda world: list(world.iterators[0]))
        self.stock.do(lambda world: list(world.iterators[0]))
        for world in (self.stock, self.ours):
            world.iterators.clear()
            world.loader._iterator = None
            for generator in (world.loader.generator, getattr(world.loader.sampler, "generator", None)):
                generator and generator.manual_seed(99)
        self.draws_are_new &= self.ours.loader.generator is None

    @rule()
    def train(self):
        self.both(lambda world: torch.rand(1).item())

    def teardown(self):
        if hasattr(self, "ours"):
            assert [view.tolist() for view in self.ours.kept] == [view.tolist() for view in self.stock.kept]
            del self.ours, self.stock


class NotForked(Pair):
    methods = ("forkserver",)


class Spawned(Pair):
    methods = ("spawn",)


@pytest.mark.parametrize(
    ("machine", "share", "steps"),
    [(Pair, 0.88, 10), (NotForked, 0.118, 8), (Spawned, 0.002, 3)],
    ids=lambda one: getattr(one, "methods", [""])[0],
)
def test_a_wrapped_loader_agrees_with_the_users_own(machine, share, steps):
    settings = hypothesis.settings(
        max_examples=max(1, round(share * SEQUENCES)),
        stateful_step_count=steps,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_state_machine_as_test(hypothesis.seed(SEED)(type(machine.__name__, (machine,), {})), settings=settings)
