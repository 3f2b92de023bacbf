"""Which reader a file goes to. Each is imported only when it is needed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.objects import is_data_frame, read_object
from slabwise.readers.options import Options
from slabwise.readers.paths import find_files, first_bytes, is_parquet, suffix

_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_ARRAY_SUFFIXES = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), "hdf5"),
    **dict.fromkeys((".nc", ".nc4", ".cdf", ".netcdf"), "netcdf"),
    **{".npy": "npy", ".npz": "npz", ".mat": "matlab"},
}
_ARRAY_STARTS = {
    b"\x93NUMPY": "npy",
    b"MATLAB ": "matlab",
    b"\x89HDF": "hdf5",
    **dict.fromkeys((b"CDF\x01", b"CDF\x02", b"CDF\x05"), "netcdf"),
}
_NOT_READ = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "is a workbook. Save the sheet as CSV"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".zst"), "is an archive. Unpack it first"),
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt", ".pth", ".joblib"),
        "is a pickle, which could run code when loaded. Save the data as .npy or Parquet",
    ),
    **dict.fromkeys(
        (".json", ".jsonl", ".feather", ".arrow"),
        "is in a format that is not read. Load it with pandas, and pass the DataFrame",
    ),
}


def read_file(file: Any, workspace: Workspace, **given: Any) -> DenseInput | SparseInput:
    """The tensor in a path, a glob, a Zarr URL or a DataFrame. ``given`` are ``Options``."""
    options = Options(**given)
    data = _read(file, options, workspace)
    if options.transform is None:
        return data
    if isinstance(data, DenseInput):
        raise InputError(
            f"transform (--transform) applies to sparse data and tables, and {file} is dense. "
            "Leave it out, and transform the array before you save it."
        )
    return replace(data, transform=options.transform)


def _read(file: Any, options: Options, workspace: Workspace) -> DenseInput | SparseInput:
    if is_data_frame(file):
        return _read_table(file, options, workspace)
    if not isinstance(file, str | os.PathLike):
        raise InputError(
            f"Expected a path, a glob or a DataFrame, not {type(file).__name__}. "
            "To store an array, use save_tensor."
        )
    name = os.path.expanduser(file)
    if _is_zarr(name):
        from slabwise.readers.arrays.zarrs import read_zarr

        options.only(("variable",), f"the Zarr data {name}")
        return read_zarr(name, options.variable)
    paths = find_files(name)
    kinds = {_kind(path, options) for path in paths}
    if kinds == {"table"}:
        return _read_table(paths, options, workspace)
    if len(paths) > 1:
        raise InputError(
            f"{name} matches {len(paths):,} files, from {paths[0]} to {paths[-1]}, but only "
            "tables can be read from several files. Name one file, or match only tables."
        )
    if kinds == {"coordinates"}:
        from slabwise.readers.coordinates.reading import read_coordinates

        return read_coordinates(paths[0], options, workspace)
    return _read_array(paths[0], kinds.pop(), options, workspace)


def table_source(data: Any) -> Any:
    """What ``open_table`` takes, or None if ``data`` is no table. Text of no known kind is one."""
    if is_data_frame(data):
        return data
    if not isinstance(data, str | os.PathLike) or _is_zarr(os.path.expanduser(data)):
        return None
    paths = find_files(data)
    return paths if all(_kind(path, Options(modes=())) == "table" for path in paths) else None


def _is_zarr(name: str) -> bool:
    return "://" in name or any(os.path.exists(os.path.join(name, mark)) for mark in _ZARR_MARKS)


def _kind(path: Path, options: Options) -> str:
    ending = suffix(path)
    if ending in _NOT_READ:
        raise InputError(f"{path} {_NOT_READ[ending]}.")
    if ending in _ARRAY_SUFFIXES:
        if ending != path.suffix.lower():
            raise InputError(f"{path} is compressed, and only text is read so. Unpack it first.")
        return _ARRAY_SUFFIXES[ending]
    if ending in (".tns", ".mtx"):
        return "coordinates"
    if ending in (".csv", ".tsv", ".tab") or is_parquet(path):
        return "table"
    start = first_bytes(path, 8)
    text = "coordinates" if options.modes is None else "table"
    return next((kind for mark, kind in _ARRAY_STARTS.items() if start.startswith(mark)), text)


def _read_table(source: Any, options: Options, workspace: Workspace) -> SparseInput:
    from slabwise.readers.tables.tensor import read_table

    return read_table(source, options, workspace)


def _read_array(
    path: Path, kind: str, options: Options, workspace: Workspace
) -> DenseInput | SparseInput:
    from slabwise.readers.arrays import hdf5, matlab, netcdf, numpy_files

    options.only(("transform",) if kind == "npy" else ("transform", "variable"), str(path))
    if kind == "npy":
        return read_object(numpy_files.map_npy(path), workspace)
    read = {
        "npz": numpy_files.read_npz,
        "matlab": matlab.read_matlab,
        "hdf5": hdf5.read_hdf5,
        "netcdf": netcdf.read_netcdf,
    }[kind]
    return read(path, options.variable, workspace)
