"""The sparse layout: ``offsets``, ``coords`` and ``values``, sorted by the slab mode."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from slabwise.store.chunks import ChunkedArray, ChunkWriter, read_array, write_array
from slabwise.store.dense import stored_survey, unreachable_store
from slabwise.store.header import Attributes, damaged
from slabwise.store.location import Folder, Location
from slabwise.store.sources import SparseSource

KIND = "sparse"
CHUNK_ENTRIES = 1 << 21
_CHECKED = 1 << 16  # offsets at a time, as the plan counts no copy of them


class SparseStore(SparseSource):
    chunk_entries: int

    def __init__(self, header: Attributes, *arrays: ChunkedArray) -> None:
        self._coords, self._values = arrays or (
            ChunkedArray.open(header.location, name, header["id"]) for name in ("coords", "values")
        )
        super().__init__(header["shape"], self._values.dtype, header["slab_mode"])
        expected = ((header["nnz"], len(self.shape) - 1), (header["nnz"],), np.uint32)
        if (self._coords.shape, self._values.shape, self._coords.dtype) != expected:
            raise damaged(header.location, "coords and values do not match its attributes")
        self.survey, self.chunk_entries = stored_survey(header), self._values.chunks[0]
        self.private = header.location.private
        self.maps_files = isinstance(header.location, Folder)
        self.read_bytes = 0 if self.maps_files else 3 * self.chunk_entries * self.cell_bytes
        self.held_bytes = 8 * self.extents[0]
        self._in_bounds: set[tuple[int, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "offsets"}

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        name = self._values.name.removesuffix("values") + "offsets"
        offsets = read_array(self._values.location, name, self._values.store_id)
        ends = (offsets.shape, offsets[0], offsets[-1])
        runs = (offsets[at : at + _CHECKED + 1] for at in range(0, len(offsets), _CHECKED))
        falls = any((run[1:] < run[:-1]).any() for run in runs)
        if ends != ((self.extents[0] + 1,), 0, self.n_cells) or falls:
            raise damaged(self._values.location, "its offsets do not match its entries")
        return offsets

    @property
    def n_cells(self) -> int:
        return self._values.shape[0]

    def read_entries(self, runs: Iterable[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        columns = slice(0, len(self.shape) - 1)
        recent_coords: dict[str, np.ndarray] = {}
        recent_values: dict[str, np.ndarray] = {}
        for run in runs:
            yield (
                self._checked(run, self._coords.read((run, columns), recent_coords)),
                self._values.read((run,), recent_values),
            )

    def _checked(self, run: slice, coords: np.ndarray) -> np.ndarray:
        """The kernels check no bounds, and a store may come from another program."""
        if (run.start, run.stop) not in self._in_bounds and len(coords):
            if any(coords[:, n].max() >= length for n, length in enumerate(self.extents[1:])):
                raise damaged(self._coords.location, "a coordinate lies outside its shape")
            self._in_bounds.add((run.start, run.stop))
        return coords

    def unreachable(self) -> str | None:
        return unreachable_store(self._values)

    def check_identity(self) -> None:
        self._values.check_identity()

    def verify(self) -> None:
        vars(self).pop("offsets", None)
        self.offsets  # noqa: B018 (reading checks them)
        self._coords.verify()
        self._values.verify()


class SparseWriter:
    """Writes the arrays of a sparse store, from at most ``most`` sorted entries, in any runs.

    It holds one chunk, of at most ``room`` bytes.
    """

    def __init__(
        self, location: Location, ndim: int, dtype: np.dtype, most: int, room: int
    ) -> None:
        longest, most = min(CHUNK_ENTRIES, room // (dtype.itemsize + 4 * (ndim - 1))), max(most, 1)
        chunk_entries = math.ceil(most / math.ceil(most / longest))  # even, so little is padding
        self._location, self._longest = location, chunk_entries
        self._coords = ChunkWriter(location, "coords", [ndim - 1], np.uint32, chunk_entries)
        self._values = ChunkWriter(location, "values", [], dtype, chunk_entries)

    @property
    def nnz(self) -> int:
        return self._values.n_rows

    @property
    def chunk_entries(self) -> int:
        """As they are once it has finished."""
        return max(min(self._longest, self.nnz), 1)

    def add(self, coords: np.ndarray, values: np.ndarray) -> None:
        self._coords.add(coords)
        self._values.add(values)

    def finish(self, offsets: np.ndarray) -> None:
        self._coords.finish()
        self._values.finish()
        write_array(self._location, "offsets", offsets)
