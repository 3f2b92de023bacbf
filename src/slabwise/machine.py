"""How much memory and how many cores this process may use, containers included."""

import ctypes
import functools
import math
import os
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_settings(*names: str) -> list[list[str]]:
    """The words of each named file, in this process's control groups and in all above them."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    files = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        own = Path(group.lstrip("/"))
        files += [
            _CGROUPS / controllers / up / name for up in (own, *own.parents) for name in names
        ]
    return [file.read_text().split() for file in files if os.access(file, os.R_OK)]


@functools.cache
def memory_limit() -> int:
    """The least of the machine's memory and the limits of its container or batch job."""
    settings = _cgroup_settings("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [int(words[0]) for words in settings if words[0] != "max"]
    return min([psutil.virtual_memory().total, *limits])


def free_memory() -> int:
    """What this process could still allocate."""
    unused = memory_limit() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, unused)


def return_freed_memory() -> None:
    """glibc keeps freed buffers for reuse, but puts a large array beside them, in new pages."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(ctypes.c_size_t(0))


@functools.cache
def core_count() -> int:
    """The least of the cores that this process may run on and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [words for words in _cgroup_settings("cpu.max") if words[0] != "max"]
    return min([cores or 1, *(math.ceil(int(quota) / int(period)) for quota, period in quotas)])
