import csv
import io
import os
from xml.etree import ElementTree

import fsspec
import numpy as np
import pandas as pd
import pytest
import sparse
import xarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from reading import read, write

import slabwise as sw
from slabwise.engine.workspace import Workspace
from slabwise.readers.exports.tables import write_tables
from slabwise.readers.exports.tensors import write_tensor

pytestmark = pytest.mark.syncs
TABLE = pd.DataFrame({"x": [0.1, -2.0]})


def export(tensor, path, overwrite=False):
    with Workspace(5000, 1) as workspace:  # so that even a small tensor takes several batches
        write_tensor(tensor, path, workspace, overwrite)


@given(
    hnp.arrays(
        st.sampled_from(["f8", "f4", "i4", "?"]),
        hnp.array_shapes(min_dims=2, max_dims=4),
        elements={"allow_nan": False, "allow_infinity": False},
    ),
    st.booleans(),
    st.sampled_from(["x.tns", "x.tns.gz"]),
)
def test_a_tensor_reads_back_exactly(tmp_path_factory, array, is_sparse, name):
    folder = tmp_path_factory.mktemp("export")
    array = array / 100 if array.dtype == "f8" else array  # so that the norm is finite
    source = sparse.COO.from_numpy(array) if is_sparse else array
    export(sw.save_tensor(source, folder / "x.zarr", slab_mode=1), folder / name)
    assert np.array_equal(read(folder / name).dense, array)


def test_other_programs_see_plain_frostt_text(tmp_path):
    export(sw.save_tensor([[0, 0.1], [0, 0]], tmp_path / "x.zarr"), tmp_path / "x.tns")
    assert np.loadtxt(tmp_path / "x.tns").tolist() == [1, 2, 0.1]


def test_missing_cells_are_not_exported_as_zeros(tmp_path):
    tensor = sw.save_tensor([[1, np.nan], [0, 2]], tmp_path / "x.zarr")
    with pytest.raises(sw.InputError, match=r"\(0, 1\)"):
        export(tensor, tmp_path / "x.tns")
    assert os.listdir(tmp_path) == ["x.zarr"]


def test_only_an_earlier_tns_export_is_replaced(tmp_path):
    tensor = sw.save_tensor(np.eye(2), tmp_path / "x.zarr")
    (tmp_path / "folder.tns").mkdir()
    for path in (write(tmp_path / "mine.tns", "1 1 7\n"), tmp_path / "folder.tns"):
        with pytest.raises(sw.InputError, match="never overwritten"):
            export(tensor, path, overwrite=True)
    assert (tmp_path / "mine.tns").read_text() == "1 1 7\n"
    export(tensor, tmp_path / "x.tns")
    with pytest.raises(sw.InputError, match="--overwrite"):
        export(tensor, tmp_path / "x.tns")
    export(sw.save_tensor(np.eye(3), tmp_path / "y.zarr"), tmp_path / "x.tns", overwrite=True)
    assert read(tmp_path / "x.tns").shape == (3, 3)


DAYS = pd.date_range("2024-01-01", periods=4, unit="ns")
LABELLED = {"mode_names": ["value", "a/b", "day"], "labels": [["007", "=Zoë"], None, DAYS]}


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_parquet_lists_each_cell_under_its_labels(tmp_path, kind):
    array = np.arange(24.0).reshape(2, 3, 4)
    array[1, 1, 1] = np.nan if kind == "dense" else 0
    source = array if kind == "dense" else sparse.COO(array)
    export(sw.save_tensor(source, tmp_path / "x", **LABELLED), tmp_path / "x.parquet")
    table = pd.read_parquet(tmp_path / "x.parquet").set_index(LABELLED["mode_names"])
    cells = pd.MultiIndex.from_product([["007", "=Zoë"], range(3), DAYS])
    assert len(table) == (24 if kind == "dense" else 22)
    np.testing.assert_array_equal(table["value_2"].reindex(cells, fill_value=0), array.ravel())


@pytest.mark.parametrize(("dtype", "odd"), [("f4", np.nan), ("u2", 65535), ("u1", 255), ("?", 1)])
def test_netcdf_opens_in_xarray_with_its_labels_and_reads_back(tmp_path, dtype, odd):
    array, path = np.arange(24).reshape(2, 3, 4).astype(dtype), tmp_path / "x.nc"
    array[1, 2, 3] = odd
    export(tensor := sw.save_tensor(array, tmp_path / "x", **LABELLED), path)
    with xarray.open_dataarray(path) as opened:
        np.testing.assert_array_equal(opened, array)
        assert opened.dims == ("value", "a_b", "day")
        assert (list(opened["value"]), list(opened.indexes["day"])) == (["007", "=Zoë"], list(DAYS))
    np.testing.assert_array_equal(read(path).dense, array)
    export(tensor, path, overwrite=True)
    xarray.DataArray(array).to_netcdf(path)
    with pytest.raises(sw.InputError, match="never overwritten"):
        export(tensor, path, overwrite=True)


