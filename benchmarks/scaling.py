"""Ten times the slices, under one small budget: the time, and the memory."""

import tempfile
from pathlib import Path

import numpy as np
import sparse

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, print_table
from benchmarks.sweeps import our_sweep
from benchmarks.workloads import planted_factors, planted_slices

_BUDGET = "100MB"


def _dense(n_slices):
    return planted_slices(planted_factors((300, 300, n_slices), 16))


def _sparse(n_slices):
    rng, shape, nnz = np.random.default_rng(0), (3000, 3000, n_slices), 10_000 * n_slices
    coords = [rng.integers(length, size=nnz, dtype=np.int32) for length in shape]
    return sparse.COO(coords, rng.random(nnz), shape, has_duplicates=False, sorted=True)


def _rows(folder, settings):
    engine = sw.Engine(threads=settings.threads, memory=_BUDGET, progress=False)
    for kind, make in (("dense", _dense), ("sparse", _sparse)):
        times = []
        for n_slices in (settings.scaled(400), 10 * settings.scaled(400)):
            store = sw.save_tensor(make(n_slices), folder / "store.zarr", overwrite=True).path
            _, peak, seconds = in_new_process(our_sweep, store, 16, engine, 5)
            times.append(seconds)
            yield kind, f"{n_slices:,}", seconds, f"{seconds / times[0]:.1f}×", megabytes(peak)


def run(settings):
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        print_table(
            f"Growth with the slices, at rank 16 under a budget of {_BUDGET}",
            ["Tensor", "Slices", "Seconds a sweep", "Ratio", "Peak memory"],
            _rows(Path(folder), settings),
        )
