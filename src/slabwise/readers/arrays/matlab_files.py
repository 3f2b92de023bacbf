"""The variables of a MATLAB file, of either layout, as the same plain values.

A value is a dense array, a `SparseInput`, a list of lines of text, a dict for one struct or object,
a `Container` of cells or structs, or None for what only MATLAB can read.
"""

import functools
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import import_extra
from slabwise.readers.arrays.lazy import LazyArray
from slabwise.readers.arrays.packing import text_of
from slabwise.readers.files.paths import first_bytes
from slabwise.readers.objects import read_compressed, read_object

FORM = "a MATLAB file"
_NUMERIC = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_HEADER_BYTES = 128
_COMPRESSED = 15
_CONTAINERS, _NUMBERS = range(1, 4), range(5, 16)  # the classes of version 5


class Variable(NamedTuple):
    """``shape`` is set for an array of numbers, if it is known without loading."""

    shape: tuple[int, ...] | None
    load: Callable[[], Any]


class Container(NamedTuple):
    """A cell array or a struct array, and the brackets with which MATLAB indexes it."""

    items: np.ndarray
    brackets: str


def variables_in(path: Path, workspace: Workspace) -> dict[str, Variable]:
    head = first_bytes(path, _HEADER_BYTES)
    if head[-2:] not in (b"IM", b"MI"):
        raise InputError(
            f"{path} is not a MATLAB file of version 5 or later. In MATLAB or Octave, "
            "save it with save(name, '-v7')."
        )
    endian = "<" if head[-2:] == b"IM" else ">"
    if struct.unpack(endian + "H", head[-4:-2])[0] == 0x0200:
        file = workspace.enter_context(import_extra("h5py", "hdf5", path).File(path, "r"))
        return {
            name: Variable(None, functools.partial(_v73_value, item, workspace))
            for name, item in file.items()
            if not name.startswith("#")
        }
    return {
        name: Variable(shape, functools.partial(_load_v5, path, name, size, workspace))
        for name, shape, size in _v5_headers(path, endian)
    }


def _v5_headers(path: Path, endian: str) -> Iterator[tuple[str, tuple[int, ...] | None, int]]:
    """Each variable's name, shape and unpacked bytes.

    SciPy tells the bytes only by loading, and cannot list a file that holds a string or a table.
    """
    with path.open("rb") as file:
        file.seek(_HEADER_BYTES)
        while len(tag := file.read(8)) == 8:
            kind, size = struct.unpack(endian + "II", tag)
            end, start = file.tell() + size, file.read(min(size, 4096))
            if end > path.stat().st_size:
                raise ValueError("it is cut short")
            start = (
                zlib.decompressobj().decompress(start, 1024) if kind == _COMPRESSED else tag + start
            )
            file.seek(end)
            parts = _elements(start[8:], endian)
            kind = struct.unpack_from(endian + "I", next(parts, bytes(4)))[0] & 0xFF
            if kind in _CONTAINERS or kind in _NUMBERS:
                shape = tuple(np.frombuffer(next(parts), endian + "i4").tolist())
                if name := next(parts).decode("latin-1"):  # MATLAB's own records have none
                    size = struct.unpack_from(endian + "II", start)[1]
                    yield name, shape if kind in _NUMBERS else None, size


def _elements(content: bytes, endian: str) -> Iterator[bytes]:
    while len(content) >= 8:
        kind, size = struct.unpack_from(endian + "II", content)
        if kind >> 16:  # a small element shares its 8 bytes with its tag
            yield content[4 : 4 + (kind >> 16)]
            content = content[8:]
        else:
            yield content[8 : 8 + size]
            content = content[8 + -(-size // 8) * 8 :]


def _load_v5(path: Path, name: str, size: int, workspace: Workspace) -> Any:
    from scipy.io import loadmat

    cure = ", or save it with -v7.3, which is read in parts"
    workspace.require(3 * size, f"Loading {name} from {path}", cure)
    return _v5_value(loadmat(path, variable_names=[name])[name], workspace)


def _v5_value(value: Any, workspace: Workspace) -> Any:
    if hasattr(value, "nnz"):
        return read_object(value, workspace)
    if not isinstance(value, np.ndarray) or type(value).__name__ in (
        "MatlabOpaque",
        "MatlabFunction",
    ):
        return None
    if names := value.dtype.names:
        return _structs(
            value.shape, lambda at: {n: _v5_value(value[n][at], workspace) for n in names}
        )
    if value.dtype == object:
        return _container(value.shape, lambda at: _v5_value(value[at], workspace), "{}")
    return value.ravel().tolist() if value.dtype.kind == "U" else value


def _container(shape: tuple[int, ...], item: Callable[[Any], Any], brackets: str) -> Container:
    items = np.empty(shape, object)
    for index in np.ndindex(shape):
        items[index] = item(index)
    return Container(items, brackets)


def _structs(shape: tuple[int, ...], item: Callable[[Any], Any]) -> Any:
    structs = _container(shape, item, "()")
    return structs.items.flat[0] if structs.items.size == 1 else structs


def _v73_value(item: Any, workspace: Workspace) -> Any:
    """An HDF5 node, whose modes are in reverse. Text and objects are stored as numbers too."""
    kind = text_of(item.attrs.get("MATLAB_class", "double"))
    if hasattr(item, "keys"):
        return _v73_group(item, workspace)
    if item.attrs.get("MATLAB_empty"):
        return None
    if item.dtype == object:
        links = item[...].T
        return _container(links.shape, lambda at: _v73_value(item.file[links[at]], workspace), "{}")
    if kind == "char" and item.ndim == 2:
        rows = np.ascontiguousarray(item[...].T, "<u2")
        return [row.tobytes().decode("utf-16-le", "replace") for row in rows]
    if kind in _NUMERIC:
        return LazyArray(item, item.chunks, item.file.filename, FORM, reverse=True)
    return None


def _v73_group(group: Any, workspace: Workspace) -> Any:
    if "MATLAB_sparse" in group.attrs:
        starts, empty = group["jc"][:], np.zeros(0)
        shape = (int(group.attrs["MATLAB_sparse"]), len(starts) - 1)
        rows, values = group.get("ir", empty), group.get("data", empty)
        return read_compressed(shape, starts, rows, values, False, workspace)
    fields = {name: _v73_value(field, workspace) for name, field in group.items()}
    if fields and all(map(_is_field_of_many, group.values())):
        shape = next(iter(fields.values())).items.shape
        return _structs(shape, lambda at: {name: each.items[at] for name, each in fields.items()})
    return fields


def _is_field_of_many(field: Any) -> bool:
    """Each field of a struct array is a list of links that has no class."""
    return getattr(field, "dtype", None) == "O" and "MATLAB_class" not in field.attrs
