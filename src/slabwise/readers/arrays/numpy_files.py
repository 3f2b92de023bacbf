"""NumPy's .npy and .npz files, and the .npz files of SciPy's and pydata's sparse arrays."""

import shutil
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import choose, reading
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.objects import read_object


def map_npy(path: Path) -> np.ndarray:
    with reading(path, "a .npy file"):
        with path.open("rb") as file:
            if _header(file)[1].hasobject:
                raise InputError(
                    f"{path} holds pickled Python objects, which could run code when loaded. "
                    "Save an array of numbers: np.save(path, array.astype(float))."
                )
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npz(path: Path, variable: str | None, workspace: Workspace) -> DenseInput | SparseInput:
    """A dense array too big for the budget is unpacked to the scratch folder, and mapped."""
    with reading(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        if variable is None and {"data", "shape"} < members.keys() and _is_sparse(set(members)):
            size = sum(member.file_size for member in members.values())
            workspace.require(4 * size, f"Loading {path}")
            return read_object(_load_sparse(path, from_scipy="format" in members), workspace)
        shapes = {}
        for name, member in members.items():
            with archive.open(member) as file:
                shape, dtype = _header(file)
            if dtype.kind in "biufc":
                shapes[name] = shape
        member = members[choose(path, shapes, variable)]
        with archive.open(member) as file:
            if member.file_size <= workspace.memory // 8:
                return DenseInput(npy.read_array(file, allow_pickle=False))
            unpacked = workspace.folder() / "array.npy"
            with unpacked.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        return DenseInput(np.load(unpacked, mmap_mode="r", allow_pickle=False))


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
