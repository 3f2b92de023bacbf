"""A matrix as a table, whose columns are x0, x1 and so on, and perhaps a vector beside it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.windows import SourceArray
from slabwise.engine.workspace import Workspace
from slabwise.readers.tables.frames import as_numbers, rows_per_chunk
from slabwise.readers.tables.parts import Chunk, row_place
from slabwise.store.rows import as_csr
from slabwise.store.sources import DenseSource, Source, SparseSource

_BYTES_A_COLUMN = 256  # its name, in a few lists and sets


def column_names(count: int, first: int = 0) -> list[str]:
    return [f"x{at}" for at in range(first, first + count)]


class Matrix:
    """A dense source, or a sparse one that is cut along its rows.

    One from libsvm text has the ``name`` of its file, and its columns count from ``first``.
    """

    is_text, has_header = False, True

    def __init__(
        self,
        source: Source,
        vector: pd.Series | None,
        workspace: Workspace,
        name: str = "The matrix",
        first: int | None = None,
    ) -> None:
        self.source, self.vector, self._workspace = source, vector, workspace
        self.name, self.first, width = name, first, source.shape[1]
        workspace.require(_BYTES_A_COLUMN * width, f"Naming {width:,} columns")
        self.columns = column_names(width, first or 0)
        if vector is not None:
            self.columns.append(free_name(vector.name, "y", self.columns))

    def dtype(self, column: int) -> np.dtype:
        return np.dtype(np.float64)

    def is_numeric(self, column: int) -> bool:
        return True

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        n_rows, width = self.source.shape
        wanted = [at for at in (*numbers, *ids) if at < width]
        is_whole = wanted and isinstance(self.source, DenseSource)
        step = rows_per_chunk((width if is_whole else len(wanted)) + 1, self._workspace)
        places = {at: place for place, at in enumerate(wanted)}
        for start in range(0, n_rows, step):
            rows = slice(start, min(start + step, n_rows))
            block = self._block(rows, wanted)
            column = partial(self._column, block, places, rows)
            values = block[:, : len(numbers) - (width in numbers)].astype(np.float64, copy=False)
            if width in numbers:
                values = np.insert(values, numbers.index(width), as_numbers(column(width)), axis=1)
            yield Chunk(list(map(column, ids)), values.T, partial(self._cell, column, start))

    def times(self, rows: slice, factor: np.ndarray) -> np.ndarray:
        """Some rows of a sparse source times ``factor``, in time linear in their entries."""
        product = np.zeros((rows.stop - rows.start, factor.shape[1]))
        for part, matrix in self._sparse_parts(rows):
            product[part] += matrix @ factor
        return product

    def _block(self, rows: slice, wanted: list[int]) -> np.ndarray:
        source, (_, width) = self.source, self.source.shape
        if wanted and isinstance(source, DenseSource):
            block = SourceArray(source, (rows.stop - rows.start) * width)[rows, slice(0, width)]
            return block.take(wanted, axis=1).astype(block.dtype.newbyteorder("="), copy=False)
        block = np.zeros((rows.stop - rows.start, len(wanted)))
        for part, matrix in self._sparse_parts(rows) if wanted else ():
            block[part] += matrix[:, wanted].toarray()
        return block

    def _sparse_parts(self, rows: slice) -> Iterator[tuple[slice, Any]]:
        """Runs of entries as SciPy's matrices, each with its place among ``rows``."""
        source, step = self.source, max(self._workspace.memory // 512, 1024)
        assert isinstance(source, SparseSource)
        first, last = source.offsets[[rows.start, rows.stop]].tolist()
        spans = (source.span_of(at, min(at + step, last)) for at in range(first, last, step))
        for slab in source.read(spans):
            part = slice(slab.slices.start - rows.start, slab.slices.stop - rows.start)
            yield part, as_csr(slab, source.shape[1])

    def _column(self, block: np.ndarray, places: dict[int, int], rows: slice, at: int) -> Any:
        return (
            self.vector.iloc[rows]
            if self.vector is not None and at not in places
            else block[:, places[at]]
        )

    def _cell(self, column: Any, start: int, row: int, at: int) -> tuple[str, str]:
        return row_place(self.name, start + row), str(np.asarray(column(at))[row])


def free_name(name: Any, default: str, taken: Sequence[Any]) -> str:
    name = default if name is None else str(name)
    while name in taken:
        name += "_"
    return name
