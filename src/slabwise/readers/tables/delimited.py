"""CSV and TSV files. DuckDB splits the cells, and guesses nothing."""

import glob
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

from slabwise.engine.workspace import Workspace, ordered_map
from slabwise.errors import note
from slabwise.readers.options import Options
from slabwise.readers.spool import writing_scratch
from slabwise.readers.tables.database import connect
from slabwise.readers.tables.decimals import DecimalMarks, mark_sql, number_sql, plain_number_sql
from slabwise.readers.tables.dialect import find_dialect
from slabwise.readers.tables.parts import Chunk
from slabwise.readers.tables.pieces import Piece, read_pieces
from slabwise.readers.text import COMPRESSIONS, MAX_LINE_LENGTH

_MIN_PIECE = 2**17
_BYTES_A_CHARACTER = 40  # a short id becomes a Python string of 50 bytes or more


class DelimitedFile:
    """A text table. DuckDB is given pieces of its rows as plain UTF-8, never the user's file."""

    def __init__(
        self, path: Path, options: Options, expected: Sequence[object], workspace: Workspace
    ) -> None:
        self._path, self._options, self._workspace = path, options, workspace
        self._dialect = find_dialect(path, options.encoding, expected)
        self.name = str(path)
        self.columns = self._dialect.columns

    def dtype(self, column: int) -> np.dtype:
        return np.dtype(np.float64)

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        workspace, dialect = self._workspace, self._dialect
        if dialect.n_titles:
            note(f"{self.name}: skipped {dialect.n_titles} line(s) of text above the table.")
        room = workspace.memory // (4 * _BYTES_A_CHARACTER)
        threads = max(1, min(workspace.threads, room // _MIN_PIECE - 1))
        size = max(_MIN_PIECE, min(MAX_LINE_LENGTH, room // (threads + 1)))
        pieces = read_pieces(self._path, self._options.encoding, dialect, size)
        total = None if self._path.suffix.lower() in COMPRESSIONS else self._path.stat().st_size
        marks = DecimalMarks(self.name, dialect.separator)
        with (
            connect(workspace) as database,
            workspace.progress(f"Reading {self._path.name}", total) as progress,
        ):
            parse = partial(self._parse, database, workspace.folder(), ids, numbers)
            for piece, found in ordered_map(parse, pieces, threads):
                yield Chunk(
                    [_ids(found[f"whole{at}"], found[f"text{at}"]) for at in ids],
                    [found[f"number{at}"] for at in numbers],
                    piece.cell,
                )
                for at in numbers if self._options.decimal is None else ():
                    marks.add(found[f"mark{at}"], partial(piece.cell, column=at))
                progress.advance(len(piece.text))
        marks.check()

    def _parse(
        self,
        database: duckdb.DuckDBPyConnection,
        folder: Path,
        ids: Sequence[int],
        numbers: Sequence[int],
        piece: Piece,
    ) -> tuple[Piece, dict[str, np.ndarray]]:
        """Only columns that hold more than plain numbers get the query that is slow to plan."""
        path = folder / f"{piece.first_line}.csv"
        with writing_scratch():
            size = path.write_bytes(piece.text.encode())
        arguments = {"path": glob.escape(str(path)), "size": size + 1024}
        try:
            with database.cursor() as cursor:
                found: dict = cursor.execute(
                    self._query(ids, numbers, True), arguments
                ).fetchnumpy()
                if rest := [at for at in numbers if np.ma.is_masked(found[f"number{at}"])]:
                    found |= cursor.execute(self._query((), rest, False), arguments).fetchnumpy()
        except duckdb.InvalidInputException as error:
            raise piece.fault() from error
        finally:
            path.unlink()
        return piece, found

    def _query(self, ids: Sequence[int], numbers: Sequence[int], plain: bool) -> str:
        decimal, separator = self._options.decimal, self._dialect.separator
        wanted = []
        for at in ids:  # integers that read back as typed need not become Python strings
            whole = f"TRY_CAST(c{at} AS BIGINT)"
            wanted.append(f"CASE WHEN {whole}::VARCHAR = c{at} THEN {whole} END AS whole{at}")
            wanted.append(f"CASE WHEN whole{at} IS NULL THEN trim(c{at}) END AS text{at}")
        number = plain_number_sql if plain else number_sql
        wanted += [f"{number(f'c{at}', decimal)} AS number{at}" for at in numbers]
        if decimal is None:
            wanted += [f"{mark_sql(f'c{at}', separator, plain)} AS mark{at}" for at in numbers]
        columns = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(self.columns)))
        return f"""
            SELECT {", ".join(wanted)} FROM read_csv(
                $path, columns = {{{columns}}}, delim = '{separator}', quote = '"', escape = '"',
                new_line = '\\n', header = false, auto_detect = false, strict_mode = true,
                hive_partitioning = false, buffer_size = $size, max_line_size = $size)"""


def _ids(wholes: np.ndarray, texts: np.ndarray) -> np.ndarray:
    if not np.ma.is_masked(wholes):
        return np.asarray(wholes)
    cells, is_whole = np.ma.filled(texts, ""), ~np.ma.getmaskarray(wholes)
    cells[is_whole] = np.asarray(wholes)[is_whole].astype(str)
    return cells
