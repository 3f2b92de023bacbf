import io
import pickle
import struct
import sys
import zipfile

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import sparse
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from reading import read, refusal, write

from slabwise.engine.workspace import Workspace
from slabwise.readers.formats import read_file

CUBE = np.arange(24.0).reshape(2, 3, 4)
MATRIX = np.array([[0, 2.0, 0], [3, 0, 4]])
SPTENSOR = {"subs": [[1.0, 3, 1], [2, 1, 4]], "vals": [[5.0], [6]], "size": [[2.0, 3, 9]]}


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_v73(path, variables):
    """As MATLAB lays it out: a text header before the HDF5 data, and modes in reverse."""

    def put(group, name, value):
        if isinstance(value, dict):
            for key, field in value.items():
                put(group.require_group(name), key, field)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            links, refs = np.empty(value.shape, h5py.ref_dtype), group.file.require_group("#refs#")
            for at, item in np.ndenumerate(value):
                put(refs, key := f"{name}{at}", item)
                links[at] = refs[key].ref
            group.create_dataset(name, data=links.T).attrs["MATLAB_class"] = np.bytes_("cell")
        elif isinstance(value, np.ndarray) and value.dtype.kind == "U":
            group[name] = np.array([list(map(ord, line)) for line in value], np.uint16).T
            group[name].attrs["MATLAB_class"] = np.bytes_("char")
        elif scipy.sparse.issparse(value):
            parts = {"data": value.data, "ir": value.indices, "jc": value.indptr}
            group.create_group(name).attrs["MATLAB_sparse"] = value.shape[0]
            for key, part in parts.items():
                group[name][key] = part if key == "data" else part.astype(np.uint64)
        else:
            group[name] = np.transpose(value)
            group[name].attrs["MATLAB_class"] = np.bytes_("char" if name == "text" else "double")

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def as_dataset(arrays):
    return xarray.Dataset(
        {name: ([f"{name}{at}" for at in range(a.ndim)], a) for name, a in arrays.items()}
    )


def save_zarr(version):
    def save(path, arrays):
        group = zarr.open_group(path, mode="w", zarr_format=version)
        for name, array in arrays.items():
            group.create_array(name, data=array)

    return save


WRITERS = {
    "x.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "v5.mat": lambda path, arrays: scipy.io.savemat(path, arrays),
    "v7.mat": lambda path, arrays: scipy.io.savemat(path, arrays, do_compression=True),
    "v73.mat": save_v73,
    "x.h5": save_hdf5,
    "v3.nc": lambda path, arrays: as_dataset(arrays).to_netcdf(path, format="NETCDF3_CLASSIC"),
    "v4.nc": lambda path, arrays: as_dataset(arrays).to_netcdf(path),
    "v2.zarr": save_zarr(2),
    "v3.zarr": save_zarr(3),
}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=8)
@given(hnp.arrays(st.sampled_from(["f8", "f4", "i2"]), hnp.array_shapes(min_dims=2, max_dims=4)))
def test_arrays_read_back(tmp_path_factory, name, array):
    array = np.where(array == -32767, 0, array)  # which NetCDF keeps for cells never written
    path = tmp_path_factory.mktemp("arrays") / name
    WRITERS[name](path, {"X": array})
    np.testing.assert_array_equal(read(path).dense, array, strict=True)


@pytest.mark.parametrize("name", WRITERS)
def test_one_of_several_arrays_must_be_chosen(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, {"axis": np.arange(4.0), "y": MATRIX, "X": CUBE})
    for options in ({}, {"variable": "Z"}):
        assert refusal(path, **options).endswith('"X" (2 × 3 × 4), "y" (2 × 3).')
    assert np.array_equal(read(path, variable="y").dense, MATRIX)
    assert "does not apply" in refusal(path, variable="X", index_base=0)


@pytest.mark.parametrize("name", [name for name in WRITERS if "zarr" not in name])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, {"X": np.random.default_rng(0).random((20, 20, 20))})
    assert name in refusal(write(path, path.read_bytes()[:-5000]))


def test_a_npy_file_is_mapped_and_a_short_one_refused(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.asfortranarray(CUBE.astype(">f4")))
    with Workspace(10**8, 1) as workspace:
        array = read_file(path, workspace).array
    assert isinstance(array, np.memmap)
    assert np.array_equal(array, CUBE)
    assert "x2.npy" in refusal(write(tmp_path / "x2.npy", path.read_bytes()[:-8]))
    assert "does not apply" in refusal(path, variable="X")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    trap = np.array([[Trap(tmp_path / "sprung")] * 2] * 2)
    np.save(tmp_path / "a.npy", trap)
    np.savez(tmp_path / "b.npz", X=trap)
    np.savez(tmp_path / "c.npz", data=trap, shape=trap, format=trap)
    np.savez(tmp_path / "d.npz", data=trap, shape=trap, coords=trap)
    for name in ("e.npy", "f.pkl", "g"):
        write(tmp_path / name, pickle.dumps(trap))
    for path in sorted(tmp_path.iterdir()):
        assert path.name in refusal(path)
    assert not (tmp_path / "sprung").exists()


