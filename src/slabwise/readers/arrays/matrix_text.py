"""One matrix as text, as instruments export it: often with labels in its first row and column."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.arrays.labelled import index_labels
from slabwise.readers.files.remote import File
from slabwise.readers.files.text import open_text, quoted, read_lines
from slabwise.readers.inputs import DenseInput
from slabwise.readers.options import Options
from slabwise.readers.tables.dialect import (
    Record,
    delimiter,
    head_records,
    read_records,
    with_delimiter,
)
from slabwise.readers.tables.headers import ask_for_header
from slabwise.readers.tables.numbers import DecimalMarks, Mark, parse_numbers

_BYTES_A_CELL = 160  # as a Python string, in Arrow and as a number
_AXIS = re.compile(
    r"time|wave|lambda|index|\b(t|rt|nm|em|ex|emission|excitation|scan|frame|step)\b|\\", re.I
)
TABLE_CURE = "If the files are tables of events, name their columns with modes= or --modes."


class Borders(NamedTuple):
    """Whether the first row, and the first column, hold labels."""

    row: bool
    column: bool


class MatrixText:
    """The cells of a file below its title: ``texts``, and ``numbers``, where a word is infinite."""

    def __init__(self, path: File, options: Options, workspace: Workspace) -> None:
        self.path, self.sep = path, head_records(path, options)[0]
        records, n_cells = [], 0
        with open_text(path, options.encoding) as file:
            lines = (with_delimiter(line, self.sep) for line in read_lines(file, path))
            for record in read_records(lines, delimiter(self.sep)):
                n_cells += len(record.cells)
                if record.width and _BYTES_A_CELL * n_cells <= workspace.memory:
                    records.append(record)
        cure = ", or save the matrices as .npy files"
        workspace.require(_BYTES_A_CELL * n_cells, f"Reading the matrix in {path}", cure)
        self.titles, rows = _titles_and_rows(_above_footer(records), path)
        self._rows = _without_units(rows)
        self.n_remarks = len(records) - len(self.titles) - len(self._rows)
        self.texts = np.array([row.cells for row in self._rows], object)
        self.numbers = _numbers(self.texts.ravel(), options.decimal).reshape(self.texts.shape)

    def borders(self, header: bool | None, other: "MatrixText | None") -> Borders:
        """Labels that are numbers rise or fall, and are the same in an ``other`` file."""
        corner, top, side = self.texts[0, 0].strip(), self.numbers[0, 1:], self.numbers[1:, 0]
        same_top, same_side = (
            other is not None and np.array_equal(self.numbers[at], other.numbers[at])
            for at in (np.s_[0, 1:], np.s_[1:, 0])
        )
        is_word = bool(np.isinf(self.numbers[0, 0]))
        if header is None:
            header = self._has_header(same_top and _is_axis(top), same_side and _is_axis(side))
        if not header or _are_words(side):
            return Borders(header, _are_words(side) and (header or is_word))
        if _are_words(top):
            is_axis = _is_axis(side) and (same_side or bool(_AXIS.search(corner)))
            return Borders(True, not corner or is_axis)
        return Borders(True, not corner or is_word or _is_axis(side))

    def _has_header(self, shared_top: bool, shared_side: bool) -> bool:
        top, side = self.numbers[0, 1:], self.numbers[1:, 0]
        is_blank, is_word = not self.texts[0, 0].strip(), np.isinf(self.numbers[0, 0])
        may_be_labels = _is_axis(side) or _are_words(side)
        if _are_words(top) or (is_word and not _are_words(side)):
            return True
        if shared_top and (shared_side or is_blank or is_word):
            return True
        if is_blank and _is_axis(top) and may_be_labels:
            return True
        looks_so = len(top) > 2 and _is_axis(top) and (shared_top or may_be_labels or is_blank)
        if looks_so or (is_blank and may_be_labels):
            raise ask_for_header(self._place(0), " ".join(self.texts[0]), "labels")
        return False

    def matrix(self, borders: Borders) -> DenseInput:
        top, left = map(int, borders)
        cells = self.numbers[top:, left:]
        for title in () if borders.row else self.titles:
            if np.isfinite(_numbers(title.cells)).any() and borders.column:
                raise _other_length(title, self.texts.shape[1], self.path)
        if np.isinf(cells).any():
            row, column = np.argwhere(np.isinf(cells))[0] + (top, left)
            cure = "Correct it, or if it has thousands separators, name the mark with decimal="
            cure = cure if row else "If that row holds labels, pass header=True"
            raise InputError(
                f"{self._place(row)}: {quoted(self.texts[row, column])} in column {column + 1} "
                f"is not a number. {cure}. {TABLE_CURE}"
            )
        rows = self._labels(np.s_[top:, 0]) if left else None
        return DenseInput(cells, None, (rows, self._labels(np.s_[0, left:]) if top else None))

    def marks(self, known: DecimalMarks) -> dict[Mark, tuple[str, str]]:
        """The place and the text of the first number with each decimal mark that may be news."""
        places = np.flatnonzero(np.isfinite(self.numbers))
        texts = self.texts.ravel()[places]
        return {
            mark: (self._place(places[at] // self.texts.shape[1]), texts[at])
            for mark, at in known.find(pa.array(texts, pa.string())).items()
        }

    def _labels(self, side: tuple) -> np.ndarray | None:
        """Numbers if all are, unless one is an id such as 007."""
        import pandas as pd

        labels, texts = self.numbers[side], [text.strip() for text in self.texts[side]]
        numbers = labels[np.isfinite(labels)]
        if max(2, len(labels) - 3) < len(numbers) < len(labels) and _is_axis(numbers):
            raise InputError(
                f"{self.path}: the label {quoted(texts[np.isfinite(labels).argmin()])} is no "
                "number, as the others beside it are. Correct it, or remove its row or column."
            )
        if len(numbers) < len(labels) or any(re.fullmatch(r"0\d+", text) for text in texts):
            labels = np.array(texts, object)
        elif (labels == np.rint(labels)).all() and np.abs(labels).max(initial=0) < 2**53:
            labels = labels.astype(np.int64)
        return index_labels(pd.Index(labels, name=self.path.name))

    def _place(self, row: int) -> str:
        return f"{self.path}, line {self._rows[row].start + 1}"


def _numbers(cells: Any, decimal: str | None = None) -> np.ndarray:
    return parse_numbers(pa.array(cells, pa.string()), decimal)


def _above_footer(records: list[Record]) -> list[Record]:
    """An instrument's settings may follow an empty line, in short rows that start with words."""
    widest = max(record.width for record in records)
    end = 1 + max(n for n, record in enumerate(records) if record.width == widest)
    if 1 < end < len(records) and records[end].start > records[end - 1].end:
        is_word = np.isinf(_numbers([record.cells[0] for record in records[end - 1 :]]))
        if is_word[1] and not is_word[0]:
            return records[:end]
    return records


