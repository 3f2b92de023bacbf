"""NumPy's .npy and .npz files, and the .npz files of SciPy's and pydata's sparse arrays."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import choose, reading
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import DenseInput, Input
from slabwise.readers.objects import read_object
from slabwise.sizes import bytes_text, shape_text
from slabwise.store.location import Folder
from slabwise.store.writing import check_space


def map_npy(path: Path) -> np.ndarray:
    with reading(path, "a .npy file"):
        with path.open("rb") as file:
            if _header(file)[1].hasobject:
                raise InputError(
                    f"{path} holds pickled Python objects, which could run code when loaded. "
                    "Save an array of numbers: np.save(path, array.astype(float))."
                )
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npz(path: Path, variable: str | None, workspace: Workspace) -> Input:
    """A dense array too big for the budget is unpacked to the scratch folder, and mapped."""
    with reading(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        headers = {name: _member_header(archive, member) for name, member in members.items()}
        if variable is None and {"data", "shape"} < members.keys() and _is_sparse(set(members)):
            size = sum(member.file_size for member in members.values())
            workspace.require(4 * size, f"Loading {path}")
            return read_object(_load_sparse(path, from_scipy="format" in members), workspace)
        shapes = {name: shape for name, (shape, dtype) in headers.items() if dtype.kind in "biufc"}
        member = members[choose(path, shapes, variable)]
        with archive.open(member) as file:
            if member.file_size <= workspace.memory // 8:
                return DenseInput(npy.read_array(file, allow_pickle=False))
            scratch = Folder(workspace.folder(), durable=False)
            check_space(scratch, member.file_size, f"Unpacking {path}")
            with scratch.reporting("write"), (scratch.path / "array.npy").open("wb") as copy:
                copy.writelines(_pieces(file, path))
        return DenseInput(np.load(scratch.path / "array.npy", mmap_mode="r", allow_pickle=False))


def _pieces(file: IO[bytes], path: Path) -> Iterator[bytes]:
    with reading(path, "a .npz file"):
        yield from iter(lambda: file.read(1 << 16), b"")


def _member_header(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[tuple[int, ...], np.dtype]:
    """NumPy sets aside memory for the shape that a header declares, before it reads a cell."""
    with archive.open(member) as file:
        shape, dtype = _header(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(
            f"{quoted(member.filename)} declares the shape {shape_text(shape)}, "
            f"but holds only {bytes_text(member.file_size)}"
        )
    return shape, dtype


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    return shape, dtype


def _is_sparse(names: set[str]) -> bool:
    return not names.isdisjoint(("format", "coords", "compressed_axes"))


def _load_sparse(path: Path, from_scipy: bool) -> object:
    """Neither library unpickles."""
    if from_scipy:
        import scipy.sparse

        return scipy.sparse.load_npz(path)
    import sparse

    return sparse.load_npz(path)
