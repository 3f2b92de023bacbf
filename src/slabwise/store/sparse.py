"""The sparse layout: ``offsets``, ``coords`` and ``values``, sorted by the slab mode."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.store import boxes
from slabwise.store.chunks import ChunkedArray, Chunker, ChunkWriter, read_array
from slabwise.store.dense import stored_survey, unreachable_store
from slabwise.store.header import Attributes, damaged
from slabwise.store.location import Folder, Location
from slabwise.store.sources import SparseSource

KIND = "sparse"
CHUNK_ENTRIES = 1 << 21
_OFFSET_ROWS = 1 << 20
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


class WrittenChunk(NamedTuple):
    n_entries: int
    crcs: tuple[int, int]
    survey: Survey


class SparseWriter:
    """Writes the arrays of a sparse store, from at most ``most`` sorted entries.

    Several tasks may each write a run of the chunks. Each holds one, of at most ``room`` bytes.
    """

    def __init__(
        self, location: Location, ndim: int, dtype: np.dtype, most: int, room: int
    ) -> None:
        longest, most = min(CHUNK_ENTRIES, room // (dtype.itemsize + 4 * (ndim - 1))), max(most, 1)
        self.chunk_entries = math.ceil(most / math.ceil(most / longest))  # even: little is padding
        self._location, self._width, self._dtype = location, ndim - 1, dtype

    def write(
        self, entries: Iterable[tuple[np.ndarray, np.ndarray]], first: int = 0
    ) -> list[WrittenChunk]:
        """Write ``entries`` from the start of chunk ``first`` on. Only the last may be short."""
        crcs: list[list[int]] = [[], []]
        found: list[tuple[int, Survey]] = []

        def take(which: int, rows: np.ndarray) -> None:
            index = (first + len(crcs[which]), 0)[: rows.ndim]
            array = self._arrays(self.chunk_entries if index[0] else len(rows))[which]
            array.write_chunk(index, rows)
            crcs[which].append(array.written[index])
            if which:
                found.append((len(rows), survey(rows, [slice(0, len(rows))], [0])))

        chunkers = [
            Chunker(array.chunks, array.dtype, functools.partial(take, which))
            for which, array in enumerate(self._arrays(self.chunk_entries))
        ]
        for part in entries:
            for chunker, rows in zip(chunkers, part, strict=True):
                chunker.add(rows)
            del part, rows
        for chunker in chunkers:
            chunker.flush()
        return [WrittenChunk(n, (a, b), own) for (n, own), a, b in zip(found, *crcs, strict=True)]

    def finish(self, chunks: Sequence[WrittenChunk]) -> tuple[Survey, int]:
        """Write the metadata. Returns the survey and the count of the entries."""
        nnz = sum(chunk.n_entries for chunk in chunks)
        for which, array in enumerate(self._arrays(nnz)):
            array.written = {(n,): chunk.crcs[which] for n, chunk in enumerate(chunks)}
            array.write_metadata()
        self.chunk_entries = array.chunks[0]
        return functools.reduce(merge_surveys, (chunk.survey for chunk in chunks), Survey()), nnz

    def write_offsets(self, n_slices: int, counts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """``counts`` are runs of slices, in order, and of their counts of entries."""
        (rows,) = boxes.grown([1], [n_slices + 1], _OFFSET_ROWS)
        writer, total = ChunkWriter(self._location, "offsets", [], np.int64, rows), 0
        for slices, own in itertools.chain(counts, [(np.array([n_slices]), np.array([0]))]):
            slices, own = slices.astype(np.int64, copy=False), own.astype(np.int64, copy=False)
            before = np.cumsum(own) - own + total
            for start in range(writer.n_rows, int(slices[-1]) + 1, _CHECKED):
                wanted = np.arange(start, min(start + _CHECKED, int(slices[-1]) + 1))
                writer.add(before[slices.searchsorted(wanted)])
            total += int(own.sum())
        writer.finish()

    def _arrays(self, nnz: int) -> tuple[ChunkedArray, ChunkedArray]:
        rows, width = max(min(self.chunk_entries, nnz), 1), self._width
        return (
            ChunkedArray(self._location, "coords", (nnz, width), (rows, width), np.dtype("u4")),
            ChunkedArray(self._location, "values", (nnz,), (rows,), self._dtype),
        )
