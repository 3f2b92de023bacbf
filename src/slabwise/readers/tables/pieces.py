"""The rows of a text table, cut into pieces that can be parsed apart."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from slabwise.errors import InputError
from slabwise.readers.files.remote import File
from slabwise.readers.files.shares import OpenQuoteError, lines_above
from slabwise.readers.files.text import MAX_LINE_LENGTH, line_too_long, open_text, quoted, zero_byte
from slabwise.readers.tables.dialect import (
    Dialect,
    Record,
    delimiter,
    read_records,
    with_delimiter,
)

_FIRST_BYTES = 1 << 16  # the first pieces are parsed the slow way, to learn the decimal mark
_IN_QUOTES = r'"[^"]*+(?:""[^"]*+)*+'
_QUOTE_CURE = 'Put quotes around the whole cell, and write each quote inside it as "".'


@dataclass(frozen=True)
class Piece:
    """Whole rows, in the UTF-8 ``text``, whose first line is line ``first_line`` of the file."""

    path: File
    dialect: Dialect
    first_line: int
    text: bytes
    longest: int  # no row has more bytes

    def cell(self, row: int, column: int) -> tuple[str, str]:
        """The place and the text of a cell, for a message."""
        record = next(islice(self._records(), row, None))
        return self._place(record.start), record.cells[column].strip()

    def fault(self) -> InputError:
        """The first row that has too few or too many cells."""
        width, sep = len(self.dialect.columns), self.dialect.sep
        record = next((each for each in self._records() if len(each.cells) != width), None)
        if record is None:
            return InputError(f"{self._place(0)} or below: a row is not valid CSV. {_QUOTE_CURE}")
        cure = (
            "Correct the line, or if it is the last, check that the file was not cut short."
            if len(record.cells) < width
            else f"Name every column, and quote any cell that holds {quoted(sep)}."
        )
        return InputError(
            f"{self._place(record.start)}: expected {width} cells, but found {len(record.cells)} "
            f"in {quoted(sep.join(record.cells))}. {cure} If {quoted(sep)} is not what splits the "
            "cells, name that with sep= or --sep."
        )

    def _records(self) -> Iterator[Record]:
        return read_records(io.StringIO(self.text.decode()), delimiter(self.dialect.sep))

    def _place(self, line: int) -> str:
        return f"{self.path}, line {self.first_line + line}"


def read_pieces(path: File, encoding: str | None, dialect: Dialect, size: int) -> Iterator[Piece]:
    """Pieces of up to ``size`` bytes. Only those with quotes or a long ``sep`` are decoded."""
    skip, n_above = lines_above(path, dialect.n_lines)
    mark, line, rest = delimiter(dialect.sep), n_above + 1, ""
    for rows in _blocks(path, encoding, skip, size):
        if not rows.endswith(b"\n"):
            raise line_too_long(path, line + rest.count("\n"))
        if b"\0" in rows:
            raise zero_byte(path, line + rest.count("\n") + rows.count(b"\n", 0, rows.index(0)))
        if rest or b'"' in rows or mark != dialect.sep:
            text = rest + with_delimiter(rows.decode(), dialect.sep)
            text, rest = _whole_rows(text, mark, path, line)
            rows = text.encode()
        if rows:
            ends = np.flatnonzero(np.frombuffer(rows, np.uint8) == ord("\n"))
            longest = len(rows) if b'"' in rows else int(np.diff(ends, prepend=-1).max())
            rows = _without_blanks(rows, ends, mark, len(dialect.columns))
            yield Piece(path, dialect, line, rows, longest)
            line += len(ends)
        if len(rest) > MAX_LINE_LENGTH:
            break
    if rest:
        raise OpenQuoteError(f"{path}, line {line}: a quote is never closed. {_QUOTE_CURE}")


def _blocks(path: File, encoding: str | None, skip: int, size: int) -> Iterator[bytes]:
    """Runs of whole lines in UTF-8, from line ``skip + 1``. A line past the limit has no end.

    To decode UTF-8 and encode it again would take half as long as to parse it.
    """
    with open_text(path, encoding) as file:
        rest, is_over, step = b"", False, min(size, _FIRST_BYTES)
        while not is_over:
            fresh = file.read(step).encode() if encoding else file.buffer.read(step)
            is_over, step = not fresh, min(4 * step, size)
            block = (rest + (fresh or b"\n")).removeprefix(codecs.BOM_UTF8)
            if b"\r" in block:
                held = b"\r" * block.endswith(b"\r")  # it may be half of a line's end
                block = (
                    block.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + held
                )
            end = block.rfind(b"\n") + 1
            block, rest = block[:end], block[end:]
            if not block.isascii():
                block.decode()  # which checks it
            if skip:
                *skipped, block = block.split(b"\n", skip)
                skip -= len(skipped)
            if block:
                yield block
            if len(rest) > MAX_LINE_LENGTH and len(rest.decode(errors="ignore")) > MAX_LINE_LENGTH:
                yield rest


def _whole_rows(text: str, mark: str, path: File, line: int) -> tuple[str, str]:
    """The rows that end in ``text``, and the rest: a line break inside quotes ends no row.

    Arrow would let a stray quote join several rows into one, so that is refused here.
    """
    mark = re.escape(mark)
    if f'{mark[-1]} "' in text or '  "' in text or '\n "' in f"\n{text}":
        text = re.sub(rf'(?<![^\n{mark}]) *+({_IN_QUOTES}(?:"|\Z))', r"\1", text)
    closed = re.compile(rf'[^"]*+(?:(?:(?<=[^{mark}\n])"|{_IN_QUOTES}"(?= *+[{mark}\n]))[^"]*+)*+')
    end = len(text)
    while (match := closed.match(text, 0, end)) and (stop := match.end()) < end:
        if re.compile(f'{_IN_QUOTES}"').match(text, stop, end):
            line += text.count("\n", 0, stop)
            raise InputError(f"{path}, line {line}: a quote does not end its cell. {_QUOTE_CURE}")
        if (end := text.rfind("\n", 0, stop) + 1) and text.count('"', end, stop):
            rows = re.compile(rf"(?:{_cell(mark)}(?:{mark}{_cell(mark)})*+\n)*+").match(text)
            end = rows.end() if rows else 0
    return text[:end], text[end:]


def _cell(mark: str) -> str:
    return rf'(?:{_IN_QUOTES}"|(?!"))[^{mark}\n]*+'


def _without_blanks(rows: bytes, ends: np.ndarray, mark: str, width: int) -> bytes:
    """The rows, whose lines stop at ``ends``, without what spreadsheets add.

    A row of empty cells becomes an empty line, and empty cells beyond the last column go.
    """
    characters = np.frombuffer(rows, np.uint8)
    last, before = (characters.take(ends - back, mode="clip") for back in (1, 2))
    blanks = list(b" \t\xa0\x1a" + mark.encode())
    if np.isin(last, blanks).any() or ((last == ord('"')) & (before == ord('"'))).any():
        mark = re.escape(mark)
        blank, cell = rf'(?:[ \t\xa0\x1a{mark}]|""(?!"))*+', _cell(mark)
        cells = rf"({cell}(?:{mark}{cell}){{0,{width - 1}}}+)(?:{blank}|((?:{mark}{cell})*+))"
        found = re.findall(rf"(?:{blank}|{cells})(\n)", rows.decode())
        rows = "".join(map("".join, found)).encode()
    return rows
