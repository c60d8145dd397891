"""Limits of control groups, on made-up trees."""

import os
from types import SimpleNamespace

import numba
import psutil
import pytest

from rollout import Settings
from rollout.errors import InvalidInput
from rollout.frontend.replicas.placement import placements
from rollout.kernels.cpu import CpuKernels
from rollout.runtime import cgroups
from rollout.runtime.system import free_memory, limit_thread_pools, usable_cores

HOST_BYTES, HOST_CORES = 10**6, 64
V2 = [("/", "unified", "cgroup2 cgroup2 rw")]


@pytest.fixture
def inside(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_SELF", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(HOST_CORES), raising=False)
    monkeypatch.setattr(os, "environ", {})

    def enter(membership, mounts, files):
        lines = [
            f"36 27 0:32 {root} {tmp_path}/a\\040b/{folder} rw shared:9 - {filesystem}"
            for root, folder, filesystem in [("/", "", "tmpfs tmpfs rw"), *mounts]
        ]
        (tmp_path / "mountinfo").write_text("\n".join(lines))
        (tmp_path / "cgroup").write_text(membership)
        for name, content in files.items():
            (file := tmp_path / "a b" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    return enter


def test_without_limits_the_host_counts(inside):
    assert (free_memory(), usable_cores()) == (HOST_BYTES, HOST_CORES)
    inside("0::/", V2, {"unified/memory.max": "max", "unified/cpu.max": "max 100000"})
    assert (free_memory(), usable_cores()) == (HOST_BYTES, HOST_CORES)
    limit_thread_pools(None)
    assert "OMP_NUM_THREADS" not in os.environ


def test_version_2_with_a_tighter_parent_that_a_sibling_fills(inside):
    files = {
        "unified/pod/us/memory.max": 800,
        "unified/pod/us/memory.current": 100,
        "unified/pod/us/cpu.max": "800000 100000",
        "unified/pod/memory.max": 1000,
        "unified/pod/memory.current": 900,
        "unified/pod/memory.stat": "file 400\nshmem 100\nactive_file 100\ninactive_file 200",
        "unified/pod/cpu.max": "125000 50000",
    }
    inside("0::/pod/us", V2, files)
    assert (free_memory(), usable_cores()) == (400, 2)
    inside("0::/pod/us", V2, {"unified/pod/us/memory.high": 90, "unified/cpu.max": "1000 100000"})
    assert (free_memory(), usable_cores()) == (0, 1)


def test_version_1_in_a_container_that_sees_only_its_own_group(inside):
    mounts = [
        ("/docker/x", "memory", "cgroup cgroup rw,memory"),
        ("/docker/x", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/docker/y", "other", "cgroup cgroup rw,memory"),
    ]
    stat = "inactive_file 1\ntotal_inactive_file 200\nhierarchical_memory_limit 1000"
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/memory.usage_in_bytes": 700,
        "memory/memory.stat": stat,
        "other/memory.limit_in_bytes": 1,
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": -1,
        "cpu/job/cpu.cfs_period_us": 100000,
    }
    inside("4:memory:/docker/x\n3:cpu,cpuacct:/docker/x/job\n2:cpuset:/\n0::/", mounts + V2, files)
    assert (free_memory(), usable_cores()) == (500, 3)


def test_default_threads_follow_the_quota_and_the_share(inside):
    def threads(**settings):
        return placements(Settings(model_path="m", tp_size=2, **settings), 0, "")[0].threads

    inside("0::/", V2, {"unified/cpu.max": "800000 100000"})
    assert (threads(), threads(dp_size=2), threads(threads=9)) == (4, 2, 9)
    limit_thread_pools(None)
    assert os.environ["OMP_NUM_THREADS"] == "8"
    os.environ["ROLLOUT_CPUS"] = "4"
    assert threads() == 2
    os.environ["ROLLOUT_CPUS"] = "many"
    with pytest.raises(InvalidInput, match="ROLLOUT_CPUS"):
        threads()


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two cores")
def test_the_cpu_kernels_follow_the_quota(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 1.5)
    assert CpuKernels().threads == 1
