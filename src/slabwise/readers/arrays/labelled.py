"""xarray's arrays: dimensions become mode names, and coordinates become labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.readers.arrays.choosing import choose
from slabwise.readers.arrays.lazy import LazyArray
from slabwise.readers.arrays.packing import packing
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.objects import read_object
from slabwise.readers.text import quoted

# Lengths of time stay numbers, and the bounds of coordinates are not variables to choose from.
DECODING = {"decode_timedelta": False, "decode_coords": "all"}


def choose_array(where: object, groups: Mapping[str, Any], variable: str | None) -> Any:
    """One DataArray from Datasets by the path of their group."""
    arrays = {
        f"{group}/{name}".strip("/"): array
        for group, dataset in groups.items()
        for name, array in dataset.data_vars.items()
        if array.dtype.kind in "biufc"
    }
    return arrays[choose(where, {name: array.shape for name, array in arrays.items()}, variable)]


def read_xarray(array: Any, workspace: Workspace) -> DenseInput | SparseInput:
    import xarray

    if isinstance(array, xarray.Dataset):
        if len(array.data_vars) != 1:
            names = ", ".join(map(quoted, array.data_vars))
            raise InputError(f"Pass one variable of the Dataset, as dataset[name], from: {names}.")
        (array,) = array.data_vars.values()
    if packing(array.attrs):  # it was opened without decoding
        array = xarray.decode_cf(array.to_dataset(name="values"), decode_times=False)["values"]
    # Asking for .data would load an array that is still in its file, and only _data tells.
    if type(array.variable._data).__module__.startswith("xarray."):
        chunks = array.encoding.get("preferred_chunks", {})
        sizes = [chunks[name] for name in array.dims] if chunks.keys() >= set(array.dims) else None
        where = array.encoding.get("source", "the DataArray's file")
        data = read_object(LazyArray(array.variable, sizes, where, "an array"), workspace)
    else:
        data = read_object(array.data, workspace)
    labels = tuple(_labels(array, name) for name in array.dims)
    return replace(data, mode_names=tuple(map(str, array.dims)), labels=labels)


def _labels(array: Any, name: str) -> np.ndarray | None:
    from slabwise.readers.labels import plain_labels

    if name not in array.coords or array[name].ndim != 1:
        return None
    index = array[name].to_index()
    if not index.is_unique or index.to_flat_index().hasnans:
        note(f"The coordinates of {quoted(name)} repeat or have gaps, so that mode has no labels.")
        return None
    return plain_labels(index.to_flat_index())
