"""CP models and the states of CP checkpoints, as stores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.store.chunks import read_array, write_array
from slabwise.store.header import METADATA, Attributes, damaged, group_document
from slabwise.store.location import Location

MODEL_KIND = "cp"
STATE_KIND = "cp-state"


def write_factors(location: Location, matrices: Sequence[np.ndarray]) -> None:
    location.write(f"factors/{METADATA}", group_document({}))
    for mode, matrix in enumerate(matrices):
        write_array(location, f"factors/{mode}", matrix)


def read_factor(header: Attributes, mode: int) -> np.ndarray:
    matrix = read_array(header.location, f"factors/{mode}", header["id"])
    if matrix.shape != (header["shape"][mode], header["rank"]):
        raise damaged(header.location, f"factors/{mode} has the wrong shape")
    return matrix


def read_history(header: Attributes) -> list[Any]:
    return read_array(header.location, "history", header["id"]).tolist()
