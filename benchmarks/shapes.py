"""Awkward shapes beside the peers, and a tiny tensor to the same fit."""

import numpy as np
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import best_time, installed, print_table
from benchmarks.startup import small_tensor
from benchmarks.sweeps import compare
from benchmarks.workloads import DENSE, MAIN, SPARSE


def _small_rows(x, settings):
    """Both run from one start, for the sweeps that bring them within 1e-6 of the converged fit."""
    import tensorly
    from tensorly.decomposition import parafac

    rng, engine = np.random.default_rng(0), sw.Engine(threads=settings.threads, progress=False)
    start = tensorly.cp_tensor.CPTensor((np.ones(3), [rng.random((n, 3)) for n in x.shape]))
    goal = sw.cp(x, 3, init=start, tol=1e-12, n_iter_max=2000).fit - 1e-6

    def theirs(n, **options):
        return parafac(x, 3, n, init=start.cp_copy(), tol=1e-30, **options)

    def ours(n, **options):
        return sw.cp(x, 3, init=start, n_iter_max=n, tol=0, engine=engine, **options)

    for name, quick in (("Plain ALS", False), ("Accelerated; TensorLy's line search", True)):
        errors = np.array(theirs(1000, linesearch=quick, return_errors=True)[1])
        n_theirs = 1 + int(np.flatnonzero(1 - errors >= goal)[0])
        n_ours = 1 + int(np.flatnonzero(np.array(ours(1000, accelerate=quick).history) >= goal)[0])
        with threadpool_limits(settings.threads):
            a = best_time(lambda n=n_ours, quick=quick: ours(n, accelerate=quick), 15)
            b = best_time(lambda n=n_theirs, quick=quick: theirs(n, linesearch=quick), 15)
        cells = (f"{1000 * t:.0f} ms, {n} sweeps" for t, n in ((a, n_ours), (b, n_theirs)))
        yield name, *cells, f"{b / a:.1f}×"


def run(settings):
    compare([name for name in DENSE | SPARSE if name not in MAIN], settings)
    if settings.chosen(["amino"]) and installed("tensorly"):
        file = small_tensor(settings.folder)
        x = sw.ingest(file, settings.folder / "small.zarr", overwrite=True)[...]
        print_table(
            f"{file.name} in memory, at rank 3, to one fit",
            ["Method", "Slabwise", "TensorLy", "Speed-up"],
            _small_rows(np.ascontiguousarray(x), settings),
        )
