"""A dense 500 × 500 × 16,000 tensor (32 GB), written and fitted under a 1 GB budget."""

import itertools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, print_table, timed
from benchmarks.workloads import planted_factors, planted_slices

_RANK = 16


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


def _fit(path, engine, options):
    ends = []
    model = sw.cp(
        path, _RANK, callback=lambda _: ends.append(time.perf_counter()), engine=engine, **options
    )
    return model, [b - a for a, b in itertools.pairwise(ends)]


def _match(model, planted):
    """The worst pair's product of |cosine| over the modes, with components paired at their best."""
    units = [factor / np.linalg.norm(factor, axis=0) for factor in planted]
    scores = np.prod([np.abs(a.T @ b) for a, b in zip(model.factors, units, strict=True)], axis=0)
    return scores[linear_sum_assignment(-scores)].min()


def _rows(path, shape, engine):
    seconds, peak, _ = in_new_process(_write, path, shape, engine)
    yield "Write", seconds, megabytes(peak), ""
    before = timed(plain_read, path)[0]
    seconds, peak, (model, sweeps) = in_new_process(
        _fit, path, engine, {"init": "svd", "tol": 1e-5}
    )
    read, sweep = (before + timed(plain_read, path)[0]) / 2, float(np.median(sweeps))
    match = _match(model, planted_factors(shape, _RANK))
    outcome = f"{model.n_reads} reads, fit {model.fit:.5f}, worst factor match {match:.6f}"
    yield 'Fit from `init="svd"`', seconds, megabytes(peak), outcome
    yield "A plain sequential read", read, "", ""
    yield "A sweep", sweep, "", f"{sweep / read:.2f} × the plain read"


def run(settings):
    shape = (500, 500, settings.scaled(16_000))
    n_bytes = 8 * np.prod(shape)
    if shutil.disk_usage(settings.folder).free < 1.2 * n_bytes:
        print(f"\nThe large dense tensor needs {megabytes(1.2 * n_bytes)} of free disk. Skipped.")
        return
    engine = sw.Engine(threads=settings.threads, memory="1GB", progress=False)
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        print_table(
            f"Dense {shape}, {megabytes(n_bytes)}, rank {_RANK}, under a budget of 1GB",
            ["Step", "Seconds", "Peak memory", "Result"],
            _rows(Path(folder, "large.zarr"), shape, engine),
        )
