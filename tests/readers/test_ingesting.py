import subprocess
import sys

import duckdb
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
from reading import write
from support import run_forked

import slabwise as sw


def test_duplicate_coordinates_are_summed_and_counted(tmp_path, caplog):
    path = write(tmp_path / "x.tns", "1 1 1.5\n2 3 4.0\n1 1 2.0\n1 1 0.5\n")
    tensor = sw.ingest(path, tmp_path / "x.zarr")
    assert (tensor.nnz, tensor.to_numpy().tolist()) == (2, [[4, 0, 0], [0, 0, 4]])
    assert "Summed 2 duplicate" in caplog.text


def test_counts_by_date_keep_their_labels_and_are_transformed_once_summed(tmp_path, caplog):
    days = pd.to_datetime(["2013-01-02", "2013-01-01", "2013-01-02", "2013-01-02"])
    frame = pd.DataFrame({"date": days, "carrier": ["UA", "AA", "UA", "UA"]})
    tensor = sw.ingest(frame, tmp_path / "x.zarr", modes=["date", "carrier"], transform="log1p")
    assert np.allclose(tensor.to_numpy(), np.log([[2, 1], [1, 4]]))
    assert tensor.mode_names == ("date", "carrier")
    assert np.array_equal(tensor.labels[0], np.array(["2013-01-01", "2013-01-02"], "M8[D]"))
    assert tensor.labels[1].tolist() == ["AA", "UA"]
    assert "duplicate" not in caplog.text


def test_a_netcdf_file_keeps_its_names_and_labels(tmp_path):
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    xarray.DataArray(cube, {"b": [0.5, 0.25, 2]}, ("a", "b", "c")).to_netcdf(tmp_path / "x.nc")
    tensor = sw.ingest(tmp_path / "x.nc", tmp_path / "x.zarr", slab_mode="b")
    np.testing.assert_array_equal(tensor.to_numpy(), cube, strict=True)
    assert (tensor.slab_mode, tensor.labels[1].tolist()) == (1, [0.5, 0.25, 2])


def test_a_bad_file_leaves_nothing_and_keeps_the_old_store(tmp_path):
    sw.ingest(write(tmp_path / "good.tns", "1 2 3.0\n"), tmp_path / "x.zarr")
    bad = write(tmp_path / "bad.tns", "1 1 1.0\n1 oops 1.0\n")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(sw.InputError, match="already exists"):
        sw.ingest(bad, tmp_path / "x.zarr")
    for name in ("x.zarr", "new.zarr"):
        with pytest.raises(sw.InputError, match="line 2"):
            sw.ingest(bad, tmp_path / name, overwrite=True, engine=sw.Engine(scratch=tmp_path))
    assert sorted(tmp_path.iterdir()) == before
    assert sw.open_tensor(tmp_path / "x.zarr").to_numpy().tolist() == [[0, 3]]


def test_what_ingest_cannot_do_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(2))
    with pytest.raises(sw.InputError, match="is dense"):
        sw.ingest(tmp_path / "x.npy", tmp_path / "x.zarr", transform="sqrt")
    with pytest.raises(sw.InputError, match="log1p, sqrt, binary"):
        sw.ingest(tmp_path / "absent.tns", tmp_path / "x.zarr", transform="log")
    sw.ingest(write(tmp_path / "x.tns", "1 2 3 3.0\n2 1 1 1.0\n"), tmp_path / "x.zarr")
    with pytest.raises(sw.InputError, match="already a Slabwise store"):
        sw.ingest(tmp_path / "x.zarr", tmp_path / "y.zarr")


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def test_a_npy_file_loads_no_heavy_library(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(2))
    script = """
import sys
from slabwise.engine.workspace import Workspace
from slabwise.readers.formats import read_file
read_file(sys.argv[1], Workspace(10**8, 1))
print(*sys.modules)
"""
    heavy = {"pandas", "duckdb", "scipy", "numba", "zarr", "xarray", "h5py", "dask"}
    assert heavy.isdisjoint(run(script, tmp_path / "x.npy"))


MEASURE = """
import sys, threading, time, psutil, slabwise as sw
small, big, store = sys.argv[1:]
options = {} if big.endswith(("tns", "h5")) else {"modes": ["a", "b"], "value": "v"}
options["engine"] = sw.Engine(memory="48MB", threads=2)
sw.ingest(small, store, **options)
process = psutil.Process()
sizes = [process.memory_info().rss]
def watch():
    while time.sleep(0.005) is None:
        sizes.append(process.memory_info().rss)
threading.Thread(target=watch, daemon=True).start()
print(sw.ingest(big, store, overwrite=True, **options).nnz, max(sizes) - sizes[0])
"""


@pytest.mark.parametrize("ending", ["tns", "csv", "parquet", "h5"])
def test_files_larger_than_the_budget_stay_within_it(tmp_path, ending):
    """As entries, the big file takes 64 MB. The small one loads the libraries and kernels."""
    paths = {n: tmp_path / f"{n}.{ending}" for n in (200_000, 4_000_000)}
    for n, path in paths.items():
        if ending == "h5":
            with h5py.File(path, "w") as file:
                file.create_dataset("X", (n // 1000, 1000, 3), "f8", chunks=True, fillvalue=1)
            continue
        form = {"tns": "(FORMAT csv, DELIMITER ' ', HEADER false)"}.get(ending, "")
        rows = f"SELECT i % 2000 + 1 AS a, i // 2000 + 1 AS b, 0.5 AS v FROM range({n}) t(i)"
        duckdb.execute(f"COPY ({rows}) TO '{path}' {form}")
    result = run_forked(MEASURE, *paths.values(), tmp_path / "x.zarr")
    assert result.returncode == 0, result.stderr
    nnz, growth = map(int, result.stdout.split())
    assert nnz == 4_000_000 * (3 if ending == "h5" else 1)
    assert growth < 48e6
