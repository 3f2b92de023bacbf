"""NetCDF files, classic and version 4, and netCDF4's variables."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import choose, import_extra, reading
from slabwise.readers.arrays.classic import is_cut_short
from slabwise.readers.arrays.labelled import coordinate_labels, describing_variables, is_time
from slabwise.readers.arrays.lazy import LazyArray, unpacked
from slabwise.readers.arrays.packing import packing_of
from slabwise.readers.describing import distinct_names
from slabwise.readers.inputs import DenseInput

FORM = "NetCDF"
CACHE_BYTES = 1 << 20
LIBRARY_LOCK = threading.RLock()
"""The C library must not be called from two threads at once, even for two files."""


def read_netcdf(path: Path, variable: str | None, files: ExitStack) -> DenseInput:
    return read_variable(open_variable(path, variable, files))


def open_variable(path: Path, variable: str | None, files: ExitStack) -> Any:
    """The variable of that name, or else the file's one tensor. ``files`` closes the file."""
    library = import_extra("netCDF4", "netcdf", path)
    with reading(path, FORM), LIBRARY_LOCK:
        if is_cut_short(path):
            raise InputError(
                f"{path} is cut short: it is shorter than its header says. Copy or write it again."
            )
        dataset = library.Dataset(library_name(path))
        files.callback(_close, dataset)
        found = dict(_variables(dataset))
        shapes = {
            name: each.shape
            for name, each in found.items()
            if not isinstance(each.datatype, library.VLType) and each.dtype.kind in "iuf"
        }
        lesser = describing_variables((name, attributes_of(each)) for name, each in found.items())
        chosen = found[choose(path, shapes, variable, lesser)]
        if isinstance(chosen.chunking(), list):  # each chunk is read once, and no plan counts this
            chosen.set_var_chunk_cache(size=CACHE_BYTES)
        return chosen


def library_name(path: Path) -> str:
    """The name by which the C library finds a file that exists.

    On Windows it misreads letters outside ASCII, but most disks keep a short name without them.
    """
    name = str(path.absolute())
    if sys.platform == "win32" and not name.isascii():
        short = ctypes.create_unicode_buffer(1 << 15)
        ctypes.windll.kernel32.GetShortPathNameW(name, short, len(short))
        if not (short.value and short.value.isascii()):
            raise InputError(
                f"On this disk, the netCDF library cannot open {path}, as that has letters outside "
                "ASCII. Choose a file and a folder whose names have none."
            )
        return short.value
    return name


def read_variable(variable: Any) -> DenseInput:
    """A ``netCDF4.Variable``, with its dimensions as mode names and its coordinates as labels."""
    with reading("the NetCDF variable", FORM), LIBRARY_LOCK:
        where = variable.group().filepath()
    with reading(where, FORM), LIBRARY_LOCK:
        labels = tuple(
            None if each is None else variable_labels(each, length)
            for each, length in zip(coordinates_of(variable), variable.shape, strict=True)
        )
        return DenseInput(variable_cells(variable), distinct_names(variable.dimensions), labels)


def variable_cells(variable: Any) -> Any:
    where, chunks = variable.group().filepath(), variable.chunking()
    stored = LazyArray(_StoredNumbers(variable), isinstance(chunks, list) and chunks, where, FORM)
    return unpacked(stored, packing_of(attributes_of(variable), stored.dtype, where, netcdf=True))


def variable_labels(coordinate: Any, length: int) -> np.ndarray | None:
    stored = np.atleast_1d(_StoredNumbers(coordinate)[...])
    return coordinate_labels(coordinate.name, stored, attributes_of(coordinate), length)


def coordinates_of(variable: Any) -> list[Any]:
    """For each dimension, the variable of its name in this group or one above, or None."""
    groups = [variable.group()]
    while groups[-1].parent is not None:
        groups.append(groups[-1].parent)

    def coordinate(name: str) -> Any:
        for group in groups:
            found = group.variables.get(name)
            if found is not None and found.dimensions[:1] == (name,):
                return found if found.ndim == 1 or found.dtype == "S1" else None
            if name in group.dimensions:
                break
        return None

    return list(map(coordinate, variable.dimensions))


class Period(NamedTuple):
    """A variable's place in time. ``axis`` is None if its one time is a scalar coordinate."""

    variable: str
    units: str
    dtype: np.dtype
    time: str | None = None
    axis: int | None = None
    length: int = 1
    labels: Any = None
    clock: str | None = None  # what the labels are measured by, unless they are ordinary dates


def period_of(variable: Any) -> Period:
    """Time is the dimension that the conventions mark as such, or else the unlimited one."""
    with reading(variable.group().filepath(), FORM), LIBRARY_LOCK:
        group, attributes = variable.group(), attributes_of(variable)
        path = f"{group.path}/{variable.name}".lstrip("/")
        period = Period(path, str(attributes.get("units", "")), variable_cells(variable).dtype)
        coordinates, dimensions = coordinates_of(variable), variable.get_dims()
        marks = [
            (_marks_time(coordinate), each.name.lower() == "time", each.isunlimited())
            for each, coordinate in zip(dimensions, coordinates, strict=True)
        ]
        named = map(group.variables.get, str(attributes.get("coordinates", "")).split())
        scalars = [each for each in named if _marks_time(each) and not each.ndim]
        if any(max(marks, default=())):
            axis = marks.index(max(marks))
            time, length = coordinates[axis], variable.shape[axis]
            period = period._replace(time=dimensions[axis].name, axis=axis, length=length)
        elif (time := max(scalars, key=lambda each: each.name == "time", default=None)) is not None:
            period = period._replace(time=time.name)
        if time is None or not period.length:
            return period
        labels, own = variable_labels(time, period.length), attributes_of(time)
        kind = "M" if labels is None else labels.dtype.kind
        clock = None if kind == "M" else str(own.get("calendar" if kind == "O" else "units"))
        return period._replace(labels=labels, clock=clock)


def _marks_time(coordinate: Any) -> bool:
    own = {} if coordinate is None else attributes_of(coordinate)
    return is_time(own) or str(own.get("axis")) == "T" or str(own.get("standard_name")) == "time"


def attributes_of(variable: Any) -> dict[str, Any]:
    return {name: variable.getncattr(name) for name in variable.ncattrs()}


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for inner in group.groups.values():
        yield from _variables(inner)


def _close(dataset: Any) -> None:
    with LIBRARY_LOCK:
        dataset.close()


class _StoredNumbers:
    """A variable as the file has it, whatever decoding its owner has switched on."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, np.dtype(variable.dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        variable = self._variable
        with LIBRARY_LOCK:
            mask, scale, strings = variable.mask, variable.scale, variable.chartostring
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            try:
                return variable[key]
            finally:
                variable.set_auto_mask(mask)
                variable.set_auto_scale(scale)
                variable.set_auto_chartostring(strings)
