"""What the benchmarks share: settings, clocks, fresh processes and tables."""

import importlib.metadata
import importlib.util
import multiprocessing
import platform
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from slabwise.machine import core_count, memory_limit


@dataclass(frozen=True)
class Settings:
    folder: Path
    threads: int
    scale: float
    only: list[str]
    ranks: list[int]

    def scaled(self, count):
        return max(round(count * self.scale), 1)

    def chosen(self, names):
        return [name for name in names if not self.only or name in self.only]


def installed(package):
    return importlib.util.find_spec(package) is not None


def timed(function, *args, **options):
    """Seconds, and the result."""
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def best_time(function, repeats=3):
    return min(timed(function)[0] for _ in range(repeats))


def sweep_time(fit, long, short=1, repeats=2):
    """Seconds a sweep, from a long and a short ``fit(n_sweeps)``, so that set-up drops out."""
    brief = best_time(lambda: fit(short), repeats + 1)
    return (best_time(lambda: fit(long), repeats) - brief) / (long - short)


def in_new_process(function, *args):
    """Seconds, the peak resident bytes of a fresh process (mapped pages too), and the result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *args).result()


def _measured(function, *args):
    seconds, result = timed(function, *args)
    return seconds, peak_resident(), result


def peak_resident():
    # On Linux ru_maxrss starts from the parent's figure, so it is used only elsewhere.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def print_table(title, header, rows):
    """Rows are printed as they come. None is a peer that is absent."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = ("absent" if c is None else f"{c:.3g}" if isinstance(c, float) else c for c in row)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def megabytes(n_bytes):
    return f"{n_bytes / 1e6:,.0f} MB"


def describe_machine(threads):
    packages = ("slabwise", "numpy", "numba", "dask", "zarr", "tensorly", "pyttb")
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in packages if installed(name)
    ]
    return (
        f"{platform.machine()}, {core_count()} cores, {memory_limit() / 2**30:.0f} GiB; "
        f"{threads} threads; Python {platform.python_version()}, {', '.join(versions)}"
    )
