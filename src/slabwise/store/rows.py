"""Sources of whole rows, each with its target: a matrix where it lies, or a table once parsed."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from slabwise.store.boxes import Box
from slabwise.store.chunks import ChunkedArray, Chunker, ChunkWriter
from slabwise.store.dense import unreachable_store
from slabwise.store.location import Folder, Location
from slabwise.store.sources import DenseSource, SparseSlab, SparseSource, SparseSpan, SparseView

KIND = "rows"


class RowSlab(NamedTuple):
    """``x`` (rows, columns) and ``y`` (rows), of any real dtype and with any strides.

    ``x`` is an array or a ``SparseSlab``. ``weights`` are float64, if the rows have any.
    """

    x: Any
    y: np.ndarray
    weights: np.ndarray | None

    def part(self, rows: slice) -> "RowSlab":
        if isinstance(x := self.x, SparseSlab):
            offsets = x.offsets[rows.start : rows.stop + 1]
            own, entries = range(x.slices.start, x.slices.stop)[rows], slice(*offsets[[0, -1]])
            slices = slice(own.start, own.stop)
            x = SparseSlab(slices, offsets - offsets[0], x.coords[entries], x.values[entries])
        else:
            x = x[rows]
        return RowSlab(x, self.y[rows], _some(self.weights, rows))


def _some(weights: np.ndarray | None, rows: slice) -> np.ndarray | None:
    return None if weights is None else weights[rows]


def as_csr(slab: SparseSlab, width: int) -> Any:
    """The slab's own arrays. SciPy's constructor would copy any that is part of a larger one."""
    matrix = sparse.csr_array((len(slab.offsets) - 1, width))
    matrix.indptr, matrix.indices = slab.offsets.astype(np.int32), slab.coords[:, 0].view(np.int32)
    matrix.data = np.require(slab.values, np.float64, ["A", "E"])
    return matrix


class RowSource(DenseSource):
    """A slice is a row, and no slab holds only a part of one."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, grain_rows: int = 1) -> None:
        super().__init__(shape, dtype, (0, 1))
        self.grain = (grain_rows, shape[1])

    @abstractmethod
    def rows(self, start: int, stop: int) -> RowSlab: ...

    def read(self, spans: Iterable[Box]) -> Iterator[RowSlab]:
        return (self.rows(rows.start, rows.stop) for rows, _ in spans)


class MatrixRows(RowSource):
    """A dense matrix that is in memory or is cut along its rows, beside a target in memory."""

    def __init__(self, matrix: DenseSource, target: np.ndarray, weights: np.ndarray | None) -> None:
        super().__init__(matrix.shape, matrix.dtype, matrix.grain[0] if matrix.grain else 1)
        self._matrix, self._target, self._weights, self.private = matrix, target, weights, True
        self.in_memory, self.maps_files = matrix.in_memory, matrix.maps_files
        self.read_bytes, self.read_copies = matrix.read_bytes, matrix.read_copies
        self.held_bytes = matrix.held_bytes + target.nbytes * (1 if weights is None else 2)
        if matrix.chunks and matrix.chunks[1] == matrix.shape[1]:
            self.chunks = matrix.chunks
        elif matrix.chunks:
            self.read_copies += 1

    def rows(self, start: int, stop: int) -> RowSlab:
        box, modes = (slice(start, stop), slice(0, self.shape[1])), self._matrix.modes
        (slab,) = self._matrix.read([tuple(box[mode] for mode in modes)])
        x = slab.cells if modes[0] == 0 else slab.cells.T
        return RowSlab(x, self._target[start:stop], _some(self._weights, box[0]))


class SparseRows(SparseView):
    """A sparse matrix that is cut along its rows, beside a target in memory. Read whole rows."""

    def __init__(
        self, matrix: SparseSource, target: np.ndarray, weights: np.ndarray | None
    ) -> None:
        super().__init__(matrix, matrix.dtype)
        self._target, self._weights = target, weights
        self.held_bytes += 16 * len(target)

    def read(self, spans: Iterable[SparseSpan]) -> Iterator[Any]:
        for x in self.inner.read(spans):
            yield RowSlab(x, self._target[x.slices], _some(self._weights, x.slices))


class ParsedRows(RowSource):
    """float64 rows that end in any weight and the target, as blocks in memory or in scratch."""

    chunks: tuple[int, ...]

    def __init__(
        self,
        n_rows: int,
        chunks: tuple[int, ...],
        cells: list[np.ndarray] | ChunkedArray,
        weighted: bool,
    ) -> None:
        super().__init__((n_rows, chunks[1]), np.dtype(np.float64))
        self._cells, self.chunks, self._weighted = cells, chunks, weighted
        self.in_memory = isinstance(cells, list)
        if isinstance(cells, ChunkedArray):
            self.maps_files = isinstance(cells.location, Folder)
            self.read_bytes = 0 if self.maps_files else 3 * cells.chunk_bytes
        self.held_bytes = self.in_memory * 8 * self.n_cells

    def rows(self, start: int, stop: int) -> RowSlab:
        step, width = self.chunks
        if isinstance(self._cells, ChunkedArray):
            cells = self._cells.read((slice(start, stop), slice(0, width)))
        else:
            parts = [
                self._cells[first // step][max(start - first, 0) : stop - first]
                for first in range(start // step * step, stop, step)
            ]
            cells = parts[0] if len(parts) == 1 else np.concatenate(parts)
        weights = cells[:, -2] if self._weighted else None
        return RowSlab(cells[:, : -1 - self._weighted], cells[:, -1], weights)

    def unreachable(self) -> str | None:
        return unreachable_store(self._cells) if isinstance(self._cells, ChunkedArray) else None


class RowWriter:
    """Gathers rows in memory. Past ``room`` bytes, they all go to a store in ``folder()``."""

    def __init__(
        self, width: int, chunk_bytes: int, room: int, folder: Callable[[], Location]
    ) -> None:
        self._chunks = (max(chunk_bytes // (8 * width), 1), width)
        self._room, self._folder = room, folder
        self._rows = Chunker(self._chunks, np.float64, self._put_away)
        self._blocks: list[np.ndarray] = []
        self._writer: ChunkWriter | None = None

    def add(self, parts: list[np.ndarray]) -> None:
        """Add the rows that the matrices ``parts`` make when side by side."""
        self._rows.add(*parts)

    def finish(self, weighted: bool) -> ParsedRows:
        self._rows.flush()
        cells = self._blocks if self._writer is None else self._writer.finish_store(KIND)
        return ParsedRows(self._rows.n_rows, self._chunks, cells, weighted)

    def _put_away(self, block: np.ndarray) -> None:
        step, width = self._chunks
        if 8 * self._rows.n_rows * width <= self._room:
            self._blocks.append(np.array(block, np.float64, order="C"))
            return
        if self._writer is None:
            self._writer = ChunkWriter(self._folder(), "data", [width], np.float64, step)
        while self._blocks:
            self._writer.add(self._blocks.pop(0))
        self._writer.add(block)
