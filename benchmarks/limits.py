"""A sweep against itself, in float32 and on one thread, and against the machine's limits."""

import itertools
import math

import numpy as np
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import best_time, print_table
from benchmarks.sweeps import our_sweep
from benchmarks.workloads import MAIN, single_store_of, store_of


def machine_limits(threads):
    """Flops a second of a large GEMM, and bytes a second of a GEMV on 1 GB."""
    square, tall = np.ones((2000, 2000)), np.ones((125_000, 1000))
    with threadpool_limits(threads):
        flops = 2 * len(square) ** 3 / best_time(lambda: square @ square, 7)
        return flops, tall.nbytes / best_time(lambda: tall @ tall[0], 15)


def _work(tensor, rank):
    """The flops and the bytes of a sweep's products.

    A sparse entry is read once for each mode but the slab mode, and each mode's product moves a
    row of every factor but the slab mode's.
    """
    if not tensor.is_sparse:
        return 4 * rank * math.prod(tensor.shape), 16 * math.prod(tensor.shape)
    n, nnz = tensor.ndim, tensor.nnz
    return n * n * rank * nnz, (n - 1) * nnz * (4 * (n - 1) + 8 + 8 * n * rank)


def _rows(flops, bandwidth, settings):
    for name, rank in itertools.product(settings.chosen(MAIN), settings.ranks):
        store = store_of(name, settings)
        runs = [
            (store, settings.threads),
            (store, 1),
            (single_store_of(name, settings), settings.threads),
        ]
        rounds = [
            [our_sweep(path, rank, sw.Engine(threads=n, progress=False), 7) for path, n in runs]
            for _ in range(3)
        ]
        wide, alone, single = np.median(rounds, axis=0)
        work, traffic = _work(sw.open_tensor(store), rank)
        shares = f"{work / wide / flops:.0%}", f"{traffic / wide / bandwidth:.0%}"
        yield name, rank, wide, f"{alone / wide:.2f}×", f"{wide / single:.2f}×", *shares


def run(settings):
    flops, bandwidth = machine_limits(settings.threads)
    print_table(
        f"GEMM reaches {flops / 1e9:.0f} Gflop/s, and GEMV {bandwidth / 1e9:.0f} GB/s",
        ["Workload", "Rank", "Seconds", "÷ one thread", "float32", "Of GEMM", "Of GEMV"],
        _rows(flops, bandwidth, settings),
    )
