"""PARAFAC2 beside TensorLy: planted slices, the vowels, and data far beyond the budget."""

import os
import warnings
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import (
    in_new_process,
    installed,
    megabytes,
    peak_resident,
    print_table,
    timed,
)

_RANK, _COLUMNS = 5, 100


def planted_slices(count):
    """Slices of 400 to 600 rows, with about 10% of noise."""
    rng = np.random.default_rng(0)
    c, h = rng.random((_COLUMNS, _RANK)), np.eye(_RANK) + 0.3 * rng.random((_RANK, _RANK))
    for n in rng.integers(400, 600, count):
        b = np.linalg.qr(rng.standard_normal((n, _RANK))).Q @ h
        x = b * (0.1 + rng.random(_RANK)) @ c.T
        yield x + 0.1 * x.std() * rng.standard_normal(x.shape)


def _tensorly(slices, rank, seed):
    """Its seconds, iterations and fit, with its defaults."""
    from tensorly.decomposition import parafac2
    from tensorly.parafac2_tensor import parafac2_to_slices

    seconds, (model, errors) = timed(parafac2, slices, rank, random_state=seed, return_errors=True)
    squares = [
        np.square(a - b).sum() for a, b in zip(slices, parafac2_to_slices(model), strict=True)
    ]
    return seconds, len(errors), 1 - np.sqrt(sum(squares) / sum(np.vdot(x, x) for x in slices))


def _row(name, slices, rank, n_seeds, settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    sw.parafac2(slices[:20], rank, n_iter_max=2, engine=engine)  # loads the kernels
    seconds, model = timed(sw.parafac2, slices, rank, engine=engine)
    row = [name, rank, seconds, f"{model.fit:.7f}", model.n_reads]
    if not installed("tensorly"):
        return [*row, None, None, None]
    with threadpool_limits(settings.threads):
        runs = [_tensorly(slices, rank, seed) for seed in range(n_seeds)]
    theirs = float(np.median([run[0] for run in runs]))
    return [*row, theirs, f"{max(run[2] for run in runs):.7f}", f"{theirs / seconds:.1f}×"]


def _rows(settings):
    if settings.chosen(["planted"]):
        count = settings.scaled(2000)
        yield _row(f"{count:,} planted slices", list(planted_slices(count)), _RANK, 1, settings)
    path = Path(os.environ.get("SLABWISE_TEST_DATA", "absent"), "tensors/vowels.npz")
    if settings.chosen(["vowels"]) and path.exists():
        data = np.load(path)
        slices = np.split(data["rows"], data["lengths"].cumsum()[:-1])
        for rank in (2, 3, 4):
            yield _row("The vowels, best of five starts", slices, rank, 5, settings)


def _within_budget(count, memory):
    engine = sw.Engine(memory=memory, slices_per_task=50)
    sw.parafac2(
        planted_slices(100), _RANK, n_iter_max=2, tol=0, engine=engine
    )  # loads the libraries
    before = peak_resident()
    model = sw.parafac2(planted_slices(count), _RANK, engine=sw.Engine(memory=memory))
    return before, f"{model.fit:.7f}", model.n_reads


def run(settings):
    header = ["Data", "Rank", "Seconds", "Fit", "Reads", "TensorLy's seconds", "Fit", "Speed-up"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sw.ConvergenceWarning)
        print_table("PARAFAC2, from memory", header, _rows(settings))
    if settings.chosen(["budget"]):
        count = settings.scaled(2000)
        size = 8 * count * 500 * _COLUMNS
        seconds, peak, (before, *facts) = in_new_process(_within_budget, count, size // 20)
        print_table(
            "From an iterator, under a budget of a twentieth of the data",
            ["Data", "Budget", "Peak, after a small fit", "Peak", "Seconds", "Fit", "Reads"],
            [[*map(megabytes, (size, size // 20, before, peak)), seconds, *facts]],
        )
