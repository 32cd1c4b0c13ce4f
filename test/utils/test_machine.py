import os

import pytest

from chitu.utils.machine import ResourceLimit, cpu_budget, memory_budget

V1 = "5:memory:/pod/job\n3:cpu,cpuacct:/pod/job\n1:name=systemd:/\n"
V2 = "0::/pod/job\n"
QUOTA, AFFINITY = "the cgroup CPU quota", "CPU affinity"
LIMIT, AVAILABLE = "the cgroup memory limit", "available memory"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the root folder of a machine with 8 usable cores and 1,024,000 bytes available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)

    def make(membership, cgroup_files):
        files = {
            "proc/self/cgroup": membership,
            "proc/meminfo": "MemFree: 10 kB\nMemAvailable: 1000 kB\n",
            **{f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()},
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores", "reason"),
    [
        (V2, {"pod/job/cpu.max": "max 100000"}, 8, AFFINITY),
        (V2, {"pod/job/cpu.max": "1600000 100000"}, 8, AFFINITY),
        (V2, {"pod/job/cpu.max": "250000 100000"}, 2, QUOTA),
        (V2, {"pod/job/cpu.max": "400000 100000", "pod/cpu.max": "50000 100000"}, 1, QUOTA),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, AFFINITY),
        (V1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, QUOTA),
    ],
)
def test_cores(machine, membership, files, cores, reason):
    assert cpu_budget(machine(membership, files)) == ResourceLimit(cores, reason)


def test_memory_without_a_limit(machine):
    root = machine(V2, {"pod/job/memory.max": "max", "pod/job/memory.current": "5"})
    assert memory_budget(root) == ResourceLimit(1_024_000, AVAILABLE)


def test_file_cache_counts_as_free_under_a_v2_limit(machine):
    files = {
        "pod/job/memory.max": "9000",
        "pod/job/memory.current": "5000",
        "pod/job/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000\n",
    }
    assert memory_budget(machine(V2, files)) == ResourceLimit(7000, LIMIT)


def test_a_v1_parents_limit_counts_all_its_children(machine):
    files = {
        "memory/pod/job/memory.limit_in_bytes": "9223372036854771712",
        "memory/pod/memory.limit_in_bytes": "9000",
        "memory/pod/memory.usage_in_bytes": "5000",
        "memory/pod/memory.stat": "inactive_file 0\ntotal_inactive_file 500\n",
    }
    assert memory_budget(machine(V1, files)) == ResourceLimit(4500, LIMIT)


def test_a_system_without_proc(tmp_path):
    assert cpu_budget(tmp_path).amount >= 1
    assert memory_budget(tmp_path).amount >= memory_budget().amount > 0
