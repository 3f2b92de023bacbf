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
    assert machine.memory_limit.__wrapped__() == 1_000_000_000


def test_the_older_control_groups_count(container):
    container("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "700000000\n"})
    assert machine.memory_limit.__wrapped__() == 700_000_000


def test_a_cpu_quota_limits_the_threads(container):
    container("0::/\n", {"cpu.max": "50000 100000\n"})
    assert machine.core_count.__wrapped__() == 1
