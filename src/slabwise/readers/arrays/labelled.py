"""Dimensions as mode names and coordinates as labels, from xarray's arrays and from files."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slabwise.errors import InputError, note
from slabwise.readers.arrays.choosing import import_extra
from slabwise.readers.arrays.lazy import LazyArray, unpacked
from slabwise.readers.arrays.packing import PACKING, RANGES, Remasking, packing_of, text_of
from slabwise.readers.files.text import quoted

_NAMING = ("coordinates", "bounds", "climatology", "cell_measures", "formula_terms", "grid_mapping")
_DECODING = ("units", "calendar", *PACKING)


def index_labels(index: Any) -> np.ndarray | None:
    """The labels in a pandas index, if each is there once."""
    if index is None:
        return None
    from slabwise.readers.labels import plain_labels

    if not index.is_unique or index.to_flat_index().hasnans:
        of = "" if index.name is None else f" of {quoted(index.name)}"
        note(f"The coordinates{of} repeat or have gaps, so that mode has no labels.")
        return None
    return plain_labels(index.to_flat_index())


def is_time(attributes: Mapping[str, Any]) -> bool:
    return " since " in text_of(attributes.get("units", ""))


def coordinate_labels(
    name: str, stored: np.ndarray, attributes: Mapping[str, Any], length: int
) -> np.ndarray | None:
    """The labels that a coordinate variable gives to a mode of ``length``."""
    import pandas as pd

    if stored.dtype == "S1" and stored.ndim == 2:  # classic NetCDF has letters, not strings
        stored = np.array([row.tobytes().rstrip(b"\0 ") for row in stored], object)
    if stored.shape != (length,):
        note(
            f"The coordinate {quoted(name)} has the shape {stored.shape}, and its mode the length "
            f"{length:,}, so that mode has no labels."
        )
        return None
    if stored.dtype.kind in "iuf":
        kept = {key: attributes[key] for key in _DECODING if key in attributes}
        stored = _decoded(name, stored.astype(stored.dtype.newbyteorder("=")), kept)
    elif stored.dtype.kind in "ST":
        stored = stored.astype(object)
    return index_labels(pd.Index(stored, name=name))


def _decoded(name: str, stored: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
    """A coordinate's ``valid_range`` is left aside: it is often wrong, as in 0 to 360 and -180."""
    packing = packing_of(attributes, stored.dtype, f"the coordinate {quoted(name)}")
    values = unpacked(stored, packing)[(slice(None),)]
    if not is_time(attributes):
        return values
    xarray = import_extra("xarray", "netcdf", f"the times in {quoted(name)}")
    units = {key: text_of(attributes[key]) for key in ("units", "calendar") if key in attributes}
    with warnings.catch_warnings(action="ignore"):
        try:
            return xarray.decode_cf(xarray.Dataset({"t": ("n", values, units)}))["t"].to_numpy()
        except (ValueError, OverflowError):  # such as "months since 1960"
            return values


def describing_variables(variables: Iterable[tuple[str, Mapping[str, Any]]]) -> set[str]:
    """The paths of the variables that only describe others, as bounds and coordinates do."""
    paths = set()
    for path, attributes in variables:
        group = path[: path.rfind("/") + 1]
        named = " ".join(text_of(attributes.get(key, "")) for key in _NAMING)
        paths |= {group + word for word in re.findall(r"\S*[^\s:](?!\S)", named)} - {path}
        paths |= {path} if is_time(attributes) else set()
    return paths


def only_variable(array: Any) -> Any:
    """A DataArray, or the one that a Dataset holds."""
    if hasattr(array, "data_vars"):
        if len(array.data_vars) != 1:
            names = ", ".join(map(quoted, array.data_vars))
            raise InputError(f"Pass one variable of the Dataset, as dataset[name], from: {names}.")
        (array,) = array.data_vars.values()
    return array


def cells_of(array: Any) -> Any:
    """The values of a DataArray, with nothing loaded."""
    encoding = array.encoding
    where = encoding.get("source", "the DataArray's file")
    # Asking for .data would load an array that is still in its file, and only _data tells.
    if type(array.variable._data).__module__.startswith("xarray."):
        chunks = encoding.get("preferred_chunks", {})
        sizes = [chunks[name] for name in array.dims] if chunks.keys() >= set(array.dims) else None
        cells: Any = LazyArray(array.variable, sizes, where, "an array")
    else:
        cells = array.data
    if hasattr(getattr(cells, "_meta", cells), "nnz") or array.dtype.kind not in "iuf":
        return cells
    from_netcdf = "source" in encoding
    if any(name in array.attrs for name in PACKING):  # it was opened without decoding
        return unpacked(cells, packing_of(array.attrs, array.dtype, where, netcdf=from_netcdf))
    if "dtype" not in encoding:  # arithmetic keeps the attributes, but drops the encoding
        return cells
    ranges = {name: array.attrs[name] for name in RANGES if name in array.attrs}
    if ranges:
        note(f"Cells of the DataArray outside its {' and '.join(ranges)} are taken as missing.")
    stated = {name: encoding[name] for name in PACKING if name in encoding}
    packing = packing_of(stated | ranges, np.dtype(encoding["dtype"]), where, netcdf=from_netcdf)
    if not (ranges or (from_netcdf and "_FillValue" not in stated)):
        return cells
    return unpacked(cells, Remasking(packing, array.dtype))
