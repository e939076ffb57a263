"""Checking a stream: workers may reorder its samples, but must neither repeat nor lose any."""

import math
import os
from itertools import combinations

from torch.utils.data import Sampler

from autotune.dataset.contents import held_iterator, own_methods
from autotune.dataset.digest import Digest
from autotune.dataset.generators import private_generators
from autotune.findings.finding import Finding
from autotune.search.checks import epochs
from autotune.search.checks.passes import LEAST_SAMPLES, Pass, PassReader
from autotune.search.checks.rehearsal import Stage, keeps_state, other_data
from autotune.tuning.settings import Settings

# Another worker count needs a whole epoch read. The user's own count only gets a look for plain faults.
WHOLE_STREAM_SECONDS, _GLANCE_SECONDS = 20.0, 0.7
# Of a pass that is read only to see what it leaves behind.
_STATE_SECONDS = 3.0
# A worker with two shards draws their last order again half of the time, so this many passes miss a shuffle 1 in 128.
_MOST_PASSES = 8


class StreamedCheck(PassReader):
    """The comparisons for a stream. Nothing sets its epoch in them, so what changes between passes is its own doing."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._fetching = stage.recipe.fetching
        self._starts: dict[Settings, list[Pass]] = {}
        self._wholes: dict[Settings, tuple[float, Pass]] = {}  # with the time that each was given
        self._with_count: dict[tuple[int, int], Pass] = {}
        self._repeated: set[Settings] = set()  # those that were run twice, to find the random fields
        self._random_fields: set[str] = set()
        self.epoch_batches: int | None = None
        self.unchecked: list[str] = []

    def check_alone(self, settings: Settings) -> Finding | None:
        """Return a plain fault in the user's own settings."""
        single = settings.updated(num_workers=1, persistent_workers=False)
        if not settings.processes or settings == single:
            return None
        veto = self._other_first_epoch(settings, single, _GLANCE_SECONDS)
        if veto and not veto.undecided and veto.kind not in ("too_few_shards", "other_epoch_length"):
            return veto
        if veto and veto.kind != "other_epoch_length":
            self.unchecked.append(f"Your own {settings.describe()}: {veto.cause}.")
        setter = epochs.epoch_setter(self._fetching)
        may_freeze = setter and settings.persistent_workers and self._follows_set_epoch(single)
        if may_freeze and not self._follows_set_epoch(settings):
            return Finding("frozen_epoch", change=setter)
        return None

    def compare(self, settings: Settings, reference: Settings) -> Finding | None:
        first = self._other_first_epoch(settings, reference, WHOLE_STREAM_SECONDS)
        return first or self._other_later_epochs(settings, reference)

    def _other_first_epoch(self, settings: Settings, reference: Settings, seconds: float) -> Finding | None:
        self._find_random_fields(reference)
        start = self._starts_under(settings)[0]
        if start.shared:
            return Finding("shared_handle", handle=start.shared[0])
        if start.bound:
            return Finding("bound_to_thread", handle=start.bound)
        if max(1, settings.processes) != max(1, reference.processes):
            return self._with_another_count(settings, start, reference, seconds)
        if self._start(start) != self._start(self._starts_under(reference)[0]):
            return other_data(settings)
        return None

    def _other_later_epochs(self, settings: Settings, reference: Settings) -> Finding | None:
        expected, changes = (self._changes(self._starts_under(one)) for one in (reference, settings))
        if keeps_state(settings) != keeps_state(reference):
            keeper = max(settings, reference, key=keeps_state)
            if self._changes(self._starts_under(keeper)) or self._has_counters(keeper):
                return Finding("stream_changes_itself")
            if changes != expected:
                return Finding("counts_its_epochs")
        if expected and not (changes or self._changes(self.read(settings, passes=_MOST_PASSES, seed_the_start=True))):
            return Finding("one_order")
        return None

    def _has_counters(self, settings: Settings) -> bool:
        """Return whether a pass leaves state behind, which may first show in the data many epochs later."""
        whole = self._whole(settings, _STATE_SECONDS)
        with self._stage.untouched():
            if self.own_counters or held_iterator({"dataset": self._fetching.dataset}, (Sampler,)):
                return True
        # A count at the end of a pass is not reached in a long stream.
        return not whole.ended and epochs.assigns_to_self(own_methods(type(self._fetching.dataset)).get("__iter__"))

    def _follows_set_epoch(self, settings: Settings) -> bool:
        return self._changes(self.read(settings, passes=2, seed_the_start=True, sets_epoch=True))

    def _starts_under(self, settings: Settings) -> list[Pass]:
        if settings not in self._starts:
            self._starts[settings] = self.read(settings, passes=2, seed_the_start=True)
        return self._starts[settings]

    def _find_random_fields(self, reference: Settings) -> None:
        if reference in self._repeated:
            return
        self._repeated.add(reference)
        start = self._starts_under(reference)[0]
        [again] = self.read(reference, passes=1, seed_the_start=True)
        for worker, samples in start.samples.items():
            for one, other in zip(samples, again.samples.get(worker, ()), strict=False):
                self._random_fields |= {name for name in one if one[name] != other.get(name)}

    def _whole(self, settings: Settings, seconds: float) -> Pass:
        """Return as much of the first pass as `seconds` allow."""
        given_seconds, whole = self._wholes.get(settings, (0, Pass()))
        if not whole.ended and given_seconds < seconds:
            # The start of a second pass shows what the first has left behind.
            whole = self.read(settings, passes=1 + keeps_state(settings), seconds=seconds)[0]
            self._wholes[settings] = seconds, whole
        if whole.ended and seconds != _GLANCE_SECONDS:
            self.epoch_batches = self._batches(whole)
        return whole

    def _with_another_count(
        self, settings: Settings, start: Pass, reference: Settings, seconds: float
    ) -> Finding | None:
        repeats = self._repeats_from_the_start(start)
        if repeats and not repeats.undecided:
            return repeats
        whole = self._whole(reference, seconds)
        # Repeats would make it longer, so one sample more than the reference is enough to tell.
        if (key := (settings.processes, whole.count)) not in self._with_count:
            most = whole.count + 1 if whole.ended else 0
            [self._with_count[key]] = self.read(settings, passes=1, seconds=math.inf, most=most)
        run = self._with_count[key]
        if not whole.ended and repeats:
            return repeats
        if (not whole.ended or run.count > whole.count) and self._has_repeats(run, whole):
            return Finding("unsharded")
        if not whole.ended:
            return Finding("stream_too_long")
        if run.count > whole.count:
            return Finding("longer_epoch", expected=whole.count)
        if run.count < whole.count and settings.processes > 1:
            return Finding("loses_samples", "this_many", arrived=run.count, expected=whole.count)
        if run.count < whole.count:
            return Finding("loses_samples", arrived=run.count, expected=whole.count)
        if veto := self._other_samples(run, whole):
            return veto
        if len(run.samples) < settings.processes:
            return Finding("too_few_shards", most_workers=len(run.samples))
        if self._batches(run) != self._batches(whole):
            batches, rank = self._batches(run), os.environ.get("RANK", "")
            return Finding("other_epoch_length", batches=batches, expected=self._batches(whole), rank=rank)
        if settings.processes > 1 and (generators := private_generators(self._fetching)):
            self.unchecked.append(
                f"Could not verify {generators[0].name}: unless you reseed it, workers get equal copies."
            )
        return None

    def _batches(self, run: Pass) -> int:
        """Return the epoch's length. Each worker batches its own samples, so each has a remainder."""
        shares = [len(samples) / (self._stage.recipe.batch_size or 1) for samples in run.samples.values()]
        if self._fetching.drop_last:
            return sum(map(math.floor, shares))
        return sum(map(math.ceil, shares))

    def _repeats_from_the_start(self, start: Pass) -> Finding | None:
        streams = [self._identities(samples) for _, samples in sorted(start.samples.items())]
        if not (twins := [one for one, other in combinations(streams, 2) if one == other]):
            return None
        if self.draws_randomly and len(set(twins[0][1:])) <= 1:
            return Finding("random_stream")
        if len(set(twins[0])) < max(2, len(twins[0])):
            return Finding("samples_alike")
        if (shards := len({tuple(stream) for stream in streams})) > 1:
            return Finding("shards_repeat", shards=shards)
        return Finding("unsharded")

    def _has_repeats(self, run: Pass, whole: Pass) -> bool:
        """Return whether `run` repeats values of a field that tells the reference's samples apart."""
        mine = run.by_field()
        return any(
            len(tally) == whole.count and run.count - len(mine[name]) > 1 for name, tally in whole.by_field().items()
        )

    def _other_samples(self, run: Pass, whole: Pass) -> Finding | None:
        """Compare field by field and in any order, since a shuffle or an augmentation may have a seed of its own."""
        mine, theirs = run.by_field(), whole.by_field()
        is_random = self.draws_randomly or bool(self._random_fields)
        # Each worker's first sample was left unseeded.
        unseeded = (len(run.samples) + len(whole.samples)) * self.draws_randomly
        kept = [name for name, tally in theirs.items() if (tally - mine[name]).total() <= unseeded]
        # A class label says little about which sample it came with.
        telling = max(map(len, theirs.values()), default=0) - unseeded
        if len(kept) == len(theirs) or (is_random and any(len(theirs[name]) >= telling for name in kept)):
            return None
        if self._has_repeats(run, whole):
            return Finding("shares_overlap")
        if is_random:
            return Finding("random_samples")
        return Finding("differs_in_workers", "this_many")

    def _identities(self, samples: list[Digest]) -> list[tuple[str, ...]]:
        return [tuple(value for name, value in one.items() if name not in self._random_fields) for one in samples]

    def _start(self, run: Pass) -> list[list[tuple[str, ...]]]:
        return [self._identities(samples[:LEAST_SAMPLES]) for _, samples in sorted(run.samples.items())]

    def _changes(self, passes: list[Pass]) -> bool:
        return any(self._start(passes[0]) != self._start(later) for later in passes[1:])
