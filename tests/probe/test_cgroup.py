import sys

import pytest

from autotune.probe.cgroup import Cgroups

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="mountinfo holds POSIX paths")

V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def cgroups(tmp_path):
    """Lay out /proc/self and the mounts, each given as (root, folder, filesystem, options)."""

    def lay_out(groups, mounts, files):
        top = str(tmp_path).replace(" ", "\\040")
        lines = [f"36 27 0:32 {root} {top}/{at} rw shared:9 - {kind} x {flags}" for root, at, kind, flags in mounts]
        for name, content in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return Cgroups.find(tmp_path)

    return lay_out


def test_on_v2_the_tightest_ancestor_binds_and_shared_memory_never_counts_as_free(cgroups):
    found = cgroups(
        "0::/pod/job",
        [("/", "v\\0402", "cgroup2", "rw")],
        {
            "v 2/pod/cpu.max": "150000 100000",
            "v 2/pod/job/cpu.max": "400000 100000",
            "v 2/pod/memory.max": 8000,
            "v 2/pod/memory.current": 7000,
            "v 2/pod/memory.stat": "file 5000\nshmem 4000\nactive_file 500\ninactive_file 500",
            "v 2/pod/job/memory.max": "max",
            "v 2/pod/job/memory.high": 6000,
            "v 2/pod/job/memory.current": 1000,
        },
    )
    assert found.core_limits() == {"cgroup v2 cpu.max": 1.5}
    assert found.ram_limits() == {"cgroup v2 memory.high": 6000}
    assert found.ram_headroom_bytes() == 2000


def test_a_hybrid_system_is_read_from_each_v1_controllers_own_path(cgroups):
    found = cgroups(
        "4:memory:/a\n3:cpuset:/\n2:cpu,cpuacct:/b\n0::/",
        [
            ("/", "unified", "cgroup2", "rw"),
            ("/", "cpuset", "cgroup", "rw,cpuset"),
            ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
            ("/", "memory", "cgroup", "rw,memory"),
        ],
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/b/cpu.cfs_quota_us": 50000,
            "cpu/b/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/a/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/a/memory.usage_in_bytes": 3000,
            "memory/a/memory.stat": "inactive_file 1\nhierarchical_memory_limit 4000\ntotal_inactive_file 700",
        },
    )
    assert found.core_limits() == {"cgroup v1 quota": 0.5}
    assert found.ram_limits() == {"cgroup v1 memory limit": 4000}
    assert found.ram_headroom_bytes() == 1700


@pytest.mark.parametrize(("dirty", "headroom"), [(0, 991), (100, 891), (5000, 7)])
@pytest.mark.parametrize("version", [1, 2])
def test_page_cache_that_was_read_twice_is_free_unless_it_is_still_to_be_written(cgroups, version, dirty, headroom):
    if version == 1:
        stat = f"total_active_file 984\ntotal_inactive_file 4\ntotal_dirty {dirty}\ntotal_writeback 4"
        files = {"m/memory.limit_in_bytes": 1000, "m/memory.usage_in_bytes": 993, "m/memory.stat": stat}
        found = cgroups("4:memory:/", [("/", "m", "cgroup", "rw,memory")], files)
    else:
        stat = f"anon 5\nactive_file 984\ninactive_file 4\nfile_dirty {dirty}\nfile_writeback 4"
        files = {"m/memory.max": 1000, "m/memory.current": 993, "m/memory.stat": stat}
        found = cgroups("0::/", [("/", "m", "cgroup2", "rw")], files)
    assert found.ram_headroom_bytes() == headroom


@pytest.mark.parametrize(
    ("group", "root"), [("/docker/1", "/docker/1"), ("/docker/1", "/"), ("/../1", "/"), ("/", "/x")]
)
def test_a_container_finds_the_limit_at_the_top_of_its_mount(cgroups, group, root):
    found = cgroups(f"0::{group}", [(root, "v2", "cgroup2", "rw")], {"v2/memory.max": 100, "v2/memory.current": 150})
    assert found.ram_limits() == {"cgroup v2 memory.max": 100}
    assert found.ram_headroom_bytes() == 0


@pytest.mark.parametrize("groups", ["0::/", "", "nonsense"])
def test_unlimited_or_absent_groups_set_no_limit(cgroups, groups):
    found = cgroups(groups, [("/", "v2", "cgroup2", "rw")], {"v2/cpu.max": "max 100000", "v2/memory.max": "max"})
    assert (found.core_limits(), found.ram_limits(), found.ram_headroom_bytes()) == ({}, {}, None)
