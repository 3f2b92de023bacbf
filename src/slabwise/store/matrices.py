"""A tall matrix that stays in its store, and is read on demand."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from slabwise.store.chunks import ChunkedArray
from slabwise.store.location import Location

SMALL_BYTES = 8 << 20
"""A matrix up to this size is read at once, and a larger one has chunks of at most this."""
_RUN_CELLS = 1 << 17

Checksums = list[tuple[tuple[int, ...], int]]


class StoredMatrix(NDArrayOperatorsMixin):
    """Read-only. Indexing reads the rows that it names, and any other use of NumPy reads them all.

    With a small ``mix``, it stands for ``array @ mix``. ``gram`` is ``matrixᵀ matrix``, if known.
    """

    ndim = 2

    def __init__(
        self, array: ChunkedArray, gram: np.ndarray | None = None, mix: np.ndarray | None = None
    ) -> None:
        self.array, self.mix, self.dtype = array, mix, array.dtype
        self.shape = (array.shape[0], (array if mix is None else mix).shape[1])
        self.size = self.shape[0] * self.shape[1]
        self.nbytes = self.size * self.dtype.itemsize
        if gram is not None:
            self.gram = gram

    @functools.cached_property
    def gram(self) -> np.ndarray:
        return functools.reduce(np.add, (rows.T @ rows for _, rows in row_runs(self)))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        place = self.array.location
        return f"<{len(self):,} × {self.shape[1]} matrix, read on demand from {place}>"

    def __iter__(self) -> Iterator[np.ndarray]:
        return (row for _, rows in row_runs(self) for row in rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("This matrix lies in a store, so reading it makes a copy.")
        return np.asarray(self._between(0, len(self)), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, StoredMatrix) for out in options.get("out", ())):
            raise ValueError("This matrix lies in a store and is read-only. Change np.array of it.")
        read = (np.asarray(each) if isinstance(each, StoredMatrix) else each for each in inputs)
        return getattr(ufunc, method)(*read, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        whole = np.asarray(self)
        whole.flags.writeable = False
        return getattr(whole, name)

    def __getitem__(self, index: Any) -> Any:
        rows, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(rows, slice) and rows.step in (None, 1) and len(rest) < 2:
            start, stop, _ = rows.indices(len(self))
            if not rest or isinstance(rest[0], slice | int | np.integer):
                return self._between(start, max(start, stop), *rest)
            return self._between(start, max(start, stop))[:, rest[0]]
        if isinstance(rows, slice) and len(rest) < 2:
            return self.take(np.arange(*rows.indices(len(self))), 0)[:, *rest]
        if isinstance(rows, slice) or (places := np.asarray(rows)).dtype.kind not in "iu":
            return np.asarray(self)[index]
        return self.take(places.ravel(), 0)[np.arange(places.size).reshape(places.shape), *rest]

    def take(self, indices: Any, axis: int | None = None, **options: Any) -> np.ndarray:
        if axis != 0 or any(value not in (None, "raise") for value in options.values()):
            return np.asarray(self).take(indices, axis, **options)
        rows, step = np.asarray(indices, np.int64).ravel(), self.array.chunks[0]
        if len(rows) and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"An index lies outside this matrix's {len(self):,} rows.")
        rows = rows % len(self)
        order, result = np.argsort(rows), np.empty((len(rows), self.shape[1]), self.dtype)
        for own in np.split(order, np.flatnonzero(np.diff(rows[order] // step)) + 1):
            if len(own):
                first, last = int(rows[own[0]]), int(rows[own[-1]])
                result[own] = self.rows(slice(first, last + 1), rows[own] - first)
        return result.reshape(*np.shape(indices), self.shape[1])

    def rows(self, rows: slice, picked: Any = slice(None)) -> np.ndarray:
        """A run of rows, or those ``picked`` from it. It may be a read-only view of a file."""
        stored = self.array.read((rows, slice(0, self.array.shape[1])))[picked]
        return stored if self.mix is None else stored @ self.mix

    def times(self, mix: np.ndarray) -> "StoredMatrix":
        """``matrix @ mix``, with no read."""
        gram = mix.T @ self.gram @ mix if "gram" in vars(self) else None
        return StoredMatrix(self.array, gram, mix if self.mix is None else self.mix @ mix)

    def chunks_between(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """These rows a chunk at a time, each with the index of its first row."""
        step = self.array.chunks[0]
        for corner in range(start // step * step, stop, step) if start < stop else ():
            rows = slice(max(corner, start), min(corner + step, stop))
            yield rows.start, self.rows(rows)

    def write(self, location: Location, name: str) -> None:
        """Copy it into another store."""
        target = self.array_at(location, name)
        for first, rows in self.chunks_between(0, len(self)):
            write_rows(target, first, rows)
        target.write_metadata()

    def array_at(self, location: Location, name: str) -> ChunkedArray:
        """An array for a copy, with as many rows in a chunk."""
        chunks = (self.array.chunks[0], self.shape[1])
        return ChunkedArray(location, name, self.shape, chunks, self.dtype)

    def _between(self, start: int, stop: int, columns: Any = slice(None)) -> np.ndarray:
        empty = np.empty((0, self.shape[1]), self.dtype)[:, columns]
        result = np.empty((stop - start, *empty.shape[1:]), self.dtype)
        for first, rows in self.chunks_between(start, stop):
            result[first - start :][: len(rows)] = rows[:, columns]
        return result


def read_if_small(matrix: Any) -> Any:
    return matrix if matrix.nbytes > SMALL_BYTES else np.asarray(matrix)


def write_rows(array: ChunkedArray, first: int, rows: np.ndarray) -> Checksums:
    """Write whole chunks from row ``first`` on. Gives their items of ``array.written``."""
    step, checksums = array.chunks[0], []
    for start in range(0, len(rows), step):
        index: tuple[int, ...] = ((first + start) // step, 0)
        array.write_chunk(index, rows[start : start + step])
        checksums.append((index, array.written[index]))
    return checksums


def row_runs(matrix: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Short runs of the rows of a matrix, stored or not, each with the index of its first row."""
    is_stored, step = isinstance(matrix, StoredMatrix), max(_RUN_CELLS // matrix.shape[1], 1)
    for first, rows in matrix.chunks_between(0, len(matrix)) if is_stored else [(0, matrix)]:
        for start in range(0, len(rows), step):
            yield first + start, rows[start : start + step]


def column_products(matrix: Any) -> np.ndarray:
    """``matrixᵀ matrix``, stored or not."""
    return matrix.gram if isinstance(matrix, StoredMatrix) else matrix.T @ matrix


def squared_lengths(matrix: Any) -> np.ndarray:
    """Of the columns of a matrix, stored or not, or of a stack of arrays."""
    if isinstance(matrix, StoredMatrix):
        return np.maximum(matrix.gram.diagonal(), 0)
    return np.einsum("...ir,...ir->...r", matrix, matrix)


def largest_rows(matrix: Any, n: int, times: np.ndarray | None = None) -> np.ndarray:
    """For each column of ``matrix``, or of ``matrix @ times``, the ``n`` rows largest in size.

    They are (n, columns), the largest first, and of equal ones the earliest.
    """
    width = (matrix if times is None else times).shape[1]
    best, sizes = np.empty((0, width), np.int64), np.empty((0, width))
    for first, rows in row_runs(matrix):
        own = np.abs(rows if times is None else rows @ times)
        counted = np.flatnonzero((own > sizes[-1]).any(1) if len(best) == n else [True] * len(own))
        best = np.vstack([best, np.repeat(first + counted[:, None], width, axis=1)])
        sizes = np.vstack([sizes, own[counted]])
        order = np.argsort(-sizes, axis=0, kind="stable")[:n]
        best, sizes = np.take_along_axis(best, order, 0), np.take_along_axis(sizes, order, 0)
    return best
