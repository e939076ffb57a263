"""What autotune does inside its workers, as code for a stock DataLoader."""

# A full collection walks all that a worker inherited, which takes about 0.1 s once torch is imported.
_NOTABLE_COLLECTIONS_PER_BATCH = 0.01
_FREEZE = "import gc; gc.freeze()"
_CAP = (
    "import os, sys, threadpoolctl; threadpoolctl.threadpool_limits(1); "
    'os.environ["TOKENIZERS_PARALLELISM"] = "false"; '
    '"cv2" in sys.modules and sys.modules["cv2"].setNumThreads(0)'
)


def stock_worker_advice(*, cap_native_threads: bool, full_collections_per_batch: float) -> list[str]:
    """Return a line for each thing that mattered, which ends in the Python that does the same."""
    advice = []
    if cap_native_threads:
        advice.append(_line("ran native libraries on one thread", _CAP))
    if full_collections_per_batch >= _NOTABLE_COLLECTIONS_PER_BATCH:
        advice.append(_line("kept the garbage collector off what they inherited", _FREEZE))
    return advice


def _line(deed: str, code: str) -> str:
    return f"autotune's workers {deed}. For a stock DataLoader, put in its worker_init_fn: {code}"
