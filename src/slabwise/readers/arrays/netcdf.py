"""NetCDF files, classic and version 4, decoded by xarray."""

import warnings
from pathlib import Path
from typing import Any

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import import_extra, reading
from slabwise.readers.arrays.labelled import DECODING, choose_array
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.objects import read_object
from slabwise.readers.paths import first_bytes

_RAW = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords"), False)
_UNWRITTEN = 9.969209968386869e36  # what NetCDF puts in a float cell that was never written


def read_netcdf(path: Path, variable: str | None, workspace: Workspace) -> DenseInput | SparseInput:
    xarray = import_extra("xarray", "netcdf", path)
    import_extra("netCDF4", "netcdf", path)
    with reading(path, "NetCDF"):
        groups = xarray.open_groups(path.absolute(), engine="netcdf4", cache=False, **_RAW)
        for dataset in groups.values():
            workspace.callback(dataset.close)
        # The library reads the absent end of a classic file as zeros.
        if first_bytes(path, 3) == b"CDF" and path.stat().st_size < groups["/"].nbytes:
            raise InputError(f"{path} is shorter than its header says. Copy or write it again.")
        decoded = {name: _decoded(xarray, dataset) for name, dataset in groups.items()}
        return read_object(choose_array(path, decoded, variable), workspace)


def _decoded(xarray: Any, dataset: Any) -> Any:
    for array in dataset.data_vars.values():
        if array.dtype.kind == "f" and array.dtype.itemsize >= 4:
            array.attrs.setdefault("_FillValue", array.dtype.type(_UNWRITTEN))
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        try:
            return xarray.decode_cf(dataset, **DECODING)
        except ValueError:  # times such as "months since 1960" have no dates, and stay numbers
            return xarray.decode_cf(dataset, decode_times=False, **DECODING)