def test_sparse_npz_files_stay_sparse(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(MATRIX))
    sparse.save_npz(tmp_path / "b.npz", sparse.COO(MATRIX))
    for name in ("a.npz", "b.npz"):
        assert read(tmp_path / name).entries == {(0, 1): 2, (1, 0): 3, (1, 2): 4}


def test_a_big_npz_is_unpacked_and_a_big_mat_refused(tmp_path):
    array = np.zeros((100, 100, 50))
    array[3, 4, 5] = 1
    WRITERS["x.npz"](tmp_path / "x.npz", {"X": array})
    assert np.array_equal(read(tmp_path / "x.npz", memory=10**6).dense, array)
    for value in (array, {"data": array, "size": array.shape}):
        WRITERS["v7.mat"](tmp_path / "x.mat", {"X": value})
        assert "at least 12.1MB" in refusal(tmp_path / "x.mat", memory=10**6)


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
def test_matlab_structs_and_sparse_matrices(tmp_path, name):
    path = tmp_path / name
    variables = {
        "T": {"data": CUBE, "size": [[2.0, 3, 4]]},
        "S": SPTENSOR,
        "M": scipy.sparse.csc_array(MATRIX),
        "bad": {**SPTENSOR, "size": [[2.0, 2, 9]]},
        "other": {"a": MATRIX},
        "text": np.array(["ab", "cd"]) if name == "v7.mat" else np.ones((2, 2), np.uint16),
    }
    WRITERS[name](path, variables)
    assert np.array_equal(read(path, variable="T").dense, CUBE)
    result = read(path, variable="S")
    assert (result.shape, result.entries) == ((2, 3, 9), {(0, 2, 0): 5, (1, 0, 3): 6})
    assert np.array_equal(read(path, variable="M").dense, MATRIX)
    assert "not in its shape" in refusal(path, variable="bad")
    for variable in ("text", "other"):
        assert '"T" (2 × 3 × 4)' in refusal(path, variable=variable)


def cells(*rows):
    array = np.empty((len(rows), len(rows[0])), object)
    for at in np.ndindex(array.shape):
        array[at] = rows[at[0]][at[1]]
    return array


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
def test_arrays_inside_matlab_structs_and_cells_count(tmp_path, name):
    path = tmp_path / name
    runs = cells([MATRIX, {"X": CUBE + 1}], [2 * MATRIX, 3 * MATRIX])
    WRITERS[name](path, {"eem": {"X": CUBE}, "conc": np.eye(2), "runs": runs})
    assert all(each in refusal(path) for each in ('"eem.X" (2 × 3 × 4)', '"conc"', '"runs{4}"'))
    for variable, expected in {"eem.X": CUBE, "runs{2}": 2 * MATRIX, "runs{3}.X": CUBE + 1}.items():
        assert np.array_equal(read(path, variable=variable).dense, expected)
    WRITERS[name](path, {"X": {"data": CUBE}, "settings": {"slits": np.eye(2)}})
    assert np.array_equal(read(path).dense, CUBE)
    assert np.array_equal(read(path, variable="X.data").dense, CUBE)


def test_a_matlab_struct_array_is_indexed_from_1(tmp_path):
    batch = np.array([(CUBE,), (-CUBE,)], [("X", object)])
    scipy.io.savemat(tmp_path / "x.mat", {"batch": batch})
    assert np.array_equal(read(tmp_path / "x.mat", variable="batch(2).X").dense, -CUBE)


