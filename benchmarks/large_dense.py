"""A dense 500 × 500 × 16,000 tensor (32 GB), written and fitted under a 1 GB budget.

``--only default`` leaves out plain ALS.
"""

import itertools
import shutil
import time
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, print_table, timed
from benchmarks.workloads import planted_factors, planted_slices

_RANK, _MOST_SWEEPS = 16, 5


def _write(path, shape, engine):
    sw.save_tensor(planted_slices(planted_factors(shape, _RANK)), path, engine=engine)


def plain_read(path):
    """Read the chunk files one after another, and do nothing with them."""
    buffer = bytearray(1 << 20)
    files = (file for file in Path(path, "data", "c").rglob("*") if file.is_file())
    for file in sorted(files, key=lambda file: int(file.name)):
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def _default(path, engine):
    return sw.cp(path, _RANK, engine=engine)


def _plain_als(path, engine, fit):
    """From a random start until it reaches ``fit``, and the seconds of each later sweep."""
    ends = []

    def reached(model):
        ends.append(time.perf_counter())
        return model.fit >= fit

    model = sw.cp(path, _RANK, n_iter_max=_MOST_SWEEPS, tol=0, callback=reached, engine=engine)
    return model, [b - a for a, b in itertools.pairwise(ends)]


def _outcome(model):
    """With the worst pair's product of |cosine| over the modes, components paired at their best."""
    units = [f / np.linalg.norm(f, axis=0) for f in planted_factors(model.shape, _RANK)]
    scores = np.prod([np.abs(a.T @ b) for a, b in zip(model.factors, units, strict=True)], axis=0)
    match = scores[linear_sum_assignment(-scores)].min()
    return f"{model.n_reads} reads, fit {model.fit:.5f}, worst factor match {match:.6f}"


def _rows(path, shape, engine, only):
    if not path.exists():
        seconds, peak, _ = in_new_process(_write, path, shape, engine)
        yield "Write", seconds, megabytes(peak), ""
    seconds, peak, model = in_new_process(_default, path, engine)
    yield "The default call", seconds, megabytes(peak), _outcome(model)
    if only == ["default"]:
        return
    before = timed(plain_read, path)[0]
    seconds, peak, (model, sweeps) = in_new_process(_plain_als, path, engine, model.fit - 0.001)
    yield f"Plain ALS, for up to {_MOST_SWEEPS} sweeps", seconds, megabytes(peak), _outcome(model)
    read, sweep = min(before, timed(plain_read, path)[0]), float(np.median(sweeps))
    yield "A plain sequential read", read, "", "the quicker of two"
    yield "A sweep", sweep, "", f"{sweep / read:.2f} × the plain read"


def run(settings):
    shape, path = (500, 500, settings.scaled(16_000)), settings.folder / "large.zarr"
    n_bytes = 8 * np.prod(shape)
    if not path.exists() and shutil.disk_usage(settings.folder).free < 1.2 * n_bytes:
        print(f"\nThe large dense tensor needs {megabytes(1.2 * n_bytes)} of free disk. Skipped.")
        return
    engine = sw.Engine(threads=settings.threads, memory="1GB", progress=False)
    print_table(
        f"Dense {shape}, {megabytes(n_bytes)}, rank {_RANK}, under a budget of 1GB",
        ["Step", "Seconds", "Peak memory", "Result"],
        _rows(path, shape, engine, settings.only),
    )
