"""``ingest`` of event tables, against pandas and SciPy in memory."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

import slabwise as sw
from benchmarks.harness import best_time, print_table

_COLUMNS = {"modes": ["user", "item"], "value": "n"}


def _events(settings):
    generator, n = np.random.default_rng(0), settings.scaled(10_000_000)
    users = np.array([f"u{at}" for at in range(n // 100 + 1)], object)
    columns = generator.choice(users, n), generator.integers(20_000, size=n)
    return pd.DataFrame({"user": columns[0], "item": columns[1], "n": generator.random(n).round(3)})


def _write(settings):
    if not (folder := settings.folder / "parts").exists():
        frame = _events(settings)
        frame.to_csv(settings.folder / "events.csv", index=False)
        frame.to_parquet(settings.folder / "events.parquet")
        folder.mkdir()
        for at in range(100):
            frame[100 * at :][:100].to_parquet(folder / f"{at}.parquet")


def _through_pandas(path):
    frame = pd.read_csv(path, engine="pyarrow") if path.suffix == ".csv" else pd.read_parquet(path)
    rows, columns = (pd.factorize(frame[name], sort=True)[0] for name in _COLUMNS["modes"])
    return sparse.coo_array((frame["n"], (rows, columns))).tocsr()


def _rows(settings):
    engine, store = sw.Engine(threads=settings.threads, progress=False), settings.folder / "x.zarr"
    for name in ("events.csv", "events.parquet", "parts"):
        path = settings.folder / name
        ours = partial(sw.ingest, path, store, overwrite=True, engine=engine, **_COLUMNS)
        assert ours().nnz == _through_pandas(path).nnz
        ours, theirs = best_time(ours, 2), best_time(partial(_through_pandas, path), 2)
        yield name, ours, theirs, f"{theirs / ours:.2f}×"


def run(settings):
    _write(settings)
    print_table(
        f"{settings.scaled(10_000_000):,} events; parts is 100 Parquet files of 100 rows",
        ["Source", "Seconds to a store", "pandas, to a matrix in memory", "Speed-up"],
        _rows(settings),
    )
