"""CPU and memory limits from Linux control groups, v1 and v2. Any ancestor can hold the limit."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from autotune.units import whole_number

_V1_UNLIMITED_BYTES = 2**60  # v1 writes "no limit" as about 2^63


@dataclass(frozen=True)
class Cgroups:
    """The folders of this process's groups and of their ancestors. Empty off Linux."""

    cpu_folders: tuple[Path, ...] = ()
    memory_folders: tuple[Path, ...] = ()

    @classmethod
    def find(cls, proc: Path = Path("/proc/self")) -> "Cgroups":
        groups, mounts = _read(proc / "cgroup"), _read(proc / "mountinfo")
        return cls(_folders("cpu", groups, mounts), _folders("memory", groups, mounts))

    def core_limits(self) -> dict[str, float]:
        """Return the tightest quota, by the name of its source."""
        found: list[tuple[str, float]] = []
        for folder in self.cpu_folders:
            v1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            for source, words in (("cgroup v2 cpu.max", _read(folder / "cpu.max").split()), ("cgroup v1 quota", v1)):
                if len(words) == 2 and (quota := whole_number(words[0])) and (period := whole_number(words[1])):
                    found.append((source, quota / period))
        return dict(sorted(found, key=lambda limit: limit[1])[:1])

    def ram_limits(self) -> dict[str, int]:
        """Return the tightest limit in bytes, by the name of its source."""
        found = [limit for folder in self.memory_folders if (limit := _ram_limit(folder))]
        return dict(sorted(found, key=lambda limit: limit[1])[:1])

    def ram_headroom_bytes(self) -> int | None:
        """Return how much more can be allocated before some level reaches its limit; None without a limit."""
        rooms = [limit[1] - _held_bytes(folder) for folder in self.memory_folders if (limit := _ram_limit(folder))]
        if not rooms:
            return None
        return max(0, min(rooms))


def _ram_limit(folder: Path) -> tuple[str, int] | None:
    if v1_limit := whole_number(_read(folder / "memory.limit_in_bytes")):
        # The hierarchical figure covers ancestors that a container cannot see.
        limit = min(v1_limit, _statistics(folder)["hierarchical_memory_limit"] or v1_limit)
        if limit >= _V1_UNLIMITED_BYTES:
            return None
        return "cgroup v1 memory limit", limit
    # memory.high never kills, but a job above it is throttled to a crawl.
    sizes = {name: whole_number(_read(folder / name)) for name in ("memory.max", "memory.high")}
    found = [(f"cgroup v2 {name}", size) for name, size in sizes.items() if size]
    return min(found, key=lambda limit: limit[1], default=None)


def _held_bytes(folder: Path) -> int:
    """Return usage less the clean page cache. Shared memory, which cannot be dropped, is on neither file list."""
    sizes = _statistics(folder)
    if (usage := whole_number(_read(folder / "memory.current"))) is not None:
        cache = sizes["inactive_file"] + sizes["active_file"] - sizes["file_dirty"] - sizes["file_writeback"]
    else:
        usage = whole_number(_read(folder / "memory.usage_in_bytes")) or 0
        cache = sizes["total_inactive_file"] + sizes["total_active_file"]
        cache -= sizes["total_dirty"] + sizes["total_writeback"]
    return max(0, usage - max(0, cache))


def _folders(controller: str, groups: str, mounts: str) -> tuple[Path, ...]:
    rows = [row for line in groups.splitlines() if len(row := line.split(":", 2)) == 3]
    # A hybrid system lists a v2 group too, while the controller is still on v1.
    v1 = [path for _, controllers, path in rows if controller in controllers.split(",")]
    v2 = [path for _, controllers, path in rows if not controllers]
    if not (v1 or v2):
        return ()
    group = PurePosixPath((v1 or v2)[0])
    wanted = "cgroup" if v1 else "cgroup2"
    fallback: tuple[Path, ...] = ()
    for line in mounts.splitlines():
        place, filesystem = (part.split() for part in line.partition(" - ")[::2])
        if len(place) < 5 or not filesystem or filesystem[0] != wanted:
            continue
        if v1 and controller not in filesystem[-1].split(","):
            continue
        root, top = _unescape(place[3]), Path(_unescape(place[4]))
        if group.is_relative_to(root) and ".." not in (below := group.relative_to(root)).parts:
            return tuple(top / level for level in (below, *below.parents))
        fallback = (top,)  # a container may show the host's path for a group that is mounted at the top
    return fallback


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _statistics(folder: Path) -> Counter[str]:
    lines = re.findall(r"^(\w+) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE)
    return Counter({name: int(size) for name, size in lines})


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""
