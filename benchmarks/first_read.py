"""A process's first read of a store, which checks its checksums, against a later read."""

import itertools

import numpy as np

import slabwise as sw
from benchmarks.harness import in_new_process, print_table, timed
from benchmarks.workloads import store_of
from slabwise.store import chunks

_ROUNDS = 7


def _calls(shape):
    rng = np.random.default_rng(0)
    factors, matrices = [rng.random((n, 16)) for n in shape], [rng.random((30, n)) for n in shape]
    return {
        "compress": lambda store, **how: sw.compress(store, matrices, **how),
        "mttkrp": lambda store, **how: sw.mttkrp(store, factors, 0, **how),
        "ttv": lambda store, **how: sw.ttv(store, np.ones(shape[0]), 0, **how),
    }


def _first_and_later(store, name, engine):
    """The process forgets what it has checked before each first read, but keeps its kernels."""
    call, rounds = _calls(sw.open_tensor(store).shape)[name], []
    for _ in range(1 + _ROUNDS):
        chunks._sound_files.cache_clear()
        rounds.append([timed(call, store, engine=engine)[0] for _ in range(2)])
    return np.median(rounds[1:], axis=0)


def _rows(settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    cases = [*itertools.product(["dense"], ["compress", "mttkrp", "ttv"]), ("text", "mttkrp")]
    for workload, name in cases:
        store = store_of(workload, settings)
        first, later = in_new_process(_first_and_later, store, name, engine)[2]
        yield workload, f"`{name}`", first, later, f"{first / later:.2f}×"


def run(settings):
    print_table(
        "Seconds for one read of a store in the page cache",
        ["Workload", "Call", "First", "Later", "Ratio"],
        _rows(settings),
    )
