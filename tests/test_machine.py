import sys

import psutil
import pytest

from slabwise import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership, files):
        (tmp_path / "cgroup").write_text(membership)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    return enter


def test_a_limit_on_a_parent_group_counts(container):
    container("0::/job/step\n", {"job/step/memory.max": "max\n", "job/memory.max": "1000000000\n"})
    assert machine._resident_limit.__wrapped__() == 1_000_000_000


def test_the_older_control_groups_count(container):
    container("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "700000000\n"})
    assert machine._resident_limit.__wrapped__() == 700_000_000


def test_a_cpu_quota_limits_the_threads(container):
    container("0::/\n", {"cpu.max": "50000 100000\n"})
    assert machine.core_count.__wrapped__() == 1


def test_the_older_cpu_quota_counts_too(container):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
    container("3:cpu,cpuacct:/docker/abc\n", files)
    assert machine.core_count.__wrapped__() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_limit_on_address_space_counts(monkeypatch):
    used = psutil.Process().memory_info().vms
    limits = {
        psutil.RLIMIT_AS: (used + 10**9,) * 2,
        psutil.RLIMIT_DATA: (psutil.RLIM_INFINITY,) * 2,
    }
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: limits[kind])
    assert machine.memory_limit.__wrapped__() < 0.6e9
    assert machine.core_count.__wrapped__() == 1
