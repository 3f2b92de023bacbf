"""xarray's arrays: dimensions become mode names, and coordinates become labels."""

from collections.abc import Mapping
from typing import Any

from slabwise.errors import InputError
from slabwise.readers.arrays.choosing import choose
from slabwise.readers.arrays.lazy import LazyArray
from slabwise.readers.arrays.packing import packing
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


def only_variable(array: Any) -> Any:
    """A DataArray, decoded, or the one that a Dataset holds."""
    import xarray

    if isinstance(array, xarray.Dataset):
        if len(array.data_vars) != 1:
            names = ", ".join(map(quoted, array.data_vars))
            raise InputError(f"Pass one variable of the Dataset, as dataset[name], from: {names}.")
        (array,) = array.data_vars.values()
    if packing(array.attrs):  # it was opened without decoding
        array = xarray.decode_cf(array.to_dataset(name="values"), decode_times=False)["values"]
    return array


def cells_of(array: Any) -> Any:
    """What a DataArray wraps, with nothing loaded."""
    # Asking for .data would load an array that is still in its file, and only _data tells.
    if not type(array.variable._data).__module__.startswith("xarray."):
        return array.data
    chunks = array.encoding.get("preferred_chunks", {})
    sizes = [chunks[name] for name in array.dims] if chunks.keys() >= set(array.dims) else None
    where = array.encoding.get("source", "the DataArray's file")
    return LazyArray(array.variable, sizes, where, "an array")
