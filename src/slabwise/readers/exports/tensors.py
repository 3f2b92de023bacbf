"""A tensor as one file for other programs: FROSTT text, Parquet or NetCDF."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import import_extra
from slabwise.readers.arrays.netcdf import LIBRARY_LOCK, library_name
from slabwise.readers.arrays.packing import packing_of
from slabwise.readers.coordinates.header import SHAPE_COMMENT
from slabwise.readers.describing import distinct_names
from slabwise.readers.exports.destinations import MARK, destination, new_file
from slabwise.readers.exports.tables import begins_with, write_frames
from slabwise.readers.files.paths import PARQUET, suffix
from slabwise.readers.files.remote import File, local_copy
from slabwise.readers.files.text import COMPRESSIONS, quoted
from slabwise.readers.inputs import Batch
from slabwise.readers.routing import stored_batches
from slabwise.store.boxes import grown, tiles, whole
from slabwise.store.sources import DenseSlab, DenseSource, SparseSource
from slabwise.store.tensor import Tensor, source_of
from slabwise.store.writing import check_space

_BYTES_A_NUMBER = 160  # as an array element, a Python object and text
_NETCDF_CHUNK_CELLS = 1 << 19


def write_tensor(
    tensor: Tensor, path: str | os.PathLike[str], workspace: Workspace, overwrite: bool = False
) -> File:
    """The ending of ``path`` names the format."""
    target = destination(path)
    if target.suffix.lower() in PARQUET:
        return write_frames(_frames(tensor, workspace), path, workspace, overwrite)
    if target.suffix.lower() in (".nc", ".nc4"):
        with new_file(target, partial(_is_our_netcdf, workspace), overwrite, workspace) as draft:
            _write_netcdf(tensor, draft, workspace)
    elif suffix(target) in (".tns", ".txt"):
        is_ours = partial(begins_with, start=SHAPE_COMMENT)
        with new_file(target, is_ours, overwrite, workspace) as draft:
            _write_tns(tensor, draft, workspace)
    else:
        raise InputError(
            f"The ending of {target} names no format for a tensor. "
            "End it in .tns, .tns.gz, .parquet or .nc."
        )
    return target


def _write_tns(tensor: Tensor, path: Path, workspace: Workspace) -> None:
    """Counted from 1, with the shape in a comment. Dense zeros are left out."""
    survey = source_of(tensor).survey
    if survey is not None and survey.n_missing:
        raise InputError(
            f"The tensor has missing cells, such as {tuple(survey.missing or ())}, and "
            ".tns text cannot mark them. Export it as .nc or .parquet instead."
        )
    opener: Any = COMPRESSIONS.get(path.suffix.lower(), open)
    line = "%d " * tensor.ndim + "%r\n"
    with opener(path, "wt", encoding="ascii", newline="\n") as file:
        file.write(f"{SHAPE_COMMENT} {' '.join(map(str, tensor.shape))}\n")
        for coords, values in _entries(tensor, workspace, zeros=False):
            numbers = values.astype(np.uint8) if values.dtype == bool else values
            rows = zip(*(coords + 1).T.tolist(), numbers.tolist(), strict=True)
            file.write("".join([line % row for row in rows]))


def _frames(tensor: Tensor, workspace: Workspace) -> Iterator[Any]:
    """A column of labels or indices for each mode, and the values. A missing one becomes null."""
    import pandas as pd

    names = distinct_names((*tensor.mode_names, "value"))
    dtype = np.float32 if tensor.dtype == np.float16 else tensor.dtype
    nothing = [(np.empty((0, tensor.ndim), np.int64), np.empty(0))]
    for coords, values in _entries(tensor, workspace, zeros=True) if tensor.nnz else nothing:
        ids = (
            at if own is None else own[at] for own, at in zip(tensor.labels, coords.T, strict=True)
        )
        yield pd.DataFrame(dict(zip(names, (*ids, values.astype(dtype)), strict=True)))


def _entries(tensor: Tensor, workspace: Workspace, *, zeros: bool) -> Iterator[Batch]:
    """What a sparse tensor lists, or a dense one's cells, with or without its ``zeros``."""
    source = source_of(tensor)
    step = max(1, min(2**17, workspace.memory // (2 * _BYTES_A_NUMBER * (tensor.ndim + 1))))
    with workspace.progress("Exporting", tensor.nnz) as progress:
        if isinstance(source, SparseSource):
            for batch in stored_batches(source, step):
                yield batch
                progress.advance(len(batch[1]))
            return
        for box, cells in _slabs(source, _steps(source, step)):
            listed = (cells != 0) | zeros
            coords = np.argwhere(listed) + np.array([side.start for side in box])
            yield coords[:, np.argsort(source.modes)], cells[listed]
            progress.advance(cells.size)


def _steps(source: DenseSource, cells: int) -> tuple[int, ...]:
    return grown((1,) * len(source.extents), source.chunks or source.extents, cells)


def _slabs(source: DenseSource, steps: tuple[int, ...]) -> Iterator[DenseSlab]:
    chunks = tiles(whole(source.extents), source.chunks or source.extents)
    return source.read(box for chunk in chunks for box in tiles(chunk, steps))


def _write_netcdf(tensor: Tensor, path: Path, workspace: Workspace) -> None:
    if tensor.is_sparse:
        raise InputError(
            "NetCDF would hold every zero of this sparse tensor. Export it as .parquet or .tns."
        )
    xarray = import_extra("xarray", "netcdf", "NetCDF", "Writing")
    check_space(path, tensor.nnz * tensor.dtype.itemsize, "The file")
    plain = (re.sub(r"^\W|[/\x00-\x1f\x7f]|\s$", "_", name[:60]) for name in tensor.mode_names)
    *names, variable = distinct_names((*plain, "data"))
    coords = {name: own for name, own in zip(names, tensor.labels, strict=True) if own is not None}
    for name, labels in coords.items():
        if labels.dtype == object and any("\0" in label for label in labels):
            raise InputError(
                f"A label of mode {quoted(name)} holds a zero byte, at which NetCDF would cut it. "
                "Export the tensor as .parquet."
            )
    own = np.dtype({"?": "u1", "e": "f4"}.get(tensor.dtype.char, tensor.dtype))
    path.touch()
    try:
        for dtype in (own, np.dtype(np.float64)):
            with LIBRARY_LOCK:
                frame = xarray.Dataset(coords=coords, attrs=MARK)
                frame.to_netcdf(library_name(path), engine="netcdf4")
                if _add_variable(tensor, path, variable, names, dtype, workspace):
                    break
    except RuntimeError as error:  # how the library tells of a full disk
        raise OSError(str(error)) from error


def _add_variable(
    tensor: Tensor, path: Path, name: str, dims: list[str], dtype: np.dtype, workspace: Workspace
) -> bool:
    """False if a cell is the integer that readers would take for one that was never written."""
    source = source_of(tensor)
    assert isinstance(source, DenseSource)
    steps = _steps(source, max(1, min(_NETCDF_CHUNK_CELLS, workspace.memory // 64)))
    back, fill = np.argsort(source.modes), np.nan if dtype.kind == "f" else False
    unwritten = packing_of({}, dtype, path, netcdf=dtype.kind != "f")
    library = import_extra("netCDF4", "netcdf", "NetCDF", "Writing")
    with (
        library.Dataset(library_name(path), "a") as file,
        workspace.progress("Exporting", tensor.nnz) as progress,
    ):
        for dim, length in zip(dims, tensor.shape, strict=True):
            if dim not in file.dimensions:
                file.createDimension(dim, length)
        chunks = [steps[axis] for axis in back]
        variable = file.createVariable(name, dtype, dims, chunksizes=chunks, fill_value=fill)
        variable.set_var_chunk_cache(size=min(workspace.memory // 8, 32 * _NETCDF_CHUNK_CELLS))
        for box, cells in _slabs(source, steps):
            if unwritten.has_gaps and unwritten.gaps(cells).any():
                return False
            variable[tuple(box[axis] for axis in back)] = cells.transpose(back).astype(dtype)
            progress.advance(cells.size)
    return True


def _is_our_netcdf(workspace: Workspace, target: File) -> bool:
    path = local_copy(target, workspace)
    library = import_extra("netCDF4", "netcdf", path)
    with LIBRARY_LOCK, library.Dataset(library_name(path)) as file:
        return MARK.items() <= {key: str(value) for key, value in file.__dict__.items()}.items()
