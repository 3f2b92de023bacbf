"""CSV and TSV files. A kernel parses the plain cells and DuckDB the others; neither guesses."""

import glob
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from slabwise.engine.workspace import Workspace, ordered_map
from slabwise.errors import note
from slabwise.readers.options import Options
from slabwise.readers.tables.database import connect
from slabwise.readers.tables.decimals import (
    DecimalMarks,
    Mark,
    first_marks,
    listed_marks,
    mark_sql,
    number_sql,
    plain_number_sql,
)
from slabwise.readers.tables.dialect import find_dialect
from slabwise.readers.tables.parts import Chunk
from slabwise.readers.tables.pieces import Piece, read_pieces
from slabwise.readers.text import COMPRESSIONS
from slabwise.store.spill import writing_scratch

_MIN_PIECE, _MAX_PIECE = 2**17, 2**22
_KERNEL_BYTES = 2**21  # a smaller file is read in less time than the kernel takes to load
_KERNEL_SEPARATORS = ("\t", ";", "|", ",")
_BYTES_A_CHARACTER = 40  # a short id becomes a Python string of 50 bytes or more


class DelimitedFile:
    """A text table. DuckDB is given pieces of its rows as plain UTF-8, never the user's file."""

    is_text = True

    def __init__(
        self, path: Path, options: Options, expected: Sequence[object], workspace: Workspace
    ) -> None:
        self._path, self._options, self._workspace = path, options, workspace
        self._dialect = find_dialect(path, options.encoding, expected)
        self._is_small = path.stat().st_size < _KERNEL_BYTES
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
        size = max(_MIN_PIECE, min(_MAX_PIECE, room // (threads + 1)))
        pieces = read_pieces(self._path, self._options.encoding, dialect, size)
        total = None if self._path.suffix.lower() in COMPRESSIONS else self._path.stat().st_size
        marks = DecimalMarks(self.name, dialect.separator)
        with (
            ExitStack() as opened,
            workspace.progress(f"Reading {self._path.name}", total) as progress,
        ):
            database = cache(lambda: opened.enter_context(connect(workspace)))
            parse = partial(self._parse, database, workspace.folder(), ids, numbers)
            for piece, chunk, found in ordered_map(parse, pieces, threads):
                yield chunk
                for kind, row, column in found if self._options.decimal is None else ():
                    marks.add(kind, partial(piece.cell, row, column))
                progress.advance(len(piece.text))
        marks.check()

    def _parse(
        self,
        database: Callable[[], duckdb.DuckDBPyConnection],
        folder: Path,
        ids: Sequence[int],
        numbers: Sequence[int],
        piece: Piece,
    ) -> tuple[Piece, Chunk, list[Mark]]:
        """The kernel takes the columns that it can, and DuckDB the rest."""
        cells, marks = self._plain_cells(piece, ids, numbers), []
        if cells is not None:
            marks = listed_marks(cells.marks)
            if not cells.left:
                return piece, Chunk(cells.ids, cells.numbers.T, piece.cell), marks
        piece = piece.tidied()
        other_ids, others = (
            [at for at in each if cells is None or at in cells.left] for each in (ids, numbers)
        )
        found = self._split(database(), folder, other_ids, others, piece)
        n_rows = len(next(iter(found.values())))
        values = np.empty((len(numbers), n_rows)) if cells is None else cells.numbers.T
        named = {} if cells is None else dict(zip(ids, cells.ids, strict=True))
        named |= {at: _ids(found[f"whole{at}"], found[f"text{at}"]) for at in other_ids}
        for index, at in enumerate(numbers):
            if f"number{at}" in found:
                values[index] = found[f"number{at}"]
            if f"mark{at}" in found:
                marks += first_marks(found[f"mark{at}"], at)
        return piece, Chunk([named[at] for at in ids], values, piece.cell), marks

    def _plain_cells(self, piece: Piece, ids: Sequence[int], numbers: Sequence[int]) -> Any:
        separator, width = self._dialect.separator, len(self.columns)
        points = (self._options.decimal or ".,").replace(separator, "")
        if self._is_small or width < 2 or separator not in _KERNEL_SEPARATORS or not points:
            return None
        from slabwise.kernels.cells import parse_cells

        return parse_cells(piece.text, piece.n_lines, separator, points, width, ids, numbers)

    def _split(
        self,
        database: duckdb.DuckDBPyConnection,
        folder: Path,
        ids: Sequence[int],
        numbers: Sequence[int],
        piece: Piece,
    ) -> dict[str, np.ndarray]:
        """Only columns that hold more than plain numbers get the query that is slow to plan."""
        path = folder / f"{piece.first_line}.csv"
        with writing_scratch():
            size = path.write_bytes(piece.text)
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
        return found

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
