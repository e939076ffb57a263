"""The one interface between the search and a running workload, real or simulated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from autotune.findings.finding import Finding
from autotune.profiler.costly_lines import CostlyLine
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings

# Several replayed batches stand for varying shapes.
MOST_REPLAYED = 4
_COSTS = (
    *("wait", "wait_cpu", "other_wait", "sampler", "trainer_cpu", "guarding"),
    *("load", "load_squared", "load_cpu", "load_queued", "collate", "worker_cpu", "native_cpu", "full_collections"),
)


@dataclass(frozen=True)
class BatchShape:
    """The largest batch seen."""

    size_bytes: int = 0
    tensors: int = 0
    pinned_bytes: int = 0  # torch rounds each tensor up to a power of two
    smallest_bytes: int = 0
    type_name: str = ""
    torch_can_pin: bool = True  # False where torch's own pinning would skip tensors


@dataclass(frozen=True, kw_only=True)
class OtherLoader:
    """Another loader of the job than the one being searched. None is unknown."""

    place: str = ""
    loader_id: str | None = None  # None if it cannot be searched
    settings: Settings
    epoch_batches: int | None = None
    batch_bytes: int | None = None
    wait_a_step: float | None = None  # only if it feeds the same steps
    load_seconds: float | None = None
    start_seconds: float = 0  # of its workers
    live_workers: int = 0  # those of its earlier copies too


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a workload says of itself after its first steps."""

    own: Settings
    summary: dict[str, Any] = field(default_factory=dict)  # for a profile's `workload`
    epoch_batches: int | None
    batch_seconds: float  # a first, rough reading
    batch: BatchShape = BatchShape()
    is_stream: bool = False
    stock_only: bool = False
    start_method: str = "fork"
    device: str = "cpu"
    can_pin: bool = False
    vram_can_spill: bool = False
    free_vram_share: float | None = None
    device_copy_seconds: float | None = None
    accumulation: int = 1  # batches to an optimizer step
    ranks: int = 1
    ranks_on_node: int = 1
    python_object_bytes: int = 0  # in big containers, which forked workers slowly copy
    other_loaders: tuple[OtherLoader, ...] = ()
    cores: float = math.inf  # that the trainer may use, after its imports
    cpu_tick_seconds: float = 0
    trains: bool = True
    keeps_epochs_whole: bool = False  # trials then change settings only between the epochs of a stream
    is_stateful: bool = False
    has_batched_indexing: bool = False


