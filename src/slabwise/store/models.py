"""The arrays of saved models and checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.store.chunks import ChunkedArray, read_array, write_array
from slabwise.store.header import METADATA, Attributes, damaged, group_document
from slabwise.store.location import Location
from slabwise.store.matrices import StoredMatrix, read_if_small


def write_members(location: Location, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        write_array(location, name, array)


def read_member(header: Attributes, name: str, *shape: int) -> np.ndarray:
    """An array of the store. It must have ``shape``, if that is given."""
    array = read_array(header.location, name, header["id"])
    if shape and array.shape != shape:
        raise damaged(header.location, f"{name} has the wrong shape")
    return array


def write_group(location: Location, group: str, by_mode: Mapping[int, np.ndarray]) -> None:
    location.write(f"{group}/{METADATA}", group_document({}))
    for mode, array in by_mode.items():
        if isinstance(array, StoredMatrix):
            array.write(location, f"{group}/{mode}")
        else:
            write_array(location, f"{group}/{mode}", array)


def write_factors(
    location: Location, matrices: Sequence[np.ndarray], group: str = "factors"
) -> None:
    write_group(location, group, dict(enumerate(matrices)))


def read_factor(header: Attributes, mode: int) -> np.ndarray:
    return read_member(header, f"factors/{mode}", header["shape"][mode], header["rank"])


def stored_factor(
    header: Attributes, mode: int, group: str = "factors", gram: np.ndarray | None = None
) -> Any:
    """A factor that is read on demand or, if it is small, now."""
    array = ChunkedArray.open(header.location, name := f"{group}/{mode}", header["id"])
    if array.shape != (header["shape"][mode], header["rank"]):
        raise damaged(header.location, f"{name} has the wrong shape")
    return read_if_small(StoredMatrix(array, gram))


def write_history(location: Location, history: Sequence[float], name: str = "history") -> None:
    write_array(location, name, np.array(history, np.float64))


def read_history(header: Attributes, name: str = "history") -> list[float]:
    return read_member(header, name).tolist()
