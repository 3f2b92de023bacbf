"""The dense layout: one array, ``data``, in which each slice is contiguous."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.chunks import CHUNK_BYTES, ChunkedArray
from slabwise.store.header import Attributes, crc_of, damaged, has_id
from slabwise.store.location import Folder
from slabwise.store.sources import DenseSlab, DenseSource

KIND = "dense"


def chunk_extents(extents: Sequence[int], itemsize: int, most_bytes: int) -> tuple[int, ...]:
    """Chunks of whole slices where a slice is small enough, and otherwise of parts of one."""
    slice_bytes = itemsize * int(np.prod(extents[1:], dtype=object))
    whole_slice = slice_bytes if slice_bytes <= 2 * CHUNK_BYTES else 0
    chunk_bytes = min(max(CHUNK_BYTES, whole_slice), most_bytes)
    return boxes.grown([1] * len(extents), extents, chunk_bytes // itemsize)


def attributes_crc(attributes: Mapping[str, Any]) -> int:
    """A checksum of the attributes that results depend on, such as the norm in every fit."""
    counts = [
        *attributes["shape"],
        *(attributes[name] for name in ("slab_mode", "nnz", "n_missing")),
    ]
    return crc_of(struct.pack(f"<{len(counts)}qd", *counts, attributes["norm"]))


def tensor_attributes(
    shape: Sequence[int], slab_mode: int, nnz: int, found: Survey
) -> dict[str, Any]:
    if math.isinf(found.norm):
        raise InputError("The data's norm is beyond the range of float64. Scale the data down.")
    attributes = {
        "shape": [int(length) for length in shape],
        "slab_mode": slab_mode,
        "nnz": nnz,
        "norm": found.norm,
        "sum": found.total if math.isfinite(found.total) else None,
        "n_missing": found.n_missing,
        "first_missing": found.missing,
    }
    return attributes | {"crc32c": attributes_crc(attributes)}


def stored_survey(header: Attributes) -> Survey:
    missing, total = header["first_missing"], header.get("sum")
    found = Survey(header["norm"], header["n_missing"], tuple(missing) if missing else None)
    return found if total is None else found._replace(total=total)


def unreachable_store(array: ChunkedArray) -> str | None:
    return None if has_id(array.location, array.store_id) else str(array.location)


class DenseStore(DenseSource):
    chunks: tuple[int, ...]

    def __init__(self, header: Attributes, data: ChunkedArray | None = None) -> None:
        self._data = data = data or ChunkedArray.open(header.location, "data", header["id"])
        super().__init__(header["shape"], data.dtype, data.order)
        if self.extents != data.shape:
            raise damaged(header.location, "the shape of data is not the tensor's")
        self.survey, self.chunks = stored_survey(header), data.chunks
        self.private = header.location.private
        self.maps_files = isinstance(header.location, Folder)
        self.read_bytes = 0 if self.maps_files else 3 * data.chunk_bytes

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        recent: dict[str, np.ndarray] = {}
        return (DenseSlab(box, self._data.read(box, recent)) for box in spans)

    def unreachable(self) -> str | None:
        return unreachable_store(self._data)

    def check_identity(self) -> None:
        self._data.check_identity()

    def verify(self) -> None:
        self._data.verify()
