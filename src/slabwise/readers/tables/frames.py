"""pandas and Dask DataFrames. Named levels of the index count as columns."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.workspace import Workspace
from slabwise.readers.tables.parts import MISSING_WORDS, Chunk, row_place


class Frame:
    """A DataFrame. One of Dask's is computed a partition at a time."""

    name, is_text, has_header = "The DataFrame", False, True
    file = None  # so no worker can read it

    def __init__(self, frame: Any, workspace: Workspace) -> None:
        self._frame, self._workspace = frame, workspace
        self._is_pandas = isinstance(frame, pd.DataFrame)
        empty = _with_index(frame.iloc[:0] if self._is_pandas else frame._meta)
        self.columns = [str(name) for name in empty.columns]
        self._dtypes = list(empty.dtypes)

    def dtype(self, column: int) -> np.dtype:
        return number_dtype(self._dtypes[column])

    def is_numeric(self, column: int) -> bool:
        return self._dtypes[column].kind in "iuf"

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        step = rows_per_chunk(len(ids) + len(numbers), self._workspace)
        frames = [self._frame] if self._is_pandas else (p.compute() for p in self._frame.partitions)
        runs = (
            _with_index(frame.iloc[start : start + step])
            for frame in frames
            for start in range(0, len(frame), step)
        )
        n_before = 0
        for run in runs:
            values = np.empty((len(numbers), len(run)))
            for index, at in enumerate(numbers):
                values[index] = as_numbers(run.iloc[:, at])
            yield Chunk([run.iloc[:, at] for at in ids], values, partial(self._cell, run, n_before))
            n_before += len(run)

    def _cell(self, run: pd.DataFrame, n_before: int, row: int, column: int) -> tuple[str, str]:
        return row_place(self.name, n_before + row), str(run.iloc[:, column].iloc[row])


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def rows_per_chunk(n_columns: int, workspace: Workspace) -> int:
    """Rows that take an eighth of the budget, if each cell becomes a Python string."""
    return max(2**6, min(2**18, workspace.memory // (8 * 100 * n_columns)))


def number_dtype(dtype: Any) -> np.dtype:
    if dtype.kind in "biu":
        return np.dtype(np.int64)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def as_numbers(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    cells = zip(column.tolist(), column.isna(), strict=True)
    return np.array([math.nan if absent else _number(cell) for cell, absent in cells])


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan if str(cell).strip().lower() in MISSING_WORDS else math.inf
