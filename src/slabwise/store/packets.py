"""A packet: a few arrays in one file of scratch space, which one task leaves for another.

Its file may be used again, which is far cheaper than a new one. A ``stamp`` tells the uses apart.
"""

import json
import math

import numpy as np

from slabwise.errors import StoreError
from slabwise.store.header import crc_of
from slabwise.store.location import Location

_ALIGNMENT = 16


def write_packet(location: Location, key: str, *arrays: np.ndarray, stamp: str = "") -> None:
    contents = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    listed = [(a.dtype.str, a.shape, crc_of(own)) for a, own in zip(arrays, contents, strict=True)]
    pieces = [json.dumps([stamp, listed]).encode() + b"\n", *(own.data for own in contents)]
    location.write(key, *(p for own in pieces for p in (own, bytes(-len(own) % _ALIGNMENT))))


def read_packet(location: Location, key: str, stamp: str = "") -> list[np.ndarray]:
    """The arrays, read-only."""
    content, arrays = location.read(key) or b"", []
    end = content.find(b"\n") + 1
    try:
        found, listed = json.loads(content[:end])
        for dtype, shape, crc in listed:
            start = end + -end % _ALIGNMENT
            cells = np.frombuffer(content, dtype, math.prod(shape), start)
            if found != stamp or crc_of(cells.view(np.uint8)) != crc:
                raise ValueError
            arrays.append(cells.reshape(shape))
            end = start + cells.nbytes
    except (ValueError, TypeError) as error:
        raise StoreError(
            f"The scratch file {location}/{key} is missing, or not as it was written. Every worker "
            "must see the scratch space, and nothing may change it during a fit: name a shared "
            "folder or a URL with Engine(scratch=...) or --scratch."
        ) from error
    return arrays