@pytest.mark.parametrize("name", ["x[1].tns.gz", "x.parquet", "x.nc"])
def test_a_tensor_is_exported_to_a_url_and_replaces_only_an_export(tmp_path, name):
    tensor, url = sw.save_tensor(np.eye(2), tmp_path / "x"), f"memory://{tmp_path.name}/{name}"
    export(tensor, url)
    options = {"modes": tensor.mode_names, "value": "value"} if "parquet" in name else {}
    assert np.array_equal(read(url, **options).dense, np.eye(2))
    with pytest.raises(sw.InputError, match="already exists"):
        export(tensor, url)
    export(tensor, url, overwrite=True)
    fsspec.filesystem("memory").pipe_file(url, b"mine")
    with pytest.raises(sw.InputError, match="never overwritten"):
        export(tensor, url, overwrite=True)


def test_tables_at_a_url_replace_the_earlier_ones_and_nothing_else(tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out[1]"
    write_tables({"a": TABLE, "b": TABLE}, url)
    memory.pipe_file(f"{url}/mine.csv", b"keep")
    with pytest.raises(sw.InputError, match="--overwrite"):
        write_tables({"b": TABLE}, url)
    write_tables({"b": TABLE * 2}, url, overwrite=True)
    found = [os.path.basename(key) for key in memory.find(url) if key.endswith("csv")]
    assert found == ["b.csv", "mine.csv"]
    with memory.open(f"{url}/b.csv") as file:
        assert pd.read_csv(file).equals(TABLE * 2)


def test_a_sparse_tensor_is_not_filled_in_for_netcdf(tmp_path):
    with pytest.raises(sw.InputError, match=r"\.parquet"):
        export(sw.save_tensor(sparse.eye(2), tmp_path / "x"), tmp_path / "x.nc")


def test_tables_as_parquet_keep_their_types(tmp_path):
    table = TABLE.set_axis(DAYS[:2].rename("day"))
    (path,) = write_tables({"day": table}, tmp_path / "out", form="parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(path), table.reset_index())


def test_labels_and_headers_stay_text(tmp_path):
    kept, formulas = ["<b>", "$x$", 'a"b', "007", "-5", "é,\n"], ["=1+1", "+a", "-a", "@a", " =1"]
    table = pd.DataFrame({"@w": -0.1}, pd.Index(kept + formulas, name="=mode"))
    (path,) = write_tables({"t": table}, tmp_path / "out")
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=mode", "'@w"]
    assert rows == [[label, -0.1] for label in kept + [f"'{each}" for each in formulas]]
    assert path.read_bytes().startswith("\ufeff".encode())


def test_names_of_tables_cannot_leave_the_folder_or_collide(tmp_path):
    paths = write_tables(dict.fromkeys(["../a", "b", "B", ""], TABLE), tmp_path / "out")
    assert [path.name for path in paths] == ["___a.csv", "b.csv", "B_.csv", "_.csv"]
    assert os.listdir(tmp_path) == ["out"]
    assert all(pd.read_csv(path).equals(TABLE) for path in paths)


def test_a_second_export_replaces_the_first_and_nothing_else(tmp_path):
    write(tmp_path / "mine.csv", "keep")
    write_tables({"a": TABLE, "b": TABLE}, tmp_path)
    with pytest.raises(sw.InputError, match="--overwrite"):
        write_tables({"c": TABLE}, tmp_path)
    with pytest.raises(sw.InputError, match="never overwritten"):
        write_tables({"mine": TABLE}, tmp_path, overwrite=True)
    write_tables({"b": TABLE * 2}, tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == ["b.csv", "mine.csv"]
    assert pd.read_csv(tmp_path / "b.csv").equals(TABLE * 2)
    assert (tmp_path / "mine.csv").read_text() == "keep"


def test_a_full_disk_keeps_the_earlier_export(tmp_path, monkeypatch):
    write_tables({"a": TABLE}, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(_, path, **options):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", fail)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(sw.StoreError, match="No space"):
            write_tables({"a": TABLE}, folder, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_control_characters_are_shown_escaped_and_never_cut_off(tmp_path):
    odd, x = "a\0\x1b[2J", np.outer([1.0, 2], [3, 4])
    tensor = sw.save_tensor(x, tmp_path / "x", mode_names=[odd, "b"], labels={1: [odd, "c"]})
    model = sw.cp(tensor, 1)
    for text in (repr(tensor), tensor._repr_html_(), repr(model), model._repr_html_()):
        assert r"a\x00\x1b[2J" in text
        assert "\x1b" not in text
    model.plot().savefig(tmp_path / "x.svg")
    assert ElementTree.parse(tmp_path / "x.svg").getroot().tag.endswith("svg")
    with pytest.raises(sw.InputError, match="zero byte"):
        export(tensor, tmp_path / "x.nc")
    with pytest.raises(sw.InputError, match=r"ud800.*lone surrogate"):
        sw.save_tensor(x, tmp_path / "y", mode_names=["\ud800", "b"])


@pytest.mark.slow
def test_exports_go_to_a_bucket(s3, tmp_path):
    tensor = sw.save_tensor(np.eye(2), tmp_path / "x")
    export(tensor, "s3://bucket/exports/x[1].parquet")
    content = io.BytesIO(s3[0].cat_file("bucket/exports/x[1].parquet"))
    assert pd.read_parquet(content)["value"].tolist() == [1, 0, 0, 1]
