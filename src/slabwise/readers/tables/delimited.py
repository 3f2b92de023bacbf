"""CSV and TSV files. Arrow splits the cells, and is asked to guess nothing."""

import copy
import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from slabwise.engine.threads import ordered_map
from slabwise.engine.workspace import Workspace
from slabwise.errors import note
from slabwise.readers.files.remote import File
from slabwise.readers.files.shares import Share, cut_text, lines_above
from slabwise.readers.files.text import text_size
from slabwise.readers.options import Options
from slabwise.readers.tables.arrow import trimmed_ids
from slabwise.readers.tables.dialect import delimiter, find_dialect, read_records, with_delimiter
from slabwise.readers.tables.numbers import DecimalMarks, Mark, parse_numbers
from slabwise.readers.tables.parts import Chunk, Distinct
from slabwise.readers.tables.pieces import Piece, read_pieces

_MIN_PIECE, _MAX_PIECE = 2**17, 2**22
_BLOCK = 2**18  # Arrow converts a block column by column, so it should stay in the cache
_BYTES_A_CHARACTER = 40  # a short id becomes a Python string of 50 bytes or more
_MOST_CASTS = 32  # for a piece: columns are cast apart, so that one with gaps slows no other


class DelimitedFile:
    """A text table. Arrow is given pieces of its rows, which threads parse side by side."""

    is_text = True

    def __init__(
        self, path: File, options: Options, expected: Sequence[object], workspace: Workspace
    ) -> None:
        self._path, self._options, self._workspace = path, options, workspace
        self._dialect = find_dialect(path, options, expected)
        self.name, self._is_plain = str(path), options.decimal != ","
        self.columns, self.has_header = self._dialect.columns, self._dialect.has_header
        self._shared_marks: DecimalMarks | None = None  # of a file that several tasks read

    @property
    def file(self) -> File:
        return self._path

    def shares(self, size: int, workspace: Workspace) -> list[Share]:
        encoding, n_lines, shares = self._options.encoding, self._dialect.n_lines, []
        marks = DecimalMarks(self.name, self._dialect.sep)
        for stretch in cut_text(self._path, encoding, n_lines, size, self._begins_row):
            part = copy.copy(self)
            part._path, part._workspace = stretch, workspace
            if stretch.is_whole:
                return [Share([part], stretch.size or 0)]
            part._shared_marks = marks
            shares.append(Share([part], size, stretch, marks))
        return shares

    def _begins_row(self, lines: bytes) -> bool:
        """A guess, since a line may begin inside a quoted cell."""
        if b'"' not in lines:
            return bool(lines)
        sep = self._dialect.sep
        text = with_delimiter(lines.decode(self._options.encoding or "utf-8", "replace"), sep)
        records = read_records(io.StringIO(text, None), delimiter(sep))
        found = [record.cells for record in islice(records, 9)][:-1]  # the last may be cut short
        if not found or found[0][-1].endswith('"'):
            return False
        return all(len(cells) == len(self.columns) for cells in found)

    def dtype(self, column: int) -> np.dtype:
        return np.dtype(np.float64)

    def is_numeric(self, column: int) -> bool:
        return self._dialect.numeric[column]

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        workspace, dialect = self._workspace, self._dialect
        if dialect.n_titles and lines_above(self._path, 1)[0]:
            note(f"{self.name}: skipped {dialect.n_titles} line(s) of text above the table.")
        room = workspace.memory // (4 * _BYTES_A_CHARACTER)
        threads = max(1, min(workspace.threads, room // _MIN_PIECE - 1))
        size = max(_MIN_PIECE, min(_MAX_PIECE, room // (threads + 1)))
        pieces = read_pieces(self._path, self._options.encoding, dialect, size)
        marks = self._shared_marks or DecimalMarks(self.name, dialect.sep)
        parse = partial(self._parse, ids, numbers, marks)
        with workspace.progress(f"Reading {self._path.name}", text_size(self._path)) as progress:
            for piece, chunk, found in ordered_map(parse, pieces, threads):
                yield chunk
                for mark, row, column in found:
                    marks.add(mark, partial(piece.cell, row, column))
                progress.advance(len(piece.text))
        if self._shared_marks is None:
            marks.check()

    def _parse(
        self, ids: Sequence[int], numbers: Sequence[int], marks: DecimalMarks, piece: Piece
    ) -> tuple[Piece, Chunk, list[tuple[Mark, int, int]]]:
        """Numbers come by way of text only while their marks matter, or if some are not plain."""
        if self._is_plain and (self._options.decimal == "." or marks.knows_points(piece.text)):
            try:
                table = self._cells(piece, ids, numbers, pa.float64())
            except pa.ArrowInvalid:
                self._is_plain = False
            else:
                return piece, Chunk(_ids(table, len(ids)), _floats(table, len(ids)), piece.cell), []
        try:
            table = self._cells(piece, ids, numbers, pa.string())
        except pa.ArrowInvalid as error:
            raise piece.fault() from error
        columns, found = table.columns[len(ids) :], list[tuple[Mark, int, int]]()
        values, step = np.empty((len(numbers), table.num_rows)), len(numbers) // _MOST_CASTS + 1
        for start in range(0, len(numbers), step):
            cells = pa.concat_arrays([x.combine_chunks() for x in columns[start : start + step]])
            values[start:][:step].reshape(-1)[:] = parse_numbers(cells, self._options.decimal)
            for mark, at in marks.find(cells).items() if self._options.decimal is None else ():
                found.append((mark, at % table.num_rows, numbers[start + at // table.num_rows]))
        return piece, Chunk(_ids(table, len(ids)), values, piece.cell), found

    def _cells(
        self, piece: Piece, ids: Sequence[int], numbers: Sequence[int], kind: pa.DataType
    ) -> pa.Table:
        """The columns ``ids`` as text, and then ``numbers`` as ``kind``."""
        kinds = {str(at): pa.string() for at in ids} | {str(at): kind for at in numbers}
        # Arrow lets go of its input on a thread of its own, which must not need Python then.
        text = pa.allocate_buffer(len(piece.text))
        memoryview(text).cast("B")[:] = piece.text
        return csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(
                use_threads=False,
                block_size=min(max(_BLOCK, 256 * piece.longest), len(text) + 1),
                column_names=[str(at) for at in range(len(self.columns))],
            ),
            csv.ParseOptions(delimiter=delimiter(self._dialect.sep)),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=kinds,
                include_columns=list(kinds),
                null_values=["", "NA"],
            ),
        )


def _ids(table: pa.Table, n_ids: int) -> list[Distinct]:
    return [trimmed_ids(table[at].combine_chunks()) for at in range(n_ids)]


def _floats(table: pa.Table, n_ids: int) -> np.ndarray:
    """The columns after the ids. They lie row by row, as a fit wants them, with NaN for a gap."""
    numbers = table.select(range(n_ids, table.num_columns))
    if not (numbers.num_columns and table.num_rows):
        return np.empty((numbers.num_columns, table.num_rows))
    return np.concatenate([x.to_tensor(null_to_nan=True) for x in numbers.to_batches()]).T
