"""HDF5 files. Those that follow NetCDF's conventions are read as NetCDF."""

from pathlib import Path
from typing import Any

from slabwise.engine.workspace import Workspace
from slabwise.readers.arrays.choosing import choose, import_extra, reading
from slabwise.readers.arrays.lazy import LazyArray
from slabwise.readers.arrays.netcdf import read_netcdf
from slabwise.readers.arrays.packing import packing
from slabwise.readers.inputs import DenseInput, SparseInput


def read_hdf5(path: Path, variable: str | None, workspace: Workspace) -> DenseInput | SparseInput:
    h5py = import_extra("h5py", "hdf5", path)
    shapes: dict[str, tuple[int, ...]] = {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "biufc":
            shapes[name] = item.shape

    with reading(path, "HDF5"):
        file = workspace.enter_context(h5py.File(path, "r"))
        if "_NCProperties" not in file.attrs:
            file.visititems(collect)
            variable = choose(path, shapes, variable)
            dataset = file[variable]
            if not packing(dataset.attrs):
                names = tuple(dimension.label for dimension in dataset.dims)
                named = all(names) and len(set(names)) == len(names)
                array = LazyArray(dataset, dataset.chunks, path, "HDF5")
                return DenseInput(array, names if named else None)
        file.close()
    return read_netcdf(path, variable, workspace)
