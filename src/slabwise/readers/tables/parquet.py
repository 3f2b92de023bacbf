"""Parquet files, streamed by DuckDB. Folders named ``key=value`` count as columns."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from slabwise.engine.workspace import Workspace, over_budget
from slabwise.errors import InputError
from slabwise.readers.tables.database import connect
from slabwise.readers.tables.frames import rows_per_chunk, typed_chunks
from slabwise.readers.tables.parts import Chunk, plain_name

_SOURCE = "read_parquet($path, hive_partitioning = $folders, hive_types_autocast = false)"
_VECTOR_ROWS = 2048
_WHOLE_TYPES = {"BOOLEAN"} | {
    sign + size for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")
}


class ParquetFile:
    is_text = False

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.name = str(path)
        self._path, self._workspace = path, workspace
        self._folders = False
        self._describe()
        # DuckDB would let a folder's value replace a column of that name in the file.
        keys = {
            plain_name(part.split("=")[0]) for part in path.absolute().parent.parts if "=" in part
        }
        if keys and keys.isdisjoint(map(plain_name, self.columns)):
            self._folders = True
            self._describe()

    def _describe(self) -> None:
        with self._query(f"SELECT * FROM {_SOURCE} LIMIT 0") as result:
            self.columns = [str(column[0]) for column in result.description]
            self._types = [str(column[1]) for column in result.description]

    def dtype(self, column: int) -> np.dtype:
        kind = self._types[column]
        return np.dtype("int64" if kind in _WHOLE_TYPES else "f4" if kind == "FLOAT" else "f8")

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        return typed_chunks(self.name, self._runs(ids, numbers), ids, numbers)

    def _runs(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[dict[int, pd.Series]]:
        wanted = {at: f"#{at + 1}" for at in numbers} | {at: self._id_sql(at) for at in ids}
        n_vectors = max(1, rows_per_chunk(len(wanted), self._workspace) // _VECTOR_ROWS)
        with (
            self._query(f"SELECT {', '.join(wanted.values())} FROM {_SOURCE}") as result,
            self._workspace.progress(f"Reading {self._path.name}", None) as progress,
        ):
            while len(frame := result.fetch_df_chunk(n_vectors)):
                yield {at: frame.iloc[:, index] for index, at in enumerate(wanted)}
                progress.advance(len(frame))

    def _id_sql(self, column: int) -> str:
        """Types that pandas has stay. The rest become text: as floats, long ids would merge."""
        kind, cell = self._types[column], f"#{column + 1}"
        if kind == "TIMESTAMP WITH TIME ZONE":  # else the labels would follow this machine's zone
            return f"make_timestamp(epoch_us({cell}))"
        if kind in _WHOLE_TYPES or kind in ("FLOAT", "DOUBLE", "DATE", "TIMESTAMP", "TIMESTAMP_NS"):
            return cell
        return f"nullif({cell}::VARCHAR, '__HIVE_DEFAULT_PARTITION__')"  # a folder of missing ids

    @contextmanager
    def _query(self, query: str) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with connect(self._workspace) as connection, connection.cursor() as database:
                path = glob.escape(str(self._path.absolute()))
                yield database.execute(query, {"path": path, "folders": self._folders})
        except duckdb.Error as error:
            if "Out of Memory" in str(error):  # while streaming, it comes under another class
                memory = self._workspace.memory
                needed = max(4 * memory, 10**9)
                cure = ", or write smaller row groups"
                raise over_budget(f"Reading {self.name}", needed, memory, cure) from error
            raise InputError(
                f"Cannot read {self.name} as Parquet: {str(error).splitlines()[0]}. "
                "Check that the file is whole and is what its name says."
            ) from error
