"""A temporary store of parts. A part is a few named arrays, which are always read together."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from slabwise.store.chunks import ChunkWriter
from slabwise.store.dense import unreachable_store
from slabwise.store.location import Folder, Location
from slabwise.store.sources import Source

KIND = "parts"
_ALIGNMENT = 16
_CHUNK_BYTES = 4 << 20

Arrays = dict[str, np.ndarray]
Place = tuple[int, str, tuple[int, ...]]
"""An array's first byte, dtype and shape."""


class StoredPart:
    """One part's arrays, read-only. A method adds what it derives from them in a subclass."""

    def __init__(self, number: int, arrays: Arrays) -> None:
        self.number, self.arrays = number, arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


class PartSource(Source):
    """Parts of about ``sizes`` bytes, which ``make()`` yields when a job is about to begin.

    A cell is a byte, a span is a part's number, and a slab is a ``kind`` of part. They lie end to
    end in the array ``data``.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        make: Callable[[], Iterable[Arrays]],
        kind: type[StoredPart],
        location: Location,
    ) -> None:
        super().__init__([len(sizes)], np.dtype(np.uint8), [0])
        self.offsets = np.append(0, np.cumsum(sizes))
        self._make, self._kind, self._location = make, kind, location
        self.maps_files = isinstance(location, Folder)
        self.read_bytes = _CHUNK_BYTES * (1 if self.maps_files else 3)
        self._places: list[dict[str, Place]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_make"}

    @property
    def n_cells(self) -> int:
        return int(self.offsets[-1])

    @property
    def cell_bytes(self) -> int:
        return 1

    def span_cells(self, span: int) -> int:
        return int(self.offsets[span + 1] - self.offsets[span])

    def prepared(self) -> "PartSource":
        if not self._places:
            chunk_bytes = -(-min(self.n_cells, _CHUNK_BYTES) // _ALIGNMENT) * _ALIGNMENT
            writer = ChunkWriter(self._location, "data", (), np.uint8, chunk_bytes)
            self._places = [_add_part(writer, arrays) for arrays in self._make()]
            self._data = writer.finish_store(KIND, places=self._places)
        return self

    def read(self, spans: Iterable[int]) -> Iterator[StoredPart]:
        for number in spans:
            places = self._places[number]
            first, (last, dtype, shape) = min(places.values())[0], list(places.values())[-1]
            stop = last + math.prod(shape) * np.dtype(dtype).itemsize
            content = self._data.read((slice(first, stop),))
            content.flags.writeable = False
            arrays: Arrays = {
                name: np.ndarray(shape, dtype, content, start - first)
                for name, (start, dtype, shape) in places.items()
            }
            yield self._kind(number, arrays)

    def unreachable(self) -> str | None:
        return unreachable_store(self._data)


def _add_part(writer: ChunkWriter, arrays: Arrays) -> dict[str, Place]:
    places = {}
    for name, array in arrays.items():
        places[name] = (writer.n_rows, array.dtype.str, array.shape)
        writer.add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        writer.add(np.zeros(-writer.n_rows % _ALIGNMENT, np.uint8))
    return places
