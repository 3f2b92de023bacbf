"""Other programs' Zarr data. Plain arrays are used in place, and xarray's go through xarray."""

import os
from pathlib import PurePosixPath

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import choose, import_extra, reading
from slabwise.readers.arrays.labelled import DECODING, choose_array
from slabwise.readers.arrays.packing import packing, refuse_packed
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.objects import read_object
from slabwise.store.foreign import dimension_names, open_arrays

_NOT_ZARR = (
    ".tns",
    ".mtx",
    ".gz",
    ".csv",
    ".tsv",
    ".parquet",
    ".npy",
    ".npz",
    ".mat",
    ".h5",
    ".nc",
)


def read_zarr(
    location: str, variable: str | None, workspace: Workspace
) -> DenseInput | SparseInput:
    if "://" in location and PurePosixPath(location).suffix.lower() in _NOT_ZARR:
        raise InputError(f"Only Zarr data is read from a URL. Download {location} first.")
    with reading(location, "Zarr"):
        arrays = open_arrays(location)
        named = {name for name, array in arrays.items() if dimension_names(array)}
        if "" in arrays:
            if variable is not None:
                raise InputError(f"{location} is a single array. Leave variable (--variable) out.")
            path = ""
        else:
            bounds = {array.attrs.get("bounds") for array in arrays.values()}
            shapes = {
                name: array.shape
                for name, array in arrays.items()
                if array.dtype.kind in "biufc" and (name not in bounds or name == variable)
            }
            path = choose(location, shapes, variable)
        array = arrays[path]
        # In v2, xarray keeps its mark for missing cells as the array's fill value.
        from_xarray = "_ARRAY_DIMENSIONS" in array.attrs or packing(array.attrs)
        if path in named and (from_xarray or len(named) > 1):
            whole = location if "://" in location else os.path.abspath(location)
            group, _, name = f"{whole}/{path}".rstrip("/").rpartition("/")
            return _through_xarray(group, name, workspace)
        refuse_packed(array.attrs, location)
        return DenseInput(array, dimension_names(array))


def _through_xarray(group: str, name: str, workspace: Workspace) -> DenseInput | SparseInput:
    xarray = import_extra("xarray", "netcdf", group)
    dataset = xarray.open_dataset(
        group, engine="zarr", chunks=None, cache=False, consolidated=False, **DECODING
    )
    workspace.callback(dataset.close)
    return read_object(choose_array(group, {"": dataset}, name), workspace)
