"""What the kernel has counted for the calling thread."""


def kernel_counters() -> tuple[float, float, float]:
    """This thread's seconds of waiting for a core, and its bytes read: in all, and from the disk. Linux only."""
    schedule, io = _numbers_in("schedstat"), _numbers_in("io")
    return (schedule[1] / 1e9 if schedule else 0), *((io[0], io[4]) if io else (0, 0))


def _numbers_in(report: str) -> list[int]:
    try:
        with open(f"/proc/thread-self/{report}", "rb", buffering=0) as file:
            return [int(word) for word in file.read().split() if word.isdigit()]
    except OSError:
        return []
