"""One complete way to load batches."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from autotune.units import count_of

LOADER_KEYS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
PIPELINE_KEYS = (
    *LOADER_KEYS,
    "collation_queue_size",
    "worker_kind",
    "cache_ram_gb",
    "cap_native_threads",
    "load_between_steps",
)
TORCH_DEFAULT_PREFETCH = 2
_FIELDS_IN_A_KEY = 9
# On Windows and WSL, pinning needs this share of VRAM free at the peak of a step, or the user's opt-in.
LEAST_FREE_VRAM_SHARE = 0.15


@dataclass(frozen=True)
class Settings:
    """How one loader gets its batches."""

    num_workers: int = 0
    prefetch_factor: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False
    collation_queue_size: int = 0
    worker_kind: str = "process"
    cache_ram_gb: float = 0
    # True for a profile's `loader` answer: torch's own hand-over and pinning, and none of our parts.
    stock: bool = True
    # One thread for BLAS, OpenMP, OpenCV and tokenizers in each worker process. A `loader` section cannot hold it.
    cap_native_threads: bool = False
    # Worker processes fill their queues while the trainer waits, and rest while it takes those steps.
    load_between_steps: bool = False

    @classmethod
    def of_loader(cls, loader: Any) -> "Settings":
        """Return the settings that a DataLoader was given."""
        return cls().updated(
            num_workers=int(loader.num_workers),
            prefetch_factor=loader.prefetch_factor,
            pin_memory=bool(loader.pin_memory),
            persistent_workers=bool(loader.persistent_workers),
        )

    def updated(self, **changes: Any) -> "Settings":
        """Return a valid copy: values that need workers lapse without them."""
        new = replace(self, **changes)
        if not new.processes:
            new = replace(new, cap_native_threads=False, load_between_steps=False)
        if new.num_workers == 0:
            return replace(new, prefetch_factor=None, persistent_workers=False, worker_kind="process")
        return replace(new, prefetch_factor=new.prefetch_factor or TORCH_DEFAULT_PREFETCH)

    def overlaid(self, loader: Mapping[str, Any], pipeline: Mapping[str, Any] | None) -> "Settings":
        """Return these settings under a profile's two sections, either of which may leave keys out."""
        if pipeline is None:
            return self.updated(**loader)
        return self.updated(**{**loader, **pipeline, "stock": False})

    @property
    def key(self) -> tuple[Any, ...]:
        """Return what the files of remembered runs are named after. Later fields must not change those names."""
        return astuple(self)[:_FIELDS_IN_A_KEY]

    @property
    def processes(self) -> int:
        return self.num_workers if self.worker_kind == "process" else 0

    @property
    def threads(self) -> int:
        return self.num_workers if self.worker_kind == "thread" else 0

    @property
    def batches_ahead(self) -> int:
        """Return how many batches may be loading or waiting while the trainer holds one."""
        return self.num_workers * (self.prefetch_factor or 0) + self.collation_queue_size

    @property
    def round_batches(self) -> int:
        """Return how many batches arrive together."""
        if self.load_between_steps:
            return self.batches_ahead
        return max(1, self.num_workers)

    @property
    def uses_torchs_hand_over(self) -> bool:
        """Such a worker must get its next task only after its batch was received, as under torch.

        It sends each tensor's descriptor from a thread, which takes tens of milliseconds if loading holds the GIL.
        """
        return self.stock and self.processes > 0

    @property
    def family(self) -> str:
        if self.stock:
            return "stock"
        if self.num_workers == 0:
            return "queue"
        if self.threads:
            return "threads"
        return "pooled"

    def section(self) -> dict[str, Any]:
        """Return the keys that a profile stores for this answer."""
        keys = LOADER_KEYS if self.stock else PIPELINE_KEYS
        return {key: getattr(self, key) for key in keys}

    def describe(self) -> str:
        """Return these settings in words, for people."""
        noun = {"threads": "thread", "pooled": "pooled worker"}.get(self.family, "worker")
        parts = [count_of(self.num_workers, noun) if self.num_workers else "no workers"]
        if self.prefetch_factor:
            parts.append(f"prefetch {self.prefetch_factor}")
        if self.persistent_workers:
            parts.append("persistent")
        if self.pin_memory:
            parts.append("pinned")
        if self.collation_queue_size:
            parts.append(f"queue {self.collation_queue_size}")
        if self.cache_ram_gb:
            parts.append(f"cache {self.cache_ram_gb:g} GB")
        if self.cap_native_threads:
            parts.append("native threads capped")
        if self.load_between_steps:
            parts.append("loading between steps")
        return ", ".join(parts)
