"""Arrays and sparse tensors from other libraries, which are never imported just to ask."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.hdf5 import read_dataset
from slabwise.readers.arrays.labelled import cells_of, index_labels, only_variable
from slabwise.readers.arrays.netcdf import read_variable
from slabwise.readers.describing import distinct_names
from slabwise.readers.inputs import Batch, DenseInput, Input, SparseInput
from slabwise.store.borrowed import unmasked
from slabwise.store.labels import Labels
from slabwise.store.tensor import Tensor


def _is(obj: object, module: str, *names: str) -> bool:
    return isinstance(obj, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def is_data_frame(obj: object) -> bool:
    return _is(obj, "pandas", "DataFrame") or _is(obj, "dask.dataframe", "DataFrame")


def axes_of(obj: Any) -> tuple[tuple[str, ...], Labels] | None:
    """The mode names and labels of a Tensor, or of pandas' or xarray's objects, or else None."""
    if isinstance(obj, Tensor):
        return obj.mode_names, obj.labels
    if _is(obj, "xarray", "DataArray"):
        indexes = [
            obj[name].to_index() if name in obj.coords and obj[name].ndim == 1 else None
            for name in obj.dims
        ]
        return _distinct(obj.dims), tuple(map(index_labels, indexes))
    if _is(obj, "pandas", "Series", "DataFrame"):
        names = [axis.name for axis in obj.axes]
        return _distinct(names), tuple(None if _counts(a) else index_labels(a) for a in obj.axes)
    return None


def _distinct(names: Sequence[Any]) -> tuple[str, ...]:
    return distinct_names(None if name is None else str(name) for name in names)


def _counts(index: Any) -> bool:
    """Whether pandas made ``index`` up, for want of one."""
    counts = _is(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)
    return counts and index.name is None


def read_object(obj: Any, workspace: Workspace) -> Input:
    """The tensor that ``obj`` holds, with no copy where its layout allows."""
    if isinstance(obj, Input):
        return obj
    if isinstance(obj, np.ndarray):
        return DenseInput(np.asarray(obj) if isinstance(obj, np.matrix) else obj)
    if _is(obj, "xarray", "DataArray", "Dataset"):
        array = only_variable(obj)
        names, labels = axes_of(array) or (None, None)
        return replace(read_object(cells_of(array), workspace), mode_names=names, labels=labels)
    if _is(obj, "pandas", "Series"):
        return DenseInput(pandas_cells(obj), *axes_of(obj) or ())
    if _is(obj, "sparse", "SparseArray"):
        return _read_pydata(obj, workspace)
    if _is(obj, "dask.array", "Array") and not isinstance(obj._meta, np.ndarray):
        return _read_sparse_blocks(obj, workspace)
    if _is(obj, "scipy.sparse", "sparray", "spmatrix"):
        return _read_scipy(obj, workspace)
    if _is(obj, "pyttb", "sptensor"):
        coords = obj.subs.reshape(-1, len(obj.shape))
        return read_entries(obj.shape, coords.T, obj.vals.reshape(-1), workspace)
    if _is(obj, "pyttb", "tensor"):
        return DenseInput(obj.data)
    if is_data_frame(obj):
        raise InputError(
            "A DataFrame is a table, not yet a tensor. Name its columns with "
            "slabwise.ingest(frame, path, modes=[...]), or for a matrix pass frame.to_numpy()."
        )
    return _read_stored(obj) or DenseInput(_array_like(obj))


def _read_stored(obj: Any) -> DenseInput | None:
    """An array of a file that its own library has opened, read as it would be by its path."""
    if _is(obj, "zarr", "Array"):
        from slabwise.readers.arrays.zarrs import read_zarr_array

        return read_zarr_array(obj)
    if _is(obj, "h5py", "Dataset"):
        return read_dataset(obj)
    return read_variable(obj) if _is(obj, "netCDF4", "Variable") else None


def pandas_cells(obj: Any) -> np.ndarray:
    """The numbers of a Series or a DataFrame. ``pandas.NA`` is NaN."""
    cells, dtypes = obj.to_numpy(), [obj.dtype] if obj.ndim == 1 else obj.dtypes
    if cells.dtype == object and all(dtype.kind in "biuf" for dtype in dtypes):
        return obj.to_numpy(np.float64, na_value=np.nan)
    return cells


def dense_cells(obj: Any) -> np.ndarray:
    """A small array of any library, in memory, with NaN where it has no value."""
    if _is(obj, "pandas", "Series", "DataFrame"):
        return pandas_cells(obj)
    if _is(obj, "xarray", "DataArray"):
        return np.asarray(cells_of(obj)[(slice(None),) * obj.ndim])
    return unmasked(obj)


def _array_like(obj: Any) -> Any:
    if isinstance(getattr(obj, "dtype", None), np.dtype) and hasattr(obj, "__getitem__"):
        if any(length != length for length in getattr(obj, "shape", ())):
            raise InputError("The Dask array's shape is unknown. Call its compute_chunk_sizes().")
        if hasattr(obj, "shape"):
            return obj
    if isinstance(obj, list | tuple) or hasattr(obj, "__array__"):
        try:
            masked = isinstance(obj, list | tuple) and any(map(np.ma.isMaskedArray, obj))
            return np.ma.stack(obj) if masked else np.asarray(obj)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"This {type(obj).__name__} does not make an array: {error}"
            ) from error
    raise InputError(
        f"Expected a tensor, not {type(obj).__name__}. Pass a Tensor, a path, a NumPy, Zarr, Dask "
        "or xarray array, a sparse array or matrix, or a pyttb tensor or sptensor."
    )


def entries_per_batch(order: int, workspace: Workspace) -> int:
    return max(2**10, min(2**18, workspace.memory // (16 * 8 * (order + 1))))


def read_entries(
    shape: Sequence[int], indices: Any, values: np.ndarray, workspace: Workspace
) -> SparseInput:
    """Entries in memory. ``indices`` holds a vector for each mode, counted from 0."""
    shape = tuple(int(length) for length in shape)
    step = entries_per_batch(len(shape), workspace)

    def batches() -> Iterator[Batch]:
        for start in range(0, len(values), step):
            coords = np.stack([vector[start : start + step] for vector in indices], axis=1)
            yield inside(coords, shape), values[start : start + step]

    return SparseInput(shape, batches(), values.dtype)


def inside(coords: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """``coords`` as integers. Other libraries do not always check theirs, and kernels must."""
    good = (coords >= 0) & (coords < shape)
    if coords.dtype.kind == "f":
        good &= coords == np.floor(coords)
    if not good.all():
        cell = tuple(coords[good.all(axis=1).argmin()].tolist())
        raise InputError(
            f"The sparse tensor lists the cell {cell}, counting from 0, which is not in its "
            f"shape {shape}. Correct the indices or the shape."
        )
    return coords.astype(np.int64, copy=False)


def _read_pydata(array: Any, workspace: Workspace) -> SparseInput:
    if array.fill_value != 0:
        raise InputError(
            f"The sparse array's absent cells stand for {array.fill_value}, not 0. "
            "Rebuild it with fill_value=0, or pass array.todense()."
        )
    if not _is(array, "sparse", "COO"):
        workspace.require(32 * (array.ndim + 1) * array.nnz, "Converting the sparse array to COO")
        array = array.asformat("coo")
    return read_entries(array.shape, array.coords, array.data, workspace)


def _read_sparse_blocks(array: Any, workspace: Workspace) -> SparseInput:
    """A Dask array of sparse blocks, one block at a time."""
    shape = _array_like(array).shape
    starts = [np.cumsum((0, *sizes)) for sizes in array.chunks]

    def batches() -> Iterator[Batch]:
        for index in np.ndindex(array.numblocks):
            block = read_object(array.blocks[index].compute(), workspace)
            if not isinstance(block, SparseInput):
                raise InputError("The Dask array's blocks must be all NumPy arrays or all sparse.")
            corner = [side[n] for side, n in zip(starts, index, strict=True)]
            yield from ((coords + corner, values) for coords, values in block.batches)

    return SparseInput(shape, batches(), array.dtype)


def _read_scipy(matrix: Any, workspace: Workspace) -> SparseInput:
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        parts = (matrix.indptr, matrix.indices, matrix.data)
        return read_compressed(matrix.shape, *parts, matrix.format == "csr", workspace)
    if matrix.format != "coo":
        workspace.require(96 * matrix.nnz, "Converting the sparse matrix to COO")
        matrix = matrix.tocoo()
    return read_entries(matrix.shape, matrix.coords, matrix.data, workspace)


def read_compressed(
    shape: Sequence[int], starts: Any, indices: Any, values: Any, by_row: bool, workspace: Workspace
) -> SparseInput:
    """A matrix in compressed rows or columns. ``indices`` and ``values`` need only slicing."""
    shape = tuple(int(length) for length in shape)
    step, count = entries_per_batch(2, workspace), int(starts[-1])

    def batches() -> Iterator[Batch]:
        for start in range(0, count, step):
            stop = min(start + step, count)
            major = np.searchsorted(starts, np.arange(start, stop, dtype=starts.dtype), "right") - 1
            minor = indices[start:stop].astype(np.int64)
            coords = np.stack((major, minor) if by_row else (minor, major), axis=1)
            yield inside(coords, shape), values[start:stop]

    return SparseInput(shape, batches(), values.dtype)