def test_a_matlab_string_or_table_does_not_hide_the_arrays(tmp_path):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    def saved(variables):
        scipy.io.savemat(file := io.BytesIO(), variables)
        return file.getvalue()

    texts = b"".join(element(1, text) for text in (b"title", b"MCOS", b"string"))
    handle = saved({"h": np.ones((6, 1), np.uint32)})[128:]
    opaque = element(14, element(6, struct.pack("<II", 17, 0)) + texts + handle)
    whole = saved({"X": CUBE})
    path = write(tmp_path / "x.mat", whole[:128] + opaque + whole[128:])
    assert np.array_equal(read(path).dense, CUBE)


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
def test_a_dataset_object_brings_its_labels_and_tells_what_it_excludes(tmp_path, name, caplog):
    one, text = np.ones((1, 1)), np.array
    dataset = {
        "data": CUBE,
        "title": cells([text(["Sample"])], [text(["Emission"])], [one]),
        "label": cells([text(["b ", "aa"])], [one], [one]),
        "axisscale": cells([[[1.0, 2]]], [[[250.5, 251, 252]]], [[[7.0, 7, 8, 9]]]),
        "include": cells([[[1.0, 2]]], [[[1.0, 3]]], [[[1.0, 2, 3, 4]]]),
    }
    WRITERS[name](tmp_path / name, {"EEM": dataset})
    result = read(tmp_path / name)
    assert np.array_equal(result.dense, CUBE)
    assert result.names == ("Sample", "Emission", "mode_2")
    assert result.labels == [["b", "aa"], [250.5, 251, 252], None]
    assert 'include leaves out 1 of the 3 rows of "Emission".' in caplog.text


@pytest.mark.parametrize("members", [["X"], ["data", "shape", "coords"]])
def test_a_npz_that_declares_more_than_it_holds_is_refused(tmp_path, members):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 3}
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        for name in members:
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    assert "declares the shape 100,000 × " in refusal(tmp_path / "x.npz")


def test_parts_of_a_v73_array_are_in_matlab_order(tmp_path):
    save_v73(tmp_path / "x.mat", {"X": CUBE})
    with Workspace(10**8, 1) as workspace:
        array = read_file(tmp_path / "x.mat", workspace).array
        assert np.array_equal(array[1:, :2], CUBE[1:, :2])


@pytest.mark.filterwarnings("ignore:The data type")  # of the strings that xarray writes
@pytest.mark.parametrize("form", ["x.nc", "x.h5", "2.zarr", "3.zarr", "2.zarr/t", "3.zarr/t"])
def test_names_coordinates_and_packing_carry_over(tmp_path, form):
    values = np.where(CUBE == 5, np.nan, CUBE / 2 + 100)
    days = pd.date_range("2024-01-01", periods=4, unit="ns")
    dataset = xarray.Dataset(
        {"t": (("site", "depth", "day"), values)}, {"site": ["b", "a"], "day": days}
    )
    packed = {"t": {"dtype": "i2", "scale_factor": 0.5, "add_offset": 100.0, "_FillValue": -9}}
    if "zarr" in form:
        version = int(form[0])
        dataset.to_zarr(
            tmp_path / form[:6], encoding=packed, zarr_format=version, consolidated=False
        )
    else:
        dataset.to_netcdf(tmp_path / form, encoding=packed, engine="netcdf4")
    result = read(tmp_path / form)
    np.testing.assert_array_equal(result.dense, values)
    assert result.names == ("site", "depth", "day")
    assert result.labels == [["b", "a"], None, list(days)]


def test_netcdf_cells_that_were_never_written_are_missing(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        group = file.createGroup("run")
        group.createDimension("time", 2)
        group.createDimension("x", 2)
        group.createVariable("v", "f4", ("time", "x"))[0] = [1, 2]
        time = group.createVariable("time", "i4", ("time",))
        time[:], time.units = [0, 1], "months since 1960-01-01"
    result = read(tmp_path / "x.nc", variable="/run/v")
    np.testing.assert_array_equal(result.dense, [[1, 2], [np.nan, np.nan]])
    assert result.labels[0] == [0, 1]


def test_packed_plain_arrays_are_decoded(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["g/X"] = CUBE.astype("i2")
        file["g/X"].attrs["scale_factor"] = 0.5
    assert np.array_equal(read(tmp_path / "x.h5").dense, CUBE / 2)
    zarr.create_array(tmp_path / "x.zarr", data=CUBE, attributes={"scale_factor": 0.5})
    assert np.array_equal(read(tmp_path / "x.zarr").dense, CUBE / 2)


@pytest.mark.parametrize("version", [2, 3])
def test_a_plain_zarr_array_is_used_in_place(tmp_path, version):
    zarr.create_array(tmp_path / "x", data=CUBE, zarr_format=version)
    with Workspace(10**8, 1) as workspace:
        for location in (tmp_path / "x", (tmp_path / "x").as_uri()):
            array = read_file(location, workspace).array
            assert isinstance(array, zarr.Array)
            assert np.array_equal(array[:], CUBE)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    save_hdf5(tmp_path / "x.h5", {"X": CUBE})
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "hdf5 extra" in refusal(tmp_path / "x.h5")


def test_what_is_not_a_file_of_data_is_named(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.tns")
    assert "is a folder" in refusal(tmp_path)
    assert "Save the sheet as CSV" in refusal(write(tmp_path / "x.xlsx", "PK"))
    assert "save_tensor" in refusal(CUBE)
