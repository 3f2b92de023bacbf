"""A packet: a few arrays in one file of scratch space, which one task leaves for another."""

import json
import math

import numpy as np

from slabwise.errors import StoreError
from slabwise.store.location import Location

_ALIGNMENT = 16


def write_packet(location: Location, key: str, *arrays: np.ndarray) -> None:
    head = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode() + b"\n"
    contents = [head, *(np.ascontiguousarray(a).reshape(-1).view(np.uint8).data for a in arrays)]
    location.write(key, *(p for own in contents for p in (own, bytes(-len(own) % _ALIGNMENT))))


def read_packet(location: Location, key: str) -> list[np.ndarray]:
    """The arrays, read-only."""
    content, arrays = location.read(key) or b"", []
    end = content.find(b"\n") + 1
    try:
        for dtype, shape in json.loads(content[:end]):
            start = end + -end % _ALIGNMENT
            arrays.append(np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape))
            end = start + arrays[-1].nbytes
    except ValueError as error:
        raise StoreError(
            f"The scratch file {location}/{key} is missing or cut short. Every worker must see "
            "the scratch space, and nothing may clear it during a fit: name a shared folder or a "
            "URL with Engine(scratch=...) or --scratch."
        ) from error
    return arrays
