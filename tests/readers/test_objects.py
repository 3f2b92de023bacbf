import dask.array
import numpy as np
import pandas as pd
import pytest
import pyttb
import scipy.sparse
import sparse
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from reading import convert

from slabwise import InputError
from slabwise.engine.workspace import Workspace
from slabwise.readers.objects import read_object

CUBE = np.arange(24.0).reshape(2, 3, 4)
CELLS = st.sampled_from([0.0, 0.0, 1.5, -2.0])


@pytest.mark.parametrize(
    "make",
    [
        np.ndarray.tolist,
        dask.array.from_array,
        zarr.array,
        xarray.DataArray,
        lambda array: xarray.DataArray(array).chunk().to_dataset(name="x"),
        lambda array: xarray.DataArray(sparse.COO(array)),
        pyttb.tensor,
        lambda array: pyttb.tensor(array).to_sptensor(),
        sparse.COO,
        sparse.DOK,
    ],
)
@pytest.mark.parametrize("array", [CUBE, np.zeros((2, 2))])
def test_objects_give_their_cells(make, array):
    assert np.array_equal(convert(make(array)).dense, array)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dia"])
@given(hnp.arrays(float, hnp.array_shapes(min_dims=2, max_dims=2), elements=CELLS))
def test_scipy_matrices_give_their_cells_in_any_batches(form, array):
    memory = 1000 if form[0] == "c" else 10**6
    matrix = scipy.sparse.coo_matrix(array).asformat(form)
    assert np.array_equal(convert(matrix, memory=memory).dense, array)


def test_arrays_are_not_copied_and_masks_are_kept():
    masked = np.ma.masked_equal(CUBE, 5)
    with Workspace(10**8, 1) as workspace:
        assert read_object(masked, workspace).array is masked
        assert read_object(xarray.DataArray(CUBE), workspace).array is CUBE
        assert np.array_equal(read_object(list(masked), workspace).array.mask, masked.mask)


def test_an_xarray_in_a_file_stays_there_and_follows_its_selection(tmp_path):
    xarray.DataArray(CUBE, {"a": [7, 5]}, ("a", "b", "c")).to_netcdf(tmp_path / "x.nc")
    with xarray.open_dataarray(tmp_path / "x.nc") as array:
        with Workspace(10**8, 1) as workspace:
            assert not isinstance(read_object(array, workspace).array, np.ndarray)
        result = convert(array.isel(c=slice(1, 3)).transpose("c", "a", "b"))
    assert np.array_equal(result.dense, CUBE[:, :, 1:3].transpose(2, 0, 1))
    assert (result.names, result.labels) == (("c", "a", "b"), [None, [7, 5], None])


def test_an_undecoded_xarray_is_decoded():
    array = xarray.DataArray([[2, -9]], attrs={"_FillValue": -9, "scale_factor": 0.5})
    np.testing.assert_array_equal(convert(array).dense, [[1, np.nan]])


def test_coordinates_that_repeat_are_no_labels(caplog):
    assert convert(xarray.DataArray(np.eye(2), {"a": [1, 1]}, ("a", "b"))).labels == [None, None]
    assert "no labels" in caplog.text


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        (None, "not NoneType"),
        ({"a": 1}, "not dict"),
        ([[1, 2], [3]], "does not make an array"),
        (pd.DataFrame(np.eye(2)), "ingest"),
        (sparse.COO.from_numpy(CUBE, fill_value=1.0), "fill_value"),
        (dask.array.ones((2, 2))[dask.array.ones(2) > 0], "compute_chunk_sizes"),
        (xarray.Dataset({"u": ("a", [1]), "v": ("a", [2])}), '"u", "v"'),
    ],
)
def test_what_is_no_tensor_is_named(obj, expected):
    with pytest.raises(InputError, match=expected):
        convert(obj)
