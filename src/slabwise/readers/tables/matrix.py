"""A matrix as a table, whose columns are x0, x1 and so on, and perhaps a vector beside it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from slabwise.engine.windows import SourceArray
from slabwise.engine.workspace import Workspace
from slabwise.readers.tables.frames import as_numbers, rows_per_chunk
from slabwise.readers.tables.parts import Chunk
from slabwise.store.sources import DenseSource, Source, SparseSource


def column_names(count: int) -> list[str]:
    return [f"x{at}" for at in range(count)]


class Matrix:
    """A dense source, or a sparse one that is cut along its rows."""

    name, is_text = "The matrix", False

    def __init__(self, source: Source, vector: pd.Series | None, workspace: Workspace) -> None:
        self.source, self.vector, self._workspace = source, vector, workspace
        self.columns = column_names(source.shape[1]) + ([] if vector is None else [vector.name])

    def dtype(self, column: int) -> np.dtype:
        return np.dtype(np.float64)

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        n_rows, width = self.source.shape
        step = rows_per_chunk(width + 1, self._workspace)
        for start in range(0, n_rows, step):
            block = self._rows(start, min(start + step, n_rows))
            columns = list(block.T)
            values = block.take(numbers, axis=1, mode="clip").astype(np.float64, copy=False)
            if self.vector is not None:
                columns.append(self.vector.iloc[start : start + step])
                if width in numbers:
                    values[:, list(numbers).index(width)] = as_numbers(columns[width])
            yield Chunk([columns[at] for at in ids], values.T, partial(self._cell, columns, start))

    def _rows(self, start: int, stop: int) -> np.ndarray:
        source, width = self.source, self.source.shape[1]
        if isinstance(source, DenseSource):
            block = SourceArray(source, (stop - start) * width)[slice(start, stop), slice(0, width)]
            return block.astype(block.dtype.newbyteorder("="), copy=False)
        assert isinstance(source, SparseSource)
        block, (first, last) = np.zeros((stop - start, width)), source.offsets[[start, stop]]
        for slab in source.read([source.span_of(int(first), int(last))] if last > first else []):
            rows, columns = source.coordinates(slab).T
            block[rows - start, columns] = slab.values
        return block

    def _cell(self, columns: list, start: int, row: int, column: int) -> tuple[str, str]:
        place = f"{self.name}, row {start + row} (counting from 0)"
        return place, str(np.asarray(columns[column])[row])
