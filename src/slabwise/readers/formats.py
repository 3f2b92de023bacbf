"""Which reader a file goes to. Each is imported only when it is needed."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.describing import held_labels
from slabwise.readers.files.paths import (
    PARQUET,
    find_files,
    first_bytes,
    is_file_list,
    is_parquet,
    names_files,
    suffix,
)
from slabwise.readers.files.remote import File, find_remote, is_pattern, is_web_url, local_copy
from slabwise.readers.inputs import DenseInput, Input, SparseInput
from slabwise.readers.objects import is_data_frame, read_object
from slabwise.readers.options import Options
from slabwise.store.header import find_header, is_unfinished
from slabwise.store.location import expanded, locate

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


def read_file(file: Any, workspace: Workspace, **given: Any) -> Input:
    """The tensor in files, at a URL or in a DataFrame. ``given`` are ``Options``."""
    data = read_unheld(file, workspace, **given)
    if isinstance(data, DenseInput) or not (data.labels and data.mode_names):
        return data
    pairs = zip(data.labels, data.mode_names, strict=True)
    return replace(data, labels=tuple(held_labels(*pair, workspace) for pair in pairs))


def read_unheld(file: Any, workspace: Workspace, **given: Any) -> Input:
    """``read_file``, but labels that are in scratch space stay there."""
    options = Options(**given)
    data = _read(file, options, workspace)
    for name in ("transform", "aggregate"):
        if getattr(options, name) is not None and isinstance(data, DenseInput):
            raise InputError(
                f"{name} (--{name}) applies to sparse data and tables, and {file} is dense. "
                f"Leave it out, and {name} the array before you save it."
            )
    if isinstance(data, DenseInput):
        return data
    return replace(data, transform=options.transform, aggregate=options.aggregate or "sum")


def _read(file: Any, options: Options, workspace: Workspace) -> Input:
    is_series = is_file_list(file) or (isinstance(file, str) and is_pattern(file))
    if isinstance(file, list | tuple) and len(file) == 1:
        file = file[0]
    if is_data_frame(file):
        return _read_table(file, options, workspace)
    if not names_files(file):
        raise InputError(
            f"Expected a path, a glob, a list of those or a DataFrame, not {file!r:.60}. "
            "To store an array, use save_tensor."
        )
    name = "The list" if is_file_list(file) else os.path.expanduser(file)
    if is_zarr(file):
        from slabwise.readers.arrays.zarrs import read_zarr

        options.only(("variable",), f"the Zarr data {name}")
        return read_zarr(name, options.variable)
    paths = find_files(file)
    kinds = {_kind(path, "coordinates" if options.modes is None else "table") for path in paths}
    is_lone_match = is_series and kinds == {"table"} and str(paths[0]) != name
    is_series = len(paths) > 1 or is_lone_match or bool(options.stacked)
    has_columns = options.modes is not None or options.value is not None
    if kinds == {"table"} and (has_columns or not is_series or any(map(is_parquet, paths))):
        return _read_table(paths, options, workspace)
    if is_series:
        from slabwise.readers.arrays.stacking import read_netcdfs, read_stack

        paths = _series(file, paths)
        if kinds == {"netcdf"}:
            options.only(("variable",), "NetCDF files")
            return read_netcdfs(paths, options.variable, workspace)
        return read_stack(paths, _reader_of_each(paths, options, workspace), workspace)
    if kinds == {"coordinates"}:
        from slabwise.readers.coordinates.reading import read_coordinates

        return read_coordinates(paths[0], options, workspace)
    return _read_array(local_copy(paths[0], workspace), kinds.pop(), options, workspace)


def matrix_files(files: Any, workspace: Workspace, **given: Any) -> Iterator[Any]:
    """A ``MatrixFile`` for each file of a glob or a list. Their counts of rows may differ."""
    from slabwise.readers.arrays.stacking import each_matrix

    paths = _series(files, find_files(files))
    return each_matrix(paths, _reader_of_each(paths, Options(**given), workspace), workspace)


def _series(given: Any, paths: list[File]) -> list[File]:
    """A list keeps its order. Among the matches of a pattern, ``run2`` comes before ``run10``."""

    def key(path: File) -> list[Any]:
        return [int(x) if n % 2 else x for n, x in enumerate(re.split("([0-9]+)", str(path)))]

    return paths if is_file_list(given) else sorted(paths, key=key)


def _reader_of_each(paths: list[File], options: Options, workspace: Workspace) -> Any:
    """How to read one array from each of ``paths``, which must be of one format."""
    from slabwise.readers.arrays.stacking import TextMatrices

    first_of: dict[str, File] = {}
    for path in paths:
        if suffix(path) in (".tns", ".mtx") or is_parquet(path):
            raise InputError(
                f"{path} lists entries, and is one of {len(paths):,} files. Name one file, or "
                "only tables and their modes, or only files that each hold a dense array."
            )
        kind = _kind(path)
        first_of.setdefault(kind, path)
    if len(first_of) > 1:
        listed = " and ".join(map(str, first_of.values()))
        raise InputError(f"{listed} are of different formats. Name files of one format.")
    if kind == "table":
        return TextMatrices(paths, options, workspace)
    return lambda path, own: _read_array(local_copy(path, own), kind, options, own)


def table_source(data: Any) -> Any:
    """What ``open_table`` takes, or None if ``data`` is no table. Text of no known kind is one."""
    if is_data_frame(data):
        return data
    if not names_files(data) or is_zarr(data):
        return None
    paths = find_files(data)
    return paths if all(_kind(path) == "table" for path in paths) else None


def is_store(given: Any) -> bool:
    """Whether it is the path of a store of ours, finished or not."""
    if not isinstance(given, str | os.PathLike) or _is_web_file(given):
        return False
    return find_header(location := locate(given)) is not None or is_unfinished(location)


def is_zarr(given: Any) -> bool:
    """A URL is taken for Zarr unless it is known to lead to files of another kind."""
    if is_file_list(given) or _is_web_file(given):
        return False
    name = expanded(given)
    if "://" not in name:
        return any(os.path.exists(os.path.join(name, mark)) for mark in _ZARR_MARKS)
    if "::" in name:  # a chain of file systems, as in simplecache::s3://bucket/x
        return not _has_known_ending(name)
    if is_web_url(name) or name.rstrip("/").endswith(".zarr"):
        return True
    if any(locate(name).read(mark) is not None for mark in _ZARR_MARKS):
        return True
    return not (is_pattern(name) or _has_known_ending(name) or find_remote(name)[0])


def _is_web_file(given: Any) -> bool:
    """Such a URL cannot be asked whether it is a store: any answer would be the file."""
    is_web = isinstance(given, str) and is_web_url(given)
    return is_web and _has_known_ending(given.partition("?")[0])


def _has_known_ending(url: str) -> bool:
    endings = (".csv", ".tsv", ".tab", ".txt", ".dat", ".tns", ".mtx", ".libsvm", ".svm")
    return suffix(Path(url)) in (*endings, *PARQUET, *_ARRAY_SUFFIXES, *_NOT_READ)


def _kind(path: File, text: str = "table") -> str:
    """``text`` is what a file of no known ending or start is taken for."""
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
    return next((kind for mark, kind in _ARRAY_STARTS.items() if start.startswith(mark)), text)


def _read_table(source: Any, options: Options, workspace: Workspace) -> SparseInput:
    from slabwise.readers.tables.tensor import read_table

    return read_table(source, options, workspace)


def _read_array(path: Path, kind: str, options: Options, workspace: Workspace) -> Input:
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
