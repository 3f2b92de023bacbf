"""CP models and the states of CP checkpoints, as stores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.store.chunks import read_array, write_array
from slabwise.store.header import METADATA, Attributes, damaged, group_document
from slabwise.store.location import Location

MODEL_KIND = "cp"
STATE_KIND = "cp-state"


def write_factors(
    location: Location, matrices: Sequence[np.ndarray], group: str = "factors"
) -> None:
    write_group(location, group, dict(enumerate(matrices)))


def write_group(location: Location, group: str, by_mode: Mapping[int, np.ndarray]) -> None:
    location.write(f"{group}/{METADATA}", group_document({}))
    for mode, array in by_mode.items():
        write_array(location, f"{group}/{mode}", array)


def read_factor(header: Attributes, mode: int, group: str = "factors") -> np.ndarray:
    matrix = read_array(header.location, f"{group}/{mode}", header["id"])
    if matrix.shape != (header["shape"][mode], header["rank"]):
        raise damaged(header.location, f"{group}/{mode} has the wrong shape")
    return matrix


def write_unobserved(location: Location, rows: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """Write the arrays ``unobserved/<mode>``, and return the attribute that goes with them."""
    if rows:
        write_group(location, "unobserved", rows)
    return {"unobserved_modes": list(rows)}


def read_unobserved(header: Attributes) -> dict[int, np.ndarray]:
    return {
        mode: read_array(header.location, f"unobserved/{mode}", header["id"])
        for mode in header.get("unobserved_modes", [])
    }


def read_history(header: Attributes, name: str = "history") -> list[Any]:
    return read_array(header.location, name, header["id"]).tolist()
