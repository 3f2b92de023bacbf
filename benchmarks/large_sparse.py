"""200 million non-zeros, ingested from files and fitted under a 1 GB budget."""

import tempfile
from pathlib import Path

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, print_table
from benchmarks.workloads import write_zipf_parts

_SHAPE, _EXPONENT, _SWEEPS = (120_000, 90_000, 29_000), 0.9, 5


def _ingest(files, store, engine):
    modes = [f"mode{n}" for n in range(len(_SHAPE))]
    return sw.ingest(files, store, modes=modes, value="count", transform="log1p", engine=engine).nnz


def _fit(store, engine):
    return sw.cp(store, 16, n_iter_max=_SWEEPS, tol=0, engine=engine).n_reads


def _rows(parts, store, engine):
    seconds, peak, nnz = in_new_process(_ingest, parts / "*.parquet", store, engine)
    yield "Ingest", seconds, megabytes(peak), f"{nnz:,} non-zeros"
    seconds, peak, n_reads = in_new_process(_fit, store, engine)
    yield f"{_SWEEPS} sweeps at rank 16", seconds, megabytes(peak), f"{n_reads} reads"


def run(settings):
    parts = settings.folder / "large-sparse"
    if not parts.exists():
        write_zipf_parts(parts, _SHAPE, _EXPONENT, settings.scaled(202_000_000))
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        engine = sw.Engine(threads=settings.threads, memory="1GB", scratch=folder, progress=False)
        print_table(
            f"Sparse {_SHAPE} from Parquet files, under a budget of 1GB",
            ["Step", "Seconds", "Peak memory", "Result"],
            _rows(parts, Path(folder, "large.zarr"), engine),
        )
