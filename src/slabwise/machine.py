"""What this process may use: memory, cores and open files, under containers and ulimit too."""

import ctypes
import functools
import math
import os
import sys
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# Address space that is reserved and hardly used, so counts only against ulimit.
_LIBRARY_SPACE = 400 << 20  # LLVM, SciPy and DuckDB, which are loaded on demand
_CORE_SPACE = 200 << 20  # a thread that folds and one that reads: stacks, heaps and BLAS's buffer
_LEAST_LIMIT = 128 << 20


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


def _address_space() -> int:
    """What ``ulimit -v`` and ``ulimit -d`` still allow, on the systems that enforce them."""
    process, room = psutil.Process(), sys.maxsize
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room = min(room, limit - taken)
    return room


@functools.cache
def _resident_limit() -> int:
    settings = _cgroup_settings("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [int(words[0]) for words in settings if words[0] != "max"]
    return min([psutil.virtual_memory().total, *limits])


@functools.cache
def memory_limit() -> int:
    """The least of the machine's memory and the limits of its container, batch job or shell."""
    space = _address_space() - _LIBRARY_SPACE - core_count() * _CORE_SPACE
    return min(_resident_limit(), max(space, _LEAST_LIMIT))


def free_memory() -> int:
    """What this process could still allocate."""
    unused = _resident_limit() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, unused, _address_space())


def return_freed_memory() -> None:
    """glibc keeps freed buffers for reuse, but puts a large array beside them, in new pages."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


@functools.cache
def core_count() -> int:
    """The least of the cores that this process may run on, its quota, and what ulimit allows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    older = _cgroup_settings("cpu.cfs_quota_us"), _cgroup_settings("cpu.cfs_period_us")
    quotas = [*_cgroup_settings("cpu.max"), *map(list.__add__, *older)]
    shares = [int(quota) / int(period) for quota, period in quotas if quota not in ("max", "-1")]
    room = (_address_space() - _LIBRARY_SPACE) // (2 * _CORE_SPACE)
    return min(cores or 1, *map(math.ceil, shares), max(room, 1))


def open_file_limit() -> int:
    if sys.platform == "win32":  # a map holds a handle, and there are millions of those
        return sys.maxsize
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63