@dataclass(frozen=True, kw_only=True)
class Window:
    """An order to time `batches` steps. Counts are fixed beforehand, so ranks stay together and luck ends nothing."""

    settings: Settings
    warm: int
    batches: int
    whole_epochs: bool = False  # from one epoch's first batch to a later epoch's first
    replay: bool = False  # repeat a few batches, so that data costs nothing
    most_replayed: int = MOST_REPLAYED  # the same on every rank, whatever the size of its batches
    cache_hit_share: float = 0
    give_up_seconds: float = float("inf")  # a clear loser is cut short

    @property
    def lead_batches(self) -> int:
        """Return how many come besides the warm-up and the timed ones: to open the window, or to be replayed."""
        if not self.replay:
            return 1
        return min(self.most_replayed, self.batches, max(2, self.batches // 2))


@dataclass(frozen=True, kw_only=True)
class Timing:
    """What one window measured. Costs are seconds for one batch."""

    batches: int
    seconds: float
    wait: float = 0  # the trainer inside next()
    wait_cpu: float = 0
    other_wait: float = 0  # for other loaders that feed the same step
    sampler: float = 0
    trainer_cpu: float = 0  # its whole process
    load: float = 0  # samples and collate, wherever they ran
    load_squared: float = 0  # its mean square, for the spread
    load_cpu: float = 0  # the time in which it, or native threads of its own, computed
    load_queued: float = 0  # ready to run, but without a core
    guarding: float = 0  # of the load: what the file guard added to its writes
    slowest_load: float = 0
    collate: float = 0
    worker_cpu: float = 0  # a worker process's all: loading and sending
    native_cpu: float = 0  # of threads that libraries run in a worker
    full_collections: float = 0  # of garbage, in a worker
    read_bytes: float = 0
    disk_bytes: float = 0
    start_seconds: float = 0  # from starting workers to the window, warm-up included
    stop_seconds: float = 0
    first_wait: float = 0  # these two are for single batches, warm-up included
    longest_step: float = 0
    files_kept: float = 0  # descriptors that stayed open once the loader had stopped
    findings: tuple[Finding, ...] = ()  # from what loading and the loop have done so far
    costly_lines: tuple[CostlyLine, ...] = ()  # over the launch so far
    step_findings: tuple[Finding, ...] = ()
    loaded: int | None = None  # during the window; fewer than `batches` means that it lived off a stockpile
    epoch_batches: int | None = None  # as seen, where an epoch ended
    batch: BatchShape = BatchShape()
    arrived_pinned: bool = False
    free_vram_share: float | None = None
    other_loaders: tuple[OtherLoader, ...] = ()
    ram_bytes: int | None = None
    idle_ram_bytes: int | None = None  # once the loader has stopped

    @property
    def period(self) -> float:
        return self.seconds / self.batches

    @property
    def load_deviation(self) -> float:
        return math.sqrt(max(0, self.load_squared - self.load**2))

    def as_reading(self, settings: Settings, step: float, period: float) -> Reading:
        """Return it as the live tuner would have read it."""
        other_cpu = self.trainer_cpu
        if not settings.processes:
            other_cpu = max(0, other_cpu - self.load_cpu)
        return Reading(
            settings,
            step,
            wait=period - step,
            batches=self.batches,
            load=self.load - self.load_queued,  # more workers cure no wait for a core
            load_cpu=self.load_cpu,
            load_deviation=self.load_deviation,
            native_cpu=self.native_cpu,
            slowest_load=self.slowest_load,
            other_cpu=other_cpu,
        )

    @staticmethod
    def pooled(timings: Sequence["Timing"]) -> "Timing":
        """Return several windows as one."""
        batches = sum(one.batches for one in timings)
        costs: dict[str, Any] = {
            name: sum(getattr(one, name) * one.batches for one in timings) / batches for name in _COSTS
        }
        slowest = max(one.slowest_load for one in timings)
        seconds = sum(one.seconds for one in timings)
        return replace(timings[-1], batches=batches, seconds=seconds, slowest_load=slowest, **costs)


@dataclass(frozen=True)
class Check:
    """What a rehearsal of one kind of setting found."""

    veto: Finding | None = None
    draws_randomly: bool = False  # a stream does, from the global generators
    epoch_batches: int | None = None
    sample_bytes: int = 0  # as cached
    cache_spares: float = 0  # this share of a sample's loading
    keeps_samples: bool = True  # whole, rather than their parts
    growth_bytes: float = 0  # what loading one more batch leaves allocated
    leaked_bytes: float = 0  # the part of that which comes again in every epoch
    unchecked: tuple[str, ...] = ()


class TrialFailed(Exception):
    """The setting crashed, hung or ran out of memory. The next call starts a new launch."""

    def __init__(self, veto: Finding) -> None:
        super().__init__(veto.cause)
        self.veto = veto


class OutOfTime(Exception):
    """The deadline has passed."""


class NeedsWholeEpochs(Exception):
    """The script failed after trials had started its stream again in mid-epoch, and may be counting its samples."""


class LaunchTooShort(Exception):
    """The window cannot fit between the script's start and its first save or its end: see `most_batches`."""


class Measure(Protocol):
    """A workload that can be launched, timed and checked."""

    deadline: float  # on `now`'s clock; calls raise OutOfTime past it
    launch_seconds: float  # of the last launch, up to its first steps
    most_batches: int | None  # that one launch has for windows, once a launch has ended by itself

    @property
    def launches(self) -> int: ...

    def now(self) -> float: ...

    def launch(self, settings: Settings | None = None, why: str = "") -> Facts:
        """Start afresh, warming up under `settings`, or the user's own. `why` is for the user."""

    def time(self, window: Window) -> Timing: ...

    def other_loaders(self) -> tuple[OtherLoader, ...]:
        """Describe them, after loading a few batches from each that the script has not used yet."""

    def check(self, settings: Settings, reference: Settings) -> Check:
        """Find whether `settings` deliver what `reference` does, or, if both are the same, whether that is sound."""