def _without_units(rows: list[Record]) -> list[Record]:
    """Between the header and rows that are labelled by numbers may be rows of units or comments."""
    is_word = np.isinf(_numbers([row.cells[0] for row in rows]))
    end = 1
    while end < len(rows) and is_word[end] and not np.isfinite(_numbers(rows[end].cells)).any():
        end += 1
    return rows if end == len(rows) or is_word[end:].any() else [rows[0], *rows[end:]]


def _titles_and_rows(records: list[Record], path: File) -> tuple[list[Record], list[Record]]:
    """The lines above the matrix, and its rows, all of one length."""
    weights = Counter[int]()
    for record in reversed(records):
        weights[len(record.cells)] += record.width
    usual = weights.most_common(1)[0][0]
    width = max(record.width for record in records if len(record.cells) == usual)
    first = next(n for n, record in enumerate(records) if not _is_title(record, width))
    top = records[first]
    if len(top.cells) < usual and top.width == width - 1 and _lacks_corner(records[first:]):
        records[first] = top._replace(cells=["", *top.cells])
    for row in records[first:]:
        if len(row.cells) < width or row.width > width:
            raise _other_length(row, width, path)
    return records[:first], [row._replace(cells=row.cells[:width]) for row in records[first:]]


def _other_length(row: Record, width: int, path: File) -> InputError:
    return InputError(
        f"{path}, line {row.start + 1}: there are {row.width:,} cells, and most rows have "
        f"{width:,}. Correct the line, or remove it if it is no row of the matrix."
    )


def _lacks_corner(rows: list[Record]) -> bool:
    """R, and spaces as the separator, leave out the cell above the rows' labels."""
    top, side = rows[0].cells[: rows[0].width], [row.cells[0] for row in rows[1:]]
    return all(_are_words(each) or _is_axis(each) for each in map(_numbers, (top, side)))


def _is_title(record: Record, width: int) -> bool:
    """It starts with a word, and is not as long as a header."""
    is_full = record.width == width or (record.width == len(record.cells) == width - 1 > 1)
    return not is_full and bool(np.isinf(_numbers(record.cells[:1])[0]))


def _are_words(numbers: np.ndarray) -> bool:
    return bool(np.isinf(numbers).any() and not np.isfinite(numbers).any())


def _is_axis(numbers: np.ndarray) -> bool:
    """Whether they rise, or fall, all the way."""
    with np.errstate(invalid="ignore"):
        steps = np.diff(numbers)
    return bool(np.isfinite(numbers).all() and ((steps > 0).all() or (steps < 0).all()))
