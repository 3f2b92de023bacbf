"""The rows of a text table, cut into pieces that can be parsed apart."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from slabwise.errors import InputError
from slabwise.readers.tables.dialect import Dialect, Record, read_records, with_tabs
from slabwise.readers.text import (
    COMPRESSIONS,
    MAX_LINE_LENGTH,
    line_too_long,
    open_text,
    quoted,
    zero_byte,
)

_IN_QUOTES = r'"[^"]*+(?:""[^"]*+)*+'
_QUOTE_CURE = 'Put quotes around the whole cell, and write each quote inside it as "".'


@dataclass(frozen=True)
class Piece:
    """Whole rows, in the UTF-8 ``text``, whose first line is line ``first_line`` of the file."""

    path: Path
    dialect: Dialect
    first_line: int
    n_lines: int
    text: bytes

    def tidied(self) -> "Piece":
        """The piece with its rows of empty cells as blank lines, and less padding."""
        if b'"' in self.text:  # that was done to find where its rows end
            return self
        text = _tidy(self.text.decode(), re.escape(self.dialect.separator))
        return replace(self, text=text.encode())

    def cell(self, row: int, column: int) -> tuple[str, str]:
        """The place and the text of a cell, for a message."""
        record = next(islice(self._records(), row, None))
        return self._place(record.start), record.cells[column].strip()

    def fault(self) -> InputError:
        """Why these rows could not be parsed."""
        width, separator = len(self.dialect.columns), self.dialect.separator
        for record in self._records():
            if len(record.cells) < width or record.width > width:
                if record.end > record.start + 1:
                    return self._stray_quote(record.start)
                cure = (
                    "Correct the line, or if it is the last, check that the file was not cut short."
                    if len(record.cells) < width
                    else f"Name every column, and quote any cell that holds {quoted(separator)}."
                )
                return InputError(
                    f"{self._place(record.start)}: expected {width} cells, but found "
                    f"{len(record.cells)} in {quoted(separator.join(record.cells))}. {cure}"
                )
        reader, start = csv.reader(self._lines(), delimiter=separator, strict=True), 0
        try:
            for _ in reader:
                start = reader.line_num
        except csv.Error:
            return self._stray_quote(start)
        return InputError(f"{self._place(0)} or below: a row is not valid CSV. {_QUOTE_CURE}")

    def _stray_quote(self, line: int) -> InputError:
        return InputError(f"{self._place(line)}: a quote does not end its cell. {_QUOTE_CURE}")

    def _lines(self) -> io.StringIO:
        return io.StringIO(self.text.decode())

    def _records(self) -> Iterator[Record]:
        return read_records(self._lines(), self.dialect.separator)

    def _place(self, line: int) -> str:
        return f"{self.path}, line {self.first_line + line}"


def read_pieces(path: Path, encoding: str | None, dialect: Dialect, size: int) -> Iterator[Piece]:
    """Pieces of about ``size`` characters."""
    mark = re.escape(dialect.separator)
    # A quote opens a cell only at the cell's start. This stops before one that is left open.
    closed = re.compile(rf'(?:[^"]++|(?<=[^{mark}\n ])"|(?<=[^{mark}\n] )"|{_IN_QUOTES}")*+')
    first_line, rest = dialect.n_lines + 1, ""
    with open_text(path, encoding) as file:
        for _ in range(dialect.n_lines):
            file.readline()
        if not (encoding or dialect.gap or path.suffix.lower() in COMPRESSIONS):
            for rows in _plain_rows(file, path, size):
                yield (piece := Piece(path, dialect, first_line, _count_lines(rows), rows))
                first_line += piece.n_lines
        while fresh := file.read(size).removeprefix("\ufeff") + file.readline(MAX_LINE_LENGTH):
            text = rest + with_tabs(fresh, dialect.gap)
            if len(text) - text.rfind("\n", 0, -1) > MAX_LINE_LENGTH + 1:
                raise line_too_long(path, first_line + text.count("\n", 0, -1))
            if "\0" in text:
                raise zero_byte(path, first_line + text.count("\n", 0, text.index("\0")))
            text = text if text.endswith("\n") else text + "\n"
            text = _tidy(text, mark) if '"' in text else text
            end = _end_of_rows(text, closed)
            rows, rest = text[:end].encode(), text[end:]
            if rows:
                yield (piece := Piece(path, dialect, first_line, _count_lines(rows), rows))
                first_line += piece.n_lines
            if len(rest) > MAX_LINE_LENGTH:
                break
    if rest:
        raise InputError(f"{path}, line {first_line}: a quote is never closed. {_QUOTE_CURE}")


def _plain_rows(file: TextIO, path: Path, size: int) -> Iterator[bytes]:
    """Whole lines for as long as their bytes need no decoding. ``file`` is left after the last.

    Decoding them and encoding them again would take half as long as parsing them.
    """
    start, length = file.tell(), path.stat().st_size
    with path.open("rb") as raw:
        while start + size < length:
            raw.seek(start + size)
            n_bytes = size + len(raw.readline(MAX_LINE_LENGTH // 2))
            raw.seek(start)
            rows = raw.read(n_bytes)
            if not (rows.endswith(b"\n") and rows.isascii()) or any(x in rows for x in b'"\r\0'):
                break
            yield rows
            start += n_bytes
    file.seek(start)


def _count_lines(rows: bytes) -> int:
    """As ``bytes.count``, in a tenth of the time, and without the GIL."""
    return int(np.count_nonzero(np.frombuffer(rows, np.uint8) == ord("\n")))


def _tidy(text: str, mark: str) -> str:
    """Empty the rows of empty cells, and drop the padding of empty and quoted cells."""
    text, empty = "\n" + text, rf'(?:[ \t\xa0\x1a{mark}]|"")++(?=\n)'
    padded = " " in text and re.search(rf' (?: "|(?<=[{mark}] ) *+[{mark}\n])', text)
    if padded or re.search(rf"\n{empty}", text):  # ten times as quick as the change
        cell = rf'(?<=[\n{mark}]) *+({_IN_QUOTES}(?:"|\Z))'
        text = re.sub(rf"(?<=\n){empty}|{cell}|(?<={mark}) ++(?=[{mark}\n])", r"\1", text)
    return text[1:]


def _end_of_rows(text: str, closed: re.Pattern[str]) -> int:
    """Where the last whole row ends: a line break inside quotes ends none."""
    end = len(text)
    while '"' in text and (match := closed.match(text, 0, end)) and match.end() < end:
        end = text.rfind("\n", 0, match.end()) + 1
    return end
