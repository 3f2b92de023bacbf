"""MATLAB files: plain and sparse arrays, and Tensor Toolbox's tensor and sptensor.

A struct or an object is a tensor if it has the field ``data``, or ``subs``, ``vals`` and ``size``.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import choose, import_extra, reading
from slabwise.readers.arrays.lazy import LazyArray
from slabwise.readers.inputs import Batch, DenseInput, SparseInput
from slabwise.readers.objects import entries_per_batch, inside, read_compressed, read_object
from slabwise.readers.paths import first_bytes

_NUMERIC = {"double", "single", "logical", "sparse"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_HEADER_BYTES = 128
_COMPRESSED = 15
_FORM = "a MATLAB file"


def read_matlab(path: Path, variable: str | None, workspace: Workspace) -> DenseInput | SparseInput:
    head = first_bytes(path, _HEADER_BYTES)
    if head[-2:] not in (b"IM", b"MI"):
        raise InputError(
            f"{path} is not a MATLAB file of version 5 or later. In MATLAB or Octave, "
            "save it with save(name, '-v7')."
        )
    endian = "<" if head[-2:] == b"IM" else ">"
    with reading(path, _FORM):
        if struct.unpack(endian + "H", head[-4:-2])[0] == 0x0200:
            return _read_v73(path, variable, workspace)
        return _read_v5(path, endian, variable, workspace)


def _read_v5(
    path: Path, endian: str, variable: str | None, workspace: Workspace
) -> DenseInput | SparseInput:
    from scipy.io import loadmat, whosmat

    listed = whosmat(path)
    sizes = dict(zip((name for name, _, _ in listed), _sizes(path, endian), strict=False))

    def load(name: str) -> Any:
        cure = ", or save it with -v7.3, which is read in parts"
        workspace.require(3 * sizes[name], f"Loading {name} from {path}", cure)
        return loadmat(path, variable_names=[name])[name]

    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape, kind in sorted(listed, key=lambda each: each[0] != variable):
        if kind in ("struct", "object"):
            shape = _struct_shape(_fields(load(name)))
        if shape and kind in (*_NUMERIC, "struct", "object") and not name.startswith("__"):
            shapes[name] = shape
        if variable in shapes:  # so that no other struct is loaded
            break
    value = load(choose(path, shapes, variable))
    if not value.dtype.names:
        return read_object(value, workspace)
    fields = _fields(value)
    if "data" in fields:
        return DenseInput(fields["data"].reshape(_struct_shape(fields), order="F"))
    return _sptensor(_struct_shape(fields), fields["subs"].T, fields["vals"].T, workspace)


def _sizes(path: Path, endian: str) -> Iterator[int]:
    """The bytes of each variable once unpacked, which SciPy tells only by loading it."""
    with path.open("rb") as file:
        file.seek(_HEADER_BYTES)
        while len(tag := file.read(8)) == 8:
            kind, size = struct.unpack(endian + "II", tag)
            end = file.tell() + size
            if kind == _COMPRESSED:
                tag = zlib.decompressobj().decompress(file.read(min(size, 4096)), 8)
            yield struct.unpack(endian + "II", tag)[1]
            file.seek(end)


def _fields(value: np.ndarray) -> dict[str, Any]:
    """The dense numeric fields of one struct."""
    names = (value.dtype.names or ()) if value.size == 1 else ()
    fields = {name: value.flat[0][name] for name in names}
    return {
        name: field
        for name, field in fields.items()
        if isinstance(field, np.ndarray) and field.dtype.kind in "biufc"
    }


def _struct_shape(fields: dict[str, Any]) -> tuple[int, ...]:
    """The tensor's shape, or () for any other struct. Only ``size`` keeps trailing 1s."""
    if "size" in fields and ("data" in fields or fields.keys() >= {"subs", "vals"}):
        return tuple(int(length) for length in np.ravel(fields["size"]))
    return fields["data"].shape if "data" in fields else ()


def _sptensor(shape: tuple[int, ...], subs: Any, vals: Any, workspace: Workspace) -> SparseInput:
    """``subs`` is ``(order, n)`` and counts from 1, and ``vals`` is ``(1, n)``."""
    count, step = vals.size, entries_per_batch(len(shape), workspace)
    if count and (subs.shape, vals.shape) != ((len(shape), count), (1, count)):
        raise ValueError("the fields subs, vals and size of the sptensor do not fit together")

    def batches() -> Iterator[Batch]:
        for start in range(0, count, step):
            run = slice(start, start + step)
            yield inside(subs[:, run].T - 1.0, shape), vals[:, run][0]

    # MATLAB saves whole doubles in the smallest type that holds them, where sums might not fit.
    dtype = np.dtype(np.float64) if vals.dtype.kind in "biu" else vals.dtype
    return SparseInput(shape, batches(), dtype)


def _read_v73(path: Path, variable: str | None, workspace: Workspace) -> DenseInput | SparseInput:
    """An HDF5 file whose arrays have their modes in reverse."""
    h5py = import_extra("h5py", "hdf5", path)
    file = workspace.enter_context(h5py.File(path, "r"))
    found = {
        name: _v73_tensor(path, item, workspace)
        for name, item in file.items()
        if not name.startswith("#")
    }
    tensors = {name: data for name, data in found.items() if data is not None}
    shapes = {
        name: data.shape if isinstance(data, SparseInput) else data.array.shape
        for name, data in tensors.items()
    }
    return tensors[choose(path, shapes, variable)]


def _v73_tensor(path: Path, item: Any, workspace: Workspace) -> DenseInput | SparseInput | None:
    if _is_v73_array(item):
        return DenseInput(LazyArray(item, item.chunks, path, _FORM, reverse=True))
    if not hasattr(item, "keys"):
        return None
    if "MATLAB_sparse" in item.attrs:
        starts, empty = item["jc"][:], np.zeros(0)
        shape = (int(item.attrs["MATLAB_sparse"]), len(starts) - 1)
        rows, values = item.get("ir", empty), item.get("data", empty)
        return read_compressed(shape, starts, rows, values, False, workspace)
    fields = {name: field for name, field in item.items() if _is_v73_array(field)}
    if "data" in fields:
        return _v73_tensor(path, fields["data"], workspace)
    if fields.keys() >= {"subs", "vals", "size"}:
        return _sptensor(_struct_shape(fields), fields["subs"], fields["vals"], workspace)
    return None


def _is_v73_array(item: Any) -> bool:
    """Text, objects and empty arrays are stored as numbers too, and attributes tell them apart."""
    if not hasattr(item, "dtype") or item.attrs.get("MATLAB_empty"):
        return False
    kind = item.attrs.get("MATLAB_class", b"double")
    return (kind.decode() if isinstance(kind, bytes) else kind) in _NUMERIC
